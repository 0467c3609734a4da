//! Runs work that may wait for a lock or a disk on a thread of its own, since the caller's serves turns.

use crate::error::{Code, Context, Result};

/// The work goes on to its end even if the caller stops waiting.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .context(Code::WorkspaceFailed, || "an internal task failed")?
}
