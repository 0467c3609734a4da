//! The record of a turn: a JSON file and a line in the audit log. `docs/receipts.md` has the format.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};

use super::container::{Facts, Shape};
use super::grants::Grants;
use super::seal;
use super::supervise::Ended;
use crate::broker;
use crate::egress::Record;
use crate::engine::Seal;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{EngineLimit, Name, Pin, Policy};
use crate::state::asker::Decided;
use crate::state::{State, audit, files};
use crate::text::size;
use crate::workspace::{Counts, Pending};

#[derive(Clone, Debug, Serialize)]
pub struct Receipt {
    version: u32,
    pub id: Name,
    parent_id: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<Name>,
    started_at: String,
    pub duration_ms: Option<u64>,
    pub engine: Option<String>,
    /// The limits that the engine couldn't enforce.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub waived: BTreeSet<EngineLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sealed_by: Option<Seal>,
    pub image: Option<Pin>,
    pub image_id: Option<String>,
    policy_sha256: Option<String>,
    #[serde(serialize_with = "object_or_empty")]
    pub grants: Option<Policy>,
    pub outcome: Outcome,
    pub resources: Resources,
    pub model: broker::Record,
    pub egress: Record,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<Decided>,
    /// Of the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files_sent: Option<usize>,
    pub changes: Changes,
}

#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub kind: Kind,
    /// The command's own, if it ran; but never 0 if it was interrupted.
    pub exit_code: Option<u8>,
    pub limit: Option<Limit>,
    pub code: Option<Code>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Exited,
    Limit,
    Refused,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
