//! `agentnode mcp`

use serde_json::json;

use super::person::User;
use super::remote;
use crate::app::packages::doctor;
use crate::app::packages::trust::{self, Revoked};
use crate::cli::{console, sandbox, signals};
use crate::error::Result;
use crate::package::consent::{self, LIFETIMES};
use crate::sandbox::Runner;
use crate::state::State;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Offer installed packages' tools to an MCP client, on stdin and stdout
    Serve(Served),
    /// Add a remote server, which `--connector` can then share while its token stays here
    Add(remote::Added),
    /// List the remote servers
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Forget a remote server
    Remove {
        /// The name that it was added under
        name: String,
    },
    /// Check an installed server, and start it with nothing granted
    Doctor {
        /// The server's package
        slug: String,
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
        /// Check it without starting it
        #[arg(long)]
        skip_start: bool,
    },
    /// Let a server or a toolpack use the secrets that it declares, with the hosts that it declares
    Grant {
        /// The package's name
        slug: String,
        /// How long your consent holds
        #[arg(long, value_parser = LIFETIMES, default_value = "90d")]
        lifetime: String,
    },
    /// List what you have agreed to
    Grants {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Take back what you agreed to
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Revoke {
        /// All of this package's grants
        #[arg(group = "which")]
        slug: Option<String>,
        /// Every grant
        #[arg(long, group = "which")]
        all: bool,
        /// One grant's key, or the start of it
        #[arg(long, group = "which")]
        key: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Served {
    /// The packages to serve [default: all that are installed]
    #[arg(value_name = "SLUG")]
    slugs: Vec<String>,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::Serve(served) => {
            User::unasked_dispatcher(runner)
                .serve(&served.slugs, &signals::on_stop())
                .await?;
        }
        Command::Add(added) => remote::add(state, added).await?,
        Command::List { json } => remote::list(state, json)?,
        Command::Remove { name } => remote::remove(state, &name)?,
        Command::Doctor {
            slug,
            json,
            skip_start,
        } => {
            let checks = doctor::examine(runner, &slug, true, !skip_start).await;
            return Ok(sandbox::show_checks(
                &checks,
                json.then(|| json!({"slug": slug})),
            ));
        }
        Command::Grant { slug, lifetime } => {
            trust::give_consent(state, &slug, &lifetime, console::print)?
        }
        Command::Grants { json } => list_grants(state, json)?,
        Command::Revoke { slug, key, .. } => {
            // clap has seen to it that just one of the three was given.
            let which = match (&slug, &key) {
                (Some(slug), _) => Revoked::Package(slug),
                (None, Some(key)) => Revoked::Key(key),
                (None, None) => Revoked::All,
            };
            trust::revoke_consent(state, which, console::print)?;
        }
    }
    Ok(0)
}

fn list_grants(state: &State, json: bool) -> Result<()> {
    let grants = consent::all(state)?;
    if json {
        console::print_json(&grants);
        return Ok(());
    }
    if grants.is_empty() {
        console::print("no package has your consent to use a secret");
    }
    for grant in &grants {
        console::print(&format!(
            "{:.12}  {:8} {:8} {}",
            grant.consent_key,
            grant.status(),
            grant.lifetime,
            trust::describe(grant)
        ));
    }
    Ok(())
}
