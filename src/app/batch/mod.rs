//! Many turns from one file, a few at a time, under one budget.
//!
//! The file is the user's, and each of its turns passes the ceiling. The journal lets a batch go on
//! after any interruption. Start reading at [`Batch::open`], and then at `scheduler.rs`.

mod attempt;
mod journal;
mod scheduler;
mod tasks;

use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;
use tokio::sync::mpsc;

use super::grants;
use crate::broker::SharedBudget;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Layer, Name, usd};
use crate::sandbox::{Control, Runner};
use crate::state::{State, files};
use crate::turn::Report;
use attempt::{RECEIPT, result_path};
use journal::{Journal, Progress};
use scheduler::Scheduler;
use tasks::Task;

pub const MOST_AT_ONCE: u16 = 256;

pub struct Order {
    pub file: PathBuf,
    /// For the results, and the journal.
    pub out: PathBuf,
    /// The policy with the options on top.
    pub layer: Layer,
    pub parallel: usize,
    pub resumes: bool,
    pub retries_failed: bool,
}

pub struct Batch<'a> {
    runner: &'a Runner,
    order: &'a Order,
    tasks: Vec<Task>,
    journal: Journal,
    shared_budget: SharedBudget,
}

#[derive(Default, Serialize)]
pub struct Tally {
    pub total: usize,
    pub succeeded: usize,
    pub failed: usize,
    /// Not started, or not finished. A resume runs them.
    pub left: usize,
    pub cost_usd: f64,
    /// Why no more were started.
    pub stopped_by: Option<String>,
    pub was_interrupted: bool,
}

/// Checks the policy that all of a batch's turns start from. Also returns what to tell the user.
pub async fn common_policy(
    runner: &Runner,
    named: Option<&str>,
    options: Layer,
) -> Result<(Layer, Vec<String>)> {
    let layer = grants::stack(&runner.state, named, options)?;
    if layer
        .workspace
        .outputs
        .as_ref()
        .is_some_and(|outputs| !outputs.is_empty())
    {
        return Err(Error::usage(
            "each turn's `--output` would replace the last one's",
            "have the turns write into the workspace, or to stdout",
        ));
    }
    // A line may bring its own workspace.
    let mut common = layer.clone();
    common.workspace.enabled = Some(false);
    let grants = grants::resolve(runner, None, common, false).await?;
    Ok((layer, grants.notices))
}

impl<'a> Batch<'a> {
    pub fn open(runner: &'a Runner, order: &'a Order) -> Result<Self> {
        let tasks = tasks::read(&order.file, order.layer.agent.is_some())?;
        for task in &tasks {
            task.check(&runner.state)
                .map_err(|error| tasks::at_line(&order.file, task.line, error))?;
        }
        let journal = open_results(&runner.state, order)?;
        let batch = Self {
            runner,
            order,
            tasks,
            journal,
            shared_budget: SharedBudget::kept_in(order.out.join("spend.json"))?,
        };
        let has_changed = |task: &&Task| {
            !batch.is_due(task) && batch.journal.latest[&task.id].sha256 != task.sha256
        };
        if let Some(task) = batch.tasks.iter().find(has_changed) {
            let cause = format!(
                "{}, line {}: `{}` has finished, and was another turn then",
                order.file.display(),
                task.line,
                task.id
            );
            return Err(Error::new(Code::ConfigInvalid, cause)
                .fix("give the line a new id, or choose another `--out`"));
        }
        Ok(batch)
    }

    fn status_of(&self, task: &Task) -> Option<u8> {
        self.journal
            .latest
            .get(&task.id)
            .filter(|entry| entry.progress == Progress::Finished)?
            .exit_status
    }

    fn is_due(&self, task: &Task) -> bool {
        self.status_of(task)
            .is_none_or(|status| status != 0 && self.order.retries_failed)
    }

    pub fn due(&self) -> usize {
        self.tasks.iter().filter(|task| self.is_due(task)).count()
    }

    pub fn tally(&self) -> Tally {
        let count = |wanted: fn(Option<u8>) -> bool| {
            self.tasks
                .iter()
                .filter(|task| wanted(self.status_of(task)))
                .count()
        };
        let total = self.tasks.len();
        let succeeded = count(|status| status == Some(0));
        let left = count(|status| status.is_none());
        Tally {
            total,
            succeeded,
            left,
            failed: total - succeeded - left,
            cost_usd: usd(self.shared_budget.totals().0),
            ..Tally::default()
        }
    }

    /// Runs each task that is due, once. `ended` also gets what the batch has cost so far.
    pub async fn run(
        mut self,
        signals: mpsc::Receiver<Control>,
        ended: &mut dyn FnMut(&Name, &Report, f64),
    ) -> Tally {
        let mut runner = self.runner.clone();
        runner.engine.address = runner.connect().await.ok().map(|engine| engine.address());
        let due = self.tasks.iter().filter(|task| self.is_due(task)).collect();
        let scheduler = Scheduler::new(self.order, &mut self.journal, &self.shared_budget, due);
        let stop = scheduler.run(&runner, signals, ended).await;
        let mut tally = self.tally();
        tally.was_interrupted = stop.was_interrupted;
        if tally.left > 0 {
            tally.stopped_by = stop.cause;
        }
        tally
    }
}

/// Makes the directory of results, or takes it over from an earlier run. Returns its journal.
fn open_results(state: &State, order: &Order) -> Result<Journal> {
    let out = &order.out;
    let is_foreign = out
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some())
        && !out.join("journal.jsonl").exists();
    if is_foreign {
        return Err(Error::usage(
            format!("`{}` holds other files", out.display()),
            "name a new or empty directory with `--out`",
        ));
    }
    let step = || format!("cannot write in `{}`", out.display());
    files::create_private_dir(out).context(Code::OutputFailed, step)?;
    let mut journal = Journal::open(out)?;
    // One turn's results must not be copied into the next one's workspace.
    std::fs::write(out.join(".gitignore"), "*\n").context(Code::OutputFailed, step)?;
    if !journal.latest.is_empty() && !order.resumes {
        return Err(Error::usage(
            format!("`{}` has the results of an earlier run", out.display()),
            "add `--resume` to run what is not finished, or choose another `--out` to run it all again",
        ));
    }
    for (entry, receipt) in journal.finished_unnoted(state) {
        files::write_for_user(&result_path(out, &entry.id, RECEIPT), |file| {
            file.write_all(&receipt)
        })
        .context(Code::OutputFailed, step)?;
        journal.add(entry)?;
    }
    Ok(journal)
}
