//! `agentnode policy`

use std::path::PathBuf;

use serde_json::json;

use super::grants::GrantOptions;
use super::{FAILED, console, init};
use crate::app::policies::{Explanation, Target};
use crate::app::{self, grants, presets};
use crate::error::Result;
use crate::policy::{self, Policy, Preset};
use crate::sandbox::Runner;
use crate::state::{State, policies};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the built-in policies, and yours
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print what a policy grants, with all that it extends, under your ceiling
    Show {
        /// The policy's name, or its file
        #[arg(value_name = "NAME|FILE")]
        policy: String,
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Check that policies are valid, and run nothing
    Check {
        /// The policies' names, or their files
        #[arg(value_name = "NAME|FILE", required = true)]
        policies: Vec<String>,
    },
    /// Approve a project's agentnode.toml as it is now, which makes it the default there
    Trust {
        /// The file, or its directory [default: the one for the current directory]
        path: Option<PathBuf>,
        /// Take the approval back
        #[arg(long)]
        revoke: bool,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
    /// Say whether a host or a request would be allowed, and why. Exits 1 if not
    Explain(Box<Explain>),
    /// Draft the smallest policy for the hosts that a turn reached or was blocked from
    Learn {
        /// The turn's id, a prefix of it, `last`, or the path of a receipt
        turn: String,
    },
    /// Show the hosts of each network preset
    Presets {
        /// Ask the package managers again
        #[arg(long)]
        refresh: bool,
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Explain {
    /// The host or the request to ask about
    #[arg(value_name = "HOST[:PORT]|URL")]
    target: String,
    /// The request's method, with a URL
    #[arg(long, default_value = "GET")]
    method: String,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    grants: GrantOptions,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::List { json } => list(state, json),
        Command::Show { policy, json } => {
            let grants = GrantOptions::of_policy(policy).resolve(runner).await?;
            show(&grants.policy, json);
        }
        Command::Check { policies } => return check(runner, &policies),
        Command::Trust {
            path,
            revoke: false,
        } => return init::trust(state, path.as_deref()),
        Command::Trust { path, revoke: true } => return init::revoke(state, path.as_deref()),
        Command::Schema => console::print_json(&policy::schema()),
        Command::Explain(question) => return explain(runner, &question).await,
        Command::Learn { turn } => console::print_lines(&app::policies::learn(state, &turn)?),
        Command::Presets { refresh, json } => presets(runner, refresh, json).await?,
    }
    Ok(0)
}

fn list(state: &State, json: bool) {
    let listed = app::policies::list(state);
    if json {
        return console::print_json(&listed);
    }
    for policy in listed {
        let origin = if policy.built_in { "built in" } else { "yours" };
        let about = match policy.error {
            Some(error) => format!("invalid: {error}"),
            None => policy.description.unwrap_or_default(),
        };
        console::print(format!("{:12} {origin:9} {about}", policy.name).trim_end());
    }
    let ceiling = policies::ceiling_path(state);
    if ceiling.exists() {
        console::say(&format!(
            "no turn exceeds your ceiling, {}",
            ceiling.display()
        ));
    }
}

pub fn show(policy: &Policy, json: bool) {
    if json {
        console::print_json(policy)
    } else {
        console::print_lines(&policy::to_toml(policy))
    }
}

fn check(runner: &Runner, names: &[String]) -> Result<u8> {
    policies::ceiling(&runner.state)?;
    let mut status = 0;
    for name in names {
        match console::reported(grants::check_file(runner, name)) {
            Some(()) => console::print(&format!("{name}: ok")),
            None => status = FAILED,
        }
    }
    Ok(status)
}

async fn explain(runner: &Runner, question: &Explain) -> Result<u8> {
    let target = Target::parse(&question.target, &question.method)?;
    let grants = question.grants.resolve(runner).await?;
    let explanation = app::policies::explain(&grants.policy, target);
    if question.json {
        console::print_json(&explanation);
    } else {
        print_explanation(&explanation);
    }
    Ok(if explanation.allowed { 0 } else { FAILED })
}

fn print_explanation(explanation: &Explanation) {
    let place = format!("{}:{}", explanation.host, explanation.port);
    let grant = explanation.granted_by.as_deref().unwrap_or_default();
    console::print(&match explanation.reason {
        Some(denial) => format!("denied: {place}, as {}", denial.explanation()),
        None if explanation.asks => format!("you would be asked: {place}, by `{grant}`"),
        None => format!("allowed: {place}, by `{grant}`"),
    });
    for note in &explanation.notes {
        console::print(&format!("  {note}"));
    }
    if let Some(fix) = &explanation.fix {
        console::print(&format!("  to allow it: {fix}"));
    }
}

async fn presets(runner: &Runner, refresh: bool, json: bool) -> Result<()> {
    let mut all = serde_json::Map::new();
    let least = grants::least(runner).await?;
    for name in Preset::all().keys() {
        let (answer, _) = presets::ask(runner, name, &least.policy, refresh).await?;
        if !json {
            console::print(&presets::describe(name, &answer));
        }
        all.insert(
            name.clone(),
            json!({"index": answer.index, "hosts": answer.hosts}),
        );
    }
    if json {
        console::print_json(&all)
    } else {
        console::print("@public is any public host, on ports 80 and 443")
    }
    Ok(())
}
