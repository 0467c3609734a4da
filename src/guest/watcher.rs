//! The errand that reports changes in a directory, until it is killed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::errands::report;
use crate::sys;
use crate::wire::errand::{Change, Finding};

// inotify's bits.
const MODIFY: u32 = 0x2;
const ATTRIB: u32 = 0x4;
const MOVED_FROM: u32 = 0x40;
const MOVED_TO: u32 = 0x80;
const CREATE: u32 = 0x100;
const DELETE: u32 = 0x200;
const OVERFLOW: u32 = 0x4000;
const ONLY_DIRECTORY: u32 = 0x100_0000;
const IS_DIRECTORY: u32 = 0x4000_0000;
const WATCHED: u32 = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE | ONLY_DIRECTORY;

struct Watcher<'a> {
    events: File,
    top: &'a Path,
    is_deep: bool,
    /// By their watches, and from `top`.
    dirs: HashMap<u32, PathBuf>,
}

pub fn watch(top: &Path, is_deep: bool, out: &mut impl Write) -> io::Result<()> {
    let mut watcher = Watcher {
        events: sys::open_inotify()?,
        top,
        is_deep,
        dirs: HashMap::new(),
    };
    watcher.add(PathBuf::new(), &mut Vec::new())?;
    report(&Finding::Watching, out)?;
    let mut buffer = vec![0; 64 << 10];
    loop {
        out.flush()?;
        let count = watcher.events.read(&mut buffer)?;
        let mut unread = &buffer[..count];
        while let Some((head, rest)) = unread.split_first_chunk::<16>() {
            let [watch, mask, _cookie, length] = [0, 4, 8, 12]
                .map(|at| u32::from_ne_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]));
            let (padded, rest) = rest.split_at(length as usize);
            let name = padded.split(|byte| *byte == 0).next().unwrap_or_default();
            watcher.note(watch, mask, OsStr::from_bytes(name), out)?;
            unread = rest;
        }
    }
}

impl Watcher<'_> {
    /// `found` gets what is already beneath `dir`.
    fn add(&mut self, dir: PathBuf, found: &mut Vec<PathBuf>) -> io::Result<()> {
        let whole = self.top.join(&dir);
        let watch = sys::add_watch(&self.events, &whole, WATCHED)?;
        self.dirs.insert(watch, dir.clone());
        if !self.is_deep {
            return Ok(());
        }
        for entry in fs::read_dir(whole)?.flatten() {
            let path = dir.join(entry.file_name());
            found.push(path.clone());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.add_if_there(path, found)?;
            }
        }
        Ok(())
    }

    fn add_if_there(&mut self, dir: PathBuf, found: &mut Vec<PathBuf>) -> io::Result<()> {
        match self.add(dir, found) {
            // The kernel has no watch left, so changes would be missed.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => Err(error),
            _ => Ok(()),
        }
    }

    fn note(
        &mut self,
        watch: u32,
        mask: u32,
        name: &OsStr,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let change = match mask & !IS_DIRECTORY {
            OVERFLOW => return Err(io::Error::other("changes came faster than they were read")),
            CREATE | MOVED_TO => Change::Created,
            MODIFY => Change::Written,
            DELETE => Change::Removed,
            MOVED_FROM => Change::Renamed,
            ATTRIB => Change::ModeChanged,
            _ => return Ok(()),
        };
        let Some(dir) = self.dirs.get(&watch).filter(|_| !name.is_empty()) else {
            return Ok(());
        };
        let mut changed = vec![dir.join(name)];
        // Files may have been made in a new directory before it is watched.
        if change == Change::Created && mask & IS_DIRECTORY != 0 && self.is_deep {
            self.add_if_there(changed[0].clone(), &mut changed)?;
        }
        for path in changed {
            let name = path.as_os_str().as_bytes().to_vec();
            report(&Finding::Changed { name, change }, out)?;
        }
        Ok(())
    }
}
