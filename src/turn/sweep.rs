//! Clears up after runners that were killed. What fails here is tried again by the next command.

use std::path::PathBuf;
use std::time::Duration;

use super::receipt;
use crate::engine::Engine;
use crate::error::Result;
use crate::policy::Name;
use crate::state::State;
use crate::state::lease::Lease;

/// The engine finishes a request even if its sender has died. This is time enough for one.
const REQUEST_LANDS_WITHIN: Duration = Duration::from_millis(1500);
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

/// Files the receipts of dead runners' turns, and removes what they made. It asks the engine
/// nothing unless there are any.
pub async fn abandoned_turns(state: &State) {
    let sweep = |lease: Lease| async move {
        if !state.receipt_path(&lease.turn).exists()
            && let Ok(left_behind) = serde_json::from_slice::<serde_json::Value>(&lease.note())
// A spare's lease has no receipt in it.
&& left_behind["outcome"].is_object()
        {
            receipt::file(state, &lease.turn, &left_behind)?;
        }
        let engine = Engine::connect(state)?;
        let_requests_land(&lease).await;
        engine.clean_up(&lease.turn).await.map(|()| release(state, lease))
    };
    let sweeps = futures::future::join_all(Lease::abandoned(state).into_iter().map(sweep));
    for error in tokio::time::timeout(GIVE_UP_AFTER, sweeps).await.into_iter().flatten().filter_map(Result::err) {
        tracing::debug!(%error, "a dead runner's turn was not cleared up");
    }
}

/// Removes containers that have no lease: ones that a slow engine made after their turn was swept.
pub(super) async fn stray_containers(state: &State, engine: &Engine) {
    let sweep = async {
        for turn in engine.turns_present().await.into_iter().flatten().filter(|turn| !Lease::exists(state, turn)) {
            let _ = engine.clean_up(&turn).await;
        }
    };
    let _ = tokio::time::timeout(GIVE_UP_AFTER, sweep).await;
}
