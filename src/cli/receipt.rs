//! `agentnode receipt`

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::console;
use crate::app::receipts;
use crate::error::{Code, Context, Result};
use crate::receipt::{Check, signature};
use crate::state::{State, files};
use crate::text::escape;

/// GitHub takes 1 MiB of summary from a step.
const MAX_QUOTED: u64 = 64 << 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a turn's receipt
    Show {
        /// The turn's id, a prefix of it, `last`, or a receipt's file
        #[arg(value_name = "TURN|FILE")]
        receipt: String,
        /// Print the receipt itself, which is JSON
        #[arg(long, group = "format")]
        json: bool,
        /// Print a summary in Markdown, for a CI job
        #[arg(long, group = "format")]
        markdown: bool,
        /// Print NAME=VALUE lines, for a CI job's outputs
        #[arg(long, group = "format")]
        outputs: bool,
        /// Add this file's text to the summary, as plain text
        #[arg(long, value_name = "FILE", requires = "markdown")]
        quote: Vec<PathBuf>,
    },
    /// Check a receipt's signature. It needs no network and no engine
    Verify {
        /// The turn's id, a prefix of it, `last`, or a receipt's file
        #[arg(value_name = "TURN|FILE")]
        receipt: String,
        /// The signer's public key, or a file that holds it [default: this machine's]
        #[arg(long)]
        key: Option<String>,
        /// Check too that this is the patch that the turn wrote
        #[arg(long, value_name = "FILE")]
        patch: Option<PathBuf>,
    },
    /// Print the public key that this machine signs receipts with
    Key,
}

pub fn run(state: &State, command: &Command) -> Result<u8> {
    match command {
        Command::Key => console::print(signature::machine_key(state)?.public().as_str()),
        Command::Verify {
            receipt,
            key,
            patch,
        } => verify(state, receipt, key.as_deref(), patch.as_deref())?,
        Command::Show {
            receipt,
            json,
            markdown,
            outputs,
            quote,
        } => {
            let (text, path) = receipts::read(state, receipt)?;
            let receipt: Value = files::parse_versioned(&text, &path, 1)?;
            if *json {
                let _ = std::io::stdout().write_all(text.as_bytes());
            } else if *markdown {
                summarise(&receipt, quote)?;
            } else if *outputs {
                for (name, value) in as_outputs(&receipt) {
                    console::print(&format!("{name}={value}"));
                }
            } else {
                for row in rows(&receipt) {
                    console::print(&row);
                }
            }
        }
    }
    Ok(0)
}

fn verify(state: &State, named: &str, key: Option<&str>, patch: Option<&Path>) -> Result<()> {
    let key = receipts::signer(state, key)?;
    let receipt = receipts::verify(state, named, &key, patch)?;
    let what = if patch.is_some() {
        "receipt and the patch"
    } else {
        "receipt"
    };
    console::print(&format!(
        "verified the {what} of turn {}, signed by {}",
        word(&receipt["id"]),
        key.id()
    ));
    Ok(())
}

fn word(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn as_outputs(receipt: &Value) -> [(&'static str, String); 7] {
    let outcome = &receipt["outcome"];
    let changes = &receipt["changes"];
    let changed = ["added", "modified", "deleted"]
        .iter()
        .filter_map(|kind| changes[kind].as_u64())
        .fold(0, u64::saturating_add);
    [
        ("turn", word(&receipt["id"])),
        ("outcome", word(&outcome["kind"])),
        ("exit_code", word(&outcome["exit_code"])),
        ("error_code", word(&outcome["code"])),
        ("cost_usd", word(&receipt["model"]["cost_usd"])),
        ("files_changed", changed.to_string()),
        ("check", verdict(receipt)),
    ]
}

fn verdict(receipt: &Value) -> String {
    match receipt["check"]["passed"].as_bool() {
        Some(true) => "passed".into(),
        Some(false) => "failed".into(),
        None => String::new(),
    }
}

fn joined(words: impl IntoIterator<Item = String>) -> String {
    let words: Vec<_> = words.into_iter().filter(|word| !word.is_empty()).collect();
    words.join(" ")
}

fn hosts(entries: &Value) -> String {
    joined(entries.as_array().into_iter().flatten().map(|entry| {
        let place = format!("{}:{}", word(&entry["host"]), word(&entry["port"]));
        place.trim_end_matches(':').into()
    }))
}

fn cloud_calls(calls: &Value) -> String {
    let described = |call: &Value| format!("{} at {}", word(&call["model"]), word(&call["host"]));
    joined(calls.as_array().into_iter().flatten().map(described))
}

fn rows(receipt: &Value) -> Vec<String> {
    let model = &receipt["model"];
    let changes = &receipt["changes"];
    let cost = model["cost_usd"]
        .as_f64()
        .map_or("cost unknown".into(), |usd| format!("${usd:.4}"));
    let rows = [
        ("turn", word(&receipt["id"])),
        ("started", word(&receipt["started_at"])),
        (
            "outcome",
            joined(
                ["kind", "exit_code", "limit", "code"].map(|key| word(&receipt["outcome"][key])),
            ),
        ),
        ("agent", word(&receipt["grants"]["agent"])),
        ("image", word(&receipt["image"])),
        ("policy", word(&receipt["policy_sha256"])),
        (
            "model",
            model["calls"]
                .as_u64()
                .map(|calls| format!("{}, {cost}", crate::text::count(calls, "call")))
                .unwrap_or_default(),
        ),
        ("cloud", cloud_calls(&model["at_clouds"])),
        ("reached", hosts(&receipt["egress"]["allowed"])),
        ("blocked", hosts(&receipt["egress"]["denied"])),
        (
            "changes",
            ["added", "modified", "deleted"]
                .map(|kind| format!("{} {kind}", word(&changes[kind])))
                .join(", "),
        ),
        ("patch", word(&changes["patch_sha256"])),
        ("record", word(&receipt["record"]["sha256"])),
        ("check", verdict(receipt)),
    ];
    let check = Check::deserialize(&receipt["check"]).ok();
    let attempts = check.filter(|check| check.attempts.len() > 1);
    rows.into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("{name:8} {value}"))
        .chain(attempts.iter().flat_map(Check::table))
        .collect()
}

fn summarise(receipt: &Value, quoted: &[PathBuf]) -> Result<()> {
    console::print("### agentnode");
    print_fenced(
        &rows(receipt)
            .iter()
            .map(|row| escape(row))
            .collect::<Vec<_>>()
            .join("\n"),
    );
    for path in quoted {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_QUOTED).read_to_end(&mut bytes));
        read.context(Code::Usage, || format!("cannot read `{}`", path.display()))?;
        let mut text = String::from_utf8_lossy(&bytes);
        if bytes.len() as u64 == MAX_QUOTED {
            text += "\n[cut at 64 KiB]";
        }
        if !text.trim().is_empty() {
            print_fenced(text.trim_end());
        }
    }
    Ok(())
}

/// In a fence that the text can't close, nothing is a link, an image or HTML.
fn print_fenced(text: &str) {
    let longest_run = text
        .split(|letter| letter != '`')
        .map(str::len)
        .max()
        .unwrap_or(0);
    // Some renderers stop counting at 255.
    let (text, longest_run) = if longest_run > 100 {
        (text.replace('`', "'"), 0)
    } else {
        (text.into(), longest_run)
    };
    let fence = "`".repeat(longest_run.max(2) + 1);
    console::print("");
    console::print(&format!("{fence}text"));
    console::print_lines(&text);
    console::print(&fence);
}
