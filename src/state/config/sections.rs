//! The settings of providers, prices and engines.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{invalid, load};
use crate::error::Result;
use crate::policy::{Prices, ProviderSettings, Providers};
use crate::state::State;

/// The part of the file that the broker reads.
#[derive(Clone, Default)]
pub struct Llm {
    pub providers: Providers,
    pub prices: Prices,
    pub default_provider: String,
}

/// Where and how pods are made.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub storage_class: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<serde_json::Map<String, Value>>,
    /// A pod asks for all of its disk, for a cluster that lowers each limit to its request.
    pub reserve_disk: bool,
    /// For a node, or for room in the quota.
    pub wait_seconds: Option<std::num::NonZeroU16>,
}

pub fn llm(state: &State) -> Result<Llm> {
    parse_llm(&load(state)?).map_err(|cause| invalid(state, cause))
}

pub fn engine(state: &State) -> Result<Option<String>> {
    Option::deserialize(&load(state)?["engine"])
        .map_err(|cause| invalid(state, format!("engine: {cause}")))
}

pub fn kubernetes(state: &State) -> Result<Kubernetes> {
    parse_kubernetes(&load(state)?).map_err(|cause| invalid(state, cause))
}

pub(super) fn parse_kubernetes(config: &Value) -> Result<Kubernetes, String> {
    let settings = serde_path_to_error::deserialize::<_, Option<_>>(&config["kubernetes"]);
    settings
        .map(Option::unwrap_or_default)
        .map_err(|cause| format!("kubernetes.{cause}"))
}

pub(super) fn parse_llm(config: &Value) -> Result<Llm, String> {
    let providers =
        Option::<BTreeMap<String, ProviderSettings>>::deserialize(&config["llm"]["providers"]);
    let providers = providers
        .map_err(|_| "llm.providers has a value of the wrong type")?
        .unwrap_or_default();
    for (name, settings) in &providers {
        if settings
            .price_factor
            .is_some_and(|factor| !(0.01..=100.0).contains(&factor))
        {
            return Err(format!(
                "llm.providers.{name}.price_factor is not between 0.01 and 100"
            ));
        }
        // An id has its model's price, so it can be only one model.
        let mut models = BTreeMap::new();
        for (model, id) in &settings.model_ids {
            if let Some(other) = models.insert(id.trim(), model) {
                return Err(format!(
                    "llm.providers.{name}.model_ids gives one id to both {other} and {model}"
                ));
            }
        }
    }
    let prices = Option::<Prices>::deserialize(&config["llm"]["prices"])
        .map_err(|cause| format!("llm.prices: {cause}"))?
        .unwrap_or_default();
    let default_provider = config["llm"]["default_provider"]
        .as_str()
        .unwrap_or_default()
        .into();
    match prices.0.iter().find(|(_, price)| !price.is_valid()) {
        Some((model, _)) => Err(format!("a price of {model} is negative")),
        None => Ok(Llm {
            providers: Providers::with(&providers),
            prices,
            default_provider,
        }),
    }
}
