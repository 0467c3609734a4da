//! What a lockfile's entry says about a package, checked and typed.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::names::{check_entrypoint, check_slug, check_tool_name, check_version};
use super::steps::Step;
use crate::json::Json;
use crate::package::gate::{ModelCaps, Permissions};
use crate::policy::network::Host;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub version: String,
    pub package_type: String,
    pub runtime: String,
    pub entrypoint: String,
    pub artifact_hash: String,
    pub tools: Vec<Tool>,
    pub permissions: Option<Permissions>,
    pub connector: Value,
    pub agent: Option<Agent>,
    env_requirements: Vec<Requirement>,
    pub mcp_command: Vec<String>,
    mcp_env_keys: Vec<String>,
    mcp_allowed_domains: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Tool {
    pub name: String,
    pub entrypoint: String,
    pub action_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Requirement {
    name: String,
    required: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Agent {
    pub entrypoint: Option<String>,
    pub goal: String,
    pub system_prompt: Option<String>,
    pub tool_access: ToolAccess,
    pub pre_approved_actions: Vec<String>,
    pub limits: AgentLimits,
    pub termination: Termination,
    llm: Llm,
    llm_access: Option<ModelCaps>,
    orchestration: Orchestration,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ToolAccess {
    pub allowed_packages: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct AgentLimits {
    pub max_tool_calls: u64,
    pub max_runtime_seconds: u64,
    pub max_iterations: u64,
}

impl Default for AgentLimits {
    fn default() -> Self {
        Self {
            max_tool_calls: 40,
            max_runtime_seconds: 180,
            max_iterations: 12,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Termination {
    pub stop_on_consecutive_errors: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Llm {
    required: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Orchestration {
    mode: String,
    steps: Vec<Step>,
}

impl Agent {
    /// Published agents ask for a model with `llm.required`, and have no `llm_access`.
    pub fn model_access(&self) -> ModelCaps {
        self.llm_access.clone().unwrap_or(ModelCaps {
            enabled: Some(self.llm.required),
            ..ModelCaps::default()
        })
    }

    pub fn steps(&self) -> Option<&[Step]> {
        (self
            .orchestration
            .mode
            .trim()
            .eq_ignore_ascii_case("sequential"))
        .then_some(&self.orchestration.steps)
    }

    fn check(&self) -> Result<(), String> {
        let limits = &self.limits;
        for (key, value, range) in [
            ("max_tool_calls", limits.max_tool_calls, 0..=500),
            ("max_runtime_seconds", limits.max_runtime_seconds, 1..=3600),
            ("max_iterations", limits.max_iterations, 1..=100),
        ] {
            if !range.contains(&value) {
                return Err(format!(
                    "agent.limits.{key} must be from {} to {}",
                    range.start(),
                    range.end()
                ));
            }
        }
        for slug in &self.tool_access.allowed_packages {
            check_slug(slug)?;
        }
        if let Some(entrypoint) = &self.entrypoint {
            check_entrypoint(entrypoint)?;
        }
        if !self.orchestration.steps.is_empty() && self.steps().is_none() {
            return Err("agent.orchestration has steps, so its mode must be `sequential`".into());
        }
        if self.steps().is_some_and(<[Step]>::is_empty) {
            return Err("agent.orchestration has no steps".into());
        }
        for step in &self.orchestration.steps {
            step.check()?;
        }
        Ok(())
    }
}

impl Metadata {
    /// The error gives the cause.
    pub fn of(entry: &Json) -> Result<Self, String> {
        let mut entry = entry.to_value();
        if let Some(fields) = entry.as_object_mut() {
            drop_nulls(fields);
        }
        let mut metadata: Self =
            serde_path_to_error::deserialize(entry).map_err(|error| error.to_string())?;
        if let Some(permissions) = &mut metadata.permissions {
            canonical_domains(&mut permissions.allowed_domains)?;
        }
        canonical_domains(&mut metadata.mcp_allowed_domains)?;
        Ok(metadata)
    }

    /// Whether agentnode could run it.
    pub fn check(&self) -> Result<(), String> {
        if !["toolpack", "agent"].contains(&self.package_type.as_str()) {
            return Err(format!(
                "its package_type is `{}`, and only toolpack and agent can be run",
                self.package_type
            ));
        }
        if !["python", "mcp"].contains(&self.runtime.as_str()) {
            return Err(format!(
                "its runtime is `{}`, and only python and mcp can be run",
                self.runtime
            ));
        }
        check_version(&self.version)?;
        let entrypoints = self
            .tools
            .iter()
            .map(|tool| &tool.entrypoint)
            .chain([&self.entrypoint]);
        let entrypoints: Vec<_> = entrypoints
            .filter(|entrypoint| !entrypoint.is_empty() && !self.is_server())
            .collect();
        for entrypoint in &entrypoints {
            check_entrypoint(entrypoint)?;
        }
        for tool in &self.tools {
            check_tool_name(&tool.name)?;
        }
        if let Some(agent) = self.agent() {
            agent.check()?;
        }
        let has_own_start = self
            .agent()
            .is_some_and(|agent| agent.entrypoint.is_some() || agent.steps().is_some());
        if entrypoints.is_empty() && !self.is_server() && !has_own_start {
            return Err("it has no entrypoint".into());
        }
        let is_variable = |name: &str| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        };
        match self.secrets().find(|(name, _)| !is_variable(name)) {
            Some((name, _)) => Err(format!("`{name}` is not the name of a variable")),
            None => Ok(()),
        }
    }

    pub fn is_server(&self) -> bool {
        self.runtime == "mcp"
    }

    pub fn agent(&self) -> Option<&Agent> {
        if self.package_type == "agent" && !self.is_server() {
            self.agent.as_ref()
        } else {
            None
        }
    }

    /// `toolpack`, `agent` or `mcp`.
    pub fn kind(&self) -> &str {
        if self.is_server() {
            "mcp"
        } else {
            &self.package_type
        }
    }

    pub fn domains(&self) -> &[String] {
        match &self.permissions {
            _ if self.is_server() => &self.mcp_allowed_domains,
            Some(permissions) => &permissions.allowed_domains,
            None => &[],
        }
    }

    /// Each variable that it asks for, and whether it can't do without it.
    pub fn secrets(&self) -> impl Iterator<Item = (&str, bool)> {
        let of_tools = self
            .env_requirements
            .iter()
            .map(|needed| (needed.name.as_str(), needed.required != Some(false)));
        of_tools.chain(self.mcp_env_keys.iter().map(|name| (name.as_str(), true)))
    }
}

/// A null stands for an absent key, except where it is a tool's argument.
fn drop_nulls(object: &mut Map<String, Value>) {
    object.retain(|_, value| !value.is_null());
    for (_, value) in object.iter_mut().filter(|(key, _)| *key != "input_mapping") {
        match value {
            Value::Object(inner) => drop_nulls(inner),
            Value::Array(items) => {
                for inner in items.iter_mut().filter_map(Value::as_object_mut) {
                    drop_nulls(inner);
                }
            }
            _ => {}
        }
    }
}

pub(super) fn canonical_domains(domains: &mut Vec<String>) -> Result<(), String> {
    for domain in domains.iter_mut() {
        let is_plain = domain
            .trim()
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || ".-".contains(letter));
        match Host::parse(domain.trim()) {
            Ok(host) if is_plain && host.as_str().contains('.') => *domain = host.to_string(),
            _ => {
                return Err(format!(
                    "the allowed domain `{domain}` must be a plain name: no wildcard, port, scheme or address"
                ));
            }
        }
    }
    domains.sort();
    domains.dedup();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_is_one_plain_name() {
        let mut domains = vec![
            " B.Example.com. ".into(),
            "a.example.com".into(),
            "b.example.com".into(),
        ];
        canonical_domains(&mut domains).unwrap();
        assert_eq!(domains, ["a.example.com", "b.example.com"]);
        for bad in [
            "*.a.test",
            "a.test:80",
            "https://a.test",
            "a_b.test",
            "é.test",
            "10.0.0.1",
            "localhost",
            "@pip",
            "",
        ] {
            assert!(canonical_domains(&mut vec![bad.into()]).is_err(), "{bad}");
        }
    }
}
