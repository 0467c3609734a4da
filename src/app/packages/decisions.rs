//! Each check of a call, in the order in which the audit log records them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::found::{Found, LOWERED_BY_LOCKFILE};
use super::{Call, Mode};
use crate::package::consent::Consent;
use crate::package::gate::{
    self, Action, Decision, Findings, Permissions, Reach, Settings, Trust, Verdict,
};
use crate::policy::Policy;

/// A call, with all that bears on it.
pub struct Case<'a> {
    pub call: &'a Call,
    pub found: &'a Found,
    pub tool: Option<&'a str>,
    pub settings: &'a Settings,
    /// What it would be granted.
    pub policy: &'a Policy,
    /// What the user has yet to agree to.
    pub consent: Option<&'a Consent>,
}

pub struct Checked {
    /// Each with its event in the audit log.
    pub decisions: Vec<(&'static str, Decision)>,
    pub warnings: Vec<String>,
    pub action_types: BTreeSet<&'static str>,
    pub risk: &'static str,
}

impl Case<'_> {
    pub fn check(&self) -> Checked {
        let entry = self.found.package.entry();
        let capabilities: Vec<String> =
            serde_json::from_value(entry.get("capability_ids").to_value()).unwrap_or_default();
        let action = self.action(self.guarded_tool(), &capabilities);
        let declares_network = self.is_agent() && action.permissions.network() != Reach::None;
        let findings = Findings::of(&self.call.input, self.has_network() || declares_network);

        let mut decisions = Vec::new();
        if let Some(decision) = self.on_tampering() {
            decisions.push(("lock_integrity_check", decision));
        }
        if let Some(decision) = place_of(self.call, self.found, self.settings) {
            decisions.push(("sandbox_policy_check", decision));
        }
        for decision in self.on_permissions() {
            decisions.push(("run_tool", decision));
        }
        if let Some(decision) = action.check_risk_policy(self.settings) {
            decisions.push(("guard_check", decision));
        }
        decisions.push(("guard_check", self.on_action(&action)));
        for decision in self.on_input(&findings) {
            decisions.push(("run_tool", decision));
        }
        if self.call.is_shared && !self.settings.strict {
            for (_, decision) in &mut decisions {
                allow_as_shared(decision);
            }
        }
        Checked {
            decisions,
            warnings: findings.warnings(),
            action_types: action.types(),
            risk: action.risk(self.settings),
        }
    }

    fn is_agent(&self) -> bool {
        self.found.metadata.agent().is_some()
    }

    fn has_network(&self) -> bool {
        !self.policy.network.allow.is_empty()
    }

    /// Files that the user names for this call need no second yes.
    fn is_granted_nothing(&self) -> bool {
        self.call.mode == Mode::Sandbox && !self.has_network() && self.policy.workspace.is_none()
    }

    /// An agent is judged as a whole.
    fn guarded_tool(&self) -> Option<&str> {
        if self.is_agent() { None } else { self.tool }
    }

    fn permissions(&self) -> Option<Permissions> {
        let mut permissions = self.found.metadata.permissions.clone();
        if self.found.metadata.is_server() && self.has_network() {
            permissions.get_or_insert_default().reach_at_least_listed();
        }
        permissions
    }

    fn on_tampering(&self) -> Option<Decision> {
        let fault = self.found.tampering.as_ref()?;
        // The SDK wants a sound entry for a server in either mode.
        let is_unsound_server =
            self.found.metadata.is_server() && !self.found.seals.has_sound_entry();
        let verdict = if self.settings.strict || is_unsound_server {
            Verdict::Deny
        } else {
            Verdict::Allow
        };
        let fix = "review the lockfile, and restore it from version control; `agentnode lock verify` lists what changed";
        Some(Decision::new(verdict, "lock_integrity", fault).fix(fix))
    }

    /// Its trust, what it declares, and its use of secrets.
    fn on_permissions(&self) -> Vec<Decision> {
        let mut settings = self.settings.clone();
        // An agent gets no network of its own to send a secret over, and its model's key is one.
        if self.is_agent() {
            settings.has_secrets = false;
        }
        let mut decisions =
            gate::check_run(self.found.trust, self.permissions().as_ref(), &settings);
        for decision in &mut decisions {
            if self.found.is_lowered && decision.source == "trust_level" {
                decision.fix = Some(LOWERED_BY_LOCKFILE.into());
            }
        }
        if let Some(consent) = self.consent {
            decisions.push(asking_for(consent));
        }
        if decisions.is_empty() {
            decisions.push(all_passed());
        }
        decisions
    }

