//! Writes pending changes into the user's directory: all of them, or none.
//!
//! The paths and contents are the agent's, so no link is followed, and no edit of the user's is
//! overwritten. Start reading at `Review::apply` below, and then `plan.rs` and
//! `staging.rs`.

mod commit;
pub(super) mod merge;
mod permissions;
mod plan;
mod recovery;
mod staging;
#[cfg(test)]
mod tests;
mod three_way;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;

use cap_std::fs::Dir;
use serde::{Deserialize, Serialize};

use super::changes::{Change, Counts, Side};
use super::path::RelPath;
use super::pending::Pending;
use super::preferences::git_preference;
use super::review::{Review, listed};
use super::tree::{Entry, Tree, entry_in};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::State;
use crate::state::files::copy_hashing;
use crate::text;
use crate::warnings::warn;
use merge::Merger;
use permissions::Permissions;
pub use plan::{Plan, Survey};
use staging::Staging;
#[cfg(test)]
use tests::kill_point;
use three_way::Markers;

/// Marks a moment between two changes to the disk. The tests stop an apply, and its recovery, at each one.
#[cfg(not(test))]
fn kill_point() {}

const RECOVERY_FIX: &str = "mend that; the next agentnode command then puts your files back";
const FAILED_FIX: &str =
    "your files are as they were, and the changes still pending; mend that, and apply again";

#[derive(Debug)]
pub struct Applied {
    pub counts: Counts,
    /// Files that the user had edited too.
    pub merged: Vec<RelPath>,
    /// Those where the edits collided, and which now have conflict markers.
    pub marked: Vec<RelPath>,
}

/// What an apply did to the user's files. The spans point into the pending changes' content.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Written {
    pub(super) changes: Vec<Change>,
    pub(super) permissions: Permissions,
}

/// The chosen changes, with each that is taken in part cut in two.
#[derive(Default)]
struct Cut {
    taken: Vec<Change>,
    /// From each partly applied text to the turn's.
    rests: Vec<Change>,
}

impl Review<'_> {
    /// Writes the chosen changes. The others stay pending.
    pub fn apply(&self, scratch: &Path) -> Result<(Applied, Written)> {
        let pending = self.pending;
        let _lock = pending.lock()?;
        let failure = format!(
            "cannot apply {} to `{}`",
            pending.turn,
            pending.directory().display()
        );
        let failed = |cause: io::Error| {
            Error::new(Code::ApplyFailed, format!("{failure}: {cause}")).fix(FAILED_FIX)
        };

        let tree = Tree::open(pending.directory()).map_err(failed)?;
        undo_interrupted(pending)?;
        let cut = self.cut().map_err(failed)?;
        let survey = Survey::of(&tree, &cut.taken).map_err(failed)?;
        self.check(survey.edited.iter().copied())?;
        let merger = Merger {
            content: &self.content,
            scratch,
            markers: self.markers(),
        };
        let plan = survey.merge(&tree, &merger).map_err(failed)?;
        if !plan.conflicts.is_empty() {
            return Err(self.conflict(&plan.conflicts));
        }
        self.refuse_stashed_work(&plan.due)?;
        self.refuse_outside_checkout(plan.due.iter())?;

        let permissions = Permissions::lost_by(&tree, &plan.due);
        let none = Permissions::default();
        write(&tree, &pending.turn, &plan.due, &self.content, &none)
            .map_err(|cause| cause.into_error(&failure, FAILED_FIX))?;
        self.leave_the_rest_pending(cut)?;
        let applied = Applied {
            counts: Counts::of(&self.chosen),
            merged: plan.merged,
            marked: plan.marked,
        };
        let written = Written {
            changes: plan.due,
            permissions,
        };
        Ok((applied, written))
    }

    /// Adds the partly applied texts to the content.
    fn cut(&self) -> io::Result<Cut> {
        let mut cut = Cut::default();
        for change in &self.chosen {
            let mut taken = change.clone();
            if let Some(partial) = self.partial.get(&change.path) {
                let middle = merge::append(&self.content, partial.kind, partial.text.as_slice())?;
                taken.after = Some(middle.clone());
                cut.rests.push(Change {
                    before: Some(middle),
                    ..change.clone()
                });
            }
            cut.taken.push(taken);
        }
        if !cut.rests.is_empty() {
            // The index is about to point at them.
            self.content.sync_data()?;
        }
        Ok(cut)
    }

    fn leave_the_rest_pending(&self, mut cut: Cut) -> Result<()> {
        if !cut.rests.is_empty() {
            self.pending.replace_changes(&cut.rests)?;
        }
        cut.taken
            .retain(|change| !self.partial.contains_key(&change.path));
        self.pending.remove_changes(&cut.taken)
    }

    fn markers(&self) -> Option<Markers> {
        if !self.marks_conflicts {
            return None;
        }
        Some(Markers {
            theirs: format!("turn {}", self.pending.turn),
            style: git_preference(self.pending.directory(), "merge.conflictStyle"),
        })
    }

    fn conflict(&self, paths: &[RelPath]) -> Error {
        let turn = self.pending.as_typed();
        let files = text::count(paths.len(), "file");
        let mut cause = format!(
            "nothing was applied: {files} that the turn changed would overwrite your own work"
        );
        let mut fix = format!(
            "set your versions aside and run `agentnode apply {turn}`; or apply other paths with `-- PATH`; or use `--branch NAME` once the turn has ended, and merge with git"
        );
        if self.marks_conflicts {
            cause += ", and markers need a text file on both sides";
        } else {
            fix = format!("add `--conflict-markers` to write both versions of a text; or {fix}");
        }
        Error::new(Code::ApplyConflict, cause)
            .details(listed(&Vec::from_iter(paths)))
            .fix(fix)
    }

    /// Drops the chosen changes alone.
    pub fn discard(&self) -> Result<Counts> {
        let _lock = self.pending.lock()?;
        undo_interrupted(self.pending)?;
        self.pending.remove_changes(&self.chosen)?;
        Ok(Counts::of(&self.chosen))
    }
}

