//! What a session keeps in the state directory. Its workspace and `HOME` are volumes on the engine.
//!
//! Two projects may each have a session of one name, so a session is stored under a [`Key`].

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{State, files};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Name, Pin};
use crate::warnings::warn;

const DIR: &str = "sessions";
const FILE: &str = "session.json";
const VERSION: u32 = 1;
/// The parts of a key that isn't just a name. With a dot between them, they are a valid name.
const STEM_LENGTH: usize = 51;
const HASH_LENGTH: usize = 12;

/// Names a session's directory and its lock. It is the session's name if that was free, and
/// otherwise has a hash of the name and the workspace too.
#[derive(Clone, PartialEq)]
pub struct Key(Name);

/// The right to make a session, which lasts until the locks are dropped.
pub struct Claim {
    pub key: Key,
    pub locks: Vec<File>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub name: Name,
    /// Where it was read from.
    #[serde(skip)]
    key: Option<Key>,
    /// Part of its volumes' names, so that a later session of this name gets others.
    pub id: Name,
    /// Its grants, as a policy file.
    pub policy: String,
    pub env_values: BTreeMap<String, String>,
    pub agent: Option<String>,
    pub directory: Option<String>,
    pub used_at: Timestamp,
    pub turns: u64,
    pub has_conversation: bool,
    /// Whether no turn of the conversation has ended by itself, so that the agent may have saved
    /// none of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub conversation_was_cut: bool,
    /// Whether the volume may hold changes that were never gathered.
    pub is_unfinished: bool,
    /// Whether its last turn was cut short, though its changes have been gathered since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_crashed: bool,
    /// Whether its pending changes have its `id`, as those of earlier releases don't.
    #[serde(default)]
    pub marks_changes: bool,
    /// The branch that its work last landed on, from which it goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// The other branches that it has made, which its copy keeps.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub other_branches: BTreeSet<String>,
    /// The turns that `rewind` has taken back.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub taken_back: BTreeSet<Name>,
    /// Set from then until the next turn has brought its volumes up to date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewound: Option<Rewound>,
    /// The key of the setup that it has been given.
    pub setup: Option<String>,
    /// What its environment was last built as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub built_image: Option<Pin>,
    /// As `--engine` named it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    /// Where its last turn ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine_address: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rewound {
    /// The turn whose conversation it goes on with.
    pub to: Option<Name>,
    /// Where its agent keeps that, beneath the home directory.
    pub conversation: Vec<String>,
}

impl Key {
    /// As a user types it, for a session whose record can't be read.
    pub fn plain(name: &Name) -> Self {
        Self(name.clone())
    }

    fn hashed(name: &Name, directory: Option<&str>) -> Result<Self> {
        let hash = Sha256::digest(format!("{name}:{}", directory.unwrap_or_default()));
        let key = format!("{name:.STEM_LENGTH$}.{:.HASH_LENGTH$}", hex::encode(hash));
        Name::parse(&key).map(Self)
    }

    /// Whether the session stored here could have this name.
    pub fn may_be_for(&self, name: &Name) -> bool {
        let stem = format!("{name:.STEM_LENGTH$}.");
        let hash = self.0.as_str().strip_prefix(&stem).unwrap_or_default();
        self.0 == *name || (hash.len() == HASH_LENGTH && hex::decode(hash).is_ok())
    }
}

pub fn dir(state: &State, key: &Key) -> PathBuf {
    state.root().join(DIR).join(key.0.as_str())
}

pub fn keys(state: &State) -> Vec<Key> {
    let mut names = files::names_in(&state.root().join(DIR));
    names.sort();
    names.into_iter().map(Key).collect()
}

pub fn is_damaged(state: &State, key: &Key) -> bool {
    Record::load(state, key).is_err()
}

/// A damaged record doesn't say which project it is for, so it may be the one that is meant.
pub fn check_none_damaged(state: &State, name: &Name) -> Result<()> {
    for key in keys(state) {
        if key.may_be_for(name) {
            Record::load(state, &key)?;
        }
    }
    Ok(())
}

/// It is held until the file is dropped. `name` is for the error.
pub fn lock(state: &State, key: &Key, name: &Name) -> Result<File> {
    try_lock(state, key)?.ok_or_else(|| busy(name))
}

fn try_lock(state: &State, key: &Key) -> Result<Option<File>> {
    state.try_lock(&format!("session-{}", key.0))
}

pub fn busy(name: &Name) -> Error {
    Error::new(
        Code::SessionBusy,
        format!("the session `{name}` is busy with another turn"),
    )
    .fix(format!(
        "wait for it (`agentnode ps` shows it), or end it with `agentnode collect {name}`"
    ))
}

