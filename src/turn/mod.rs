//! One turn, from request to receipt.

pub mod afterwards;
pub mod applying;
pub mod batch;
mod blocking;
pub mod ci_log;
mod connectors;
mod container;
pub mod detached;
pub mod doctor;
mod ending;
pub mod grants;
pub mod images;
mod keys;
pub mod packages;
pub mod pending;
mod plan;
mod receipt;
pub mod remote;
mod request;
pub mod rescue;
mod screen;
mod screen_modes;
pub mod seal;
mod sent;
pub mod sessions;
mod setup;
mod sharing;
pub mod spares;
mod stdio;
mod steps;
mod supervise;
pub mod sweep;
pub mod tidy;
mod transfers;
pub mod triggered;

use std::path::PathBuf;
use std::time::Instant;

use serde::Deserialize;
use tokio::sync::mpsc;

use crate::error::{Code, Error, Result};
use crate::events::{Event, Events, name_of};
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::{State, audit, files};
use crate::workspace::Gathered;
use plan::Plan;
pub use receipt::{Kind, Limit, Receipt, record_review};
pub use request::{Extras, Handling, MAX_PROMPT, Request, prompt_too_long};
pub use stdio::{Handover, Io, Output, take_the_floor, terminal_size};
use steps::Turn;
pub use transfers::files_named_in;

/// The exit status for a refusal, or a failure of agentnode or the engine.
pub const OUR_FAILURE: u8 = 125;
const LIMIT_REACHED: u8 = 124;

/// What reaches a turn from outside while it runs.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    Signal(Signal),
    Resize((u16, u16)),
    Kill,
}

/// With Linux's numbers, whatever the host's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Hangup = 1,
    Interrupt = 2,
    Quit = 3,
    User1 = 10,
    User2 = 12,
    Terminate = 15,
}

/// How the turn is recorded. This is settled first, so that even a refusal gets its receipt.
#[derive(Clone, Default)]
pub struct Recording {
    pub id: Option<String>,
    pub receipt_copy: Option<PathBuf>,
    /// The turn that called for this one.
    pub parent: Option<Name>,
    pub events: Events,
}

impl Recording {
    /// For a caller that uses the id before the turn does.
    pub fn check(&self, state: &State) -> Result<()> {
        let id = self.id.as_deref().map(Name::parse).transpose()?;
        id.filter(|id| state.receipt_path(id).exists())
            .map_or(Ok(()), |id| Err(name_taken(&id)))?;
        self.receipt_copy
            .as_deref()
            .map_or(Ok(()), receipt::check_copy_path)
    }
}

fn name_taken(id: &Name) -> Error {
    Error::usage(
        format!("there is already a turn named `{id}`"),
        "choose another `--id`, or leave it out",
    )
}

pub struct Report {
    pub receipt: Receipt,
    pub errors: Vec<Error>,
    pub secrets_kept_out: Vec<String>,
    /// The user's edits that a session didn't get, since it has pending changes there.
    pub held_back: Vec<String>,
    pub outputs: Vec<PathBuf>,
    pub notices: Vec<String>,
    pub gathered: Gathered,
    /// Hosts that the agent calls for its own ends, which the user needn't allow.
    pub chatter: Vec<String>,
    /// Whether the workspace still has the changes, as gathering them failed.
    pub lost_changes: bool,
    /// A signal that came before the command started, or after it ended.
    interrupted_by: Option<Signal>,
    asked_to_stop: bool,
}

impl Report {
    pub fn exit_status(&self) -> u8 {
        let outcome = &self.receipt.outcome;
        let is_ours = |error: &Error| {
            !matches!(
                error.code,
                Code::CommandNotFound | Code::CommandNotExecutable
            )
        };
        match (self.interrupted_by, outcome.exit_code) {
            (Some(signal), _) => 128 + signal as u8,
            _ if outcome.kind == Kind::Limit => LIMIT_REACHED,
            (None, Some(status)) if !self.errors.iter().any(is_ours) => status,
            _ => OUR_FAILURE,
        }
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result
            .map_err(|error| {
                self.receipt.outcome.note(error.code);
                self.errors.push(error);
            })
            .ok()
    }
}

/// Runs a turn, or records why its `request` was refused. Every way out leaves one receipt.
pub async fn run(state: &State, recording: Recording, request: Result<Request>, io: Io) -> Report {
    let events = recording.events.clone();
    let report = run_and_record(state, recording, request, io).await;
    events.of_turn(report.receipt.id.as_str()).emit(|| {
        let (outcome, error) = (&report.receipt.outcome, report.errors.first());
        Event::End {
            exit_status: report.exit_status(),
            outcome: name_of(outcome.kind),
            code: error
                .map(|error| error.code)
                .or(outcome.code)
                .map(Code::name),
            message: error.map(|error| error.message.clone()),
            retryable: error.is_some_and(|error| !error.code.is_refusal()),
        }
    });
    report
}

