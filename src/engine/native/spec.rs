//! The description of a sealed container, as an OCI runtime specification.

use std::io;

use oci_spec::runtime::Spec;
use serde_json::{Value, json};

use super::control_groups::{ControlGroups, Hierarchy, TOP};
use super::owner::Owner;
use super::seccomp;
use crate::engine::{BUILD_CAPABILITIES, GUEST_PATH, shared_memory};
use crate::policy::{Limits, Name};
use crate::wire::etc::{HOSTNAME, USER_ID};
use crate::wire::message::HOME;

pub const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const NAMESPACES: [&str; 7] = ["user", "mount", "pid", "network", "ipc", "uts", "cgroup"];
/// They tell of the machine, or of the user's keys.
const MASKED: [&str; 11] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY: [&str; 5] = [
    "/proc/bus",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
];
const CPU_PERIOD: u32 = 100_000;

/// A path of the host's starts at the engine's directory.
pub struct Parts<'a> {
    /// The directories that make up the root, the image last.
    pub layers: Vec<String>,
    /// Where a build's root takes its writes, and the overlay's scratch directory.
    pub build: Option<[String; 2]>,
    pub volumes: Vec<Volume>,
    pub limits: &'a Limits,
    /// The image's variables.
    pub env: &'a [String],
    /// The guest's one argument.
    pub role: &'a str,
}

pub struct Volume {
    pub source: String,
    pub destination: String,
    pub is_writable: bool,
}

/// Nothing about the command is in here. That goes over the wire.
pub fn describe(parts: &Parts<'_>, owner: Owner, groups: &ControlGroups) -> io::Result<Spec> {
    let is_build = parts.build.is_some();
    let id = if is_build { 0 } else { USER_ID };
    let capabilities: Vec<_> = BUILD_CAPABILITIES
        .iter()
        .filter(|_| is_build)
        .map(|(name, _)| format!("CAP_{name}"))
        .collect();
    let mut env = vec![format!("HOSTNAME={HOSTNAME}"), format!("HOME={HOME}")];
    env.extend_from_slice(parts.env);
    let group = format!("{}/{}", groups.parent, Name::random());
    let limits = parts.limits;
    let spec = json!({
        "ociVersion": "1.2.0",
        "hostname": HOSTNAME,
        "root": {"path": parts.layers.last(), "readonly": !is_build},
        "mounts": mounts(parts, groups, &group),
        "process": {
            "user": {"uid": id, "gid": id},
            "args": [GUEST_PATH, parts.role],
            "env": env,
            "cwd": "/",
            "capabilities": {"bounding": capabilities},
            "noNewPrivileges": true,
        },
        "linux": {
            "namespaces": NAMESPACES.map(|kind| json!({"type": kind})),
            "uidMappings": [{"containerID": id, "hostID": owner.user, "size": 1}],
            "gidMappings": [{"containerID": id, "hostID": owner.group, "size": 1}],
            // The guest is the name server, and listens on ports such as 443, with no capability.
            "sysctl": {"net.ipv4.ip_unprivileged_port_start": "0"},
            "cgroupsPath": group,
            "resources": {
                "memory": {"limit": limits.memory_bytes, "swap": limits.memory_bytes},
                "cpu": {"quota": (limits.cpus * f64::from(CPU_PERIOD)) as i64, "period": CPU_PERIOD},
                "pids": {"limit": limits.pids},
            },
            "seccomp": seccomp::profile(is_build),
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        },
    });
    Ok(serde_json::from_value(spec)?)
}

/// `options` has a comma between each two.
fn mount(kind: &str, source: &str, destination: &str, options: &str) -> Value {
    let options: Vec<_> = options.split(',').collect();
    json!({"type": kind, "source": source, "destination": destination, "options": options})
}

fn mounts(parts: &Parts<'_>, groups: &ControlGroups, group: &str) -> Vec<Value> {
    let fresh = |kind, destination, options: &str| mount(kind, kind, destination, options);
    let writing = match &parts.build {
        // Without `volatile`, unmounting it would wait for the whole disk.
        Some([upper, work]) => format!("upperdir={upper},workdir={work},volatile"),
        None => "ro".into(),
    };
    let lower = parts.layers.join(":");
    let shared_memory = shared_memory(parts.limits);
    let mut mounts = vec![
        fresh(
            "overlay",
            "/",
            &format!("nosuid,nodev,userxattr,lowerdir={lower},{writing}"),
        ),
        fresh("proc", "/proc", "nosuid,nodev,noexec"),
        fresh("sysfs", "/sys", "nosuid,nodev,noexec,ro"),
        fresh(
            "devpts",
            "/dev/pts",
            "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,max=1024",
        ),
        fresh(
            "tmpfs",
            "/dev/shm",
            &format!("nosuid,nodev,noexec,mode=1777,size={shared_memory}"),
        ),
    ];
    for device in DEVICES.map(|name| format!("/dev/{name}")) {
        mounts.push(mount("bind", &device, &device, "bind,nosuid,noexec"));
    }
    // The container's user owns its group's files, so only `ro` keeps it from raising its limits.
    let sealed = "nosuid,nodev,noexec,ro";
    if groups.hierarchy == Hierarchy::Version1 {
        mounts.push(fresh("tmpfs", TOP, &format!("{sealed},mode=755")));
        for controller in &groups.controllers {
            let (source, destination) = (groups.dir(controller, group), groups.dir(controller, ""));
            mounts.push(mount(
                "bind",
                &source,
                &destination,
                &format!("bind,x-mount.mkdir,{sealed}"),
            ));
        }
    } else if !groups.controllers.is_empty() {
        mounts.push(fresh("cgroup2", TOP, sealed));
    }
    for volume in &parts.volumes {
        let options = if volume.is_writable {
            "bind,nosuid,nodev"
        } else {
            "bind,nosuid,nodev,ro"
        };
        mounts.push(mount("bind", &volume.source, &volume.destination, options));
    }
    mounts
}
