//! `agentnode guard`

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::person::User;
use super::{FAILED, console};
use crate::app::packages::{Call, Dispatcher};
use crate::error::{Error, Result};
use crate::json::Json;
use crate::package::gate::{ACTION_TYPES, Settings, Verdict};
use crate::package::parse_target;
use crate::policy::Layer;
use crate::sandbox::Runner;
use crate::state::{State, audit, config};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the verdict on each type of action, and your exceptions
    Policy {
        #[arg(long)]
        json: bool,
    },
    /// Count the guard's decisions in the audit log
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Say what the guard would decide about one tool
    Check {
        #[arg(value_name = "SLUG/TOOL")]
        tool: String,
        #[arg(long)]
        json: bool,
    },
    /// Set the verdict on a type of action
    Set {
        #[arg(value_parser = ACTION_TYPES.map(|row| row.0))]
        action_type: String,
        #[arg(value_parser = ["allow", "prompt", "deny"])]
        verdict: String,
        /// For this tool alone
        #[arg(long, value_name = "SLUG/TOOL")]
        tool: Option<String>,
    },
    /// Remove an exception, or all of a tool's
    Unset {
        #[arg(value_parser = ACTION_TYPES.map(|row| row.0))]
        action_type: Option<String>,
        #[arg(long, value_name = "SLUG/TOOL")]
        tool: String,
    },
    /// Go back to the usual verdicts, with no exceptions
    Reset,
}

fn split(tool: &str) -> Result<(String, Option<String>)> {
    let target = tool.replacen('/', ":", 1);
    let (slug, tool) =
        parse_target(&target).map_err(|cause| Error::usage(cause, "write SLUG/TOOL"))?;
    Ok((slug.into(), tool.map(String::from)))
}

fn key_of(tool: &str) -> Result<String> {
    split(tool).map(|(slug, tool)| format!("{slug}/{}", tool.unwrap_or_default()))
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::Policy { json } => show(&policy(state)?, json),
        Command::Status { json } => {
            let lines = audit::last(state, usize::MAX, |line| {
                line["event"]
                    .as_str()
                    .is_some_and(|event| event.starts_with("guard_"))
            })?;
            let having = |action| {
                (
                    action,
                    lines.iter().filter(|line| line["action"] == action).count(),
                )
            };
            show(
                &["allow", "prompt", "deny"]
                    .map(having)
                    .into_iter()
                    .chain([("total", lines.len())])
                    .collect(),
                json,
            );
        }
        Command::Check { tool, json } => return check(runner, &tool, json).await,
        Command::Set {
            action_type,
            verdict,
            tool: None,
        } => config::set(state, &format!("guard.{action_type}"), &verdict)?,
        Command::Set {
            action_type,
            verdict,
            tool: Some(tool),
        } => {
            config::put(
                state,
                &["guard", "tool_overrides", &key_of(&tool)?, &action_type],
                verdict.into(),
            )?;
        }
        Command::Unset { action_type, tool } => {
            let key = key_of(&tool)?;
            let path: Vec<_> = ["guard", "tool_overrides", &key]
                .into_iter()
                .chain(action_type.as_deref())
                .collect();
            config::put(state, &path, Value::Null)?;
        }
        Command::Reset => {
            let mut keys = ACTION_TYPES
                .iter()
                .map(|row| row.0)
                .chain(["tool_overrides"]);
            keys.try_for_each(|key| config::put(state, &["guard", key], Value::Null))?;
        }
    }
    Ok(0)
}

fn policy(state: &State) -> Result<Value> {
    let (settings, config) = (Settings::load(state)?, config::load(state)?);
    let verdicts: Value = ACTION_TYPES
        .iter()
        .map(|(kind, ..)| (*kind, json!(settings.verdict_on(kind))))
        .collect();
    let exceptions = config["guard"]["tool_overrides"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    Ok(
        json!({"strict_mode": settings.strict, "action_policies": verdicts, "tool_overrides": exceptions}),
    )
}

async fn check(runner: &Runner, tool: &str, json: bool) -> Result<u8> {
    let state = &runner.state;
    let (slug, tool) = split(tool)?;
    let call = Call::new(
        &slug,
        tool.as_deref(),
        Json::object([]),
        CancellationToken::new(),
    );
    let mut assessment = match Dispatcher::new(runner, User::away(state), Layer::default())
        .assess(&call)
        .await
    {
        Ok(assessment) => assessment,
        Err(refusal) => return refusal.error.map_or(Ok(FAILED), Err),
    };
    assessment
        .decisions
        .retain(|(event, _)| *event == "guard_check");
    show(&assessment.policy().to_value(), json);
    Ok(if assessment.worst().action == Verdict::Deny {
        FAILED
    } else {
        0
    })
}

fn show(report: &Value, json: bool) {
    fn rows(prefix: &str, value: &Value) {
        match value {
            Value::Object(fields) => fields
                .iter()
                .for_each(|(key, value)| rows(&format!("{prefix} {key}"), value)),
            value => console::print(&format!(
                "{:36} {}",
                prefix.trim(),
                value.as_str().map_or(value.to_string(), String::from)
            )),
        }
    }
    if json {
        console::print_json(report)
    } else {
        rows("", report)
    }
}
