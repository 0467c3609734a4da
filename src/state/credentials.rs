//! The key store, shared with the Python SDK: the OS keychain, with `credentials.json` as its index
//! and as the fallback.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::{State, files};
use crate::error::{Code, Error, Result};

const FILE: &str = "credentials.json";
const VERSION: u32 = 1;
/// Time for a person to unlock the keychain.
const KEYCHAIN_WITHIN: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Stored {
    #[serde(default)]
    providers: BTreeMap<String, serde_json::Value>,
}

pub fn get(state: &State, name: &str) -> Result<Option<String>> {
    let stored: Option<Stored> = files::read_json(&state.root().join(FILE), VERSION)?;
    let Some(entry) = stored.and_then(|mut stored| stored.providers.remove(name)) else { return Ok(None) };
    if entry["storage"] != "keyring" {
        return Ok(entry["access_token"]
            .as_str()
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty()));
    }
    let (sender, answer) = std::sync::mpsc::channel();
    let service = format!("agentnode:{name}");
    std::thread::spawn(move || {
        sender.send(keyring::Entry::new(&service, "token").and_then(|entry| entry.get_password()))
    });
    // The keychain's own error is not shown: some hold the secret's bytes.
    match answer.recv_timeout(KEYCHAIN_WITHIN) {
        Ok(Ok(secret)) => Ok(Some(secret)),
        Ok(Err(keyring::Error::NoEntry)) => Ok(None),
        _ => Err(Error::new(
            Code::KeyMissing,
            format!("`{name}` is kept in the OS keychain, which is locked or doesn't answer"),
        )
        .fix("unlock it, or give the value in a variable")),
    }
}
