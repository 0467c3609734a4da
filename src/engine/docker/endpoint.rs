//! An engine's address, as the Docker CLI reads it from variables and contexts.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::engine::EngineChoice;
use crate::error::{Code, Error, Result};
use crate::state::{files, variable};

/// Docker's port for plain text.
const PLAIN_PORT: &str = ":2375";

#[derive(Clone, Debug)]
pub struct Endpoint {
    url: String,
    /// With TLS: the directory that may hold `ca.pem`, `cert.pem` and `key.pem`.
    pub(super) certificates: Option<PathBuf>,
}

impl Endpoint {
    /// The one that a variable or a context names.
    pub fn named(choice: &EngineChoice) -> Result<Option<Self>> {
        if *choice == EngineChoice::Podman {
            return variable("CONTAINER_HOST")
                .map(|url| Self::at(&url, None))
                .transpose();
        }
        let Some(url) = variable("DOCKER_HOST") else {
            return of_context();
        };
        let own = variable("DOCKER_CERT_PATH").map(PathBuf::from);
        let wants_tls = variable("DOCKER_TLS_VERIFY")
            .or(variable("DOCKER_TLS"))
            .is_some()
            || url.starts_with("https://")
            || (own.is_some() && !url.trim_end_matches('/').ends_with(PLAIN_PORT));
        Self::at(&url, wants_tls.then(|| own.unwrap_or_else(docker_dir))).map(Some)
    }

    pub(super) fn at(url: &str, certificates: Option<PathBuf>) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("tcp", url));
        match scheme.to_ascii_lowercase().as_str() {
            scheme @ ("unix" | "ssh") => Ok(Self {
                url: format!("{scheme}://{rest}"),
                certificates: None,
            }),
            scheme @ ("tcp" | "https") if !rest.starts_with('/') => {
                let certificates = certificates.or((scheme == "https").then(docker_dir));
                let rest = rest.trim_end_matches('/');
                let usual_port = if certificates.is_some() {
                    ":2376"
                } else {
                    PLAIN_PORT
                };
                let has_port = rest
                    .rsplit_once(':')
                    .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
                Ok(Self {
                    url: format!("tcp://{rest}{}", if has_port { "" } else { usual_port }),
                    certificates,
                })
            }
            _ => Err(Error::new(
                Code::EngineUnsupported,
                format!("the engine at `{url}` is reached in a way that agentnode doesn't support"),
            )
            .fix("give a unix://, tcp:// or ssh:// address")),
        }
    }

    pub(super) fn socket(path: &Path) -> Self {
        Self {
            url: format!("unix://{}", path.display()),
            certificates: None,
        }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// An engine that restarts mostly makes its socket anew.
    pub(in crate::engine) fn identity(&self) -> String {
        let socket = self
            .url
            .strip_prefix("unix://")
            .and_then(|path| std::fs::metadata(path).ok());
        format!(
            "{} {:?}",
            self.url,
            socket.map(|found| (found.ino(), found.ctime(), found.ctime_nsec()))
        )
    }

    pub(super) fn is_a_users(&self) -> bool {
        self.url
            .strip_prefix("unix://")
            .and_then(|path| std::fs::metadata(path).ok())
            .is_some_and(|socket| socket.uid() != 0)
    }

    pub(in crate::engine) fn is_listening(&self) -> bool {
        self.socket_error().is_none()
    }

    fn socket_error(&self) -> Option<io::Error> {
        UnixStream::connect(self.url.strip_prefix("unix://")?).err()
    }

    pub fn check_present(&self) -> Result<()> {
        match self.socket_error() {
            Some(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                Err(self.unavailable(&error.to_string()))
            }
            _ => Ok(()),
        }
    }

    pub fn check_permission(&self) -> Result<()> {
        match self.socket_error() {
            Some(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(Error::new(
                Code::EngineUnavailable,
                format!("this user may not open the engine's socket, {}", self.url),
            )
            .fix("run `sudo usermod -aG docker $USER` and log in again, or use rootless Docker, or `--engine podman`")),
            _ => Ok(()),
        }
    }

    pub(super) fn unavailable(&self, cause: &str) -> Error {
        let fix = match (self.url.split_once("://"), &self.certificates) {
            (Some(("ssh", _)), _) => {
                "check that `ssh HOST docker version` works without asking anything".into()
            }
            (_, Some(dir)) => format!(
                "check the address, and the certificates in `{}`",
                dir.display()
            ),
            (Some(("tcp", _)), None) => {
                "check the address; if the engine uses TLS, set DOCKER_TLS_VERIFY=1".into()
            }
            _ => "install and start Docker or Podman, point DOCKER_HOST at a running engine, or on Linux use `--engine native`"
                .to_owned(),
        };
        Error::new(
            Code::EngineUnavailable,
            format!("no container engine answers at {}: {cause}", self.url),
        )
        .fix(fix)
    }
}

fn docker_dir() -> PathBuf {
    let home = || Some(std::env::home_dir()?.join(".docker"));
    variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(home)
        .unwrap_or_default()
}

fn of_context() -> Result<Option<Endpoint>> {
    let dir = docker_dir();
    let read = |path: PathBuf| serde_json::from_str::<Value>(&files::read_text(&path).ok()??).ok();
    let current = || {
        Some(
            read(dir.join("config.json"))?["currentContext"]
                .as_str()?
                .to_owned(),
        )
    };
    let Some(name) = variable("DOCKER_CONTEXT")
        .or_else(current)
        .filter(|name| !["", "default"].contains(&name.as_str()))
    else {
        return Ok(None);
    };
    let id = hex::encode(Sha256::digest(&name));
    let meta = read(dir.join("contexts/meta").join(&id).join("meta.json")).unwrap_or_default();
    let host = meta["Endpoints"]["docker"]["Host"]
        .as_str()
        .ok_or_else(|| {
            Error::new(
                Code::EngineUnavailable,
                format!("there is no Docker context `{name}`"),
            )
            .fix("choose one from `docker context ls`, or unset DOCKER_CONTEXT")
        })?;
    if meta["Endpoints"]["docker"]["SkipTLSVerify"] == true && host.starts_with("tcp://") {
        return Err(Error::new(
            Code::EngineUnsupported,
            format!("the Docker context `{name}` would trust any server"),
        )
        .fix("give it the engine's CA, in place of `skip-tls-verify`"));
    }
    Endpoint::at(
        host,
        Some(dir.join("contexts/tls").join(id).join("docker")).filter(|dir| dir.exists()),
    )
    .map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_get_dockers_defaults() {
        let tls = || Some(PathBuf::from("/certs"));
        for (typed, certificates, url) in [
            ("build", None, "tcp://build:2375"),
            ("TCP://build/", tls(), "tcp://build:2376"),
            ("tcp://[::1]", None, "tcp://[::1]:2375"),
            ("https://build:1", None, "tcp://build:1"),
        ] {
            assert_eq!(Endpoint::at(typed, certificates).unwrap().url, url);
        }
        assert!(
            Endpoint::at("https://build:1", None)
                .unwrap()
                .certificates
                .is_some()
        );
        assert!(
            ["npipe:////./pipe/docker", "/var/run/docker.sock"]
                .iter()
                .all(|url| Endpoint::at(url, None).is_err())
        );
    }
}
