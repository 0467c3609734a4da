//! The request for a sealed container, and the check that the engine honoured all of it.

use std::collections::BTreeSet;

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, HealthConfig, HostConfig, HostConfigLogConfig,
    Mount,
};

use super::{Launch, environments};
use crate::engine::info::{Product, Seccomp};
use crate::engine::{GUEST_PATH, shared_memory};
use crate::error::{Code, Error, Result};
use crate::policy::EngineLimit;
use crate::wire::etc::{HOSTNAME, USER_ID};
use crate::wire::message::{HOME, WRITABLE};

const NO_NEW_PRIVILEGES: &str = "no-new-privileges";
const BUILTIN_SECCOMP: &str = "seccomp=builtin";
const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy"];

/// Nothing about the command is in here. That goes over the wire, out of sight of `docker inspect`.
pub fn request(launch: &Launch<'_>, mounts: Vec<Mount>) -> ContainerCreateBody {
    let mut request = sealed();
    let limits = launch.limits;
    let has = |limit| !launch.info.missing_limits.contains(&limit);
    let memory = has(EngineLimit::Memory).then_some(limits.memory_bytes as i64);
    request.image = Some(launch.image.id.clone());
    let is_podman = launch.info.product == Product::Podman;
    // Podman would hand on its own, with any password in them. The guest leaves the empty ones out.
    request.env = is_podman.then(|| {
        PROXY_VARIABLES
            .iter()
            .flat_map(|name| [format!("{name}="), format!("{}=", name.to_uppercase())])
            .collect()
    });
    let mut security = vec![NO_NEW_PRIVILEGES.into()];
    // Docker Desktop's default has been no filter.
    if launch.info.seccomp == Seccomp::Builtin {
        security.push(BUILTIN_SECCOMP.into());
    }
    request.host_config = request.host_config.map(|sealed| HostConfig {
        memory,
        security_opt: Some(security),
        shm_size: Some(shared_memory(limits) as i64),
        memory_swap: if has(EngineLimit::Swap) { memory } else { None },
        nano_cpus: has(EngineLimit::Cpus).then_some((limits.cpus * 1e9) as i64),
        pids_limit: has(EngineLimit::Pids).then_some(limits.pids.into()),
        runtime: launch.boundary.runtime.as_ref().map(ToString::to_string),
        mounts: Some(mounts),
        // Podman makes it a tmpfs, with the image's open directories in it.
        tmpfs: is_podman.then(|| [("/run".into(), "mode=755,size=1m,notmpcopyup".into())].into()),
        ..sealed
    });
    if launch.is_build {
        environments::make_a_build(&mut request);
    }
    request
}

/// Each is a volume. In a build, that keeps what we put in `HOME` out of the image.
pub fn writable_dirs<'a>(launch: &Launch<'a>) -> Vec<&'a str> {
    if launch.is_build {
        return vec![HOME];
    }
    WRITABLE
        .into_iter()
        .chain(launch.more_writable.iter().map(String::as_str))
        .collect()
}

/// What every request has.
pub fn sealed() -> ContainerCreateBody {
    let host_config = HostConfig {
        readonly_rootfs: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec![NO_NEW_PRIVILEGES.into()]),
        network_mode: Some("none".into()),
        ipc_mode: Some("private".into()),
        // The guest is the name server, and listens on ports such as 443, with no capability.
        dns: Some(vec!["127.0.0.1".into()]),
        dns_search: Some(vec![".".into()]),
        sysctls: Some([("net.ipv4.ip_unprivileged_port_start".into(), "0".into())].into()),
        // The wire must not be written to the engine's disk.
        log_config: Some(HostConfigLogConfig {
            typ: Some("none".into()),
            config: None,
        }),
        // An engine that adds its own init by default would take the wire from the guest.
        init: Some(false),
        auto_remove: Some(true),
        ..Default::default()
    };
    ContainerCreateBody {
        hostname: Some(HOSTNAME.into()),
        user: Some(format!("{USER_ID}:{USER_ID}")),
        entrypoint: Some(vec![GUEST_PATH.into()]),
        working_dir: Some("/".into()),
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..Default::default()
        }),
        // Still a namespace of its own with loopback, and the engine starts it much sooner.
        network_disabled: Some(true),
        // The guest sees the end of its stdin as soon as the runner is gone.
        open_stdin: Some(true),
        stdin_once: Some(true),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        tty: Some(false),
        host_config: Some(host_config),
        ..Default::default()
    }
}

