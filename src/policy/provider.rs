//! Model providers: those of `policies/providers.toml`, and the user's own.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::text;

/// What the agent holds in place of a key. Claude Code remembers a key by its last 20 characters.
pub const PLACEHOLDER_KEY: &str = "agentnode-brokered-0";
const FIRST_CUSTOM_PORT: u16 = 29_200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Anthropic,
    OpenAi,
    Gemini,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    #[serde(skip)]
    pub name: String,
    pub dialect: Dialect,
    pub base_url: String,
    pub key_env: String,
    #[serde(default)]
    pub token_env: Vec<String>,
    pub base_url_env: String,
    #[serde(default)]
    also_url_env: Vec<String>,
    pub default_model: String,
    port: u16,
    pub path: String,
    #[serde(default)]
    pub local: bool,
    #[serde(skip)]
    pub key_optional: bool,
    /// Fields of a request that the broker doesn't know, and that the user vouches for. Commas
    /// separate them.
    #[serde(skip)]
    extra_fields: String,
}

/// An entry of `llm.providers` in `config.json`: a new OpenAI-compatible provider, or changes to
/// one of ours.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ProviderSettings {
    base_url: Option<String>,
    api_key_env: Option<String>,
    requires_key: Option<bool>,
    default_model: Option<String>,
    model: Option<String>,
    extra_fields: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Providers(Vec<Provider>);

impl Default for Providers {
    fn default() -> Self {
        let table: BTreeMap<String, Provider> =
            toml::from_str(include_str!("../../policies/providers.toml"))
                .expect("built in, and tested");
        Self(
            table
                .into_iter()
                .map(|(name, provider)| Provider {
                    name,
                    key_optional: provider.local,
                    ..provider
                })
                .collect(),
        )
    }
}

impl Providers {
    pub fn with(settings: &BTreeMap<String, ProviderSettings>) -> Self {
        let mut all = Self::default().0;
        for ((name, settings), port) in settings.iter().zip(FIRST_CUSTOM_PORT..u16::MAX) {
            let name = name.trim().to_ascii_lowercase();
            if settings.base_url.is_some() && all.iter().all(|provider| provider.name != name) {
                all.push(Provider::compatible(&name, port));
            }
            let Some(provider) = all.iter_mut().find(|provider| provider.name == name) else {
                continue;
            };
            provider.change(settings);
        }
        Self(all)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Provider> {
        self.0.iter()
    }

    pub fn named(&self, name: &str) -> Result<&Provider> {
        self.iter()
            .find(|provider| provider.name.eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                Error::usage(
                    format!("there is no provider `{name}`"),
                    text::suggest(name, self.iter().map(|provider| provider.name.as_str())),
                )
            })
    }
}

impl Provider {
    fn compatible(name: &str, port: u16) -> Self {
        let prefix = name
            .to_ascii_uppercase()
            .replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        Self {
            name: name.into(),
            dialect: Dialect::OpenAi,
            base_url: String::new(),
            key_env: format!("{prefix}_API_KEY"),
            token_env: Vec::new(),
            base_url_env: format!("{prefix}_BASE_URL"),
            also_url_env: Vec::new(),
            default_model: String::new(),
            port,
            path: "/v1".into(),
            local: false,
            key_optional: false,
            extra_fields: String::new(),
        }
    }

    fn change(&mut self, settings: &ProviderSettings) {
        if let Some(url) = &settings.base_url {
            self.base_url = url.trim().into();
        }
        if let Some(variable) = &settings.api_key_env {
            self.key_env = variable.trim().into();
        }
        if let Some(model) = settings.default_model.as_ref().or(settings.model.as_ref()) {
            self.default_model = model.trim().into();
        }
        if let Some(required) = settings.requires_key {
            self.key_optional = !required;
        }
        self.extra_fields = settings.extra_fields.clone().unwrap_or_default();
    }

    pub fn extra_fields(&self) -> impl Iterator<Item = &str> {
        self.extra_fields
            .split(',')
            .map(str::trim)
            .filter(|field| !field.is_empty())
    }

    /// Where the guest serves this provider.
    pub fn address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, self.port)
    }

    pub fn brokered_url(&self) -> String {
        format!("http://{}{}", self.address(), self.path)
    }

    /// The variables that send this provider's SDKs to the broker of `served_by`.
    pub fn placeholders(&self, served_by: &Self) -> Vec<(String, String)> {
        let urls = self
            .also_url_env
            .iter()
            .chain([&self.base_url_env])
            .map(|name| (name.clone(), served_by.brokered_url()));
        urls.chain([(self.key_env.clone(), PLACEHOLDER_KEY.to_owned())])
            .collect()
    }

    /// In the order in which they are tried.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        [&self.key_env]
            .into_iter()
            .chain(&self.token_env)
            .map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_provider_has_a_port_of_its_own() {
        let own = serde_json::from_str(
            r#"{"Mine": {"base_url": "https://a.test"}, "ollama": {"base_url": "https://b.test"}}"#,
        )
        .unwrap();
        let providers = Providers::with(&own);
        assert_eq!(
            providers
                .iter()
                .map(|provider| provider.port)
                .collect::<std::collections::BTreeSet<_>>()
                .len(),
            9
        );
        assert_eq!(providers.named("mine").unwrap().key_env, "MINE_API_KEY");
    }
}
