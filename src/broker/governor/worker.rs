//! A thread for one turn's work on the disk, so that a held lock or a slow disk stalls no turn.

use std::sync::{OnceLock, mpsc};

type Job = Box<dyn FnOnce() + Send>;

/// Jobs run in order. The thread starts with the first, and ends when this is dropped.
#[derive(Default)]
pub(super) struct Worker {
    jobs: OnceLock<mpsc::Sender<Job>>,
}

impl Worker {
    /// If no thread can be started, the job is dropped, which whoever waits for it finds out.
    pub fn push(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.jobs.get_or_init(start).send(Box::new(job));
    }
}

// Not the runtime's blocking pool, which would keep the process from exiting while a lock is held.
fn start() -> mpsc::Sender<Job> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let started = std::thread::Builder::new()
        .name("spend".into())
        .spawn(move || {
            for job in jobs {
                job();
            }
        });
    if let Err(error) = started {
        tracing::warn!(%error, "cannot start the thread that records spend");
    }
    sender
}
