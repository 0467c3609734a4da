//! Unpacks layers into an image's directory. Their names, links, types and sizes are hostile.
//!
//! A file is never opened for writing once it exists, since it may be another image's too. Devices and FIFOs
//! are left out, and so are owners and extended attributes.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps};
use sha2::{Digest, Sha256};
use tar::{Entry, EntryType};

use super::formats::{check_digest, decompressed};
use super::root::Root;
use crate::engine::native::owner::Owner;
use crate::text;

pub const MAX_BYTES: u64 = 64 << 30;
const MAX_ENTRIES: u64 = 2_000_000;
const MAX_DEPTH: usize = 256;
/// Of what comes before an entry's content, which the reader holds in memory.
const MAX_HEADER: u64 = 1 << 20;
/// It is left free on the disk.
const RESERVE: u64 = 64 << 20;
pub const WHITEOUT: &str = ".wh.";
pub const OPAQUE: &str = ".wh..wh..opq";

/// How much may be written in `dir`.
pub fn room_in(dir: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(dir)?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    Ok(free.saturating_sub(RESERVE).min(MAX_BYTES))
}

pub fn too_large(room: u64) -> io::Error {
    let why = if room < MAX_BYTES {
        "that its disk has free"
    } else {
        "that an image may have"
    };
    io::Error::other(format!("it is larger than the {} {why}", text::size(room)))
}

/// Hashes what is read, and fails once `allowance` is used up.
pub struct Metered<'a, R> {
    pub input: R,
    pub hash: Sha256,
    pub allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("it has a header of more than 1 MiB"))?);
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

pub struct Unpacker {
    root: Root,
    owner: Owner,
    room: u64,
    bytes: u64,
    entries: u64,
    /// What the current layer has put there, and the directories above that. Whiteouts spare these.
    added: HashSet<PathBuf>,
    /// They are set last, since each new file changes its directory's.
    times_of_directories: Vec<(PathBuf, u64)>,
}

impl Unpacker {
    pub fn create(dir: &Path, owner: Owner) -> io::Result<Self> {
        std::fs::create_dir(dir)?;
        std::fs::set_permissions(dir, Permissions::from_mode(0o755))?;
        owner.give(dir)?;
        Ok(Self {
            root: Root::open(dir)?,
            owner,
            room: room_in(dir)?,
            bytes: 0,
            entries: 0,
            added: HashSet::new(),
            times_of_directories: Vec::new(),
        })
    }

    /// `digest` is that of the whole layer, uncompressed.
    pub fn add_layer(&mut self, layer: impl Read, digest: &str) -> io::Result<()> {
        check_digest(&self.unpack(decompressed(layer)?, true)?, digest)
    }

    /// For an archive in which no name is a whiteout.
    pub fn add_plain(&mut self, archive: impl Read) -> io::Result<()> {
        self.unpack(io::BufReader::new(archive), false).map(drop)
    }

    /// Returns the archive's digest.
    fn unpack(&mut self, input: impl Read, has_whiteouts: bool) -> io::Result<String> {
        let allowance = Cell::new(MAX_HEADER);
        let mut archive = tar::Archive::new(Metered {
            input,
            hash: Sha256::new(),
            allowance: &allowance,
        });
        for entry in archive.entries()? {
            let mut entry = entry?;
            self.count(entry.size())?;
            allowance.set(entry.size() + MAX_HEADER);
            let name = entry.path()?.into_owned();
            let added = self.add(&name, &mut entry, has_whiteouts);
            added.map_err(|cause| {
                io::Error::other(format!("{:.200}: {cause}", name.to_string_lossy()))
            })?;
            io::copy(&mut entry, &mut io::sink())?;
            allowance.set(MAX_HEADER);
        }
        // The padding at its end is part of its digest.
        let mut rest = archive.into_inner();
        io::copy(&mut rest, &mut io::sink())?;
        self.added.clear();
        for (path, seconds) in std::mem::take(&mut self.times_of_directories) {
            // A later entry may have replaced it.
            if let Ok(dir) = self.root.directory(&path) {
                rustix::fs::futimens(dir, &times(seconds))?;
            }
        }
        Ok(format!("sha256:{}", hex::encode(rest.hash.finalize())))
    }

    fn count(&mut self, size: u64) -> io::Result<()> {
        self.entries += 1;
        self.bytes = self.bytes.saturating_add(size);
        if self.entries > MAX_ENTRIES {
            return Err(io::Error::other("it has more than 2,000,000 files"));
        }
        if self.bytes > self.room {
            return Err(too_large(self.room));
        }
        Ok(())
    }

    fn add(
        &mut self,
        name: &Path,
        entry: &mut Entry<'_, impl Read>,
        has_whiteouts: bool,
    ) -> io::Result<()> {
        let path = plain(name)?;
        let (Some(above), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(());
        };
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let parent = self.directory_or_new(above)?;
        if has_whiteouts && name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
            self.note_added(above);
            return self.white_out(&parent, above, name);
        }
        self.note_added(&path);
        let mode = entry.header().mode()? & 0o7777;
        let modified = entry.header().mtime()?;
        // Old archives mark a directory only by the slash at its end.
        if kind.is_dir() || (kind.is_file() && entry.path_bytes().ends_with(b"/")) {
            self.times_of_directories.push((path.clone(), modified));
            return self.make_directory(&parent, name, mode);
        }

