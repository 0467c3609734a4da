//! `agentnode auth`

use std::io::{self, IsTerminal, Read};

use serde_json::json;

use super::{FAILED, console};
use crate::broker::Upstream;
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::credentials::{self, Listed, Storage};
use crate::state::{State, config, variable};

const MAX_KEY: u64 = 16 << 10;
/// The Python SDK's statuses for `auth test`.
const UNSET: u8 = 2;
const UNREACHABLE: u8 = 3;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a provider's key, or any secret. It is asked for, or read from stdin
    Set {
        name: String,
        /// Take it from this variable
        #[arg(long, value_name = "VARIABLE")]
        from_env: Option<String>,
    },
    /// List what is stored, and where
    List {
        #[arg(long)]
        json: bool,
    },
    /// Show where each provider's key would come from
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Try a provider's key. Exits 0 if valid, 1 if rejected, 2 if unset, 3 if unreachable
    Test { provider: String },
    /// Remove what is stored under a name
    Remove { name: String },
}

pub async fn run(state: &State, command: Option<Command>) -> Result<u8> {
    let stored_name = |typed: &str| Name::parse(&typed.trim().to_ascii_lowercase());
    match command.unwrap_or(Command::List { json: false }) {
        Command::Set { name, from_env } => {
            set(state, stored_name(&name)?.as_str(), from_env.as_deref())?
        }
        Command::List { json } => list(state, json)?,
        Command::Status { json } => status(state, json)?,
        Command::Test { provider } => return test(state, &provider).await,
        Command::Remove { name } if credentials::remove(state, stored_name(&name)?.as_str())? => {
            console::print(&format!("removed {name}"))
        }
        Command::Remove { name } => {
            return Err(
                Error::new(Code::KeyMissing, format!("nothing is stored as `{name}`"))
                    .fix("see `agentnode auth list`"),
            );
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
    let key = match from_env {
        Some(from) => Ok(variable(from).unwrap_or_default()),
        None if io::stdin().is_terminal() => {
            rpassword::prompt_password(format!("Key for {name}: "))
        }
        None => io::read_to_string(io::stdin().take(MAX_KEY + 1)),
    };
    let key = key.context(Code::KeyMissing, || "cannot read the key")?;
    let key = key.trim_start_matches('\u{feff}').trim();
    if key.is_empty() || key.len() as u64 > MAX_KEY || key.contains(char::is_control) {
        return Err(Error::new(
            Code::KeyMissing,
            "the key is empty, or is not one line of up to 16 KiB",
        )
        .fix("give the key alone; nothing was stored"));
    }
    let storage = credentials::set(state, name, &key.into())?;
    let ending = key
        .get(key.len().saturating_sub(4)..)
        .filter(|_| key.len() >= 8)
        .map_or(String::new(), |ending| format!(" (…{ending})"));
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

fn status(state: &State, json: bool) -> Result<()> {
    let providers = config::llm(state)?.providers;
    let rows = providers.iter().map(|provider| {
        let (source, error) = credentials::key_for(state, provider)
            .map_or_else(|error| (None, Some(error.message)), |key| (key.map(|key| key.source.to_string()), None));
        if !json {
            let missing = if provider.key_optional { "needs no key" } else { "no key" };
            console::print(&format!(
                "{:14} {}",
                provider.name,
                source.as_deref().or(error.as_deref()).unwrap_or(missing)
            ));
        }
        json!({"provider": provider.name, "source": source, "needs_key": !provider.key_optional, "error": error})
    });
    let rows: Vec<_> = rows.collect();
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
    let Ok(upstream) = upstream.inspect_err(console::report) else {
        return Ok(UNSET);
    };
    let (status, words) = match upstream.try_key().await {
        Ok(status) if status.is_success() => {
            (0, format!("the key from {} is valid", upstream.key_source))
        }
        // Google answers a bad key with 400.
        Ok(status) if matches!(status.as_u16(), 400 | 401 | 403) => (
            FAILED,
            format!("the key from {} was rejected", upstream.key_source),
        ),
        Ok(status) => (UNREACHABLE, format!("it answered {status}")),
        Err(cause) => (UNREACHABLE, format!("it can't be reached: {cause}")),
    };
    console::print(&format!("{name}: {words}"));
    Ok(status)
}
