//! Compares the guest's listing with what was sent, to tell which files are worth fetching.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufReader, Read, Write};

use super::crowding::{Census, LeftOut};
use super::ignoring::{self, IgnoreFiles};
use super::{Gathered, next_reply};
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::workspace::listing::{Selection, is_protected};
use crate::workspace::path::RelPath;
use crate::workspace::set_aside;
use crate::workspace::snapshot::Snapshot;

const MAX_LISTED: usize = 20_000_000;
const MAX_NAMED_AS_IGNORED: usize = 10_000;

/// A file that is new, or was written to.
pub struct Touched {
    pub kind: FileKind,
    pub size: u64,
    pub stamp: u64,
    /// Its place among the files that were sent.
    pub sent: Option<usize>,
    /// It comes back only if it is a deleted file under a new name. Otherwise that would be lost.
    pub ignored: bool,
}

pub struct Comparison {
    pub touched: BTreeMap<RelPath, Touched>,
    /// Places among the files that were sent.
    pub deleted: Vec<usize>,
    /// The sizes that a deleted file shares with an ignored one.
    pub moved_sizes: HashSet<u64>,
    /// How many new files were too many.
    pub crowded_out: u64,
    pub gathered: Gathered,
}

/// What earlier listings have taught. There are too many files to keep in mind, so the guest lists them again.
#[derive(Default)]
struct Known {
    moved_sizes: HashSet<u64>,
    left_out: Option<LeftOut>,
    /// Whether the agent changed a `.gitignore`.
    has_own_rules: bool,
    /// The new files in the copy's index, which git takes whatever the rules say.
    tracked: HashSet<RelPath>,
}

#[derive(Default)]
struct Listed {
    touched: BTreeMap<RelPath, Touched>,
    /// For each file that was sent.
    still_there: Vec<bool>,
    /// The sizes that an ignored file shares with one that was sent.
    ignored_sizes: HashSet<u64>,
    ignore_files: IgnoreFiles,
    /// The ignored files and directories that have been named.
    ignored: HashSet<Vec<u8>>,
    census: Census,
    crowded_out: u64,
    gathered: Gathered,
}

impl Listed {
    fn deleted(&self) -> impl Iterator<Item = usize> {
        (0..self.still_there.len()).filter(|place| !self.still_there[*place])
    }
}

pub fn compare(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: &mut BufReader<impl Read + Write>,
) -> io::Result<Comparison> {
    let mut known = Known::default();
    let mut listed = list(snapshot, selection, guest, &known)?;
    let deleted: Vec<_> = listed.deleted().collect();
    known.has_own_rules = listed.ignore_files.take_up(snapshot, &deleted, guest)?;
    if known.has_own_rules {
        drop(listed);
        listed = list(snapshot, selection, guest, &known)?;
    }
    if !listed.ignored.is_empty() {
        known.tracked = ignoring::newly_tracked(snapshot, guest)?;
    }
    // A file that seems deleted may have been moved among the ignored ones.
    let deleted_sizes = listed
        .deleted()
        .map(|place| snapshot.contents.files[place].content.size);
    known.moved_sizes = deleted_sizes
        .filter(|size| listed.ignored_sizes.contains(size))
        .collect();
    if !known.moved_sizes.is_empty() || !known.tracked.is_empty() {
        drop(listed);
        listed = list(snapshot, selection, guest, &known)?;
    }
    if !listed.census.total().fits() {
        let directories = snapshot
            .contents
            .files
            .iter()
            .flat_map(|sent| sent.path.ancestors());
        let existing = directories
            .map(|dir| [dir.as_bytes(), b"/"].concat())
            .collect();
        known.left_out = Some(std::mem::take(&mut listed).census.leave_out(&existing));
        listed = list(snapshot, selection, guest, &known)?;
    }
    for crowd in known.left_out.iter().flat_map(|left_out| &left_out.crowds) {
        let directory = if crowd.directory.is_empty() {
            b"./"
        } else {
            crowd.directory.as_slice()
        };
        listed.gathered.over_limit.add(
            &[
                directory,
                format!(" ({} new files)", crowd.tally.files).as_bytes(),
            ]
            .concat(),
        );
    }
    Ok(Comparison {
        deleted: listed.deleted().collect(),
        touched: listed.touched,
        moved_sizes: known.moved_sizes,
        crowded_out: listed.crowded_out,
        gathered: listed.gathered,
    })
}

