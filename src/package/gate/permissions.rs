//! A package's trust and declared permissions, against the user's settings.

use serde::Deserialize;

use super::settings::CodePolicy;
use super::{Decision, Settings, Trust, Verdict};

const ONLY_BY_ASKING: &str = "no setting allows that level unasked; a person must confirm it on a \
    terminal, and the setting not be `deny`";
const DESPITE_SECRETS: &str = "install it with `--trust trusted`; or run it without variables that \
    start with AWS_, OPENAI_, ANTHROPIC_, SECRET and the like";

/// As a lockfile has them. An absent level is `none`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Permissions {
    network_level: Option<String>,
    filesystem_level: Option<String>,
    code_execution_level: Option<String>,
    pub allowed_domains: Vec<String>,
}

/// The gate takes an unknown level for the widest, and a run under it is granted nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    None,
    Listed,
    Public,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    None,
    Read,
    Write,
    Unknown,
}

fn level(declared: &Option<String>) -> String {
    declared
        .as_deref()
        .unwrap_or("none")
        .trim()
        .to_ascii_lowercase()
}

impl Permissions {
    pub fn network(&self) -> Reach {
        match level(&self.network_level).as_str() {
            "none" => Reach::None,
            "restricted" => Reach::Listed,
            "unrestricted" => Reach::Public,
            _ => Reach::Unknown,
        }
    }

    /// A server's hosts are listed apart from its level, and must not slip past a denial of the
    /// network.
    pub fn reach_at_least_listed(&mut self) {
        if self.network() == Reach::None {
            self.network_level = Some("restricted".into());
        }
    }

    pub fn files(&self) -> Files {
        match level(&self.filesystem_level).as_str() {
            "none" | "temp" => Files::None,
            "read" | "workspace_read" => Files::Read,
            "write" | "workspace_write" | "full" | "any" => Files::Write,
            _ => Files::Unknown,
        }
    }

    pub(super) fn runs_code(&self) -> bool {
        level(&self.code_execution_level) != "none"
    }

    fn runs_any_code(&self) -> bool {
        !["none", "subprocess", "limited_subprocess"]
            .contains(&level(&self.code_execution_level).as_str())
    }

    /// The levels at which the SDK takes a package to be able to write to outside services.
    pub(super) fn is_external(&self) -> bool {
        ["external", "full", "unrestricted"].contains(&level(&self.network_level).as_str())
    }

    fn against(&self, settings: &Settings) -> Vec<Decision> {
        let allowed = &settings.permissions;
        let network = match (self.network(), allowed.network) {
            (Reach::None, _) | (Reach::Listed, Verdict::Prompt) => Verdict::Allow,
            (_, verdict) => verdict,
        };
        let files = match (self.files(), allowed.filesystem) {
            (Files::None, _) | (Files::Read, Verdict::Prompt) => Verdict::Allow,
            (_, verdict) => verdict,
        };
        let code = match allowed.code_execution {
            CodePolicy::Sandboxed if self.runs_any_code() => Verdict::Prompt,
            CodePolicy::Prompt if self.runs_code() => Verdict::Prompt,
            CodePolicy::Deny if self.runs_code() => Verdict::Deny,
            _ => Verdict::Allow,
        };
        let objection = |verdict, key: &str, declared| {
            let reason = format!("it declares the {key} level `{}`", level(declared));
            Decision::new(verdict, format!("permission.{key}"), reason)
        };
        let mut objections = Vec::new();
        if network != Verdict::Allow {
            let decision = objection(network, "network", &self.network_level);
            objections.push(decision.unless_set("permissions.network", "allow"));
        }
        if files != Verdict::Allow {
            let decision = objection(files, "filesystem", &self.filesystem_level);
            objections.push(decision.unless_set("permissions.filesystem", "allow"));
        }
        if code != Verdict::Allow {
            let decision = objection(code, "code_execution", &self.code_execution_level);
            objections.push(if self.runs_any_code() {
                decision.fix(ONLY_BY_ASKING)
            } else {
                decision.unless_set("permissions.code_execution", "sandboxed")
            });
        }
        objections
    }
}

/// Every objection to an install, in the order in which the SDK looks for them.
pub fn check_install(
    trust: Trust,
    permissions: Option<&Permissions>,
    settings: &Settings,
) -> Vec<Decision> {
    let least = settings.trust.minimum_trust_level;
    if trust < least {
        let fix = format!(
            "if you trust it, install it with `--trust {least}`, or add its publisher's key with `agentnode trust add`"
        );
        let reason = format!("its trust level is {trust}, and your minimum is {least}");
        return vec![Decision::new(Verdict::Deny, "trust_level", reason).fix(fix)];
    }
    permissions
        .map(|permissions| permissions.against(settings))
        .unwrap_or_default()
}

/// As `check_install`. The SDK stops at the first; a yes to that one must not waive the others.
pub fn check_run(
    trust: Trust,
    permissions: Option<&Permissions>,
    settings: &Settings,
) -> Vec<Decision> {
    let mut objections = check_install(trust, permissions, settings);
    let for_secrets = |what: &str| {
        let reason = format!("{what}, and your variables hold secrets");
        Decision::new(Verdict::Prompt, "environment.has_secrets", reason).fix(DESPITE_SECRETS)
    };
    match permissions {
        None if trust < Trust::Verified => {
            let reason = "it is unverified, and declares no permissions";
            objections.push(Decision::new(Verdict::Prompt, "trust_level", reason));
        }
        None if settings.has_secrets => objections.push(for_secrets("it declares no permissions")),
        Some(permissions)
            if settings.has_secrets
                && settings.permissions.network == Verdict::Allow
                && trust < Trust::Trusted
                && permissions.network() != Reach::None =>
        {
            objections.push(for_secrets("it uses the network, is less than trusted"));
        }
        _ => {}
    }
    objections
}
