//! Keeps providers' keys out of what a turn is handed: its variables, its arguments and its prompt.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use secrecy::{ExposeSecret, SecretString};

use crate::error::{Error, Result};
use crate::net::mask::Mask;
use crate::policy::Providers;
use crate::state::State;
use crate::state::credentials::{self, KeySource, Listed, Storage};

/// A shorter key, such as a local server's `x`, turns up in harmless values.
const SHORTEST_RECOGNISED_KEY: usize = 8;
/// No provider issues a shorter one, so `NODE_ENV=production` needn't wait for the keychain to be unlocked.
const SHORTEST_KEYCHAIN_KEY: usize = 16;

/// A shorter one, such as `postgres`, is a word that files and messages have too.
const SHORTEST_LIKELY_SECRET: usize = 10;
const ENDINGS_OF_SECRETS: [&str; 7] = [
    "KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "_PASS", "_PAT",
];

/// Every place counts, even one whose key another hides.
pub struct Keys<'a> {
    state: &'a State,
    providers: &'a Providers,
    /// What an embedding program gave, by provider.
    given: &'a BTreeMap<String, SecretString>,
}

struct Key {
    provider: String,
    place: String,
    value: SecretString,
}

impl Key {
    fn is_in(&self, text: &OsStr) -> bool {
        let key = self.value.expose_secret();
        key.len() >= SHORTEST_RECOGNISED_KEY
            && memchr::memmem::find(text.as_encoded_bytes(), key.as_bytes()).is_some()
    }
}

fn refusal(what: &str, provider: &str, place: &str) -> Error {
    Error::usage(
        format!("{what} would put a provider's key ({place}) into the container"),
        format!(
            "use `--provider {provider}`: the command gets a placeholder, and the key stays here"
        ),
    )
}

/// All of a variable's value, or the password of its URL.
fn likely_secret(name: &str, value: &str) -> Option<String> {
    let name = name.to_ascii_uppercase();
    let secret = if ENDINGS_OF_SECRETS
        .iter()
        .any(|ending| name.ends_with(ending))
    {
        value.to_owned()
    } else {
        url::Url::parse(value).ok()?.password()?.to_owned()
    };
    Some(secret).filter(|secret| secret.len() >= SHORTEST_LIKELY_SECRET)
}

pub fn refuse_secret(variable: &str, secret: &str) -> Error {
    Error::usage(
        format!("passing the variable {variable} would put the secret {secret} into the container"),
        format!("leave it out: the turn gets a placeholder in ${secret}"),
    )
}

impl<'a> Keys<'a> {
    pub fn new(
        state: &'a State,
        providers: &'a Providers,
        given: &'a BTreeMap<String, SecretString>,
    ) -> Self {
        Self {
            state,
            providers,
            given,
        }
    }

    /// The value of `--env NAME`: the one given, or else the host's.
    pub fn passed_variable(&self, name: &str, given: Option<OsString>) -> Result<OsString> {
        let option = format!("`--env {name}`");
        for provider in self.providers.iter() {
            if let Some(variable) = provider
                .key_variables()
                .find(|variable| variable.eq_ignore_ascii_case(name))
            {
                return Err(refusal(&option, &provider.name, variable));
            }
        }
        let Some(value) = given.or_else(|| std::env::var_os(name)) else {
            let cause = format!("{option} names a variable that is not set");
            return Err(Error::usage(
                cause,
                format!("set it, or write `--env {name}=VALUE`"),
            ));
        };
        if value.len() < SHORTEST_RECOGNISED_KEY {
            return Ok(value);
        }
        let unchecked = |error: Error| Error {
            message: format!("{option} can't be checked for keys: {error}"),
            ..error
        };
        let mut keys = self.in_memory();
        keys.extend(self.in_dotenv().map_err(unchecked)?);
        keys.extend(self.in_store(Storage::File).map_err(unchecked)?);
        if value.len() >= SHORTEST_KEYCHAIN_KEY {
            keys.extend(self.in_store(Storage::Keyring).map_err(unchecked)?);
        }
        match keys.iter().find(|key| key.is_in(&value)) {
            Some(key) => Err(refusal(&option, &key.provider, &key.place)),
            None => Ok(value),
        }
    }

    /// Every turn has words, so they are compared only with keys that are at hand: a locked keychain, or a damaged
    /// store, must not stop turns that use no key.
    pub fn refuse_in_words<'w>(&self, words: impl IntoIterator<Item = &'w OsString>) -> Result<()> {
        let keys = self.at_hand();
        for word in words {
            if let Some(key) = keys.iter().find(|key| key.is_in(word)) {
                return Err(refusal(
                    "the command or the prompt",
                    &key.provider,
                    &key.place,
                ));
            }
        }
        Ok(())
    }

    /// Finds the keys that are at hand, and the values of those variables that look like secrets.
    pub fn mask<'v>(
        &self,
        variables: impl IntoIterator<Item = (&'v String, &'v OsString)>,
    ) -> Mask {
        let keys = self.at_hand();
        let mut values =
            Vec::from_iter(keys.iter().map(|key| key.value.expose_secret().to_owned()));
        for (name, value) in variables {
            values.extend(likely_secret(name, &value.to_string_lossy()));
        }
        Mask::new(values.iter().map(String::as_str))
    }

    fn at_hand(&self) -> Vec<Key> {
        let mut keys = self.in_memory();
        keys.extend(self.in_dotenv().unwrap_or_default());
        keys.extend(self.in_store(Storage::File).unwrap_or_default());
        keys
    }

    fn in_memory(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        for (provider, value) in self.given {
            keys.push(Key {
                provider: provider.clone(),
                place: "given to the turn".into(),
                value: value.clone(),
            });
        }
        for provider in self.providers.iter() {
            for name in provider.secret_variables() {
                if let Some(value) = crate::state::secret_variable(name) {
                    keys.push(Key {
                        provider: provider.name.clone(),
                        place: name.into(),
                        value,
                    });
                }
            }
        }
        keys
    }

    fn in_dotenv(&self) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for (name, value) in credentials::dotenv(self.state)? {
            if let Some(provider) = self
                .providers
                .iter()
                .find(|provider| provider.secret_variables().any(|known| known == name))
            {
                keys.push(Key {
                    provider: provider.name.clone(),
                    place: KeySource::Dotenv.to_string(),
                    value,
                });
            }
        }
        Ok(keys)
    }

    fn in_store(&self, wanted: Storage) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for Listed { name, storage, .. } in credentials::list(self.state)? {
            if storage == wanted
                && self.providers.iter().any(|provider| provider.name == name)
                && let Some(value) = credentials::get(self.state, &name)?
            {
                keys.push(Key {
                    provider: name,
                    place: KeySource::Store.to_string(),
                    value,
                });
            }
        }
        Ok(keys)
    }
}
