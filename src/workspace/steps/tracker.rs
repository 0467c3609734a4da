//! Looks at a running turn's files, and fetches only those that were written since the last look.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use super::Delta;
use super::store::Store;
use crate::state::files::sha256_of;
use crate::workspace::changes::{Change, Side};
use crate::workspace::gather::{Stamps, gather_since};
use crate::workspace::listing::Selection;
use crate::workspace::path::RelPath;
use crate::workspace::pending::Pending;
use crate::workspace::snapshot::Snapshot;

/// Of the files that one look fetches.
const MAX_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Tracker {
    /// Each file that has ever changed, as the record last has it.
    versions: HashMap<RelPath, Option<Side>>,
    stamps: Stamps,
    /// Those that differed from what was sent at the last look.
    differing: BTreeSet<RelPath>,
}

impl Tracker {
    /// For a turn that starts with changes already made.
    pub fn begin_with(&mut self, pending: &Pending, store: &mut Store) -> io::Result<Delta> {
        let (changes, content) = pending.load().map_err(io::Error::other)?;
        let mut delta = Delta::default();
        for change in &changes {
            self.note(change, &content, store, &mut delta)?;
        }
        self.differing = changes.into_iter().map(|change| change.path).collect();
        Ok(delta)
    }

    /// After a failure that isn't the store's, it may be tried again.
    pub fn look(
        &mut self,
        snapshot: &Snapshot,
        selection: &Selection,
        guest: impl Read + Write,
        scratch: &Path,
        store: &mut Store,
    ) -> io::Result<Delta> {
        let mut copy = snapshot.duplicate()?;
        let since = gather_since(
            &mut copy,
            selection,
            guest,
            &self.stamps,
            scratch,
            MAX_BYTES,
        )?;
        if since.lacks_room {
            return Err(ErrorKind::StorageFull.into());
        }
        let mut delta = Delta {
            left_out: since.left_out,
            ..Delta::default()
        };
        let mut gone_back = self.differing.clone();
        // Unless some were left out, a file that was written and gave no change is as it was sent.
        gone_back.retain(|path| match since.stamps.get(path) {
            Some(stamp) => since.left_out == 0 && self.stamps.get(path) != Some(stamp),
            None => true,
        });
        let changes: BTreeMap<_, _> = (since.changes.all().iter())
            .map(|change| (&change.path, change))
            .collect();
        for (path, change) in &changes {
            self.note(change, since.changes.content(), store, &mut delta)?;
            gone_back.remove(*path);
            self.differing.insert((*path).clone());
        }
        for path in gone_back {
            self.differing.remove(&path);
            let as_sent = Change {
                after: side_sent(snapshot, &path)?,
                before: None,
                path,
            };
            self.note(&as_sent, &snapshot.spool, store, &mut delta)?;
        }
        let earlier = std::mem::replace(&mut self.stamps, since.stamps);
        if since.left_out > 0 {
            // So that those are tried, and counted, again.
            self.stamps.retain(|path, stamp| {
                changes.contains_key(path) || earlier.get(path) == Some(stamp)
            });
        }
        Ok(delta)
    }

    /// `change.before` counts only for a file that has not changed before.
    fn note(
        &mut self,
        change: &Change,
        content: &File,
        store: &mut Store,
        delta: &mut Delta,
    ) -> io::Result<()> {
        let path = &change.path;
        if store.has_secret(path.as_bytes()) {
            delta.left_out += 1;
            return Ok(());
        }
        let mut is_masked = false;
        let mut stored = |side: &Option<Side>| -> io::Result<Option<Side>> {
            let Some(side) = side else { return Ok(None) };
            let stored = store.add(side, content)?;
            is_masked |= stored.is_masked;
            Ok(Some(stored.side))
        };
        let before = match self.versions.get(path) {
            Some(last) => last.clone(),
            None => stored(&change.before)?,
        };
        let after = stored(&change.after)?;
        if before.as_ref().map(Side::identity) == after.as_ref().map(Side::identity) {
            return Ok(());
        }
        self.versions.insert(path.clone(), after.clone());
        if is_masked {
            delta.masked.push(path.clone());
        }
        delta.changes.push(Change {
            path: path.clone(),
            before,
            after,
        });
        Ok(())
    }
}

fn side_sent(snapshot: &Snapshot, path: &RelPath) -> io::Result<Option<Side>> {
    let Some(place) = snapshot.contents.position_of(path) else {
        return Ok(None);
    };
    let sent = &snapshot.contents.files[place];
    Ok(Some(Side {
        kind: sent.kind,
        sha256: sha256_of(&mut sent.content.reader(&snapshot.spool))?,
        content: sent.content,
    }))
}
