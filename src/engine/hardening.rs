//! The request for a sealed container, and the check that the engine honoured all of it.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
    ResourcesUlimits,
};

use super::GUEST_PATH;
use crate::policy::Limits;
use crate::wire::message::WRITABLE;

pub const USER_ID: u64 = 1000;
pub const HOSTNAME: &str = "agentnode";

/// Nothing about the command is in here. That goes over the wire, out of sight of `docker inspect`.
pub fn request(
    image: &str,
    limits: &Limits,
    mounts: Vec<Mount>,
    labels: HashMap<String, String>,
) -> ContainerCreateBody {
    let memory = Some(limits.memory_bytes as i64);
    let host_config = HostConfig {
        readonly_rootfs: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        network_mode: Some("none".into()),
        ipc_mode: Some("private".into()),
        // The guest is the name server, and listens on ports such as 443, with no capability.
        dns: Some(vec!["127.0.0.1".into()]),
        dns_search: Some(vec![".".into()]),
        sysctls: Some([("net.ipv4.ip_unprivileged_port_start".into(), "0".into())].into()),
        // The wire must not be written to the engine's disk.
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        memory,
        memory_swap: memory,
        nano_cpus: Some((limits.cpus * 1e9) as i64),
        pids_limit: Some(limits.pids.into()),
        // A core dump would land in the workspace, or with the host's crash handler.
        ulimits: Some(vec![ResourcesUlimits { name: Some("core".into()), soft: Some(0), hard: Some(0) }]),
        // An engine that adds its own init by default would take the wire from the guest.
        init: Some(false),
        auto_remove: Some(true),
        mounts: Some(mounts),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(image.into()),
        hostname: Some(HOSTNAME.into()),
        user: Some(format!("{USER_ID}:{USER_ID}")),
        entrypoint: Some(vec![GUEST_PATH.into()]),
        working_dir: Some("/".into()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        // Still a namespace of its own with loopback, and the engine starts it much sooner.
        network_disabled: Some(true),
        // The guest sees the end of its stdin as soon as the runner is gone.
        open_stdin: Some(true),
        stdin_once: Some(true),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        tty: Some(false),
        labels: Some(labels),
        host_config: Some(host_config),
        ..Default::default()
    }
}

/// The settings that the created container lacks. Engines drop what they can't do, often silently.
pub fn dropped(asked: &ContainerCreateBody, created: &ContainerInspectResponse) -> Vec<&'static str> {
    let wanted = asked.host_config.clone().unwrap_or_default();
    let host = created.host_config.clone().unwrap_or_default();
    let config = created.config.clone().unwrap_or_default();
    let none = |list: &Option<Vec<String>>| list.as_ref().is_none_or(Vec::is_empty);
    let own_namespace = |mode: &Option<String>| matches!(mode.as_deref(), None | Some("" | "private"));
    let security = host.security_opt.clone().unwrap_or_default();
    let mounts = created.mounts.clone().unwrap_or_default();
    let mut writable: Vec<_> =
        mounts.iter().filter(|mount| mount.rw != Some(false)).map(|mount| mount.destination.as_deref()).collect();
    let mut allowed = WRITABLE.map(Some);
    writable.sort_unstable();
    allowed.sort_unstable();

    let checks = [
        ("the pinned image", created.image == asked.image),
        ("the guest as entrypoint", config.entrypoint == asked.entrypoint && host.init != Some(true)),
        ("uid 1000", config.user == asked.user && none(&host.group_add)),
        ("the read-only root", host.readonly_rootfs == Some(true)),
        ("no capabilities", host.cap_drop == wanted.cap_drop && none(&host.cap_add) && host.privileged != Some(true)),
        ("no-new-privileges", security.iter().any(|option| option == "no-new-privileges")),
        ("the seccomp filter", !security.iter().any(|option| option.contains("unconfined"))),
        ("no network", host.network_mode == wanted.network_mode),
        ("its own namespaces", [&host.pid_mode, &host.ipc_mode, &host.uts_mode].into_iter().all(own_namespace)),
        ("no host mount", none(&host.binds) && mounts.iter().all(|mount| mount.typ.as_deref() == Some("volume"))),
        ("the set of writable directories", writable == allowed),
        ("no host device", host.devices.as_ref().is_none_or(Vec::is_empty)),
        ("no log", host.log_config.and_then(|log| log.typ).as_deref() == Some("none")),
        ("the memory limit", host.memory == wanted.memory),
        ("no swap", host.memory_swap == wanted.memory_swap),
        ("the CPU limit", host.nano_cpus == wanted.nano_cpus),
        ("the process limit", host.pids_limit == wanted.pids_limit),
        ("removal when the runner dies", host.auto_remove == Some(true) && config.stdin_once == Some(true)),
    ];
    checks.into_iter().filter(|(_, kept)| !kept).map(|(setting, _)| setting).collect()
}
