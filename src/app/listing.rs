//! What `ps` lists: running turns, sessions, pending changes and spares.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use super::detached::Detached;
use super::naming::NamedSession;
use crate::error::Result;
use crate::policy::Name;
use crate::receipt::Receipt;
use crate::sandbox::{rescue_note, spares};
use crate::state::State;
use crate::state::sessions::Record;
use crate::workspace::{Counts, Pending};
use crate::{text, turn};

/// In characters, so that a list has one line for each turn.
const PROMPT_SHOWN: usize = 50;
const BRANCH_SHOWN: usize = 30;

#[derive(Default, Serialize)]
pub struct Row {
    /// `turn`, `session` or `spare`.
    pub kind: &'static str,
    pub name: String,
    /// A session's, which names it from any directory.
    pub id: Option<Name>,
    /// `running`, `detached`, `idle`, `crashed` or `ended`.
    pub state: &'static str,
    pub since: Option<Timestamp>,
    pub session: Option<Name>,
    pub agent: Option<String>,
    /// If the turn is another's service, its name there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    pub directory: Option<String>,
    pub exit_code: Option<u8>,
    /// Of a running turn that has called a model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<turn::Progress>,
    #[serde(flatten)]
    pub work: Work,
}

/// What a list says of pending changes. With none, it is all empty.
#[derive(Default, Serialize)]
pub struct Work {
    pub pending: Option<Counts>,
    pending_bytes: Option<u64>,
    branch: Option<String>,
    prompt: Option<String>,
}

impl Work {
    pub fn of(pending: &Pending) -> Self {
        Self {
            pending: Some(pending.counts()),
            pending_bytes: pending.bytes().ok(),
            branch: pending.branch().map(String::from),
            prompt: pending.prompt().map(String::from),
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pending.unwrap_or_default().fmt(formatter)?;
        if let Some(bytes) = self.pending_bytes {
            write!(formatter, " ({})", text::size(bytes))?;
        }
        if let Some(branch) = &self.branch {
            write!(formatter, "; on {}", shortened(branch, BRANCH_SHOWN))?;
        }
        if let Some(prompt) = &self.prompt {
            write!(formatter, "; \"{}\"", shortened(prompt, PROMPT_SHOWN))?;
        }
        Ok(())
    }
}

/// Escaped first, since an escape is longer than its character.
fn shortened(whole: &str, most: usize) -> String {
    let escaped = text::escape(whole).replace('\t', " ");
    if escaped.chars().count() <= most {
        return escaped;
    }
    escaped.chars().take(most - 1).chain(['…']).collect()
}

pub fn rows(state: &State) -> Result<Vec<Row>> {
    let running = turn::running(state);
    let detached = Detached::all(state);
    let all_pending = Pending::all(state)?;
    let sessions = Record::all(state)?;
    let ended = |id: &Name, since, session: Option<&Name>| Row {
        kind: "turn",
        name: id.to_string(),
        state: "ended",
        since: Some(since),
        session: session.cloned(),
        exit_code: detached
            .iter()
            .find(|turn| turn.id == *id)
            .and_then(Detached::status),
        ..Row::default()
    };

    let mut rows = Vec::new();
    for turn in &running {
        let is_detached = detached.iter().any(|known| known.id == turn.id);
        rows.push(Row {
            progress: turn::Progress::of(state, &turn.id),
            ..running_turn(turn, is_detached)
        });
    }
    for record in &sessions {
        rows.push(session(record, &running, &all_pending));
    }
    for pending in &all_pending {
        if sessions
            .iter()
            .all(|record| !turn::is_of_session(pending, record))
        {
            let mut row = ended(&pending.turn, pending.created_at(), pending.session());
            row.work = Work::of(pending);
            row.agent = pending.agent().map(String::from);
            row.directory = Some(pending.directory().to_string_lossy().into());
            rows.push(row);
        }
    }
    for note in rescue_note::stranded(state) {
        if note.session.is_none() {
            let mut row = ended(&note.turn, note.started_at, None);
            row.state = "crashed";
            row.directory = Some(note.directory().to_string_lossy().into());
            rows.push(row);
        }
    }
    for turn in &detached {
        if !turn.is_running() && rows.iter().all(|row| row.name != turn.id.as_str()) {
            rows.push(ended(&turn.id, turn.started_at, turn.session.as_ref()));
        }
    }
    for (name, spare) in spares::ready(state, None) {
        let since = Some(spare.started_at);
        rows.push(Row {
            kind: "spare",
            name: name.to_string(),
            state: "idle",
            since,
            ..Row::default()
        });
    }
    Ok(rows)
}

fn running_turn(turn: &Receipt, is_detached: bool) -> Row {
    Row {
        kind: "turn",
        name: turn.id.to_string(),
        state: if is_detached { "detached" } else { "running" },
        since: turn.started_at.parse().ok(),
        session: turn.session.clone(),
        agent: turn.agent().map(String::from),
        service: turn.service().map(String::from),
        directory: turn.workspace().map(String::from),
        ..Row::default()
    }
}

fn session(record: &Record, running: &[Receipt], all_pending: &[Pending]) -> Row {
    let named = Some(NamedSession::of_record(record));
    let state = if running
        .iter()
        .any(|turn| NamedSession::of_turn(turn) == named)
    {
        "running"
    } else if record.is_unfinished || record.has_crashed {
        "crashed"
    } else {
        "idle"
    };
    Row {
        kind: "session",
        name: record.name.to_string(),
        id: Some(record.id.clone()),
        state,
        since: Some(record.used_at),
        agent: record.agent.clone(),
        directory: record.directory.clone(),
        work: all_pending
            .iter()
            .rfind(|pending| turn::is_of_session(pending, record))
            .map(Work::of)
            .unwrap_or_default(),
        ..Row::default()
    }
}
