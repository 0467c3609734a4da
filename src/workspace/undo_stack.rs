//! What `undo` can take back: the latest applies and discards of each directory.
//!
//! Each is a directory in `undo/`. Its `pending/` has hard links to the pending changes as they
//! were, so keeping them copies nothing. Its `record.json` says what was done.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::apply::Written;
use super::changes::{CONTENT, Counts};
use super::moved_ref::MovedRef;
use super::path::{RelPath, StoredPath};
use super::pending::Pending;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::{State, files, sessions};
use crate::warnings::warn;

pub const DIR: &str = "undo";
const RECORD: &str = "record.json";
const PENDING: &str = "pending";
const VERSION: u32 = 1;
const MAX_RECORD: u64 = 1 << 30;
const MAX_PER_DIRECTORY: usize = 10;
const MAX_AGE: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Apply,
    Discard,
}

/// What an action did outside the state directory.
#[derive(Default, Serialize, Deserialize)]
pub struct Effects {
    pub files: Written,
    pub refs: Vec<MovedRef>,
}

/// How far the session that made the changes had come.
#[derive(Serialize, Deserialize)]
pub(super) struct SessionThen {
    pub id: Name,
    pub turns: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub action: Action,
    pub turn: Name,
    /// As it was typed, if the changes were a patch's.
    pub patch: Option<String>,
    directory: StoredPath,
    /// Of all that was pending before.
    pub counts: Counts,
    pub(super) session: Option<SessionThen>,
    /// The paths that the action left pending.
    pub(super) left: Vec<RelPath>,
    pub(super) effects: Effects,
}

impl Record {
    pub fn directory(&self) -> &Path {
        self.directory.as_path()
    }
}

/// A stored action. Its directory is named `<hash of the workspace>-<microsecond>-<turn>`, so
/// listing them reads no file.
pub struct Entry {
    dir: PathBuf,
    workspace_hash: String,
    pub made_at: Timestamp,
    pub turn: Name,
}

fn hash_of(workspace: &Path) -> String {
    hex::encode(&Sha256::digest(workspace.as_os_str().as_bytes())[..12])
}

/// Keeps every other apply, discard and undo in this workspace waiting.
pub fn lock(state: &State, workspace: &Path) -> Result<File> {
    state.lock(&format!("undo-{}", hash_of(workspace)))
}

impl Entry {
    /// Oldest first, with those that have expired.
    pub fn all(state: &State) -> Vec<Self> {
        let listing = state.root().join(DIR).read_dir().into_iter().flatten();
        let mut all: Vec<_> = listing
            .filter_map(|entry| Self::at(entry.ok()?.path()))
            .collect();
        all.sort_by_key(|entry| entry.made_at);
        all
    }

    fn at(dir: PathBuf) -> Option<Self> {
        let (hash, rest) = dir.file_name()?.to_str()?.split_once('-')?;
        let (microsecond, turn) = rest.split_once('-')?;
        if hex::decode(hash).is_err() {
            return None;
        }
        Some(Self {
            workspace_hash: hash.into(),
            made_at: Timestamp::from_microsecond(microsecond.parse().ok()?).ok()?,
            turn: Name::parse(turn).ok()?,
            dir,
        })
    }

    pub fn is_for(&self, workspace: &Path) -> bool {
        self.workspace_hash == hash_of(workspace)
    }

    pub fn has_expired(&self) -> bool {
        Timestamp::now().duration_since(self.made_at) > MAX_AGE
    }

    pub(super) fn pending_dir(&self) -> PathBuf {
        self.dir.join(PENDING)
    }

    pub fn read(&self) -> Result<Record> {
        let path = self.dir.join(RECORD);
        let json = files::read_text_within(&path, MAX_RECORD)?.unwrap_or_default();
        files::parse_versioned(&json, &path, VERSION).map_err(|error| {
            let advice = match error.fix.as_deref() {
                Some(fix) if fix.starts_with("upgrade") => format!("{fix}; or "),
                _ => String::new(),
            };
            let dir = self.dir.display();
            error.fix(format!(
                "{advice}remove `{dir}`, and `undo` then goes on to the one before"
            ))
        })
    }

