//! Model providers, from `policies/providers.toml`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::LazyLock;

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::text;

/// What the agent holds in place of a key. Claude Code remembers a key by its last 20 characters.
pub const PLACEHOLDER_KEY: &str = "agentnode-brokered-0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Anthropic,
    OpenAi,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    #[serde(skip)]
    pub name: String,
    pub dialect: Dialect,
    pub base_url: String,
    pub key_env: String,
    pub base_url_env: String,
    #[serde(default)]
    also_url_env: Vec<String>,
    #[serde(default)]
    also_secret_env: Vec<String>,
    port: u16,
    pub path: String,
}

static BUILT_IN: LazyLock<Vec<Provider>> = LazyLock::new(|| {
    let table: BTreeMap<String, Provider> =
        toml::from_str(include_str!("../../policies/providers.toml")).expect("built in, and tested");
    table.into_iter().map(|(name, provider)| Provider { name, ..provider }).collect()
});

impl Provider {
    pub fn all() -> &'static [Self] {
        &BUILT_IN
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        Self::all().iter().find(|it| it.name.eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let known = Self::all().iter().map(|provider| provider.name.as_str());
            Error::usage(format!("there is no provider `{name}`"), text::suggest(name, known))
        })
    }

    /// Where the guest serves this provider.
    pub fn address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, self.port)
    }

    pub fn brokered_url(&self) -> String {
        format!("http://{}{}", self.address(), self.path)
    }

    /// The variables that send this provider's SDKs to the broker.
    pub fn placeholders(&self) -> impl Iterator<Item = (String, String)> {
        let urls = self.also_url_env.iter().chain([&self.base_url_env]);
        urls.map(|name| (name.clone(), self.brokered_url())).chain([(self.key_env.clone(), PLACEHOLDER_KEY.to_owned())])
    }

    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.also_secret_env.iter().chain([&self.key_env]).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_provider_has_a_port_of_its_own() {
        let ports: std::collections::BTreeSet<_> = Provider::all().iter().map(|it| it.port).collect();
        assert_eq!(ports.len(), Provider::all().len());
    }
}
