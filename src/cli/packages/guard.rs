//! `agentnode guard`

use serde_json::Value;

use super::person::User;
use crate::app::packages::guard::{self, ToolName};
use crate::cli::{FAILED, console};
use crate::error::Result;
use crate::package::gate::{ACTION_TYPES, Verdict};
use crate::sandbox::Runner;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the verdict on each type of action, and your exceptions
    Policy {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Count the guard's decisions in the audit log
    Status {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Say what the guard would decide about one tool
    Check {
        /// The package and its tool
        #[arg(value_name = "SLUG/TOOL")]
        tool: String,
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Set the verdict on a type of action
    Set {
        /// The type of action
        #[arg(value_parser = ACTION_TYPES.map(|kind| kind.name))]
        action_type: String,
        /// What a tool of that type gets
        #[arg(value_parser = ["allow", "prompt", "deny"])]
        verdict: String,
        /// For this tool alone
        #[arg(long, value_name = "SLUG/TOOL")]
        tool: Option<String>,
    },
    /// Remove an exception, or all of a tool's
    Unset {
        /// The type of action [default: every type]
        #[arg(value_parser = ACTION_TYPES.map(|kind| kind.name))]
        action_type: Option<String>,
        /// The tool that has the exception
        #[arg(long, value_name = "SLUG/TOOL")]
        tool: String,
    },
    /// Go back to the usual verdicts, with no exceptions
    Reset,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::Policy { json } => show(&guard::policy(state)?, json),
        Command::Status { json } => show(&guard::counts(state)?, json),
        Command::Check { tool, json } => return check(runner, &tool, json).await,
        Command::Set {
            action_type,
            verdict,
            tool,
        } => {
            let tool = tool.as_deref().map(ToolName::parse).transpose()?;
            guard::set(state, &action_type, &verdict, tool)?;
        }
        Command::Unset { action_type, tool } => {
            guard::unset(state, &ToolName::parse(&tool)?, action_type.as_deref())?
        }
        Command::Reset => guard::reset(state)?,
    }
    Ok(0)
}

async fn check(runner: &Runner, tool: &str, json: bool) -> Result<u8> {
    let tool = ToolName::parse(tool)?;
    let assessment = match guard::check(&User::unasked_dispatcher(runner), &tool).await {
        Ok(assessment) => assessment,
        Err(refusal) => return refusal.error.map_or(Ok(FAILED), Err),
    };
    show(&assessment.policy().to_value(), json);
    match assessment.worst().action {
        Verdict::Deny => Ok(FAILED),
        _ => Ok(0),
    }
}

fn show(report: &Value, json: bool) {
    if json {
        console::print_json(report);
    } else {
        print_rows("", report);
    }
}

fn print_rows(prefix: &str, value: &Value) {
    let Value::Object(fields) = value else {
        return console::print(&format!(
            "{:36} {}",
            prefix.trim(),
            console::unquoted(value)
        ));
    };
    for (key, value) in fields {
        print_rows(&format!("{prefix} {key}"), value);
    }
}
