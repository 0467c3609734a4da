//! The changes that wait in the state directory: finding, reading and removing them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::changes::{About, CONTENT, Change, Counts, Header, INDEX, Side, VERSION, write_index};
use super::path::{RelPath, StoredPath};
use super::repository::Origin;
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::{State, files};
use crate::warnings::warn;

const DIR: &str = "pending";
/// The changes of attempts that were not chosen. They are found only by their ids.
const PASSED_OVER: &str = "passed-over";
const NOTE: &str = "grants.json";
const MAX_LINE: u64 = 1 << 20;
const MAX_RECEIPT: u64 = 16 << 20;

pub struct Pending {
    pub turn: Name,
    dir: PathBuf,
    header: Header,
    /// Why the header can't be read. Such changes can only be listed and discarded.
    damage: Option<Error>,
    /// What names changes that are not pending, but were read for one command: a patch's file, or a turn's step.
    pub(super) patch: Option<PathBuf>,
    /// For a running turn's changes: the id under which `undo` makes them pending, as the turn's own is taken.
    pub(super) undone_as: Option<Name>,
}

/// Empty at the end of the file.
fn next_line(index: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    index.take(MAX_LINE).read_line(&mut line)?;
    Ok(line)
}

/// `None` if there is no index.
fn read_header(dir: &Path) -> Result<Option<Header>> {
    let path = dir.join(INDEX);
    let first = match File::open(&path).and_then(|index| next_line(&mut BufReader::new(index))) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        read => read.context(Code::StateFailed, || {
            format!("cannot read `{}`", path.display())
        })?,
    };
    files::parse_versioned(&first, &path, VERSION).map(Some)
}

/// Stands in for a damaged header, so that `discard` finds the changes by their directory or session too.
fn header_from_receipt(state: &State, turn: &Name) -> Header {
    // Without a receipt, they are found by their id alone.
    let text = files::read_text_within(&state.receipt_path(turn), MAX_RECEIPT).unwrap_or_default();
    let receipt: Value = serde_json::from_str(&text.unwrap_or_default()).unwrap_or_default();
    let session = receipt["session"]
        .as_str()
        .and_then(|name| Name::parse(name).ok());
    Header {
        version: VERSION,
        directory: StoredPath::Text(
            receipt["grants"]["workspace"]
                .as_str()
                .unwrap_or_default()
                .into(),
        ),
        created_at: serde_json::from_value(receipt["started_at"].clone()).unwrap_or_default(),
        about: About {
            session,
            ..About::default()
        },
        counts: serde_json::from_value(receipt["changes"].clone()).unwrap_or_default(),
    }
}

impl Pending {
    pub fn place_for(state: &State, turn: &Name) -> PathBuf {
        state.root().join(DIR).join(turn.as_str())
    }

    /// Damaged changes are returned too, with a warning.
    pub fn of_turn(state: &State, turn: &Name) -> Result<Option<Self>> {
        let mut dir = Self::place_for(state, turn);
        let passed_over = state.root().join(PASSED_OVER).join(turn.as_str());
        if !dir.exists() && passed_over.exists() {
            dir = passed_over;
        }
        Self::at(dir.clone(), turn).or_else(|damage| {
            let advice = damage
                .fix
                .as_deref()
                .filter(|fix| fix.starts_with("upgrade"));
            let advice = advice.map(|fix| format!("{fix}, or ")).unwrap_or_default();
            let fix = format!("{advice}remove these changes with `agentnode discard {turn}`");
            warn(format!(
                "the changes of turn {turn} can't be read: {damage}; {fix}"
            ));
            let header = header_from_receipt(state, turn);
            Ok(Some(Self {
                turn: turn.clone(),
                dir,
                header,
                damage: Some(damage.fix(fix)),
                patch: None,
                undone_as: None,
            }))
        })
    }

    pub(super) fn at(dir: PathBuf, turn: &Name) -> Result<Option<Self>> {
        Ok(read_header(&dir)?.map(|header| Self {
            turn: turn.clone(),
            dir,
            header,
            damage: None,
            patch: None,
            undone_as: None,
        }))
    }

    /// A running turn's changes so far, which its runner gathered into `dir`. Branches land when it has ended.
    pub fn of_running_turn(dir: &Path, turn: &Name) -> Result<Option<Self>> {
        let mut pending = Self::at(dir.into(), turn)?;
        if let Some(pending) = &mut pending {
            pending.undone_as = Some(Name::random());
            pending.header.about.branches.clear();
        }
        Ok(pending)
    }