pub(super) struct WriteFailure {
    cause: io::Error,
    /// Whether some files are still to be put back.
    is_interrupted: bool,
}

impl WriteFailure {
    /// `fix` is for when the user's files are as they were.
    pub fn into_error(self, step: &str, fix: &str) -> Error {
        let error = Error::new(Code::ApplyFailed, format!("{step}: {}", self.cause));
        error.fix(if self.is_interrupted {
            RECOVERY_FIX
        } else {
            fix
        })
    }
}

/// Makes all of these changes, or none. `earlier` has the permissions of files that come back.
pub(super) fn write(
    tree: &Tree,
    turn: &Name,
    changes: &[Change],
    content: &File,
    earlier: &Permissions,
) -> Result<(), WriteFailure> {
    let written = match Staging::create(tree, turn) {
        Ok(staging) => staging.commit(changes.to_vec(), content, earlier),
        Err(error) => Err(error),
    };
    written.map_err(|cause| WriteFailure {
        cause,
        is_interrupted: tree.root.symlink_metadata(staging::name_for(turn)).is_ok(),
    })
}

/// Works even on changes that can't be read.
pub fn discard(pending: &Pending) -> Result<()> {
    let _lock = pending.lock()?;
    undo_interrupted(pending).and_then(|()| pending.remove())
}

/// Undoes what a killed apply of `turn` left in `directory`, if it left anything, and tells the user.
pub fn undo_killed(state: &State, turn: &Name, directory: &Path) -> Result<()> {
    // A patch has no pending changes, and those of a turn may be gone. Then no other apply can be using them.
    let _lock = match Pending::of_turn(state, turn)? {
        Some(pending) => pending.lock().ok(),
        None => None,
    };
    if !directory.exists() {
        let staging = staging::name_for(turn);
        warn(format!(
            "an apply of {turn} was interrupted in {}, which is gone. If you moved it, your replaced files are in its \
             {staging}; move it back, and apply again",
            directory.display()
        ));
    }
    undo_in(directory, turn)
}

/// Whether an apply of `turn` has left something in `directory` that is still to be undone.
pub fn is_interrupted(directory: &Path, turn: &Name) -> bool {
    directory
        .join(staging::name_for(turn))
        .symlink_metadata()
        .is_ok()
}

pub(super) fn undo_interrupted(pending: &Pending) -> Result<()> {
    undo_in(pending.directory(), &pending.turn)
}

pub(super) fn undo_in(directory: &Path, turn: &Name) -> Result<()> {
    let recovered = match Tree::open(directory) {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ) =>
        {
            return Ok(());
        }
        tree => tree.and_then(|tree| recovery::recover(&tree, turn)),
    };
    let step = || {
        format!(
            "cannot undo an interrupted apply of {turn} in `{}`",
            directory.display()
        )
    };
    if let Some(recovery) = recovered
        .context(Code::ApplyFailed, step)
        .map_err(|error| error.fix(RECOVERY_FIX))?
    {
        for line in recovery.report(turn, directory) {
            warn(line);
        }
    }
    Ok(())
}

/// What is at a path now.
#[derive(PartialEq)]
enum Found {
    Nothing,
    File(crate::wire::files::FileKind, String),
    Directory,
    Other,
}

impl Found {
    fn at(dir: &Dir, name: &OsStr) -> io::Result<Self> {
        Ok(match entry_in(dir, name)? {
            Entry::Missing => Self::Nothing,
            Entry::Directory => Self::Directory,
            Entry::Special => Self::Other,
            Entry::File(mut file) => Self::File(
                file.kind,
                copy_hashing(&mut file.content, &mut io::sink())?.1,
            ),
        })
    }

    fn is(&self, side: Option<&Side>) -> bool {
        match (self, side) {
            (Self::Nothing, None) => true,
            (Self::File(kind, sha256), Some(side)) => *kind == side.kind && *sha256 == side.sha256,
            _ => false,
        }
    }
}
