//! Finds the pending changes that a user means, and records what becomes of them.

use std::path::PathBuf;

use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::receipt::Receipt;
use crate::state::{State, audit, sessions};
use crate::turn::running;
use crate::workspace::Pending;

pub fn here() -> Result<PathBuf> {
    std::env::current_dir()
        .and_then(|dir| dir.canonicalize())
        .context(
            Code::WorkspaceInvalid,
            || "cannot find the current directory",
        )
}

/// Those of a turn, or a session's latest.
pub fn named(state: &State, typed: &str) -> Result<Pending> {
    let unknown = || {
        Error::new(
            Code::NothingPending,
            format!("there is no turn, session or patch `{typed}` with pending changes"),
        )
        .fix("`agentnode ps` lists what is pending; paths go after `--`")
    };
    let name = Name::parse(typed.trim()).map_err(|_| unknown())?;
    if let Some(pending) = Pending::of_turn(state, &name)? {
        return Ok(pending);
    }
    Pending::all(state)?
        .into_iter()
        .rfind(|pending| pending.session() == Some(&name))
        .ok_or_else(|| {
            let is_named = |turn: &Receipt| turn.id == name || turn.session.as_ref() == Some(&name);
            if let Some(turn) = running(state).into_iter().find(is_named) {
                Error::new(
                    Code::NothingPending,
                    format!("turn {} is still running", turn.id),
                )
                .fix("its changes are gathered when it ends")
            } else if state.receipt_path(&name).exists() || sessions::dir(state, &name).exists() {
                Error {
                    message: format!("`{name}` has no pending changes"),
                    ..unknown()
                }
            } else {
                unknown()
            }
        })
}

/// Among the turns of the nearest workspace that holds the current directory.
pub fn only_one_here(state: &State) -> Result<Pending> {
    let here = here()?;
    let (mut around, elsewhere): (Vec<_>, Vec<_>) = Pending::all(state)?
        .into_iter()
        .partition(|pending| pending.is_around(&here));
    let depth = |pending: &Pending| pending.directory().components().count();
    let nearest = around.iter().map(depth).max();
    around.retain(|pending| Some(depth(pending)) == nearest);
    // Damaged changes were warned of, and must not stand in the way of sound ones.
    if around.iter().any(|pending| !pending.is_damaged()) {
        around.retain(|pending| !pending.is_damaged());
    }
    if around.len() > 1 {
        return Err(Error::new(
            Code::Ambiguous,
            format!(
                "{} turns have pending changes for this directory",
                around.len()
            ),
        )
        .details(around.iter().map(|it| {
            format!(
                "{}  {}  {}",
                it.turn,
                it.created_at().strftime("%Y-%m-%d %H:%M:%S UTC"),
                it.counts()
            )
        }))
        .fix("add the id of one to the command"));
    }
    around.pop().ok_or_else(|| {
        let hint = elsewhere
            .iter()
            .rfind(|pending| !pending.is_damaged())
            .map(|latest| {
                format!(
                    "; turn {} has some for {}",
                    latest.turn,
                    latest.directory().display()
                )
            });
        Error::new(
            Code::NothingPending,
            format!(
                "no changes are pending for this directory{}",
                hint.unwrap_or_default()
            ),
        )
    })
}

/// Records a later `apply` or `discard`. The receipt stays as it was when the turn ended.
pub fn record(
    state: &State,
    event: &'static str,
    pending: &Pending,
    result: &Result<()>,
) -> Result<()> {
    let reason = match result {
        Ok(()) => "done".into(),
        Err(error) => error.code.name(),
    };
    let record = audit::Record {
        event,
        subject: audit::Subject::Turn(&pending.turn),
        action: result.is_ok().into(),
        reason,
        details: serde_json::json!({"changes": pending.counts()}),
    };
    audit::append(state, &record)
}
