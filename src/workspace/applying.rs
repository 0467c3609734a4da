//! An apply holds a lease, so that if it is killed half-way, the next command puts the user's files
//! back. Once it is done, it is recorded for `undo`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::apply::{Applied, is_interrupted, undo_killed};
use super::review::Review;
use super::undo_stack::{Action, Effects, Recording};
use crate::error::Result;
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::{State, files};
use crate::warnings::warn;

#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    applying: Name,
    /// A path need not be text.
    directory: Vec<u8>,
}

pub fn apply(state: &State, review: &Review<'_>) -> Result<Applied> {
    let pending = review.pending;
    with_lease(state, &pending.turn, pending.directory(), |scratch| {
        let recording = Recording::start(state, pending);
        let (applied, files) = review.apply(scratch)?;
        if review.count() > 0 {
            let refs = Vec::new();
            recording.finish(Action::Apply, Effects { files, refs });
        }
        Ok(applied)
    })
}

/// For work that writes the changes of `turn` in `directory`. It gets a place for scratch files,
/// which doesn't exist yet and goes with the lease.
pub(super) fn with_lease<T>(
    state: &State,
    turn: &Name,
    directory: &Path,
    work: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    let note = Note {
        version: 1,
        applying: turn.clone(),
        directory: directory.as_os_str().as_bytes().into(),
    };
    let lease = Lease::take_unnamed(state, &files::pretty_json(&note))?;
    let result = work(&state.scratch_path(&lease.turn));
    // If it failed and could not be undone, the abandoned lease has the next command try again.
    if !is_interrupted(directory, turn) {
        lease.release();
    }
    result
}

/// `None` if the note is not an apply's.
pub fn undo(state: &State, note: &[u8]) -> Option<Result<()>> {
    let Note {
        applying,
        directory,
        ..
    } = serde_json::from_slice(note).ok()?;
    let undone = undo_killed(state, &applying, Path::new(OsStr::from_bytes(&directory)));
    if let Err(error) = &undone {
        warn(format!("{error}; each command tries again"));
    }
    Some(undone)
}
