//! Clears up after runners that were killed. What fails here is tried again by the next command.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::receipt;
use crate::engine::Engine;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::State;
use crate::state::lease::Lease;

/// The engine finishes a request even if its sender has died. This is time enough for one.
const REQUEST_LANDS_WITHIN: Duration = Duration::from_millis(1500);
const STRAYS_SOUGHT_EVERY: Duration = Duration::from_secs(60);
const ENGINE_NOTE: &str = "engine";
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

/// A private directory that lasts as long as the turn's lease.
pub(super) fn scratch_dir(state: &State, turn: &Name) -> Result<PathBuf> {
    state.dir(format!("scratch/{turn}"))
}

pub(super) fn release(state: &State, lease: Lease) {
    let _ = std::fs::remove_dir_all(state.root().join(format!("scratch/{}", lease.turn)));
    lease.release();
}

pub(super) async fn let_requests_land(lease: &Lease) {
    tokio::time::sleep(REQUEST_LANDS_WITHIN.saturating_sub(lease.since_touched())).await;
}

/// Tells a later sweep which engine to look on.
pub(super) fn note_engine(state: &State, lease: &Lease, engine: &Engine) -> Result<()> {
    let path = scratch_dir(state, &lease.turn)?.join(ENGINE_NOTE);
    std::fs::write(&path, engine.address()).context(Code::StateFailed, || format!("cannot write `{}`", path.display()))
}

fn noted_engine(state: &State, turn: &Name) -> Option<String> {
    std::fs::read_to_string(state.root().join(format!("scratch/{turn}/{ENGINE_NOTE}"))).ok().filter(|it| !it.is_empty())
}

/// Dead runners' turns that no command has been able to clear up, each with its engine.
pub(super) fn left_elsewhere(state: &State) -> Vec<(Lease, String)> {
    Lease::abandoned(state)
        .into_iter()
        .filter_map(|lease| Some((noted_engine(state, &lease.turn)?, lease)))
        .map(|(engine, lease)| (lease, engine))
        .collect()
}

/// Files the receipts of dead runners' turns, and removes what they made on this engine. It asks the engine
/// nothing unless there are any.
pub async fn abandoned_turns(state: &State) {
    let sweep = |lease: Lease| async move {
        let note = lease.note();
        if let Some(undone) = super::applying::undo(state, &note) {
            return undone.map(|()| lease.release());
        }
        // A spare's lease has no receipt in it.
        let recorded = match serde_json::from_slice::<serde_json::Value>(&note) {
            Ok(note) if note["outcome"].is_object() => {
                // The lease may outlast the log's current file, and the turn must not be logged twice.
                receipt::complete(state, &lease.turn, &note).map(|()| lease.clear_note())
            }
            _ => Ok(()),
        };
        let engine = Engine::connect(state).await?;
        if noted_engine(state, &lease.turn).is_some_and(|noted| noted != engine.address()) {
            return recorded;
        }
        let_requests_land(&lease).await;
        engine.clean_up(&lease.turn).await.and(recorded).map(|()| release(state, lease))
    };
    let sweeps = futures::future::join_all(Lease::abandoned(state).into_iter().map(sweep));
    for error in tokio::time::timeout(GIVE_UP_AFTER, sweeps).await.into_iter().flatten().filter_map(Result::err) {
        tracing::debug!(%error, "a dead runner's turn was not cleared up");
    }
}

/// Removes containers that have no lease: ones that a slow engine made after their turn was swept.
pub(super) async fn stray_containers(state: &State, engine: &Engine) {
    // Each turn of a batch would list all the others.
    static LAST: Mutex<Option<(String, Instant)>> = Mutex::new(None);
    {
        let (mut last, place) =
            (LAST.lock().unwrap_or_else(PoisonError::into_inner), format!("{} {}", state.owner(), engine.address()));
        if last.as_ref().is_some_and(|(known, at)| *known == place && at.elapsed() < STRAYS_SOUGHT_EVERY) {
            return;
        }
        *last = Some((place, Instant::now()));
    }
    let sweep = async {
        for turn in engine.turns_present().await.into_iter().flatten().filter(|turn| !Lease::exists(state, turn)) {
            let _ = engine.clean_up(&turn).await;
        }
    };
    let _ = tokio::time::timeout(GIVE_UP_AFTER, sweep).await;
}
