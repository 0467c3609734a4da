//! The mechanics of an apply that can be undone, even after the process was killed.
//!
//! New files are first written to a staging directory inside the workspace. Then each old file is
//! moved there, and each new one moved out. Nothing is deleted or overwritten until all is in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt, PermissionsExt};
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::permissions::Permissions;
use super::{Found, kill_point};
use crate::policy::Name;
use crate::state::files::copy_hashing;
use crate::wire::files::FileKind;
use crate::workspace::changes::{Change, Side};
use crate::workspace::path::{RelPath, STAGING_PREFIX};
use crate::workspace::tree::{Parent, Tree, inherit_owner};

/// Lists the changes under way. While it exists, the apply is unfinished and is to be undone.
pub const JOURNAL: &str = "journal";

pub struct Staging<'a> {
    pub tree: &'a Tree,
    pub turn: &'a Name,
    pub name: String,
    pub dir: Dir,
}

/// The name of the user's version of the change at this place in the journal.
pub fn old(position: usize) -> String {
    format!("old-{position}")
}

/// The name of the turn's version.
pub fn new(position: usize) -> String {
    format!("new-{position}")
}

pub fn name_for(turn: &Name) -> String {
    format!("{STAGING_PREFIX}{turn}")
}

fn naming(change: &Change) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", change.path))
}

impl<'a> Staging<'a> {
    pub fn open(tree: &'a Tree, turn: &'a Name) -> io::Result<Self> {
        let name = name_for(turn);
        Ok(Self {
            dir: tree.root.open_dir_nofollow(&name)?,
            tree,
            turn,
            name,
        })
    }

    pub fn create(tree: &'a Tree, turn: &'a Name) -> io::Result<Self> {
        tree.root.create_dir(name_for(turn))?;
        Self::open(tree, turn)
    }

    pub fn has(&self, name: &str) -> io::Result<bool> {
        match self.dir.symlink_metadata(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    pub fn make(
        &self,
        changes: &[Change],
        content: &File,
        earlier: &Permissions,
    ) -> io::Result<()> {
        self.dir.write(".gitignore", "*\n")?;
        for (position, change) in changes.iter().enumerate() {
            if let Some(after) = &change.after {
                kill_point();
                self.write(&new(position), after, content)
                    .map_err(naming(change))?;
            }
        }
        self.write_journal(changes)?;
        for (position, change) in changes.iter().enumerate() {
            self.swap(position, change, earlier.of_file(&change.path))
                .map_err(naming(change))?;
        }
        self.drop_journal()
    }

    fn write_journal(&self, changes: &[Change]) -> io::Result<()> {
        const UNFINISHED: &str = "unfinished-journal";
        let mut file = self.dir.create(UNFINISHED)?;
        file.write_all(&serde_json::to_vec(changes)?)?;
        // After a power cut, only this says where the moved files belong.
        file.sync_data()?;
        kill_point();
        self.dir.rename(UNFINISHED, &self.dir, JOURNAL)
    }

    /// From here on, nothing in the staging directory is needed.
    pub fn drop_journal(&self) -> io::Result<()> {
        kill_point();
        self.dir.remove_file(JOURNAL)
    }

    pub fn remove(&self) -> io::Result<()> {
        kill_point();
        self.tree.root.remove_dir_all(&self.name)
    }

    fn write(&self, name: &str, side: &Side, content: &File) -> io::Result<()> {
        let mut source = side.content.reader(content);
        let sha256 = if side.kind == FileKind::Link {
            let mut target = Vec::new();
            let (_, sha256) = copy_hashing(&mut source, &mut target)?;
            self.dir
                .symlink_contents(OsStr::from_bytes(&target), name)?;
            sha256
        } else {
            let mode = if side.kind == FileKind::Executable {
                0o777
            } else {
                0o666
            };
            copy_hashing(
                &mut source,
                &mut self.dir.open_with(
                    name,
                    OpenOptions::new().write(true).create_new(true).mode(mode),
                )?,
            )?
            .1
        };
        if sha256 == side.sha256 {
            Ok(())
        } else {
            Err(io::Error::other("its stored content is damaged"))
        }
    }

    fn swap(&self, position: usize, change: &Change, earlier_mode: Option<u32>) -> io::Result<()> {
        kill_point();
        let parent = self.tree.make_parent_of(&change.path)?;
        let name = change.path.name();
        if change.before.is_some() {
            parent.rename(name, &self.dir, old(position))?;
            kill_point();
            // Checked again now that no editor can reach it by its name.
            if !Found::at(&self.dir, old(position).as_ref())?.is(change.before.as_ref()) {
                return Err(io::Error::other("it changed while the apply was under way"));
            }
        }
        if let Some(after) = &change.after {
            self.match_surroundings(position, after, &parent, earlier_mode)?;
            remove_if_empty_tree(&parent, name);
            move_without_replacing(&self.dir, new(position).as_ref(), &parent, name)?;
        }
        Ok(())
    }

    /// A changed file keeps its owner and who may read it. A new one belongs to its directory's owner.
    /// `earlier_mode` is the one that it had before an apply which is being undone.
    fn match_surroundings(
        &self,
        position: usize,
        after: &Side,
        parent: &Dir,
        earlier_mode: Option<u32>,
    ) -> io::Result<()> {
        let before = self.dir.symlink_metadata(old(position)).ok();
        inherit_owner(
            &self.dir,
            new(position).as_ref(),
            &before.clone().map_or_else(|| parent.dir_metadata(), Ok)?,
        );
        let Some(mode) = before
            .filter(|before| before.is_file())
            .map(|before| before.mode() & 0o777)
            .or(earlier_mode)
        else {
            return Ok(());
        };
        let mode = match (after.kind, mode & 0o100 != 0) {
            (FileKind::Link, _) => return Ok(()),
            (FileKind::Executable, false) => match earlier_mode {
                Some(earlier) => mode | earlier & 0o111,
                None => mode | (mode & 0o444) >> 2 | 0o100,
            },
            (FileKind::File, true) => mode & !0o111,
            _ => mode,
        };
        self.dir
            .set_permissions(new(position), PermissionsExt::from_mode(mode))
    }

    /// Removes the directories that a deletion left empty, as git does.
    pub fn prune_above(&self, path: &RelPath) {
        for dir in path.ancestors() {
            let removed = match self.tree.parent_of(&dir) {
                Ok(Parent::Open(parent)) => parent.remove_dir(dir.name()),
                Ok(Parent::Missing) => continue,
                Ok(Parent::Blocked(_)) | Err(_) => return,
            };
            if removed.is_err_and(|error| error.kind() != ErrorKind::NotFound) {
                return;
            }
            kill_point();
        }
    }
}

/// Removes a directory that holds nothing but directories.
pub fn remove_if_empty_tree(parent: &Dir, name: &OsStr) {
    if let Ok(dir) = parent.open_dir_nofollow(name) {
        for entry in dir.entries().into_iter().flatten().flatten() {
            remove_if_empty_tree(&dir, &entry.file_name());
        }
        let _ = parent.remove_dir(name);
    }
}

pub fn move_without_replacing(
    from: &Dir,
    name: &OsStr,
    to: &Dir,
    new_name: &OsStr,
) -> io::Result<()> {
    kill_point();
    match rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        // Network file systems lack the flag, but a hard link never replaces either.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => from
            .hard_link(name, to, new_name)
            .and_then(|()| from.remove_file(name)),
        moved => Ok(moved?),
    }
}
