//! The spec of a sealed pod, and the check that the cluster admitted it unchanged.
//!
//! Nothing about the command is in it. That goes over the wire.

use serde_json::{Value, json};

use super::isolation::{NETWORK_LABEL, Stage};
use super::{ARCHITECTURE_LABEL, Cluster, USUAL_WAIT, items, sessions, text};
use crate::engine::guest::ASSEMBLER;
use crate::engine::info::ARCHITECTURES;
use crate::engine::{GUEST_PATH, Launch, shared_memory};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::wire::etc::{HOSTNAME, SETTINGS, USER_ID};
use crate::wire::message::{LASTING, TREE, WRITABLE, is_kept_for_service};
use crate::wire::pod::{self, CLOSED_DIR, GUEST_DIR, SCRATCH, SESSION, TERMINATION_LOG, TREE_DIR};

/// The container that `exec` goes to. The command can't see or signal its processes.
pub const HELPER: &str = "wire";
const PARTS: &str = "/.agentnode/parts";
const CLOSED: &str = "/etc/.closed";
const DISK: &str = "ephemeral-storage";
const MIB: u64 = 1 << 20;
/// An agent mostly waits for its model.
const MILLICPUS_RESERVED: u64 = 100;
const DISK_RESERVED: u64 = 256 * MIB;

impl Cluster {
    /// A `Sealed` pod takes its own interfaces down.
    pub(super) fn pod(&self, launch: &Launch<'_>, guest: &[String], stage: Stage) -> Value {
        let role = if stage == Stage::Canary {
            "canary"
        } else {
            "turn"
        };
        let name = format!("agentnode-{}-{}", &self.state.owner()[..8], Name::random());
        let mut metadata = self.metadata(&name, role, Some(&launch.lease.turn));
        metadata["labels"][NETWORK_LABEL] = stage.label().into();
        metadata["labels"]["sidecar.istio.io/inject"] = "false".into();
        metadata["annotations"]["linkerd.io/inject"] = "disabled".into();
        metadata["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false".into();
        metadata["annotations"]["karpenter.sh/do-not-disrupt"] = "true".into();

        let session = if stage == Stage::Canary {
            None
        } else {
            launch.session
        };
        let sources: Vec<_> = guest
            .iter()
            .map(|name| json!({"configMap": {"name": name}}))
            .collect();
        let mut volumes = vec![
            json!({"name": "parts", "projected": {"defaultMode": 0o555, "sources": sources}}),
            json!({"name": "scratch", "emptyDir": {}}),
            json!({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory(launch.limits).to_string()}}),
        ];
        volumes
            .extend(session.map(
                |id| json!({"name": "session", "persistentVolumeClaim": {"claimName": sessions::claim_name(id)}}),
            ));
        let mut containers = match stage {
            Stage::Canary => vec![container(launch, HELPER, "canary", Vec::new())],
            _ => vec![
                for_command(launch),
                container(launch, HELPER, "hold", vec![mount(TREE_DIR, TREE, false)]),
            ],
        };
        // It may have to wait for its canary, or for a package's tree, before the runner comes.
        let waits = if stage == Stage::Sealed && launch.tree.is_none() {
            self.patience().min(USUAL_WAIT)
        } else {
            self.patience() * 6
        };
        containers[0]["args"] = json!([(waits + USUAL_WAIT).as_secs().to_string()]);
        if self.settings.reserve_disk {
            for container in &mut containers {
                container["resources"]["requests"][DISK] =
                    container["resources"]["limits"][DISK].clone();
            }
        }
        let mut nodes = json!(self.settings.node_selector);
        let architecture = ARCHITECTURES
            .iter()
            .find(|(_, rust)| *rust == launch.info.architecture);
        nodes["kubernetes.io/os"] = "linux".into();
        nodes[ARCHITECTURE_LABEL] = architecture
            .map_or(launch.info.architecture.as_str(), |names| names.0)
            .into();
        let mut security = unprivileged();
        security["sysctls"] =
            json!([{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]);
        json!({"metadata": metadata, "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": HOSTNAME,
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "nodeSelector": nodes,
            "tolerations": self.settings.tolerations,
            "runtimeClassName": launch.boundary.runtime,
            "securityContext": security,
            "volumes": volumes,
            "initContainers": [preparing(launch, stage == Stage::Sealed, session.is_some())],
            "containers": containers,
        }})
    }
}

/// What Pod Security `restricted` asks of a pod.
pub fn unprivileged() -> Value {
    json!({
        "runAsUser": USER_ID,
        "runAsGroup": USER_ID,
        "runAsNonRoot": true,
        "fsGroup": USER_ID,
        // Otherwise each start would change the mode of every file on a claim.
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// And of a container.
pub fn confined() -> Value {
    json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}})
}

fn mount(part: &str, path: &str, read_only: bool) -> Value {
    let mut mount = json!({"name": "scratch", "subPath": part, "mountPath": path});
    // The server leaves a `false` out of its answer.
    mount["readOnly"] = read_only.then_some(true).into();
    mount
}

