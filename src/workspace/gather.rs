//! Works out what a turn changed, from the guest's listing. No name or size in it is trusted.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufReader, Read, Write};
use std::path::PathBuf;

use super::changes::{About, Change, Collector, Counts, Side};
use super::commits;
use super::listing::{Selection, is_protected};
use super::path::RelPath;
use super::snapshot::{Sent, Snapshot};
use crate::policy::Name;
use crate::state::files::copy_hashing;
use crate::wire::bundle::{MAX_LINK_TARGET, MAX_REPLY};
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};

const MAX_LISTED: usize = 20_000_000;
const MAX_NEW_FILES: usize = 200_000;
const MAX_NEW_NAME_BYTES: usize = 32 << 20;
const FETCH_BATCH: usize = 512;
const EXAMPLES_KEPT: usize = 3;

#[derive(Debug, Default)]
pub struct Gathered {
    pub counts: Counts,
    /// Names that can't be applied safely, and things that aren't files.
    pub unsafe_paths: Omitted,
    /// Files past the limits on a set of changes, which is therefore incomplete.
    pub over_limit: Omitted,
    /// New files that the ignore rules cover.
    pub ignored: Omitted,
    /// Files written where setup or `--file` put theirs.
    pub set_aside: Omitted,
    /// Branches that aren't checked out, and the stash.
    pub other_branches: Omitted,
    pub has_commits: bool,
    pub lost_commits: bool,
    /// Whole lines for the closing summary.
    pub notices: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Omitted {
    pub count: u64,
    pub examples: Vec<String>,
}

impl Omitted {
    fn add(&mut self, path: &[u8]) {
        self.count += 1;
        if self.examples.len() < EXAMPLES_KEPT {
            self.examples.push(String::from_utf8_lossy(&path[..path.len().min(120)]).into_owned());
        }
    }
}

/// A file that is new, or was written to.
struct Touched {
    kind: FileKind,
    size: u64,
    /// Its place among the files that were sent.
    sent: Option<usize>,
    /// It comes back only if it is a deleted file under a new name. Otherwise that would be lost.
    ignored: bool,
}

#[derive(Default)]
struct Listed {
    touched: BTreeMap<RelPath, Touched>,
    /// For each file that was sent.
    still_there: Vec<bool>,
    /// The sizes that an ignored file shares with one that was sent.
    ignored_sizes: HashSet<u64>,
    gathered: Gathered,
}

impl Listed {
    fn deleted<'a>(&self, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a Sent> {
        snapshot.contents.files.iter().zip(&self.still_there).filter(|(_, there)| !**there).map(|(sent, _)| sent)
    }
}

/// Where the changes go, and how many bytes of them at most.
pub struct Destination {
    pub place: PathBuf,
    pub scratch: PathBuf,
    pub session: Option<Name>,
    pub max_bytes: u64,
}

pub fn gather(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: impl Read + Write,
    Destination { place, scratch, session, max_bytes }: Destination,
) -> io::Result<Gathered> {
    let mut guest = BufReader::with_capacity(64 << 10, guest);
    let mut listed = list(snapshot, selection, &mut guest, &HashSet::new())?;
    // A file that seems deleted may have been moved among the ignored ones, which are too many to keep in mind.
    let deleted_sizes = listed.deleted(snapshot).map(|sent| sent.content.size);
    let moved_sizes: HashSet<_> = deleted_sizes.filter(|size| listed.ignored_sizes.contains(size)).collect();
    if !moved_sizes.is_empty() {
        listed = list(snapshot, selection, &mut guest, &moved_sizes)?;
    }
    let deleted: Vec<_> = listed.deleted(snapshot).collect();
    let Listed { touched, mut gathered, .. } = listed;
    let mut changes = Collector::new(&scratch)?;
    let deleted = deleted.into_iter().map(|sent| {
        let before = changes.store(sent.kind, sent.content.reader(&snapshot.spool))?;
        Ok(Change { path: sent.path.clone(), before: Some(before), after: None })
    });
    let deleted = deleted.collect::<io::Result<Vec<_>>>()?;
    let deleted_hashes: HashSet<_> =
        deleted.iter().flat_map(|change| &change.before).map(|side| side.sha256.clone()).collect();

    // Smallest first, so that edits survive when a huge file has used up the disk.
    let mut touched: Vec<_> = touched.into_iter().collect();
    touched.sort_by_key(|(_, file)| file.size);
    let mut total = 0u64;
    touched.retain(|(path, file)| {
        total = total.saturating_add(file.size);
        if total > max_bytes {
            gathered.over_limit.add(path.as_bytes());
        }
        total <= max_bytes
    });

    for batch in touched.chunks(FETCH_BATCH) {
        let paths = batch.iter().map(|(path, _)| path.as_bytes().to_vec()).collect();
        FileRequest::Fetch { paths }.write_to(guest.get_mut())?;
        for (path, file) in batch {
            let after = receive(file, &mut guest, &mut changes)?;
            let sent = file.sent.map(|index| &snapshot.contents.files[index]);
            let ignored = file.ignored && !deleted_hashes.contains(&after.sha256);
            if ignored {
                gathered.ignored.add(path.as_bytes());
            }
            if ignored || sent.map_or(Ok(false), |sent| is_same(snapshot, sent, &after))? {
                changes.unstore(&after)?;
                continue;
            }
            let before = sent.map(|sent| changes.store(sent.kind, sent.content.reader(&snapshot.spool))).transpose()?;
            changes.push(Change { path: path.clone(), before, after: Some(after) });
        }
    }
    // A file that was left out may be the new name of a deleted one, so then nothing is deleted.
    deleted.into_iter().filter(|_| gathered.over_limit.count == 0).for_each(|change| changes.push(change));
    let origin = snapshot.contents.origin.clone();
    let mut commits = |origin| {
        let references = commits::references(origin, guest.get_mut(), &scratch)?;
        references.others.iter().for_each(|name| gathered.other_branches.add(name.as_bytes()));
        references
            .new_head
            .map(|head| {
                commits::collect_objects(origin, guest.get_mut(), changes.file_for_objects()?, max_bytes).map(|()| head)
            })
            .transpose()
    };
    // The files matter more, so they are kept whatever the agent did to its repository.
    let head = origin.as_ref().map_or(Ok(None), &mut commits);
    gathered.lost_commits = head.is_err();
    let head = head.ok().flatten();
    snapshot.contents.has_other_branches = gathered.other_branches.count > 0;
    gathered.has_commits = head.is_some();
    (snapshot.contents.diverged, snapshot.contents.has_own_commits) = (changes.paths(), gathered.has_commits);
    let about = About { left_out: gathered.over_limit.count, session, origin, head };
    gathered.counts = changes.finish(&place, &snapshot.root, about)?;
    Ok(gathered)
}

