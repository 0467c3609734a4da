//! An apply holds a lease, so that if it is killed half-way, the next command puts the user's files back.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::apply::{Applied, is_interrupted, undo_killed};
use super::review::Review;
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
    let applying = review.pending.turn.clone();
    let directory = review.pending.directory().as_os_str().as_bytes().into();
    let lease = Lease::take(
        state,
        &Name::random(),
        &files::pretty_json(&Note {
            version: 1,
            applying,
            directory,
        }),
    )?;
    let applied = review.apply();
    // If it failed and could not be undone, the abandoned lease has the next command try again.
    if let Some(lease) = lease
        && !is_interrupted(review.pending.directory(), &review.pending.turn)
    {
        lease.release();
    }
    applied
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
