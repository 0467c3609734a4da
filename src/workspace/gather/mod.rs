//! Works out what a turn changed, from the guest's listing. No name or size in it is trusted.

mod comparing;
mod crowding;
mod fetching;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use super::changes::{About, Collector, Counts, is_disk_full};
use super::commits;
use super::listing::Selection;
use super::repository::Origin;
use super::review::some_names;
use super::snapshot::Snapshot;
use crate::policy::Name;
use crate::state::files::sha256_of;
use crate::wire::bundle::MAX_REPLY;
use crate::wire::codec::Codec;
use crate::wire::files::FileReply;
use comparing::{Comparison, compare};
use fetching::Fetcher;

const EXAMPLES_KEPT: usize = 3;
/// Left free on the disk for the turn's receipt and audit line, and for each file's line in a session's record.
const RESERVE: u64 = 1 << 20;
const RESERVE_PER_FILE: u64 = 256;

#[derive(Debug, Default)]
pub struct Gathered {
    pub counts: Counts,
    /// Names that can't be applied safely, and things that aren't files.
    pub unsafe_paths: Omitted,
    /// Files, or directories of new ones, past the limits on a set of changes, which is therefore incomplete.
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
            self.examples
                .push(String::from_utf8_lossy(&path[..path.len().min(120)]).into_owned());
        }
    }
}

impl fmt::Display for Omitted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.examples.join(", "))?;
        match self.count - self.examples.len() as u64 {
            0 => Ok(()),
            more => write!(formatter, " and {more} more"),
        }
    }
}

/// Where the changes go, and how many bytes of them at most.
pub struct Destination {
    pub place: PathBuf,
    pub scratch: PathBuf,
    pub session: Option<Name>,
    pub session_id: Option<Name>,
    pub agent: Option<String>,
    pub prompt: Option<String>,
    pub max_bytes: u64,
}

pub fn gather(
    snapshot: &mut Snapshot,
    selection: &Selection,
    guest: impl Read + Write,
    Destination {
        place,
        scratch,
        session,
        session_id,
        agent,
        prompt,
        max_bytes,
    }: Destination,
) -> io::Result<Gathered> {
    let mut guest = BufReader::with_capacity(64 << 10, guest);
    let Comparison {
        touched,
        deleted,
        moved_sizes,
        crowded_out,
        gathered,
    } = compare(snapshot, selection, &mut guest)?;
    let deleted: Vec<_> = deleted
        .into_iter()
        .map(|place| &snapshot.contents.files[place])
        .collect();
    let mut moved_hashes = HashSet::new();
    for sent in deleted
        .iter()
        .filter(|sent| moved_sizes.contains(&sent.content.size))
    {
        moved_hashes.insert(sha256_of(&mut sent.content.reader(&snapshot.spool))?);
    }

    let mut deleted_by_stored_id = HashMap::new();
    for sent in &deleted {
        if let Some(id) = snapshot
            .contents
            .stored_forms_of(&sent.path)
            .and_then(|forms| forms.ids.first())
        {
            deleted_by_stored_id.insert(id.as_str(), *sent);
        }
    }

    let mut changes = Collector::new(&scratch)?;
    changes.leave_free(RESERVE + RESERVE_PER_FILE * snapshot.contents.files.len() as u64);
    let mut fetcher = Fetcher {
        snapshot,
        changes,
        gathered,
        bytes_left: max_bytes,
        left_out: crowded_out,
        without_room: Omitted::default(),
        in_stored_form: Vec::new(),
        deleted_by_stored_id,
    };
    fetcher.fetch(touched, &moved_hashes, &mut guest)?;
    fetcher.delete(deleted)?;

    let origin = snapshot.contents.origin.clone();
    let mut head = None;
    let mut stash = snapshot.contents.stash.clone();
    if let Some(origin) = &origin {
        // The files matter more, so they are kept whatever the agent did to its repository.
        match gather_commits(
            origin,
            guest.get_mut(),
            &mut fetcher,
            &mut stash,
            &scratch,
            max_bytes,
        ) {
            Ok(newest) => head = newest,
            Err(error) => lose_commits(&mut fetcher, &error)?,
        }
    }
    let has_new_stash = stash.is_some() && stash != snapshot.contents.stash;
    let mut about = About {
        left_out: 0,
        session,
        session_id,
        agent,
        prompt,
        origin,
        head,
        has_stash: stash.is_some(),
        has_new_stash,
    };
    fetcher.gathered.counts = make_pending(&mut fetcher, &place, &mut about)?;

    let Fetcher {
        changes,
        mut gathered,
        without_room,
        in_stored_form,
        ..
    } = fetcher;
    if without_room.count > 0 {
        let state = place.ancestors().nth(2).unwrap_or(&place).display();
        gathered.notices.push(format!(
            "the disk that holds {state} has no room for: {without_room}; free some, or set AGENTNODE_CONFIG to another"
        ));
    }
    if !in_stored_form.is_empty() {
        gathered.notices.push(format!(
            "left as you have them, since git in the turn checked them out without your filter: {}",
            some_names(&in_stored_form)
        ));
    }
    if has_new_stash && gathered.counts != Counts::default() {
        let notice = "the turn left a stash, so its changes may take back your own uncommitted work; read the diff";
        gathered.notices.push(notice.into());
    }
    snapshot.contents.stash = stash;
    gathered.has_commits = about.head.is_some();
    snapshot.contents.has_other_branches = gathered.other_branches.count > 0;
    snapshot.contents.has_own_commits = gathered.has_commits;
    snapshot.contents.diverged = changes.paths();
    // So a session's next turn gets the real files again.
    snapshot.contents.diverged.extend(in_stored_form);
    Ok(gathered)
}

