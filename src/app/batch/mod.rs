//! Many turns from one file, a few at a time, under one budget.

mod journal;
mod tasks;

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::path::{Path, PathBuf};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::Serialize;
use tokio::sync::mpsc;

use super::{grants, run};
use crate::blocking;
use crate::broker::SharedBudget;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Layer, Name, usd};
use crate::receipt::Limit;
use crate::sandbox::{Control, Runner};
use crate::state::lease::Lease;
use crate::state::{State, agents, files};
use crate::terminal::Output;
use crate::turn::{Io, Recording, Report, Request};
use crate::warnings::warn;
use crate::workspace::{self, Pending};
use journal::{Entry, Journal, Progress};
use tasks::Task;

pub const MOST_AT_ONCE: u16 = 256;
/// After this many in a row whose commands never started, the rest would fare no better.
const MOST_FALSE_STARTS: usize = 10;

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

struct Underway {
    entry: Entry,
    orders: mpsc::Sender<Control>,
    /// Among the tasks.
    place: usize,
    runs_before: usize,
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

impl<'a> Batch<'a> {
    pub fn open(runner: &'a Runner, order: &'a Order) -> Result<Self> {
        let state = &runner.state;
        let (tasks, out) = (
            tasks::read(&order.file, order.layer.agent.is_some())?,
            &order.out,
        );
        tasks.iter().try_for_each(|task| {
            task.check(state)
                .map_err(|error| tasks::at_line(&order.file, task.line, error))
        })?;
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
        let batch = Self {
            runner,
            order,
            tasks,
            journal,
            shared_budget: SharedBudget::kept_in(out.join("spend.json"))?,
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
        let (total, succeeded, left) = (
            self.tasks.len(),
            count(|status| status == Some(0)),
            count(|status| status.is_none()),
        );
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
        mut signals: mpsc::Receiver<Control>,
        ended: &mut dyn FnMut(&Name, &Report, f64),
    ) -> Tally {
        let mut due: VecDeque<_> = (0..self.tasks.len())
            .filter(|place| self.is_due(&self.tasks[*place]))
            .collect();
        let (tasks, shared_budget) = (std::mem::take(&mut self.tasks), self.shared_budget.clone());
        let mut runner = self.runner.clone();
        runner.engine.address = runner.connect().await.ok().map(|engine| engine.address());
        let (mut turns, mut running) = (FuturesUnordered::new(), BTreeMap::new());
        // `room` follows what the engine has, and `runs` counts the turns that have run.
        let (mut room, mut runs) = (self.order.parallel, 0);
        let (mut stopped_by, mut was_interrupted, mut false_starts) = (None, false, 0);
        loop {
            while stopped_by.is_none()
                && turns.len() < room
                && let Some(place) = due.pop_front()
            {
                let (task, (orders, controls)) = (&tasks[place], mpsc::channel(4));
                let entry = Entry::started(task.id.clone(), task.sha256.clone());
                stopped_by = self
                    .journal
                    .add(entry.clone())
                    .err()
                    .map(|error| error.message);
                if stopped_by.is_none() {
                    running.insert(
                        entry.turn.clone(),
                        Underway {
                            entry: entry.clone(),
                            orders,
                            place,
                            runs_before: runs,
                        },
                    );
                    turns.push(run_task(
                        &runner,
                        self.order,
                        task,
                        entry,
                        shared_budget.clone(),
                        controls,
                    ));
                }
            }
            tokio::select! {
                next = turns.next() => {
                    let Some((entry, report, replaced)) = next else { break };
                    let Some(Underway { place, runs_before, .. }) = running.remove(&entry.turn) else { continue };
                    let has_run = report.receipt.outcome.exit_code.is_some();
                    let is_finished = !report.asked_to_stop && journal::has_finished(&report.receipt);
                    let progress = if is_finished { Progress::Finished } else { Progress::Unfinished };
                    let noted = self.journal.add(Entry { progress, exit_status: Some(report.exit_status()), ..entry.clone() });
                    if noted.is_ok() && let Some(pending) = replaced {
                        // The patch is the result. If this second copy stays, it is only listed as pending.
                        let _ = workspace::discard(&pending);
                    }
                    let found_no_room = report.errors.first().is_some_and(|error| error.code == Code::EngineFull);
                    // The batch's own turns may be what fills the engine.
                    if found_no_room && noted.is_ok() && (!turns.is_empty() || runs > runs_before) {
                        room = turns.len().max(1);
                        due.push_front(place);
                        continue;
                    }
                    (room, runs) = (self.order.parallel.min(room + 1), runs + usize::from(has_run));
                    ended(&entry.id, &report, usd(shared_budget.totals().0));
                    false_starts = if has_run { 0 } else { false_starts + 1 };
                    stopped_by = stopped_by.or(noted.err().map(|error| error.message)).or(reason_to_stop(&report, false_starts));
                }
                Some(control) = signals.recv() => {
                    if control.as_stop().is_none() {
                        continue;
                    }
                    (stopped_by, was_interrupted) = (Some("it was interrupted".into()), true);
                    for Underway { entry, orders, .. } in running.values() {
                        let _ = (self.journal.add(Entry { progress: Progress::Stopping, ..entry.clone() }), orders.try_send(control));
                    }
                }
            }
        }
        drop(turns);
        self.tasks = tasks;
        let tally = self.tally();
        Tally {
            stopped_by: stopped_by.filter(|_| tally.left > 0),
            was_interrupted,
            ..tally
        }
    }
}

const RECEIPT: &str = "receipt.json";

fn result_path(out: &Path, id: &Name, kind: &str) -> PathBuf {
    out.join(format!("{id}.{kind}"))
}

fn reason_to_stop(report: &Report, false_starts: usize) -> Option<String> {
    let cap = report
        .receipt
        .model
        .stopped_by
        .as_ref()
        .filter(|key| key.ends_with("budget_usd"));
    if let Some(cap) = cap.filter(|_| report.receipt.outcome.limit == Some(Limit::Budget)) {
        return Some(format!("{cap} is used up"));
    }
    let error = report.errors.first().filter(|_| false_starts > 0)?;
    let is_general = matches!(
        error.code,
        Code::EngineUnavailable
            | Code::EngineUnsupported
            | Code::EngineFull
            | Code::HardeningDropped
            | Code::StateFailed
            | Code::LedgerInvalid
    );
    (is_general || false_starts >= MOST_FALSE_STARTS).then(|| error.message.clone())
}

/// The turn's pending changes, if applying `patch` has been shown to make the very same ones.
fn replaced_by_patch(state: &State, entry: &Entry, patch: &Path) -> Result<Option<Pending>> {
    let Some(pending) = Pending::of_turn(state, &entry.turn)? else {
        return Ok(None);
    };
    if pending.has_commits() || !patch.exists() {
        return Ok(None);
    }
    // Under a lease, so that the next command removes the temporary files if this one is killed.
    let lease = Lease::take_unnamed(state, b"")?;
    let checked = workspace::check_patch(patch, &pending, &state.scratch_dir(&lease.turn)?);
    lease.release();
    checked?;
    Ok(Some(pending))
}

/// Also returns the pending changes that the turn's patch replaces.
async fn run_task(
    runner: &Runner,
    order: &Order,
    task: &Task,
    entry: Entry,
    shared_budget: SharedBudget,
    controls: mpsc::Receiver<Control>,
) -> (Entry, Report, Option<Pending>) {
    let state = &runner.state;
    let path = |kind| result_path(&order.out, &task.id, kind);
    let log = |kind| {
        let _ = std::fs::remove_file(path(kind));
        let file = files::private_options()
            .read(true)
            .append(true)
            .create_new(true)
            .open(path(kind));
        file.map(|file| Output::log(file, false))
            .context(Code::OutputFailed, || {
                format!("cannot write `{}`", path(kind).display())
            })
    };
    // An earlier attempt's must not pass for this one's.
    [RECEIPT, "patch"]
        .into_iter()
        .for_each(|kind| _ = std::fs::remove_file(path(kind)));
    let mut io = Io::default();
    let request = async {
        (io.stdout, io.stderr) = (log("stdout")?, log("stderr")?);
        let mut own = task.asked.layer()?;
        agents::resolve(state, &mut own)?;
        let grants =
            grants::resolve_layer(runner, order.layer.clone().stack(own), false, &|_| {}).await?;
        let patch =
            (grants.policy.workspace.is_some() && !grants.policy.read_only).then(|| path("patch"));
        let mut request = Request::for_command(grants, &task.asked.command);
        request.prompt = task.asked.prompt.clone().map(Into::into);
        request.handling.patch = patch;
        request.models.budget = shared_budget;
        Ok(request)
    };
    let request = Box::pin(request).await;
    let recording = Recording {
        id: Some(entry.turn.to_string()),
        receipt_copy: Some(path(RECEIPT)),
        ..Recording::default()
    };
    let report = run::run(runner, recording, request, io.controlled_by(controls)).await;
    let checking = {
        let (state, entry, patch) = (state.clone(), entry.clone(), path("patch"));
        blocking::run(move || replaced_by_patch(&state, &entry, &patch))
    };
    let replaced = checking.await.unwrap_or_else(|error| {
        warn(format!(
            "the changes of {} stay pending as turn {}, since {error}",
            entry.id, entry.turn
        ));
        None
    });
    (entry, report, replaced)
}
