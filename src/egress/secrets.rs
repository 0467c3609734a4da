//! Swaps placeholders for the real values, on the way out and in authentication headers alone.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::error::{Code, Error, Result};
use crate::net::mask::Mask;
use crate::policy::network::Permit;
use crate::policy::{Name, Secret, Source};
use crate::state::{State, credentials, variable};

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
    value: String,
}

impl Secrets {
    pub fn load(state: &State, grants: &BTreeMap<String, Secret>) -> Result<Self> {
        let held = grants.iter().map(|(name, grant)| {
            let placeholder = format!("agentnode-placeholder-{}", Name::random());
            let value = read(state, name, grant)?;
            Ok(Held {
                name: name.clone(),
                grant: grant.clone(),
                placeholder,
                value,
            })
        });
        held.collect::<Result<_>>().map(Self)
    }

    pub fn placeholders(&self) -> impl Iterator<Item = (String, String)> {
        self.0
            .iter()
            .map(|secret| (secret.name.clone(), secret.placeholder.clone()))
    }

    pub fn found_in(&self, bytes: &[u8]) -> Option<&str> {
        self.0
            .iter()
            .find(|secret| Mask::new([secret.value.as_str()]).finds(bytes))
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

    /// Only for a request that goes over verified TLS. Returns the mask for its reply.
    pub fn attach(&self, permit: &Permit, headers: &mut HeaderMap) -> Mask {
        let swap = |text: &str| {
            self.held_for(permit).fold(text.to_owned(), |text, secret| {
                text.replace(&secret.placeholder, &secret.value)
            })
        };
        let mut forms: Vec<_> = self
            .0
            .iter()
            .flat_map(|secret| spellings(&secret.value))
            .collect();
        for (_, header) in headers
            .iter_mut()
            .filter(|(name, _)| is_authentication(name))
        {
            let Ok(sent) = header.to_str() else { continue };
            let swapped = match basic_login(sent).map(|login| (swap(&login), login)) {
                Some((real, login)) if real != login => {
                    format!("Basic {}", forms.push_mut(STANDARD.encode(real)))
                }
                _ => swap(sent),
            };
            if let Ok(mut swapped) = HeaderValue::from_str(&swapped) {
                swapped.set_sensitive(true);
                *header = swapped;
            }
        }
        Mask::new(forms.iter().map(String::as_str))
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

fn read(state: &State, name: &str, grant: &Secret) -> Result<String> {
    let stored = name.to_ascii_lowercase();
    let (value, places, fix) = match grant.from.as_ref().map(|source| &source.0) {
        Some(Source::Env(from)) => (
            variable(from),
            format!("{from} is not set"),
            format!("set {from} in this shell"),
        ),
        Some(Source::Store(from)) => (
            credentials::get(state, from)?,
            format!("the key store has no `{from}`"),
            format!("run `agentnode auth set {from}`"),
        ),
        None => {
            let value = variable(name)
                .map_or_else(|| credentials::get(state, &stored), |value| Ok(Some(value)))?;
            (
                value,
                format!("{name} is not set, and the key store has no `{stored}`"),
                format!("set {name}, or run `agentnode auth set {stored}`"),
            )
        }
    };
    let value = value.ok_or_else(|| {
        Error::new(
            Code::SecretMissing,
            format!("the secret {name} has no value: {places}"),
        )
        .fix(fix)
    })?;
    if value.len() > MAX_VALUE || value.contains(char::is_control) {
        return Err(Error::new(
            Code::SecretMissing,
            format!("the secret {name} can't go in a header"),
        )
        .fix("give it one line of up to 16 KiB"));
    }
    Ok(value)
}