fn next_reply(guest: &mut impl Read) -> io::Result<FileReply> {
    match FileReply::read_from(guest, MAX_REPLY)? {
        FileReply::Failed { reason } => Err(io::Error::other(reason)),
        reply => Ok(reply),
    }
}

/// An ignored file counts as touched if it has one of `moved_sizes`.
fn list(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: &mut BufReader<impl Read + Write>,
    moved_sizes: &HashSet<u64>,
) -> io::Result<Listed> {
    FileRequest::List.write_to(guest.get_mut())?;
    let mut listed = Listed { still_there: vec![false; snapshot.contents.files.len()], ..Listed::default() };
    let Listed { touched, still_there, ignored_sizes, gathered } = &mut listed;
    let (mut new_files, mut new_name_bytes) = (0, 0);
    let sent_sizes: HashSet<_> =
        snapshot.contents.files.iter().map(|sent| sent.content.size).filter(|size| *size > 0).collect();
    for _ in 0..MAX_LISTED {
        let (raw, file) = match next_reply(guest)? {
            FileReply::Entry { path, kind, size, stamp } => (path, Some((kind, size, stamp))),
            FileReply::Unusable { path } => (path, None),
            FileReply::Done => return Ok(listed),
            _ => return Err(malformed("a reply out of turn")),
        };
        let Some(path) = RelPath::new(raw.as_slice()).filter(|path| !is_protected(&snapshot.protected, path)) else {
            gathered.unsafe_paths.add(&raw);
            continue;
        };
        let (sent, set_aside) = (snapshot.contents.position_of(&path), &snapshot.contents.set_aside);
        if !set_aside.is_empty()
            && (set_aside.contains(&path) || (sent.is_none() && path.ancestors().any(|dir| set_aside.contains(&dir))))
        {
            sent.into_iter().for_each(|index| still_there[index] = true);
            let is_written = file.is_some_and(|(.., stamp)| !snapshot.contents.delivered.contains(&stamp));
            if is_written && !snapshot.rules.ignores(&path) {
                gathered.set_aside.add(&raw);
            }
            continue;
        }
        let ignored = sent.is_none()
            && !snapshot.contents.diverged.contains(&path)
            && (selection.excludes(&path) || (snapshot.rules.ignores(&path) && !selection.includes(&path)));
        let size = file.map(|(_, size, _)| size);
        if ignored && !size.is_some_and(|size| moved_sizes.contains(&size)) {
            ignored_sizes.extend(size.filter(|size| sent_sizes.contains(size)));
            gathered.ignored.add(&raw);
            continue;
        }
        let Some((kind, size, stamp)) = file else {
            gathered.unsafe_paths.add(&raw);
            continue;
        };
        if let Some(index) = sent {
            still_there[index] = true;
            if snapshot.contents.files[index].stamp == stamp {
                continue;
            }
        } else {
            (new_files, new_name_bytes) = (new_files + 1, new_name_bytes + raw.len());
            if new_files > MAX_NEW_FILES || new_name_bytes > MAX_NEW_NAME_BYTES {
                gathered.over_limit.add(&raw);
                continue;
            }
        }
        touched.insert(path, Touched { kind, size, sent, ignored });
    }
    Err(io::Error::other("the workspace has more than 20,000,000 files"))
}

fn receive(file: &Touched, guest: &mut impl Read, changes: &mut Collector) -> io::Result<Side> {
    let plausible = file.kind != FileKind::Link || (1..=MAX_LINK_TARGET).contains(&file.size);
    if next_reply(guest)? != (FileReply::Content { size: file.size }) || !plausible {
        return Err(malformed("a file unlike its listing"));
    }
    let side = changes.store(file.kind, guest.take(file.size))?;
    if side.content.size == file.size { Ok(side) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn is_same(snapshot: &Snapshot, sent: &Sent, after: &Side) -> io::Result<bool> {
    if (sent.kind, sent.content.size) != (after.kind, after.content.size) {
        return Ok(false);
    }
    Ok(copy_hashing(&mut sent.content.reader(&snapshot.spool), &mut io::sink())?.1 == after.sha256)
}
