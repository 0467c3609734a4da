//! The keys that take one of a few words.

pub struct Choice {
    pub key: &'static str,
    pub default: &'static str,
    pub words: &'static [&'static str],
}

const fn choice(
    key: &'static str,
    default: &'static str,
    words: &'static [&'static str],
) -> Choice {
    Choice {
        key,
        default,
        words,
    }
}

const VERDICTS: &[&str] = &["allow", "prompt", "deny"];
pub const BOOLEAN: &[&str] = &["true", "false"];
pub const CHOICES: [Choice; 19] = [
    choice("auto_upgrade_policy", "safe", &["safe", "off"]),
    choice("install_confirmation", "auto", &["auto", "prompt"]),
    choice(
        "trust.minimum_trust_level",
        "verified",
        &["verified", "trusted", "curated"],
    ),
    choice("permissions.network", "prompt", VERDICTS),
    choice("permissions.filesystem", "prompt", VERDICTS),
    choice(
        "permissions.code_execution",
        "sandboxed",
        &["sandboxed", "prompt", "deny"],
    ),
    choice("credentials.require_before_auto_install", "true", BOOLEAN),
    choice(
        "risk_policies.external_write_capable",
        "log",
        &["allow", "log", "prompt", "deny"],
    ),
    choice("guard.delete", "prompt", VERDICTS),
    choice("guard.write_external", "prompt", VERDICTS),
    choice("guard.execute", "prompt", VERDICTS),
    choice("guard.credential_use", "prompt", VERDICTS),
    choice("guard.network_egress", "allow", VERDICTS),
    choice("guard.write_local", "allow", VERDICTS),
    choice("guard.read", "allow", VERDICTS),
    choice("guard.compute", "allow", VERDICTS),
    choice("guard.unknown", "prompt", VERDICTS),
    choice("agent_sandbox.enabled", "true", BOOLEAN),
    choice(
        "sandbox.host_trust_policy",
        "curated_only",
        &["default", "curated_only", "none"],
    ),
];