/// Requests for memory equal its limit, which also rules swap out.
fn resources(memory: u64, millicpus: (u64, u64), disk: u64) -> Value {
    let amounts = |millicpus, disk: u64| json!({"memory": format!("{}Mi", memory / MIB), "cpu": format!("{millicpus}m"), DISK: format!("{}Mi", disk.div_ceil(MIB))});
    json!({"requests": amounts(millicpus.0, disk.min(DISK_RESERVED)), "limits": amounts(millicpus.1, disk)})
}

fn container(launch: &Launch<'_>, name: &str, mode: &str, mut mounts: Vec<Value>) -> Value {
    mounts.push(mount(
        GUEST_DIR,
        GUEST_PATH.trim_end_matches("/guest"),
        true,
    ));
    json!({
        "name": name,
        "image": launch.image.pin,
        // No registry can serve an image ID.
        "imagePullPolicy": if launch.image.pin.pull_target().is_some() { "IfNotPresent" } else { "Never" },
        "command": [GUEST_PATH, mode],
        "workingDir": "/",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": confined(),
        "resources": resources(64 * MIB, (10, 500), 16 * MIB),
        "volumeMounts": mounts,
    })
}

fn for_command(launch: &Launch<'_>) -> Value {
    let mut mounts: Vec<_> = ["passwd", "group", "hosts"]
        .map(|file| mount(file, &format!("/etc/{file}"), true))
        .into();
    mounts.extend(
        SETTINGS.map(|(path, _)| mount(&pod::part_for(path), &format!("/etc/{path}"), true)),
    );
    mounts.push(json!({"name": "shm", "mountPath": "/dev/shm"}));
    mounts.push(mount(CLOSED_DIR, CLOSED, true));
    mounts.extend(launch.tree.map(|_| mount(TREE_DIR, TREE, true)));
    for dir in WRITABLE {
        let is_kept = launch.session.is_some() && LASTING.contains(&dir);
        mounts.push_mut(mount(&pod::part_for(dir), dir, false))["name"] =
            if is_kept { "session" } else { "scratch" }.into();
    }
    for dir in launch.more_writable {
        let is_kept = launch.session.is_some() && is_kept_for_service(dir);
        mounts.push_mut(mount(&pod::part_for_service(dir), dir, false))["name"] =
            if is_kept { "session" } else { "scratch" }.into();
    }
    let mut container = container(launch, "turn", "pod", mounts);
    let limits = launch.limits;
    // The node evicts a pod that passes its own limit, changes and all, so the guest's must come first.
    let disk = limits.disk_bytes
        + limits.disk_bytes / 4
        + if launch.tree.is_some() {
            4096 * MIB
        } else {
            256 * MIB
        };
    let millicpus = (limits.cpus * 1000.0) as u64;
    container["resources"] = resources(
        limits.memory_bytes,
        (millicpus.min(MILLICPUS_RESERVED), millicpus),
        disk,
    );
    container["terminationMessagePath"] = format!("{CLOSED}/{TERMINATION_LOG}").into();
    container
}

fn preparing(launch: &Launch<'_>, seals: bool, has_session: bool) -> Value {
    let mut container = container(launch, "prepare", "", Vec::new());
    container["command"] = json!([
        format!("{PARTS}/{}", ASSEMBLER.name),
        "prepare",
        if seals { "seal" } else { "leave" }
    ]);
    if !launch.more_writable.is_empty() {
        container["args"] = json!(launch.more_writable);
    }
    let mounts = [("parts", PARTS), ("scratch", SCRATCH)]
        .into_iter()
        .chain(has_session.then_some(("session", SESSION)));
    container["volumeMounts"] = mounts
        .map(|(name, path)| json!({"name": name, "mountPath": path}))
        .collect();
    if seals {
        // Only root keeps a capability across `exec`.
        let security = &mut container["securityContext"];
        security["runAsUser"] = 0.into();
        security["runAsNonRoot"] = false.into();
        security["capabilities"]["add"] = json!(["NET_ADMIN", "CHOWN"]);
    }
    container
}

