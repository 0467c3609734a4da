//! `run --check`: runs attempts side by side, checks each one's changes in a fresh turn, and keeps the smallest that
//! passes.
//!
//! An attempt is trusted with nothing: only its changes reach its check, and none to a protected path. No receipt
//! is filed until all are checked, since each has the whole result. Start reading at [`run`].

use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use sha2::{Digest, Sha256};

use super::run::{self as running, Lineage};
use crate::blocking;
use crate::broker::SharedBudget;
use crate::error::Result;
use crate::policy::{Name, Policy};
use crate::receipt::{Attempt, Check, Verdict};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::state::State;
use crate::turn::{Grants, Handling, Io, Main, Recording, Report, Request, Session, Turn};
use crate::warnings::warn;
use crate::workspace::{Counts, Pending, Review, Selection};

pub const MAX_ATTEMPTS: usize = 32;
const VARIABLE: &str = "AGENTNODE_ATTEMPT";

pub struct Order<'a> {
    /// For `sh -c`.
    pub check: String,
    /// `.gitignore` patterns.
    pub protect: Vec<String>,
    /// For the changes that are chosen.
    pub handling: Handling,
    pub receipt_copy: Option<PathBuf>,
    /// Gives the streams of the check of the attempt with this number.
    pub io_of_check: &'a dyn Fn(usize) -> Io,
}

pub struct Entry {
    pub recording: Recording,
    pub request: Result<Request>,
    pub io: Io,
}

pub struct Outcome {
    /// In the order of the entries.
    pub reports: Vec<Report>,
    /// The place of the one that speaks for all: the chosen, or else the first that ran.
    pub main: usize,
}

/// An attempt that has been checked, and is still owed its receipt.
struct Checked {
    turn: Turn,
    done: Result<()>,
    session: Option<Arc<Session>>,
    row: Attempt,
}

/// There is at least one entry.
pub async fn run(runner: &Runner, order: &Order<'_>, entries: Vec<Entry>) -> Outcome {
    let is_alone = entries.len() == 1;
    let budget = SharedBudget::default();
    let entries = entries.into_iter().zip(1..);
    let running = entries.map(|(entry, number)| attempt(runner, order, entry, number, &budget));
    let mut attempts = join_all(running).await;

    let rows = Vec::from_iter(attempts.iter().flatten().map(|one| one.row.clone()));
    let passing = rows.iter().filter(|row| row.result == Verdict::Passed);
    let mut chosen = passing
        .min_by_key(|row| rank(row))
        .map(|row| row.id.clone());
    let was_stopped = (attempts.iter_mut().flatten()).any(|one| one.turn.report().was_stopped());
    let mut check = Check {
        passed: false,
        command_sha256: hex::encode(Sha256::digest(&order.check)),
        protect: order.protect.clone(),
        chosen: chosen.clone(),
        attempts: rows,
    };
    let main = attempts.iter_mut().position(|one| match one {
        Ok(one) if chosen.is_some() => chosen.as_ref() == Some(&one.row.id),
        Ok(one) if was_stopped => one.turn.report().was_stopped(),
        Ok(one) => one.turn.report().ran_undisturbed(),
        Err(_) => false,
    });
    let main = main.unwrap_or(0);
    if is_alone {
        // Whatever the check said, they are all that the user has.
        chosen = check.attempts.first().map(|row| row.id.clone());
    }

    // The main one ends last, so that `last` means it.
    let mut attempts = Vec::from_iter(attempts.into_iter().enumerate());
    attempts.sort_by_key(|(place, _)| *place == main);
    let mut reports = Vec::new();
    for (place, attempt) in attempts {
        let mut one = match attempt {
            Ok(one) => one,
            Err(report) => {
                reports.push((place, *report));
                continue;
            }
        };
        check.passed = one.row.result == Verdict::Passed;
        one.turn.report().receipt.check = Some(check.clone());
        if chosen.as_ref() == Some(&one.row.id) {
            let handling = Handling {
                apply: order.handling.apply && !was_stopped,
                ..order.handling.clone()
            };
            one.turn.handle(&handling, one.session).await;
        } else {
            let passed_over = pass_over(&runner.state, &one.row.id);
            one.turn.report().note(passed_over);
        }
        if place == main {
            one.turn.copy_receipt_to(order.receipt_copy.clone());
        }
        reports.push((place, one.turn.finish(one.done).await));
    }
    reports.sort_by_key(|(place, _)| *place);
    let reports = reports.into_iter().map(|(_, report)| report).collect();
    Outcome { reports, main }
}

/// A mistyped pattern would protect nothing. One may also be meant only to keep a new file out.
pub fn warn_of_unmatched(state: &State, policy: &Policy, protect: &[String]) {
    let selection = Selection::of(policy, state).ok().flatten();
    let Some(selection) = selection.filter(|_| !protect.is_empty()) else {
        return;
    };
    // A workspace that can't be listed refuses the turn.
    for glob in selection.unmatched(protect).unwrap_or_default() {
        warn(format!(
            "`--protect {glob}` matches no file so far; patterns start at {}",
            selection.root.display()
        ));
    }
}

