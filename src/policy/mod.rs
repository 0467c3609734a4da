//! What a turn is granted: parsing, merging and deciding, and the built-in data. It does no I/O.
//!
//! It trusts the user's files and options, and no name or request that a turn supplies. A policy
//! is written as a [`Layer`] (`layer.rs`). Layers are stacked (`stack.rs`), resolved into a
//! [`Policy`] (`resolve.rs`), and held under the user's ceiling (`ceiling.rs`), which gives a
//! [`Granted`]. Start reading at `granted.rs`. `network/` decides each connection.

mod agent;
mod boundary;
mod breakers;
mod ceiling;
mod cloud;
mod connectors;
mod copying;
mod environment;
mod file;
mod granted;
mod history;
mod image;
mod layer;
mod learn;
mod limits;
mod model;
mod name;
pub mod network;
mod preset;
mod price;
mod provider;
mod render;
mod resolve;
mod secret;
mod service;
mod serving;
mod setup;
mod share;
mod stack;
#[cfg(test)]
pub mod tests;
mod trigger;
mod value;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;
use sha2::{Digest, Sha256};

pub use agent::{Agent, Carried, SettingsFile};
pub use boundary::{Boundary, EngineLimit};
pub use breakers::Breakers;
pub use cloud::{Cloud, split_date};
pub use connectors::{HandOffs, Level, Ruling, Situation};
pub use copying::{Copying, FileIn, FileOut, PathPattern, in_container};
pub use environment::Environment;
pub use file::{built_in, built_in_names, parse, schema};
pub use granted::{Ceiling, Granted};
pub use history::History;
pub use image::{ImageChoice, Pin, PullTarget, shipped_pin};
pub use layer::{Layer, LimitsLayer, NetworkLayer, WorkspaceLayer};
pub use learn::learn;
pub use limits::{Limits, parse_timeout};
pub use model::ModelLayer;
pub use name::Name;
pub use preset::Preset;
pub use price::{Money, Price, Prices, Service, Usage, money, usd};
pub use provider::{Dialect, PLACEHOLDER_KEY, Provider, ProviderSettings, Providers};
pub use render::{
    Difference, lasting_differences, to_lasting_toml, to_toml, toml_of_grants, trigger_toml,
    with_more_allowed, write_toml,
};
pub use secret::{Secret, Source};
pub use service::{ServiceTable, WritableDir};
pub use serving::leave_agent_to_cloud;
pub use setup::Setup;
pub use share::{Part, Share};
pub use trigger::{SUMMARY_EXAMPLE, Trigger};
pub use value::{Disk, FromText, Text, Timeout, Variable};
pub use verdict::{Trust, Verdict};

/// The effective policy of one turn. It holds names and never values, so it may be recorded.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Policy {
    pub agent: Option<String>,
    pub image: Option<ImageChoice>,
    pub providers: BTreeSet<String>,
    pub env: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<bool>,
    #[serde(serialize_with = "lossy_path")]
    pub workspace: Option<PathBuf>,
    /// The copy can be written to, but no change comes back.
    pub read_only: bool,
    #[serde(flatten)]
    pub copying: Copying,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup: Option<Setup>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<Environment>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<String, ServiceTable>,
    /// Only for the turn that is a service: its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// Only for a service, and a sandbox of the server: the directories that it may write, besides the usual ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub writable: Vec<String>,
    /// Only for the turn that builds an environment: it runs as root, and may write anywhere.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_build: bool,
    pub limits: Limits,
    #[serde(flatten)]
    pub boundary: Boundary,
    #[serde(serialize_with = "without_nulls")]
    pub model: ModelLayer,
    #[serde(serialize_with = "without_nulls")]
    pub breakers: Breakers,
    pub network: network::Network,
    pub secrets: BTreeMap<String, Secret>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub connectors: BTreeMap<String, Level>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hand_offs: Option<HandOffs>,
    /// Those that it may call, each in a turn of its own.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub packages: BTreeSet<String>,
}

impl Policy {
    pub fn sha256(&self) -> String {
        hex::encode(Sha256::digest(serde_json::to_vec(self).unwrap_or_default()))
    }
}

fn sha256_of(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

fn without_nulls<S: serde::Serializer>(table: &impl Serialize, out: S) -> Result<S::Ok, S::Error> {
    let mut table = serde_json::json!(table);
    if let Some(table) = table.as_object_mut() {
        table.retain(|_, value| !value.is_null());
    }
    table.serialize(out)
}

fn lossy_path<S: serde::Serializer>(path: &Option<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
    path.as_ref()
        .map(|path| path.to_string_lossy())
        .serialize(out)
}

/// Serialises each type as its `Display` text.
macro_rules! serialize_as_text {
    ($($kind:ty),*) => {$(
        impl serde::Serialize for $kind {
            fn serialize<S: serde::Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }
    )*};
}
use serialize_as_text;
