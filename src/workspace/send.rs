//! Sends a turn's files to its guest: the snapshot, bundles, and our own files for `HOME`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use super::changes::Span;
use super::contents::{Contents, UsersDirs};
use super::kept::{Kept, Placed};
use super::path::RelPath;
use super::set_aside;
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

/// Writes requests, and notes what each `Put` was for, since the guest gives their stamps in that order.
struct Sender<'a, W: Write> {
    out: BufWriter<W>,
    kept: Option<&'a mut Kept>,
    /// One for each `Put` after the user's files. `None` is one that no later turn can use.
    puts: Vec<Option<(Placed, Vec<u8>)>>,
}

/// Returns when the guest has written it all.
pub fn send<'a>(
    mut snapshot: Option<&mut Snapshot>,
    deliveries: impl IntoIterator<Item = &'a Delivery>,
    home_files: &[(String, Vec<u8>)],
    guest: &mut (impl Read + Write),
) -> io::Result<()> {
    let mut kept = snapshot.as_mut().and_then(|snapshot| snapshot.kept.take());
    let mut sender = Sender {
        out: BufWriter::with_capacity(BUFFER, &mut *guest),
        kept: kept.as_mut(),
        puts: Vec::new(),
    };
    let mut places = Vec::new();
    if let Some(snapshot) = snapshot.as_deref_mut() {
        places = sender.send_snapshot(snapshot)?;
    }
    for delivery in deliveries {
        sender.deliver(
            delivery,
            snapshot.as_mut().map(|snapshot| &mut snapshot.contents),
        )?;
    }
    let now = u64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(0);
    for (path, content) in home_files {
        let put = FileRequest::Put {
            path: format!("{HOME}/{path}").into_bytes(),
            kind: FileKind::File,
            size: content.len() as u64,
            modified: now,
        };
        sender.put(&put, &mut content.as_slice(), None)?;
    }
    let Sender { out, puts, .. } = sender;
    let guest = out.into_inner()?;
    let stamps = await_stamps(&mut BufReader::new(guest), places.len() + puts.len())?;
    let Some(snapshot) = snapshot else {
        return Ok(());
    };
    let (of_files, of_others) = stamps
        .split_at_checked(places.len())
        .ok_or_else(|| malformed("a reply out of turn"))?;
    let contents = &mut snapshot.contents;
    for (place, stamp) in places.into_iter().zip(of_files) {
        contents.files[place].stamp = *stamp;
    }
    if !contents.set_aside.is_empty() {
        contents.delivered.extend(of_others);
    }
    if let Some(kept) = &mut kept {
        for (put, stamp) in puts.into_iter().zip(of_others) {
            if let Some((kind, path)) = put {
                kept.note(kind, path, *stamp);
            }
        }
    }
    snapshot.kept = kept;
    Ok(())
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

impl<W: Write> Sender<'_, W> {
    /// Returns the places in the contents of the files that were sent, in order.
    fn send_snapshot(&mut self, snapshot: &mut Snapshot) -> io::Result<Vec<usize>> {
        let unsent = &mut snapshot.unsent;
        for path in &unsent.removals {
            FileRequest::Remove { path: path.clone() }.write_to(&mut self.out)?;
        }
        let new = Span {
            offset: unsent.start,
            size: snapshot.contents.length - unsent.start,
        };
        io::copy(&mut new.reader(&snapshot.spool), &mut self.out)?;
        let mut places = unsent.files.clone();
        for (place, request) in &unsent.again {
            io::copy(&mut request.reader(&snapshot.spool), &mut self.out)?;
            places.push(*place);
        }
        for (place, dir) in unsent.git_dirs.drain(..) {
            self.send_git(dir.path(), &place)?;
        }
        let mut stored = Vec::new();
        if let Some(kept) = &self.kept {
            for (number, place) in kept.git_places.iter().enumerate() {
                stored.push((kept.git_dir(number), place.clone()));
            }
        }
        for (dir, place) in stored {
            self.send_git(&dir, &place)?;
        }
        Ok(places)
    }

    fn put(
        &mut self,
        request: &FileRequest,
        content: &mut dyn Read,
        placed: Option<(Placed, Vec<u8>)>,
    ) -> io::Result<()> {
        request.write_to(&mut self.out)?;
        self.puts.push(placed.filter(|_| self.kept.is_some()));
        io::copy(content, &mut self.out).map(drop)
    }

    /// That of a file which a kept workspace still has.
    fn stamp_of(&mut self, kind: Placed, path: &[u8]) -> Option<u64> {
        self.kept.as_mut()?.stamp_of(kind, path)
    }

    fn send_git(&mut self, dir: &Path, to: &[u8]) -> io::Result<()> {
        let tree = Tree::open(dir)?;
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
            if self.stamp_of(Placed::Git, &path).is_some() {
                continue;
            }
            let Entry::File(mut file) = entry_in(&tree.root, name)? else {
                FileRequest::MakeDirectory { path }.write_to(&mut self.out)?;
                continue;
            };
            let request = FileRequest::Put {
                path: path.clone(),
                kind: file.kind,
                size: file.metadata.len(),
                modified: modified_at(&file.metadata),
            };
            self.put(&request, &mut file.content, Some((Placed::Git, path)))?;
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        delivery: &Delivery,
        mut contents: Option<&mut Contents>,
    ) -> io::Result<()> {
        let users_dirs = contents
            .as_deref()
            .filter(|_| delivery.is_built)
            .map(UsersDirs::of);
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
            let mut placed = None;
            if let Some((contents, inside)) = contents.as_mut().zip(inside) {
                if let Some(users_dirs) = &users_dirs {
                    let name = inside.as_bytes().to_vec();
                    if !set_aside::note_built(contents, users_dirs, inside) {
                        return Ok(());
                    }
                    if let Some(stamp) = self.stamp_of(Placed::Setup, &name) {
                        contents.delivered.insert(stamp);
                        return Ok(());
                    }
                    placed = Some((Placed::Setup, name));
                } else {
                    contents.set_aside.insert(inside);
                }
            }
            let request = FileRequest::Put {
                path,
                kind: member.kind,
                size: member.size,
                modified: member.modified.saturating_mul(1_000_000_000),
            };
            self.put(&request, content, placed)
        })
    }
}