/// A webhook may have changed it: added a sidecar, a token or a variable, or taken a setting away.
pub fn check(asked: &Value, admitted: &Value) -> Result<()> {
    // The server rewrites quantities, and may add to the others or always pull.
    const LOOSE: [&str; 5] = [
        "resources",
        "sizeLimit",
        "tolerations",
        "nodeSelector",
        "imagePullPolicy",
    ];
    const NEVER: [&str; 13] = [
        "hostNetwork",
        "hostPID",
        "hostIPC",
        "shareProcessNamespace",
        "ephemeralContainers",
        "privileged",
        "add",
        "procMount",
        "env",
        "envFrom",
        "lifecycle",
        "livenessProbe",
        "volumeDevices",
    ];
    fn differences(place: &str, asked: &Value, got: &Value, found: &mut Vec<String>) {
        match (asked, got) {
            (Value::Null, _) => {}
            (Value::Object(asked), Value::Object(got)) => {
                for (key, wanted) in asked
                    .iter()
                    .filter(|(key, _)| !LOOSE.contains(&key.as_str()))
                {
                    differences(
                        &format!("{place}.{key}"),
                        wanted,
                        got.get(key).unwrap_or(&Value::Null),
                        found,
                    );
                }
                let added = NEVER.iter().filter(|key| {
                    !asked.contains_key(**key)
                        && got.get(**key).is_some_and(|value| *value != false)
                });
                found.extend(added.map(|key| format!("{place}.{key}")));
            }
            (Value::Array(asked), Value::Array(got)) if asked.len() == got.len() => {
                for (asked, got) in asked.iter().zip(got) {
                    differences(place, asked, got, found);
                }
            }
            // A mirror may serve the same digest.
            (Value::String(asked), Value::String(got))
                if place.ends_with(".image")
                    && got.ends_with(asked.rsplit('@').next().unwrap_or(asked)) => {}
            _ if asked != got => found.push(place.to_owned()),
            _ => {}
        }
    }
    let mut found = Vec::new();
    differences("spec", &asked["spec"], &admitted["spec"], &mut found);
    differences(
        "labels",
        &asked["metadata"]["labels"],
        &admitted["metadata"]["labels"],
        &mut found,
    );
    for (asked, got) in items(&asked["spec"]["containers"])
        .iter()
        .zip(items(&admitted["spec"]["containers"]))
    {
        let is_kept = |name| {
            amount(text(&asked["resources"]["limits"][name]))
                >= amount(text(&got["resources"]["limits"][name]))
        };
        // The node would evict it, changes and all, before it reached the turn's own limit.
        let [wanted, left] =
            [asked, got].map(|container| amount(text(&container["resources"]["limits"][DISK])));
        if left < wanted {
            found.push("disk limit".into());
        }
        found.extend(
            ["memory", "cpu"]
                .into_iter()
                .filter(|name| !is_kept(*name))
                .map(|name| format!("{name} limit")),
        );
    }
    found.dedup();
    if found.is_empty() {
        return Ok(());
    }
    let fix = if found == ["disk limit"] {
        "run `agentnode config set kubernetes.reserve_disk true`, or lower `--disk`"
    } else {
        "exempt pods that have the label agentnode.role from the webhook or policy that does that"
    };
    Err(Error::new(
        Code::HardeningDropped,
        format!("the cluster changed the pod's {}", found.join(", ")),
    )
    .fix(fix))
}

/// A Kubernetes quantity. One that can't be read is no limit.
pub fn amount(quantity: &str) -> f64 {
    let (number, unit) = quantity.split_at(
        quantity
            .find(|letter: char| letter.is_ascii_alphabetic())
            .unwrap_or(quantity.len()),
    );
    let power = ["", "K", "M", "G", "T", "P"]
        .iter()
        .position(|known| known.eq_ignore_ascii_case(unit.trim_end_matches('i')));
    let scale = if unit == "m" {
        Some(0.001)
    } else {
        power.map(|power| if unit.ends_with('i') { 1024f64 } else { 1000.0 }.powi(power as i32))
    };
    number
        .parse::<f64>()
        .ok()
        .zip(scale)
        .map_or(f64::INFINITY, |(number, scale)| {
            (number * scale * 1000.0).round()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_webhook_changes_is_named_and_defaults_are_not() {
        let limits = json!({"limits": {"memory": "2048Mi", "cpu": "2000m"}});
        let container = json!({"image": "a/b@sha256:1", "securityContext": {"capabilities": {"drop": ["ALL"]}}, "resources": limits});
        let asked = json!({"spec": {"automountServiceAccountToken": false, "volumes": [{}], "containers": [container]}});
        let changed = |pointer: &str, key: &str, value: Value| {
            let mut admitted = asked.clone();
            admitted.pointer_mut(pointer).unwrap()[key] = value;
            check(&asked, &admitted).err().map(|error| error.message)
        };
        assert_eq!(changed("/spec", "schedulerName", "default".into()), None);
        assert_eq!(
            changed("/spec/containers/0", "image", "mirror/b@sha256:1".into()),
            None
        );
        assert_eq!(
            changed(
                "/spec/containers/0/resources",
                "limits",
                json!({"memory": "2Gi", "cpu": "2"})
            ),
            None
        );
        for (pointer, key, value) in [
            ("/spec", "hostNetwork", json!(true)),
            ("/spec", "automountServiceAccountToken", json!(true)),
            ("/spec", "volumes", json!([{}, {"hostPath": {}}])),
            ("/spec", "containers", json!([container, container])),
            (
                "/spec/containers/0",
                "env",
                json!([{"name": "AWS_ROLE_ARN"}]),
            ),
            ("/spec/containers/0", "image", json!("a/b:latest")),
            (
                "/spec/containers/0/securityContext/capabilities",
                "add",
                json!(["NET_RAW"]),
            ),
            (
                "/spec/containers/0/resources/limits",
                "memory",
                json!("3Gi"),
            ),
            ("/spec/containers/0/resources/limits", "cpu", json!(null)),
        ] {
            assert!(changed(pointer, key, value).unwrap().contains(key), "{key}");
        }
    }
}
