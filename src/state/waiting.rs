//! Runs work that may wait for a lock or a disk on a thread of its own, since the caller's serves turns.

use super::State;
use crate::error::{Code, Context, Result};

impl State {
    /// The work goes on to its end even if the caller stops waiting.
    pub async fn on_own_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = self.clone();
        tokio::task::spawn_blocking(move || work(&state))
            .await
            .context(Code::StateFailed, || "an internal task failed")?
    }
}
