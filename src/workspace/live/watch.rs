//! Tells cheaply that the user has edited nothing, so that a command needn't wait for git to list the files.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::workspace::snapshot::Snapshot;

/// How far a file's time may lag behind the clock, on file systems with fine times and with whole seconds.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

pub struct Watch {
    since: SystemTime,
    /// A new or a deleted file changes the time of its directory.
    dirs: BTreeSet<PathBuf>,
}

impl Watch {
    /// For a snapshot that was brought up to date from `since` on.
    pub fn new(snapshot: &Snapshot, since: SystemTime) -> Self {
        let parents: BTreeSet<_> = snapshot
            .contents
            .files
            .iter()
            .flat_map(|sent| sent.path.ancestors())
            .collect();
        let mut dirs: BTreeSet<_> = parents
            .iter()
            .map(|dir| snapshot.root.join(dir.as_path()))
            .collect();
        dirs.insert(snapshot.root.clone());
        // One that has no file yet may get some.
        for dir in dirs.clone() {
            for entry in dir.read_dir().into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.file_name() != ".git"
                {
                    dirs.insert(entry.path());
                }
            }
        }
        Self { since, dirs }
    }

    pub fn may_have_edits(&self, snapshot: &Snapshot) -> bool {
        let mut files = snapshot.contents.files.iter();
        self.dirs.iter().any(|dir| self.has_changed(dir))
            || files.any(|sent| self.has_changed(&snapshot.root.join(sent.path.as_path())))
    }

    fn has_changed(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok_and(|found| {
            let tick = if found.ctime_nsec() == 0 {
                COARSE_TICK
            } else {
                FINE_TICK
            };
            UNIX_EPOCH
                + Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32)
                + tick
                >= self.since
        })
    }
}
