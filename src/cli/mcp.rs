//! `agentnode mcp`

use serde_json::json;

use super::person::User;
use super::{console, sandbox, signals};
use crate::app::packages::{Dispatcher, doctor, find};
use crate::error::{Error, Result};
use crate::package::Lockfile;
use crate::package::consent::{self, Consent, LIFETIMES};
use crate::policy::Layer;
use crate::sandbox::Runner;
use crate::state::{State, audit};
use crate::text::count;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Offer installed packages' tools to an MCP client, on stdin and stdout
    Serve(Served),
    /// Check an installed server, and start it with nothing granted
    Doctor {
        slug: String,
        #[arg(long)]
        json: bool,
        /// Don't start it
        #[arg(long)]
        skip_start: bool,
    },
    /// Let a server or a toolpack use the secrets that it declares, with the hosts that it declares
    Grant {
        slug: String,
        #[arg(long, value_parser = LIFETIMES, default_value = "90d")]
        lifetime: String,
    },
    /// List what you have agreed to
    Grants {
        #[arg(long)]
        json: bool,
    },
    /// Take back what you agreed to
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Revoke {
        #[arg(group = "which")]
        slug: Option<String>,
        #[arg(long, group = "which")]
        all: bool,
        /// One grant's key, or the start of it
        #[arg(long, group = "which")]
        key: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Served {
    /// [default: all that are installed]
    #[arg(value_name = "SLUG")]
    slugs: Vec<String>,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::Serve(served) => {
            Dispatcher::new(runner, User::away(state), Layer::default())
                .serve(&served.slugs, &signals::on_stop())
                .await?;
        }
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
            let consent =
                find(state, Lockfile::read(&Lockfile::path())?.as_ref(), &slug)?.consent(state)?;
            let consent = consent.ok_or_else(|| {
                Error::usage(
                    format!("{slug} would get no secret"),
                    "there is nothing to agree to",
                )
            })?;
            let change = format!("{}, for {lifetime}", describe(&consent));
            consent.give(state, &lifetime)?;
            record(state, &slug, change)?;
        }
        Command::Grants { json } => {
            let grants = consent::all(state)?;
            if json {
                console::print_json(&grants);
            } else if grants.is_empty() {
                console::print("no package has your consent to use a secret");
            }
            for grant in grants.iter().filter(|_| !json) {
                console::print(&format!(
                    "{:.12}  {:8} {:8} {}",
                    grant.consent_key,
                    grant.status(),
                    grant.lifetime,
                    describe(grant)
                ));
            }
        }
        Command::Revoke { slug, all, key } => {
            let has_key = |grant: &Consent| {
                key.as_ref()
                    .is_some_and(|key| grant.consent_key.starts_with(key))
            };
            let revoked = consent::revoke(state, |grant| {
                all || Some(&grant.slug) == slug.as_ref() || has_key(grant)
            })?;
            record(
                state,
                slug.as_deref().unwrap_or("-"),
                format!("revoked {}", count(revoked, "grant")),
            )?;
        }
    }
    Ok(0)
}

fn describe(consent: &Consent) -> String {
    let (names, hosts) = (
        consent.env_key_names.join(", "),
        consent.allowed_domains.join(", "),
    );
    format!(
        "{} {} may use {names} with {hosts}",
        consent.slug, consent.version
    )
}

fn record(state: &State, slug: &str, change: String) -> Result<()> {
    console::print(&change);
    let subject = audit::Subject::Package {
        slug,
        tool: None,
        trust: None,
        source: "user",
        run: None,
    };
    audit::append(
        state,
        &audit::Record {
            event: "consent_change",
            subject,
            action: true.into(),
            reason: change,
            details: (),
        },
    )
}
