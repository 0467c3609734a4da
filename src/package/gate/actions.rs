//! The action guard: what kind of thing a tool does, and whether the user lets that happen unasked.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{Decision, Permissions, Reach, Settings, Trust, Verdict};

pub struct ActionType {
    pub name: &'static str,
    in_strict_mode: Verdict,
    /// The beginnings of tool names that suggest it.
    suggested_by: &'static str,
}

const fn action_type(
    name: &'static str,
    in_strict_mode: Verdict,
    suggested_by: &'static str,
) -> ActionType {
    ActionType {
        name,
        in_strict_mode,
        suggested_by,
    }
}

pub const ACTION_TYPES: [ActionType; 9] = [
    action_type(
        "delete",
        Verdict::Deny,
        "delete remove drop purge destroy erase",
    ),
    action_type(
        "write_external",
        Verdict::Deny,
        "send post publish notify email message alert",
    ),
    action_type(
        "write_local",
        Verdict::Prompt,
        "create write update set put insert save store add",
    ),
    action_type(
        "read",
        Verdict::Allow,
        "get read list fetch search find query lookup show view describe",
    ),
    action_type(
        "execute",
        Verdict::Deny,
        "run exec eval shell spawn invoke launch",
    ),
    action_type(
        "compute",
        Verdict::Allow,
        "compute calculate transform parse convert format analyze count",
    ),
    action_type("network_egress", Verdict::Allow, ""),
    action_type("credential_use", Verdict::Prompt, ""),
    action_type("unknown", Verdict::Deny, ""),
];
const HIGH_RISK: [&str; 3] = ["delete", "write_external", "execute"];
const OUTWARD_CAPABILITIES: [&str; 3] = ["email_sending", "calendar_management", "task_management"];

/// One run, as the guard sees it.
pub struct Action<'a> {
    pub slug: &'a str,
    pub tool: Option<&'a str>,
    pub declared_type: Option<&'a str>,
    pub trust: Trust,
    pub permissions: Permissions,
    pub capabilities: &'a [String],
    pub has_connector: bool,
    /// An agent's `pre_approved_actions`.
    pub pre_approved: Option<&'a [String]>,
    /// No network, no files and no secrets: whatever the tool is called, it can change nothing.
    pub is_granted_nothing: bool,
}

impl Settings {
    pub fn verdict_on(&self, kind: &str) -> Verdict {
        let set = self
            .guard
            .by_type
            .get(kind)
            .and_then(|word| Verdict::deserialize(word).ok());
        let verdict = set.unwrap_or(Verdict::Deny);
        match ACTION_TYPES.iter().find(|row| row.name == kind) {
            Some(row) if self.strict => verdict.max(row.in_strict_mode),
            _ => verdict,
        }
    }
}

impl Action<'_> {
    pub fn types(&self) -> BTreeSet<&'static str> {
        let name = self.tool.unwrap_or_default().to_ascii_lowercase();
        let declared = ACTION_TYPES
            .iter()
            .find(|row| Some(row.name) == self.declared_type);
        let suggested = ACTION_TYPES.iter().find(|row| {
            row.suggested_by
                .split_whitespace()
                .any(|start| name.starts_with(start))
        });
        let mut types = BTreeSet::from_iter(declared.or(suggested).map(|row| row.name));
        if self.permissions.network() != Reach::None {
            types.insert("network_egress");
        }
        if self.permissions.runs_code() {
            types.insert("execute");
        }
        if self.has_connector {
            types.insert("credential_use");
        }
        if types.is_empty() {
            types.insert("unknown");
        }
        types
    }

    /// On the SDK's scale.
    pub fn risk(&self, settings: &Settings) -> &'static str {
        let types = self.types();
        let is_reckless =
            self.trust == Trust::Unverified && HIGH_RISK.iter().any(|kind| types.contains(kind));
        let points = [
            (types.contains("delete"), 20),
            (types.contains("write_external"), 15),
            (types.contains("execute"), 15),
            (types.contains("credential_use"), 10),
            (is_reckless, 20),
            (settings.has_secrets && types.contains("network_egress"), 15),
            (settings.has_secrets && is_reckless, 71),
        ];
        match points
            .iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, points)| points)
            .sum()
        {
            71.. => "critical",
            46.. => "high",
            21.. => "medium",
            _ => "low",
        }
    }

    /// The worst verdict on any of its types.
    pub fn check(&self, settings: &Settings) -> Decision {
        if self.risk(settings) == "critical" {
            let reason =
                "it is unverified, its action is high-risk, and your variables hold secrets";
            return Decision::new(Verdict::Deny, "guard.risk_critical", reason);
        }
        let decisions = self
            .types()
            .into_iter()
            .map(|kind| self.check_type(kind, settings));
        let objections = decisions.filter(|decision| decision.action != Verdict::Allow);
        let allowed = || Decision::new(Verdict::Allow, "guard.default", "All action types allowed");
        objections
            .max_by_key(|decision| decision.action)
            .unwrap_or_else(allowed)
    }

    fn check_type(&self, kind: &str, settings: &Settings) -> Decision {
        let key = format!("{}/{}", self.slug, self.tool.unwrap_or_default());
        let reason = format!("its action type is `{kind}`");
        let overridden = settings
            .guard
            .tool_overrides
            .get(&key)
            .and_then(|by_type| by_type.get(kind));
        if let Some(&verdict) = overridden
            && (!settings.strict || verdict == Verdict::Deny)
        {
            return Decision::new(verdict, format!("guard.tool_override.{key}"), reason).fix(
                format!("to change that, run `agentnode guard unset {kind} --tool {key}`"),
            );
        }
        let by_user = settings
            .guard
            .agent_overrides
            .get(self.slug)
            .and_then(|agent| agent.pre_approved_actions.as_deref());
        let is_approved = self.pre_approved.is_some_and(|own| {
            by_user
                .unwrap_or(own)
                .iter()
                .any(|approved| approved == kind)
        });
        let is_waived = is_approved
            || self.is_granted_nothing
            || (kind == "credential_use" && self.has_connector);
        let verdict = match settings.verdict_on(kind) {
            Verdict::Prompt if is_waived => Verdict::Allow,
            verdict => verdict,
        };
        let decision = Decision::new(verdict, format!("guard.action_policy.{kind}"), reason);
        match self.tool {
            _ if settings.strict => {
                decision.fix("AGENTNODE_GUARD_STRICT is set, which allows less")
            }
            Some(_) => decision.fix(format!(
                "to allow this tool, run `agentnode guard set {kind} allow --tool {key}`"
            )),
            None => decision.unless_set(&format!("guard.{kind}"), "allow"),
        }
    }

    /// `None` unless the package can write to outside services, and the user wants to know.
    pub fn check_risk_policy(&self, settings: &Settings) -> Option<Decision> {
        let is_outward = self.has_connector
            || self
                .capabilities
                .iter()
                .any(|capability| OUTWARD_CAPABILITIES.contains(&&**capability));
        let verdict = match settings.risk_policies.external_write_capable.as_str() {
            "allow" => return None,
            "log" => Verdict::Allow,
            "prompt" => Verdict::Prompt,
            _ => Verdict::Deny,
        };
        (is_outward && self.permissions.is_external()).then(|| {
            Decision::new(
                verdict,
                "risk_policy.external_write_capable",
                "it can write to outside services",
            )
            .unless_set("risk_policies.external_write_capable", "log")
        })
    }
}
