//! The key store, shared with the Python SDK: the OS keychain, with `credentials.json` as its index
//! and as the fallback.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{State, files, variable};
use crate::error::{Code, Error, Result};
use crate::policy::Provider;

const VERSION: u32 = 1;
/// The places that a key may come from, besides a variable.
pub const DOTENV: &str = ".env in the state directory";
pub const STORE: &str = "the key store";
/// Time for a person to unlock the keychain.
const KEYCHAIN_WITHIN: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(default)]
    providers: Map<String, Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    Keyring,
    File,
}

pub fn path(state: &State) -> PathBuf {
    state.root().join("credentials.json")
}

fn load(state: &State) -> Result<Stored> {
    // The parser's words could quote a key.
    let stored = files::read_json(&path(state), VERSION).map_err(|error| Error {
        message: error.message.split('"').next().unwrap_or_default().into(),
        ..error
    })?;
    Ok(stored.unwrap_or(Stored {
        providers: Map::new(),
        rest: Map::from_iter([("version".into(), VERSION.into())]),
    }))
}

fn storage_of(entry: &Value) -> Storage {
    if entry["storage"] == "keyring" {
        Storage::Keyring
    } else {
        Storage::File
    }
}

/// `Ok(None)` if there is no such entry. The keychain's own error is dropped: some hold the secret.
fn in_keychain<T: Send + 'static>(
    name: &str,
    action: impl FnOnce(keyring::Entry) -> keyring::Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let (sender, answer) = std::sync::mpsc::channel();
    let service = format!("agentnode:{name}");
    std::thread::spawn(move || {
        sender.send(keyring::Entry::new(&service, "token").and_then(action))
    });
    match answer.recv_timeout(KEYCHAIN_WITHIN) {
        Ok(Ok(value)) => Ok(Some(value)),
        Ok(Err(keyring::Error::NoEntry)) => Ok(None),
        _ => Err(Error::new(
            Code::KeyMissing,
            format!("`{name}` is kept in the OS keychain, which is locked or doesn't answer"),
        )
        .fix("unlock it, or give the value in a variable")),
    }
}

pub fn get(state: &State, name: &str) -> Result<Option<String>> {
    let Some(entry) = load(state)?.providers.remove(name) else {
        return Ok(None);
    };
    let secret = match storage_of(&entry) {
        Storage::File => entry["access_token"].as_str().map(String::from),
        Storage::Keyring => in_keychain(name, |entry| entry.get_password())?,
    };
    Ok(secret
        .map(|secret| secret.trim().to_owned())
        .filter(|secret| !secret.is_empty()))
}

pub fn set(state: &State, name: &str, secret: &str) -> Result<Storage> {
    let _lock = state.lock("credentials")?;
    let mut stored = load(state)?;
    let copy = secret.to_owned();
    let in_keyring = matches!(
        in_keychain(name, move |entry| entry.set_password(&copy)),
        Ok(Some(()))
    );
    let storage = if in_keyring {
        Storage::Keyring
    } else {
        Storage::File
    };
    let mut entry = json!({"auth_type": "api_key", "scopes": [], "stored_at": super::now(), "storage": storage});
    if storage == Storage::File {
        entry["access_token"] = secret.into();
    }
    stored.providers.insert(name.into(), entry);
    files::write_json(&path(state), &stored).map(|()| storage)
}

/// Returns whether there was one.
pub fn remove(state: &State, name: &str) -> Result<bool> {
    let _lock = state.lock("credentials")?;
    let mut stored = load(state)?;
    let Some(entry) = stored.providers.shift_remove(name) else {
        return Ok(false);
    };
    if storage_of(&entry) == Storage::Keyring {
        in_keychain(name, |entry| entry.delete_credential())?;
    }
    files::write_json(&path(state), &stored).map(|()| true)
}

/// Each name, where it is kept, and since when.
pub fn list(state: &State) -> Result<Vec<(String, Storage, String)>> {
    let entries = load(state)?.providers.into_iter();
    Ok(entries
        .map(|(name, entry)| {
            (
                name,
                storage_of(&entry),
                entry["stored_at"].as_str().unwrap_or_default().into(),
            )
        })
        .collect())
}

/// A provider's key, and the name of the variable or the place that it came from.
pub fn key_for(state: &State, provider: &Provider) -> Result<Option<(String, String)>> {
    if let Some(found) = provider
        .secret_variables()
        .find_map(|name| Some((variable(name)?, name.to_owned())))
    {
        return Ok(Some(found));
    }
    match dotenv(state)?
        .into_iter()
        .find(|(name, _)| *name == provider.key_env)
    {
        Some((_, key)) => Ok(Some((key, DOTENV.into()))),
        None => Ok(get(state, &provider.name)?.map(|key| (key, STORE.into()))),
    }
}

/// The variables that have a value in the file from which the SDK fills unset ones.
pub fn dotenv(state: &State) -> Result<Vec<(String, String)>> {
    let text = files::read_text(&state.root().join(".env"))?.unwrap_or_default();
    let mut variables = Vec::new();
    for (name, value) in text
        .lines()
        .filter_map(|line| line.trim().trim_start_matches("export ").split_once('='))
    {
        let value = value.trim().trim_matches(['"', '\'']);
        if !value.is_empty() {
            variables.push((name.trim().into(), value.into()));
        }
    }
    Ok(variables)
}
