//! What a session keeps in the state directory. Its workspace and `HOME` are volumes on the engine.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{State, files};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::warnings::warn;

const DIR: &str = "sessions";
const FILE: &str = "session.json";
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub name: Name,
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
    /// The key of the setup that it has been given.
    pub setup: Option<String>,
    /// As `--engine` named it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    /// Where its last turn ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine_address: Option<String>,
}

pub fn dir(state: &State, name: &Name) -> PathBuf {
    state.root().join(DIR).join(name.as_str())
}

pub fn names(state: &State) -> Vec<Name> {
    let mut names = files::names_in(&state.root().join(DIR));
    names.sort();
    names
}

pub fn is_damaged(state: &State, name: &Name) -> bool {
    Record::load(state, name).is_err()
}

/// It is held until the file is dropped.
pub fn lock(state: &State, name: &Name) -> Result<File> {
    state.try_lock(&format!("session-{name}"))?.ok_or_else(|| {
        Error::new(
            Code::SessionBusy,
            format!("the session `{name}` is busy with another turn"),
        )
        .fix(format!(
            "wait for it (`agentnode ps` shows it), or end it with `agentnode collect {name}`"
        ))
    })
}

impl Record {
    pub fn new(name: Name, policy: String) -> Self {
        Self {
            version: VERSION,
            name,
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
            setup: None,
            engine: None,
            engine_address: None,
        }
    }

    pub fn load(state: &State, name: &Name) -> Result<Option<Self>> {
        let fix = format!("mend it, or remove the session with `agentnode discard {name}`");
        files::read_json(&dir(state, name).join(FILE), VERSION).map_err(|error| error.fix(fix))
    }

    /// One that can't be read is passed over, with a warning.
    pub fn all(state: &State) -> Result<Vec<Self>> {
        let mut records = Vec::new();
        for name in names(state) {
            match Self::load(state, &name) {
                Ok(record) => records.extend(record),
                Err(error) => warn(format!(
                    "the session `{name}` was passed over: {error}; `agentnode discard {name}` removes it"
                )),
            }
        }
        Ok(records)
    }

    pub fn save(&mut self, state: &State) -> Result<()> {
        self.used_at = Timestamp::now();
        files::write_json(&state.dir(dir(state, &self.name))?.join(FILE), self)
    }
}

pub fn delete(state: &State, name: &Name) -> Result<()> {
    let dir = dir(state, name);
    // The record goes first, so that half a session is never found.
    let _ = std::fs::remove_file(dir.join(FILE));
    std::fs::remove_dir_all(&dir).context(Code::StateFailed, || {
        format!("cannot remove `{}`", dir.display())
    })
}
