//! The user's directory, reached through handles and never through a link.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions};

use super::path::RelPath;
use crate::wire::files::FileKind;

pub struct Tree {
    pub root: Dir,
}

pub enum Parent {
    Open(Dir),
    Missing,
    /// This path, on the way, is a file or a link.
    Blocked(RelPath),
}

pub enum Entry {
    Missing,
    Directory,
    /// A socket, a FIFO or a device.
    Special,
    File(Box<Opened>),
}

pub struct Opened {
    pub kind: FileKind,
    pub metadata: Metadata,
    /// A link's content is its target.
    pub content: Box<dyn Read>,
}

impl Entry {
    fn file(kind: FileKind, metadata: Metadata, content: impl Read + 'static) -> Self {
        Self::File(Box::new(Opened {
            kind,
            metadata,
            content: Box::new(content),
        }))
    }
}

impl Tree {
    pub fn open(dir: &Path) -> io::Result<Self> {
        Ok(Self {
            root: Dir::open_ambient_dir(dir, cap_std::ambient_authority())?,
        })
    }

    pub fn parent_of(&self, path: &RelPath) -> io::Result<Parent> {
        self.descend(path, false)
    }

    pub fn make_parent_of(&self, path: &RelPath) -> io::Result<Dir> {
        match self.descend(path, true)? {
            Parent::Open(dir) => Ok(dir),
            _ => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn descend(&self, path: &RelPath, create: bool) -> io::Result<Parent> {
        let mut dir = self.root.try_clone()?;
        for step in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if create && dir.create_dir(step.name()).is_ok() {
                inherit_owner(&dir, step.name(), &dir.dir_metadata()?);
            }
            dir = match dir.open_dir_nofollow(step.name()) {
                Ok(next) => next,
                Err(error) if error.kind() == ErrorKind::NotFound && !create => {
                    return Ok(Parent::Missing);
                }
                Err(_)
                    if dir
                        .symlink_metadata(step.name())
                        .is_ok_and(|found| !found.is_dir()) =>
                {
                    return Ok(Parent::Blocked(step));
                }
                Err(error) => return Err(error),
            };
        }
        Ok(Parent::Open(dir))
    }
}

pub fn entry_in(dir: &Dir, name: &OsStr) -> io::Result<Entry> {
    let metadata = match dir.symlink_metadata(name) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Entry::Missing),
        metadata => metadata?,
    };
    if metadata.is_symlink() {
        let target = dir.read_link_contents(name)?.into_os_string().into_vec();
        return Ok(Entry::file(
            FileKind::Link,
            metadata,
            io::Cursor::new(target),
        ));
    }
    if !metadata.is_file() {
        return Ok(if metadata.is_dir() {
            Entry::Directory
        } else {
            Entry::Special
        });
    }
    // It may have become a link or a FIFO since.
    let file = dir.open_with(
        name,
        OpenOptions::new()
            .read(true)
            .follow(FollowSymlinks::No)
            .nonblock(true),
    )?;
    let metadata = file.metadata()?;
    let kind = if metadata.mode() & 0o100 == 0 {
        FileKind::File
    } else {
        FileKind::Executable
    };
    Ok(if metadata.is_file() {
        Entry::file(kind, metadata, file)
    } else {
        Entry::Special
    })
}

/// What root writes into someone's directory should be theirs. Anyone else can at most keep the group.
pub fn inherit_owner(dir: &Dir, name: &OsStr, model: &Metadata) {
    use rustix::fs::{AtFlags, Gid, Uid};
    let owner = rustix::process::geteuid()
        .is_root()
        .then(|| Uid::from_raw(model.uid()));
    let _ = rustix::fs::chownat(
        dir,
        name,
        owner,
        Some(Gid::from_raw(model.gid())),
        AtFlags::SYMLINK_NOFOLLOW,
    );
}
