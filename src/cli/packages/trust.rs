//! `agentnode trust`

use crate::app::packages::trust;
use crate::cli::console;
use crate::error::Result;
use crate::package::trust::TrustStore;
use crate::state::State;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Trust what a publisher's key signs
    Add {
        /// The public key, or a file that holds it
        #[arg(allow_hyphen_values = true)]
        key: String,
        /// How far to trust it: verified, trusted or curated
        #[arg(long, default_value = "verified")]
        level: String,
        /// A name for the key, such as its publisher's
        #[arg(long)]
        name: Option<String>,
    },
    /// List the keys and packages that you trust
    List {
        /// Print the answer as JSON
        #[arg(long)]
        json: bool,
    },
    /// Forget a key, by its id or name; or your word on a package, by its name or hash
    Remove {
        /// The key or the package, as `trust list` shows it
        what: String,
    },
}

pub fn run(state: &State, command: Command) -> Result<u8> {
    match command {
        Command::List { json } => list(&TrustStore::load(state)?, json),
        Command::Add { key, level, name } => {
            trust::add_key(state, &key, &level, name, console::print)?
        }
        Command::Remove { what } => trust::forget(state, &what, console::print)?,
    }
    Ok(0)
}

fn list(store: &TrustStore, json: bool) {
    if json {
        console::print_json(&serde_json::json!({
            "keys": store.keys,
            "packages": store.packages,
            "signers": store.signers,
        }));
        return;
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
    for line in &lines {
        console::print(line.trim_end());
    }
    if lines.is_empty() {
        console::print("nothing is trusted yet");
    }
}
