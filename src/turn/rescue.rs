//! Gathers the changes of a turn that ended without them: its runner was killed, or its container was lost.
//!
//! Before the command starts, the runner leaves a note with the lease that the container is labelled with. The
//! workspace outlives the container, and is not removed while that note is there. No command is run on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::container::{Facts, Ground, Shape};
use super::sent::{self, Outlasts};
use super::sessions::Session;
use super::{blocking, steps, sweep};
use crate::clock;
use crate::engine::Engine;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{ImageChoice, Name, Policy};
use crate::state::lease::Lease;
use crate::state::{State, files, sessions};
use crate::warnings::warn;
use crate::workspace::{Counts, Pending, Selection, Snapshot};

const FILE: &str = "rescue.json";
const VERSION: u32 = 1;
/// A workspace that can't be gathered must not hold up every later command.
const MOST_ATTEMPTS: u32 = 3;
const ENGINE_ANSWERS_WITHIN: Duration = Duration::from_secs(10);
const REOPENS_WITHIN: Duration = Duration::from_secs(180);

#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    version: u32,
    pub turn: Name,
    /// The turn's own, or that of the spare that it took.
    pub lease: Name,
    pub session: Option<Name>,
    pub started_at: Timestamp,
    shape: Shape,
    engine: Option<String>,
    engine_address: String,
    /// A path need not be text.
    directory: Vec<u8>,
    include: Vec<String>,
    exclude: Vec<String>,
    spool_bytes: u64,
    attempts: u32,
}

fn dir(state: &State, lease: &Name) -> PathBuf {
    state.root().join("scratch").join(lease.as_str())
}

/// Whether the lease's workspace may hold changes that were never gathered.
pub(super) fn is_owed(state: &State, lease: &Name) -> bool {
    dir(state, lease).join(FILE).exists()
}

/// Lets the lease's workspace be removed.
pub(super) fn settle(state: &State, lease: &Name) {
    let _ = std::fs::remove_file(dir(state, lease).join(FILE));
}

/// The turns whose changes are still on their engine, with no runner.
pub fn stranded(state: &State) -> Vec<Note> {
    let leases = files::names_in(&state.root().join("scratch"));
    let unheld = leases.iter().filter(|lease| !Lease::is_held(state, lease));
    unheld
        .filter_map(|lease| Note::load(state, lease).ok().flatten())
        .collect()
}

/// Drops a stranded turn's changes. Returns whether there was one. A note that can't be read goes by its lease.
pub fn give_up(state: &State, turn: &Name) -> bool {
    let noted = stranded(state).into_iter().find(|note| note.turn == *turn);
    let lease = noted.map_or(turn.clone(), |note| note.lease);
    let is_stranded = is_owed(state, &lease) && !Lease::is_held(state, &lease);
    if is_stranded {
        settle(state, &lease);
    }
    is_stranded
}

impl Note {
    pub(super) fn new(
        state: &State,
        turn: &Name,
        shape: &Shape,
        engine: &Engine,
        policy: &Policy,
    ) -> Self {
        Self {
            version: VERSION,
            turn: turn.clone(),
            lease: turn.clone(),
            session: None,
            started_at: Timestamp::now(),
            shape: Shape {
                tree: None,
                ..shape.clone()
            },
            engine: state.engine.clone(),
            engine_address: engine.address(),
            directory: policy
                .workspace
                .iter()
                .flat_map(|dir| dir.as_os_str().as_bytes())
                .copied()
                .collect(),
            include: policy.copying.include.clone(),
            exclude: policy.copying.exclude.clone(),
            spool_bytes: 0,
            attempts: 0,
        }
    }

    pub fn directory(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.directory))
    }

    /// Stores it, with the snapshot unless the session has that.
    pub(super) fn leave(mut self, state: &State, snapshot: &Snapshot) -> Result<()> {
        let dir = sweep::scratch_dir(state, &self.lease)?;
        if self.session.is_none() {
            let spool = dir.join(sent::SPOOL);
            let moved = std::fs::rename(self::dir(state, &self.turn).join(sent::SPOOL), &spool);
            let moved = moved.and_then(|()| spool.metadata());
            self.spool_bytes = moved
                .context(Code::StateFailed, || {
                    format!("cannot write `{}`", spool.display())
                })?
                .len();
            sent::save(&dir, snapshot, Outlasts::TheRunner)?;
        }
        self.save(state)
    }

    fn save(&self, state: &State) -> Result<()> {
        let path = dir(state, &self.lease).join(FILE);
        files::write_unsynced(&path, &files::pretty_json(self)).context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })
    }

    fn load(state: &State, lease: &Name) -> Result<Option<Self>> {
        files::read_json(&dir(state, lease).join(FILE), VERSION)
    }

    /// Has the next sweep try, however often earlier ones failed.
    pub fn try_again(mut self, state: &State) -> Result<()> {
        self.attempts = 0;
        self.save(state)
    }

    /// The state, with the engine that the turn ran on.
    pub fn on_its_engine(&self, state: &State) -> State {
        let mut state = state.clone();
        state.engine = self.engine.clone();
        state
    }
}

