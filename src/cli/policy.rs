//! `agentnode policy`

use serde_json::{Value, json};

use super::grants::GrantOptions;
use super::{FAILED, console};
use crate::app::{grants, presets};
use crate::error::{Error, Result};
use crate::policy::network::{self, Denial, HTTPS, Host, Names, Pattern};
use crate::policy::{self, Policy, Preset};
use crate::sandbox::Runner;
use crate::state::{State, agents, files, policies};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the built-in policies, and yours
    List {
        #[arg(long)]
        json: bool,
    },
    /// Print what a policy grants, with all that it extends, under your ceiling
    Show {
        #[arg(value_name = "NAME|FILE")]
        policy: String,
        #[arg(long)]
        json: bool,
    },
    /// Check that policies are valid, and run nothing
    Check {
        #[arg(value_name = "NAME|FILE", required = true)]
        policies: Vec<String>,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
    /// Say whether a host or a request would be allowed, and why. Exits 1 if not
    Explain(Box<Explain>),
    /// Draft the smallest policy for the hosts that a turn reached or was blocked from
    Learn {
        /// The turn's id, or the path of a receipt
        turn: String,
    },
    /// Show the hosts of each network preset
    Presets {
        /// Ask the package managers again
        #[arg(long)]
        refresh: bool,
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Explain {
    #[arg(value_name = "HOST[:PORT]|URL")]
    target: String,
    /// The request's method, with a URL
    #[arg(long, default_value = "GET")]
    method: String,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    grants: GrantOptions,
}

pub async fn run(runner: &Runner, command: Command) -> Result<u8> {
    let state = &runner.state;
    match command {
        Command::List { json } => list(state, json),
        Command::Show { policy, json } => show(
            &GrantOptions::of_policy(policy)
                .resolve(runner)
                .await?
                .policy,
            json,
        ),
        Command::Check { policies } => return check(runner, &policies),
        Command::Schema => console::print_json(&policy::schema()),
        Command::Explain(question) => return explain(runner, &question).await,
        Command::Learn { turn } => learn(state, &turn)?,
        Command::Presets { refresh, json } => presets(runner, refresh, json).await?,
    }
    Ok(0)
}

fn list(state: &State, json: bool) {
    let built_in = policy::built_in_names().map(|name| (name.to_owned(), true));
    let rows = built_in
        .chain(
            policies::profile_names(state)
                .into_iter()
                .map(|name| (name, false)),
        )
        .map(|(name, built_in)| {
            let (description, error) = match policies::load(state, &name) {
                Ok(layer) => (layer.description, None),
                Err(error) => (None, Some(error.message)),
            };
            if !json {
                let about = error
                    .as_ref()
                    .map(|error| format!("invalid: {error}"))
                    .or(description.clone())
                    .unwrap_or_default();
                console::print(
                    format!(
                        "{name:12} {:9} {about}",
                        if built_in { "built in" } else { "yours" }
                    )
                    .trim_end(),
                );
            }
            json!({"name": name, "built_in": built_in, "description": description, "error": error})
        });
    let rows: Vec<_> = rows.collect();
    if json {
        console::print_json(&rows);
    } else if policies::ceiling_path(state).exists() {
        console::say(&format!(
            "no turn exceeds your ceiling, {}",
            policies::ceiling_path(state).display()
        ));
    }
}

pub fn show(policy: &Policy, json: bool) {
    if json {
        console::print_json(policy)
    } else {
        policy::to_toml(policy).lines().for_each(console::print)
    }
}

fn check(runner: &Runner, names: &[String]) -> Result<u8> {
    let state = &runner.state;
    policies::ceiling(state)?;
    let checked = names.iter().map(|name| {
        grants::check_file(runner, name).map(|()| console::print(&format!("{name}: ok")))
    });
    Ok(
        if checked
            .filter_map(Result::err)
            .inspect(console::report)
            .count()
            == 0
        {
            0
        } else {
            FAILED
        },
    )
}

async fn explain(runner: &Runner, question: &Explain) -> Result<u8> {
    let (host, port, request) = parse_target(
        &question.target,
        &question.method.trim().to_ascii_uppercase(),
    )?;
    let policy = question.grants.resolve(runner).await?.policy;
    let (network, would_ask) = (
        &policy.network.if_approved(),
        policy.network.needs_approval(&host, port),
    );
    let verdict = network.connect(&host, port).and_then(|permit| {
        let limits = request
            .as_ref()
            .map(|request| network.request(&permit, request))
            .transpose()?;
        let mut notes = vec![match network.declared_addresses(&permit).first() {
            Some(address) => format!("it is dialled at {address}"),
            None if network.mirrors.contains(&host) => {
                "as your package mirror, it may be at a private address".into()
            }
            None => "it must resolve to a public address".into(),
        }];
        notes.extend(
            (request.is_none() && network.has_rules(&permit))
                .then(|| "only requests that match its rules pass; give a URL to try one".into()),
        );
        notes.extend(
            limits
                .is_some_and(|limits| limits.apply())
                .then(|| "a push is held to its rule's branches, and may delete none".into()),
        );
        let secrets = policy
            .secrets
            .iter()
            .filter(|(_, secret)| secret.is_for(&host, port));
        notes.extend(
            secrets.map(|(name, _)| format!("the secret {name} is attached, over HTTPS alone")),
        );
        Ok((permit.granted_by().as_grant(), notes))
    });

    let (denial, (granted_by, notes)) = (verdict.as_ref().err().copied(), verdict.ok().unzip());
    let fix = denial.and_then(|denial| denial.remedy(host.as_str(), Some(port)));
    if question.json {
        let report = json!({"host": host, "port": port, "allowed": denial.is_none() && !would_ask, "asks": denial.is_none() && would_ask, "granted_by": granted_by, "reason": denial, "fix": fix, "notes": notes.unwrap_or_default()});
        console::print_json(&report);
    } else {
        console::print(&match denial.map(Denial::explanation) {
            None if would_ask => format!(
                "you would be asked: {host}:{port}, by `{}`",
                granted_by.unwrap_or_default()
            ),
            None => format!(
                "allowed: {host}:{port}, by `{}`",
                granted_by.unwrap_or_default()
            ),
            Some(why) => format!("denied: {host}:{port}, as {why}"),
        });
        notes
            .into_iter()
            .flatten()
            .chain(fix.map(|fix| format!("to allow it: {fix}")))
            .for_each(|note| console::print(&format!("  {note}")));
    }
    Ok(if denial.is_some() || would_ask {
        FAILED
    } else {
        0
    })
}

fn parse_target(text: &str, method: &str) -> Result<(Host, u16, Option<network::Request>)> {
    let unclear = || {
        Error::usage(
            "there is no one host and port in that",
            "write `HOST[:PORT]`, or a URL that starts with http:// or https://",
        )
    };
    let Some((_, rest)) = text.split_once("://") else {
        return match Pattern::parse(text)? {
            Pattern {
                names: Names::Exact(host),
                port,
            } => Ok((host, port.unwrap_or(HTTPS), None)),
            _ => Err(unclear()),
        };
    };
    let url = url::Url::parse(text).map_err(|_| unclear())?;
    // As typed: the URL parser would resolve dot segments that a program may well send as they are.
    let path = rest
        .split(['?', '#'])
        .next()
        .and_then(|rest| rest.find('/').map(|start| &rest[start..]))
        .unwrap_or("/");
    let request = network::Request::new(method, path, url.query().unwrap_or_default());
    Ok((
        Host::parse(url.host_str().ok_or_else(unclear)?)?,
        url.port_or_known_default().ok_or_else(unclear)?,
        Some(request),
    ))
}

fn learn(state: &State, turn: &str) -> Result<()> {
    let receipt = receipt_of(state, turn)?;
    // The agent's file may be gone since, and then nothing is left out.
    let agent = receipt["grants"]["agent"]
        .as_str()
        .and_then(|name| agents::named(state, name).ok());
    let chatter = agent.map(|agent| agent.chatter).unwrap_or_default();
    for line in policy::learn(&receipt, &chatter).lines() {
        console::print(line);
    }
    Ok(())
}

fn receipt_of(state: &State, turn: &str) -> Result<Value> {
    let (text, path) = super::receipt::read(state, turn)?;
    let receipt: Value = files::parse_versioned(&text, &path, 1)?;
    if receipt["egress"].is_object() {
        Ok(receipt)
    } else {
        Err(files::damaged(&path, "it is no receipt"))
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
