//! Sends a turn's files to its guest: the snapshot, bundles, and our own files for `HOME`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use super::changes::Span;
use super::contents::Contents;
use super::path::RelPath;
use super::set_aside::{self, UsersDirs};
use super::snapshot::Snapshot;
use super::spool::modified_at;
use super::tree::{Entry, Tree, entry_in};
use crate::wire::bundle;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::wire::message::{HOME, WORKSPACE};

const BUFFER: usize = 64 << 10;

/// A bundle, and the directory that it goes into. What it puts in the workspace is never a change.
pub struct Delivery {
    pub bundle: File,
    pub dir: String,
    /// It gives way to the user's files, and the directories that it makes are wholly its own.
    pub is_built: bool,
}

/// Returns when the guest has written it all.
pub fn send<'a>(
    mut snapshot: Option<&mut Snapshot>,
    deliveries: impl IntoIterator<Item = &'a Delivery>,
    home_files: &[(String, Vec<u8>)],
    guest: &mut (impl Read + Write),
) -> io::Result<()> {
    // A stamp is shorter than the request for its file.
    let mut out = BufWriter::with_capacity(BUFFER, &mut *guest);
    let mut reply_limit = 8192;
    if let Some(snapshot) = snapshot.as_deref_mut() {
        for path in &snapshot.unsent.removals {
            FileRequest::Remove { path: path.clone() }.write_to(&mut out)?;
        }
        let start = snapshot.unsent.start;
        let unsent = Span {
            offset: start,
            size: snapshot.contents.length - start,
        };
        reply_limit += io::copy(&mut unsent.reader(&snapshot.spool), &mut out)?;
        for (path, dir) in snapshot.unsent.git_dirs.drain(..) {
            reply_limit += 8 * send_directory(dir.path(), &path, &mut out)?;
        }
    }
    for delivery in deliveries {
        reply_limit += 8 * deliver(
            delivery,
            snapshot.as_mut().map(|snapshot| &mut snapshot.contents),
            &mut out,
        )?;
    }
    let now = u64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(0);
    for (path, content) in home_files {
        let path = format!("{HOME}/{path}").into_bytes();
        FileRequest::Put {
            path,
            kind: FileKind::File,
            size: content.len() as u64,
            modified: now,
        }
        .write_to(&mut out)?;
        out.write_all(content)?;
    }
    FileRequest::Sync.write_to(&mut out)?;
    out.into_inner()?;

    match (
        FileReply::read_from(&mut BufReader::new(guest), reply_limit)?,
        snapshot,
    ) {
        (FileReply::Failed { reason }, _) => Err(io::Error::other(reason)),
        (FileReply::Stamps { .. }, None) => Ok(()),
        (FileReply::Stamps { stamps }, Some(snapshot))
            if stamps.len() >= snapshot.unsent.files.len() =>
        {
            let mut stamps = stamps.into_iter();
            let contents = &mut snapshot.contents;
            for (place, stamp) in snapshot.unsent.files.iter().zip(&mut stamps) {
                contents.files[*place].stamp = stamp;
            }
            if !contents.set_aside.is_empty() {
                contents.delivered.extend(stamps);
            }
            Ok(())
        }
        _ => Err(malformed("a reply out of turn")),
    }
}

/// Waits until the guest has carried out all that was asked, which had at most this many `Put`s.
pub fn await_stamps(guest: &mut BufReader<impl Read + Write>, puts: usize) -> io::Result<Vec<u64>> {
    FileRequest::Sync.write_to(guest.get_mut())?;
    match FileReply::read_from(guest, 8192 + 8 * puts as u64)? {
        FileReply::Stamps { stamps } => Ok(stamps),
        FileReply::Failed { reason } => Err(io::Error::other(reason)),
        _ => Err(malformed("a reply out of turn")),
    }
}

/// Returns the number of files.
fn send_directory(dir: &Path, to: &[u8], guest: &mut impl Write) -> io::Result<u64> {
    let tree = Tree::open(dir)?;
    let mut count = 0;
    for entry in ignore::WalkBuilder::new(dir)
        .standard_filters(false)
        .build()
        .skip(1)
    {
        let entry = entry.map_err(io::Error::other)?;
        let name = entry
            .path()
            .strip_prefix(dir)
            .map_err(io::Error::other)?
            .as_os_str();
        let path = [to, b"/", name.as_encoded_bytes()].concat();
        let Entry::File(mut file) = entry_in(&tree.root, name)? else {
            FileRequest::MakeDirectory { path }.write_to(guest)?;
            continue;
        };
        let request = FileRequest::Put {
            path,
            kind: file.kind,
            size: file.metadata.len(),
            modified: modified_at(&file.metadata),
        };
        request.write_to(guest)?;
        io::copy(&mut file.content, guest)?;
        count += 1;
    }
    Ok(count)
}

/// Returns the number of files.
fn deliver(
    delivery: &Delivery,
    mut contents: Option<&mut Contents>,
    guest: &mut impl Write,
) -> io::Result<u64> {
    let users_dirs = contents
        .as_deref()
        .filter(|_| delivery.is_built)
        .map(UsersDirs::of);
    let mut count = 0;
    bundle::each(&delivery.bundle, |member, content| {
        let path = [
            delivery.dir.trim_end_matches('/').as_bytes(),
            b"/",
            &member.name,
        ]
        .concat();
        let inside = path
            .strip_prefix(WORKSPACE.as_bytes())
            .and_then(|rest| RelPath::new(rest.strip_prefix(b"/")?));
        if let Some((contents, inside)) = contents.as_mut().zip(inside) {
            match &users_dirs {
                None => drop(contents.set_aside.insert(inside)),
                Some(users_dirs) => {
                    if !set_aside::note_built(contents, users_dirs, inside) {
                        return Ok(());
                    }
                }
            }
        }
        let modified = member.modified.saturating_mul(1_000_000_000);
        FileRequest::Put {
            path,
            kind: member.kind,
            size: member.size,
            modified,
        }
        .write_to(guest)?;
        count += 1;
        io::copy(content, guest).map(drop)
    })?;
    Ok(count)
}
