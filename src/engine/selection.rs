//! Which engine a command uses. That is no part of a policy, which reads the same on every engine.

use crate::error::{Error, Result};
use crate::state::{State, config, variable};
use crate::text;

pub const ENGINE_VARIABLE: &str = "AGENTNODE_ENGINE";
/// The built-in engine's name, and its address.
pub const NATIVE: &str = "native";

/// What one command has said about its engine.
#[derive(Clone, Debug, Default)]
pub struct EngineSelection {
    /// As `--engine` names it. `None` leaves the choice to the settings.
    pub name: Option<String>,
    /// The address that it must have, for work that began on it. A context can change meanwhile.
    pub address: Option<String>,
    pub leaning: Leaning,
    #[cfg(test)]
    pub in_memory: Option<super::memory::InMemory>,
}

/// What the work at hand says of its engine. It counts only where the user named none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leaning {
    #[default]
    None,
    /// Its images or its files are on the native engine.
    Native,
    /// Its files are on Docker or Podman.
    Daemon,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EngineChoice {
    /// By the work's `Leaning`. With none: Docker, or else Podman, or else the native engine.
    Auto,
    Native,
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
            (NATIVE, None) => Ok(Self::Native),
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
                        NATIVE,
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
