//! Amazon Bedrock, Google Vertex and Azure. The agent speaks the API of the model's maker, and the
//! host lays each call out as the cloud wants it, after the gate has passed it.
//!
//! It trusts the host's variables and the clouds' own files. A model's name is the agent's word.
//! Start reading at `endpoint`. Each cloud's file has its addresses and its layout, and `login/`
//! has the credentials that run out.

mod azure;
mod bedrock;
mod event_stream;
mod login;
mod parts;
mod place;
mod vertex;
mod vertex_embeddings;

use super::endpoint::{Credential, Endpoint};
use super::key::{ProviderKey, Scheme};
use crate::error::Result;
use crate::policy::{Cloud, Dialect, Provider};
use crate::state::credentials::{self, Key, KeySource};
use crate::state::{State, secret_variable, switched_on};
use login::Logins;
use place::Place;

/// A bearer token for a gateway that holds the cloud's credentials itself.
const GATEWAY_TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";

pub enum Credentials<'a> {
    OfHost(&'a State),
    /// By a program that embeds us, so nothing of this machine's may be used.
    Given(Key),
}

/// One for each dialect. A user need not have set them all up.
pub fn endpoints(
    provider: &Provider,
    credentials: &Credentials<'_>,
) -> Vec<(Dialect, Result<Endpoint>)> {
    let mut logins = Logins::new(provider.machine_identity);
    let mut endpoints = Vec::new();
    for (dialect, place) in places(provider) {
        let endpoint = place.and_then(|place| endpoint(provider, place, credentials, &mut logins));
        endpoints.push((dialect, endpoint));
    }
    endpoints
}

/// Where its calls go, which a turn must reach through the broker alone.
pub fn urls(provider: &Provider) -> Vec<String> {
    let places = places(provider).into_iter();
    places
        .filter_map(|(_, place)| Some(place.ok()?.address.url))
        .collect()
}

/// What the cloud is sent for each of a dialect's models. `None` if that dialect isn't set up.
pub fn model_ids(provider: &Provider, dialect: Dialect) -> Option<impl Fn(&str) -> String> {
    let (_, place) = places(provider)
        .into_iter()
        .find(|(of, _)| *of == dialect)?;
    let layout = place.ok()?.layout;
    Some(move |model: &str| layout.id_to_send(provider, model))
}

fn places(provider: &Provider) -> Vec<(Dialect, Result<Place>)> {
    let place = match provider.cloud {
        Some(Cloud::Bedrock) => bedrock::place,
        Some(Cloud::Vertex) => vertex::place,
        Some(Cloud::Azure) => azure::place,
        None => return Vec::new(),
    };
    provider
        .dialects()
        .map(|dialect| (dialect, place(dialect)))
        .collect()
}

fn endpoint(
    provider: &Provider,
    place: Place,
    credentials: &Credentials<'_>,
    logins: &mut Logins,
) -> Result<Endpoint> {
    let key = match credentials {
        Credentials::Given(key) => Some(key.clone()),
        Credentials::OfHost(state) => key_of_host(state, provider, &place)?,
    };
    let credential = match key {
        Some(key) => {
            let source = key.source.clone();
            let is_token = matches!(&source, KeySource::Variable(name) if name.ends_with("_TOKEN"));
            let scheme = if is_token {
                Scheme::Bearer
            } else {
                place.key_scheme
            };
            (Credential::Key(ProviderKey::sent_as(scheme, key)?), source)
        }
        None => {
            let (signer, words) = logins.signer(&place.login)?;
            (Credential::Login(signer), KeySource::Login(words))
        }
    };
    Endpoint::new(
        provider,
        place.dialect,
        place.address,
        credential,
        Some(place.layout),
    )
}

/// `None` if the cloud's own login is to be used.
fn key_of_host(state: &State, provider: &Provider, place: &Place) -> Result<Option<Key>> {
    let is_elsewhere = crate::state::variable(&place.address.variable).is_some();
    if is_elsewhere && place.skip_variable.is_some_and(switched_on) {
        let token = secret_variable(GATEWAY_TOKEN).map(|value| Key {
            value,
            source: KeySource::Variable(GATEWAY_TOKEN.into()),
        });
        return Ok(Some(token.unwrap_or_default()));
    }
    let mut variables = match place.key_variables {
        Some(variables) => variables.to_vec(),
        None => provider.key_variables().collect(),
    };
    // The setting `api_key_env` may have named another.
    if provider.dialect == place.dialect && !variables.contains(&provider.key_env.as_str()) {
        variables.insert(0, &provider.key_env);
    }
    let key = credentials::key_among(state, provider, &variables)?;
    Ok(key.or(provider.key_optional.then(Key::default)))
}