/// Gathers what an abandoned lease is owed, and says so. Returns its note if that is now settled.
pub(super) async fn attempt(state: &State, lease: &Lease) -> Option<Note> {
    let note = match Note::load(state, &lease.turn) {
        Ok(note) => note?,
        Err(error) => {
            let fix = format!("`agentnode discard {}` drops them", lease.turn);
            warn(format!(
                "the changes of a turn that was cut short can't be gathered: {error}; {fix}"
            ));
            return None;
        }
    };
    let turn = &note.turn;
    let has_sound_session = note
        .session
        .as_ref()
        .is_some_and(|name| !sessions::is_damaged(state, name));
    match gather(&note.on_its_engine(state), lease, &note).await {
        Ok(counts) if counts == Counts::default() => {}
        Ok(counts) => warn(format!(
            "turn {turn} was cut short; recovered: {counts}; see `agentnode diff {turn}`"
        )),
        // Its files are safe in the session, whose next turn gathers them.
        Err(error) if has_sound_session => {
            tracing::debug!(%error, "a session's changes were not gathered")
        }
        Err(error) if error.code == Code::NothingPending => {
            warn(format!("turn {turn} was cut short, and {error}"))
        }
        Err(error) => {
            warn(format!(
                "turn {turn} was cut short, and its changes are still on its engine: {error}; \
                `agentnode collect {turn}` tries again, and `agentnode discard {turn}` drops them"
            ));
            return None;
        }
    }
    settle(state, &lease.turn);
    Some(note)
}

async fn gather(state: &State, lease: &Lease, note: &Note) -> Result<Counts> {
    // The runner got that far.
    if Pending::of_turn(state, &note.turn)?.is_some() {
        return Ok(Counts::default());
    }
    if note.attempts >= MOST_ATTEMPTS {
        return Err(Error::new(
            Code::WorkspaceFailed,
            format!("{MOST_ATTEMPTS} attempts to gather them failed"),
        ));
    }
    let session = match &note.session {
        Some(name) => match Session::unfinished(state, name)? {
            Some(session) => Some(Arc::new(session)),
            None => return Ok(Counts::default()),
        },
        None => None,
    };
    let silent = |_| Error::new(Code::EngineUnavailable, "the engine did not answer");
    let (engine, ground) = clock::timeout(ENGINE_ANSWERS_WITHIN, find_engine(state, note))
        .await
        .map_err(silent)??;
    // A full disk must not keep the attempt from being made.
    let _ = Note {
        attempts: note.attempts + 1,
        ..note.clone()
    }
    .save(state);

    let policy = policy_of(note);
    let snapshot = {
        let (state, note, session, policy) =
            (state.clone(), note.clone(), session.clone(), policy.clone());
        blocking::run(move || snapshot_of(&state, &note, session.as_deref(), &policy)).await?
    };
    let reopened = clock::timeout(REOPENS_WITHIN, ground.reopen(&engine, lease, &note.shape))
        .await
        .map_err(silent)??;
    let Some(mut guest) = reopened else {
        return Err(Error::new(
            Code::NothingPending,
            "its changes are lost, as the engine no longer has its files",
        ));
    };
    let destination = steps::destination(
        state,
        &note.turn,
        &lease.turn,
        note.session.clone(),
        &policy,
    )?;
    let gathered = guest
        .gather(snapshot, selection_of(state, &policy)?, destination)
        .await;
    guest.close().await;
    let (gathered, snapshot) = gathered?;
    if let Some(session) = session {
        let turn = note.turn.clone();
        blocking::run(move || session.end_rescued_turn(&turn, &snapshot)).await?;
    }
    Ok(gathered.counts)
}

async fn find_engine(state: &State, note: &Note) -> Result<(Engine, Ground)> {
    let engine = Engine::connect(state).await?;
    if engine.address() != note.engine_address {
        let cause = format!(
            "that is at {}, and this one is at {}",
            note.engine_address,
            engine.address()
        );
        return Err(Error::new(Code::EngineUnavailable, cause));
    }
    let image = ImageChoice::Pinned(note.shape.image.clone());
    let ground = Ground::check(state, &engine, &image, &note.shape, &mut Facts::default()).await?;
    Ok((engine, ground))
}

/// As much of the turn's policy as gathering needs.
fn policy_of(note: &Note) -> Policy {
    let mut policy = Policy {
        workspace: Some(note.directory().into()),
        limits: note.shape.limits,
        ..Policy::default()
    };
    policy.copying.include = note.include.clone();
    policy.copying.exclude = note.exclude.clone();
    policy
}

fn selection_of(state: &State, policy: &Policy) -> Result<Selection> {
    Selection::of(policy, state)?
        .ok_or_else(|| Error::new(Code::StateFailed, "its note names no workspace"))
}

fn snapshot_of(
    state: &State,
    note: &Note,
    session: Option<&Session>,
    policy: &Policy,
) -> Result<Snapshot> {
    let dir = dir(state, &note.lease);
    let mut earlier = match session {
        Some(session) => session.earlier()?,
        None => sent::load(&dir)?,
    };
    // As after a loss of power. Every file would then differ from what was sent.
    if !earlier
        .spool
        .metadata()
        .is_ok_and(|spool| spool.len() >= note.spool_bytes)
    {
        return Err(files::damaged(&dir.join(sent::SPOOL), "it was cut short"));
    }
    earlier.is_unfinished = true;
    Snapshot::take(
        &selection_of(state, policy)?,
        &dir,
        policy.limits.disk_bytes,
        Some(earlier),
    )
}
