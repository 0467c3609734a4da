//! Swaps placeholders for the real values, on the way out and in authentication headers alone.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use crate::error::{Code, Error, Result};
use crate::net::mask::Mask;
use crate::policy::network::Permit;
use crate::policy::{Name, Secret, Source};
use crate::state::{State, credentials, secret_variable};

const MAX_VALUE: usize = 16 << 10;
/// `Authorization`, `X-Api-Key`, `Private-Token` and their like. Other headers get stored and
/// shown.
const AUTHENTICATION_WORDS: [&str; 4] = ["auth", "token", "key", "secret"];
/// These have such a word, and are kept or echoed by servers.
const NOT_AUTHENTICATION: [&str; 4] = ["idempotency", "author-", "encryption", "websocket"];

pub struct Secrets(Vec<Held>);

struct Held {
    name: String,
    grant: Secret,
    placeholder: String,
    value: SecretString,
}

impl Secrets {
    /// Puts the secrets that are for this host into a request, which must go over verified TLS.
    /// Returns the mask for its reply.
    pub fn add_to_request(&self, permit: &Permit, headers: &mut HeaderMap) -> Mask {
        let mut to_mask = self.all_spellings();
        for (name, header) in headers.iter_mut() {
            if !is_authentication(name) {
                continue;
            }
            let Ok(sent) = header.to_str() else { continue };
            let mut swapped = self.swap_placeholders(permit, sent);
            if let Some(login) = basic_login(sent) {
                let real = self.swap_placeholders(permit, &login);
                if real != login {
                    let encoded = STANDARD.encode(real);
                    swapped = format!("Basic {encoded}");
                    to_mask.push(encoded);
                }
            }
            if let Ok(mut swapped) = HeaderValue::from_str(&swapped) {
                swapped.set_sensitive(true);
                *header = swapped;
            }
        }
        Mask::new(to_mask.iter().map(String::as_str))
    }

    fn all_spellings(&self) -> Vec<String> {
        let values = self.0.iter().map(|secret| secret.value.expose_secret());
        values.flat_map(spellings).collect()
    }

    pub fn mask(&self) -> Mask {
        Mask::new(self.all_spellings().iter().map(String::as_str))
    }

    fn swap_placeholders(&self, permit: &Permit, text: &str) -> String {
        let mut text = text.to_owned();
        for secret in self.held_for(permit) {
            text = text.replace(&secret.placeholder, secret.value.expose_secret());
        }
        text
    }

    pub fn load(state: &State, grants: &BTreeMap<String, Secret>) -> Result<Self> {
        let mut held = Vec::new();
        for (name, grant) in grants {
            held.push(Held {
                name: name.clone(),
                grant: grant.clone(),
                placeholder: format!("agentnode-placeholder-{}", Name::random()),
                value: read(state, name, grant)?,
            });
        }
        Ok(Self(held))
    }

    pub fn placeholders(&self) -> impl Iterator<Item = (String, String)> {
        self.0
            .iter()
            .map(|secret| (secret.name.clone(), secret.placeholder.clone()))
    }

    pub fn found_in(&self, bytes: &[u8]) -> Option<&str> {
        self.0
            .iter()
            .find(|secret| Mask::new([secret.value.expose_secret()]).finds(bytes))
            .map(|secret| secret.name.as_str())
    }

    fn held_for(&self, permit: &Permit) -> impl Iterator<Item = &Held> {
        self.0
            .iter()
            .filter(|secret| secret.grant.is_for(permit.host(), permit.port()))
    }

    pub fn any_for(&self, permit: &Permit) -> bool {
        self.held_for(permit).next().is_some()
    }
}

fn is_authentication(name: &HeaderName) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| name.as_str().contains(word));
    has(&AUTHENTICATION_WORDS) && !has(&NOT_AUTHENTICATION)
}

fn basic_login(header: &str) -> Option<String> {
    let (_, encoded) = header
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()
}

/// Finds these secrets however a server is likely to echo them.
#[cfg(feature = "packages")]
pub fn mask_of<'a>(secrets: impl Iterator<Item = &'a str>) -> Mask {
    let all: Vec<_> = secrets.flat_map(spellings).collect();
    Mask::new(all.iter().map(String::as_str))
}

/// The ways in which a server is likely to echo a value.
fn spellings(value: &str) -> std::collections::BTreeSet<String> {
    let json = serde_json::Value::from(value).to_string();
    let json = &json[1..json.len() - 1];
    let form: String = url::form_urlencoded::byte_serialize(value.as_bytes()).collect();
    let percent = form.replace('+', "%20");
    // Within a Basic login the value may start at any of three offsets of a base64 group.
    let whole_groups = |skip: usize| {
        value
            .as_bytes()
            .get(skip..)
            .map(|rest| STANDARD.encode(&rest[..rest.len() / 3 * 3]))
    };
    let plain = [
        value.into(),
        json.into(),
        json.replace('/', "\\/"),
        percent.replace("%2F", "/"),
        percent,
        form,
    ];
    plain
        .into_iter()
        .chain((0..3).filter_map(whole_groups))
        .collect()
}

fn read(state: &State, name: &str, grant: &Secret) -> Result<SecretString> {
    let source = grant.from.as_ref().map(|source| &source.0);
    let found = match source {
        Some(Source::Env(from)) => secret_variable(from),
        Some(Source::Store(from)) => credentials::get(state, from)?,
        None => credentials::variable_or_stored(state, name)?,
    };
    let Some(secret) = found else {
        return Err(missing(name, source));
    };
    let value = secret.expose_secret();
    if value.len() > MAX_VALUE || value.contains(char::is_control) {
        let cause = format!("the secret {name} can't go in a header");
        return Err(Error::new(Code::SecretMissing, cause).fix("give it one line of up to 16 KiB"));
    }
    Ok(secret)
}

fn missing(name: &str, source: Option<&Source>) -> Error {
    let stored = name.to_ascii_lowercase();
    let (places, fix) = match source {
        Some(Source::Env(from)) => (
            format!("{from} is not set"),
            format!("set {from} in this shell"),
        ),
        Some(Source::Store(from)) => (
            format!("the key store has no `{from}`"),
            format!("run `agentnode auth set {from}`"),
        ),
        None => (
            format!("{name} is not set, and the key store has no `{stored}`"),
            format!("set {name}, or run `agentnode auth set {stored}`"),
        ),
    };
    let cause = format!("the secret {name} has no value: {places}");
    Error::new(Code::SecretMissing, cause).fix(fix)
}
