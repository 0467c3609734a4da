//! Stores a receipt, and adds its line to the audit log.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, json};

use super::format::{Kind, Receipt};
use super::signature;
use crate::error::{Code, Context, Error, Result};
use crate::events::name_of;
use crate::state::{State, audit, files};
use crate::workspace::Pending;

/// The fields that the audit line repeats.
const LOGGED: [&str; 7] = [
    "image",
    "policy_sha256",
    "outcome",
    "duration_ms",
    "model",
    "egress",
    "changes",
];

/// Refuses a path that nothing could be written to, before there is anything to lose.
pub fn check_copy_path(path: &Path) -> Result<()> {
    let dir = Path::new(".").join(path).with_file_name("");
    if path.is_dir() || !dir.is_dir() {
        return Err(Error::usage(
            format!("nothing can be written to `{}`", path.display()),
            "name a file in a directory that exists",
        ));
    }
    Ok(())
}

pub fn file(state: &State, receipt: &Receipt) -> Result<()> {
    state.dir("receipts")?;
    let path = state.receipt_path(&receipt.id);
    files::write_atomically(&path, &as_stored(state, receipt))
        .context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })?;
    log(state, receipt)
}

/// The same bytes as `file` stores, since an Ed25519 signature is the same each time.
pub fn write_copy(state: &State, receipt: &Receipt, path: &Path) -> Result<()> {
    files::write_for_user(path, |file| file.write_all(&as_stored(state, receipt)))
        .context(Code::OutputFailed, || {
            format!("cannot write the receipt to `{}`", path.display())
        })
}

/// No turn runs without the machine's key, and the receipt of that refusal has no signature.
fn as_stored(state: &State, receipt: &Receipt) -> Vec<u8> {
    match signature::machine_key(state) {
        Ok(key) => signature::signed(&key, &json!(receipt)).into(),
        Err(_) => files::pretty_json(receipt),
    }
}

/// Writes what a dead runner did not: the receipt that it left with its lease, or only the audit line.
pub fn file_for_dead_runner(state: &State, mut left: Receipt) -> Result<()> {
    let path = state.receipt_path(&left.id);
    if !path.exists() {
        if let Ok(Some(pending)) = Pending::of_turn(state, &left.id) {
            left.changes.counts = pending.counts();
        }
        return file(state, &left);
    }
    if audit::has_turn(state, &left.id) {
        return Ok(());
    }
    let stored = std::fs::read(&path).unwrap_or_default();
    log(state, &serde_json::from_slice(&stored).unwrap_or(left))
}

fn log(state: &State, receipt: &Receipt) -> Result<()> {
    let outcome = &receipt.outcome;
    let mut words = vec![name_of(outcome.kind)];
    words.extend(outcome.limit.map(name_of));
    words.extend(outcome.code.map(Code::name));
    let fields = json!(receipt);
    let details: Map<_, _> = LOGGED
        .into_iter()
        .map(|name| (name.to_owned(), fields[name].clone()))
        .collect();
    let record = audit::Record {
        event: "turn",
        subject: audit::Subject::Turn(&receipt.id),
        action: (outcome.kind != Kind::Refused).into(),
        reason: words.join(": "),
        details,
    };
    audit::append(state, &record)
}
