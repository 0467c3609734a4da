//! Stores the changed files, smallest first, so that edits survive when a huge file passes a limit or fills the disk.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, BufReader, Read, Write};

use super::comparing::Touched;
use super::{Gathered, Omitted, next_reply};
use crate::state::files::sha256_of;
use crate::wire::bundle::MAX_LINK_TARGET;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::workspace::blob::possible_ids;
use crate::workspace::changes::{Change, Collector, Offered, Side};
use crate::workspace::clean_copy::PLACEHOLDER;
use crate::workspace::contents::Sent;
use crate::workspace::path::RelPath;
use crate::workspace::snapshot::Snapshot;

const FETCH_BATCH: usize = 512;
const MAX_PLACEHOLDER: u64 = 256;

pub struct Fetcher<'a> {
    pub snapshot: &'a Snapshot,
    pub changes: Collector,
    pub gathered: Gathered,
    /// How many more bytes of changed files may be stored.
    pub bytes_left: u64,
    pub left_out: u64,
    /// Those of the files left out that the disk had no room for.
    pub without_room: Omitted,
    /// Files in which the guest's git wrote what it stores for them, such as a pointer or ciphertext.
    pub in_stored_form: Vec<RelPath>,
    /// The deleted files that have a filter, by the id of what git stores for them.
    pub deleted_by_stored_id: HashMap<&'a str, &'a Sent>,
}

