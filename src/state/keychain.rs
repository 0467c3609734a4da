//! The OS keychain. Without the feature `keychain`, everything here is an error.

#[cfg(feature = "keychain")]
use secrecy::ExposeSecret;
use secrecy::SecretString;

use crate::error::{Code, Error, Result};

/// Time for a person to unlock the keychain.
#[cfg(feature = "keychain")]
const ANSWER_WITHIN: std::time::Duration = std::time::Duration::from_secs(30);

#[cfg(feature = "keychain")]
pub fn get(name: &str) -> Result<Option<SecretString>> {
    with_entry(name, |entry| entry.get_password().map(SecretString::from))
}

/// Returns whether the keychain took it.
#[cfg(feature = "keychain")]
pub fn set(name: &str, secret: SecretString) -> Result<bool> {
    let stored = with_entry(name, move |entry| {
        entry.set_password(secret.expose_secret())
    })?;
    Ok(stored.is_some())
}

#[cfg(feature = "keychain")]
pub fn delete(name: &str) -> Result<()> {
    with_entry(name, |entry| entry.delete_credential())?;
    Ok(())
}

/// `Ok(None)` if there is no such entry. The keychain's own error is dropped: some hold the secret.
#[cfg(feature = "keychain")]
fn with_entry<T: Send + 'static>(
    name: &str,
    action: impl FnOnce(keyring::Entry) -> keyring::Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let (sender, answer) = std::sync::mpsc::channel();
    let service = format!("agentnode:{name}");
    std::thread::spawn(move || {
        sender.send(keyring::Entry::new(&service, "token").and_then(action))
    });
    match answer.recv_timeout(ANSWER_WITHIN) {
        Ok(Ok(value)) => Ok(Some(value)),
        Ok(Err(keyring::Error::NoEntry)) => Ok(None),
        _ => Err(Error::new(
            Code::KeyMissing,
            format!("`{name}` is kept in the OS keychain, which is locked or doesn't answer"),
        )
        .fix("unlock it, or give the value in a variable")),
    }
}

#[cfg(not(feature = "keychain"))]
pub fn get(_: &str) -> Result<Option<SecretString>> {
    Err(missing())
}

#[cfg(not(feature = "keychain"))]
pub fn set(_: &str, _: SecretString) -> Result<bool> {
    Err(missing())
}

#[cfg(not(feature = "keychain"))]
pub fn delete(_: &str) -> Result<()> {
    Err(missing())
}

#[cfg(not(feature = "keychain"))]
fn missing() -> Error {
    Error::built_without(Code::KeyMissing, "keychain")
}
