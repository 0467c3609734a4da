//! `agentnode config`

use serde_json::Value;

use super::console;
use crate::app;
use crate::error::Result;
use crate::sandbox::Runner;
use crate::state::config;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print every setting
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print one setting
    Get {
        /// The setting, as `config list` names it
        key: String,
    },
    /// Change one setting
    Set {
        /// The setting, as `config list` names it
        key: String,
        /// Its new value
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
            for error in app::config::faults(runner) {
                let fix = error.fix.as_deref().unwrap_or_default();
                console::say(&format!("warning: {error}; {fix}"));
            }
        }
        Command::Get { key } => console::print(&spelled(&app::config::get(state, &key)?)),
        Command::Set { key, value } => app::config::set(state, &key, &value)?,
    }
    Ok(0)
}

fn list(key: &str, value: &Value) {
    match value {
        Value::Object(table) => {
            for (name, inner) in table {
                list(format!("{key}.{name}").trim_start_matches('.'), inner);
            }
        }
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