        remove(&parent, name)?;
        let target = entry.link_name()?.map(|target| target.into_owned());
        match (kind, target) {
            (EntryType::Link, Some(target)) => {
                return self.hard_link(&plain(&target)?, &parent, name);
            }
            (EntryType::Symlink, Some(target)) => {
                rustix::fs::symlinkat(target, &parent, name)?;
                self.owner.give_in(&parent, name)?;
            }
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, _) => {
                self.write_file(&parent, name, mode, entry)?
            }
            _ => return Ok(()),
        }
        Ok(rustix::fs::utimensat(
            &parent,
            name,
            &times(modified),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    fn note_added(&mut self, path: &Path) {
        for path in path.ancestors() {
            if !self.added.insert(path.into()) {
                break;
            }
        }
    }

    /// A layer need not list the directories above its files.
    fn directory_or_new(&mut self, path: &Path) -> io::Result<Dir> {
        match (
            self.root.directory(path),
            path.parent().zip(path.file_name()),
        ) {
            (Err(error), Some((above, name))) if error.kind() == ErrorKind::NotFound => {
                let parent = self.directory_or_new(above)?;
                self.count(0)?;
                self.make_directory(&parent, name, 0o755)?;
                self.root.directory(path).map(Dir::from)
            }
            (opened, _) => opened.map(Dir::from),
        }
    }

    /// We must always be able to fill it, and to remove it.
    fn make_directory(&self, parent: &Dir, name: &OsStr, mode: u32) -> io::Result<()> {
        if !parent
            .symlink_metadata(name)
            .is_ok_and(|found| found.is_dir())
        {
            remove(parent, name)?;
            parent.create_dir(name)?;
            self.owner.give_in(parent, name)?;
        }
        Ok(rustix::fs::chmodat(
            parent,
            name,
            Mode::from_raw_mode(mode | 0o700),
            AtFlags::empty(),
        )?)
    }

    fn write_file(
        &self,
        parent: &Dir,
        name: &OsStr,
        mode: u32,
        entry: &mut Entry<'_, impl Read>,
    ) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(
            parent,
            name,
            flags,
            Mode::RUSR | Mode::WUSR,
        )?);
        let mut out = BufWriter::with_capacity(entry.size().min(256 << 10) as usize, &file);
        if io::copy(entry, &mut out)? != entry.size() {
            return Err(io::Error::other("the archive ends in the middle of it"));
        }
        out.into_inner().map_err(io::Error::from)?;
        self.owner.give_in(parent, name)?;
        file.set_permissions(Permissions::from_mode(mode))
    }

    /// If the target is a link, that link itself gets the new name.
    fn hard_link(&self, target: &Path, parent: &Dir, name: &OsStr) -> io::Result<()> {
        let (above, target) = target
            .parent()
            .zip(target.file_name())
            .ok_or(ErrorKind::InvalidInput)?;
        Ok(rustix::fs::linkat(
            self.root.directory(above)?,
            target,
            parent,
            name,
            AtFlags::empty(),
        )?)
    }

    fn white_out(&self, parent: &Dir, above: &Path, name: &OsStr) -> io::Result<()> {
        if name == OPAQUE {
            return self.keep_only_added(parent, above);
        }
        let hidden = OsStr::from_bytes(&name.as_bytes()[WHITEOUT.len()..]);
        if ["", ".", ".."].iter().any(|special| hidden == *special) {
            return Err(io::Error::other("it is a whiteout of no file"));
        }
        self.remove_unless_added(parent, above, hidden)
    }

    fn keep_only_added(&self, dir: &Dir, path: &Path) -> io::Result<()> {
        for entry in dir.entries()? {
            self.remove_unless_added(dir, path, &entry?.file_name())?;
        }
        Ok(())
    }

    fn remove_unless_added(&self, parent: &Dir, above: &Path, name: &OsStr) -> io::Result<()> {
        let path = above.join(name);
        if !self.added.contains(&path) {
            return remove(parent, name);
        }
        if parent
            .symlink_metadata(name)
            .is_ok_and(|found| found.is_dir())
        {
            self.keep_only_added(&parent.open_dir(name)?, &path)?;
        }
        Ok(())
    }
}

/// From the image's root, with no `.` in it.
fn plain(path: &Path) -> io::Result<PathBuf> {
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other("its name has `..` in it"));
    }
    if path.components().count() > MAX_DEPTH || path.as_os_str().len() >= libc::PATH_MAX as usize {
        return Err(io::Error::other(
            "it is more than 256 directories deep, or its name is over 4,095 bytes",
        ));
    }
    Ok(path
        .components()
        .filter(|part| matches!(part, Component::Normal(_)))
        .collect())
}

/// A link goes, and never its target.
fn remove(parent: &Dir, name: &OsStr) -> io::Result<()> {
    match parent.remove_file(name) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::IsADirectory => parent.remove_dir_all(name),
        removed => removed,
    }
}

/// Python takes a compiled module for stale unless its source keeps its time.
fn times(seconds: u64) -> Timestamps {
    let time = Timespec {
        tv_sec: seconds.try_into().unwrap_or(0),
        tv_nsec: 0,
    };
    Timestamps {
        last_access: time,
        last_modification: time,
    }
}