/// Returns the id of the agent's newest commit, if it made any, and sets `stash` to that of its newest stash.
fn gather_commits(
    origin: &Origin,
    guest: &mut (impl Read + Write),
    fetcher: &mut Fetcher<'_>,
    stash: &mut Option<String>,
    scratch: &Path,
    max_bytes: u64,
) -> io::Result<Option<String>> {
    let references = commits::references(origin, guest, scratch)?;
    *stash = references.stash;
    if !references.abandoned.is_empty() {
        let ids: Vec<_> = references
            .abandoned
            .iter()
            .map(|id| format!("{id:.12}"))
            .collect();
        let notice = format!(
            "commits left on a detached HEAD don't come back, unless merged: {}",
            some_names(&ids)
        );
        fetcher.gathered.notices.push(notice);
    }
    for name in &references.others {
        fetcher.gathered.other_branches.add(name.as_bytes());
    }
    if references.new_head.is_some() {
        let objects = fetcher.changes.file_for_objects()?;
        commits::collect_objects(origin, guest, objects.try_clone()?, max_bytes)?;
        if objects.metadata()?.len() > fetcher.changes.room_left() {
            return Err(io::ErrorKind::StorageFull.into());
        }
    }
    Ok(references.new_head)
}

fn lose_commits(fetcher: &mut Fetcher<'_>, cause: &io::Error) -> io::Result<()> {
    fetcher.gathered.lost_commits = true;
    if is_disk_full(cause) {
        fetcher.without_room.add(b"the agent's commits");
    }
    fetcher.changes.drop_objects()
}

/// A quota, or another program, can leave less room than the disk showed. Then the largest things go.
fn make_pending(fetcher: &mut Fetcher<'_>, place: &Path, about: &mut About) -> io::Result<Counts> {
    loop {
        about.left_out = fetcher.left_out;
        let error = match fetcher
            .changes
            .finish(place, &fetcher.snapshot.root, about.clone())
        {
            Err(error) if is_disk_full(&error) => error,
            finished => return finished,
        };
        if about.head.take().is_some() {
            lose_commits(fetcher, &error)?;
            continue;
        }
        // With no change left there is nothing to write, so this ends.
        for change in fetcher.changes.drop_later_half()? {
            fetcher.leave_out_for_room(&change.path);
        }
    }
}

fn next_reply(guest: &mut impl Read) -> io::Result<FileReply> {
    match FileReply::read_from(guest, MAX_REPLY)? {
        FileReply::Failed { reason } => Err(io::Error::other(reason)),
        reply => Ok(reply),
    }
}
