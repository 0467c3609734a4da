//! The key store, shared with the Python SDK: the OS keychain, with `credentials.json` as its index
//! and as the fallback.

use std::fmt;
use std::path::PathBuf;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{State, files, keychain, secret_variable};
use crate::error::{Error, Result};
use crate::policy::Provider;

const VERSION: u32 = 1;

/// A provider's key. The default is the lack of one, for a server that needs none.
#[derive(Clone, Default)]
pub struct Key {
    pub value: SecretString,
    pub source: KeySource,
}

#[derive(Clone, Default, PartialEq)]
pub enum KeySource {
    /// The host's variable of this name.
    Variable(String),
    Dotenv,
    Store,
    /// A program that embeds us gave it.
    Given,
    /// A cloud's own way of signing in, in these words.
    #[cfg(feature = "clouds")]
    Login(String),
    #[default]
    NotNeeded,
}

impl fmt::Display for KeySource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Variable(name) => name,
            Self::Dotenv => ".env in the state directory",
            Self::Store => "the key store",
            #[cfg(feature = "clouds")]
            Self::Login(words) => words,
            Self::Given => "`Turn::key`",
            Self::NotNeeded => "none needed",
        })
    }
}

/// What the index says of a stored secret.
#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    pub storage: Storage,
    pub stored_at: String,
}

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

pub fn get(state: &State, name: &str) -> Result<Option<SecretString>> {
    let Some(entry) = load(state)?.providers.remove(name) else {
        return Ok(None);
    };
    let stored = match storage_of(&entry) {
        Storage::File => entry["access_token"].as_str().map(SecretString::from),
        Storage::Keyring => keychain::get(name)?,
    };
    match stored.unwrap_or_default().expose_secret().trim() {
        "" => Ok(None),
        secret => Ok(Some(secret.into())),
    }
}

/// A secret of a turn or a package, from the variable `name` or else from the store.
pub fn variable_or_stored(state: &State, name: &str) -> Result<Option<SecretString>> {
    match secret_variable(name) {
        Some(secret) => Ok(Some(secret)),
        None => get(state, &name.to_ascii_lowercase()),
    }
}

pub fn set(state: &State, name: &str, secret: &SecretString) -> Result<Storage> {
    let _lock = state.lock("credentials")?;
    let mut stored = load(state)?;
    let storage = match keychain::set(name, secret.clone()) {
        Ok(true) => Storage::Keyring,
        Ok(false) | Err(_) => Storage::File,
    };
    let mut entry = json!({"auth_type": "api_key", "scopes": [], "stored_at": super::now(), "storage": storage});
    if storage == Storage::File {
        entry["access_token"] = secret.expose_secret().into();
    }
    stored.providers.insert(name.into(), entry);
    files::write_json(&path(state), &stored)?;
    Ok(storage)
}

/// Returns whether there was one.
pub fn remove(state: &State, name: &str) -> Result<bool> {
    let _lock = state.lock("credentials")?;
    let mut stored = load(state)?;
    let Some(entry) = stored.providers.shift_remove(name) else {
        return Ok(false);
    };
    if storage_of(&entry) == Storage::Keyring {
        keychain::delete(name)?;
    }
    files::write_json(&path(state), &stored)?;
    Ok(true)
}

pub fn list(state: &State) -> Result<Vec<Listed>> {
    let entries = load(state)?.providers.into_iter();
    let listed = entries.map(|(name, entry)| Listed {
        name,
        storage: storage_of(&entry),
        stored_at: entry["stored_at"].as_str().unwrap_or_default().into(),
    });
    Ok(listed.collect())
}

/// Looks in the host's variables, then in `.env`, then in the store.
pub fn key_for(state: &State, provider: &Provider) -> Result<Option<Key>> {
    key_among(state, provider, &Vec::from_iter(provider.key_variables()))
}

/// As `key_for`, with these variables.
pub fn key_among(state: &State, provider: &Provider, variables: &[&str]) -> Result<Option<Key>> {
    for &name in variables {
        if let Some(value) = secret_variable(name) {
            let source = KeySource::Variable(name.into());
            return Ok(Some(Key { value, source }));
        }
    }
    for (name, value) in dotenv(state)? {
        if name == provider.key_env && variables.contains(&name.as_str()) {
            let source = KeySource::Dotenv;
            return Ok(Some(Key { value, source }));
        }
    }
    let source = KeySource::Store;
    Ok(get(state, &provider.name)?.map(|value| Key { value, source }))
}

/// The variables that have a value in the file from which the SDK fills unset ones.
pub fn dotenv(state: &State) -> Result<Vec<(String, SecretString)>> {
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