/// The least is the best. An attempt that changed nothing comes last, since the check may pass with no work done.
fn rank(row: &Attempt) -> (bool, u64, usize) {
    const BYTES_PER_LINE: u64 = 40;
    let lines = (row.lines_added + row.lines_removed) as u64;
    let size = lines + row.binary_bytes.div_ceil(BYTES_PER_LINE);
    (row.files == 0, size, row.files)
}

fn pass_over(state: &State, turn: &Name) -> Result<()> {
    match Pending::of_turn(state, turn)? {
        Some(pending) => pending.pass_over(state),
        None => Ok(()),
    }
}

/// The error is the report of a turn that can't be recorded at all.
async fn attempt(
    runner: &Runner,
    order: &Order<'_>,
    Entry {
        mut recording,
        request,
        io,
    }: Entry,
    number: usize,
    budget: &SharedBudget,
) -> Result<Checked, Box<Report>> {
    let mut request = request.and_then(|request| request.check().map(|()| request));
    let mut of_check = None;
    let mut session = None;
    if let Ok(request) = &mut request {
        request
            .extra_env
            .insert(VARIABLE.into(), number.to_string().into());
        request.models.budget = budget.clone();
        request.removal = Removal::Awaited;
        request.handling.apply = false;
        request.handling.patch = None;
        session = request.grants.session.clone();
        of_check = Some(request_of_check(request, &order.check));
    }
    recording.receipt_copy = None;
    let (mut turn, done) =
        running::up_to_receipt(Lineage::default(), runner, recording, request, io).await?;
    turn.stop_the_clock();
    turn.await_output().await;

    let receipt = &turn.report().receipt;
    let mut row = Attempt {
        number,
        id: receipt.id.clone(),
        agent: receipt.agent().map(String::from),
        result: Verdict::NotChecked,
        checked_in: None,
        check_status: None,
        files: 0,
        lines_added: 0,
        lines_removed: 0,
        binary_bytes: 0,
        dropped: 0,
        cost_usd: receipt.model.cost_usd,
        duration_ms: receipt.duration_ms.unwrap_or_default(),
    };
    let measured = protect_and_measure(&runner.state, order, &mut row, turn.report()).await;
    turn.report().note(measured);
    if let Some(request) = of_check.filter(|_| done.is_ok() && turn.report().exit_status() == 0) {
        let io = (order.io_of_check)(number);
        check(&mut turn, request, io, &mut row).await;
    }
    Ok(Checked {
        turn,
        done,
        session,
        row,
    })
}

fn request_of_check(attempt: &Request, command: &str) -> Request {
    let grants = Grants {
        env_values: attempt.grants.env_values.clone(),
        ..Grants::new(attempt.grants.policy.for_check())
    };
    Request {
        main: Main::Command,
        extra_env: attempt.extra_env.clone(),
        ..Request::for_command(grants, ["sh", "-c", command])
    }
}

/// What is then left pending is just what is checked.
async fn protect_and_measure(
    state: &State,
    order: &Order<'_>,
    row: &mut Attempt,
    report: &mut Report,
) -> Result<()> {
    let state = state.clone();
    let turn = row.id.clone();
    let globs = order.protect.clone();
    let (dropped, counts, files) = blocking::run(move || {
        let (left, dropped) = match Pending::of_turn(&state, &turn)? {
            Some(pending) => pending.drop_protected(&globs)?,
            None => (None, Vec::new()),
        };
        match left {
            Some(pending) => Ok((
                dropped,
                pending.counts(),
                Review::of(&pending)?.summaries()?,
            )),
            None => Ok((dropped, Counts::default(), Vec::new())),
        }
    })
    .await?;

    report.receipt.changes.counts = counts;
    row.dropped = dropped.len();
    report.protected = dropped;
    row.files = files.len();
    for file in files {
        row.lines_added += file.lines_added.unwrap_or(0);
        row.lines_removed += file.lines_removed.unwrap_or(0);
        if file.lines_added.is_none() {
            row.binary_bytes += file.size.unwrap_or(0);
        }
    }
    Ok(())
}

async fn check(turn: &mut Turn, mut request: Request, io: Io, row: &mut Attempt) {
    let runner = turn.runner().clone();
    let request = Pending::of_turn(&runner.state, &row.id).map(|changes| {
        request.on_top_of = changes;
        request
    });
    let recording = Recording {
        parent: Some(row.id.clone()),
        ..Recording::default()
    };
    let checked = running::run(&runner, recording, request, io).await;
    row.checked_in = Some(checked.receipt.id.clone());
    row.check_status = Some(checked.exit_status());
    if checked.ran_undisturbed() {
        row.result = match checked.exit_status() {
            0 => Verdict::Passed,
            _ => Verdict::Failed,
        };
    }
    turn.report().take_trouble_of_check(checked);
}
