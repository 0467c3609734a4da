//! A provider as the host reaches it: an endpoint for each dialect that it speaks.

use std::time::Duration;

use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::cloud::{self, Credentials};
use super::dialect;
use super::endpoint::{Address, Credential, Endpoint};
use super::key::ProviderKey;
use super::request::Asked;
use crate::error::{Code, Error, Result};
use crate::net::mask::Mask;
use crate::policy::{Dialect, Provider};
use crate::state::credentials::{self, Key, KeySource};
use crate::state::{State, switched_on, variable};

const TRY_WITHIN: Duration = Duration::from_secs(20);
/// Claude Code's switches for the clouds. They choose nothing here, but show what the user meant.
const CLOUD_SWITCHES: [(&str, &str); 4] = [
    ("CLAUDE_CODE_USE_BEDROCK", "bedrock"),
    ("CLAUDE_CODE_USE_MANTLE", "bedrock"),
    ("CLAUDE_CODE_USE_VERTEX", "vertex"),
    ("CLAUDE_CODE_USE_FOUNDRY", "azure"),
];

pub struct Upstream {
    pub(super) provider: Provider,
    /// Never empty. The first is the one that the turn can't do without.
    endpoints: Vec<Endpoint>,
    /// Why each of a cloud's other dialects can't be served.
    lacking: Vec<(Dialect, Error)>,
}

impl Upstream {
    pub fn load(state: &State, provider: &Provider) -> Result<Self> {
        if provider.cloud.is_some() {
            return Self::at_cloud(provider, &Credentials::OfHost(state));
        }
        match credentials::key_for(state, provider)? {
            Some(key) => Self::with_key(provider, key),
            None if provider.key_optional => Self::with_key(provider, Key::default()),
            None => Err(no_key(provider)),
        }
    }

    /// Never falls back on this machine's keys, which may be another customer's.
    pub fn given(provider: &Provider, key: Option<&SecretString>) -> Result<Self> {
        let value = key.cloned().unwrap_or_default();
        if value.expose_secret().is_empty() && !provider.key_optional {
            let cause = format!("no key was given for {}", provider.name);
            return Err(Error::new(Code::KeyMissing, cause).fix("give it with `Turn::key`"));
        }
        let source = KeySource::Given;
        match provider.cloud {
            Some(_) => Self::at_cloud(provider, &Credentials::Given(Key { value, source })),
            None => Self::with_key(provider, Key { value, source }),
        }
    }

    fn with_key(provider: &Provider, key: Key) -> Result<Self> {
        let base_url = variable(&provider.base_url_env).unwrap_or(provider.base_url.clone());
        Self::new(provider, &base_url, key)
    }

    pub fn new(provider: &Provider, base_url: &str, key: Key) -> Result<Self> {
        let address = Address {
            url: base_url.into(),
            variable: provider.base_url_env.clone(),
        };
        let source = key.source.clone();
        let credential = (Credential::Key(ProviderKey::new(provider, key)?), source);
        let endpoint = Endpoint::new(provider, provider.dialect, address, credential, None)?;
        Ok(Self {
            provider: provider.clone(),
            endpoints: vec![endpoint],
            lacking: Vec::new(),
        })
    }

    fn at_cloud(provider: &Provider, credentials: &Credentials<'_>) -> Result<Self> {
        let mut endpoints = Vec::new();
        let mut lacking = Vec::new();
        for (dialect, endpoint) in cloud::endpoints(provider, credentials) {
            match endpoint {
                Ok(endpoint) => endpoints.push(endpoint),
                Err(error) => lacking.push((dialect, error)),
            }
        }
        if endpoints.is_empty() {
            // One that lacks only its credentials is the one that the user has begun to set up.
            lacking.sort_by_key(|(_, error)| error.code != Code::KeyMissing);
            return Err(lacking.swap_remove(0).1);
        }
        Ok(Self {
            provider: provider.clone(),
            endpoints,
            lacking,
        })
    }

