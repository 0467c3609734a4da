//! What `ps` lists: running turns, sessions, pending changes and spares.

use jiff::Timestamp;
use serde::Serialize;

use super::detached::Detached;
use crate::error::Result;
use crate::policy::Name;
use crate::receipt::Receipt;
use crate::sandbox::{rescue_note, spares};
use crate::state::State;
use crate::state::sessions::Record;
use crate::turn;
use crate::workspace::{Counts, Pending};

#[derive(Default, Serialize)]
pub struct Row {
    /// `turn`, `session` or `spare`.
    pub kind: &'static str,
    pub name: String,
    /// `running`, `detached`, `idle`, `crashed` or `ended`.
    pub state: &'static str,
    pub since: Option<Timestamp>,
    pub session: Option<Name>,
    pub agent: Option<String>,
    pub directory: Option<String>,
    pub exit_code: Option<u8>,
    pub pending: Option<Counts>,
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
        rows.push(running_turn(
            turn,
            detached.iter().any(|known| known.id == turn.id),
        ));
    }
    for record in &sessions {
        rows.push(session(record, &running, &all_pending));
    }
    for pending in &all_pending {
        if sessions
            .iter()
            .all(|record| Some(&record.name) != pending.session())
        {
            let mut row = ended(&pending.turn, pending.created_at(), pending.session());
            row.pending = Some(pending.counts());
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
    for (name, spare) in spares::ready(state) {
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
        directory: turn.workspace().map(String::from),
        ..Row::default()
    }
}

fn session(record: &Record, running: &[Receipt], all_pending: &[Pending]) -> Row {
    let name = Some(&record.name);
    let state = if running.iter().any(|turn| turn.session.as_ref() == name) {
        "running"
    } else if record.is_unfinished || record.has_crashed {
        "crashed"
    } else {
        "idle"
    };
    Row {
        kind: "session",
        name: record.name.to_string(),
        state,
        since: Some(record.used_at),
        agent: record.agent.clone(),
        directory: record.directory.clone(),
        pending: all_pending
            .iter()
            .rfind(|pending| pending.session() == name)
            .map(Pending::counts),
        ..Row::default()
    }
}
