//! Which engine a command uses. That is no part of a policy, which reads the same on every engine.

use crate::error::{Error, Result};
use crate::state::{State, config, variable};
use crate::text;

pub const ENGINE_VARIABLE: &str = "AGENTNODE_ENGINE";

/// What one command has said about its engine.
#[derive(Clone, Debug, Default)]
pub struct EngineSelection {
    /// As `--engine` names it. `None` leaves the choice to the settings.
    pub name: Option<String>,
    /// The address that it must have, for work that began on it. A context can change meanwhile.
    pub address: Option<String>,
    #[cfg(test)]
    pub in_memory: Option<super::memory::InMemory>,
}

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

impl EngineSelection {
    pub fn from_environment() -> Self {
        Self {
            name: variable(ENGINE_VARIABLE),
            ..Self::default()
        }
    }

    pub fn choice(&self, state: &State) -> Result<EngineChoice> {
        if let Some(name) = &self.name {
            return EngineChoice::parse(name);
        }
        match config::engine(state)? {
            Some(name) => EngineChoice::parse(&name),
            None => Ok(EngineChoice::Auto),
        }
    }
}

impl EngineChoice {
    pub fn parse(typed: &str) -> Result<Self> {
        let lower = typed.trim().to_ascii_lowercase();
        let (kind, namespace) = match lower.split_once(':') {
            Some((kind, namespace)) => (kind, Some(namespace)),
            None => (lower.as_str(), None),
        };
        match (kind, namespace) {
            ("auto", None) => Ok(Self::Auto),
            ("docker", None) => Ok(Self::Docker),
            ("podman", None) => Ok(Self::Podman),
            ("kubernetes" | "k8s", _) => Ok(Self::Kubernetes {
                namespace: namespace.map(String::from),
            }),
            _ if lower.contains("://") => Err(Error::usage(
                format!("`{typed}` is an address, not an engine"),
                "put it in DOCKER_HOST",
            )),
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
                Err(Error::usage(format!("there is no engine `{typed}`"), fix))
            }
        }
    }
}
