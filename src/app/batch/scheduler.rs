//! Starts a batch's turns as there is room for them, and stops when the rest would be in vain.

use std::collections::{BTreeMap, VecDeque};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;

use super::Order;
use super::attempt::{self, Attempt};
use super::journal::{self, Entry, Journal, Progress};
use super::tasks::Task;
use crate::broker::SharedBudget;
use crate::error::{Code, Result};
use crate::policy::{Name, usd};
use crate::receipt::Limit;
use crate::sandbox::{Control, Runner};
use crate::turn::Report;
use crate::workspace;

/// After this many in a row whose commands never started, the rest would fare no better.
const MOST_FALSE_STARTS: usize = 10;

pub struct Scheduler<'a> {
    order: &'a Order,
    journal: &'a mut Journal,
    budget: &'a SharedBudget,
    due: VecDeque<&'a Task>,
    /// By their turns.
    running: BTreeMap<Name, Underway<'a>>,
    /// How many may run at once. It follows what the engine has.
    room: usize,
    /// How many turns' commands have run.
    runs: usize,
    false_starts: usize,
    stop: Stop,
}

struct Underway<'a> {
    task: &'a Task,
    entry: Entry,
    orders: mpsc::Sender<Control>,
    runs_before: usize,
}

#[derive(Default)]
pub struct Stop {
    /// Why no more are started.
    pub cause: Option<String>,
    pub was_interrupted: bool,
}

impl<'a> Scheduler<'a> {
    pub fn new(
        order: &'a Order,
        journal: &'a mut Journal,
        budget: &'a SharedBudget,
        due: VecDeque<&'a Task>,
    ) -> Self {
        Self {
            order,
            journal,
            budget,
            due,
            running: BTreeMap::new(),
            room: order.parallel,
            runs: 0,
            false_starts: 0,
            stop: Stop::default(),
        }
    }

    pub async fn run(
        mut self,
        runner: &Runner,
        mut signals: mpsc::Receiver<Control>,
        ended: &mut dyn FnMut(&Name, &Report, f64),
    ) -> Stop {
        let mut turns = FuturesUnordered::new();
        loop {
            while self.stop.cause.is_none()
                && self.running.len() < self.room
                && let Some(task) = self.due.pop_front()
            {
                let entry = Entry::started(task.id.clone(), task.sha256.clone());
                match self.note_start(task, &entry) {
                    Ok(controls) => {
                        let budget = self.budget.clone();
                        turns.push(attempt::run(
                            runner, self.order, task, entry, budget, controls,
                        ));
                    }
                    Err(error) => self.stop.cause = Some(error.message),
                }
            }
            tokio::select! {
                next = turns.next() => match next {
                    Some(attempt) => self.note_end(attempt, ended),
                    None => return self.stop,
                },
                Some(control) = signals.recv() => if control.as_stop().is_some() {
                    self.interrupt(control);
                },
            }
        }
    }

    /// Returns the turn's controls.
    fn note_start(&mut self, task: &'a Task, entry: &Entry) -> Result<mpsc::Receiver<Control>> {
        self.journal.add(entry.clone())?;
        let (orders, controls) = mpsc::channel(4);
        let underway = Underway {
            task,
            entry: entry.clone(),
            orders,
            runs_before: self.runs,
        };
        self.running.insert(entry.turn.clone(), underway);
        Ok(controls)
    }

    fn note_end(&mut self, attempt: Attempt, ended: &mut dyn FnMut(&Name, &Report, f64)) {
        let Some(underway) = self.running.remove(&attempt.turn) else {
            return;
        };
        let report = &attempt.report;
        let progress = if !report.asked_to_stop && journal::has_finished(&report.receipt) {
            Progress::Finished
        } else {
            Progress::Unfinished
        };
        let noted = self.journal.add(Entry {
            progress,
            exit_status: Some(report.exit_status()),
            ..underway.entry
        });
        if noted.is_ok()
            && let Some(pending) = &attempt.replaced
        {
            // The patch is the result. If this second copy stays, it is only listed as pending.
            let _ = workspace::discard(pending);
        }

        let found_no_room = report
            .errors
            .first()
            .is_some_and(|error| error.code == Code::EngineFull);
        // The batch's own turns may be what fills the engine.
        let had_company = !self.running.is_empty() || self.runs > underway.runs_before;
        if found_no_room && had_company && noted.is_ok() {
            self.room = self.running.len().max(1);
            self.due.push_front(underway.task);
            return;
        }
        self.room = self.order.parallel.min(self.room + 1);
        if report.receipt.outcome.exit_code.is_some() {
            self.runs += 1;
            self.false_starts = 0;
        } else {
            self.false_starts += 1;
        }
        ended(&underway.task.id, report, usd(self.budget.totals().0));
        if self.stop.cause.is_none() {
            self.stop.cause = match noted {
                Ok(()) => reason_to_stop(report, self.false_starts),
                Err(error) => Some(error.message),
            };
        }
    }

    fn interrupt(&mut self, control: Control) {
        self.stop.cause = Some("it was interrupted".into());
        self.stop.was_interrupted = true;
        for underway in self.running.values() {
            let _ = self.journal.add(Entry {
                progress: Progress::Stopping,
                ..underway.entry.clone()
            });
            let _ = underway.orders.try_send(control);
        }
    }
}

fn reason_to_stop(report: &Report, false_starts: usize) -> Option<String> {
    if report.receipt.outcome.limit == Some(Limit::Budget)
        && let Some(cap) = &report.receipt.model.stopped_by
        && cap.ends_with("budget_usd")
    {
        return Some(format!("{cap} is used up"));
    }
    if false_starts == 0 {
        return None;
    }
    let error = report.errors.first()?;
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
