//! What only Podman needs. It has no daemon, so where no socket is enabled, its service is started.

use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bollard::models::{Mount, VolumeCreateRequest};

use super::{ANSWER_WITHIN, Docker, Endpoint, failed};
use crate::error::{Code, Context, Error, Result};
use crate::policy::EngineLimit;
use crate::state::{State, variable};
use crate::wire::etc::USER_ID;
use crate::wire::message::WRITABLE;

/// The service ends by itself when it has had no connection for this long.
const IDLE_SECONDS: &str = "300";

/// `None` if there is no Podman.
pub async fn find(state: &State) -> Result<Option<Endpoint>> {
    if let Some(url) = variable("CONTAINER_HOST") {
        return Endpoint::at(&url, None).map(Some);
    }
    let user = rustix::process::geteuid();
    let usual_dir = || {
        if user.is_root() {
            "/run".into()
        } else {
            format!("/run/user/{}", user.as_raw())
        }
    };
    let runtime_dir = PathBuf::from(variable("XDG_RUNTIME_DIR").unwrap_or_else(usual_dir));
    let sockets = [
        runtime_dir.join("podman/podman.sock"),
        Path::new(&usual_dir()).join("podman/podman.sock"),
    ];
    let own = Endpoint::socket(&state.root().join("podman.sock"));
    let mut candidates = sockets
        .iter()
        .map(|path| Endpoint::socket(path))
        .chain([own.clone()]);
    if let Some(listening) = candidates.find(Endpoint::is_listening) {
        return Ok(Some(listening));
    }
    let _lock = state.wait_for_lock("podman").await?;
    if own.is_listening() {
        Ok(Some(own))
    } else {
        start_service(state, own).await
    }
}

async fn start_service(state: &State, own: Endpoint) -> Result<Option<Endpoint>> {
    let step = || "cannot start Podman's service";
    let mut log = tempfile::tempfile_in(state.root()).context(Code::StateFailed, step)?;
    let mut podman = Command::new("podman");
    podman
        .args(["system", "service", "--time", IDLE_SECONDS, own.url()])
        .current_dir("/")
        .process_group(0);
    // It outlives this run, so it gets no key.
    let is_needed = |name: &str| {
        [
            "PATH",
            "HOME",
            "USER",
            "TMPDIR",
            "DBUS_SESSION_BUS_ADDRESS",
            "REGISTRY_AUTH_FILE",
        ]
        .contains(&name)
            || ["XDG_", "CONTAINERS_", "SSL_CERT_"]
                .iter()
                .any(|start| name.starts_with(start))
            || name.to_ascii_uppercase().ends_with("_PROXY")
    };
    podman
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_needed)));
    podman
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone().context(Code::StateFailed, step)?);
    let mut service = match podman.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        spawned => spawned.context(Code::EngineUnavailable, step)?,
    };
    let started = Instant::now();
    while !own.is_listening() {
        if !matches!(service.try_wait(), Ok(None)) || started.elapsed() > ANSWER_WITHIN {
            let mut words = String::new();
            let _ = (
                service.kill(),
                service.wait(),
                log.rewind(),
                log.take(4096).read_to_string(&mut words),
            );
            return Err(Error::new(
                Code::EngineUnavailable,
                format!("{}: {}", step(), words.trim().lines().last().unwrap_or("it did not listen")),
            )
            .fix("check that `podman info` works, or start its socket and point CONTAINER_HOST at that"));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    std::thread::spawn(move || service.wait());
    Ok(Some(own))
}

/// Those whose controller a runtime says it lacks: crun by the controller's name, and runc by its file's.
pub fn limits_named_in(failure: &str) -> Vec<EngineLimit> {
    let controllers = ["memory", "memory", "cpu", "pids"];
    let is_named = |name: &str| {
        [format!("controller `{name}`"), format!("{name}.max")]
            .iter()
            .any(|words| failure.contains(words))
    };
    EngineLimit::ALL
        .into_iter()
        .zip(controllers)
        .filter(|(_, name)| is_named(name))
        .map(|(limit, _)| limit)
        .collect()
}

/// A container whose volumes have names goes by its own name, and not by its id.
pub fn own_volumes(container: &str) -> Vec<String> {
    if !container.starts_with("agentnode-") {
        return Vec::new();
    }
    WRITABLE
        .iter()
        .map(|dir| own_volume(container, dir))
        .collect()
}

pub fn own_volume(container: &str, dir: &str) -> String {
    format!("{container}{}", dir.replace('/', "-"))
}

impl Docker {
    /// Podman ignores the labels and the options of a volume that it makes for a mount.
    pub(super) async fn make_volumes(&self, mounts: &[Mount]) -> Result<()> {
        for mount in mounts {
            let (Some(_), Some(options)) = (&mount.source, &mount.volume_options) else {
                continue;
            };
            let starts_empty = options.no_copy == Some(true) && mount.read_only == Some(false);
            let driver_opts = starts_empty.then(|| {
                [
                    ("o".into(), format!("uid={USER_ID},gid={USER_ID}")),
                    ("nocopy".into(), String::new()),
                ]
                .into()
            });
            let request = VolumeCreateRequest {
                name: mount.source.clone(),
                labels: options.labels.clone(),
                driver_opts,
                ..Default::default()
            };
            self.client
                .create_volume(request)
                .await
                .map_err(failed("create a volume"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_that_a_runtime_lacks_is_a_limit() {
        assert_eq!(
            limits_named_in("crun: the requested cgroup controller `cpu` is not available"),
            [EngineLimit::Cpus]
        );
        assert_eq!(
            limits_named_in("runc: openat2 /sys/fs/cgroup/a.scope/pids.max: no such file"),
            [EngineLimit::Pids]
        );
        assert_eq!(
            limits_named_in("crun: controller `cpuset` is not available"),
            []
        );
    }
}
