//! `undo`: finds the last apply or discard for this directory, and has it taken back.

use std::path::{Path, PathBuf};

use crate::app::naming::here;
use crate::error::{Code, Error, Result};
use crate::state::{State, audit};
use crate::workspace::undo_stack::{self, Entry, Record};
use crate::workspace::{self, Pending, Undone};

/// The front end's part in `undo`.
pub trait Undoer {
    /// What follows is short, and should not be interrupted.
    fn before_writing(&self);
    /// It is called before the audit log is written, which may still fail.
    fn done(&self, record: &Record, undone: Undone);
}

pub fn undo(state: &State, undoer: &impl Undoer) -> Result<()> {
    let workspace = nearest_workspace(state)?;
    let _lock = undo_stack::lock(state, &workspace)?;
    let mut entries = unexpired(state);
    let Some(place) = entries.iter().rposition(|entry| entry.is_for(&workspace)) else {
        return Err(nothing_to_undo(entries.pop()));
    };
    let entry = &entries[place];
    let record = entry.read()?;
    undoer.before_writing();
    match workspace::undo(state, entry, &record) {
        Ok(undone) => {
            undoer.done(&record, undone);
            audit::append(state, &audit_record(&record, None))
        }
        Err(error) => {
            // The refusal matters more than a failure to record it.
            let _ = audit::append(state, &audit_record(&record, Some(&error)));
            Err(error)
        }
    }
}

fn unexpired(state: &State) -> Vec<Entry> {
    let mut entries = Entry::all(state);
    entries.retain(|entry| !entry.has_expired());
    entries
}

/// Pending changes mark a workspace too, so one undo too many doesn't reach into the one around it.
fn nearest_workspace(state: &State) -> Result<PathBuf> {
    let here = here()?;
    let entries = unexpired(state);
    let pending = Pending::all(state)?;
    let is_workspace = |dir: &&Path| {
        entries.iter().any(|entry| entry.is_for(dir))
            || pending.iter().any(|pending| pending.directory() == *dir)
    };
    Ok(here.ancestors().find(is_workspace).unwrap_or(&here).into())
}

fn nothing_to_undo(latest_elsewhere: Option<Entry>) -> Error {
    let mut cause = String::from("there is no apply or discard to undo for this directory");
    if let Some(entry) = latest_elsewhere
        && let Ok(record) = entry.read()
        && record.directory().is_absolute()
    {
        cause += &format!("; the latest was in {}", record.directory().display());
    }
    Error::new(Code::NothingPending, cause)
}

fn audit_record<'a>(
    record: &'a Record,
    failure: Option<&Error>,
) -> audit::Record<'a, serde_json::Value> {
    audit::Record {
        event: "undo",
        subject: audit::Subject::Turn(&record.turn),
        action: failure.is_none().into(),
        reason: match failure {
            Some(error) => error.code.name(),
            None => "done".into(),
        },
        details: serde_json::json!({"changes": record.counts, "undoes": record.action}),
    }
}
