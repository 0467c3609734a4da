//! Lists the workspace's files, each with a stamp that changes whenever the file does.

use std::collections::HashSet;
use std::fs::{self, Metadata, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::disk::open_up;
use crate::sys;
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply};
use crate::wire::message::WORKSPACE;

const NEW_DIRECTORY: u32 = 0o755;

pub fn list(except: Vec<Vec<u8>>, out: &mut impl Write) -> io::Result<()> {
    let except: HashSet<_> = except.into_iter().collect();
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        open_up(&Path::new(WORKSPACE).join(&relative));
        match list_one(&relative, false, out) {
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                let path = relative.into_os_string().into_vec();
                FileReply::Unusable { path }.write_to(out)?;
            }
            listed => {
                let is_wanted = |dir: &PathBuf| !except.contains(dir.as_os_str().as_bytes());
                pending.extend(listed?.directories.into_iter().filter(is_wanted));
            }
        }
    }
    FileReply::Done.write_to(out)
}

/// Only before any command has started.
pub fn survey(out: &mut impl Write) -> io::Result<()> {
    let mut pending = vec![PathBuf::new()];
    let mut without_files = Vec::new();
    while let Some(relative) = pending.pop() {
        let dir = Path::new(WORKSPACE).join(&relative);
        if dir.metadata()?.mode() & 0o7777 != NEW_DIRECTORY {
            fs::set_permissions(&dir, Permissions::from_mode(NEW_DIRECTORY))?;
        }
        sys::remove_attributes(&dir)?;
        let listed = list_one(&relative, true, out)?;
        pending.extend(listed.directories);
        if !listed.has_files {
            without_files.push(dir);
        }
    }
    for dir in without_files.iter().rev() {
        // It fails for one that has a file further down.
        let _ = fs::remove_dir(dir);
    }
    FileReply::Done.write_to(out)
}

#[derive(Default)]
struct Listed {
    directories: Vec<PathBuf>,
    has_files: bool,
}

/// Writes a reply for all in it but the directories.
fn list_one(relative: &Path, with_git: bool, out: &mut impl Write) -> io::Result<Listed> {
    let dir = Path::new(WORKSPACE).join(relative);
    let mut listed = Listed::default();
    let mut replies = Vec::new();
    for entry in fs::read_dir(&dir).map_err(naming(&dir))? {
        let entry = entry?;
        let path = relative.join(entry.file_name());
        if !with_git && path.as_os_str() == ".git" {
            continue;
        }
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            listed.directories.push(path);
            continue;
        }
        listed.has_files = true;
        let path = path.into_os_string().into_vec();
        let reply = match kind_of(&metadata) {
            Some(kind) => FileReply::Entry {
                path,
                kind,
                size: metadata.len(),
                stamp: stamp(&metadata),
            },
            None => FileReply::Unusable { path },
        };
        replies.clear();
        reply.encode(&mut replies);
        out.write_all(&replies)?;
    }
    Ok(listed)
}

pub fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

pub fn kind_of(metadata: &Metadata) -> Option<FileKind> {
    if metadata.is_symlink() {
        return Some(FileKind::Link);
    }
    let kind = if metadata.mode() & 0o100 == 0 {
        FileKind::File
    } else {
        FileKind::Executable
    };
    metadata.is_file().then_some(kind)
}

/// Built on the change time, which no unprivileged process can set.
pub fn stamp(metadata: &Metadata) -> u64 {
    let mut hasher = DefaultHasher::new();
    (
        metadata.ino(),
        metadata.ctime(),
        metadata.ctime_nsec(),
        metadata.len(),
    )
        .hash(&mut hasher);
    hasher.finish()
}
