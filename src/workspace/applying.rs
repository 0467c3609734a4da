//! An apply holds a lease, so that if it is killed half-way, the next command puts the user's files
//! back. Once it is done, it is recorded for `undo`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::apply::{Applied, Written, is_interrupted, undo_killed};
use super::branch::{BranchRequest, Branches};
use super::moved_ref;
use super::pending::Pending;
use super::review::Review;
use super::undo_stack::{Action, Effects, Recording};
use crate::error::{Code, Context, Result};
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

/// Writes the chosen changes. With the last of them come the agent's other branches, if it made any.
pub fn apply(
    state: &State,
    review: &Review<'_>,
    allows_sensitive: bool,
) -> Result<(Applied, Option<Branches>)> {
    let pending = review.pending;
    with_lease(state, &pending.turn, pending.directory(), |scratch| {
        let recording = Recording::start(state, pending);
        let (applied, files) = review.apply(scratch)?;
        let mut branches = None;
        if review.count_left() == 0 && !pending.other_branches().is_empty() {
            match make_other_branches(review, allows_sensitive, scratch) {
                Ok(made) => branches = Some(made),
                Err(error) if review.count() == 0 => return Err(error),
                // The files are in place, so the apply has succeeded.
                Err(error) => warn(format!(
                    "the agent's other branches stay pending: {error}; {}",
                    error
                        .fix
                        .as_deref()
                        .unwrap_or("`agentnode diff` shows them")
                )),
            }
        }
        let refs: Vec<_> = branches.iter().flat_map(|made| made.refs.clone()).collect();
        if review.count() > 0 || !refs.is_empty() {
            recording.finish(Action::Apply, Effects { files, refs });
        }
        Ok((applied, branches))
    })
}

fn make_other_branches(
    review: &Review<'_>,
    allows_sensitive: bool,
    scratch: &Path,
) -> Result<Branches> {
    let _lock = review.pending.lock()?;
    let request = BranchRequest {
        name: None,
        is_squashed: false,
        message: None,
        allows_sensitive,
        batch: None,
    };
    let branches = Branches::prepare(review, &request, scratch)?;
    move_refs(review.pending, &branches, scratch)?;
    Ok(branches)
}

/// Leaves the user's files alone, unless the branch is the one that is checked out.
pub fn apply_as_branch(
    state: &State,
    pending: &Pending,
    request: &BranchRequest<'_>,
) -> Result<Branches> {
    let root = pending.directory();
    with_lease(state, &pending.turn, root, |scratch| {
        let recording = Recording::start(state, pending);
        let lock = pending.lock()?;
        let mut review = Review::of(pending)?;
        review.narrow_to(&[])?;
        let branches = Branches::prepare(&review, request, scratch)?;
        let mut files = Written::default();
        if let Some(checked_out) = branches.refs.iter().find(|moved| moved.has_index) {
            let step = || {
                format!(
                    "nothing was added to `{}`, which is checked out",
                    checked_out.branch()
                )
            };
            let checked = checked_out
                .check_index(root)
                .context(Code::ApplyConflict, step);
            checked.map_err(|error| {
                error.fix("commit or unstage what you have staged, and apply again")
            })?;
            drop(lock);
            files = review.apply(scratch)?.1;
        }
        move_refs(pending, &branches, scratch)?;
        let refs = branches.refs.clone();
        recording.finish(Action::Apply, Effects { files, refs });
        Ok(branches)
    })
}

/// After this, nothing of the turn is pending.
fn move_refs(pending: &Pending, branches: &Branches, scratch: &Path) -> Result<()> {
    moved_ref::move_forward(
        pending.directory(),
        &branches.refs,
        &branches.log_message,
        scratch,
    )
    .context(Code::ApplyFailed, || "cannot make the branch")?;
    if pending.dir().exists() {
        pending.remove()?;
    }
    Ok(())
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