/// Engines drop what they can't do, often silently. Returns the limits that are lacking, and waived.
pub fn check(
    launch: &Launch<'_>,
    asked: &ContainerCreateBody,
    created: &ContainerInspectResponse,
) -> Result<BTreeSet<EngineLimit>> {
    let is_podman = launch.info.product == Product::Podman;
    let wanted = asked.host_config.clone().unwrap_or_default();
    let host = created.host_config.clone().unwrap_or_default();
    let config = created.config.clone().unwrap_or_default();
    let none = |list: &Option<Vec<String>>| list.as_ref().is_none_or(Vec::is_empty);
    let own_namespace = |mode: &Option<String>| {
        matches!(mode.as_deref(), None | Some("" | "private" | "shareable"))
    };
    let security = host.security_opt.clone().unwrap_or_default();
    let mounts = created.mounts.clone().unwrap_or_default();
    let mut writable: Vec<_> = mounts
        .iter()
        .filter(|mount| mount.rw != Some(false))
        .map(|mount| mount.destination.as_deref())
        .collect();
    let mut allowed: Vec<_> = writable_dirs(launch).into_iter().map(Some).collect();
    writable.sort_unstable();
    allowed.sort_unstable();

    let is_ours = |source: &Option<String>| {
        source.is_some()
            && wanted
                .mounts
                .iter()
                .flatten()
                .any(|mount| mount.source == *source)
    };
    let is_asked_for = |capability: &String| {
        wanted
            .cap_add
            .iter()
            .flatten()
            .any(|asked| asked == capability.trim_start_matches("CAP_"))
    };
    let checks = [
        ("the pinned image", created.image == asked.image),
        (
            "the guest as entrypoint",
            config.entrypoint == asked.entrypoint && host.init != Some(true),
        ),
        (
            "uid 1000",
            config.user == asked.user && none(&host.group_add),
        ),
        (
            "the read-only root",
            host.readonly_rootfs == wanted.readonly_rootfs,
        ),
        // Podman lists each one that it dropped. The guest checks what is left.
        (
            "no capabilities",
            (host.cap_drop == wanted.cap_drop || (is_podman && !none(&host.cap_drop)))
                && host.cap_add.iter().flatten().all(is_asked_for)
                && host.privileged != Some(true),
        ),
        (
            "no-new-privileges",
            security.iter().any(|option| option == NO_NEW_PRIVILEGES),
        ),
        (
            "the seccomp filter",
            !security.iter().any(|option| option.contains("unconfined"))
                && (launch.info.seccomp != Seccomp::Builtin
                    || security.iter().any(|option| option == BUILTIN_SECCOMP)),
        ),
        ("no network", host.network_mode == wanted.network_mode),
        (
            "its own namespaces",
            [&host.pid_mode, &host.ipc_mode, &host.uts_mode]
                .into_iter()
                .all(own_namespace),
        ),
        (
            "no host mount",
            mounts
                .iter()
                .all(|mount| mount.typ.as_deref() == Some("volume") || is_ours(&mount.source)),
        ),
        ("the set of writable directories", writable == allowed),
        (
            "no host device",
            host.devices.as_ref().is_none_or(Vec::is_empty),
        ),
        (
            "no log",
            host.log_config.and_then(|log| log.typ).as_deref() == Some("none"),
        ),
        (
            "the runtime",
            wanted.runtime.is_none() || host.runtime == wanted.runtime,
        ),
        // Podman always closes stdin with its client, and doesn't say so.
        (
            "removal when the runner dies",
            host.auto_remove == Some(true) && (config.stdin_once == Some(true) || is_podman),
        ),
    ];
    let limits = [
        (
            EngineLimit::Memory,
            "the memory limit",
            host.memory,
            wanted.memory,
        ),
        (
            EngineLimit::Swap,
            "no swap",
            host.memory_swap,
            wanted.memory_swap,
        ),
        (
            EngineLimit::Cpus,
            "the CPU limit",
            host.nano_cpus,
            wanted.nano_cpus,
        ),
        (
            EngineLimit::Pids,
            "the process limit",
            host.pids_limit,
            wanted.pids_limit,
        ),
    ];
    let lacking = limits
        .iter()
        .filter(|(.., got, wanted)| wanted.is_none() || got != wanted);
    let unwaived = lacking
        .clone()
        .map(|(limit, setting, ..)| (*setting, launch.boundary.waive.contains(limit)));
    let dropped: Vec<_> = checks
        .into_iter()
        .chain(unwaived)
        .filter(|(_, kept)| !kept)
        .map(|(setting, _)| setting)
        .collect();
    if dropped.is_empty() {
        return Ok(lacking.map(|(limit, ..)| *limit).collect());
    }
    Err(Error::new(Code::HardeningDropped, format!("the engine dropped {}", dropped.join(", ")))
        .fix("use an engine that keeps every setting, or `--waive` a limit; `agentnode sandbox doctor` checks one"))
}
