//! `agentnode list` and `inspect`

use serde_json::Value;

use super::call::explanation;
use super::person::User;
use crate::app::packages::inspect::{self, Inspection};
use crate::cli::console;
use crate::error::Result;
use crate::package::PINS;
use crate::sandbox::Runner;
use crate::state::State;
use crate::text::count;

/// The fields that are shown without `--json`.
const SHOWN: &str = "slug version package_type runtime trust_level publisher_slug source_location \
    artifact_hash integrity signature permissions tools pinned_dependencies audit";

#[derive(clap::Args)]
pub struct Options {
    /// The package's name
    slug: String,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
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
    let rows = inspect::list(state)?;
    if json {
        console::print_json(&rows);
        return Ok(0);
    }
    if rows.is_empty() {
        console::print("no package is installed here");
    }
    for row in &rows {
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

pub async fn inspect(runner: &Runner, options: &Options) -> Result<u8> {
    let dispatcher = User::unasked_dispatcher(runner);
    let Inspection {
        mut report,
        assessment,
    } = inspect::inspect(&dispatcher, &options.slug).await?;
    if options.json {
        console::print_json(&report);
        return Ok(0);
    }
    let pins = match &report[PINS] {
        Value::Array(pins) => pins.len(),
        Value::Object(pins) => pins.len(),
        _ => 0,
    };
    report[PINS] = count(pins, "file").into();
    for field in SHOWN.split_whitespace() {
        if !report[field].is_null() {
            console::print(&format!(
                "{:20} {}",
                field.replace('_', " "),
                text(&report[field])
            ));
        }
    }
    let lines = match &assessment {
        Some(assessment) => {
            for tool in &assessment.found.package.tools {
                console::print(&format!("{:20} {}", "tool", signature_of(tool)));
            }
            explanation(assessment)
        }
        None => vec![text(&report["policy_preview"]["reason"])],
    };
    console::print("");
    console::print("a run now:");
    for line in lines {
        console::print(&format!("  {line}"));
    }
    Ok(0)
}

fn signature_of(tool: &Value) -> String {
    let properties = tool["inputSchema"]["properties"].as_object();
    let arguments: Vec<_> = properties
        .into_iter()
        .flatten()
        .map(|(name, _)| name.as_str())
        .collect();
    format!("{}({})", text(&tool["name"]), arguments.join(", "))
}
