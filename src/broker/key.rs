//! Where a provider's key is added to a request. No other code of the broker can read the key.

use hyper::header::{HeaderMap, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use crate::error::{Code, Error, Result};
use crate::net::mask::Mask;
use crate::policy::{Dialect, Provider};
use crate::state::credentials::{Key, KeySource};

/// How Anthropic's subscription tokens start, and the flag that they need.
const OAUTH_PREFIX: &str = "sk-ant-oat";
const OAUTH_FLAG: &str = "oauth-2025-04-20";

pub struct ProviderKey {
    value: SecretString,
    scheme: Scheme,
}

/// How a provider is shown the key.
#[derive(Clone, Copy, PartialEq)]
pub enum Scheme {
    /// A local server needs no key.
    None,
    Bearer,
    AnthropicApiKey,
    AnthropicOauth,
    #[cfg_attr(not(feature = "clouds"), expect(dead_code))]
    AzureApiKey,
    GoogleApiKey,
}

impl ProviderKey {
    /// Adds the key to the headers of a request for `path`. Only `Endpoint::prepare` calls this,
    /// and that is sent only to the provider's own address.
    pub fn add_to_request(&self, headers: &mut HeaderMap, path: &str) {
        let (name, prefix) = match self.scheme {
            Scheme::None => return,
            Scheme::AnthropicApiKey => ("x-api-key", ""),
            Scheme::AzureApiKey => ("api-key", ""),
            // Google's routes in OpenAI's format take the key as OpenAI does.
            Scheme::GoogleApiKey if !path.contains("/openai/") => ("x-goog-api-key", ""),
            Scheme::Bearer | Scheme::AnthropicOauth | Scheme::GoogleApiKey => {
                ("authorization", "Bearer ")
            }
        };
        if self.scheme == Scheme::AnthropicOauth {
            add_oauth_flag(headers);
        }
        let credential = format!("{prefix}{}", self.value.expose_secret());
        if let Ok(mut credential) = HeaderValue::from_str(&credential) {
            credential.set_sensitive(true);
            headers.insert(name, credential);
        }
    }

    pub fn new(provider: &Provider, key: Key) -> Result<Self> {
        let scheme = Scheme::of(provider, key.value.expose_secret(), &key.source);
        Self::sent_as(scheme, key)
    }

    pub fn sent_as(scheme: Scheme, key: Key) -> Result<Self> {
        let value = key.value.expose_secret();
        if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
            let source = key.source;
            let cause = format!(
                "the key in {source} holds a space, a line break or a character that no key has"
            );
            return Err(Error::new(Code::KeyMissing, cause).fix("set it to the key alone"));
        }
        Ok(Self {
            scheme: if value.is_empty() {
                Scheme::None
            } else {
                scheme
            },
            value: key.value,
        })
    }

    /// What keeps this key out of a reply.
    pub fn mask(&self) -> Mask {
        Mask::new([self.value.expose_secret()])
    }

    pub fn is_empty(&self) -> bool {
        self.scheme == Scheme::None
    }
}

impl Scheme {
    fn of(provider: &Provider, key: &str, source: &KeySource) -> Self {
        match (provider.dialect, source) {
            (Dialect::OpenAi, _) => Self::Bearer,
            (Dialect::Gemini, _) => Self::GoogleApiKey,
            (Dialect::Anthropic, _) if key.starts_with(OAUTH_PREFIX) => Self::AnthropicOauth,
            // As Claude Code does, this goes by the variable that the user put a token in.
            (Dialect::Anthropic, KeySource::Variable(name)) if name.contains("OAUTH") => {
                Self::AnthropicOauth
            }
            (Dialect::Anthropic, KeySource::Variable(name))
                if provider.token_env.contains(name) =>
            {
                Self::Bearer
            }
            (Dialect::Anthropic, _) => Self::AnthropicApiKey,
        }
    }
}

fn add_oauth_flag(headers: &mut HeaderMap) {
    let sent = headers.get_all("anthropic-beta").iter();
    let mut flags: Vec<_> = sent.filter_map(|flags| flags.to_str().ok()).collect();
    flags.push(OAUTH_FLAG);
    if let Ok(flags) = HeaderValue::from_str(&flags.join(",")) {
        headers.insert("anthropic-beta", flags);
    }
}
