//! `agentnode trust`

use std::path::Path;

use super::console;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::gate::Trust;
use crate::package::keys::PublicKey;
use crate::package::trust::{TrustStore, TrustedKey};
use crate::state::{State, audit, files};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Trust what a publisher's key signs
    Add {
        /// The public key, or a file that holds it
        #[arg(allow_hyphen_values = true)]
        key: String,
        /// verified, trusted or curated
        #[arg(long, default_value = "verified")]
        level: String,
        /// Whose it is
        #[arg(long)]
        name: Option<String>,
    },
    /// List the keys and packages that you trust
    List {
        #[arg(long)]
        json: bool,
    },
    /// Forget a key, by its id or name; or your word on a package, by its name or hash
    Remove { what: String },
}

pub fn run(state: &State, command: Command) -> Result<u8> {
    let change = match command {
        Command::List { json } => return list(&TrustStore::load(state)?, json),
        Command::Add { key, level, name } => {
            let (public_key, level) = (read_key(&key)?, Trust::parse(&level)?);
            let id = public_key.id();
            TrustStore::update(state, |store| {
                Ok(store.keys.insert(
                    id.clone(),
                    TrustedKey {
                        public_key,
                        level,
                        name,
                    },
                ))
            })?;
            format!("what {id} signs is {level}")
        }
        Command::Remove { what } => {
            let unknown = || {
                Error::new(
                    Code::NotInstalled,
                    format!("nothing is trusted as `{what}`"),
                )
                .fix("see `agentnode trust list`")
            };
            TrustStore::update(state, |store| {
                store.forget(what.trim()).then_some(()).ok_or_else(unknown)
            })?;
            format!("forgot {what}")
        }
    };
    console::print(&change);
    let subject = audit::Subject::Package {
        slug: "-",
        tool: None,
        trust: None,
        source: "user",
        run: None,
    };
    audit::append(
        state,
        &audit::Record {
            event: "trust_change",
            subject,
            action: true.into(),
            reason: change,
            details: (),
        },
    )
    .map(|()| 0)
}

/// A signature's file has the key too.
fn read_key(typed: &str) -> Result<PublicKey> {
    PublicKey::parse(typed).or_else(|error| {
        let text = files::read_text(Path::new(typed))?.ok_or(error)?;
        PublicKey::parse(
            Json::parse(&text)
                .unwrap_or(Json::Null)
                .get("public_key")
                .as_str()
                .unwrap_or(&text),
        )
    })
}

fn list(store: &TrustStore, json: bool) -> Result<u8> {
    if json {
        console::print_json(
            &serde_json::json!({"keys": store.keys, "packages": store.packages, "signers": store.signers}),
        );
        return Ok(0);
    }
    let keys = store.keys.iter().map(|(id, key)| {
        format!(
            "key      {:10} {id}  {}",
            key.level,
            key.name.as_deref().unwrap_or_default()
        )
    });
    let packages = store.packages.iter().map(|(fingerprint, package)| {
        let by = package.registry.as_deref().unwrap_or("you");
        format!(
            "package  {:10} {}  {fingerprint}  by {by}",
            package.level, package.slug
        )
    });
    let signers = store
        .signers
        .iter()
        .map(|(slug, key)| format!("signer   {:10} {}  of {slug}", "", key.id()));
    let lines: Vec<_> = keys.chain(packages).chain(signers).collect();
    lines
        .iter()
        .for_each(|line| console::print(line.trim_end()));
    if lines.is_empty() {
        console::print("nothing is trusted yet");
    }
    Ok(0)
}
