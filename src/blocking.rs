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

/// As `run`, for work that waits for other things too, as a turn does. It gets a runtime of its own.
pub fn run_apart<T: Send + 'static, Work: Future<Output = T>>(
    work: impl FnOnce() -> Work + Send + 'static,
) -> impl Future<Output = Result<T>> + Send {
    let (sender, done) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().stack_size(8 << 20);
    let started = thread.spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let _ = sender.send(runtime.map(|runtime| {
            let result = runtime.block_on(Box::pin(work()));
            runtime.shutdown_background();
            result
        }));
    });
    async move {
        started.context(Code::StateFailed, || "cannot start a thread")?;
        done.await
            .context(Code::StateFailed, || "an internal task failed")?
            .context(Code::StateFailed, || "cannot start a thread")
    }
}
