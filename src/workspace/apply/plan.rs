//! Works out what is to be written, from the changes and the user's files as they are now.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;

use cap_std::fs::Dir;

use super::Found;
use super::merge::Merger;
use crate::workspace::changes::Change;
use crate::workspace::path::RelPath;
use crate::workspace::tree::{Parent, Tree};

#[derive(Default)]
pub struct Plan {
    /// Each starts from the file that the user has now.
    pub due: Vec<Change>,
    /// Files that the user has edited too, and whose two edits are joined cleanly.
    pub merged: Vec<RelPath>,
    /// Likewise, with conflict markers.
    pub marked: Vec<RelPath>,
    /// Files whose two edits can't be joined. If there are any, nothing may be written.
    pub conflicts: Vec<RelPath>,
}

/// The changes that are still to be made, before any merge.
pub struct Survey<'a> {
    due: Vec<Change>,
    /// Those of files that the user has changed too.
    pub edited: Vec<&'a Change>,
}

impl<'a> Survey<'a> {
    pub fn of(tree: &Tree, changes: &'a [Change]) -> io::Result<Self> {
        let deleted: HashSet<_> = changes
            .iter()
            .filter(|change| change.after.is_none())
            .map(|change| &change.path)
            .collect();
        let emptied: HashSet<_> = deleted.iter().flat_map(|path| path.ancestors()).collect();
        let mut due = Vec::new();
        let mut edited = Vec::new();
        for change in changes {
            let naming = |error: io::Error| io::Error::other(format!("{}: {error}", change.path));
            let found = match tree.parent_of(&change.path).map_err(naming)? {
                Parent::Open(dir) => look(&dir, change.path.name(), change).map_err(naming)?,
                Parent::Blocked(by) if change.after.is_some() && !deleted.contains(&by) => {
                    Found::Other
                }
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
                edited.push(change);
            }
        }
        Ok(Self { due, edited })
    }

    /// Check what is stored for `edited` first. Staging checks what it writes, but a merge has a
    /// hash of its own.
    pub fn merge(self, tree: &Tree, merger: &Merger<'_>) -> io::Result<Plan> {
        let mut plan = Plan {
            due: self.due,
            ..Plan::default()
        };
        for change in self.edited {
            let path = change.path.clone();
            let Some(joined) = merger.merge(tree, change)? else {
                plan.conflicts.push(path);
                continue;
            };
            if joined.has_markers {
                plan.marked.push(path);
            } else {
                plan.merged.push(path);
            }
            plan.due.push(joined.change);
        }
        Ok(plan)
    }
}

/// A file of another size is neither side of the change, and need not be read.
fn look(dir: &Dir, name: &OsStr, change: &Change) -> io::Result<Found> {
    let mut sides = change.before.iter().chain(&change.after);
    if let Ok(file) = dir.symlink_metadata(name)
        && file.is_file()
        && sides.all(|side| side.content.size != file.len())
    {
        return Ok(Found::Other);
    }
    Found::at(dir, name)
}
