//! What a turn may have others do: packages that are shared with it, and agents that it hands tasks
//! to.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::value::{FromText, Text};
use crate::error::{Error, Result};

const USUAL_RISKY_WORDS: &str =
    "credential delete deploy drop password payment production publish push secret token";

/// From the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Read,
    Ask,
    Write,
    Admin,
}

impl FromText for Level {
    fn from_text(text: &str) -> Result<Self> {
        let levels = [
            ("read", Self::Read),
            ("ask", Self::Ask),
            ("write", Self::Write),
            ("admin", Self::Admin),
        ];
        let found = levels
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, level)| *level).ok_or_else(|| {
            Error::usage(
                format!("`{text}` is not a connector's level"),
                "write read, ask, write or admin",
            )
        })
    }
}

/// One call of a connector's tool, and what its turn has seen so far.
#[derive(Clone, Copy, Default)]
pub struct Situation {
    pub only_reads: bool,
    pub has_network: bool,
    pub saw_private: bool,
    pub saw_untrusted: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Ruling {
    Allow,
    Ask,
    /// No earlier answer counts, and this one counts only once.
    AskAfresh,
    Deny,
}

impl Level {
    pub fn rule_on(self, call: Situation) -> Ruling {
        match self {
            Self::Read if !call.only_reads => Ruling::Deny,
            // Even a search sends its words out.
            _ if call.has_network && call.saw_private && call.saw_untrusted => Ruling::AskAfresh,
            Self::Ask => Ruling::Ask,
            // With no network, all that it changes is pending.
            Self::Write if !call.only_reads && call.has_network => Ruling::Ask,
            _ => Ruling::Allow,
        }
    }

    pub fn parse_options(options: &[String]) -> Result<Option<BTreeMap<String, Text<Self>>>> {
        if options.is_empty() {
            return Ok(None);
        }
        let mut levels = BTreeMap::new();
        for option in options {
            let (slug, level) = option.split_once('=').unwrap_or((option, "read"));
            levels.insert(slug.trim().into(), Text::parse(level)?);
        }
        Ok(Some(levels))
    }
}

/// The agents that a turn may hand a task to. Each gets no more than that turn has.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct HandOffs {
    /// These agents may be handed a task. By default none may.
    pub agents: BTreeSet<String>,
    /// If `true`, every hand-off waits for your approval. The default is `false`.
    pub ask: bool,
    /// A task that contains one of these words, in any letter case, waits for your approval. The
    /// default words are credential, delete, deploy, drop, password, payment, production, publish,
    /// push, secret and token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub risky_words: Option<Vec<String>>,
}

impl HandOffs {
    pub fn needs_approval(&self, task: &str) -> bool {
        if self.ask {
            return true;
        }
        let task = task.to_lowercase();
        let is_in_task = |word: &str| task.contains(&word.trim().to_lowercase());
        match &self.risky_words {
            Some(words) => words.iter().any(|word| is_in_task(word)),
            None => USUAL_RISKY_WORDS.split(' ').any(is_in_task),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Ruling::*;
    use super::*;

    #[test]
    fn each_level_rules_as_documented() {
        let at_each_level = |call| {
            [Level::Read, Level::Ask, Level::Write, Level::Admin].map(|level| level.rule_on(call))
        };
        let outward = Situation {
            has_network: true,
            saw_private: true,
            ..Situation::default()
        };
        assert_eq!(at_each_level(outward), [Deny, Ask, Ask, Allow]);
        assert_eq!(
            at_each_level(Situation {
                only_reads: true,
                ..outward
            }),
            [Allow, Ask, Allow, Allow]
        );
        let exposed = Situation {
            saw_untrusted: true,
            ..outward
        };
        assert_eq!(
            at_each_level(Situation {
                only_reads: true,
                ..exposed
            }),
            [AskAfresh, AskAfresh, AskAfresh, AskAfresh]
        );
        assert_eq!(
            at_each_level(Situation {
                has_network: false,
                ..exposed
            }),
            [Deny, Ask, Allow, Allow]
        );
    }
}
