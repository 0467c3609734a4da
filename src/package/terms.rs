//! What a lockfile's entry says about a package, checked and typed.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::steps::Step;
use crate::json::Json;
use crate::package::gate::{ModelCaps, Permissions};
use crate::policy::network::Host;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Terms {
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
        self.tool_access
            .allowed_packages
            .iter()
            .try_for_each(|slug| check_slug(slug))?;
        self.entrypoint
            .iter()
            .try_for_each(|entrypoint| check_entrypoint(entrypoint))?;
        if !self.orchestration.steps.is_empty() && self.steps().is_none() {
            return Err("agent.orchestration has steps, so its mode must be `sequential`".into());
        }
        match self.steps() {
            Some([]) => Err("agent.orchestration has no steps".into()),
            steps => steps.into_iter().flatten().try_for_each(Step::check),
        }
    }
}

impl Terms {
    /// The error gives the cause.
    pub fn of(entry: &Json) -> Result<Self, String> {
        let mut entry = entry.to_value();
        entry.as_object_mut().into_iter().for_each(drop_nulls);
        let mut terms: Self =
            serde_path_to_error::deserialize(entry).map_err(|error| error.to_string())?;
        let declared = terms
            .permissions
            .iter_mut()
            .map(|permissions| &mut permissions.allowed_domains);
        declared
            .chain([&mut terms.mcp_allowed_domains])
            .try_for_each(canonical_domains)?;
        Ok(terms)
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
            .filter(|it| !it.is_empty() && !self.is_server())
            .collect();
        entrypoints
            .iter()
            .try_for_each(|entrypoint| check_entrypoint(entrypoint))?;
        self.tools
            .iter()
            .try_for_each(|tool| check_tool_name(&tool.name))?;
        self.agent().into_iter().try_for_each(Agent::check)?;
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
                    .all(|it| it.is_ascii_alphanumeric() || it == '_')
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
        self.agent
            .as_ref()
            .filter(|_| self.package_type == "agent" && !self.is_server())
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
            .map(|it| (it.name.as_str(), it.required != Some(false)));
        of_tools.chain(self.mcp_env_keys.iter().map(|name| (name.as_str(), true)))
    }
}

/// A null stands for an absent key, except where it is a tool's argument.
fn drop_nulls(object: &mut Map<String, Value>) {
    object.retain(|_, value| !value.is_null());
    for (_, value) in object.iter_mut().filter(|(key, _)| *key != "input_mapping") {
        match value {
            Value::Object(inner) => drop_nulls(inner),
            Value::Array(items) => items
                .iter_mut()
                .filter_map(Value::as_object_mut)
                .for_each(drop_nulls),
            _ => {}
        }
    }
}

pub(super) fn canonical_domains(domains: &mut Vec<String>) -> Result<(), String> {
    for domain in domains.iter_mut() {
        let is_plain = domain
            .trim()
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || ".-".contains(it));
        let host = Host::parse(domain.trim())
            .ok()
            .filter(|host| is_plain && host.as_str().contains('.'));
        let cause = || {
            format!(
                "the allowed domain `{domain}` must be a plain name: no wildcard, port, scheme or address"
            )
        };
        *domain = host.ok_or_else(cause)?.to_string();
    }
    domains.sort();
    domains.dedup();
    Ok(())
}

pub fn check_slug(slug: &str) -> Result<(), String> {
    let is_plain = slug
        .bytes()
        .all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-');
    if is_plain && (3..=60).contains(&slug.len()) && !slug.starts_with('-') && !slug.ends_with('-')
    {
        return Ok(());
    }
    Err(format!(
        "`{slug:.80}` is not a package's name, which is 3 to 60 of a-z, 0-9 and inner `-`"
    ))
}

pub fn check_tool_name(name: &str) -> Result<(), String> {
    if (1..=128).contains(&name.len())
        && name
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || "_.-/".contains(it))
    {
        return Ok(());
    }
    Err(format!(
        "`{name:.80}` is not a tool's name, which is up to 128 letters, digits and `_.-/`"
    ))
}

pub(super) fn check_version(version: &str) -> Result<(), String> {
    let (core, rest) = version.split_once(['-', '+']).unwrap_or((version, "0"));
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    let is_label = !rest.is_empty()
        && rest
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || ".-+".contains(it));
    if version.len() <= 64
        && core.split('.').count() == 3
        && core.split('.').all(is_number)
        && is_label
    {
        return Ok(());
    }
    Err(format!(
        "the version `{version:.80}` must have three numbers, as in \"1.0.0\""
    ))
}

pub fn module_and_function(entrypoint: &str) -> (&str, &str) {
    entrypoint.rsplit_once(':').unwrap_or((entrypoint, "run"))
}

fn check_entrypoint(entrypoint: &str) -> Result<(), String> {
    let is_name =
        |part: &str| !part.is_empty() && part.chars().all(|it| it.is_alphanumeric() || it == '_');
    let (module, function) = module_and_function(entrypoint);
    if module.split('.').all(is_name) && is_name(function) {
        return Ok(());
    }
    Err(format!(
        "the entrypoint `{entrypoint}` must be `module` or `module:function`"
    ))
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
