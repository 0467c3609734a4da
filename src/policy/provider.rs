//! Model providers: those of `policies/providers.toml`, and the user's own.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::Deserialize;

use super::cloud::Cloud;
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

impl Dialect {
    /// The provider whose API it is.
    pub fn maker(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::OpenAi => "openai",
            Self::Gemini => "gemini",
        }
    }

    /// Where a cloud's broker serves it, since that has one port for all.
    pub fn path_at_cloud(self) -> &'static str {
        match self {
            Self::Anthropic => "/anthropic",
            Self::OpenAi => "/openai/v1",
            Self::Gemini => "/gemini",
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    #[serde(skip)]
    pub name: String,
    pub cloud: Option<Cloud>,
    pub dialect: Dialect,
    #[serde(default)]
    also_speaks: Vec<Dialect>,
    #[serde(default)]
    pub base_url: String,
    pub key_env: String,
    #[serde(default)]
    pub token_env: Vec<String>,
    #[serde(default)]
    secret_env: Vec<String>,
    #[serde(default)]
    pub base_url_env: String,
    #[serde(default)]
    also_url_env: Vec<String>,
    pub default_model: String,
    port: u16,
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub local: bool,
    #[serde(skip)]
    pub key_optional: bool,
    /// Fields of a request that the broker doesn't know, and that the user vouches for. Commas
    /// separate them.
    #[serde(skip)]
    extra_fields: String,
    /// The user's own id at a cloud for each of some models, such as a deployment's name.
    #[serde(skip)]
    pub model_ids: BTreeMap<String, String>,
    /// What the user says that the price table must be multiplied by.
    #[serde(skip)]
    pub price_factor: Option<f64>,
    /// A cloud's metadata service may be asked for this machine's own credentials.
    #[serde(skip)]
    pub machine_identity: bool,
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
    #[serde(default)]
    pub model_ids: BTreeMap<String, String>,
    pub price_factor: Option<f64>,
    #[serde(default)]
    machine_identity: bool,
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
            // A server of the user's own keeps its name, even if that is a cloud's.
            if settings.base_url.is_some() {
                all.retain(|provider| provider.name != name || provider.cloud.is_none());
            }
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

    /// Without the clouds that aren't granted. Their credentials and hosts serve much besides
    /// models, so other turns may be given them.
    pub fn for_turn(mut self, granted: &BTreeSet<String>) -> Self {
        self.0
            .retain(|provider| provider.cloud.is_none() || granted.contains(&provider.name));
        self
    }

    /// The granted cloud that serves this provider's models. One whose main dialect it is comes first.
    pub fn cloud_for(&self, maker: &str, granted: &BTreeSet<String>) -> Option<&Provider> {
        self.iter()
            .filter(|provider| provider.cloud.is_some() && granted.contains(&provider.name))
            .filter(|cloud| cloud.dialects().any(|dialect| dialect.maker() == maker))
            .min_by_key(|cloud| cloud.dialect.maker() != maker)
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
            cloud: None,
            dialect: Dialect::OpenAi,
            also_speaks: Vec::new(),
            base_url: String::new(),
            key_env: format!("{prefix}_API_KEY"),
            token_env: Vec::new(),
            secret_env: Vec::new(),
            base_url_env: format!("{prefix}_BASE_URL"),
            also_url_env: Vec::new(),
            default_model: String::new(),
            port,
            path: "/v1".into(),
            env: BTreeMap::new(),
            local: false,
            key_optional: false,
            extra_fields: String::new(),
            model_ids: BTreeMap::new(),
            price_factor: None,
            machine_identity: false,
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
        for (model, id) in &settings.model_ids {
            self.model_ids.insert(model.trim().into(), id.trim().into());
        }
        self.price_factor = settings.price_factor;
        self.machine_identity = settings.machine_identity;
    }

    pub fn dialects(&self) -> impl Iterator<Item = Dialect> {
        [self.dialect]
            .into_iter()
            .chain(self.also_speaks.iter().copied())
    }

    /// The dialect to call a model in, when the caller is ours and speaks them all.
    pub fn dialect_of(&self, model: &str) -> Dialect {
        let name = self.makers_name(model);
        let guess = match name.split('-').next() {
            Some("claude") => Dialect::Anthropic,
            Some("gemini") => Dialect::Gemini,
            _ => Dialect::OpenAi,
        };
        self.dialects()
            .find(|spoken| *spoken == guess)
            .unwrap_or(self.dialect)
    }

    /// What the model's maker calls it, which the price table goes by.
    pub fn makers_name(&self, model: &str) -> String {
        let Some(cloud) = self.cloud else {
            return model.into();
        };
        // A name that the user gave an id stays a name, even if it is another model's id too.
        if !self.model_ids.contains_key(model)
            && let Some((name, _)) = self.model_ids.iter().find(|(_, id)| *id == model)
        {
            return name.clone();
        }
        cloud.makers_name(model)
    }

    /// This maker, as the container sees it when a cloud serves its models.
    pub fn at_cloud(&self, cloud: &Self) -> Self {
        Self {
            port: cloud.port,
            path: self.dialect.path_at_cloud().into(),
            ..self.clone()
        }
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
        if self.base_url_env.is_empty() {
            return Vec::new();
        }
        let urls = self
            .also_url_env
            .iter()
            .chain([&self.base_url_env])
            .map(|name| (name.clone(), served_by.brokered_url()));
        urls.chain([(self.key_env.clone(), PLACEHOLDER_KEY.to_owned())])
            .collect()
    }

    /// All that hold a credential of this provider.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.key_variables()
            .chain(self.secret_env.iter().map(String::as_str))
    }

    /// In the order in which they are tried.
    pub fn key_variables(&self) -> impl Iterator<Item = &str> {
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
                .collect::<BTreeSet<_>>()
                .len(),
            12
        );
        assert_eq!(providers.named("mine").unwrap().key_env, "MINE_API_KEY");
    }

    #[test]
    fn a_server_of_the_users_own_may_have_a_clouds_name() {
        let own = serde_json::from_str(r#"{"Azure": {"base_url": "https://a.test"}}"#).unwrap();
        let providers = Providers::with(&own);
        let azure = providers.named("azure").unwrap();
        assert_eq!((azure.cloud, &*azure.key_env), (None, "AZURE_API_KEY"));
        let granted = ["azure".to_owned()].into();
        assert!(providers.cloud_for("openai", &granted).is_none());
    }

    #[test]
    fn of_several_clouds_each_serves_its_main_dialect() {
        let providers = Providers::default();
        let granted = ["azure", "vertex", "openrouter"].map(String::from).into();
        let serving = ["anthropic", "openai", "gemini", "mistral"]
            .map(|maker| providers.cloud_for(maker, &granted))
            .map(|cloud| cloud.map_or("", |cloud| &cloud.name));
        assert_eq!(serving, ["vertex", "azure", "vertex", ""]);
    }
}
