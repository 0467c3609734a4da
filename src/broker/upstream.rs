//! A provider's real address, and the making of each request that goes there.

use std::time::Duration;

use hyper::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue};
use hyper::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::key::ProviderKey;
use super::{dialect, headers};
use crate::error::{Code, Error, Result, causes};
use crate::net::{self, mask::Mask};
use crate::policy::Provider;
use crate::state::credentials::{self, Key, KeySource};
use crate::state::{State, variable};

/// Google's API would take any field of the body from the query too.
const QUERY_KEYS: [&str; 8] = [
    "beta",
    "alt",
    "limit",
    "after",
    "after_id",
    "before_id",
    "pageSize",
    "pageToken",
];

pub struct Upstream {
    pub(super) provider: Provider,
    pub(super) mask: Mask,
    pub key_source: KeySource,
    base: Url,
    key: ProviderKey,
    client: reqwest::Client,
}

impl Upstream {
    /// `path` is a route's, so the request stays beneath the base URL whatever the agent wrote.
    pub(super) fn request(
        &self,
        method: &Method,
        path: &str,
        query: Option<&str>,
        from_agent: &HeaderMap,
    ) -> reqwest::RequestBuilder {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            if QUERY_KEYS.contains(&name.as_ref()) {
                url.query_pairs_mut().append_pair(&name, &value);
            }
        }
        let mut headers = headers::for_provider(from_agent);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.key.add_to_request(&mut headers, path);
        self.client.request(method.clone(), url).headers(headers)
    }

    pub fn load(state: &State, provider: &Provider) -> Result<Self> {
        let name = &provider.name;
        match credentials::key_for(state, provider)? {
            Some(key) => Self::with_key(provider, key),
            None if provider.key_optional => Self::with_key(provider, Key::default()),
            None => Err(
                Error::new(Code::KeyMissing, format!("there is no key for {name}")).fix(format!(
                    "run `agentnode auth set {name}`, or set {}; it stays on the host",
                    provider.key_env
                )),
            ),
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
        Self::with_key(provider, Key { value, source })
    }

    fn with_key(provider: &Provider, key: Key) -> Result<Self> {
        let base_url = variable(&provider.base_url_env).unwrap_or(provider.base_url.clone());
        Self::new(provider, &base_url, key)
    }

    pub fn new(provider: &Provider, base_url: &str, key: Key) -> Result<Self> {
        let key_source = key.source.clone();
        let key = ProviderKey::new(provider, key)?;
        let base = parse_base(provider, base_url)?;
        Ok(Self {
            provider: provider.clone(),
            mask: key.mask(),
            key_source,
            client: net::http_client(&base)?,
            base,
            key,
        })
    }

    /// What to tell the user when the provider turns the key down.
    pub(super) fn key_rejected(&self) -> String {
        let Self {
            provider,
            key_source,
            ..
        } = self;
        let name = &provider.name;
        let store = format!("run `agentnode auth set {name}`");
        if self.key.is_empty() {
            return format!("{name} wants a key, and none is set; {store}");
        }
        let fix = if *key_source == KeySource::Store {
            store
        } else {
            format!("correct it there, or remove it and {store}")
        };
        format!("{name} rejected the key from {key_source}; {fix}")
    }

    /// Tries the key on a route that costs nothing. The error is why the provider can't be reached.
    pub async fn try_key(&self) -> Result<StatusCode, String> {
        // OpenRouter lists its models to anyone.
        let path = if self.provider.name == "openrouter" {
            "/key"
        } else {
            dialect::listing_path(self.provider.dialect)
        };
        let version = HeaderMap::from_iter([(
            hyper::header::HeaderName::from_static("anthropic-version"),
            HeaderValue::from_static("2023-06-01"),
        )]);
        let sent = self
            .request(&Method::GET, path, None, &version)
            .timeout(Duration::from_secs(20))
            .send()
            .await;
        sent.map(|reply| reply.status())
            .map_err(|error| causes(&error.without_url()))
    }
}

/// The messages never quote the URL, which may hold a token.
fn parse_base(provider: &Provider, text: &str) -> Result<Url> {
    let invalid = |cause: &str| {
        Error::new(
            Code::ConfigInvalid,
            format!("{} {cause}", provider.base_url_env),
        )
        .fix(format!(
            "set it to a URL such as {}, or unset it",
            provider.base_url
        ))
    };
    let url = Url::parse(text).map_err(|cause| invalid(&format!("is not a URL: {cause}")))?;
    match url.scheme() {
        _ if !url.username().is_empty() || url.password().is_some() => {
            Err(invalid("holds a user name or password"))
        }
        "https" => Ok(url),
        "http" if net::is_loopback(&url) => Ok(url),
        "http" => Err(invalid(
            "would send the key unencrypted: plain HTTP goes only to loopback",
        )),
        _ => Err(invalid("does not start with https://")),
    }
}
