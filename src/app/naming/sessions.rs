//! Chooses among the sessions of one name. Each is in a directory of its own.

use std::path::{Path, PathBuf};

use crate::error::{Code, Error, Result};
use crate::policy::{Layer, Name};
use crate::receipt::Receipt;
use crate::state::State;
use crate::state::sessions::{self, Record};
use crate::turn;
use crate::workspace::{self, Pending};

/// A session, as its turns know it. It has no record before its first turn starts, or after its end.
#[derive(Clone, PartialEq)]
pub struct NamedSession {
    pub name: Name,
    pub directory: Option<String>,
}

/// What `run --session` asks for.
pub enum SessionFor {
    Existing(NamedSession),
    New(NamedSession),
}

impl NamedSession {
    pub fn of_record(record: &Record) -> Self {
        Self {
            name: record.name.clone(),
            directory: record.directory.clone(),
        }
    }

    pub fn of_turn(turn: &Receipt) -> Option<Self> {
        Some(Self {
            name: turn.session.clone()?,
            directory: turn.workspace().map(String::from),
        })
    }

    pub fn of_pending(pending: &Pending) -> Option<Self> {
        Some(Self {
            name: pending.session()?.clone(),
            directory: Some(pending.directory().to_string_lossy().into()),
        })
    }

    pub fn record(&self, state: &State) -> Result<Option<Record>> {
        Record::find(state, &self.name, self.directory.as_deref())
    }

    pub fn running_turns(&self, state: &State) -> Vec<Receipt> {
        let mut turns = turn::running(state);
        turns.retain(|turn| Self::of_turn(turn).as_ref() == Some(self));
        turns
    }

    /// One with no workspace belongs to no project, and so is at home anywhere.
    fn home(&self) -> &Path {
        Path::new(self.directory.as_deref().unwrap_or_default())
    }
}

/// The session that a command such as `diff` or `collect` means. One that has ended counts while
/// it has pending changes, so that its name doesn't pass to another project's.
pub fn session(state: &State, name: &Name) -> Result<Option<NamedSession>> {
    let live = live_sessions(state, name);
    let mut ended = Vec::new();
    for pending in Pending::all(state)? {
        if let Some(session) = NamedSession::of_pending(&pending)
            && session.name == *name
            && !ended.contains(&session)
        {
            ended.push(session);
        }
    }
    if let Some(holder) = holder_of(&here(), live.iter().chain(&ended)) {
        return Ok(Some(holder));
    }
    if !live.is_empty() {
        sessions::check_none_damaged(state, name)?;
        return only_one(state, live).map(Some);
    }
    if !ended.is_empty() {
        return only_one(state, ended).map(Some);
    }
    Ok(with_id(state, name))
}

/// `asked` is the turn's policy and options.
pub fn session_for_turn(state: &State, name: &Name, asked: &Layer) -> Result<SessionFor> {
    let live = live_sessions(state, name);
    if live.is_empty()
        && let Some(session) = with_id(state, name)
    {
        return Ok(SessionFor::Existing(session));
    }
    let wants_workspace = asked.workspace.enabled.unwrap_or(asked.agent.is_some());
    let given = match &asked.workspace.dir {
        Some(dir) if wants_workspace => Some(workspace::check_directory(dir, state.root())?),
        _ => None,
    };
    if let Some(holder) = holder_of(&given.clone().unwrap_or_else(here), &live) {
        return Ok(SessionFor::Existing(holder));
    }
    sessions::check_none_damaged(state, name)?;
    let is_new = live.is_empty()
        || given.is_some()
        || (wants_workspace && is_in_another_project(state, &live));
    if !is_new {
        return only_one(state, live).map(SessionFor::Existing);
    }
    let directory = match given {
        None if wants_workspace => Some(workspace::check_directory(Path::new("."), state.root())?),
        given => given,
    };
    Ok(SessionFor::New(NamedSession {
        name: name.clone(),
        directory: directory.map(|dir| dir.to_string_lossy().into()),
    }))
}

/// A session can be named from a directory that is gone.
fn here() -> PathBuf {
    super::here().unwrap_or_default()
}

/// Scripts repeat `--agent` from a home directory, an empty one, or one above the session's. None
/// of those asks for another workspace.
fn is_in_another_project(state: &State, live: &[NamedSession]) -> bool {
    let Ok(here) = workspace::check_directory(Path::new("."), state.root()) else {
        return false;
    };
    let has_files = here
        .read_dir()
        .is_ok_and(|mut files| files.next().is_some());
    has_files && !live.iter().any(|session| session.home().starts_with(&here))
}

fn live_sessions(state: &State, name: &Name) -> Vec<NamedSession> {
    let records = Record::readable(state);
    let running = turn::running(state);
    let recorded = records.iter().map(NamedSession::of_record);
    let mut live = Vec::new();
    for session in recorded.chain(running.iter().filter_map(NamedSession::of_turn)) {
        if session.name == *name && !live.contains(&session) {
            live.push(session);
        }
    }
    live
}

fn with_id(state: &State, id: &Name) -> Option<NamedSession> {
    let records = Record::readable(state);
    let record = records.iter().find(|record| record.id == *id)?;
    Some(NamedSession::of_record(record))
}

/// The nearest of those whose directories hold `path`.
fn holder_of<'a>(
    path: &Path,
    sessions: impl IntoIterator<Item = &'a NamedSession>,
) -> Option<NamedSession> {
    sessions
        .into_iter()
        .filter(|session| path.starts_with(session.home()))
        .max_by_key(|session| session.home().components().count())
        .cloned()
}

fn only_one(state: &State, sessions: Vec<NamedSession>) -> Result<NamedSession> {
    if let [only] = &sessions[..] {
        return Ok(only.clone());
    }
    let all_pending = Pending::all(state)?;
    let mut lines = Vec::new();
    for session in &sessions {
        let is_its =
            |pending: &&Pending| NamedSession::of_pending(pending).as_ref() == Some(session);
        let id = match session.record(state)? {
            Some(record) => Some(record.id),
            None => all_pending.iter().rfind(is_its).map(|own| own.turn.clone()),
        };
        let id = id.as_ref().map_or("(starting)", Name::as_str);
        lines.push(format!(
            "{id}  {} in {}",
            session.name,
            session.home().display()
        ));
    }
    let cause = format!(
        "{} sessions have that name, and none is for this directory",
        sessions.len()
    );
    Err(Error::new(Code::Ambiguous, cause)
        .details(lines)
        .fix("run the command in the directory of one, or give its id in place of the name"))
}
