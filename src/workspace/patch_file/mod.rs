//! Reads a patch into changes, so that it is applied as a turn's are.

mod pieces;
mod scratch_copy;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use super::changes::{Change, Collector, Side};
use super::path::RelPath;
use super::pending::Pending;
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::error::{Code, Context, Error, Result, causes};
use crate::policy::Name;
use crate::state::files::sha256_of;
use scratch_copy::ScratchCopy;

const MAX_PATCH: u64 = 1 << 30;
const CHANGES: &str = "changes";

/// The changes last as long as `scratch`. `None` if the patch changes nothing.
pub fn read_patch(patch: &Path, root: &Path, scratch: &Path) -> Result<Option<Pending>> {
    let name = try_read(patch, root, scratch).map_err(|cause| {
        Error::new(Code::ApplyConflict, causes(&cause)).fix(if was_saved_with_crlf(patch) {
            "its line endings were changed to CRLF; use it as it was written"
        } else {
            "use it in the directory that it was made from, as that was then"
        })
    })?;
    let Some(mut pending) = Pending::at(scratch.join(CHANGES), &name)? else {
        return Ok(None);
    };
    pending.patch = Some(patch.into());
    Ok(Some(pending))
}

/// Fails unless the patch is safely on disk, and applying it now would make just these changes.
pub fn check_patch(patch: &Path, pending: &Pending, scratch: &Path) -> Result<()> {
    let failure = || format!("`{}` can't be applied", patch.display());
    if pending.has_stash() {
        let cause = format!(
            "the turn left a stash, so `{}` may take back your own uncommitted work",
            patch.display()
        );
        return Err(Error::new(Code::OutputFailed, cause));
    }
    File::open(patch)
        .and_then(|file| file.sync_all())
        .context(Code::OutputFailed, failure)?;
    let scratch = tempfile::tempdir_in(scratch)
        .context(Code::StateFailed, || "cannot make a temporary directory")?;
    let read = match read_patch(patch, pending.directory(), scratch.path())
        .context(Code::OutputFailed, failure)?
    {
        Some(read) => read.load()?.0,
        None => Vec::new(),
    };
    if !read
        .iter()
        .map(outcome)
        .eq(pending.load()?.0.iter().map(outcome))
    {
        return Err(Error::new(
            Code::OutputFailed,
            format!("`{}` would give other files", patch.display()),
        ));
    }
    Ok(())
}

fn outcome(change: &Change) -> impl PartialEq {
    (&change.path, change.after.as_ref().map(Side::identity))
}

fn was_saved_with_crlf(patch: &Path) -> bool {
    let mut first = Vec::new();
    // This only chooses the advice.
    let _ = File::open(patch)
        .and_then(|file| io::BufReader::new(file.take(16 << 10)).read_until(b'\n', &mut first));
    first.ends_with(b"\r\n")
}

/// Returns a name that is the same for the same patch, so that another try can undo one that was killed.
fn try_read(patch: &Path, root: &Path, scratch: &Path) -> io::Result<Name> {
    let patch = File::open(patch)?;
    let size = patch.metadata()?.len();
    if size > MAX_PATCH {
        return Err(io::Error::other("it is larger than 1 GiB"));
    }
    let name =
        Name::parse(&format!("patch-{:.12}", sha256_of(&mut &patch)?)).map_err(io::Error::other)?;
    if size == 0 {
        return Ok(name);
    }
    let pieces = pieces::cut(&patch)?;
    let copy = ScratchCopy::new(scratch, &patch)?;
    let mut paths = BTreeSet::new();
    for piece in &pieces {
        paths.extend(copy.paths_in(piece)?);
    }

    let mut changes = Collector::new(scratch)?;
    let users = Tree::open(root)?;
    let mut befores = Vec::new();
    for path in &paths {
        let before = store(&mut changes, &users, path)?;
        if let Some(side) = &before {
            copy.add_file(path, side.kind, side.content.reader(changes.content()))?;
        }
        befores.push(before);
    }
    for piece in &pieces {
        copy.apply(piece)?;
    }
    let mut changes_anything = false;
    for (path, before) in paths.into_iter().zip(befores) {
        let after = store(&mut changes, &copy.tree, &path)?;
        if before.as_ref().map(Side::identity) != after.as_ref().map(Side::identity) {
            changes.push(Change {
                path,
                before,
                after,
            });
            changes_anything = true;
        }
    }
    if copy.found_applied.get() && !changes_anything {
        return Err(io::Error::other(
            "your files already have all of its changes",
        ));
    }
    changes.finish(&scratch.join(CHANGES), root, Default::default())?;
    Ok(name)
}

fn store(changes: &mut Collector, tree: &Tree, path: &RelPath) -> io::Result<Option<Side>> {
    let Parent::Open(dir) = tree.parent_of(path)? else {
        return Ok(None);
    };
    let Entry::File(file) = entry_in(&dir, path.name())? else {
        return Ok(None);
    };
    changes.store(file.kind, file.content).map(Some)
}
