//! Measures the disk that the command uses, for the host to hold against the limit.

use std::collections::HashSet;
use std::fs::{self, Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::surroundings::NOT_ON_DISK;
use crate::wire::message::WORKSPACE;
use crate::{surroundings, sys};

const INTERVAL: Duration = Duration::from_millis(100);
/// Other users of the file system may free space as fast as the command takes it.
const WALK_AT_LEAST_EVERY: Duration = Duration::from_secs(10);
/// What a file is charged at least, so that empty ones can't use up the inodes for free.
const MIN_CHARGE: u64 = 1024;

/// Measuring stops when this is dropped.
pub struct DiskWatch(Arc<AtomicU64>);

impl DiskWatch {
    pub fn start(limit: u64) -> io::Result<Self> {
        let latest = Arc::new(AtomicU64::new(0));
        let shared = Arc::downgrade(&latest);
        thread::Builder::new().spawn(move || {
            // A walk is costly, so one is made when the file system has grown enough to matter.
            let mut last_walk: Option<(Instant, u64, u64)> = None;
            loop {
                thread::sleep(INTERVAL);
                let Some(latest) = shared.upgrade() else {
                    return;
                };
                let total = sys::file_system_used(WORKSPACE).unwrap_or(0);
                let due = last_walk.is_none_or(|(at, used, total_then)| {
                    at.elapsed() > WALK_AT_LEAST_EVERY
                        || used.saturating_add(total.saturating_sub(total_then)) > limit
                });
                if due {
                    let used = Tally::default().measure(limit);
                    latest.store(used, Ordering::Relaxed);
                    last_walk = Some((Instant::now(), used, total));
                }
            }
        })?;
        Ok(Self(latest))
    }

    /// The measurement made since the last call, if any.
    pub fn news(&self) -> Option<u64> {
        Some(self.0.swap(0, Ordering::Relaxed)).filter(|bytes| *bytes > 0)
    }
}

#[derive(Default)]
struct Tally {
    bytes: u64,
    unlinked: HashSet<(u64, u64)>,
}

impl Tally {
    fn measure(mut self, limit: u64) -> u64 {
        let tops = surroundings::writable_dirs();
        let mut pending = tops.clone();
        let mut opened_up = Vec::new();
        while self.bytes <= limit
            && let Some(dir) = pending.pop()
        {
            opened_up.extend(open_up(&dir).map(|mode| (dir.clone(), mode)));
            match fs::read_dir(&dir) {
                Ok(entries) => {
                    for entry in entries.flatten() {
                        self.add(&entry, &mut pending);
                    }
                }
                // Deeper than a path can name: anything could be hidden there.
                Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                    self.bytes = u64::MAX
                }
                Err(_) => {}
            }
        }
        for (dir, mode) in opened_up.into_iter().rev() {
            let _ = fs::set_permissions(dir, mode);
        }
        self.add_deleted_but_open(&tops);
        self.bytes
    }

    fn add(&mut self, entry: &fs::DirEntry, pending: &mut Vec<PathBuf>) {
        let Ok(metadata) = entry.metadata() else {
            return;
        };
        let names = if metadata.is_dir() {
            1
        } else {
            metadata.nlink().max(1)
        };
        self.bytes = self
            .bytes
            .saturating_add((allocated(&metadata) / names).max(MIN_CHARGE));
        if metadata.is_dir() && !NOT_ON_DISK.iter().any(|dir| entry.path() == Path::new(dir)) {
            pending.push(entry.path());
        }
    }

    fn add_deleted_but_open(&mut self, tops: &[PathBuf]) {
        let list = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
        for descriptor in list("/proc".into()).flat_map(|process| list(process.path().join("fd"))) {
            let on_disk = fs::read_link(descriptor.path()).is_ok_and(|target| {
                target.as_os_str().as_bytes().ends_with(b" (deleted)")
                    && tops.iter().any(|dir| target.starts_with(dir))
            });
            if on_disk
                && let Ok(metadata) = fs::metadata(descriptor.path())
                && metadata.nlink() == 0
                && self.unlinked.insert((metadata.dev(), metadata.ino()))
            {
                self.bytes = self.bytes.saturating_add(allocated(&metadata));
            }
        }
    }
}

fn allocated(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// Lets the owner read what the command closed, and returns the permissions that it had.
pub fn open_up(path: &Path) -> Option<Permissions> {
    let metadata = fs::symlink_metadata(path).ok()?;
    let needed = if metadata.is_dir() { 0o500 } else { 0o400 };
    if metadata.mode() & needed == needed {
        return None;
    }
    fs::set_permissions(path, Permissions::from_mode(metadata.mode() | needed)).ok()?;
    Some(metadata.permissions())
}
