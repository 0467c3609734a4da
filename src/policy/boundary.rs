//! What a policy asks of the engine beyond the usual, and what it may fall short of.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{FromText, Name};
use crate::error::{Error, Result};
use crate::text;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Boundary {
    /// An OCI runtime, or a cluster's RuntimeClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Name>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub waive: BTreeSet<EngineLimit>,
}

impl Boundary {
    /// A turn that works for another has that one's runtime and waivers, unless it names a runtime
    /// itself.
    pub fn inherit(&mut self, above: &Self) {
        self.runtime = self.runtime.take().or(above.runtime.clone());
        self.waive.extend(&above.waive);
    }
}

/// A limit that the engine enforces, and that some can't.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineLimit {
    Memory,
    Swap,
    Cpus,
    Pids,
}

impl EngineLimit {
    pub const ALL: [Self; 4] = [Self::Memory, Self::Swap, Self::Cpus, Self::Pids];

    pub fn name(self) -> &'static str {
        ["memory", "swap", "cpus", "pids"][self as usize]
    }

    pub fn listed(limits: &BTreeSet<Self>) -> String {
        limits
            .iter()
            .map(|limit| limit.name())
            .collect::<Vec<_>>()
            .join(",")
    }
}

impl fmt::Display for EngineLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromText for EngineLimit {
    fn from_text(typed: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|limit| limit.name().eq_ignore_ascii_case(typed.trim()))
            .ok_or_else(|| {
                let fix = text::suggest(typed.trim(), Self::ALL.map(Self::name));
                Error::usage(format!("`{typed}` is not a limit that can be waived"), fix)
            })
    }
}

impl FromText for Name {
    fn from_text(text: &str) -> Result<Self> {
        Self::parse(&text.trim().to_ascii_lowercase())
    }
}
