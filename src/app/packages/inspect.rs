//! What is known of the lockfile's packages, in the layouts of the SDK's `list` and `inspect`.

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Assessment, Call, Dispatcher, find};
use crate::error::Result;
use crate::json::Json;
use crate::package::{Lockfile, PINS, signature};
use crate::state::{State, audit};

/// These are reported as the lockfile has them.
const COPIED: [&str; 9] = [
    "publisher_slug",
    "installed_at",
    "source",
    "source_location",
    "artifact_hash",
    "permissions",
    "capability_ids",
    "connector",
    PINS,
];

pub struct Inspection {
    pub report: Value,
    /// Of a run now. `None` if that would be refused before its checks.
    pub assessment: Option<Assessment>,
}

pub fn list(state: &State) -> Result<Vec<Value>> {
    let Some(lockfile) = Lockfile::read(&Lockfile::path())? else {
        return Ok(Vec::new());
    };
    let entries = lockfile.entries().iter();
    Ok(entries
        .map(|(slug, entry)| summary(state, &lockfile, slug, entry))
        .collect())
}

fn summary(state: &State, lockfile: &Lockfile, slug: &str, entry: &Json) -> Value {
    let found = find(state, Some(lockfile), slug).ok();
    let listed = entry.to_value();
    let named = listed["tools"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|tool| tool["name"].as_str());
    let mut summary = json!({"slug": slug});
    for field in ["version", "package_type", "runtime"] {
        summary[field] = listed[field].clone();
    }
    // The lockfile's own word on trust counts for nothing until the package is built here.
    summary["trust_level"] = json!(found.as_ref().map(|found| found.trust).unwrap_or_default());
    summary["built"] = found.is_some().into();
    summary["tools"] = found
        .as_ref()
        .map_or_else(|| named.collect(), |found| found.tool_names())
        .into();
    summary
}

pub async fn inspect(dispatcher: &Dispatcher, slug: &str) -> Result<Inspection> {
    let state = &dispatcher.runner.state;
    let lockfile = Lockfile::read(&Lockfile::path())?.ok_or_else(|| Lockfile::lacks(slug))?;
    let entry = lockfile.entry(slug).ok_or_else(|| Lockfile::lacks(slug))?;
    let mut report = summary(state, &lockfile, slug, entry);
    for field in COPIED {
        report[field] = entry.get(field).to_value();
    }
    report["integrity"] = json!({"status": lockfile.seals(entry).entry_status});
    report["signature"] = json!(signature::check(slug, entry));
    report["audit"] = audit_counts(state, slug)?;

    let tool = if report["package_type"] == "agent" {
        None
    } else {
        report["tools"][0].as_str()
    };
    let call = Call::new(slug, tool, Json::object([]), CancellationToken::new());
    let assessment = match dispatcher.assess(&call).await {
        Ok(mut assessment) => {
            // There is no input to judge.
            assessment
                .decisions
                .retain(|(_, decision)| decision.source != "guard.mcp_arguments");
            report["policy_preview"] = json!(assessment.worst());
            Some(assessment)
        }
        Err(refusal) => {
            let reason = refusal.error.map(|error| error.message);
            report["policy_preview"] =
                json!({"action": "deny", "source": refusal.mode_used, "reason": reason});
            None
        }
    };
    report["enforcement"] = json!({
        "execution_mode": "sandbox",
        "env_filtering": true,
        "network_isolation": true,
        "filesystem_isolation": true,
        "timeout": true,
    });
    report["risk"] = json!({"level": assessment.as_ref().map(|assessment| assessment.risk)});
    report["grants"] = json!(
        assessment
            .as_ref()
            .map(|assessment| &*assessment.grants.policy)
    );
    Ok(Inspection { report, assessment })
}

fn audit_counts(state: &State, slug: &str) -> Result<Value> {
    let lines = audit::last(state, usize::MAX, |line| line["slug"] == slug)?;
    let having = |action: &str| lines.iter().filter(|line| line["action"] == action).count();
    Ok(json!({
        "total": lines.len(),
        "allow": having("allow"),
        "deny": having("deny"),
        "prompt": having("prompt"),
    }))
}
