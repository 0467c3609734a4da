//! `agentnode auth`

use std::io::{self, IsTerminal, Read};

use serde_json::json;

use super::{FAILED, console};
use crate::app::auth::{self, MAX_KEY, Verdict};
use crate::broker::Upstream;
use crate::error::{Code, Context, Result};
use crate::state::credentials::{self, Listed, Storage};
use crate::state::{State, config, variable};

/// The Python SDK's statuses for `auth test`.
const UNSET: u8 = 2;
const UNREACHABLE: u8 = 3;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a provider's key, or any secret. It is asked for, or read from stdin
    Set {
        /// A provider, such as anthropic, or the name of a secret
        name: String,
        /// Take it from this environment variable
        #[arg(long, value_name = "VARIABLE")]
        from_env: Option<String>,
    },
    /// List what is stored, and where
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Show where each provider's key would come from
    Status {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Try a provider's key. Exits 0 if valid, 1 if rejected, 2 if unset, 3 if unreachable
    Test {
        /// The provider's name
        provider: String,
    },
    /// Remove what is stored under a name
    Remove {
        /// The name, as `auth list` shows it
        name: String,
    },
}

pub async fn run(state: &State, command: Option<Command>) -> Result<u8> {
    match command.unwrap_or(Command::List { json: false }) {
        Command::Set { name, from_env } => set(state, &name, from_env.as_deref())?,
        Command::List { json } => list(state, json)?,
        Command::Status { json } => status(state, json)?,
        Command::Test { provider } => return test(state, &provider).await,
        Command::Remove { name } => {
            auth::remove(state, &name)?;
            console::print(&format!("removed {name}"));
        }
    }
    Ok(0)
}

fn place(state: &State, storage: Storage) -> String {
    match storage {
        Storage::Keyring => "the OS keychain".into(),
        Storage::File => format!(
            "{}, as plain text that only you can read",
            credentials::path(state).display()
        ),
    }
}

fn set(state: &State, name: &str, from_env: Option<&str>) -> Result<()> {
    let name = auth::stored_name(name)?;
    let key = match from_env {
        Some(from) => Ok(variable(from).unwrap_or_default()),
        None if io::stdin().is_terminal() => {
            rpassword::prompt_password(format!("Key for {name}: "))
        }
        None => io::read_to_string(io::stdin().take(MAX_KEY + 1)),
    };
    let key = key.context(Code::KeyMissing, || "cannot read the key")?;
    let key = key.trim_start_matches('\u{feff}').trim();
    let storage = auth::store(state, &name, key)?;
    let ending = match key.get(key.len().saturating_sub(4)..) {
        Some(ending) if key.len() >= 8 => format!(" (…{ending})"),
        _ => String::new(),
    };
    console::print(&format!(
        "stored {name}{ending} in {}",
        place(state, storage)
    ));
    Ok(())
}

fn list(state: &State, json: bool) -> Result<()> {
    let stored = credentials::list(state)?;
    if json {
        console::print_json(&stored);
    } else if stored.is_empty() {
        console::print("nothing is stored; add a key with `agentnode auth set PROVIDER`");
    } else {
        for Listed {
            name,
            storage,
            stored_at,
        } in stored
        {
            console::print(&format!(
                "{name:14} {stored_at:.10}  {}",
                place(state, storage)
            ));
        }
    }
    Ok(())
}

fn sources_of(upstream: Upstream) -> String {
    let each = upstream.by_credential().into_iter();
    Vec::from_iter(each.map(|alone| alone.key_source().to_string())).join(", ")
}

fn status(state: &State, json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for provider in config::llm(state)?.providers.iter() {
        let (source, error) = match credentials::key_for(state, provider) {
            Ok(_) if provider.cloud.is_some() => {
                (Upstream::load(state, provider).ok().map(sources_of), None)
            }
            Ok(key) => (key.map(|key| key.source.to_string()), None),
            Err(error) => (None, Some(error.message)),
        };
        if json {
            rows.push(json!({
                "provider": provider.name,
                "source": source,
                "needs_key": !provider.key_optional,
                "error": error,
            }));
        } else {
            let missing = if provider.key_optional {
                "needs no key"
            } else if provider.cloud.is_some() {
                "not set up"
            } else {
                "no key"
            };
            let said = source.or(error).unwrap_or(missing.into());
            console::print(&format!("{:14} {said}", provider.name));
        }
    }
    if json {
        console::print_json(&rows);
    }
    Ok(())
}

async fn test(state: &State, name: &str) -> Result<u8> {
    let upstream = config::llm(state)?
        .providers
        .named(name)
        .and_then(|provider| Upstream::load(state, provider));
    let Some(upstream) = console::reported(upstream) else {
        return Ok(UNSET);
    };
    let mut status = 0;
    for alone in upstream.by_credential() {
        status = status.max(test_credential(name, &alone).await);
    }
    Ok(status)
}

async fn test_credential(name: &str, upstream: &Upstream) -> u8 {
    if console::reported(upstream.sign_in().await).is_none() {
        return FAILED;
    }
    let source = upstream.key_source();
    let (status, words) = match auth::try_key(upstream).await {
        Verdict::Valid => (0, format!("the key from {source} is valid")),
        Verdict::Rejected => (FAILED, format!("the key from {source} was rejected")),
        Verdict::Unknown(why) => (UNREACHABLE, why),
    };
    console::print(&format!("{name}: {words}"));
    status
}
