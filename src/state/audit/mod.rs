//! The audit log: one JSON line for each decision, in the layout that the Python SDK reads.
//!
//! It trusts its callers to give it no secret. It doesn't trust the file, in which a line may be
//! torn or edited. Start reading at [`append`]; `chain.rs` is what shows an edit.

mod chain;
mod read;
mod write;

use serde::Serialize;

use super::{State, switched_on};
use crate::error::{Code, Context, Result};
use crate::policy::{Name, Trust, Verdict};
use chain::Verified;
pub use read::{has_turn, last};
use write::Rotation;

const FILE: &str = "audit.jsonl";

pub enum Subject<'a> {
    Turn(&'a Name),
    /// `source` names the check that decided.
    Package {
        slug: &'a str,
        tool: Option<&'a str>,
        trust: Option<Trust>,
        source: &'a str,
        run: Option<&'a str>,
    },
}

pub struct Record<'a, D> {
    pub event: &'static str,
    pub subject: Subject<'a>,
    pub action: Verdict,
    pub reason: String,
    /// Further fields. Never a secret, a prompt, a reply or a command's arguments.
    pub details: D,
}

#[derive(Serialize)]
struct Line<'a, D> {
    ts: String,
    event: &'a str,
    slug: &'a str,
    tool_name: Option<&'a str>,
    action: &'a str,
    source: &'a str,
    reason: &'a str,
    trust: &'a str,
    env: String,
    request_id: Option<&'a str>,
    version: u32,
    #[serde(flatten)]
    details: &'a D,
}

/// Lets a turn be refused before it runs, if it could not be recorded afterwards.
pub fn check_writable(state: &State) -> Result<()> {
    let path = state.root().join(FILE);
    write::open(&path).map(drop).context(Code::StateFailed, || {
        format!("cannot write the audit log `{}`", path.display())
    })
}

pub fn append<D: Serialize>(state: &State, record: &Record<'_, D>) -> Result<()> {
    let _lock = state.lock("audit")?;
    let mut line = Line {
        ts: super::now(),
        event: record.event,
        slug: "",
        tool_name: None,
        action: record.action.as_str(),
        source: "agentnode",
        reason: &record.reason,
        trust: "unknown",
        env: environment(),
        request_id: None,
        version: 1,
        details: &record.details,
    };
    match record.subject {
        Subject::Turn(turn) => line.request_id = Some(turn.as_str()),
        Subject::Package {
            slug,
            tool,
            trust,
            source,
            run,
        } => {
            line.slug = slug;
            line.tool_name = tool;
            line.trust = trust.map_or("unknown", Trust::as_str);
            line.source = source;
            line.request_id = run;
        }
    }
    let path = state.root().join(FILE);
    write::append_line(&path, &line, &Rotation::load(state)).context(Code::StateFailed, || {
        format!("cannot write the audit log `{}`", path.display())
    })
}

pub fn verify(state: &State, anchor: Option<&str>) -> Result<Verified> {
    let _lock = state.lock("audit")?;
    let path = state.root().join(FILE);
    chain::verify(&path, Rotation::load(state).old_files, anchor).context(Code::StateFailed, || {
        format!("cannot read the audit log `{}`", path.display())
    })
}

/// The SDK's summary of where a decision was made, such as `linux/user/no_ci/no_secrets`.
fn environment() -> String {
    let user = if rustix::process::geteuid().is_root() {
        "root"
    } else {
        "user"
    };
    let ci = if switched_on("CI") { "ci" } else { "no_ci" };
    format!(
        "{}/{user}/{ci}/{}",
        std::env::consts::OS,
        if super::has_secrets() {
            "secrets"
        } else {
            "no_secrets"
        }
    )
}

#[cfg(test)]
mod tests;
