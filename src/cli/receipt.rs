//! `agentnode receipt`

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::console;
use crate::error::{Code, Context, Error, Result};
use crate::package::keys::PublicKey;
use crate::policy::Name;
use crate::receipt::signature;
use crate::state::{State, files};
use crate::text::escape;

const MAX_RECEIPT: u64 = 16 << 20;
/// GitHub takes 1 MiB of summary from a step.
const MAX_QUOTED: u64 = 64 << 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a turn's receipt
    Show {
        #[arg(value_name = "TURN|FILE")]
        receipt: String,
        /// The receipt itself
        #[arg(long, group = "format")]
        json: bool,
        /// A summary for a CI job
        #[arg(long, group = "format")]
        markdown: bool,
        /// NAME=VALUE lines, for a CI job's outputs
        #[arg(long, group = "format")]
        outputs: bool,
        /// Add this file's text to the summary, as plain text
        #[arg(long, value_name = "FILE", requires = "markdown")]
        quote: Vec<PathBuf>,
    },
    /// Check a receipt's signature. It needs no network and no engine
    Verify {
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
            let (text, path) = read(state, receipt)?;
            let receipt: Value = files::parse_versioned(&text, &path, 1)?;
            if *json {
                let _ = std::io::stdout().write_all(text.as_bytes());
            } else if *markdown {
                summarise(&receipt, quote)?;
            } else if *outputs {
                as_outputs(&receipt)
                    .iter()
                    .for_each(|(name, value)| console::print(&format!("{name}={value}")));
            } else {
                rows(&receipt).iter().for_each(|row| console::print(row));
            }
        }
    }
    Ok(0)
}

pub fn read(state: &State, named: &str) -> Result<(String, PathBuf)> {
    let of_turn = Name::parse(named.trim())
        .ok()
        .map(|turn| state.receipt_path(&turn))
        .filter(|path| path.exists());
    let path = of_turn.unwrap_or(named.into());
    let text = files::read_text_within(&path, MAX_RECEIPT)?.ok_or_else(|| {
        Error::new(
            Code::ReceiptInvalid,
            format!("there is no turn or file `{named}`"),
        )
        .fix("`agentnode audit` lists recent turns")
    })?;
    Ok((text, path))
}

fn verify(state: &State, named: &str, key: Option<&str>, patch: Option<&Path>) -> Result<()> {
    let key = match key.map(|key| (key, PublicKey::parse(key))) {
        None => signature::machine_key(state)?.public(),
        Some((_, Ok(key))) => key,
        Some((path, Err(_))) => PublicKey::parse(
            &files::read_text(Path::new(path))?.unwrap_or_default(),
        )
        .map_err(|error| {
            error.fix(
                "give the 44 characters that `agentnode receipt key` prints, or a file of them",
            )
        })?,
    };
    let receipt = signature::verify(&read(state, named)?.0, &key)?;
    if let Some(path) = patch {
        let hashed = File::open(path).and_then(|mut file| files::sha256_of(&mut file));
        let hash = hashed.context(Code::ReceiptInvalid, || {
            format!("cannot read `{}`", path.display())
        })?;
        let refuse = |cause: String, fix| Err(Error::new(Code::ReceiptInvalid, cause).fix(fix));
        match receipt["changes"]["patch_sha256"].as_str() {
            None => {
                return refuse(
                    "the receipt covers no patch".into(),
                    "run the turn with `--patch FILE`",
                );
            }
            Some(signed) if signed != hash => {
                return refuse(
                    format!("`{}` is not the patch that the turn wrote", path.display()),
                    "use it byte for byte, with its line endings",
                );
            }
            Some(_) => {}
        }
    }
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

fn as_outputs(receipt: &Value) -> [(&'static str, String); 6] {
    let (outcome, changes) = (&receipt["outcome"], &receipt["changes"]);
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
    ]
}

fn rows(receipt: &Value) -> Vec<String> {
    let joined = |words: Vec<String>| {
        words
            .into_iter()
            .filter(|it| !it.is_empty())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let hosts = |list: &str| {
        let entries = receipt["egress"][list].as_array().into_iter().flatten();
        joined(
            entries
                .map(|it| {
                    format!("{}:{}", word(&it["host"]), word(&it["port"]))
                        .trim_end_matches(':')
                        .into()
                })
                .collect(),
        )
    };
    let (model, changes) = (&receipt["model"], &receipt["changes"]);
    let cost = model["cost_usd"]
        .as_f64()
        .map_or("cost unknown".into(), |usd| format!("${usd:.4}"));
    let rows = [
        ("turn", word(&receipt["id"])),
        ("started", word(&receipt["started_at"])),
        (
            "outcome",
            joined(
                ["kind", "exit_code", "limit", "code"]
                    .map(|key| word(&receipt["outcome"][key]))
                    .into(),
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
        ("reached", hosts("allowed")),
        ("blocked", hosts("denied")),
        (
            "changes",
            ["added", "modified", "deleted"]
                .map(|kind| format!("{} {kind}", word(&changes[kind])))
                .join(", "),
        ),
        ("patch", word(&changes["patch_sha256"])),
    ];
    rows.into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("{name:8} {value}"))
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
        let is_cut = read.context(Code::Usage, || format!("cannot read `{}`", path.display()))?
            as u64
            == MAX_QUOTED;
        let text = String::from_utf8_lossy(&bytes) + if is_cut { "\n[cut at 64 KiB]" } else { "" };
        if !text.trim().is_empty() {
            print_fenced(text.trim_end());
        }
    }
    Ok(())
}

/// In a fence that the text can't close, nothing is a link, an image or HTML.
fn print_fenced(text: &str) {
    let longest_run = text.split(|it| it != '`').map(str::len).max().unwrap_or(0);
    // Some renderers stop counting at 255.
    let (text, longest_run) = if longest_run > 100 {
        (text.replace('`', "'"), 0)
    } else {
        (text.into(), longest_run)
    };
    let fence = "`".repeat(longest_run.max(2) + 1);
    console::print("");
    [format!("{fence}text").as_str()]
        .into_iter()
        .chain(text.lines())
        .chain([fence.as_str()])
        .for_each(console::print);
}
