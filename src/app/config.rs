//! Reads, checks and changes the user's settings.

use serde_json::Value;

use crate::engine::EngineChoice;
use crate::error::{Code, Error, Result};
use crate::sandbox::Runner;
use crate::state::{State, config};

pub fn get(state: &State, key: &str) -> Result<Value> {
    let all = config::load(state)?;
    match config::split(key)
        .into_iter()
        .try_fold(&all, |value, part| value.get(part))
    {
        Some(value) => Ok(value.clone()),
        None => Err(
            Error::new(Code::ConfigInvalid, format!("there is no setting `{key}`"))
                .fix("see `agentnode config list`"),
        ),
    }
}

pub fn set(state: &State, key: &str, value: &str) -> Result<()> {
    if key == "engine" {
        EngineChoice::parse(value)?;
    }
    config::set(state, key, value)
}

/// What would refuse a later command.
pub fn faults(runner: &Runner) -> Vec<Error> {
    let state = &runner.state;
    let checks = [
        #[cfg(feature = "packages")]
        crate::package::gate::Settings::load(state).err(),
        config::llm(state).err(),
        config::kubernetes(state).err(),
        runner.engine.choice(state).err(),
    ];
    checks.into_iter().flatten().collect()
}
