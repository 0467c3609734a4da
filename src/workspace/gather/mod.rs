//! Works out what a turn changed, from the guest's listing. No name or size in it is trusted.

mod comparing;
mod crowding;
mod fetching;
mod history;
mod ignoring;
mod references;
mod since;
mod small_files;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use super::changes::{About, Collector, Counts, is_disk_full};
use super::listing::Selection;
use super::review::some_names;
use super::snapshot::Snapshot;
use crate::policy::Name;
use crate::state::files::sha256_of;
use crate::wire::bundle::MAX_REPLY;
use crate::wire::codec::Codec;
use crate::wire::files::FileReply;
use comparing::{Comparison, compare};
use fetching::Fetcher;
pub use since::{Stamps, gather_since};

const EXAMPLES_KEPT: usize = 8;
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
    /// New files and directories that the ignore rules cover.
    pub ignored: Omitted,
    /// Files written where setup or `--file` put theirs.
    pub set_aside: Omitted,
    /// The names of the agent's other branches, which come back with its commits.
    pub other_branches: Omitted,
    pub has_commits: bool,
    /// Why the agent's commits didn't come back.
    pub lost_commits: Option<String>,
    /// Names the disk, and the changes that it had no room for.
    pub lack_of_room: Option<String>,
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
    ignoring::take_up_excludes(snapshot, &mut guest)?;
    let comparison = compare(snapshot, selection, &mut guest)?;
    let mut fetcher = fetch(snapshot, comparison, &mut guest, &scratch, max_bytes)?;

    let mut about = About {
        session,
        session_id,
        agent,
        prompt,
        origin: snapshot.contents.origin.clone(),
        ..About::default()
    };
    let mut stash = snapshot.contents.stash.clone();
    // The files matter more, so they are kept whatever the agent did to its repository.
    if let Err(error) = history::gather(
        &mut fetcher,
        selection,
        &mut about,
        &mut stash,
        &mut guest,
        &scratch,
    ) {
        lose_commits(&mut fetcher, &mut about, &error)?;
    }
    let has_new_stash = stash.is_some() && stash != snapshot.contents.stash;
    about.has_stash = stash.is_some();
    about.has_new_stash = has_new_stash;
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
        gathered.lack_of_room = Some(format!(
            "the disk that holds {state} has no room for: {without_room}"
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
    gathered.has_commits = about.has_commits();
    for name in about.branches.keys() {
        gathered.other_branches.add(name.as_bytes());
    }
    snapshot.contents.has_other_branches = stash.is_some() || gathered.lost_commits.is_some();
    snapshot.contents.stash = stash;
    snapshot.contents.has_own_commits = gathered.has_commits;
    snapshot.contents.diverged = changes.paths();
    // So a session's next turn gets the real files again.
    snapshot.contents.diverged.extend(in_stored_form);
    Ok(gathered)
}

/// Stores both sides of each file that has really changed.
fn fetch<'a>(
    snapshot: &'a Snapshot,
    comparison: Comparison,
    guest: &mut BufReader<impl Read + Write>,
    scratch: &Path,
    max_bytes: u64,
) -> io::Result<Fetcher<'a>> {
    let Comparison {
        touched,
        deleted,
        moved_sizes,
        crowded_out,
        gathered,
    } = comparison;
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

    let mut changes = Collector::new(scratch)?;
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
    fetcher.fetch(touched, &moved_hashes, guest)?;
    fetcher.delete(deleted)?;
    Ok(fetcher)
}

fn lose_commits(fetcher: &mut Fetcher<'_>, about: &mut About, cause: &io::Error) -> io::Result<()> {
    about.head = None;
    about.branches.clear();
    fetcher.gathered.lost_commits = Some(cause.to_string());
    if is_disk_full(cause) {
        fetcher.without_room.add(b"the agent's commits");
    }
    fetcher.changes.drop_commits()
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
        if about.has_commits() {
            lose_commits(fetcher, about, &error)?;
            continue;
        }
        fetcher.changes.drop_commits()?;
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
