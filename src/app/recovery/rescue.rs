//! Gathers the changes of a turn that ended without them: its runner was killed, or its container
//! was lost. No command is run on its workspace.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::Engine;
use crate::error::{Code, Error, Result};
use crate::policy::Policy;
use crate::sandbox::rescue_note::{self, RescueNote};
use crate::sandbox::{Launcher, Placement, Runner, Sandbox, sent};
use crate::state::lease::Lease;
use crate::state::{State, files};
use crate::turn::{self, Session};
use crate::warnings::warn;
use crate::workspace::{Counts, Pending, Selection, Snapshot};
use crate::{blocking, clock};

/// A workspace that can't be gathered must not hold up every later command.
const MOST_ATTEMPTS: u32 = 3;
const ENGINE_ANSWERS_WITHIN: Duration = Duration::from_secs(10);
const REOPENS_WITHIN: Duration = Duration::from_secs(180);

/// Gathers what an abandoned lease is owed, and says so. Returns its note if that is now done with.
pub async fn attempt(runner: &Runner, lease: &Arc<Lease>) -> Option<RescueNote> {
    let note = match RescueNote::load(&runner.state, &lease.turn) {
        Ok(note) => note?,
        Err(error) => {
            let fix = format!("`agentnode discard {}` drops them", lease.turn);
            warn(format!(
                "the changes of a turn that was cut short can't be gathered: {error}; {fix}"
            ));
            return None;
        }
    };
    let turn = &note.turn;
    let has_sound_session = note.session.is_some() && note.session_record(&runner.state).is_ok();
    match Box::pin(gather(&note.on_its_engine(runner), lease, &note)).await {
        Ok(counts) if counts == Counts::default() => {}
        Ok(counts) => warn(format!(
            "turn {turn} was cut short; recovered: {counts}; see `agentnode diff {turn}`"
        )),
        // Its files are safe in the session, whose next turn gathers them.
        Err(error) if has_sound_session => {
            tracing::debug!(%error, "a session's changes were not gathered")
        }
        Err(error) if error.code == Code::NothingPending => {
            warn(format!("turn {turn} was cut short, and {error}"))
        }
        Err(error) => {
            warn(format!(
                "turn {turn} was cut short, and its changes are still on its engine: {error}; \
                `agentnode collect {turn}` tries again, and `agentnode discard {turn}` drops them"
            ));
            return None;
        }
    }
    rescue_note::remove(&runner.state, &lease.turn);
    Some(note)
}

async fn gather(runner: &Runner, lease: &Arc<Lease>, note: &RescueNote) -> Result<Counts> {
    let state = &runner.state;
    // The runner got that far.
    if Pending::of_turn(state, &note.turn)?.is_some() {
        return Ok(Counts::default());
    }
    if note.attempts >= MOST_ATTEMPTS {
        return Err(Error::new(
            Code::WorkspaceFailed,
            format!("{MOST_ATTEMPTS} attempts to gather them failed"),
        ));
    }
    let mut session = None;
    if note.session.is_some() {
        let Some(record) = note.session_record(state)? else {
            return Ok(Counts::default());
        };
        let Some(unfinished) = Session::unfinished(state, &record)? else {
            return Ok(Counts::default());
        };
        session = Some(Arc::new(unfinished));
    }
    let engine = within(ENGINE_ANSWERS_WITHIN, its_engine(runner, note)).await?;
    let mut placement = Placement::default();
    let launcher = within(
        ENGINE_ANSWERS_WITHIN,
        Launcher::check(runner, &engine, &note.spec, &mut placement),
    )
    .await?;

    let mut counted = note.clone();
    counted.attempts += 1;
    // A full disk must not keep the attempt from being made.
    let _ = counted.save(state);

    let snapshot = {
        let state = state.clone();
        let session = session.clone();
        blocking::run(move || snapshot_of(&state, &counted, session.as_deref())).await?
    };
    let policy = note.policy();
    let selection = selection_of(state, &policy)?;
    let destination = turn::destination(
        state,
        &note.turn,
        &lease.turn,
        session.as_deref(),
        note.prompt.clone(),
        &policy,
    )?;
    let Some(mut sandbox) = within(REOPENS_WITHIN, Sandbox::recover(&launcher, lease)).await?
    else {
        return Err(Error::new(
            Code::NothingPending,
            "its changes are lost, as the engine no longer has its files",
        ));
    };
    let gathered = sandbox.gather(snapshot, selection, destination).await;
    sandbox.close().await;
    let (gathered, snapshot) = gathered?;
    if let Some(session) = session {
        let turn = note.turn.clone();
        blocking::run(move || session.end_rescued_turn(&turn, &snapshot)).await?;
    }
    Ok(gathered.counts)
}

async fn within<T>(limit: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
    match clock::timeout(limit, request).await {
        Ok(answer) => answer,
        Err(clock::TimedOut) => Err(Error::new(
            Code::EngineUnavailable,
            "the engine did not answer",
        )),
    }
}

async fn its_engine(runner: &Runner, note: &RescueNote) -> Result<Engine> {
    let engine = runner.connect().await?;
    if engine.address() != note.engine_address {
        let cause = format!(
            "that is at {}, and this one is at {}",
            note.engine_address,
            engine.address()
        );
        return Err(Error::new(Code::EngineUnavailable, cause));
    }
    Ok(engine)
}

fn selection_of(state: &State, policy: &Policy) -> Result<Selection> {
    Selection::of(policy, state)?
        .ok_or_else(|| Error::new(Code::StateFailed, "its note names no workspace"))
}

fn snapshot_of(state: &State, note: &RescueNote, session: Option<&Session>) -> Result<Snapshot> {
    let dir = state.scratch_path(&note.lease);
    let mut earlier = match session {
        Some(session) => session.earlier()?,
        None => sent::load(&dir)?,
    };
    // As after a loss of power. Every file would then differ from what was sent.
    if !earlier
        .spool
        .metadata()
        .is_ok_and(|spool| spool.len() >= note.spool_bytes)
    {
        return Err(files::damaged(&dir.join(sent::SPOOL), "it was cut short"));
    }
    earlier.is_unfinished = true;
    let policy = note.policy();
    Snapshot::take(
        &selection_of(state, &policy)?,
        &dir,
        policy.limits.disk_bytes,
        Some(earlier),
    )
}
