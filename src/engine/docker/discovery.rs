//! Finds the engine the way the Docker CLI does, and Podman where there is no Docker.

use std::path::Path;

use super::endpoint::Endpoint;
use super::podman;
use crate::engine::EngineChoice;
use crate::error::{Code, Error, Result};
use crate::state::{State, variable};

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";

impl Endpoint {
    /// An engine that the user named is never passed over for another.
    pub async fn find(state: &State, choice: &EngineChoice) -> Result<Self> {
        if let Some(named) = Self::named(choice)? {
            return Ok(named);
        }
        let usual = Self::socket(Path::new(DEFAULT_SOCKET));
        if *choice != EngineChoice::Podman {
            let rootless = variable("XDG_RUNTIME_DIR")
                .map(|dir| Self::socket(&Path::new(&dir).join("docker.sock")));
            let docker = [usual.clone()]
                .into_iter()
                .chain(rootless)
                .find(Self::is_listening);
            if docker.is_some()
                || *choice == EngineChoice::Docker
                || usual.check_permission().is_err()
            {
                return Ok(docker.unwrap_or(usual));
            }
        }
        match podman::find(state).await? {
            None if *choice == EngineChoice::Podman => Err(Error::new(
                Code::EngineUnavailable,
                "there is no Podman on this machine",
            )
            .fix("install it, or point CONTAINER_HOST at its socket")),
            podman => Ok(podman.unwrap_or(usual)),
        }
    }
}
