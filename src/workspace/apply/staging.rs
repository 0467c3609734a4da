//! The mechanics of an apply that can be undone, even after the process was killed.
//!
//! New files are first written to a staging directory inside the workspace. Then each old file is
//! moved there, and each new one moved out. Nothing is deleted or overwritten until all is in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt};
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::Found;
use crate::policy::Name;
use crate::state::files::copy_hashing;
use crate::wire::files::FileKind;
use crate::workspace::changes::{Change, Side};
use crate::workspace::path::RelPath;
use crate::workspace::tree::{Parent, Tree, inherit_owner};

/// Lists the changes under way. While it exists, the apply is unfinished and is to be undone.
const JOURNAL: &str = "journal";

pub struct Staging<'a> {
    tree: &'a Tree,
    pub(super) changes: Vec<Change>,
    name: String,
    dir: Dir,
}

fn old(position: usize) -> String {
    format!("old-{position}")
}

fn new(position: usize) -> String {
    format!("new-{position}")
}

impl<'a> Staging<'a> {
    fn open(tree: &'a Tree, turn: &Name, changes: Vec<Change>, create: bool) -> io::Result<Self> {
        let name = format!("{}{turn}", crate::workspace::path::STAGING_PREFIX);
        if create {
            tree.root.create_dir(&name)?;
        }
        Ok(Self { dir: tree.root.open_dir_nofollow(&name)?, tree, changes, name })
    }

    pub fn create(tree: &'a Tree, turn: &Name, mut changes: Vec<Change>) -> io::Result<Self> {
        // Deletions first: a file may take the place of a directory, and the other way round.
        changes.sort_by_key(|change| change.after.is_some());
        Self::open(tree, turn, changes, true)
    }

