//! A provider's real address and key. This is the only place that holds the key.

use std::time::Duration;

use hyper::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue};
use hyper::{Method, StatusCode};
use url::Url;

use super::{dialect, headers};
use crate::error::{Code, Error, Result, causes};
use crate::net::{self, mask::Mask};
use crate::policy::{Dialect, Provider};
use crate::state::{State, credentials, variable};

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
/// How Anthropic's subscription tokens start, and the flag that they need.
const OAUTH: (&str, &str) = ("sk-ant-oat", "oauth-2025-04-20");

pub struct Upstream {
    pub(super) provider: Provider,
    pub(super) mask: Mask,
    /// Where the key came from, in words.
    pub key_source: String,
    base: Url,
    /// Empty for a local server that needs none.
    key: String,
    client: reqwest::Client,
}

impl Upstream {
    pub fn load(state: &State, provider: &Provider) -> Result<Self> {
        let found = credentials::key_for(state, provider)?.or_else(|| {
            provider
                .key_optional
                .then(|| (String::new(), "none needed".into()))
        });
        let (key, source) = found.ok_or_else(|| {
            Error::new(
                Code::KeyMissing,
                format!("there is no key for {}", provider.name),
            )
            .fix(format!(
                "run `agentnode auth set {}`, or set {}; it stays on the host",
                provider.name, provider.key_env
            ))
        })?;
        Self::with_key(provider, &key, &source)
    }

    /// Never falls back on this machine's keys, which may be another customer's.
    pub fn given(provider: &Provider, key: Option<&String>) -> Result<Self> {
        let key = key
            .map(String::as_str)
            .filter(|key| !key.is_empty())
            .or(provider.key_optional.then_some(""));
        let missing = || {
            Error::new(
                Code::KeyMissing,
                format!("no key was given for {}", provider.name),
            )
            .fix("give it with `Turn::key`")
        };
        Self::with_key(provider, key.ok_or_else(missing)?, "`Turn::key`")
    }

    fn with_key(provider: &Provider, key: &str, source: &str) -> Result<Self> {
        Self::new(
            provider,
            &variable(&provider.base_url_env).unwrap_or(provider.base_url.clone()),
            key,
            source,
        )
    }

    pub fn new(provider: &Provider, base_url: &str, key: &str, source: &str) -> Result<Self> {
        if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            let cause = format!(
                "the key in {source} holds a space, a line break or a character that no key has"
            );
            return Err(Error::new(Code::KeyMissing, cause).fix("set it to the key alone"));
        }
        let base = parse_base(provider, base_url)?;
        Ok(Self {
            provider: provider.clone(),
            mask: Mask::new([key]),
            key_source: source.into(),
            client: net::http_client(&base)?,
            base,
            key: key.into(),
        })
    }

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
        for (key, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes())
            .filter(|(key, _)| QUERY_KEYS.contains(&key.as_ref()))
        {
            url.query_pairs_mut().append_pair(&key, &value);
        }
        let mut headers = headers::for_provider(from_agent);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let is_oauth = self.provider.dialect == Dialect::Anthropic
            && (self.key.starts_with(OAUTH.0) || self.key_source.contains("OAUTH"));
        if is_oauth {
            let flags: Vec<_> = headers
                .get_all("anthropic-beta")
                .iter()
                .filter_map(|flags| flags.to_str().ok())
                .chain([OAUTH.1])
                .collect();
            HeaderValue::from_str(&flags.join(","))
                .ok()
                .map(|flags| headers.insert("anthropic-beta", flags));
        }
        let (name, prefix) = match self.provider.dialect {
            Dialect::Anthropic
                if !is_oauth && !self.provider.token_env.contains(&self.key_source) =>
            {
                ("x-api-key", "")
            }
            Dialect::Gemini if !path.contains("/openai/") => ("x-goog-api-key", ""),
            _ => ("authorization", "Bearer "),
        };
        if let Some(mut credential) = HeaderValue::from_str(&format!("{prefix}{}", self.key))
            .ok()
            .filter(|_| !self.key.is_empty())
        {
            credential.set_sensitive(true);
            headers.insert(name, credential);
        }
        self.client.request(method.clone(), url).headers(headers)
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
        let is_stored = key_source == "the key store";
        let fix = if is_stored {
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
