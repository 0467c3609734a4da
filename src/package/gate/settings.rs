//! The part of `config.json` that the gate obeys.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Trust, Verdict};
use crate::error::Result;
use crate::state::{self, State, config, switched_on, variable};

#[derive(Clone, Debug, Deserialize)]
pub struct Settings {
    pub install_confirmation: String,
    pub(super) trust: TrustSettings,
    pub(super) permissions: PermissionSettings,
    pub(super) risk_policies: RiskSettings,
    pub(super) guard: Guard,
    pub agent_sandbox: AgentSettings,
    pub sandbox: SandboxSettings,
    /// `AGENTNODE_GUARD_STRICT`
    #[serde(skip)]
    pub strict: bool,
    /// Whether the host's variables look as if they hold secrets.
    #[serde(skip)]
    pub has_secrets: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct TrustSettings {
    pub minimum_trust_level: Trust,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct PermissionSettings {
    pub network: Verdict,
    pub filesystem: Verdict,
    pub code_execution: CodePolicy,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum CodePolicy {
    Sandboxed,
    Prompt,
    Deny,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct RiskSettings {
    pub external_write_capable: String,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Guard {
    #[serde(default)]
    rate_limits: BTreeMap<String, Rates>,
    /// By `slug/tool`, then by action type.
    #[serde(default)]
    pub tool_overrides: BTreeMap<String, BTreeMap<String, Verdict>>,
    #[serde(default)]
    pub agent_overrides: BTreeMap<String, AgentOverride>,
    #[serde(flatten)]
    pub by_type: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct AgentOverride {
    pub pre_approved_actions: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
struct Rates {
    burst_size: Option<usize>,
    calls_per_minute: Option<usize>,
    calls_per_hour: Option<usize>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct AgentSettings {
    pub enabled: bool,
    #[serde(default)]
    pub llm: ModelCaps,
}

#[derive(Clone, Debug, Deserialize)]
pub struct SandboxSettings {
    pub host_trust_policy: HostPolicy,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostPolicy {
    Default,
    CuratedOnly,
    None,
}

impl HostPolicy {
    /// The least trust that may run outside a container.
    pub fn least_trust(self) -> Option<Trust> {
        match self {
            Self::Default => Some(Trust::Trusted),
            Self::CuratedOnly => Some(Trust::Curated),
            Self::None => None,
        }
    }
}

/// An agent's `llm_access`, and the host's `agent_sandbox.llm`.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, Deserialize)]
pub struct ModelCaps {
    pub enabled: Option<bool>,
    pub max_calls: Option<u64>,
    pub max_input_chars: Option<u64>,
    pub max_output_chars: Option<u64>,
    pub allowed_models: Option<Vec<String>>,
}

impl ModelCaps {
    /// The lower of each cap, with none left unset but the list of models.
    pub fn under(&self, host: &Self) -> Self {
        let lower = |own: Option<u64>, most: Option<u64>, usual| {
            own.into_iter().chain([most.unwrap_or(usual)]).min()
        };
        let allowed_models = match (self.allowed_models.clone(), &host.allowed_models) {
            (Some(own), Some(most)) => Some(
                own.into_iter()
                    .filter(|model| most.contains(model))
                    .collect(),
            ),
            (own, most) => own.or(most.clone()),
        };
        Self {
            enabled: Some(self.enabled == Some(true) && host.enabled != Some(false)),
            max_calls: lower(self.max_calls, host.max_calls, 20),
            max_input_chars: lower(self.max_input_chars, host.max_input_chars, 24_000),
            max_output_chars: lower(self.max_output_chars, host.max_output_chars, 24_000),
            allowed_models,
        }
    }
}

impl Settings {
    pub fn load(state: &State) -> Result<Self> {
        let mut settings: Self = config::for_packages(state)?;
        settings.strict = switched_on("AGENTNODE_GUARD_STRICT");
        settings.has_secrets = state::has_secrets();
        if variable("AGENTNODE_AGENT_SANDBOX").is_some() {
            settings.agent_sandbox.enabled = switched_on("AGENTNODE_AGENT_SANDBOX");
        }
        Ok(settings)
    }

    pub fn minimum_trust(&self) -> Trust {
        self.trust.minimum_trust_level
    }

    /// The most runs of one package in a second, a minute and an hour.
    pub fn rates(&self, slug: &str, is_agent: bool) -> [usize; 3] {
        let [second, minute, hour] = match (self.strict, is_agent) {
            (true, _) => [10, 30, 500],
            (false, true) => [20, 120, 2000],
            (false, false) => [10, 60, 1000],
        };
        let set = self
            .guard
            .rate_limits
            .get(slug)
            .or(self.guard.rate_limits.get("default"));
        let set = set.copied().unwrap_or_default();
        [
            set.burst_size.unwrap_or(second),
            set.calls_per_minute.unwrap_or(minute),
            set.calls_per_hour.unwrap_or(hour),
        ]
    }
}
