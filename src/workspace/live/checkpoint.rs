//! A running turn's changes at one moment, and what the turn learns when they are applied.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;

use crate::policy::Name;
use crate::wire::codec::Codec;
use crate::wire::files::FileRequest;
use crate::workspace::changes::{Change, Counts};
use crate::workspace::gather::{Destination, gather};
use crate::workspace::listing::Selection;
use crate::workspace::pending::Pending;
use crate::workspace::send::await_stamps;
use crate::workspace::snapshot::Snapshot;

/// It is stored as pending changes are, in a directory that goes with it.
pub struct Checkpoint {
    scratch: TempDir,
    turn: Name,
    /// As they were at the last `rebase`. An apply takes them out of the directory.
    changes: Mutex<Vec<Change>>,
    content: Option<File>,
}

impl Checkpoint {
    /// `destination.place` is not used.
    pub fn take(
        snapshot: &Snapshot,
        selection: &Selection,
        guest: impl Read + Write,
        turn: &Name,
        destination: Destination,
    ) -> io::Result<Self> {
        let mut checkpoint = Self {
            scratch: tempfile::tempdir_in(&destination.scratch)?,
            turn: turn.clone(),
            changes: Mutex::default(),
            content: None,
        };
        let destination = Destination {
            place: checkpoint.dir(),
            scratch: checkpoint.scratch.path().into(),
            ..destination
        };
        gather(&mut snapshot.duplicate()?, selection, guest, destination)?;
        if let Some((changes, content)) = checkpoint.load()? {
            checkpoint.changes = Mutex::new(changes);
            checkpoint.content = Some(content);
        }
        Ok(checkpoint)
    }

    pub fn dir(&self) -> PathBuf {
        self.scratch.path().join("changes")
    }

    fn load(&self) -> io::Result<Option<(Vec<Change>, File)>> {
        let pending =
            Pending::of_running_turn(&self.dir(), &self.turn).map_err(io::Error::other)?;
        pending
            .map(|pending| pending.load())
            .transpose()
            .map_err(io::Error::other)
    }

    /// How many files it still has changes to.
    pub fn count_left(&self) -> usize {
        self.load()
            .ok()
            .flatten()
            .map_or(0, |(changes, _)| changes.len())
    }

    /// Makes what has been applied of it part of `snapshot`, so that it is no longer a change. Returns how much
    /// that was.
    pub fn rebase(&self, snapshot: &mut Snapshot) -> io::Result<Counts> {
        let Some(content) = &self.content else {
            return Ok(Counts::default());
        };
        let left = self.load()?.map(|(changes, _)| changes).unwrap_or_default();
        let earlier = std::mem::replace(
            &mut *self.changes.lock().unwrap_or_else(PoisonError::into_inner),
            left.clone(),
        );
        let left: HashMap<_, _> = left.iter().map(|change| (&change.path, change)).collect();
        let mut applied = Vec::new();
        for change in &earlier {
            // Where only some hunks were applied, the rest starts from those.
            let after = match left.get(&change.path) {
                Some(rest) => rest.before.clone(),
                None => change.after.clone(),
            };
            if after.as_ref().map(|side| side.identity())
                != change.before.as_ref().map(|side| side.identity())
            {
                applied.push(Change {
                    after,
                    ..change.clone()
                });
            }
        }
        snapshot.rebase(
            applied
                .iter()
                .map(|change| (&change.path, change.after.as_ref())),
            content,
        )?;
        Ok(Counts::of(&applied))
    }
}

/// Makes an earlier turn's changes in a container that has just been sent `snapshot`. They stay changes.
pub fn put_changes(
    snapshot: &mut Snapshot,
    pending: &Pending,
    guest: &mut (impl Read + Write),
) -> io::Result<()> {
    let (mut changes, content) = pending.load().map_err(io::Error::other)?;
    for change in &changes {
        change.check(&content)?;
    }
    snapshot.rebase(
        changes
            .iter()
            .map(|change| (&change.path, change.before.as_ref())),
        &content,
    )?;
    snapshot
        .contents
        .diverged
        .extend(changes.iter().map(|change| change.path.clone()));
    // A file may take the place of a directory.
    changes.sort_by_key(|change| change.after.is_some());
    let modified = u64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(0);
    let mut out = BufWriter::new(&mut *guest);
    for change in &changes {
        let path = change.path.as_bytes().to_vec();
        match &change.after {
            Some(side) => {
                FileRequest::Put {
                    path,
                    kind: side.kind,
                    size: side.content.size,
                    modified,
                }
                .write_to(&mut out)?;
                io::copy(&mut side.content.reader(&content), &mut out)?;
            }
            None => FileRequest::Remove { path }.write_to(&mut out)?,
        }
    }
    out.into_inner()?;
    await_stamps(&mut BufReader::new(guest), changes.len()).map(drop)
}
