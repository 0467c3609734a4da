//! Undoes an apply that failed or was killed, whatever the user has done to the files since.
//!
//! What the user has at a path now always stays. An earlier version that can't have its place back is saved, never
//! deleted. The undoing may be killed too: each step leaves a state that the next try reads rightly.

use std::io::{self, ErrorKind};
use std::path::Path;

use cap_fs_ext::DirExt;

use super::staging::{JOURNAL, Staging, move_without_replacing, new, old, remove_if_empty_tree};
use super::{Found, kill_point};
use crate::policy::Name;
use crate::text::count;
use crate::workspace::changes::Change;
use crate::workspace::path::RelPath;
use crate::workspace::review::some_names;
use crate::workspace::tree::{Parent, Tree, inherit_owner};

const SAVED_PREFIX: &str = ".agentnode-saved-";
/// How many earlier versions of one path may be saved, by as many killed applies of one turn.
const MAX_VERSIONS: u32 = 1000;

#[derive(Default)]
pub struct Recovery {
    /// Files that are again as they were before the apply.
    restored: usize,
    /// Changed by the user since, and left so.
    kept: Vec<RelPath>,
    /// Where earlier versions were saved, from the top of the workspace.
    saved: Vec<String>,
    has_damaged_journal: bool,
}

impl Recovery {
    pub fn report(&self, turn: &Name, directory: &Path) -> Vec<String> {
        let apply = format!("an interrupted apply of {turn} in {}", directory.display());
        if self.has_damaged_journal {
            let saved = self.saved.join(", ");
            return vec![format!(
                "{apply} can't be undone, as its journal is damaged; the files that it replaced are in {saved}"
            )];
        }
        let mut lines = vec![format!(
            "recovered from {apply}: restored {}",
            count(self.restored, "file")
        )];
        if !self.kept.is_empty() {
            lines.push(format!(
                "kept as you have edited them since: {}",
                some_names(&self.kept)
            ));
        }
        if !self.saved.is_empty() {
            lines.push(format!(
                "your versions from before that apply are saved as: {}",
                some_names(&self.saved)
            ));
        }
        lines
    }

    pub fn has_leftovers(&self) -> bool {
        !self.kept.is_empty() || !self.saved.is_empty()
    }
}

/// `None` if no apply of this turn has left anything.
pub fn recover(tree: &Tree, turn: &Name) -> io::Result<Option<Recovery>> {
    match Staging::open(tree, turn) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        staging => undo(&staging?).map(Some),
    }
}

pub fn undo(staging: &Staging<'_>) -> io::Result<Recovery> {
    let journal = match staging.dir.read(JOURNAL) {
        // The apply had either moved nothing yet, or finished.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            staging.remove()?;
            return Ok(Recovery::default());
        }
        journal => journal?,
    };
    let Ok(changes) = serde_json::from_slice::<Vec<Change>>(&journal) else {
        return save_whole(staging);
    };

    let mut recovery = Recovery::default();
    let mut first_error = None;
    // All new files go first, since one may stand where a directory has to come back.
    for step in [take_back, put_back] {
        for (position, change) in changes.iter().enumerate() {
            if let Err(error) = step(staging, position, change, &mut recovery) {
                first_error.get_or_insert(io::Error::other(format!("{}: {error}", change.path)));
            }
        }
    }
    if let Some(error) = first_error {
        return Err(io::Error::other(format!(
            "{error}; what is not restored yet is in {}",
            staging.name
        )));
    }
    staging.drop_journal()?;
    staging.remove()?;
    Ok(recovery)
}

