//! Agents by name: those that are built in, and the user's own files in `agents/`.

use super::{State, files};
use crate::error::{Code, Error, Result};
use crate::policy::{Agent, Layer};
use crate::text;

const DIR: &str = "agents";

pub fn names(state: &State) -> Vec<String> {
    let files = files::names_in(&state.root().join(DIR));
    let mut own: Vec<_> = files
        .iter()
        .filter_map(|file| file.as_str().strip_suffix(".toml"))
        .map(String::from)
        .collect();
    own.sort();
    own.retain(|name| Agent::built_in(name).is_none());
    Agent::names().map(String::from).chain(own).collect()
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
        (None, source) => Agent::parse(
            name,
            &source.unwrap_or_default(),
            &path.display().to_string(),
        ),
        (Some(_), Some(_)) => Err(Error::new(
            Code::ConfigInvalid,
            format!("`{}` has the name of a built-in agent", path.display()),
        )
        .fix("rename it")),
    }
}

/// A layer can't read the user's agents by itself, and must have its own before it is stacked.
pub fn resolve(state: &State, layer: &mut Layer) -> Result<()> {
    if let Some(agent) = &mut layer.agent {
        agent.0 = named(state, &agent.0.name)?;
    }
    Ok(())
}
