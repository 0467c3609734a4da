//! `agentnode config`

use serde_json::Value;

use super::console;
use crate::engine::EngineChoice;
use crate::error::{Code, Error, Result};
use crate::package::gate::Settings;
use crate::sandbox::Runner;
use crate::state::config;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print every setting
    List {
        #[arg(long)]
        json: bool,
    },
    /// Print one setting
    Get { key: String },
    /// Change one setting
    Set {
        key: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
}

pub fn run(runner: &Runner, command: Option<Command>) -> Result<u8> {
    let state = &runner.state;
    match command.unwrap_or(Command::List { json: false }) {
        Command::List { json: true } => console::print_json(&config::load(state)?),
        Command::List { json: false } => {
            list("", &config::load(state)?);
            let checks = [
                Settings::load(state).err(),
                config::llm(state).err(),
                config::kubernetes(state).err(),
                runner.engine.choice(state).err(),
            ];
            checks.iter().flatten().for_each(|error| {
                console::say(&format!(
                    "warning: {error}; {}",
                    error.fix.as_deref().unwrap_or_default()
                ))
            });
        }
        Command::Get { key } => {
            let config = config::load(state)?;
            let value = config::split(&key)
                .into_iter()
                .try_fold(&config, |value, part| value.get(part));
            let unknown = || {
                Error::new(Code::ConfigInvalid, format!("there is no setting `{key}`"))
                    .fix("see `agentnode config list`")
            };
            console::print(&spelled(value.ok_or_else(unknown)?));
        }
        Command::Set { key, value } => {
            if key == "engine" {
                EngineChoice::parse(&value)?;
            }
            config::set(state, &key, &value)?;
        }
    }
    Ok(0)
}

fn list(key: &str, value: &Value) {
    match value {
        Value::Object(table) => table
            .iter()
            .for_each(|(name, inner)| list(format!("{key}.{name}").trim_start_matches('.'), inner)),
        value => console::print(&format!("{key} = {}", spelled(value))),
    }
}

/// As the Python SDK prints it, since scripts compare the text.
fn spelled(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