    /// For the dialect that the turn's agent speaks.
    pub fn require(&mut self, dialect: Dialect) -> Result<()> {
        self.endpoint(dialect)?;
        self.endpoints
            .sort_by_key(|endpoint| endpoint.dialect != dialect);
        Ok(())
    }

    /// One for each credential, since Azure's two APIs have keys of their own.
    pub fn by_credential(mut self) -> Vec<Self> {
        self.endpoints
            .dedup_by_key(|endpoint| endpoint.key_source.clone());
        let alone = |endpoint| Self {
            provider: self.provider.clone(),
            endpoints: vec![endpoint],
            lacking: Vec::new(),
        };
        self.endpoints.into_iter().map(alone).collect()
    }

    pub(super) fn endpoint(&self, dialect: Dialect) -> Result<&Endpoint> {
        if let Some((_, why)) = self.lacking.iter().find(|(lacks, _)| *lacks == dialect) {
            return Err(why.clone());
        }
        let mut endpoints = self.endpoints.iter();
        Ok(endpoints
            .find(|endpoint| endpoint.dialect == dialect)
            .unwrap_or(self.main()))
    }

    fn main(&self) -> &Endpoint {
        &self.endpoints[0]
    }

    pub fn key_source(&self) -> KeySource {
        self.main().key_source.clone()
    }

    pub fn is_cloud(&self) -> bool {
        self.provider.cloud.is_some()
    }

    pub(super) fn mask(&self) -> Mask {
        Mask::joined(self.endpoints.iter().map(Endpoint::mask))
    }

    pub async fn sign_in(&self) -> Result<()> {
        self.main().sign_in().await
    }

    /// Tries the key on a route that costs nothing. The error is why the provider can't be reached.
    pub async fn try_key(&self) -> Result<StatusCode, String> {
        let endpoint = self.main();
        let version = HeaderMap::from_iter([(
            hyper::header::HeaderName::from_static("anthropic-version"),
            HeaderValue::from_static("2023-06-01"),
        )]);
        let mut asked = Asked {
            method: &Method::GET,
            path: dialect::listing_path(endpoint.dialect),
            query: None,
            headers: &version,
            model: "",
        };
        let mut body = Value::Null;
        if self.provider.name == "openrouter" {
            // It lists its models to anyone.
            asked.path = "/key";
        } else if self.is_cloud() && endpoint.dialect == Dialect::Anthropic {
            // No cloud lists Anthropic's models.
            asked.method = &Method::POST;
            asked.path = "/v1/messages/count_tokens";
            asked.model = match self.provider.dialect_of(&self.provider.default_model) {
                Dialect::Anthropic => &self.provider.default_model,
                _ => "claude-haiku-5-5",
            };
            body = json!({"model": asked.model, "messages": [{"role": "user", "content": "hi"}]});
        }
        let trying = async {
            let request = endpoint.prepare(asked, body)?;
            endpoint.send(request, &Default::default()).await
        };
        match tokio::time::timeout(TRY_WITHIN, trying).await {
            Ok(Ok(answer)) => Ok(answer.reply.status()),
            Ok(Err(refusal)) => {
                let said = format!("cannot reach {}: ", self.provider.name);
                Err(refusal.message.trim_start_matches(&said).into())
            }
            Err(_) => Err("it gave no answer in 20 s".into()),
        }
    }
}

fn no_key(provider: &Provider) -> Error {
    let name = &provider.name;
    let error = Error::new(Code::KeyMissing, format!("there is no key for {name}"));
    for (switch, cloud) in CLOUD_SWITCHES {
        if name == "anthropic" && switched_on(switch) {
            return error.fix(format!("{switch} is set, so add `--provider {cloud}`"));
        }
    }
    error.fix(format!(
        "run `agentnode auth set {name}`, or set {}; it stays on the host",
        provider.key_env
    ))
}
