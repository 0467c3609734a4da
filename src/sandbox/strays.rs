//! Containers that have no lease: ones that a slow engine made after their turn was swept.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::engine::Engine;
use crate::state::State;
use crate::state::lease::Lease;

const SOUGHT_EVERY: Duration = Duration::from_secs(60);
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

/// What fails here is tried again after a later turn.
pub async fn remove(state: &State, engine: &Engine) {
    if !is_due(format!("{} {}", state.owner(), engine.address())) {
        return;
    }
    let removing = async {
        for turn in engine.turns_present().await.unwrap_or_default() {
            if !Lease::exists(state, &turn) {
                let _ = engine.clean_up(&turn).await;
            }
        }
    };
    let _ = tokio::time::timeout(GIVE_UP_AFTER, removing).await;
}

/// Otherwise each turn of a batch would list all the others.
fn is_due(place: String) -> bool {
    static LAST: Mutex<Option<(String, Instant)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if last
        .as_ref()
        .is_some_and(|(known, at)| *known == place && at.elapsed() < SOUGHT_EVERY)
    {
        return false;
    }
    *last = Some((place, Instant::now()));
    true
}
