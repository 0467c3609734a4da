//! A trigger as a CronJob, whose pod is a runner: it holds the keys, and starts the turn's pod beside itself.

use serde_json::{Value, json};

use super::pod;
use crate::policy::{Name, Pin};

/// The Secret that the user makes, with the providers' keys.
pub const KEYS: &str = "agentnode-keys";
/// The claim has the state directory and the workspace.
const KEPT: &str = "/var/lib/agentnode";
pub const WORKSPACE: &str = "/var/lib/agentnode/workspace";

pub struct Scheduled<'a> {
    pub name: &'a Name,
    pub schedule: &'a str,
    /// The trigger's file.
    pub source: &'a str,
    /// It has `agentnode` on its PATH.
    pub runner: &'a Pin,
    /// What the runner gets as its `config.json`.
    pub settings: &'a Value,
}

impl Scheduled<'_> {
    /// A CronJob's name has 52 characters at most.
    pub fn object_name(&self) -> String {
        let name = self
            .name
            .as_str()
            .to_ascii_lowercase()
            .replace(['_', '.'], "-");
        format!("agentnode-{name:.42}").trim_end_matches('-').into()
    }

    /// One list, for `kubectl apply`.
    pub fn objects(&self) -> Value {
        let name = self.object_name();
        let runner = json!({
            "name": "runner",
            "image": self.runner,
            "imagePullPolicy": "IfNotPresent",
            "command": ["agentnode", "trigger", "run", self.name, "--engine", "kubernetes", "--from", "/etc/trigger"],
            "env": [{"name": "AGENTNODE_CONFIG", "value": format!("{KEPT}/state")}, {"name": "AGENTNODE_NON_INTERACTIVE", "value": "1"}],
            "envFrom": [{"secretRef": {"name": KEYS}}],
            "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
            "securityContext": pod::confined(),
            "volumeMounts": [
                {"name": "kept", "mountPath": KEPT},
                {"name": "trigger", "mountPath": "/etc/trigger"},
                {"name": "tmp", "mountPath": "/tmp"},
            ],
        });
        let pod = json!({
            "serviceAccountName": "agentnode",
            "restartPolicy": "Never",
            "securityContext": pod::unprivileged(),
            "containers": [runner],
            "volumes": [
                {"name": "kept", "persistentVolumeClaim": {"claimName": name}},
                {"name": "trigger", "secret": {"secretName": name}},
                {"name": "tmp", "emptyDir": {}},
            ],
        });
        let files = json!({"trigger.toml": self.source, "config.json": self.settings.to_string()});
        json!({"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": files},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": {
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": "5Gi"}},
            }},
            {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": name}, "spec": {
                "schedule": self.schedule,
                "timeZone": "Etc/UTC",
                "concurrencyPolicy": "Forbid",
                // A turn is never run twice by itself.
                "jobTemplate": {"spec": {"backoffLimit": 0, "template": {"spec": pod}}},
            }},
        ]})
    }
}
