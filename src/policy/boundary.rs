//! The engine: which one, what a policy asks of it beyond the usual, and what it may fall short of.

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
    /// A turn that works for another has that one's runtime and waivers, unless it names a runtime itself.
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

/// Where turns run. It is no part of a policy, which reads the same on every engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EngineChoice {
    /// Docker, or else Podman.
    Auto,
    Docker,
    Podman,
    Kubernetes {
        namespace: Option<String>,
    },
}

impl EngineChoice {
    pub fn parse(typed: &str) -> Result<Self> {
        let lower = typed.trim().to_ascii_lowercase();
        Ok(
            match lower
                .split_once(':')
                .map_or((lower.as_str(), None), |(kind, rest)| (kind, Some(rest)))
            {
                ("auto", None) => Self::Auto,
                ("docker", None) => Self::Docker,
                ("podman", None) => Self::Podman,
                ("kubernetes" | "k8s", namespace) => Self::Kubernetes {
                    namespace: namespace.map(String::from),
                },
                _ if lower.contains("://") => {
                    return Err(Error::usage(
                        format!("`{typed}` is an address, not an engine"),
                        "put it in DOCKER_HOST",
                    ));
                }
                _ => {
                    let fix = text::suggest(
                        &lower,
                        [
                            "auto",
                            "docker",
                            "podman",
                            "kubernetes",
                            "kubernetes:NAMESPACE",
                        ],
                    );
                    return Err(Error::usage(format!("there is no engine `{typed}`"), fix));
                }
            },
        )
    }
}
