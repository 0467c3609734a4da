//! Docker, and Podman through the same API.
//!
//! An engine may drop a setting silently, so each container is inspected before it starts. Start
//! reading at `hardening.rs`, which has the request and that check, and then `launch.rs`.

mod archive;
mod cleanup;
mod discovery;
mod endpoint;
mod environments;
mod hardening;
mod images;
mod launch;
mod loader;
mod podman;
mod recipes;
mod sessions;
mod stages;
mod support;
mod transport;
mod trees;
mod underlays;

use std::collections::HashMap;
use std::time::Duration;

use bollard::errors::Error as ClientError;
use bollard::models::SystemInfoCgroupVersionEnum as CgroupVersion;

use super::guest::GUEST_HASH;
use super::info::{Product, Seccomp, rust_name};
use super::{Image, Info, Launch, OWNER_LABEL, ROLE_LABEL, SESSION_LABEL, TURN_LABEL};
use crate::error::{Code, Error, Result, causes};
use crate::policy::{EngineLimit, Name};
use crate::state::State;
pub use endpoint::Endpoint;

/// An engine that doesn't answer a simple question in this time is treated as absent.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// Podman runs several programs to describe itself, which is slow on a busy machine.
const DESCRIBED_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Docker {
    client: bollard::Docker,
    endpoint: Endpoint,
    pub(super) state: State,
}

impl Docker {
    pub fn connect(state: &State, endpoint: Endpoint) -> Result<Self> {
        endpoint.check_present()?;
        endpoint.check_permission()?;
        Ok(Self {
            client: transport::client_for(&endpoint)?,
            endpoint,
            state: state.clone(),
        })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Ends when an answer is overdue, with how long that took. An engine that answers a ping is only busy.
    async fn patience(&self) -> Duration {
        let started = tokio::time::Instant::now();
        tokio::time::sleep(ANSWER_WITHIN / 2).await;
        let pinged = tokio::time::timeout(ANSWER_WITHIN / 2, self.client.ping()).await;
        let limit = if matches!(pinged, Ok(Ok(_))) {
            DESCRIBED_WITHIN
        } else {
            ANSWER_WITHIN
        };
        tokio::time::sleep_until(started + limit).await;
        limit
    }

    pub(super) async fn info(&self) -> Result<Info> {
        let asking = async { tokio::try_join!(self.client.info(), self.client.version()) };
        let (info, version) = tokio::select! {
            answers = asking => answers.map_err(|cause| self.endpoint.unavailable(&reason_of(&cause)))?,
            waited = self.patience() => {
                return Err(self.endpoint.unavailable(&format!("it did not answer in {} s", waited.as_secs())));
            }
        };
        let security = info.security_options.unwrap_or_default();
        let is_podman = version
            .components
            .iter()
            .flatten()
            .any(|component| component.name.starts_with("Podman"));
        // Podman 4 doesn't say so, but its socket is its user's.
        let is_rootless = security.iter().any(|option| option == "name=rootless")
            || (is_podman && self.endpoint.is_a_users());
        let works = |claimed: Option<bool>| match info.cgroup_version {
            // Podman claims every limit there, and applies none.
            Some(CgroupVersion::_1) if is_rootless => false,
            // There it denies some that it has. Each guest is asked anyway.
            Some(CgroupVersion::_2) if is_podman => true,
            _ => claimed == Some(true),
        };
        let limits = EngineLimit::ALL.into_iter().zip([
            info.memory_limit,
            info.swap_limit,
            info.cpu_cfs_quota,
            info.pids_limit,
        ]);
        let product = if is_podman {
            Product::Podman
        } else {
            Product::Docker
        };
        Ok(Info {
            product,
            seccomp: seccomp_of(product, &security),
            version: info.server_version.unwrap_or_default(),
            architecture: rust_name(&info.architecture.unwrap_or_default()),
            cpus: info.ncpu.and_then(|cpus| cpus.try_into().ok()).or(Some(1)),
            os: info.os_type.unwrap_or_default(),
            is_rootless,
            missing_limits: limits
                .filter(|(_, claimed)| !works(*claimed))
                .map(|(limit, _)| limit)
                .collect(),
            fix_for_limits: None,
            runtimes: Some(info.runtimes.unwrap_or_default().into_keys().collect()),
        })
    }

    /// Differs whenever the request for the same container would.
    pub fn fingerprint(&self) -> serde_json::Value {
        serde_json::json!([
            self.endpoint.identity(),
            GUEST_HASH,
            env!("CARGO_PKG_VERSION"),
            hardening::sealed()
        ])
    }

    fn labels(&self, role: &str, turn: Option<&Name>) -> HashMap<String, String> {
        let labels = [(OWNER_LABEL, self.state.owner()), (ROLE_LABEL, role)];
        let turn = turn.map(|turn| (TURN_LABEL, turn.as_str()));
        labels
            .into_iter()
            .chain(turn)
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect()
    }
}

/// Only a Docker of version 23 or later gives its profile these names, and only that takes `builtin` in a request.
fn seccomp_of(product: Product, security: &[String]) -> Seccomp {
    let Some(option) = security
        .iter()
        .find(|option| option.contains("name=seccomp"))
    else {
        return Seccomp::Unavailable;
    };
    match (
        product,
        option
            .split(',')
            .find_map(|part| part.strip_prefix("profile=")),
    ) {
        (Product::Docker, Some("builtin" | "unconfined")) => Seccomp::Builtin,
        (_, Some("unconfined")) => Seccomp::Unavailable,
        _ => Seccomp::ByDefault,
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
        Error::new(
            Code::EngineFailed,
            format!("the engine failed to {step}: {}", reason_of(&cause)),
        )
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
