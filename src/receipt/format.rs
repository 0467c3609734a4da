//! What a receipt holds. `docs/reference/receipts.md` describes each field.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::check::Check;
use crate::approvals::Decided;
use crate::engine::NetworkIsolation;
use crate::error::Code;
use crate::policy::{self, EngineLimit, Limits, Name, Pin, Policy};
use crate::text::size;
use crate::workspace::Counts;
use crate::{broker, egress, record};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    version: u32,
    pub id: Name,
    pub parent_id: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Name>,
    pub started_at: String,
    pub duration_ms: Option<u64>,
    pub engine: Option<String>,
    /// The limits that the engine couldn't enforce.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub waived: BTreeSet<EngineLimit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_by: Option<NetworkIsolation>,
    pub image: Option<Pin>,
    pub image_id: Option<String>,
    /// The image that the agent's program was brought in from, if that was another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_image: Option<Pin>,
    policy_sha256: Option<String>,
    /// The effective policy, as the release that ran the turn wrote it. It is empty if the turn was
    /// refused before it had one.
    grants: Value,
    pub outcome: Outcome,
    pub resources: Resources,
    pub model: broker::Record,
    pub egress: egress::Record,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<Decided>,
    /// The main one, if there was one, and those that joined it. Receipts of earlier releases have 0.
    #[serde(default)]
    pub commands: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub published: Vec<Published>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub widened: Vec<Widened>,
    /// Of the workspace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files_sent: Option<usize>,
    pub changes: Changes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<record::Summary>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<Check>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Published {
    pub port: u16,
    pub host_port: u16,
    pub connections: u64,
}

/// A grant that was added while the turn ran, or changed since its session's last turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Widened {
    pub at: String,
    /// As in a policy, such as `network.allow`.
    pub key: String,
    /// For a list, what was added to it.
    pub value: Value,
}

impl Widened {
    pub fn now(key: &str, value: Value) -> Self {
        Self {
            at: now(),
            key: key.into(),
            value,
        }
    }
}

fn now() -> String {
    jiff::Timestamp::now()
        .strftime("%Y-%m-%dT%H:%M:%S.%3fZ")
        .to_string()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub kind: Kind,
    /// The command's own, if it ran; but never 0 if it was interrupted.
    pub exit_code: Option<u8>,
    pub limit: Option<Limit>,
    pub code: Option<Code>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Exited,
    Limit,
    Refused,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    Time,
    Memory,
    Disk,
    Pids,
    Budget,
    Breaker,
}

/// As the guest read them from the container's control group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    pub peak_memory_bytes: Option<u64>,
    pub oom_kills: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    #[serde(flatten)]
    pub counts: Counts,
    pub applied: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch_sha256: Option<String>,
}

impl Outcome {
    /// The first error gives the code. It gives the kind too, unless the command has run.
    pub fn note(&mut self, code: Code) {
        if self.code.is_some() {
            return;
        }
        self.code = Some(code);
        if self.exit_code.is_none() {
            self.kind = if code.is_refusal() {
                Kind::Refused
            } else {
                Kind::Failed
            };
        }
    }
}

impl Receipt {
    /// For a turn that starts now, and has done nothing yet.
    pub fn begin(id: Name, parent_id: Option<Name>) -> Self {
        Self {
            version: VERSION,
            id,
            parent_id,
            session: None,
            started_at: now(),
            duration_ms: None,
            engine: None,
            waived: BTreeSet::new(),
            sealed_by: None,
            image: None,
            image_id: None,
            agent_image: None,
            policy_sha256: None,
            grants: json!({}),
            outcome: Outcome {
                kind: Kind::Failed,
                exit_code: None,
                limit: None,
                code: None,
            },
            resources: Resources::default(),
            model: broker::Record::of(&Default::default(), true),
            egress: egress::Record::default(),
            approvals: Vec::new(),
            commands: 0,
            published: Vec::new(),
            widened: Vec::new(),
            files_sent: None,
            changes: Changes::default(),
            record: None,
            check: None,
        }
    }

    pub fn set_grants(&mut self, policy: &Policy) {
        self.policy_sha256 = Some(policy.sha256());
        self.grants = json!(policy);
    }

    /// Those of its grants that a receipt holds whole, as a policy file.
    pub fn grants_as_toml(&self) -> String {
        policy::toml_of_grants(&self.grants)
    }

    pub fn agent(&self) -> Option<&str> {
        self.grants["agent"].as_str()
    }

    pub fn has_model(&self) -> bool {
        self.grants["providers"].get(0).is_some()
    }

    pub fn service(&self) -> Option<&str> {
        self.grants["service"].as_str()
    }

    pub fn workspace(&self) -> Option<&str> {
        self.grants["workspace"].as_str()
    }

    pub fn is_read_only(&self) -> bool {
        self.grants["read_only"] == true
    }

    pub fn runtime(&self) -> Option<&str> {
        self.grants["runtime"].as_str()
    }

    pub fn limits(&self) -> Limits {
        Limits::deserialize(&self.grants["limits"]).unwrap_or_default()
    }

    /// How the command ended, in words.
    pub fn ending(&self) -> String {
        let limits = self.limits();
        let status = self.outcome.exit_code.unwrap_or_default();
        let stopped_by = self.model.stopped_by.as_deref().unwrap_or_default();
        match self.outcome.limit {
            None if self.outcome.code == Some(Code::Interrupted) => {
                format!("was interrupted, and exited {status}")
            }
            None => format!("exited {status}"),
            Some(Limit::Time) => {
                let seconds = limits.timeout_ms.unwrap_or_default() as f64 / 1000.0;
                format!("reached its time limit (`--timeout`, {seconds} s)")
            }
            Some(Limit::Memory) => format!(
                "reached its memory limit (`--memory`, {})",
                size(limits.memory_bytes)
            ),
            Some(Limit::Budget) => format!("reached its budget limit ({stopped_by})"),
            Some(Limit::Breaker) => format!("was ended by a breaker ({stopped_by})"),
            Some(Limit::Pids) => format!("reached its process limit (`--pids`, {})", limits.pids),
            Some(Limit::Disk) => format!(
                "reached its disk limit (`--disk`, {})",
                size(limits.disk_bytes)
            ),
        }
    }

    /// The receipt that the next command files for this turn, should its runner be killed.
    pub fn if_runner_dies(&self) -> Self {
        let mut receipt = Self {
            model: broker::Record::default(),
            ..self.clone()
        };
        receipt.outcome.note(Code::RunnerDied);
        receipt
    }
}
