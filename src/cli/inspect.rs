//! `agentnode list` and `inspect`

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::person::User;
use super::{console, run_package};
use crate::app::packages::{Call, Dispatcher, find};
use crate::error::Result;
use crate::json::Json;
use crate::package::{Lockfile, PINS, signature};
use crate::policy::Layer;
use crate::sandbox::Runner;
use crate::state::{State, audit};
use crate::text::count;

#[derive(clap::Args)]
pub struct Options {
    slug: String,
    #[arg(long)]
    json: bool,
}

fn summary(state: &State, lockfile: &Lockfile, slug: &str, entry: &Json) -> Value {
    let (found, listed) = (find(state, Some(lockfile), slug).ok(), entry.to_value());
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

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".into(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| format!("{key} {}", text(value)))
            .collect::<Vec<_>>()
            .join("; "),
        other => other.to_string(),
    }
}

pub fn list(state: &State, json: bool) -> Result<u8> {
    let lockfile = Lockfile::read(&Lockfile::path())?;
    let rows = lockfile.iter().flat_map(|lockfile| {
        lockfile
            .entries()
            .iter()
            .map(|(slug, entry)| summary(state, lockfile, slug, entry))
    });
    let rows: Vec<_> = rows.collect();
    if json {
        console::print_json(&rows);
    } else if rows.is_empty() {
        console::print("no package is installed here");
    }
    for row in rows.iter().filter(|_| !json) {
        let kind = if row["runtime"] == "mcp" {
            "runtime"
        } else {
            "package_type"
        };
        let [slug, version, kind, trust, tools] =
            ["slug", "version", kind, "trust_level", "tools"].map(|field| text(&row[field]));
        let last = if row["built"] == true {
            tools
        } else {
            "not built; run `agentnode install`".into()
        };
        console::print(format!("{slug:32} {version:10} {kind:9} {trust:11} {last}").trim_end());
    }
    Ok(0)
}

pub async fn inspect(runner: &Runner, Options { slug, json }: &Options) -> Result<u8> {
    let state = &runner.state;
    let lockfile = Lockfile::read(&Lockfile::path())?.ok_or_else(|| Lockfile::lacks(slug))?;
    let entry = lockfile.entry(slug).ok_or_else(|| Lockfile::lacks(slug))?;
    let (mut report, listed) = (summary(state, &lockfile, slug, entry), entry.to_value());
    for field in [
        "publisher_slug",
        "installed_at",
        "source",
        "source_location",
        "artifact_hash",
        "permissions",
        "capability_ids",
        "connector",
        PINS,
    ] {
        report[field] = listed[field].clone();
    }
    report["integrity"] = json!({"status": lockfile.seals(entry).entry_status});
    report["signature"] = json!(signature::check(slug, entry));
    let lines = audit::last(state, usize::MAX, |line| line["slug"] == **slug)?;
    let having = |action: &str| lines.iter().filter(|line| line["action"] == action).count();
    report["audit"] = json!({"total": lines.len(), "allow": having("allow"), "deny": having("deny"), "prompt": having("prompt")});

    let first_tool = report["tools"][0]
        .as_str()
        .filter(|_| listed["package_type"] != "agent");
    let call = Call::new(slug, first_tool, Json::object([]), CancellationToken::new());
    let mut assessed = Dispatcher::new(runner, User::away(state), Layer::default())
        .assess(&call)
        .await;
    // There is no input to judge.
    assessed.iter_mut().for_each(|it| {
        it.decisions
            .retain(|(_, decision)| decision.source != "guard.mcp_arguments")
    });
    report["policy_preview"] = match &assessed {
        Ok(assessment) => json!(assessment.worst()),
        Err(refusal) => {
            json!({"action": "deny", "source": refusal.mode_used, "reason": refusal.error.as_ref().map(|it| &it.message)})
        }
    };
    report["enforcement"] = json!({"execution_mode": "sandbox", "env_filtering": true, "network_isolation": true, "filesystem_isolation": true, "timeout": true});
    report["risk"] = json!({"level": assessed.as_ref().ok().map(|assessment| assessment.risk)});
    report["grants"] = json!(
        assessed
            .as_ref()
            .ok()
            .map(|assessment| &*assessment.grants.policy)
    );
    if *json {
        console::print_json(&report);
        return Ok(0);
    }
    report[PINS] = count(
        listed[PINS]
            .as_array()
            .map_or(entry.get(PINS).fields().len(), Vec::len),
        "file",
    )
    .into();
    let shown = "slug version package_type runtime trust_level publisher_slug source_location artifact_hash integrity signature \
        permissions tools pinned_dependencies audit";
    for field in shown
        .split_whitespace()
        .filter(|field| !report[field].is_null())
    {
        console::print(&format!(
            "{:20} {}",
            field.replace('_', " "),
            text(&report[field])
        ));
    }
    for tool in assessed.iter().flat_map(|it| &it.found.package.tools) {
        let arguments: Vec<_> = tool["inputSchema"]["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, _)| name.as_str())
            .collect();
        console::print(&format!(
            "{:20} {}({})",
            "tool",
            text(&tool["name"]),
            arguments.join(", ")
        ));
    }
    console::print("");
    console::print("a run now:");
    let lines = assessed.map_or_else(
        |_| vec![text(&report["policy_preview"]["reason"])],
        |it| run_package::explanation(&it),
    );
    lines
        .iter()
        .for_each(|line| console::print(&format!("  {line}")));
    Ok(0)
}
