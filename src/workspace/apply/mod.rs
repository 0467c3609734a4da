//! Writes pending changes into the user's directory: all of them, or none.
//!
//! The paths and contents are the agent's, so no link is followed, and no edit of the user's is
//! overwritten. Start reading at `Review::apply` below, and then `staging.rs`.

mod commit;
pub(super) mod merge;
mod recovery;
mod staging;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::path::Path;

use cap_std::fs::Dir;

use super::changes::{Change, Counts, Side};
use super::path::RelPath;
use super::pending::Pending;
use super::review::{Review, listed};
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::State;
use crate::state::files::copy_hashing;
use crate::text;
use crate::warnings::warn;
use staging::Staging;
#[cfg(test)]
use tests::kill_point;

/// Marks a moment between two changes to the disk. The tests stop an apply, and its recovery, at each one.
#[cfg(not(test))]
fn kill_point() {}

const RECOVERY_FIX: &str = "mend that; the next agentnode command then puts your files back";

#[derive(Debug)]
pub struct Applied {
    pub counts: Counts,
    /// Files that the user had edited too.
    pub merged: Vec<RelPath>,
}

impl Review<'_> {
    /// Writes the chosen changes. The others stay pending.
    pub fn apply(&self) -> Result<Applied> {
        let pending = self.pending;
        let _lock = self.pending.lock()?;
        let step = || {
            format!(
                "cannot apply {} to `{}`",
                pending.turn,
                pending.directory().display()
            )
        };
        let failed = |error: Error| {
            error.fix("your files are as they were, and the changes still pending; mend that, and apply again")
        };

        let tree = Tree::open(pending.directory())
            .context(Code::ApplyFailed, step)
            .map_err(failed)?;
        undo_interrupted(pending)?;
        let (mut due, edited) = survey(&tree, &self.chosen)
            .context(Code::ApplyFailed, step)
            .map_err(failed)?;
        // Staging checks what it writes, but a merge has a hash of its own.
        self.check(edited.iter().copied())?;
        let mut merged = Vec::new();
        let mut conflicts = Vec::new();
        for change in edited {
            match merge::merge(&tree, change, &self.content)
                .context(Code::ApplyFailed, step)
                .map_err(failed)?
            {
                Some(joined) => merged.push(due.push_mut(joined).path.clone()),
                None => conflicts.push(&change.path),
            }
        }
        if !conflicts.is_empty() {
            return Err(conflict(pending, &conflicts));
        }
        self.refuse_stashed_work(&due)?;
        self.refuse_outside_checkout(due.iter())?;
        let staging = Staging::create(&tree, &pending.turn)
            .context(Code::ApplyFailed, step)
            .map_err(failed)?;
        let committed = staging
            .commit(due, &self.content)
            .context(Code::ApplyFailed, step);
        if is_interrupted(pending.directory(), &pending.turn) {
            committed.map_err(|error| error.fix(RECOVERY_FIX))?;
        } else {
            committed.map_err(failed)?;
        }
        pending.remove_changes(&self.chosen)?;
        Ok(Applied {
            counts: Counts::of(&self.chosen),
            merged,
        })
    }

    /// Drops the chosen changes alone.
    pub fn discard(&self) -> Result<Counts> {
        let _lock = self.pending.lock()?;
        undo_interrupted(self.pending)?;
        self.pending.remove_changes(&self.chosen)?;
        Ok(Counts::of(&self.chosen))
    }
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

fn undo_in(directory: &Path, turn: &Name) -> Result<()> {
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

/// Returns the changes that are still to be made, and those of files that the user has changed too.
fn survey<'a>(tree: &Tree, changes: &'a [Change]) -> io::Result<(Vec<Change>, Vec<&'a Change>)> {
    let deleted: HashSet<_> = changes
        .iter()
        .filter(|change| change.after.is_none())
        .map(|change| &change.path)
        .collect();
    let emptied: HashSet<_> = deleted.iter().flat_map(|path| path.ancestors()).collect();
    let mut due = Vec::new();
    let mut conflicts = Vec::new();
    for change in changes {
        let naming = |error: io::Error| io::Error::other(format!("{}: {error}", change.path));
        let found = match tree.parent_of(&change.path).map_err(naming)? {
            Parent::Open(dir) => Found::at(&dir, change.path.name()).map_err(naming)?,
            Parent::Blocked(by) if change.after.is_some() && !deleted.contains(&by) => Found::Other,
            Parent::Missing | Parent::Blocked(_) => Found::Nothing,
        };
        // A directory gives way to a file only if the turn deleted what was in it.
        let found = match found {
            Found::Directory if emptied.contains(&change.path) || change.after.is_none() => {
                Found::Nothing
            }
            found => found,
        };
        if found.is(change.before.as_ref()) {
            due.push(change.clone());
        } else if !found.is(change.after.as_ref()) {
            conflicts.push(change);
        }
    }
    Ok((due, conflicts))
}

fn conflict(pending: &Pending, paths: &[&RelPath]) -> Error {
    let turn = pending.as_typed();
    let files = text::count(paths.len(), "file");
    Error::new(Code::ApplyConflict, format!("nothing was applied: {files} that the turn changed would overwrite your own work"))
        .details(listed(paths))
        .fix(format!(
            "set your versions aside and run `agentnode apply {turn}`; or apply other paths with `-- PATH`; or use `--branch NAME`, and merge with git"
        ))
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
