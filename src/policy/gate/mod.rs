//! The decisions about a package's run: allow, prompt or deny. What isn't recognised counts as the worst.

mod actions;
mod input;
mod permissions;
mod settings;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
pub use actions::{ACTION_TYPES, Action};
pub use input::{Findings, check_arguments_for_server};
pub use permissions::{Files, Permissions, Reach, check_install, check_run};
pub use settings::{ModelCaps, Settings};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Trust {
    #[default]
    Unverified,
    Verified,
    Trusted,
    Curated,
}

impl Trust {
    pub fn parse(text: &str) -> Result<Self> {
        let all = [
            Self::Unverified,
            Self::Verified,
            Self::Trusted,
            Self::Curated,
        ];
        all.into_iter()
            .find(|level| level.as_str().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| {
                Error::usage(
                    format!("`{text}` is not a trust level"),
                    crate::text::suggest(text, all.map(Self::as_str)),
                )
            })
    }

    pub fn as_str(self) -> &'static str {
        ["unverified", "verified", "trusted", "curated"][self as usize]
    }
}

impl std::fmt::Display for Trust {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// In order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Prompt,
    Deny,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        ["allow", "prompt", "deny"][self as usize]
    }
}

impl From<bool> for Verdict {
    fn from(allowed: bool) -> Self {
        if allowed { Self::Allow } else { Self::Deny }
    }
}

/// Its words are recorded, so they never quote a tool's input.
#[derive(Clone, Debug, Serialize)]
pub struct Decision {
    pub action: Verdict,
    pub reason: String,
    /// The check that decided, by the Python SDK's name for it.
    pub source: String,
    #[serde(skip)]
    pub fix: Option<String>,
}

impl Decision {
    pub fn new(action: Verdict, source: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            action,
            reason: reason.into(),
            source: source.into(),
            fix: None,
        }
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    fn unless_set(self, key: &str, value: &str) -> Self {
        self.fix(format!(
            "to allow such packages, run `agentnode config set {key} {value}`"
        ))
    }
}
