//! The container engine. Nothing outside this module knows its client.

mod archive;
mod cleanup;
mod endpoint;
mod guest;
mod hardening;
mod images;
mod launch;
mod loader;
mod recipes;
mod sessions;
mod support;
mod trees;

use std::collections::HashMap;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as ClientError;

use serde::{Deserialize, Serialize};

use crate::error::{Code, Error, Result, causes};
use crate::policy::Name;
use crate::state::{State, files};
pub use endpoint::Endpoint;
pub use guest::{GUEST_PATH, has_guest_for};
pub use images::{Image, Progress};
pub use launch::{Container, Launch};
pub use recipes::{Recipe, RecipeInputs};

/// An engine that doesn't answer a simple question in this time is treated as absent.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const INFO_KEPT: Duration = Duration::from_secs(600);
/// Older engines lack settings that the sandbox needs.
const OLDEST_DOCKER: (u32, u32) = (20, 10);

const OWNER_LABEL: &str = "agentnode.owner";
const ROLE_LABEL: &str = "agentnode.role";
const TURN_LABEL: &str = "agentnode.turn";

#[derive(Clone)]
pub struct Engine {
    docker: Docker,
    endpoint: Endpoint,
    state: State,
}

/// What the engine says about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    pub version: String,
    pub architecture: String,
    pub cpus: u32,
    os: String,
    missing_limits: Vec<String>,
    seccomp: bool,
}

#[derive(Serialize, Deserialize)]
struct Remembered {
    version: u32,
    identity: String,
    info: Info,
}

impl Engine {
    pub fn connect(state: &State) -> Result<Self> {
        let endpoint = Endpoint::resolve()?;
        endpoint.check_usable()?;
        let docker =
            Docker::connect_with_host(endpoint.url()).map_err(|cause| endpoint.unavailable(&causes(&cause)))?;
        Ok(Self { docker, endpoint, state: state.clone() })
    }

    pub async fn info(&self) -> Result<Info> {
        let info = match tokio::time::timeout(ANSWER_WITHIN, self.docker.info()).await {
            Ok(Ok(info)) => info,
            Ok(Err(cause)) => return Err(self.endpoint.unavailable(&causes(&cause))),
            Err(_) => return Err(self.endpoint.unavailable("it did not answer in 10 s")),
        };
        let limits = [("memory", info.memory_limit), ("swap", info.swap_limit), ("processes", info.pids_limit)];
        let mut security = info.security_options.iter().flatten();
        Ok(Info {
            seccomp: security.any(|option| option.contains("name=seccomp") && !option.contains("unconfined")),
            version: info.server_version.unwrap_or_default(),
            architecture: info.architecture.unwrap_or_default(),
            cpus: info.ncpu.and_then(|cpus| cpus.try_into().ok()).unwrap_or(1),
            os: info.os_type.unwrap_or_default(),
            missing_limits: limits
                .into_iter()
                .filter(|(_, works)| *works != Some(true))
                .map(|(name, _)| name.into())
                .collect(),
        })
    }

    /// As `info`, which is slow, or what that said a short while ago of an engine that was fit. Each
    /// container is inspected, and its guest asked about seccomp, so a stale answer lets nothing through.
    pub async fn recent_info(&self) -> Result<Info> {
        let (path, identity) = (self.state.root().join("engine.json"), self.endpoint.identity());
        let is_recent = path
            .metadata()
            .and_then(|file| file.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age < INFO_KEPT));
        let known = files::read_json::<Remembered>(&path, 1)
            .ok()
            .flatten()
            .filter(|known| is_recent && known.identity == identity);
        if let Some(known) = known {
            return Ok(known.info);
        }
        let info = self.info().await?;
        if info.check_all().is_ok() {
            let _ = files::write_json(&path, &Remembered { version: 1, identity, info: info.clone() });
        }
        Ok(info)
    }

    /// Equal for two containers only if their requests would be, but for their names.
    pub fn describe_request(&self, image: &crate::policy::Pin, limits: &crate::policy::Limits) -> serde_json::Value {
        let request = hardening::request(&image.to_string(), limits, Vec::new(), HashMap::new());
        serde_json::json!([self.endpoint.identity(), guest::GUEST_HASH, env!("CARGO_PKG_VERSION"), request])
    }

    fn labels(&self, role: &str, turn: Option<&Name>) -> HashMap<String, String> {
        let labels = [(OWNER_LABEL, self.state.owner()), (ROLE_LABEL, role)];
        let turn = turn.map(|turn| (TURN_LABEL, turn.as_str()));
        labels.into_iter().chain(turn).map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}

impl Info {
    pub fn check_all(&self) -> Result<()> {
        self.check_linux().and(self.check_version()).and(self.check_limits()).and(self.check_seccomp())
    }

    pub fn check_linux(&self) -> Result<()> {
        if self.os == "linux" {
            return Ok(());
        }
        let cause = format!("the engine runs {} containers", self.os);
        Err(Error::new(Code::EngineUnsupported, cause).fix("switch it to Linux containers"))
    }

    pub fn check_version(&self) -> Result<()> {
        let mut numbers = self.version.split(|it: char| !it.is_ascii_digit()).map(str::parse::<u32>);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < OLDEST_DOCKER => {
                Err(Error::new(Code::EngineUnsupported, format!("the engine is version {}", self.version))
                    .fix("use Docker 20.10 or later"))
            }
            _ => Ok(()),
        }
    }

    pub fn check_limits(&self) -> Result<()> {
        if self.missing_limits.is_empty() {
            return Ok(());
        }
        let cause = format!("the engine can't limit {}", self.missing_limits.join(" or "));
        Err(Error::new(Code::EngineUnsupported, cause)
            .fix("boot its machine with cgroup v2, or with `cgroup_enable=memory swapaccount=1`"))
    }

    pub fn check_seccomp(&self) -> Result<()> {
        if self.seccomp {
            return Ok(());
        }
        Err(Error::new(Code::EngineUnsupported, "the engine applies no seccomp filter")
            .fix("remove `seccomp-profile` from its daemon.json, and restart it"))
    }
}

fn status_of(error: &ClientError) -> Option<u16> {
    match error {
        ClientError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// The engine's own words, without the client's wrapping.
fn reason_of(error: &ClientError) -> String {
    match error {
        ClientError::DockerResponseServerError { message, .. } => message.trim().to_owned(),
        ClientError::DockerStreamError { error } => error.trim().to_owned(),
        other => causes(other),
    }
}

fn failed(step: &str) -> impl Fn(ClientError) -> Error + '_ {
    move |cause| {
        Error::new(Code::EngineFailed, format!("the engine failed to {step}: {}", reason_of(&cause)))
            .fix("run `agentnode sandbox doctor`")
    }
}

/// Turns "no such thing" into `None`.
fn found<T>(answer: Result<T, ClientError>) -> Result<Option<T>, ClientError> {
    match answer {
        Err(error) if status_of(&error) == Some(404) => Ok(None),
        other => other.map(Some),
    }
}