async fn run_and_record(
    state: &State,
    recording: Recording,
    request: Result<Request>,
    io: Io,
) -> Report {
    let started = Instant::now();
    let state = &request.as_ref().map_or_else(
        |_| state.clone(),
        |request| request.grants.applied_to(state),
    );
    sweep::abandoned_turns(state).await;
    let receipt = Receipt::begin(
        request.as_ref().ok().map(|request| &request.grants),
        recording.parent,
    );
    let mut report = Report {
        receipt,
        errors: Vec::new(),
        secrets_kept_out: Vec::new(),
        held_back: Vec::new(),
        outputs: Vec::new(),
        notices: Vec::new(),
        gathered: Gathered::default(),
        chatter: request
            .iter()
            .flat_map(|it| &it.grants.agent)
            .flat_map(|agent| agent.chatter.clone())
            .collect(),
        interrupted_by: None,
        asked_to_stop: false,
        lost_changes: false,
    };
    let named = recording
        .id
        .map(|id| Name::parse(&id).and_then(|id| claim(state, &mut report.receipt, id)));
    let (lease, refusal) = match named {
        Some(Ok(lease)) => (Ok(lease), None),
        other => (
            claim(state, &mut report.receipt, Name::random()),
            other.and_then(Result::err),
        ),
    };
    let Some(lease) = report.note(lease) else {
        return report;
    };
    let copy_checked = recording
        .receipt_copy
        .as_deref()
        .map(receipt::check_copy_path)
        .transpose();
    let copy = copy_checked.as_ref().ok().and(recording.receipt_copy);
    let events = recording.events.of_turn(lease.turn.as_str());
    let request = refusal.map_or(Ok(()), Err).and(copy_checked).and(request);
    let plan = match request {
        Ok(request) => {
            plan_off_thread(state, &lease.turn, request, events, &mut report.notices).await
        }
        Err(refusal) => Err(refusal),
    };

    let (mut draining, mut cleaned_up, mut left) = (None, true, None);
    if let Some(plan) = report.note(plan) {
        let mut turn = Turn {
            state,
            lease: &lease,
            plan: &plan,
            report: &mut report,
            cleaned_up: true,
            left: None,
        };
        draining = Box::pin(turn.carry_out(io)).await;
        (cleaned_up, left) = (turn.cleaned_up, turn.left);
    }
    report.receipt.duration_ms = Some(started.elapsed().as_millis() as u64);
    let (filed, copied) = {
        let (state, receipt) = (state.clone(), report.receipt.clone());
        let recorded =
            blocking::run(move || Ok(receipt::record(&state, &receipt, copy.as_deref()))).await;
        recorded.unwrap_or_else(|error| (Err(error), Ok(())))
    };
    // As on a full disk. The lease is then left, and a later command files what it knows of the turn.
    let is_filed = filed.is_ok();
    report.errors.extend(filed.and(copied).err());
    tracing::debug!("recorded");
    match left {
        Some(left) if is_filed => left.hand_over(state, lease).await,
        None if cleaned_up && is_filed => sweep::release(state, lease),
        _ => {}
    }
    // The container is let go and the receipt written, however slowly the output is read.
    if let Some((mut pumps, mut controls)) = draining {
        tokio::select! {
            // A late signal must not replace the status of a turn whose output is all written.
            biased;
            drained = pumps.finish() => report.errors.extend(drained.err()),
            signal = next_stop(&mut controls) => report.interrupted_by = Some(signal),
        }
    }
    report
}

/// Planning reads the keychain and packs files, and other turns may share this thread.
async fn plan_off_thread(
    state: &State,
    turn: &Name,
    request: Request,
    events: Events,
    notices: &mut Vec<String>,
) -> Result<Plan> {
    let (state, turn) = (state.clone(), turn.clone());
    let planning = blocking::run(move || {
        let mut notices = Vec::new();
        let plan = Plan::new(&state, &turn, request, &events, &mut notices)?;
        // A turn that could not be recorded does not run.
        audit::check_writable(&state)?;
        seal::machine_key(&state)?;
        Ok((plan, notices))
    });
    let (plan, said) = planning.await?;
    notices.extend(said);
    Ok(plan)
}

fn claim(state: &State, receipt: &mut Receipt, id: Name) -> Result<Lease> {
    receipt.id = id;
    let lease = Lease::take(
        state,
        &receipt.id,
        &files::pretty_json(&receipt.if_runner_dies()),
    )?;
    match lease {
        Some(lease) if !state.receipt_path(&receipt.id).exists() => Ok(lease),
        taken => {
            taken.into_iter().for_each(Lease::release);
            Err(name_taken(&receipt.id))
        }
    }
}

/// The next signal that asks for an end.
async fn next_stop(controls: &mut mpsc::Receiver<Control>) -> Signal {
    loop {
        match controls.recv().await {
            Some(Control::Signal(Signal::User1 | Signal::User2) | Control::Resize(_)) => {}
            Some(Control::Signal(signal)) => return signal,
            Some(Control::Kill) => return Signal::Terminate,
            None => std::future::pending().await,
        }
    }
}

/// A turn whose runner is alive, as it described itself when it began.
#[derive(Deserialize)]
pub struct Running {
    pub id: Name,
    pub started_at: jiff::Timestamp,
    pub session: Option<Name>,
    pub grants: RunningGrants,
}

#[derive(Deserialize)]
pub struct RunningGrants {
    pub agent: Option<String>,
    pub workspace: Option<String>,
}

/// Oldest first.
pub fn running(state: &State) -> Vec<Running> {
    let mut turns: Vec<Running> = Lease::live_notes(state)
        .iter()
        .filter_map(|note| serde_json::from_slice(note).ok())
        .collect();
    turns.retain(|turn| !state.receipt_path(&turn.id).exists());
    turns.sort_by_key(|turn| turn.started_at);
    turns
}
