//! Finds the engine the way the Docker CLI does.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::error::{Code, Error, Result};
use crate::state::{files, variable};

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";

#[derive(Clone, Debug)]
pub struct Endpoint {
    url: String,
}

impl Endpoint {
    pub fn resolve() -> Result<Self> {
        let url = match variable("DOCKER_HOST") {
            Some(url) => url,
            None => context_host()?.unwrap_or(DEFAULT_HOST.into()),
        };
        let wants_tls = variable("DOCKER_TLS_VERIFY").or(variable("DOCKER_TLS")).is_some();
        if url.starts_with("unix://") || (url.starts_with("tcp://") && !wants_tls) {
            return Ok(Self { url });
        }
        Err(unsupported(&format!("the engine at `{url}`")))
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// An engine that restarts mostly makes its socket anew.
    pub(super) fn identity(&self) -> String {
        let socket = self.url.strip_prefix("unix://").and_then(|path| std::fs::metadata(path).ok());
        format!("{} {:?}", self.url, socket.map(|it| (it.ino(), it.ctime(), it.ctime_nsec())))
    }

    pub(super) fn check_usable(&self) -> Result<()> {
        self.socket_error().map_or(Ok(()), |_| self.check_present().and(self.check_permission()))
    }

    fn socket_error(&self) -> Option<io::Error> {
        UnixStream::connect(self.url.strip_prefix("unix://")?).err()
    }

    pub fn check_present(&self) -> Result<()> {
        match self.socket_error() {
            Some(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(self.unavailable(&error.to_string())),
            _ => Ok(()),
        }
    }

    pub fn check_permission(&self) -> Result<()> {
        match self.socket_error() {
            Some(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(Error::new(
                Code::EngineUnavailable,
                format!("this user may not open the engine's socket, {}", self.url),
            )
            .fix("run `sudo usermod -aG docker $USER` and log in again, or use rootless Docker")),
            _ => Ok(()),
        }
    }

    pub(super) fn unavailable(&self, cause: &str) -> Error {
        Error::new(Code::EngineUnavailable, format!("no container engine answers at {}: {cause}", self.url))
            .fix("install and start Docker, or point DOCKER_HOST at a running engine")
    }
}

fn unsupported(what: &str) -> Error {
    Error::new(Code::EngineUnsupported, format!("{what} is reached in a way that agentnode doesn't support"))
        .fix("set DOCKER_HOST to a unix:// socket, or to tcp:// without TLS")
}

fn context_host() -> Result<Option<String>> {
    let home = || Some(std::env::home_dir()?.join(".docker"));
    let dir = variable("DOCKER_CONFIG").map(PathBuf::from).or_else(home).unwrap_or_default();
    let read = |path: PathBuf| serde_json::from_str::<Value>(&files::read_text(&path).ok()??).ok();
    let current = || Some(read(dir.join("config.json"))?["currentContext"].as_str()?.to_owned());
    let Some(name) =
        variable("DOCKER_CONTEXT").or_else(current).filter(|name| !["", "default"].contains(&name.as_str()))
    else {
        return Ok(None);
    };
    let id = hex::encode(Sha256::digest(&name));
    // Ignoring a context's certificates would fall back to plain text.
    if dir.join("contexts/tls").join(&id).exists() {
        return Err(unsupported(&format!("the Docker context `{name}`")));
    }
    let meta = read(dir.join("contexts/meta").join(id).join("meta.json")).unwrap_or_default();
    let host = meta["Endpoints"]["docker"]["Host"].as_str().ok_or_else(|| {
        Error::new(Code::EngineUnavailable, format!("there is no Docker context `{name}`"))
            .fix("choose one from `docker context ls`, or unset DOCKER_CONTEXT")
    })?;
    Ok(Some(host.to_owned()))
}