    pub fn remove(&self) -> io::Result<()> {
        // Renamed first, so that half of one is never found. `gc` takes what a kill leaves.
        let leaving = self.dir.with_file_name(format!(".tmp{}", Name::random()));
        match fs::rename(&self.dir, &leaving) {
            Ok(()) => fs::remove_dir_all(leaving),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Makes `to`, with hard links to the files of `from`, or copies where there can be none.
pub(super) fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    files::create_private_dir(to)?;
    for entry in from.read_dir()? {
        let entry = entry?;
        let twin = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            link_tree(&entry.path(), &twin)?;
        } else if fs::hard_link(entry.path(), &twin).is_err() {
            fs::copy(entry.path(), &twin)?;
        }
    }
    Ok(())
}

/// An action under way. If it is dropped unfinished, nothing is stored.
pub struct Recording<'a> {
    state: &'a State,
    pending: &'a Pending,
    /// A failure is told only once the action has succeeded, and never stops it.
    kept: Result<Kept>,
}

struct Kept {
    dir: TempDir,
    /// The pending changes' own, which a merge adds to. Damaged changes may have none.
    content: Option<File>,
    _lock: File,
}

impl<'a> Recording<'a> {
    pub fn start(state: &'a State, pending: &'a Pending) -> Self {
        Self {
            state,
            pending,
            kept: Kept::of(state, pending),
        }
    }

    /// For an action that has succeeded.
    pub fn finish(self, action: Action, effects: Effects) {
        let stored = match &self.kept {
            Ok(kept) => self.store(kept, action, effects),
            Err(error) => Err(io::Error::other(error.clone())),
        };
        if let Err(error) = stored {
            self.give_up(&error);
        }
    }

    fn give_up(self, cause: &io::Error) {
        warn(format!(
            "`agentnode undo` can't take back what was just done with {}: {cause}",
            self.pending.as_typed()
        ));
    }

    fn store(&self, kept: &Kept, action: Action, effects: Effects) -> io::Result<()> {
        let pending = self.pending;
        let workspace = pending.directory();
        let turn = pending.undone_as.as_ref().unwrap_or(&pending.turn);
        let record = Record {
            version: VERSION,
            action,
            turn: turn.clone(),
            patch: pending
                .patch
                .as_ref()
                .map(|path| path.display().to_string()),
            directory: workspace.as_os_str().as_bytes().to_vec().into(),
            counts: pending.counts(),
            session: self.session(),
            // They can't be read once the last has gone.
            left: Vec::from_iter(pending.paths().unwrap_or_default()),
            effects,
        };
        kept.catch_up()?;
        // Not synced, and neither are the files that an apply writes. Hashes guard the content.
        let mut options = files::private_options();
        let file = options.write(true).create_new(true);
        let mut out = BufWriter::new(file.open(kept.dir.path().join(RECORD))?);
        serde_json::to_writer(&mut out, &record)?;
        out.flush()?;

        let mut earlier = Entry::all(self.state);
        earlier.retain(|entry| entry.is_for(workspace));
        // It is the latest even if the clock was set back.
        let latest = earlier
            .last()
            .map_or(0, |last| last.made_at.as_microsecond());
        let microsecond = Timestamp::now().as_microsecond().max(latest + 1);
        let name = format!("{}-{microsecond}-{turn}", hash_of(workspace));
        fs::rename(kept.dir.path(), kept.dir.path().with_file_name(name))?;
        for entry in earlier.iter().rev().skip(MAX_PER_DIRECTORY - 1) {
            // If it stays, `gc` takes it once it has expired.
            let _ = entry.remove();
        }
        Ok(())
    }

    fn session(&self) -> Option<SessionThen> {
        let name = self.pending.session()?;
        let directory = self.pending.directory().to_str();
        let session = sessions::Record::find(self.state, name, directory).ok()??;
        match self.pending.session_id() {
            Some(id) if *id != session.id => None,
            _ => Some(SessionThen {
                id: session.id,
                turns: session.turns,
            }),
        }
    }
}

impl Kept {
    fn of(state: &State, pending: &Pending) -> Result<Self> {
        let lock = lock(state, pending.directory())?;
        let stack = state.dir(DIR)?;
        let step = || format!("cannot write in `{}`", stack.display());
        let dir = super::scratch_git::private_dir(&stack).context(Code::StateFailed, step)?;
        link_tree(pending.dir(), &dir.path().join(PENDING)).context(Code::StateFailed, step)?;
        Ok(Self {
            dir,
            content: File::open(pending.dir().join(CONTENT)).ok(),
            _lock: lock,
        })
    }

    /// Where the content was copied and not linked, the copy lacks what the action added.
    fn catch_up(&self) -> io::Result<()> {
        let Some(mut content) = self.content.as_ref() else {
            return Ok(());
        };
        let path = self.dir.path().join(PENDING).join(CONTENT);
        let length = path.metadata()?.len();
        if length < content.metadata()?.len() {
            content.seek(SeekFrom::Start(length))?;
            io::copy(&mut content, &mut File::options().append(true).open(path)?)?;
        }
        Ok(())
    }
}