fn list(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: &mut BufReader<impl Read + Write>,
    known: &Known,
) -> io::Result<Listed> {
    FileRequest::List {
        except: set_aside::not_worth_listing(snapshot),
    }
    .write_to(guest.get_mut())?;
    let mut listed = Listed {
        still_there: vec![false; snapshot.contents.files.len()],
        ..Listed::default()
    };
    let Listed {
        touched,
        still_there,
        ignored_sizes,
        ignore_files,
        ignored: named_as_ignored,
        census,
        crowded_out,
        gathered,
    } = &mut listed;
    let sent_sizes: HashSet<_> = snapshot
        .contents
        .files
        .iter()
        .map(|sent| sent.content.size)
        .filter(|size| *size > 0)
        .collect();
    for _ in 0..MAX_LISTED {
        let (raw, file) = match next_reply(guest)? {
            FileReply::Entry {
                path,
                kind,
                size,
                stamp,
            } => (path, Some((kind, size, stamp))),
            FileReply::Unusable { path } => (path, None),
            FileReply::Done => return Ok(listed),
            _ => return Err(malformed("a reply out of turn")),
        };
        let Some(path) =
            RelPath::new(raw.as_slice()).filter(|path| !is_protected(&snapshot.protected, path))
        else {
            if !is_in_git_of_submodule(snapshot, &raw) {
                gathered.unsafe_paths.add(&raw);
            }
            continue;
        };
        let sent = snapshot.contents.position_of(&path);
        let set_aside = &snapshot.contents.set_aside;
        if !set_aside.is_empty()
            && (set_aside.contains(&path)
                || (sent.is_none() && path.ancestors().any(|dir| set_aside.contains(&dir))))
        {
            if let Some(index) = sent {
                still_there[index] = true;
            }
            let is_written =
                file.is_some_and(|(.., stamp)| !snapshot.contents.delivered.contains(&stamp));
            if is_written && !snapshot.rules.ignores(&path) {
                gathered.set_aside.add(&raw);
            }
            continue;
        }
        if let Some((kind, size, stamp)) = file
            && sent.is_none_or(|place| snapshot.contents.files[place].stamp != stamp)
        {
            ignore_files.note(&path, kind, size);
        }
        let ignored = sent.is_none() && is_ignored(snapshot, selection, known, &path);
        let size = file.map(|(_, size, _)| size);
        if ignored && !size.is_some_and(|size| known.moved_sizes.contains(&size)) {
            ignored_sizes.extend(size.filter(|size| sent_sizes.contains(size)));
            let name = snapshot.rules.name_of_ignored(&path);
            if !named_as_ignored.contains(&name) {
                gathered.ignored.add(&name);
                if named_as_ignored.len() < MAX_NAMED_AS_IGNORED {
                    named_as_ignored.insert(name);
                }
            }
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
            if known
                .left_out
                .as_ref()
                .is_some_and(|left_out| left_out.has(&path))
            {
                *crowded_out += 1;
                continue;
            }
            census.add(&path);
            // The guest is asked again after this. If it then lists other files, this still bounds them.
            if !census.total().fits() {
                *crowded_out += 1;
                gathered.over_limit.add(&raw);
                continue;
            }
        }
        touched.insert(
            path,
            Touched {
                kind,
                size,
                stamp,
                sent,
                ignored,
            },
        );
    }
    Err(io::Error::other(
        "the workspace has more than 20,000,000 files",
    ))
}

/// Whether a new file stays out, as it would of `git add -A`.
fn is_ignored(
    snapshot: &mut Snapshot,
    selection: &Selection,
    known: &Known,
    path: &RelPath,
) -> bool {
    // No rule of the user's drops work that is already pending in a session.
    if snapshot.contents.diverged.contains(path) && !known.has_own_rules {
        return false;
    }
    selection.excludes(path)
        || (snapshot.rules.ignores(path)
            && !selection.includes(path)
            && !known.tracked.contains(path))
}

fn is_in_git_of_submodule(snapshot: &Snapshot, path: &[u8]) -> bool {
    let Some(end) = memchr::memmem::find(path, b"/.git/") else {
        return false;
    };
    let submodules = &snapshot.contents.submodules;
    submodules
        .iter()
        .any(|submodule| *submodule.path.as_bytes() == path[..end])
}
