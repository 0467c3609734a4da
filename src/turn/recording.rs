//! A turn's name, and the lease that holds it.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::Name;
use crate::receipt::{self, Receipt};
use crate::state::lease::Lease;
use crate::state::{State, files};

/// How a turn is recorded. It is apart from the request, so that even a refusal gets its receipt.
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
        if let Some(id) = &self.id {
            let id = Name::parse(id)?;
            if state.receipt_path(&id).exists() {
                return Err(name_taken(&id));
            }
        }
        if let Some(path) = &self.receipt_copy {
            receipt::check_copy_path(path)?;
        }
        Ok(())
    }
}

fn name_taken(id: &Name) -> Error {
    Error::usage(
        format!("there is already a turn named `{id}`"),
        "choose another `--id`, or leave it out",
    )
}

/// Takes the receipt's id. The lease holds the receipt to file if this runner dies.
pub(super) fn claim(state: &State, receipt: &Receipt) -> Result<Lease> {
    let note = files::pretty_json(&receipt.if_runner_dies());
    let Some(lease) = Lease::take(state, &receipt.id, &note)? else {
        return Err(name_taken(&receipt.id));
    };
    if state.receipt_path(&receipt.id).exists() {
        lease.release();
        return Err(name_taken(&receipt.id));
    }
    Ok(lease)
}

/// The turns whose runners are alive, oldest first, as each described itself when it began.
pub fn running(state: &State) -> Vec<Receipt> {
    let mut turns = Vec::new();
    for note in Lease::live_notes(state) {
        // Other leases are those of spares, and of `apply`.
        if let Ok(turn) = serde_json::from_slice::<Receipt>(&note)
            && !state.receipt_path(&turn.id).exists()
        {
            turns.push(turn);
        }
    }
    turns.sort_by(|one, other| one.started_at.cmp(&other.started_at));
    turns
}
