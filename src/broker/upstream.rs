//! A provider's real address and key. This is the only place that holds the key.

use bytes::Bytes;
use hyper::header::{ACCEPT_ENCODING, HeaderValue};
use hyper::http::request::Parts;
use url::Url;

use super::{dialect, headers};
use crate::error::{Code, Error, Result};
use crate::net::{self, mask::Mask};
use crate::policy::Provider;
use crate::state::variable;

pub struct Upstream {
    pub(super) provider: Provider,
    pub(super) mask: Mask,
    base: Url,
    credential: HeaderValue,
    client: reqwest::Client,
}

impl Upstream {
    pub fn from_environment(provider: &Provider) -> Result<Self> {
        let key = variable(&provider.key_env).ok_or_else(|| {
            Error::new(Code::KeyMissing, format!("there is no key for {}", provider.name))
                .fix(format!("set {} in this shell; it stays on the host", provider.key_env))
        })?;
        Self::new(provider, &variable(&provider.base_url_env).unwrap_or(provider.base_url.clone()), &key)
    }

    pub fn new(provider: &Provider, base_url: &str, key: &str) -> Result<Self> {
        let (_, prefix) = dialect::key_header(provider.dialect);
        let credential = HeaderValue::from_str(&format!("{prefix}{key}")).ok();
        let mut credential =
            credential.filter(|_| key.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
                let cause = format!("{} holds a space, a line break or a character that no key has", provider.key_env);
                Error::new(Code::KeyMissing, cause).fix("set it to the key alone")
            })?;
        credential.set_sensitive(true);
        let base = parse_base(provider, base_url)?;
        Ok(Self {
            provider: provider.clone(),
            mask: Mask::new([key]),
            client: net::http_client(&base)?,
            base,
            credential,
        })
    }

    /// `path` is a route's, so the request stays beneath the base URL whatever the agent wrote.
    pub(super) async fn send(&self, head: &Parts, path: &str, body: Bytes) -> reqwest::Result<reqwest::Response> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path().trim_end_matches('/')));
        let query: Vec<_> = self.base.query().into_iter().chain(head.uri.query()).collect();
        url.set_query(Some(query.join("&")).filter(|query| !query.is_empty()).as_deref());

        let mut headers = headers::for_provider(&head.headers);
        headers.insert(dialect::key_header(self.provider.dialect).0, self.credential.clone());
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.client.request(head.method.clone(), url).headers(headers).body(body).send().await
    }
}

/// The messages never quote the URL, which may hold a token.
fn parse_base(provider: &Provider, text: &str) -> Result<Url> {
    let invalid = |cause: &str| {
        Error::new(Code::ConfigInvalid, format!("{} {cause}", provider.base_url_env))
            .fix(format!("set it to a URL such as {}, or unset it", provider.base_url))
    };
    let url = Url::parse(text).map_err(|cause| invalid(&format!("is not a URL: {cause}")))?;
    match url.scheme() {
        _ if !url.username().is_empty() || url.password().is_some() => Err(invalid("holds a user name or password")),
        "https" => Ok(url),
        "http" if net::is_loopback(&url) => Ok(url),
        "http" => Err(invalid("would send the key unencrypted: plain HTTP goes only to loopback")),
        _ => Err(invalid("does not start with https://")),
    }
}