    /// Stores what a later turn needs to work on these changes.
    pub fn save_note(&self, note: &impl serde::Serialize) -> Result<()> {
        let path = self.dir.join(NOTE);
        files::write_unsynced(&path, &files::pretty_json(note)).context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })
    }

    pub fn note<T: serde::de::DeserializeOwned>(&self, version: u32) -> Result<Option<T>> {
        files::read_json(&self.dir.join(NOTE), version)
    }

    /// Whether both leave the files in the same state.
    pub fn has_same_files_as(&self, other: &Self) -> Result<bool> {
        let [own, others] = [self.load()?.0, other.load()?.0];
        let is_same = |(own, other): (&Change, &Change)| {
            own.path == other.path
                && own.after.as_ref().map(Side::identity)
                    == other.after.as_ref().map(Side::identity)
        };
        Ok(own.len() == others.len() && own.iter().zip(&others).all(is_same))
    }

    /// Oldest first.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        Self::all_in(state, DIR)
    }

    pub fn all_passed_over(state: &State) -> Result<Vec<Self>> {
        let mut all = Self::all_in(state, PASSED_OVER)?;
        // `undo` makes such changes pending.
        all.retain(|changes| changes.dir != Self::place_for(state, &changes.turn));
        Ok(all)
    }

    pub fn pass_over(self, state: &State) -> Result<()> {
        let _lock = self.lock()?;
        let place = state.dir(PASSED_OVER)?.join(self.turn.as_str());
        fs::rename(&self.dir, place).context(Code::StateFailed, || {
            format!("cannot move `{}`", self.dir.display())
        })
    }

    fn all_in(state: &State, dir: &str) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for turn in files::names_in(&state.root().join(dir)) {
            all.extend(Self::of_turn(state, &turn)?);
        }
        all.sort_by_key(Self::created_at);
        Ok(all)
    }

    /// What names these changes on a command line.
    pub fn as_typed(&self) -> String {
        self.patch.as_ref().map_or_else(
            || self.turn.to_string(),
            |patch| patch.display().to_string(),
        )
    }

    pub fn is_patch(&self) -> bool {
        self.patch.is_some()
    }

    pub fn is_damaged(&self) -> bool {
        self.damage.is_some()
    }

    /// Empty if the changes are damaged, and nothing else says.
    pub fn directory(&self) -> &Path {
        self.header.directory.as_path()
    }

    /// Whether `path` is in the directory that these changes are for.
    pub fn is_around(&self, path: &Path) -> bool {
        self.directory().is_absolute() && path.starts_with(self.directory())
    }

    pub fn counts(&self) -> Counts {
        self.header.counts
    }

    pub fn left_out(&self) -> u64 {
        self.header.about.left_out
    }

    pub fn session(&self) -> Option<&Name> {
        self.header.about.session.as_ref()
    }

    pub fn session_id(&self) -> Option<&Name> {
        self.header.about.session_id.as_ref()
    }

    pub fn agent(&self) -> Option<&str> {
        self.header.about.agent.as_deref()
    }

    pub fn prompt(&self) -> Option<&str> {
        self.header.about.prompt.as_deref()
    }

    /// The one that was checked out when the turn began.
    pub fn branch(&self) -> Option<&str> {
        self.origin()?.branch.as_deref()
    }

    /// The size of the changed files, with a deleted one as it was. No content is read.
    pub fn bytes(&self) -> Result<u64> {
        let (changes, _) = self.load()?;
        let sides = changes
            .iter()
            .filter_map(|change| change.after.as_ref().or(change.before.as_ref()));
        Ok(sides.map(|side| side.content.size).sum())
    }

    pub fn has_commits(&self) -> bool {
        self.header.about.has_commits()
    }

    /// The commit that the copy ended on, if that isn't the one that it started on.
    pub fn head(&self) -> Option<&str> {
        self.header.about.head.as_deref()
    }

    /// Whether the turn began in the middle of a merge or a rebase of the user's.
    pub fn began_in_operation(&self) -> bool {
        self.origin().is_some_and(|origin| origin.has_operation)
    }

    /// The agent's other branches, each with its commit.
    pub fn other_branches(&self) -> &BTreeMap<String, String> {
        &self.header.about.branches
    }

    pub(super) fn has_stash(&self) -> bool {
        self.header.about.has_stash
    }

    pub(super) fn has_new_stash(&self) -> bool {
        self.header.about.has_new_stash
    }

    pub(super) fn origin(&self) -> Option<&Origin> {
        self.header.about.origin.as_ref()
    }

    /// `name` is one of the files that only some turns leave.
    pub(super) fn open(&self, name: &str) -> io::Result<Option<File>> {
        match File::open(self.dir.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub fn paths(&self) -> Result<BTreeSet<RelPath>> {
        Ok(self
            .load()?
            .0
            .into_iter()
            .map(|change| change.path)
            .collect())
    }

    pub fn created_at(&self) -> jiff::Timestamp {
        self.header.created_at
    }

    /// The changes, sorted by path, and the file that their spans point into.
    pub(super) fn load(&self) -> Result<(Vec<Change>, File)> {
        if let Some(damage) = &self.damage {
            return Err(damage.clone());
        }
        let step = || format!("cannot read the changes in `{}`", self.dir.display());
        let fix = format!(
            "if they are damaged, remove them with `agentnode discard {}`",
            self.turn
        );
        self.try_load()
            .context(Code::StateFailed, step)
            .map_err(|error| error.fix(fix))
    }

    fn try_load(&self) -> io::Result<(Vec<Change>, File)> {
        let mut index = BufReader::new(File::open(self.dir.join(INDEX))?);
        let header: Header = serde_json::from_str(&next_line(&mut index)?)?;
        let content = File::options()
            .read(true)
            .write(true)
            .open(self.dir.join(CONTENT))?;
        let length = content.metadata()?.len();
        let mut changes = Vec::new();
        loop {
            let line = next_line(&mut index)?;
            if line.is_empty() {
                break;
            }
            let change: Change = serde_json::from_str(&line)?;
            let mut spans = change
                .before
                .iter()
                .chain(&change.after)
                .map(|side| side.content);
            if spans.any(|span| span.offset.saturating_add(span.size) > length) {
                return Err(io::Error::other("their content is cut short"));
            }
            changes.push(change);
        }
        if Counts::of(&changes) != header.counts {
            return Err(io::Error::other("the list is cut short"));
        }
        Ok((changes, content))
    }

    /// Keeps any other `apply` or `discard` of these changes waiting, until the file is dropped.
    pub(super) fn lock(&self) -> Result<File> {
        // Changes that have lost their content must still be discarded.
        let file = File::open(self.dir.join(CONTENT)).or_else(|_| File::open(&self.dir));
        let locked = file.and_then(|file| file.lock().map(|()| file));
        if self
            .dir
            .join(INDEX)
            .symlink_metadata()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            let cause = format!("turn {} was applied or discarded meanwhile", self.turn);
            return Err(Error::new(Code::NothingPending, cause));
        }
        locked.context(Code::StateFailed, || {
            format!("cannot lock `{}`", self.dir.display())
        })
    }

    /// Leaves the others pending. The agent's commits go when the last change does, unless it made
    /// other branches.
    pub(super) fn remove_changes(&self, done: &[Change]) -> Result<()> {
        let done: BTreeSet<_> = done.iter().map(|change| &change.path).collect();
        let (mut rest, _) = self.load()?;
        rest.retain(|change| !done.contains(&change.path));
        if rest.is_empty() && self.other_branches().is_empty() {
            return self.remove();
        }
        self.store(&rest)
    }

    /// Each of these takes the place of the change at its path.
    pub(super) fn replace_changes(&self, replacements: &[Change]) -> Result<()> {
        let (mut changes, _) = self.load()?;
        for replacement in replacements {
            if let Ok(place) = changes.binary_search_by_key(&&replacement.path, |old| &old.path) {
                changes[place] = replacement.clone();
            }
        }
        self.store(&changes)
    }

    /// Makes them a plain turn's. `changes` are all of them.
    pub(super) fn leave_session(&mut self, changes: &[Change]) -> Result<()> {
        self.header.about.session = None;
        self.header.about.session_id = None;
        self.store(changes)
    }

    pub(super) fn store(&self, changes: &[Change]) -> Result<()> {
        let about = self.header.about.clone();
        write_index(&self.dir, self.directory(), about, changes).context(Code::StateFailed, || {
            format!("cannot write in `{}`", self.dir.display())
        })
    }

    /// Replace a file in it, and never write one in place: `undo` keeps hard links to them. The
    /// content may grow.
    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn remove(&self) -> Result<()> {
        // Without its index it is not pending, however far the rest gets. If this fails, the next line says why.
        let _ = fs::remove_file(self.dir.join(INDEX));
        fs::remove_dir_all(&self.dir).context(Code::StateFailed, || {
            format!("cannot remove `{}`", self.dir.display())
        })
    }
}
