//! Ends what is still there: a session, a turn in the background, or what a crash left.

use std::path::Path;
use std::time::Duration;

use super::detached::Detached;
use super::naming::{self, NamedSession};
use super::{recovery, sessions};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::sandbox::rescue_note::{self, RescueNote};
use crate::sandbox::{Control, Runner, Signal};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::sessions::{Key, Record, check_none_damaged, is_damaged};
use crate::turn::{self, remote};
use crate::workspace::Pending;

/// Each with the changes that it leaves pending.
pub enum Collected {
    Session(Option<Pending>),
    Turn(Option<Pending>),
    /// A crashed turn whose changes still can't be gathered. The user has been warned why.
    Stranded,
}

/// What `discard` removed, when there were no pending changes to drop.
pub enum Wreck {
    DamagedSession,
    CrashedTurn,
}

/// Returns the whole name of what it ended, too.
pub async fn collect(runner: &Runner, typed: &Name) -> Result<(Name, Collected)> {
    let state = &runner.state;
    if let Some(session) = live_session(state, typed)? {
        let pending = sessions::end(runner, &session).await?;
        return Ok((session.name, Collected::Session(pending)));
    }
    check_none_damaged(state, typed)?;
    let turn = naming::expand(state, typed, || Ok(newest_here(state)))?;
    let collected = collect_turn(runner, &turn).await?;
    Ok((turn, collected))
}

fn live_session(state: &State, name: &Name) -> Result<Option<NamedSession>> {
    let Some(session) = naming::session(state, name)? else {
        return Ok(None);
    };
    let is_live = session.record(state)?.is_some() || !session.running_turns(state).is_empty();
    Ok(is_live.then_some(session))
}

/// Of the turns that run in the background, and not for another project.
fn newest_here(state: &State) -> Option<Name> {
    let here = naming::here().unwrap_or_default();
    let newest = turn::running(state).into_iter().rfind(|turn| {
        Detached::load(state, &turn.id).is_some()
            && turn.workspace().is_none_or(|dir| here.starts_with(dir))
    });
    newest.map(|turn| turn.id)
}

async fn collect_turn(runner: &Runner, name: &Name) -> Result<Collected> {
    let state = &runner.state;
    if remote::send(state, name, Control::Signal(Signal::Terminate)).is_ok() {
        while Lease::is_held(state, name) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    } else if let Some(mut note) = stranded(state, name) {
        note.attempts = 0;
        note.save(state)?;
        recovery::sweep(runner).await;
        if stranded(state, name).is_some() {
            return Ok(Collected::Stranded);
        }
    } else if Pending::of_turn(state, name)?.is_none() {
        let cause = format!("there is no session or running detached turn `{name}`");
        return Err(Error::new(Code::NothingPending, cause).fix("`agentnode ps` lists them"));
    }
    Ok(Collected::Turn(Pending::of_turn(state, name)?))
}

/// `None` if `name` is no such thing.
pub async fn discard_wreck(runner: &Runner, name: &Name) -> Result<Option<Wreck>> {
    let state = &runner.state;
    if is_damaged(state, &Key::plain(name)) && !has_sound_session_here(state, name) {
        sessions::discard_damaged(state, name)?;
        return Ok(Some(Wreck::DamagedSession));
    }
    // A file's name is no prefix, and `last` is among the changes that are pending.
    let name = &if Path::new(name.as_str()).is_file() {
        name.clone()
    } else {
        naming::expand(state, name, || Ok(None))?
    };
    // A note that can't be read goes by the name of its lease.
    let lease = stranded(state, name).map_or(name.clone(), |note| note.lease);
    if !rescue_note::exists(state, &lease) || Lease::is_held(state, &lease) {
        return Ok(None);
    }
    rescue_note::remove(state, &lease);
    recovery::sweep(runner).await;
    Ok(Some(Wreck::CrashedTurn))
}

/// Then the damaged one of that name is another project's.
fn has_sound_session_here(state: &State, name: &Name) -> bool {
    let here = naming::here().unwrap_or_default();
    Record::readable(state).into_iter().any(|record| {
        record.name == *name && record.directory.is_some_and(|dir| here.starts_with(dir))
    })
}

fn stranded(state: &State, turn: &Name) -> Option<RescueNote> {
    rescue_note::stranded(state)
        .into_iter()
        .find(|note| note.turn == *turn)
}
