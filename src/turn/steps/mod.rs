//! Follows a turn's model calls on a thread of its own: for its record, and for its progress.
//!
//! Nothing that goes wrong here ends the turn. Start reading at `recorder.rs`.

mod progress;
mod recorder;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::oneshot;

use super::join::Workspace;
use super::plan::Plan;
use super::report::Report;
use crate::broker::{CallNews, StepListener};
use crate::record::Summary;
use crate::sandbox::{Handle, Runner};
pub use progress::Progress;
use progress::Tracking;
use recorder::Recorder;

const PROGRESS_STORED_AFTER: Duration = Duration::from_millis(50);

pub(super) struct Steps {
    jobs: mpsc::Sender<Job>,
    done: oneshot::Receiver<(Option<Summary>, Vec<String>)>,
}

enum Job {
    Call(Box<CallNews>),
    End { has_sandbox: bool },
}

impl Steps {
    /// `None` for a turn with no model.
    pub fn follow(
        runner: &Runner,
        plan: &Plan,
        report: &Report,
        sandbox: Handle,
        workspace: &Workspace,
    ) -> Option<Self> {
        if plan.brokers.is_empty() {
            return None;
        }
        let tracking = Tracking::new(&runner.state, &report.receipt.id, plan.mask.clone());
        let recorder = Recorder::new(runner, plan, report, sandbox, workspace.clone());
        let (jobs, received) = mpsc::channel();
        let (finished, done) = oneshot::channel();
        let runtime = tokio::runtime::Handle::current();
        let work = move || {
            let _for_timers = runtime.enter();
            let _ = finished.send(work(&received, tracking, recorder));
        };
        std::thread::Builder::new().spawn(work).ok()?;
        let of_calls = jobs.clone();
        let listener = StepListener::new(move |news| _ = of_calls.send(Job::Call(news.into())));
        plan.governor.tell_of_steps(listener);
        Some(Self { jobs, done })
    }

    /// Once the command and its calls have ended, and while the workspace is still open.
    pub async fn finish(mut self, has_sandbox: bool, report: &mut Report) {
        let _ = self.jobs.send(Job::End { has_sandbox });
        if let Ok((summary, notices)) = (&mut self.done).await {
            report.receipt.record = summary;
            report.notices.extend(notices);
        }
    }
}

impl Drop for Steps {
    /// The governor has a sender too, and may outlast a turn that was dropped.
    fn drop(&mut self) {
        let _ = self.jobs.send(Job::End { has_sandbox: false });
    }
}

fn work(
    jobs: &mpsc::Receiver<Job>,
    mut tracking: Tracking,
    mut recorder: Option<Recorder>,
) -> (Option<Summary>, Vec<String>) {
    loop {
        let first = match jobs.recv_timeout(PROGRESS_STORED_AFTER) {
            Err(RecvTimeoutError::Timeout) => {
                tracking.store();
                jobs.recv().ok()
            }
            received => received.ok(),
        };
        let first = first.unwrap_or(Job::End { has_sandbox: false });
        // Calls that began together share one look at the files.
        let mut news = Vec::new();
        let mut ending = None;
        for job in [first].into_iter().chain(jobs.try_iter()) {
            match job {
                Job::Call(call) => news.push(*call),
                Job::End { has_sandbox } => ending = ending.or(Some(has_sandbox)),
            }
        }
        for call in &news {
            tracking.note(call);
        }
        if let Some(recorder) = &mut recorder {
            recorder.note(news);
        }
        if let Some(has_sandbox) = ending {
            return recorder.map_or_else(Default::default, |recorder| recorder.finish(has_sandbox));
        }
    }
}
