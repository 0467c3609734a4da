//! `agentnode undo`

use crate::app::review::{self, Undoer};
use crate::cli::{console, signals};
use crate::error::Result;
use crate::state::State;
use crate::text::count;
use crate::workspace::Undone;
use crate::workspace::undo_stack::{Action, Record};

pub fn undo(state: &State) -> Result<u8> {
    review::undo(state, &AtTerminal)?;
    Ok(0)
}

struct AtTerminal;

impl Undoer for AtTerminal {
    fn before_writing(&self) {
        signals::hold_off();
    }

    fn done(&self, record: &Record, undone: Undone) {
        for path in &undone.merged {
            console::say(&format!("kept your later edit: {path}"));
        }
        for moved in &undone.refs {
            let branch = moved.branch();
            console::say(&match &moved.from {
                Some(from) => format!("moved the branch {branch} back to {from:.12}"),
                None => format!("removed the branch {branch}, which was at {:.12}", moved.to),
            });
        }
        let action = match record.action {
            Action::Apply => "apply",
            Action::Discard => "discard",
        };
        let turn = &record.turn;
        let origin = record.patch.clone().unwrap_or(format!("turn {turn}"));
        let directory = record.directory().display();
        let mut line = format!("undid the {action} of {origin} in {directory}");
        if undone.files > 0 {
            line += &format!(": {} put back", count(undone.files, "file"));
        }
        console::say(&line);
        if let Some(pending) = &undone.pending {
            let mut line = format!("pending again: {}", pending.counts());
            if undone.has_left_session {
                line += &format!("; their session has moved on, so name them as `{turn}`");
            }
            console::say(&line);
        }
    }
}