    /// Undoes what an interrupted apply of this turn left, if anything.
    pub fn recover(tree: &'a Tree, turn: &Name) -> io::Result<()> {
        match Self::open(tree, turn, Vec::new(), false) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            staging => staging?.undo(),
        }
    }

    pub fn commit(self, content: &File) -> io::Result<()> {
        if let Err(error) = self.prepare(content).and_then(|()| self.swap()) {
            return Err(match self.undo() {
                Ok(()) => error,
                Err(undoing) => io::Error::other(format!("{error}; and undoing it failed: {undoing}")),
            });
        }
        self.dir.remove_file(JOURNAL)?;
        self.each(|_, change| {
            self.prune_above(&change.path);
            Ok(())
        })?;
        self.tree.root.remove_dir_all(&self.name)
    }

    fn each(&self, mut step: impl FnMut(usize, &Change) -> io::Result<()>) -> io::Result<()> {
        self.changes.iter().enumerate().try_for_each(|(position, change)| {
            step(position, change).map_err(|error| io::Error::other(format!("{}: {error}", change.path)))
        })
    }

    pub(super) fn prepare(&self, content: &File) -> io::Result<()> {
        self.dir.write(".gitignore", "*\n")?;
        self.each(|position, change| {
            change.after.as_ref().map_or(Ok(()), |after| self.write(&new(position), after, content))
        })?;
        self.dir.write("unfinished-journal", serde_json::to_vec(&self.changes)?)?;
        self.dir.rename("unfinished-journal", &self.dir, JOURNAL)
    }

    fn write(&self, name: &str, side: &Side, content: &File) -> io::Result<()> {
        let mut source = side.content.reader(content);
        let sha256 = if side.kind == FileKind::Link {
            let mut target = Vec::new();
            let (_, sha256) = copy_hashing(&mut source, &mut target)?;
            self.dir.symlink_contents(OsStr::from_bytes(&target), name)?;
            sha256
        } else {
            let mode = if side.kind == FileKind::Executable { 0o777 } else { 0o666 };
            copy_hashing(
                &mut source,
                &mut self.dir.open_with(name, OpenOptions::new().write(true).create_new(true).mode(mode))?,
            )?
            .1
        };
        if sha256 == side.sha256 { Ok(()) } else { Err(io::Error::other("its stored content is damaged")) }
    }

    pub(super) fn swap(&self) -> io::Result<()> {
        self.each(|position, change| {
            let (parent, name) = (self.tree.make_parent_of(&change.path)?, change.path.name());
            if change.before.is_some() {
                parent.rename(name, &self.dir, old(position))?;
                // Checked again now that no editor can reach it by its name.
                if !Found::at(&self.dir, old(position).as_ref())?.is(change.before.as_ref()) {
                    return Err(io::Error::other("it changed while the apply was under way"));
                }
            }
            if let Some(after) = &change.after {
                self.match_surroundings(position, after, &parent)?;
                remove_if_empty_tree(&parent, name);
                move_without_replacing(&self.dir, new(position).as_ref(), &parent, name)?;
            }
            Ok(())
        })
    }

    /// A changed file keeps its owner and who may read it. A new one belongs to its directory's owner.
    fn match_surroundings(&self, position: usize, after: &Side, parent: &Dir) -> io::Result<()> {
        let before = self.dir.symlink_metadata(old(position)).ok();
        inherit_owner(&self.dir, new(position).as_ref(), &before.clone().map_or_else(|| parent.dir_metadata(), Ok)?);
        let Some(mode) = before.filter(|before| before.is_file()).map(|before| before.mode() & 0o777) else {
            return Ok(());
        };
        let mode = match (after.kind, mode & 0o100 != 0) {
            (FileKind::Link, _) => return Ok(()),
            (FileKind::Executable, false) => mode | (mode & 0o444) >> 2 | 0o100,
            (FileKind::File, true) => mode & !0o111,
            _ => mode,
        };
        self.dir.set_permissions(new(position), Permissions::from_mode(mode))
    }

    fn undo(mut self) -> io::Result<()> {
        self.changes = match self.dir.read(JOURNAL) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            journal => serde_json::from_slice(&journal?)?,
        };
        let staged = |name: String| self.dir.symlink_metadata(name).is_ok();
        self.each(|position, change| {
            if change.after.is_some()
                && !staged(new(position))
                && let Parent::Open(parent) = self.tree.parent_of(&change.path)?
                && Found::at(&parent, change.path.name())?.is(change.after.as_ref())
            {
                parent.rename(change.path.name(), &self.dir, new(position))?;
            }
            if change.before.is_none() {
                self.prune_above(&change.path);
            }
            Ok(())
        })?;
        self.each(|position, change| {
            if !staged(old(position)) {
                return Ok(());
            }
            let restore =
                |parent| move_without_replacing(&self.dir, old(position).as_ref(), &parent, change.path.name());
            self.tree.make_parent_of(&change.path).and_then(restore).map_err(|error| {
                io::Error::other(format!("{error}; your earlier version is in {}/{}", self.name, old(position)))
            })
        })?;
        self.tree.root.remove_dir_all(&self.name)
    }

    /// Removes the directories that a deletion left empty, as git does.
    fn prune_above(&self, path: &RelPath) {
        for dir in path.ancestors() {
            if !matches!(self.tree.parent_of(&dir), Ok(Parent::Open(parent)) if parent.remove_dir(dir.name()).is_ok()) {
                return;
            }
        }
    }
}

/// Removes a directory that holds nothing but directories.
fn remove_if_empty_tree(parent: &Dir, name: &OsStr) {
    if let Ok(dir) = parent.open_dir_nofollow(name) {
        dir.entries().into_iter().flatten().flatten().for_each(|entry| remove_if_empty_tree(&dir, &entry.file_name()));
        let _ = parent.remove_dir(name);
    }
}

fn move_without_replacing(from: &Dir, name: &OsStr, to: &Dir, new_name: &OsStr) -> io::Result<()> {
    match rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        // Network file systems lack the flag, but a hard link never replaces either.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            from.hard_link(name, to, new_name).and_then(|()| from.remove_file(name))
        }
        moved => Ok(moved?),
    }
}
