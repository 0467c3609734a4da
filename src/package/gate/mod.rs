//! The decisions about a package's run: allow, prompt or deny.
//!
//! It trusts the user's settings. What a package declares, and a call's input, are hostile, and
//! what isn't recognised counts as the worst. Start reading at [`check_run`].

mod actions;
mod input;
mod permissions;
mod settings;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use crate::policy::{Trust, Verdict};
pub use actions::{ACTION_TYPES, Action};
pub use input::{Findings, check_arguments_for_server};
pub use permissions::{Files, Permissions, Reach, check_install, check_run};
pub use settings::{ModelCaps, Settings};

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