/// Finds a key for a new session. Of two runs that make one for the same directory, one is refused.
pub fn claim(state: &State, name: &Name, directory: Option<&str>) -> Result<Claim> {
    let is_stored = |key: &Key| dir(state, key).join(FILE).exists();
    let hashed = Key::hashed(name, directory)?;
    // Held whichever key is used, since there is no record to find until the first turn starts.
    let own_lock = lock(state, &hashed, name)?;
    if is_stored(&hashed) || Record::find(state, name, directory)?.is_some() {
        return Err(busy(name));
    }
    let plain = Key::plain(name);
    // The first look keeps this from holding up another project's turn. Only the second is sure.
    if !is_stored(&plain) {
        match try_lock(state, &plain)? {
            Some(plain_lock) if !is_stored(&plain) => {
                return Ok(Claim {
                    key: plain,
                    locks: vec![own_lock, plain_lock],
                });
            }
            // A turn that asks for no workspace means the session that is being made.
            _ if directory.is_none() => return Err(busy(name)),
            _ => {}
        }
    }
    Ok(Claim {
        key: hashed,
        locks: vec![own_lock],
    })
}

impl Record {
    pub fn new(key: Key, name: Name, policy: String) -> Self {
        Self {
            version: VERSION,
            name,
            key: Some(key),
            id: Name::random(),
            policy,
            env_values: BTreeMap::new(),
            agent: None,
            directory: None,
            used_at: Timestamp::now(),
            turns: 0,
            has_conversation: false,
            conversation_was_cut: false,
            is_unfinished: false,
            has_crashed: false,
            marks_changes: true,
            branch: None,
            other_branches: BTreeSet::new(),
            taken_back: BTreeSet::new(),
            rewound: None,
            setup: None,
            built_image: None,
            engine: None,
            engine_address: None,
        }
    }

    pub fn key(&self) -> Key {
        self.key.clone().unwrap_or(Key::plain(&self.name))
    }

    /// The id under which the engine keeps the directories of one of its services.
    pub fn id_for_service(&self, service: &str) -> Result<Name> {
        Name::parse(&format!(
            "{}-{:.8}",
            self.id,
            hex::encode(Sha256::digest(service))
        ))
    }

    /// Whether the engine's volumes of this id are its own, or one of its services'.
    pub fn owns(&self, id: &str) -> bool {
        id.split('-').next() == Some(self.id.as_str()) || id == self.id.as_str()
    }

    /// It is held until the file is dropped.
    pub fn lock(&self, state: &State) -> Result<File> {
        lock(state, &self.key(), &self.name)
    }

    pub fn load(state: &State, key: &Key) -> Result<Option<Self>> {
        let fix = format!(
            "mend it, or remove the session with `agentnode discard {}`",
            key.0
        );
        let record: Option<Self> = files::read_json(&dir(state, key).join(FILE), VERSION)
            .map_err(|error| error.fix(fix))?;
        Ok(record.map(|record| Self {
            key: Some(key.clone()),
            ..record
        }))
    }

    /// As it is now, for one who has just taken its lock. `None` if it has ended meanwhile.
    pub fn reload(&self, state: &State) -> Result<Option<Self>> {
        Ok(Self::load(state, &self.key())?.filter(|record| record.id == self.id))
    }

    /// The session of this name whose workspace is exactly `directory`.
    pub fn find(state: &State, name: &Name, directory: Option<&str>) -> Result<Option<Self>> {
        for key in [Key::hashed(name, directory)?, Key::plain(name)] {
            if let Some(record) = Self::load(state, &key)?
                && record.directory.as_deref() == directory
            {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// One that can't be read is passed over, with a warning.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let mut records = Vec::new();
        for key in keys(state) {
            match Self::load(state, &key) {
                Ok(record) => records.extend(record),
                Err(error) => warn(format!(
                    "the session `{0}` was passed over: {error}; `agentnode discard {0}` removes it",
                    key.0
                )),
            }
        }
        Ok(records)
    }

    /// As `all`, with no warning.
    pub fn readable(state: &State) -> Vec<Self> {
        keys(state)
            .iter()
            .filter_map(|key| Self::load(state, key).ok()?)
            .collect()
    }

    pub fn save(&mut self, state: &State) -> Result<()> {
        self.used_at = Timestamp::now();
        files::write_json(&state.dir(dir(state, &self.key()))?.join(FILE), self)
    }
}

pub fn delete(state: &State, key: &Key) -> Result<()> {
    let dir = dir(state, key);
    // The record goes first, so that half a session is never found.
    let _ = std::fs::remove_file(dir.join(FILE));
    std::fs::remove_dir_all(&dir).context(Code::StateFailed, || {
        format!("cannot remove `{}`", dir.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_projects_can_claim_one_name_at_once_and_one_project_cannot() {
        let scratch = tempfile::tempdir().unwrap();
        let state = State::open(scratch.path()).unwrap();
        let name = Name::parse(&"n".repeat(64)).unwrap();
        let first = claim(&state, &name, Some("/a")).unwrap();
        let second = claim(&state, &name, Some("/b")).unwrap();
        assert!(first.key == Key::plain(&name) && second.key != first.key);
        assert!(second.key.may_be_for(&name));
        for directory in [Some("/a"), Some("/b"), None] {
            let refusal = claim(&state, &name, directory).err().unwrap();
            assert_eq!(refusal.code, Code::SessionBusy);
        }
    }
}
