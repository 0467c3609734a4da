//! Writes pending changes into the user's directory: all of them, or none.

mod staging;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;

use cap_std::fs::Dir;

use super::changes::{Change, Pending, Side};
use super::path::RelPath;
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::error::{Code, Context, Error, Result};
use crate::state::files::copy_hashing;
use crate::text;
use staging::Staging;

const CONFLICTS_SHOWN: usize = 20;

pub fn apply(pending: &Pending) -> Result<()> {
    let _lock = pending.lock()?;
    let (changes, content) = pending.load()?;
    let step = || format!("cannot apply turn {} to `{}`", pending.turn, pending.directory().display());
    let failed = |error: Error| {
        error.fix(format!("the changes are still pending; mend that, then run `agentnode apply {}`", pending.turn))
    };

    let tree = Tree::open(pending.directory()).context(Code::ApplyFailed, step).map_err(failed)?;
    Staging::recover(&tree, &pending.turn, &changes).context(Code::ApplyFailed, step).map_err(failed)?;
    let (due, conflicts) = survey(&tree, &changes).context(Code::ApplyFailed, step).map_err(failed)?;
    if !conflicts.is_empty() {
        return Err(conflict(pending, &conflicts));
    }
    let staging = Staging::create(&tree, &pending.turn, &changes).context(Code::ApplyFailed, step).map_err(failed)?;
    staging.commit(&due, &content).context(Code::ApplyFailed, step).map_err(failed)?;
    pending.remove()
}

pub fn discard(pending: &Pending) -> Result<()> {
    let _lock = pending.lock()?;
    // An apply that was killed part-way is undone first, while its record still exists.
    if let (Ok(tree), Ok((changes, _))) = (Tree::open(pending.directory()), pending.load()) {
        Staging::recover(&tree, &pending.turn, &changes)
            .context(Code::ApplyFailed, || "cannot undo an interrupted apply")?;
    }
    pending.remove()
}

/// Returns the positions of the changes that are still to be made, and the paths in conflict.
fn survey<'a>(tree: &Tree, changes: &'a [Change]) -> io::Result<(Vec<usize>, Vec<&'a RelPath>)> {
    let deleted: HashSet<_> =
        changes.iter().filter(|change| change.after.is_none()).map(|change| &change.path).collect();
    let emptied: HashSet<_> = deleted.iter().flat_map(|path| path.ancestors()).collect();
    let (mut due, mut conflicts) = (Vec::new(), Vec::new());
    for (position, change) in changes.iter().enumerate() {
        let naming = |error: io::Error| io::Error::other(format!("{}: {error}", change.path));
        let found = match tree.parent_of(&change.path).map_err(naming)? {
            Parent::Open(dir) => Found::at(&dir, change.path.name()).map_err(naming)?,
            Parent::Blocked(by) if change.after.is_some() && !deleted.contains(&by) => Found::Other,
            Parent::Missing | Parent::Blocked(_) => Found::Nothing,
        };
        // A directory gives way to a file only if the turn deleted what was in it.
        let found = match found {
            Found::Directory if emptied.contains(&change.path) || change.after.is_none() => Found::Nothing,
            found => found,
        };
        if found.is(change.before.as_ref()) {
            due.push(position);
        } else if !found.is(change.after.as_ref()) {
            conflicts.push(&change.path);
        }
    }
    Ok((due, conflicts))
}

fn conflict(pending: &Pending, paths: &[&RelPath]) -> Error {
    let (turn, files) = (&pending.turn, text::count(paths.len(), "file"));
    let more = paths.len().checked_sub(CONFLICTS_SHOWN).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    Error::new(
        Code::ApplyConflict,
        format!("nothing was applied: {files} that the turn changed would overwrite your own work"),
    )
    .details(paths.iter().take(CONFLICTS_SHOWN).map(ToString::to_string).chain(more))
    .fix(format!(
        "set your versions aside and run `agentnode apply {turn}`, or merge by hand from `agentnode diff {turn}`"
    ))
}

/// What is at a path now.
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
            Entry::File(mut file) => Self::File(file.kind, copy_hashing(&mut file.content, &mut io::sink())?.1),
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
