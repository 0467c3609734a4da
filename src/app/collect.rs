//! Ends what is still there: a session, a turn in the background, or what a crash left.

use std::time::Duration;

use super::{recovery, sessions};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::sandbox::rescue_note::{self, RescueNote};
use crate::sandbox::{Control, Runner, Signal};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::sessions::{Record, is_damaged};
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

pub async fn collect(runner: &Runner, name: &Name) -> Result<Collected> {
    let state = &runner.state;
    let is_session = Record::load(state, name)?.is_some()
        || turn::running(state)
            .iter()
            .any(|turn| turn.session.as_ref() == Some(name));
    if is_session {
        return Ok(Collected::Session(sessions::end(runner, name).await?));
    }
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
    if is_damaged(state, name) {
        sessions::discard_damaged(state, name)?;
        return Ok(Some(Wreck::DamagedSession));
    }
    // A note that can't be read goes by the name of its lease.
    let lease = stranded(state, name).map_or(name.clone(), |note| note.lease);
    if !rescue_note::exists(state, &lease) || Lease::is_held(state, &lease) {
        return Ok(None);
    }
    rescue_note::remove(state, &lease);
    recovery::sweep(runner).await;
    Ok(Some(Wreck::CrashedTurn))
}

fn stranded(state: &State, turn: &Name) -> Option<RescueNote> {
    rescue_note::stranded(state)
        .into_iter()
        .find(|note| note.turn == *turn)
}