impl Fetcher<'_> {
    /// An ignored file is kept only if its hash is one of `moved_hashes`.
    pub fn fetch(
        &mut self,
        touched: BTreeMap<RelPath, Touched>,
        moved_hashes: &HashSet<String>,
        guest: &mut BufReader<impl Read + Write>,
    ) -> io::Result<()> {
        let snapshot = self.snapshot;
        let sent_size = |file: &Touched| {
            file.sent
                .map(|place| snapshot.contents.files[place].content.size)
        };
        let mut touched: Vec<_> = touched.into_iter().collect();
        // Both sides of a change are stored.
        touched.sort_by_key(|(_, file)| file.size.saturating_add(sent_size(file).unwrap_or(0)));

        let mut wanted = Vec::new();
        let mut allowance = self.bytes_left;
        for (path, file) in touched {
            // A file that has its old size may only have been touched. What was sent bounds those.
            if sent_size(&file) != Some(file.size) {
                let Some(rest) = allowance.checked_sub(file.size) else {
                    self.leave_out(&path);
                    continue;
                };
                allowance = rest;
            }
            wanted.push((path, file));
        }
        for batch in wanted.chunks(FETCH_BATCH) {
            let paths = batch
                .iter()
                .map(|(path, _)| path.as_bytes().to_vec())
                .collect();
            FileRequest::Fetch { paths }.write_to(guest.get_mut())?;
            for (path, file) in batch {
                let after = receive(file, guest, &mut self.changes)?;
                let after = self.as_renamed(after)?;
                let side = after.side.clone();
                if !self.keep(path, file, after, moved_hashes)? {
                    self.changes.unstore(&side)?;
                }
            }
        }
        Ok(())
    }

    /// A file that was renamed and then checked out holds what git stores. This gives it its real content back.
    fn as_renamed(&mut self, after: Offered) -> io::Result<Offered> {
        let Side { kind, content, .. } = after.side;
        let Some(model) = self.deleted_by_stored_id.keys().next() else {
            return Ok(after);
        };
        if !after.is_stored || kind == FileKind::Link || content.size == 0 {
            return Ok(after);
        }
        let ids = possible_ids(model, content, self.changes.content())?;
        let Some(sent) = ids
            .iter()
            .find_map(|id| self.deleted_by_stored_id.get(id.as_str()))
        else {
            return Ok(after);
        };
        self.changes.unstore(&after.side)?;
        self.changes
            .offer(kind, sent.content.reader(&self.snapshot.spool))
    }

    /// Returns whether the file became a change.
    fn keep(
        &mut self,
        path: &RelPath,
        file: &Touched,
        after: Offered,
        moved: &HashSet<String>,
    ) -> io::Result<bool> {
        let snapshot = self.snapshot;
        let sent = file.sent.map(|place| &snapshot.contents.files[place]);
        if file.ignored && !moved.contains(&after.side.sha256) {
            self.gathered.ignored.add(path.as_bytes());
            return Ok(false);
        }
        if let Some(sent) = sent
            && is_same(snapshot, sent, &after.side)?
        {
            return Ok(false);
        }
        if !after.is_stored {
            self.leave_out_for_room(path);
            return Ok(false);
        }
        if self.is_in_stored_form(path, sent, &after.side)? {
            self.in_stored_form.push(path.clone());
            return Ok(false);
        }
        if file.size > self.bytes_left {
            self.leave_out(path);
            return Ok(false);
        }
        let is_kept = self.push(path, sent, Some(after.side))?;
        if is_kept {
            self.bytes_left -= file.size;
        }
        Ok(is_kept)
    }

    /// Stores the side that was sent, and adds the change. Returns whether there was room.
    fn push(
        &mut self,
        path: &RelPath,
        sent: Option<&Sent>,
        after: Option<Side>,
    ) -> io::Result<bool> {
        let mut before = None;
        if let Some(sent) = sent {
            let offered = self
                .changes
                .offer(sent.kind, sent.content.reader(&self.snapshot.spool))?;
            if !offered.is_stored {
                self.leave_out_for_room(path);
                return Ok(false);
            }
            before = Some(offered.side);
        }
        self.changes.push(Change {
            path: path.clone(),
            before,
            after,
        });
        Ok(true)
    }

    /// The copy has none of the user's filters, so there a checkout writes what git stores, not the
    /// file. For a large old version, it writes our placeholder.
    fn is_in_stored_form(
        &self,
        path: &RelPath,
        sent: Option<&Sent>,
        after: &Side,
    ) -> io::Result<bool> {
        if after.content.size < MAX_PLACEHOLDER
            && after
                .content
                .read(self.changes.content())?
                .starts_with(PLACEHOLDER.as_bytes())
        {
            return Ok(true);
        }
        let Some(forms) = self.snapshot.contents.stored_forms_of(path) else {
            return Ok(false);
        };
        if let Some(sent) = sent
            && forms.has(sent.content, &self.snapshot.spool)?
        {
            // The user has it in that form too.
            return Ok(false);
        }
        Ok(after.content.size > 0 && forms.has(after.content, self.changes.content())?)
    }

    /// A file that was left out may be the new name of a deleted one, so then nothing is deleted.
    pub fn delete(&mut self, mut deleted: Vec<&Sent>) -> io::Result<()> {
        if self.left_out > 0 && !deleted.is_empty() {
            let mut kept = Omitted::default();
            for sent in deleted {
                kept.add(sent.path.as_bytes());
            }
            self.gathered.notices.push(format!(
                "not deleted, as a file that was left out may be its new name: {kept}"
            ));
            return Ok(());
        }
        deleted.sort_by_key(|sent| sent.content.size);
        for sent in deleted {
            self.push(&sent.path, Some(sent), None)?;
        }
        Ok(())
    }

    fn leave_out(&mut self, path: &RelPath) {
        self.left_out += 1;
        self.gathered.over_limit.add(path.as_bytes());
    }

    pub fn leave_out_for_room(&mut self, path: &RelPath) {
        self.leave_out(path);
        self.without_room.add(path.as_bytes());
    }
}

fn receive(file: &Touched, guest: &mut impl Read, changes: &mut Collector) -> io::Result<Offered> {
    let plausible = file.kind != FileKind::Link || (1..=MAX_LINK_TARGET).contains(&file.size);
    if next_reply(guest)? != (FileReply::Content { size: file.size }) || !plausible {
        return Err(malformed("a file unlike its listing"));
    }
    let offered = changes.offer(file.kind, guest.take(file.size))?;
    if offered.side.content.size == file.size {
        Ok(offered)
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

fn is_same(snapshot: &Snapshot, sent: &Sent, after: &Side) -> io::Result<bool> {
    if (sent.kind, sent.content.size) != (after.kind, after.content.size) {
        return Ok(false);
    }
    Ok(sha256_of(&mut sent.content.reader(&snapshot.spool))? == after.sha256)
}