    fn action<'a>(&'a self, tool: Option<&'a str>, capabilities: &'a [String]) -> Action<'a> {
        let metadata = &self.found.metadata;
        let declared = metadata
            .tools
            .iter()
            .find(|declared| Some(&*declared.name) == tool);
        Action {
            slug: &self.call.slug,
            tool,
            declared_type: declared.and_then(|declared| declared.action_type.as_deref()),
            trust: self.found.trust,
            permissions: self.permissions().unwrap_or_default(),
            capabilities,
            has_connector: metadata.connector["auth_type"].is_string(),
            pre_approved: metadata
                .agent()
                .map(|agent| agent.pre_approved_actions.as_slice()),
            is_granted_nothing: self.is_granted_nothing(),
        }
    }

    /// One function may have several names, so the most harmless must not speak for it.
    fn on_action(&self, named: &Action<'_>) -> Decision {
        let own = named.check(self.settings);
        let others = self.other_names(named.tool).into_iter();
        let decisions =
            others.map(|name| self.action(name, named.capabilities).check(self.settings));
        match decisions.max_by_key(|decision| decision.action) {
            Some(worst) if worst.action > own.action => worst,
            _ => own,
        }
    }

    /// The declared names of the function that an undeclared `tool` would run. `None` is the
    /// package as a whole.
    fn other_names(&self, tool: Option<&str>) -> Vec<Option<&str>> {
        let found = self.found;
        let declared = found.tool_names();
        let is_declared = tool.is_some_and(|tool| declared.contains(&tool));
        if is_declared || found.metadata.is_server() || self.is_agent() {
            return Vec::new();
        }
        let function = found.function_of(tool);
        let mut names: Vec<_> = declared
            .into_iter()
            .map(Some)
            .filter(|name| found.function_of(*name) == function)
            .collect();
        if names.is_empty() && tool.is_some() {
            names.push(None);
        }
        names
    }

    fn on_input(&self, findings: &Findings) -> Vec<Decision> {
        if !self.found.metadata.is_server() {
            return findings.objections();
        }
        let described = self.tool.and_then(|tool| self.found.described(tool));
        let schema = described.map_or(&Value::Null, |tool| &tool["inputSchema"]);
        Vec::from_iter(gate::check_arguments_for_server(
            &self.call.input,
            findings,
            schema,
            self.is_granted_nothing(),
        ))
    }
}

pub fn all_passed() -> Decision {
    Decision::new(Verdict::Allow, "default", "All checks passed")
}

/// Sharing a package is the user's yes to its permissions and its kind of action, and to no more.
fn allow_as_shared(decision: &mut Decision) {
    let is_covered = decision.source.starts_with("permission.")
        || decision.source.starts_with("guard.action_policy.");
    if decision.action == Verdict::Prompt && is_covered {
        let reason = format!("it is shared, and {}", decision.reason);
        *decision = Decision::new(Verdict::Allow, "connector", reason);
    }
}

/// `None` for an ordinary run in a container.
fn place_of(call: &Call, found: &Found, settings: &Settings) -> Option<Decision> {
    let deny = |reason: &str, fix: &str| {
        Some(Decision::new(Verdict::Deny, "sandbox_policy", reason).fix(fix))
    };
    let is_agent = found.metadata.agent().is_some();
    if call.mode == Mode::Sandbox {
        if is_agent && !settings.agent_sandbox.enabled {
            return deny(
                "agent packages are switched off",
                "see `agent_sandbox.enabled` and AGENTNODE_AGENT_SANDBOX",
            );
        }
        return None;
    }
    if is_agent || found.metadata.is_server() {
        return deny("only a toolpack can run on the host", "leave `--mode` out");
    }
    if found.trust < Trust::Trusted {
        return deny(
            "only a trusted or curated package can run on the host",
            "leave `--mode` out",
        );
    }
    match settings.sandbox.host_trust_policy.least_trust() {
        Some(least) if found.trust >= least => Some(Decision::new(
            Verdict::Allow,
            "sandbox_policy",
            "it runs on the host, on request",
        )),
        _ => deny(
            "`sandbox.host_trust_policy` keeps it off the host",
            "leave `--mode` out, or run `agentnode config set sandbox.host_trust_policy default`",
        ),
    }
}

fn asking_for(consent: &Consent) -> Decision {
    let reason = format!(
        "it would use {} with {}",
        consent.env_key_names.join(", "),
        consent.allowed_domains.join(", ")
    );
    Decision::new(Verdict::Prompt, "consent", reason).fix(format!(
        "to agree to that, run `agentnode mcp grant {}`",
        consent.slug
    ))
}