/// Takes the turn's version of a file out of the user's directory, unless the user has changed it.
fn take_back(
    staging: &Staging<'_>,
    position: usize,
    change: &Change,
    recovery: &mut Recovery,
) -> io::Result<()> {
    let is_new_file = change.before.is_none();
    let was_placed = change.after.is_some() && !staging.has(&new(position))?;
    if was_placed
        && (is_new_file || staging.has(&old(position))?)
        && let Parent::Open(parent) = staging.tree.parent_of(&change.path)?
    {
        // A file that can't be read can't be shown to be ours.
        let found = Found::at(&parent, change.path.name()).unwrap_or(Found::Other);
        if found.is(change.after.as_ref()) {
            kill_point();
            parent.rename(change.path.name(), &staging.dir, new(position))?;
            // An editor may have saved it between the look and the move.
            if !Found::at(&staging.dir, new(position).as_ref())?.is(change.after.as_ref()) {
                recovery
                    .saved
                    .push(save(staging, &new(position), &change.path)?);
            }
            recovery.restored += usize::from(is_new_file);
        } else if is_new_file && !found.is(None) {
            recovery.kept.push(change.path.clone());
        }
    }
    if is_new_file {
        staging.prune_above(&change.path);
    }
    Ok(())
}

/// Gives the user's earlier version its place back, or saves it if something else is there.
fn put_back(
    staging: &Staging<'_>,
    position: usize,
    change: &Change,
    recovery: &mut Recovery,
) -> io::Result<()> {
    let earlier = old(position);
    if !staging.has(&earlier)? {
        return Ok(());
    }
    let name = change.path.name();
    // Whatever keeps it from its place, it is saved below.
    if let Ok(parent) = staging.tree.make_parent_of(&change.path) {
        remove_if_empty_tree(&parent, name);
        if move_without_replacing(&staging.dir, earlier.as_ref(), &parent, name).is_ok() {
            recovery.restored += 1;
            return Ok(());
        }
        let found = Found::at(&parent, name).unwrap_or(Found::Other);
        // As after `git checkout`.
        if matches!(found, Found::File(..))
            && Found::at(&staging.dir, earlier.as_ref()).is_ok_and(|staged| staged == found)
        {
            return Ok(());
        }
        if !found.is(None) {
            recovery.kept.push(change.path.clone());
        }
    }
    recovery.saved.push(save(staging, &earlier, &change.path)?);
    Ok(())
}

/// The directory ignores itself, so neither git nor a later turn takes it up.
fn open_saved(staging: &Staging<'_>) -> io::Result<(String, Tree)> {
    let root = &staging.tree.root;
    let name = format!("{SAVED_PREFIX}{}", staging.turn);
    kill_point();
    match root.create_dir(&name) {
        Ok(()) => inherit_owner(root, name.as_ref(), &root.dir_metadata()?),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    let dir = root.open_dir_nofollow(&name)?;
    dir.write(".gitignore", "*\n")?;
    Ok((name, Tree { root: dir }))
}

/// Moves a staged file to `.agentnode-saved-<turn>/<number>/<path>`, and returns that place.
fn save(staging: &Staging<'_>, staged: &str, path: &RelPath) -> io::Result<String> {
    let (name, saved) = open_saved(staging)?;
    for number in 1..=MAX_VERSIONS {
        let version = number.to_string();
        saved.root.create_dir_all(&version)?;
        let tree = Tree {
            root: saved.root.open_dir_nofollow(&version)?,
        };
        let moved = tree.make_parent_of(path).and_then(|parent| {
            move_without_replacing(&staging.dir, staged.as_ref(), &parent, path.name())
        });
        match moved {
            Ok(()) => return Ok(format!("{name}/{version}/{path}")),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::AlreadyExists | ErrorKind::NotADirectory
                ) => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other(format!("{name} is full")))
}

/// Without the journal, nothing says where the staged files belong.
fn save_whole(staging: &Staging<'_>) -> io::Result<Recovery> {
    let (name, saved) = open_saved(staging)?;
    let inner = Name::random();
    staging
        .tree
        .root
        .rename(&staging.name, &saved.root, inner.as_str())?;
    Ok(Recovery {
        saved: vec![format!("{name}/{inner}")],
        has_damaged_journal: true,
        ..Recovery::default()
    })
}
