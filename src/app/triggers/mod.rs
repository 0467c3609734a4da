//! Triggers: prompts that run on a schedule, or after other turns, with nobody there.
//!
//! A trigger's file is trusted only as it was when the user armed it, and each run passes the
//! ceiling. Start reading at [`watch`].

#[cfg(feature = "kubernetes")]
pub mod cronjob;
mod firing;

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::mpsc;

use super::grants;
use crate::error::{Code, Error, Result};
use crate::policy::{self, Layer, Policy, Trigger};
use crate::sandbox::{Control, Runner};
use crate::state::triggers::{Cause, Stored, note_ended};
use crate::state::{State, agents, policies};
use crate::turn::Report;
pub use firing::Due;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct NewTrigger {
    pub cron: Option<String>,
    pub after_turn: bool,
    pub prompt: Option<String>,
    /// The policy to start from.
    pub policy: Option<String>,
    pub options: Layer,
}

pub fn add_example(state: &State, name: &str) -> Result<Stored> {
    Stored::add(state, name, policy::SUMMARY_EXAMPLE)
}

/// The policy is written out whole, so that no other file can change what an armed trigger may do.
pub async fn add(runner: &Runner, name: &str, mut new: NewTrigger) -> Result<Stored> {
    let state = &runner.state;
    agents::resolve(state, &mut new.options)?;
    let named = match &new.policy {
        Some(name) => policies::load(state, name)?,
        None => Layer::default(),
    };
    let asked = Trigger::usual_limits()?.stack(named).stack(new.options);
    let grants = grants::resolve(runner, None, asked.clone(), false).await?;
    if let Some(name) = grants.env_values.keys().next() {
        let fix = format!("write `--env {name}`, and set it where `trigger watch` runs");
        return Err(Error::usage("a trigger keeps no variable's value", fix));
    }
    if !grants.policy.copying.outputs.is_empty() {
        return Err(Error::usage(
            "a trigger copies no output out",
            "have the agent put it in the workspace, or in its answer",
        ));
    }
    let head = json!({
        "cron": new.cron,
        "after_turn": new.after_turn.then_some(true),
        "prompt": new.prompt,
    });
    Stored::add(
        state,
        name,
        &policy::trigger_toml(head, &grants.policy, &asked),
    )
}

/// Arms the very text whose grants `show` is given.
pub async fn arm(runner: &Runner, name: &str, show: impl FnOnce(&Policy)) -> Result<Trigger> {
    let stored = Stored::find(&runner.state, name)?;
    let (trigger, sha256) = stored.load()?;
    let grants = grants::resolve(runner, None, trigger.policy.clone(), false).await?;
    show(&grants.policy);
    stored.arm(&trigger, sha256)?;
    Ok(trigger)
}

/// A run that the user asks for, armed or not. A CronJob's pod brings the trigger in `from`.
pub fn due_now(state: &State, name: &str, from: Option<&Path>) -> Result<Due> {
    let stored = match from {
        Some(dir) => Stored::take_from(state, name, dir)?,
        None => Stored::find(state, name)?,
    };
    let Some(lock) = stored.hold()? else {
        let cause = format!("the trigger `{name}` is running");
        return Err(Error::new(Code::SessionBusy, cause).fix("wait for it"));
    };
    let (trigger, _) = stored.load()?;
    Ok(Due {
        stored,
        trigger,
        cause: Cause::Asked,
        _lock: lock,
    })
}

/// Makes the triggers due that follow turns, if this one's command ran.
pub fn note_turn_ended(state: &State, report: &Report) {
    if report.receipt.outcome.exit_code.is_some() {
        note_ended(state, &report.receipt.id);
    }
}

/// Calls `fire` for each run that falls due, until it is told to stop. `report` hears each fault
/// of a trigger's files once.
pub async fn watch(
    state: &State,
    mut controls: mpsc::Receiver<Control>,
    fire: impl AsyncFn(Due),
    report: fn(&Error),
) {
    let mut runs = FuturesUnordered::new();
    let mut reported = HashSet::new();
    loop {
        for stored in Stored::all(state) {
            match take_due(stored) {
                Ok(Some(due)) => runs.push(fire(due)),
                Ok(None) => {}
                Err(error) => {
                    if reported.insert(error.message.clone()) {
                        report(&error);
                    }
                }
            }
        }
        tokio::select! {
            Some(()) = runs.next() => {}
            () = tokio::time::sleep(LOOK_EVERY) => {}
            Some(control) = controls.recv() => if control.as_stop().is_some() {
                // Each run has had the signal too.
                return runs.collect().await;
            },
        }
    }
}

fn take_due(stored: Stored) -> Result<Option<Due>> {
    let Some(lock) = stored.hold()? else {
        return Ok(None);
    };
    let Some((trigger, cause)) = stored.take_due(Timestamp::now())? else {
        return Ok(None);
    };
    Ok(Some(Due {
        stored,
        trigger,
        cause,
        _lock: lock,
    }))
}