#[derive(Clone, Debug, Default, Serialize)]
pub struct Resources {
    pub peak_memory_bytes: Option<u64>,
    pub oom_kills: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Changes {
    #[serde(flatten)]
    pub counts: Counts,
    pub applied: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch_sha256: Option<String>,
}

fn object_or_empty<S: serde::Serializer>(
    policy: &Option<Policy>,
    out: S,
) -> Result<S::Ok, S::Error> {
    match policy {
        Some(policy) => policy.serialize(out),
        None => json!({}).serialize(out),
    }
}

impl Outcome {
    /// The first error gives the code. It gives the kind too, unless the command has run.
    pub(super) fn note(&mut self, code: Code) {
        if self.code.is_none() {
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
}

impl Receipt {
    pub(super) fn begin(grants: Option<&Grants>, parent_id: Option<Name>) -> Self {
        let mut receipt = Self {
            version: 1,
            id: Name::random(),
            parent_id,
            session: grants.and_then(|grants| Some(grants.session.as_ref()?.record().name.clone())),
            files_sent: None,
            started_at: jiff::Timestamp::now()
                .strftime("%Y-%m-%dT%H:%M:%S.%3fZ")
                .to_string(),
            duration_ms: None,
            engine: None,
            waived: BTreeSet::new(),
            sealed_by: None,
            image: None,
            image_id: None,
            policy_sha256: None,
            grants: None,
            outcome: Outcome {
                kind: Kind::Failed,
                exit_code: None,
                limit: None,
                code: None,
            },
            resources: Resources::default(),
            model: broker::Record::of(&Default::default(), true),
            egress: Record::default(),
            approvals: Vec::new(),
            changes: Changes::default(),
        };
        grants
            .into_iter()
            .for_each(|grants| receipt.grant(&grants.policy));
        receipt
    }

    fn grant(&mut self, policy: &Policy) {
        (self.policy_sha256, self.grants) = (Some(policy.sha256()), Some(policy.clone()));
    }

    pub(super) fn place(&mut self, shape: &Shape, facts: Facts) {
        self.image = facts.image_id.as_ref().map(|_| shape.image.clone());
        (self.engine, self.image_id) = (facts.engine, facts.image_id);
        (self.waived, self.sealed_by) = (facts.confinement.waived, facts.confinement.seal);
        if let Some((mut policy, cpus)) = self.grants.clone().zip(facts.cpus) {
            policy.limits.cpus = cpus;
            self.grant(&policy);
        }
    }

    pub(super) fn end(&mut self, ended: &Ended) {
        let kind = if ended.limit.is_some() {
            Kind::Limit
        } else {
            Kind::Exited
        };
        self.outcome = Outcome {
            kind,
            exit_code: Some(ended.status),
            limit: ended.limit,
            code: None,
        };
        self.resources = ended.resources.clone();
        if let Some(signal) = ended.stopped_by {
            self.outcome.code = Some(Code::Interrupted);
            // Agents exit 0 when they are interrupted half-way, and `run && apply` would land that half.
            if ended.status == 0 {
                self.outcome.exit_code = Some(128 + signal as u8);
            }
        }
    }

    /// How the command ended, in words.
    pub fn ending(&self) -> String {
        let limits = self
            .grants
            .as_ref()
            .map(|policy| policy.limits)
            .unwrap_or_default();
        let stopped_by = self.model.stopped_by.as_deref().unwrap_or_default();
        match self.outcome.limit {
            None if self.outcome.code == Some(Code::Interrupted) => {
                format!(
                    "was interrupted, and exited {}",
                    self.outcome.exit_code.unwrap_or_default()
                )
            }
            None => format!("exited {}", self.outcome.exit_code.unwrap_or_default()),
            Some(Limit::Time) => {
                format!(
                    "reached its time limit (`--timeout`, {} s)",
                    limits.timeout_ms.unwrap_or_default() as f64 / 1000.0
                )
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
    pub(super) fn if_runner_dies(&self) -> Self {
        let mut receipt = Self {
            model: broker::Record::default(),
            ..self.clone()
        };
        receipt.outcome.note(Code::RunnerDied);
        receipt
    }
}

pub(super) fn check_copy_path(path: &Path) -> Result<()> {
    let dir = Path::new(".").join(path).with_file_name("");
    if path.is_dir() || !dir.is_dir() {
        return Err(Error::usage(
            format!("nothing can be written to `{}`", path.display()),
            "name a file in a directory that exists",
        ));
    }
    Ok(())
}

/// Returns how filing it went, and how writing the copy did.
pub(super) fn record(
    state: &State,
    receipt: &Receipt,
    copy: Option<&Path>,
) -> (Result<()>, Result<()>) {
    let text = as_stored(state, &json!(receipt));
    let filed = file_text(state, &receipt.id, &json!(receipt), &text);
    let copied = copy.map_or(Ok(()), |path| {
        let written = files::write_for_user(path, |file| std::io::Write::write_all(file, &text));
        written.context(Code::OutputFailed, || {
            format!("cannot write the receipt to `{}`", path.display())
        })
    });
    (filed, copied)
}

/// No turn runs without the machine's key, and the receipt of that refusal has no signature.
fn as_stored(state: &State, receipt: &Value) -> Vec<u8> {
    seal::machine_key(state).map_or_else(
        |_| files::pretty_json(receipt),
        |key| seal::signed(&key, receipt).into(),
    )
}

/// Writes what a dead runner did not: the receipt, from its lease's `note`, or only the audit line.
pub(super) fn complete(state: &State, turn: &Name, note: &Value) -> Result<()> {
    let path = state.receipt_path(turn);
    if !path.exists() {
        let mut receipt = note.clone();
        if let Ok(Some(pending)) = Pending::of_turn(state, turn) {
            receipt["changes"] = json!(Changes {
                counts: pending.counts(),
                ..Changes::default()
            });
        }
        return file_text(state, turn, &receipt, &as_stored(state, &receipt));
    }
    if audit::has_turn(state, turn) {
        return Ok(());
    }
    let stored = std::fs::read(&path)
        .ok()
        .and_then(|text| serde_json::from_slice(&text).ok());
    log(state, turn, stored.as_ref().unwrap_or(note))
}

fn file_text(state: &State, turn: &Name, receipt: &Value, text: &[u8]) -> Result<()> {
    state.dir("receipts")?;
    let path = state.receipt_path(turn);
    files::write_atomically(&path, text).context(Code::StateFailed, || {
        format!("cannot write `{}`", path.display())
    })?;
    log(state, turn, receipt)
}

fn log(state: &State, turn: &Name, receipt: &Value) -> Result<()> {
    let outcome = &receipt["outcome"];
    let words = ["kind", "limit", "code"]
        .into_iter()
        .filter_map(|field| outcome[field].as_str());
    let fields = [
        "image",
        "policy_sha256",
        "outcome",
        "duration_ms",
        "model",
        "egress",
        "changes",
    ];
    audit::append(
        state,
        &audit::Record {
            event: "turn",
            subject: audit::Subject::Turn(turn),
            action: (outcome["kind"] != "refused").into(),
            reason: words.collect::<Vec<_>>().join(": "),
            details: fields
                .into_iter()
                .map(|field| (field.to_owned(), receipt[field].clone()))
                .collect::<serde_json::Map<_, _>>(),
        },
    )
}

/// Records a later `apply` or `discard`. The receipt stays as it was when the turn ended.
pub fn record_review(
    state: &State,
    event: &'static str,
    pending: &Pending,
    result: &Result<()>,
) -> Result<()> {
    let reason = result
        .as_ref()
        .map_or_else(|error| error.code.name(), |()| "done".into());
    let details = json!({"changes": pending.counts()});
    audit::append(
        state,
        &audit::Record {
            event,
            subject: audit::Subject::Turn(&pending.turn),
            action: result.is_ok().into(),
            reason,
            details,
        },
    )
}
