//! What a turn's owner does to it from outside: `exec`, `cp`, `port`, `allow` and `stop`.
//!
//! Every front end comes through here. Start reading at [`find`].

mod copying;
pub mod errands;
mod later_turn;
mod spawning;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use super::naming::{self, NamedSession};
use super::{grants, presets};
use crate::egress::Surroundings;
use crate::error::{Code, Error, Result};
use crate::policy::network::Grant;
use crate::policy::{Copying, FromText, Layer, Name, Variable};
use crate::receipt::Receipt;
use crate::sandbox::Runner;
use crate::state::lease::Lease;
use crate::state::{State, config, policies};
use crate::turn::join::{Client, Exec, Widening};
use crate::turn::{self, Joining};
use crate::workspace::Pending;
pub use copying::{copy_in, copy_out};
pub use later_turn::{on_changes, on_session};
pub use spawning::{Spawned, as_async, command_with_values, explained, spawn};

/// A turn has its name a moment before its socket.
const LISTENS_WITHIN: Duration = Duration::from_secs(5);
const LOOKED_AT_EVERY: Duration = Duration::from_millis(10);
const SHELL: [&str; 3] = [
    "sh",
    "-c",
    "command -v bash >/dev/null && exec bash; exec sh",
];

/// What a name stands for.
pub enum Target {
    Running(Name),
    IdleSession(NamedSession),
    Pending(Box<Pending>),
}

/// `typed` is a turn's id, a prefix of one, `last`, or a session's name.
pub fn find(state: &State, typed: &str) -> Result<Target> {
    let name = Name::parse(typed.trim())?;
    if Client::can_join(state, &name) {
        return Ok(Target::Running(name));
    }
    if let Some(session) = naming::session(state, &name)? {
        if let Some(turn) = session.running_turns(state).pop() {
            return Ok(once_listening(state, turn.id));
        }
        if session.record(state)?.is_some() {
            return Ok(Target::IdleSession(session));
        }
    }
    let id = naming::expand(state, &name, || {
        Ok(running_here(state)
            .pop()
            .map(|turn| turn.id)
            .or_else(|| naming::newest_filed(state)))
    })?;
    if turn::running(state).iter().any(|turn| turn.id == id) {
        return Ok(once_listening(state, id));
    }
    match naming::pending(state, &id)? {
        Some(pending) => Ok(Target::Pending(Box::new(pending))),
        None if state.receipt_path(&id).exists() => {
            Err(has_ended(&id, "left no changes pending")
                .fix("start another with `agentnode start`"))
        }
        None => Err(Error::new(
            Code::NothingPending,
            format!("there is no turn or session `{name}`"),
        )
        .fix("`agentnode ps` lists them")),
    }
}

fn once_listening(state: &State, id: Name) -> Target {
    let started = Instant::now();
    while !Client::can_join(state, &id)
        && Lease::is_held(state, &id)
        && started.elapsed() < LISTENS_WITHIN
    {
        std::thread::sleep(LOOKED_AT_EVERY);
    }
    Target::Running(id)
}

fn has_ended(id: &Name, and: &str) -> Error {
    Error::new(Code::TurnEnded, format!("turn {id} has ended, and {and}"))
}

/// For what can only be done to a turn that runs.
pub fn join(state: &State, typed: &str, tell: fn(&str)) -> Result<Client> {
    match find(state, typed)? {
        Target::Running(turn) => Ok(Client {
            state: state.clone(),
            turn,
            tell,
        }),
        Target::IdleSession(NamedSession { name, .. }) => Err(Error::new(
            Code::TurnEnded,
            format!("the session `{name}` has no turn running"),
        )
        .fix(format!("start one with `agentnode start --session {name}`"))),
        Target::Pending(pending) => {
            let turn = &pending.turn;
            Err(has_ended(turn, "its changes are pending").fix(format!(
                "see `agentnode diff {turn}`, or work on them with `agentnode exec {turn}`"
            )))
        }
    }
}

/// The user's own turns that run for this directory or for none, oldest first.
pub fn running_here(state: &State) -> Vec<Receipt> {
    let here = naming::here().unwrap_or_default();
    let mut turns = turn::running(state);
    turns.retain(|turn| {
        turn.parent_id.is_none() && turn.workspace().is_none_or(|dir| here.starts_with(dir))
    });
    turns
}

/// A command to join a turn with. With no `argv` it is a shell. No key, and no variable that the ceiling
/// forbids, gets into it.
pub fn command(state: &State, argv: Vec<OsString>, variables: Vec<Variable>) -> Result<Exec> {
    let mut env = BTreeMap::new();
    for Variable { name, value } in variables {
        let Some(value) = value.or_else(|| std::env::var_os(&name)) else {
            return Err(Error::usage(
                format!("`--env {name}` names a variable that is not set"),
                format!("set it, or write `--env {name}=VALUE`"),
            ));
        };
        env.insert(name, value);
    }
    if !env.is_empty() {
        policies::ceiling(state)?
            .check_joining(env.keys().cloned().collect(), Copying::default())?;
    }
    // Only the runner knows whether the turn has a cloud, and it checks for that.
    let providers = config::llm(state)?.providers.for_turn(&Default::default());
    Joining::from_here(state, providers).check(&argv, &env)?;
    Ok(Exec {
        argv: if argv.is_empty() {
            SHELL.map(Into::into).into()
        } else {
            argv
        },
        env,
        inherited: turn::inherited_variables(),
        ..Exec::default()
    })
}

/// Finds the hosts of any presets, and asks the turn's runner to allow them all.
pub async fn allow(runner: &Runner, client: &Client, typed: &[String]) -> Result<()> {
    let mut named = BTreeSet::new();
    for grant in typed {
        if let Grant::Preset(name) = Grant::from_text(grant)? {
            named.insert(name);
        }
    }
    let ceiling = policies::ceiling(&runner.state)?;
    let needed: BTreeSet<_> = named
        .iter()
        .map(String::as_str)
        .chain(ceiling.file().into_iter().flat_map(Layer::presets))
        .collect();
    let mut widening = Widening {
        grants: typed.iter().map(|grant| grant.trim().into()).collect(),
        ..Widening::default()
    };
    let mut for_presets = Surroundings::default();
    if !needed.is_empty() {
        let found = presets::find_all(runner, needed, &grants::least(runner).await?.policy).await?;
        for notice in &found.notices {
            (client.tell)(notice);
        }
        for (name, answer) in found.answers {
            if named.contains(name) {
                if answer.hosts.is_empty() {
                    return Err(Error::usage(
                        format!("@{name} is no host"),
                        "name the hosts themselves",
                    ));
                }
                widening.mirrors.extend(answer.mirrors.iter().cloned());
                presets::point_at_index(&mut for_presets, name, &answer);
            }
            widening
                .presets
                .insert(name.into(), Vec::from_iter(answer.hosts));
        }
    }
    widening.env = for_presets.env;
    widening.home_files = for_presets.home_files;
    client.allow(widening)
}

/// Returns once the turn's changes are stored, and its services and ports are gone.
pub fn stop(client: &Client) -> Result<()> {
    match client.ask_to_stop() {
        // It was ending by itself.
        Err(error) if error.code == Code::TurnEnded => {}
        asked => asked?,
    }
    while Lease::is_held(&client.state, &client.turn) {
        std::thread::sleep(LOOKED_AT_EVERY);
    }
    Ok(())
}
