//! Agents by name: those that are built in, and the user's own files in `agents/`.

use super::{State, files};
use crate::error::{Error, Result};
use crate::policy::{Agent, Layer};
use crate::text;

const DIR: &str = "agents";

fn own_names(state: &State) -> Vec<String> {
    let files = files::names_in(&state.root().join(DIR));
    let mut own: Vec<_> = files
        .iter()
        .filter_map(|file| file.as_str().strip_suffix(".toml"))
        .map(String::from)
        .collect();
    own.sort();
    own
}

pub fn is_own(state: &State, name: &str) -> bool {
    own_names(state).iter().any(|own| own == name)
}

/// The user's file hides a built-in agent of its name, so that a new release can't replace it.
pub fn names(state: &State) -> Vec<String> {
    let own = own_names(state);
    let is_hidden = |name: &str| own.iter().any(|own| own.eq_ignore_ascii_case(name));
    let built_in = Agent::names().filter(|name| !is_hidden(name));
    built_in.map(String::from).chain(own.clone()).collect()
}

pub fn named(state: &State, typed: &str) -> Result<Agent> {
    let known = names(state);
    let Some(name) = known
        .iter()
        .find(|name| name.eq_ignore_ascii_case(typed.trim()))
    else {
        return Err(Error::usage(
            format!("there is no agent `{typed}`"),
            text::suggest(typed, known.iter().map(String::as_str)),
        ));
    };
    let path = state.root().join(DIR).join(format!("{name}.toml"));
    match (Agent::built_in(name), files::read_text(&path)?) {
        (Some(agent), None) => Ok(agent),
        (_, source) => Agent::parse(
            name,
            &source.unwrap_or_default(),
            &path.display().to_string(),
        ),
    }
}

/// A layer can't read the user's agents by itself, and must have its own before it is stacked.
pub fn resolve(state: &State, layer: &mut Layer) -> Result<()> {
    if let Some(agent) = &mut layer.agent {
        agent.0 = named(state, &agent.0.name)?;
    }
    Ok(())
}
