//! Clears up after runners that were killed. Every command does this first, and what fails is tried
//! again by the next.

mod rescue;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;

use crate::blocking;
use crate::engine::{Engine, NATIVE};
use crate::error::{Code, Context, Result};
use crate::receipt::{self, Receipt};
use crate::sandbox::{Runner, rescue_note};
use crate::state::State;
use crate::state::lease::Lease;
use crate::turn::Request;

const RESCUES_AT_ONCE: usize = 4;
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

/// Sweeps on the engine that the turn will use.
pub async fn before_turn(runner: &Runner, request: Option<&Request>) {
    let leases = abandoned(runner);
    if !leases.is_empty() {
        let runner = request.map_or_else(|| runner.clone(), |request| request.runner(runner));
        Box::pin(sweep_up(&runner, leases)).await;
    }
}

/// Gathers the changes of dead runners' turns, files their receipts, and removes what they made on
/// this engine. It asks the engine nothing unless there are any.
pub async fn sweep(runner: &Runner) {
    sweep_up(runner, abandoned(runner)).await;
}

fn abandoned(runner: &Runner) -> Vec<Arc<Lease>> {
    // Gathering starts a container.
    if runner.is_dry_run {
        return Vec::new();
    }
    Lease::abandoned(&runner.state)
        .into_iter()
        .map(Arc::new)
        .collect()
}

async fn sweep_up(runner: &Runner, leases: Vec<Arc<Lease>>) {
    // First, so that the receipts can count the changes.
    let rescues: Vec<_> = leases
        .iter()
        .map(|lease| rescue::attempt(runner, lease))
        .collect();
    let rescued: Vec<_> = futures::stream::iter(rescues)
        .buffered(RESCUES_AT_ONCE)
        .collect()
        .await;

    let sweeps = leases.iter().zip(rescued).map(|(lease, note)| async move {
        let runner = note.map_or_else(|| runner.clone(), |note| note.on_its_engine(runner));
        if let Err(error) = clear_up(&runner, lease).await {
            tracing::debug!(%error, "a dead runner's turn was not cleared up");
        }
    });
    futures::future::join_all(sweeps).await;
}

/// What an abandoned lease's note called for, and how that went.
enum Acted {
    UndidApply(Result<()>),
    /// A spare's lease has no receipt to file.
    FiledAnyReceipt(Result<()>),
}

async fn clear_up(runner: &Runner, lease: &Arc<Lease>) -> Result<()> {
    let state = runner.state.clone();
    let noted = Arc::clone(lease);
    // Both wait for locks, and other turns may share this thread.
    let filed = match blocking::run(move || Ok(act_on_note(&state, &noted))).await? {
        Acted::UndidApply(undone) => {
            undone?;
            lease.release();
            return Ok(());
        }
        Acted::FiledAnyReceipt(filed) => filed,
    };
    if rescue_note::exists(&runner.state, &lease.turn) {
        return filed;
    }
    let removing = async {
        let noted = lease.noted_engine();
        let engine = match noted.as_deref() {
            Some(NATIVE) if let Some(native) = Engine::native_if_used(&runner.state) => native,
            Some(address) => runner.at(address).connect().await?,
            None => runner.connect().await?,
        };
        if noted.is_some_and(|noted| noted != engine.address()) {
            return filed;
        }
        // Only a daemon finishes a request whose sender has died.
        if engine.address() != NATIVE {
            lease.let_requests_land().await;
        }
        engine.clean_up(&lease.turn).await?;
        filed?;
        lease.release();
        Ok(())
    };
    tokio::time::timeout(GIVE_UP_AFTER, removing)
        .await
        .context(Code::EngineFailed, || "the engine is slow")?
}

fn act_on_note(state: &State, lease: &Lease) -> Acted {
    let note = lease.note();
    if let Some(undone) = crate::workspace::applying::undo(state, &note) {
        return Acted::UndidApply(undone);
    }
    let Ok(left) = serde_json::from_slice::<Receipt>(&note) else {
        return Acted::FiledAnyReceipt(Ok(()));
    };
    let filed = receipt::file_for_dead_runner(state, left);
    if filed.is_ok() {
        // The lease may outlast the log's current file, and the turn must not be logged twice.
        lease.clear_note();
    }
    Acted::FiledAnyReceipt(filed)
}
