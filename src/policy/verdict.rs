//! The words of a decision, which the audit log records.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// How far the user trusts a package.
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
