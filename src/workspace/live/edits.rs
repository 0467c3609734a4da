//! Sends the user's later edits into a running turn, to the files that the turn has left alone.

use std::collections::BTreeMap;
use std::io::{self, BufReader, BufWriter, Read, Write};

use crate::state::files::sha256_of;
use crate::wire::bundle::MAX_REPLY;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileReply, FileRequest};
use crate::workspace::changes::Span;
use crate::workspace::contents::Sent;
use crate::workspace::listing::{Listing, Selection};
use crate::workspace::path::RelPath;
use crate::workspace::send::await_stamps;
use crate::workspace::snapshot::Snapshot;
use crate::workspace::spool::Spool;
use crate::workspace::tree::{Entry, Parent, Tree, entry_in};

#[derive(Default)]
pub struct SentEdits {
    pub count: usize,
    /// The files that the turn has changed too.
    pub held_back: Vec<String>,
}

pub fn send_edits(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: impl Read + Write,
) -> io::Result<SentEdits> {
    let mut guest = BufReader::new(guest);
    let users = Tree::open(&snapshot.root)?;
    let start = snapshot.contents.length;
    let mut spool = Spool::continuing(&snapshot.spool, start, selection.disk_bytes)?;
    let mut replacements = BTreeMap::new();
    let mut added = Vec::new();
    let mut held_back = Vec::new();
    for path in edited_paths(snapshot, selection, &users)? {
        let earlier = snapshot
            .contents
            .position_of(&path)
            .map(|place| &snapshot.contents.files[place]);
        let file = match entry_at(&users, &path)? {
            Entry::File(file) => Some(file),
            _ if earlier.is_none() => continue,
            _ => None,
        };
        if !is_untouched(&path, earlier, snapshot, &mut guest)? {
            held_back.push(path.to_string());
        } else if let Some(file) = file {
            added.push(spool.add_file(&path, *file, false)?);
        } else {
            replacements.insert(path, None);
        }
    }
    let end = spool.finish()?;

    let mut out = BufWriter::new(guest.get_mut());
    for path in replacements.keys() {
        FileRequest::Remove {
            path: path.as_bytes().into(),
        }
        .write_to(&mut out)?;
    }
    let unsent = Span {
        offset: start,
        size: end - start,
    };
    io::copy(&mut unsent.reader(&snapshot.spool), &mut out)?;
    out.into_inner()?;
    let stamps = await_stamps(&mut guest, added.len())?;
    let mut stamps = stamps.into_iter();
    for mut sent in added {
        sent.stamp = stamps.next().unwrap_or(0);
        replacements.insert(sent.path.clone(), Some(sent));
    }
    let count = replacements.len();
    snapshot.contents.length = end;
    snapshot.contents.replace(replacements);
    snapshot.add_ignore_files()?;
    Ok(SentEdits { count, held_back })
}

fn entry_at(users: &Tree, path: &RelPath) -> io::Result<Entry> {
    match users.parent_of(path)? {
        Parent::Open(dir) => entry_in(&dir, path.name()),
        Parent::Missing | Parent::Blocked(_) => Ok(Entry::Missing),
    }
}

/// Those at which the user's directory is no longer what was sent.
fn edited_paths(
    snapshot: &mut Snapshot,
    selection: &Selection,
    users: &Tree,
) -> io::Result<Vec<RelPath>> {
    let mut listed = Listing::of(selection)?.files;
    let mut edited = Vec::new();
    for sent in &mut snapshot.contents.files {
        let is_listed = listed.remove(&sent.path);
        let is_edited = match users.parent_of(&sent.path)? {
            // One that is there and has come to be ignored may hold what the user wants kept out.
            Parent::Open(dir) if !is_listed => dir.symlink_metadata(sent.path.name()).is_err(),
            Parent::Open(dir) => !sent.is_still(&dir, &snapshot.spool)?,
            Parent::Missing | Parent::Blocked(_) => true,
        };
        if is_edited {
            edited.push(sent.path.clone());
        }
    }
    edited.extend(listed);
    edited.retain(|path| {
        !snapshot.from_branch.contains(path.as_bytes())
            && !snapshot.contents.set_aside.contains(path)
    });
    Ok(edited)
}

/// Whether the container still has at `path` what it was sent there, or nothing if it was sent nothing.
fn is_untouched(
    path: &RelPath,
    sent: Option<&Sent>,
    snapshot: &Snapshot,
    guest: &mut BufReader<impl Read + Write>,
) -> io::Result<bool> {
    let path = path.as_bytes().to_vec();
    FileRequest::Look { path: path.clone() }.write_to(guest.get_mut())?;
    let sent = match (FileReply::read_from(guest, MAX_REPLY)?, sent) {
        (FileReply::Failed { reason }, _) => return Err(io::Error::other(reason)),
        (FileReply::Done, None) => return Ok(true),
        (FileReply::Entry { stamp, .. }, Some(sent)) if stamp == sent.stamp => return Ok(true),
        (FileReply::Entry { kind, size, .. }, Some(sent))
            if (kind, size) == (sent.kind, sent.content.size) =>
        {
            sent
        }
        _ => return Ok(false),
    };
    let size = sent.content.size;
    FileRequest::Fetch { paths: vec![path] }.write_to(guest.get_mut())?;
    if FileReply::read_from(guest, MAX_REPLY)? != (FileReply::Content { size }) {
        return Err(malformed("a file unlike its listing"));
    }
    Ok(sha256_of(&mut guest.take(size))? == sha256_of(&mut sent.content.reader(&snapshot.spool))?)
}
