//! What a later command needs to gather the changes of a turn whose runner or container was lost.
//!
//! The note is stored before the command starts, beside the lease that the container is labelled
//! with. The workspace outlives the container, and is not removed while the note is there.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::runner::Runner;
use super::sent::{self, Outlasts};
use super::spec::ContainerSpec;
use crate::engine::Engine;
use crate::error::{Code, Context, Result};
use crate::policy::{Name, Policy};
use crate::state::lease::Lease;
use crate::state::sessions::Record;
use crate::state::{State, files};
use crate::workspace::Snapshot;

const FILE: &str = "rescue.json";
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct RescueNote {
    version: u32,
    pub turn: Name,
    /// The turn's own, or that of the spare that it took.
    pub lease: Name,
    pub session: Option<Name>,
    pub started_at: Timestamp,
    #[serde(rename = "shape")]
    pub spec: ContainerSpec,
    /// As `--engine` named it.
    engine: Option<String>,
    pub engine_address: String,
    /// A path need not be text.
    directory: Vec<u8>,
    include: Vec<String>,
    exclude: Vec<String>,
    #[serde(default)]
    agent: Option<String>,
    /// Only its first line.
    #[serde(default)]
    pub prompt: Option<String>,
    /// The length of the stored snapshot, which shows if that was cut short.
    pub spool_bytes: u64,
    pub attempts: u32,
}

fn path(state: &State, lease: &Name) -> PathBuf {
    state.scratch_path(lease).join(FILE)
}

/// Whether the lease's workspace may hold changes that were never gathered.
pub fn exists(state: &State, lease: &Name) -> bool {
    path(state, lease).exists()
}

/// Lets the lease's workspace be removed.
pub fn remove(state: &State, lease: &Name) {
    let _ = fs::remove_file(path(state, lease));
}

/// The turns whose changes are still on their engine, with no runner.
pub fn stranded(state: &State) -> Vec<RescueNote> {
    let mut notes = Vec::new();
    for lease in files::names_in(&state.root().join("scratch")) {
        if !Lease::is_held(state, &lease)
            && let Ok(Some(note)) = RescueNote::load(state, &lease)
        {
            notes.push(note);
        }
    }
    notes
}

impl RescueNote {
    pub(super) fn new(
        runner: &Runner,
        engine: &Engine,
        turn: &Name,
        spec: &ContainerSpec,
        policy: &Policy,
    ) -> Self {
        let mut spec = spec.clone();
        spec.tree = None;
        let directory = policy.workspace.clone().unwrap_or_default();
        Self {
            version: VERSION,
            turn: turn.clone(),
            lease: turn.clone(),
            session: None,
            started_at: Timestamp::now(),
            spec,
            engine: runner.engine.name.clone(),
            engine_address: engine.address(),
            directory: directory.as_os_str().as_bytes().into(),
            include: policy.copying.include.clone(),
            exclude: policy.copying.exclude.clone(),
            agent: policy.agent.clone(),
            prompt: None,
            spool_bytes: 0,
            attempts: 0,
        }
    }

    pub fn load(state: &State, lease: &Name) -> Result<Option<Self>> {
        files::read_json(&path(state, lease), VERSION)
    }

    pub fn save(&self, state: &State) -> Result<()> {
        let path = path(state, &self.lease);
        files::write_unsynced(&path, &files::pretty_json(self)).context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })
    }

    /// Stores it, with the snapshot unless the session has that.
    pub fn save_with(mut self, state: &State, snapshot: &Snapshot) -> Result<()> {
        let dir = state.scratch_dir(&self.lease)?;
        if self.session.is_none() {
            let spool = dir.join(sent::SPOOL);
            let step = || format!("cannot write `{}`", spool.display());
            fs::rename(state.scratch_path(&self.turn).join(sent::SPOOL), &spool)
                .context(Code::StateFailed, step)?;
            self.spool_bytes = spool.metadata().context(Code::StateFailed, step)?.len();
            sent::save(&dir, snapshot, Outlasts::TheRunner)?;
        }
        self.save(state)
    }

    pub fn directory(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.directory))
    }

    /// The record of its session, if it had one and that goes on.
    pub fn session_record(&self, state: &State) -> Result<Option<Record>> {
        match &self.session {
            Some(name) => Record::find(state, name, self.directory().to_str()),
            None => Ok(None),
        }
    }

    /// As much of the turn's policy as gathering needs.
    pub fn policy(&self) -> Policy {
        let mut policy = Policy {
            agent: self.agent.clone(),
            workspace: Some(self.directory().into()),
            limits: self.spec.limits,
            ..Policy::default()
        };
        policy.copying.include = self.include.clone();
        policy.copying.exclude = self.exclude.clone();
        policy
    }

    /// The runner, with the engine that the turn ran on.
    pub fn on_its_engine(&self, runner: &Runner) -> Runner {
        let mut runner = runner.at(&self.engine_address);
        runner.engine.name = self.engine.clone();
        runner
    }
}
