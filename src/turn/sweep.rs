//! Clears up after runners that were killed. What fails here is tried again by the next command.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::StreamExt;

use super::{blocking, receipt, rescue};
use crate::engine::Engine;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::State;
use crate::state::lease::Lease;

/// The engine finishes a request even if its sender has died. This is time enough for one.
const REQUEST_LANDS_WITHIN: Duration = Duration::from_millis(1500);
const STRAYS_SOUGHT_EVERY: Duration = Duration::from_secs(60);
const ENGINE_NOTE: &str = "engine";
const RESCUES_AT_ONCE: usize = 4;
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
    std::fs::write(&path, engine.address()).context(Code::StateFailed, || {
        format!("cannot write `{}`", path.display())
    })
}

fn noted_engine(state: &State, turn: &Name) -> Option<String> {
    std::fs::read_to_string(state.root().join(format!("scratch/{turn}/{ENGINE_NOTE}")))
        .ok()
        .filter(|it| !it.is_empty())
}

/// Dead runners' turns that no command has been able to clear up, each with its engine.
pub(super) fn left_elsewhere(state: &State) -> Vec<(Lease, String)> {
    Lease::abandoned(state)
        .into_iter()
        .filter_map(|lease| Some((noted_engine(state, &lease.turn)?, lease)))
        .map(|(engine, lease)| (lease, engine))
        .collect()
}

/// Gathers the changes of dead runners' turns, files their receipts, and removes what they made on this engine.
/// It asks the engine nothing unless there are any.
pub async fn abandoned_turns(state: &State) {
    let leases = Lease::abandoned(state);
    // Gathering starts a container.
    if leases.is_empty() || state.is_dry_run {
        return;
    }
    // First, so that the receipts can count the changes.
    let rescues =
        futures::stream::iter(&leases).map(|lease| Box::pin(rescue::attempt(state, lease)));
    let rescued: Vec<_> = rescues.buffered(RESCUES_AT_ONCE).collect().await;
    let sweeps = leases
        .into_iter()
        .zip(rescued)
        .map(|(lease, rescued)| async move {
            let state = rescued.map_or_else(|| state.clone(), |note| note.on_its_engine(state));
            if let Err(error) = clear_up(&state, lease).await {
                tracing::debug!(%error, "a dead runner's turn was not cleared up");
            }
        });
    futures::future::join_all(sweeps).await;
}

async fn clear_up(state: &State, lease: Lease) -> Result<()> {
    let (note, turn, own_state) = (lease.note(), lease.turn.clone(), state.clone());
    // Both wait for locks, and other turns may share this thread.
    let acted = blocking::run(move || Ok(act_on_note(&own_state, &turn, &note))).await?;
    let recorded = match acted {
        Acted::UndidApply(undone) => return undone.map(|()| lease.release()),
        // The lease may outlast the log's current file, and the turn must not be logged twice.
        Acted::FiledReceipt(filed) => filed.map(|()| lease.clear_note()),
        Acted::Nothing => Ok(()),
    };
    if rescue::is_owed(state, &lease.turn) {
        return recorded;
    }
    let removing = async {
        let engine = Engine::connect(state).await?;
        if noted_engine(state, &lease.turn).is_some_and(|noted| noted != engine.address()) {
            return recorded;
        }
        let_requests_land(&lease).await;
        engine
            .clean_up(&lease.turn)
            .await
            .and(recorded)
            .map(|()| release(state, lease))
    };
    tokio::time::timeout(GIVE_UP_AFTER, removing)
        .await
        .context(Code::EngineFailed, || "the engine is slow")?
}

enum Acted {
    UndidApply(Result<()>),
    FiledReceipt(Result<()>),
    /// As for a spare's lease.
    Nothing,
}

fn act_on_note(state: &State, turn: &Name, note: &[u8]) -> Acted {
    if let Some(undone) = super::applying::undo(state, note) {
        return Acted::UndidApply(undone);
    }
    match serde_json::from_slice::<serde_json::Value>(note) {
        Ok(note) if note["outcome"].is_object() => {
            Acted::FiledReceipt(receipt::complete(state, turn, &note))
        }
        _ => Acted::Nothing,
    }
}

/// Removes containers that have no lease: ones that a slow engine made after their turn was swept.
pub(super) async fn stray_containers(state: &State, engine: &Engine) {
    // Each turn of a batch would list all the others.
    static LAST: Mutex<Option<(String, Instant)>> = Mutex::new(None);
    {
        let (mut last, place) = (
            LAST.lock().unwrap_or_else(PoisonError::into_inner),
            format!("{} {}", state.owner(), engine.address()),
        );
        if last
            .as_ref()
            .is_some_and(|(known, at)| *known == place && at.elapsed() < STRAYS_SOUGHT_EVERY)
        {
            return;
        }
        *last = Some((place, Instant::now()));
    }
    let sweep = async {
        for turn in engine
            .turns_present()
            .await
            .into_iter()
            .flatten()
            .filter(|turn| !Lease::exists(state, turn))
        {
            let _ = engine.clean_up(&turn).await;
        }
    };
    let _ = tokio::time::timeout(GIVE_UP_AFTER, sweep).await;
}
