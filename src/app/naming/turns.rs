//! Turns a prefix, or `last`, into a turn's id.

use std::collections::BTreeSet;
use std::fs;

use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::receipt::Receipt;
use crate::sandbox::rescue_note;
use crate::state::sessions::Record;
use crate::state::{State, files, runs};
use crate::turn;
use crate::workspace::Pending;

pub const LAST: &str = "last";
const SHORTEST_PREFIX: usize = 4;
const CANDIDATES_SHOWN: usize = 20;
const MAX_RECEIPT: u64 = 16 << 20;

/// The id that `typed` stands for, or else `typed` itself. `newest` gives what `last` means to the
/// command.
///
/// Turns and sessions that have ended count too. Otherwise a command that is run twice would act on
/// another turn the second time.
pub fn expand(
    state: &State,
    typed: &Name,
    newest: impl FnOnce() -> Result<Option<Name>>,
) -> Result<Name> {
    let prefix = typed.as_str();
    if prefix.len() < SHORTEST_PREFIX || state.receipt_path(typed).exists() {
        return Ok(typed.clone());
    }
    let mut ids = all_ids(state)?;
    ids.retain(|id| id.as_str().starts_with(prefix));
    if ids.contains(typed) || (ids.is_empty() && prefix != LAST) {
        return Ok(typed.clone());
    }
    let mut sessions = all_session_names(state);
    sessions.retain(|name| name.as_str().starts_with(prefix));
    if sessions.contains(typed) {
        return Ok(typed.clone());
    }
    if prefix == LAST {
        return Ok(newest()?.unwrap_or(typed.clone()));
    }
    if ids.len() + sessions.len() > 1 {
        return Err(ambiguous(prefix, &ids, &sessions));
    }
    let only = ids.pop_first().filter(|id| !splits_a_number(id, prefix));
    Ok(only.unwrap_or(typed.clone()))
}

/// `task-1` is another name than `task-10`, and no short form of it. A random id has no such parts.
fn splits_a_number(id: &Name, prefix: &str) -> bool {
    let id = id.as_str();
    let is_random = id.len() >= 8 && id.chars().all(|letter| letter.is_ascii_hexdigit());
    let is_digit = |letter: char| letter.is_ascii_digit();
    !is_random && prefix.ends_with(is_digit) && id[prefix.len()..].starts_with(is_digit)
}

fn ambiguous(prefix: &str, ids: &BTreeSet<Name>, sessions: &BTreeSet<Name>) -> Error {
    let turns = ids.iter().map(|id| format!("turn {id}"));
    let lines = turns.chain(sessions.iter().map(|name| format!("session {name}")));
    let cause = format!("{} names start with `{prefix}`", ids.len() + sessions.len());
    Error::new(Code::Ambiguous, cause)
        .details(lines.take(CANDIDATES_SHOWN))
        .fix("give more of the one that you mean")
}

fn all_ids(state: &State) -> Result<BTreeSet<Name>> {
    let mut ids = BTreeSet::from_iter(filed_ids(state));
    ids.extend(turn::running(state).into_iter().map(|turn| turn.id));
    ids.extend(Pending::all(state)?.into_iter().map(|pending| pending.turn));
    ids.extend(
        rescue_note::stranded(state)
            .into_iter()
            .map(|note| note.turn),
    );
    ids.extend(
        runs::all(state)
            .iter()
            .filter_map(|(_, id)| Name::parse(id).ok()),
    );
    Ok(ids)
}

/// Only its receipts remember a session that has ended.
fn all_session_names(state: &State) -> BTreeSet<Name> {
    let mut names = BTreeSet::new();
    for record in Record::readable(state) {
        names.extend([record.name, record.id]);
    }
    let filed = filed_ids(state).into_iter();
    for turn in filed
        .filter_map(|id| filed_receipt(state, &id))
        .chain(turn::running(state))
    {
        names.extend(turn.session);
    }
    names
}

fn filed_ids(state: &State) -> Vec<Name> {
    let mut ids = Vec::new();
    let entries = fs::read_dir(state.receipts_dir()).into_iter().flatten();
    for entry in entries.flatten() {
        if let Some(file) = entry.file_name().to_str()
            && let Some(id) = file.strip_suffix(".json")
        {
            ids.extend(Name::parse(id).ok());
        }
    }
    ids
}

fn filed_receipt(state: &State, id: &Name) -> Option<Receipt> {
    let text = files::read_text_within(&state.receipt_path(id), MAX_RECEIPT).ok()??;
    serde_json::from_str(&text).ok()
}

/// Its receipt, or what it said of itself when it began.
pub fn turn(state: &State, id: &Name) -> Option<Receipt> {
    let running = turn::running(state).into_iter().find(|turn| turn.id == *id);
    running.or_else(|| filed_receipt(state, id))
}

/// The turn that ended last, of those that worked for no other.
pub fn newest_filed(state: &State) -> Option<Name> {
    let mut ids = filed_ids(state);
    ids.sort_by_cached_key(|id| state.receipt_path(id).metadata().ok()?.modified().ok());
    ids.into_iter()
        .rfind(|id| filed_receipt(state, id).is_none_or(|turn| turn.parent_id.is_none()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Name {
        Name::parse(text).unwrap()
    }

    #[test]
    fn a_prefix_must_be_long_enough_unique_and_nothing_elses_name() {
        let scratch = tempfile::tempdir().unwrap();
        let state = State::open(scratch.path()).unwrap();
        state.dir(state.receipts_dir()).unwrap();
        let long = "x".repeat(64);
        for id in [
            "4c9c0044566f",
            "task-10",
            "feature-a",
            "docs",
            "docs-2",
            "both-a",
            "both-b",
            &long,
        ] {
            let mut receipt = Receipt::begin(name(id), None);
            receipt.session = Some(name("feat"));
            files::write_json(&state.receipt_path(&receipt.id), &receipt).unwrap();
        }
        let expanded = |typed| expand(&state, &name(typed), || Ok(Some(name("newest"))));
        for (typed, meant) in [
            ("4c9c0", "4c9c0044566f"),
            ("featu", "feature-a"),
            ("xxxx", &long),
            ("last", "newest"),
            ("4c9", "4c9"),
            ("task-1", "task-1"),
            ("docs", "docs"),
            ("feat", "feat"),
        ] {
            assert_eq!(expanded(typed).unwrap(), name(meant));
        }
        assert_eq!(expanded("both").unwrap_err().code, Code::Ambiguous);
    }
}
