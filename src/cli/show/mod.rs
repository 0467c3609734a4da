//! `agentnode show` and `rewind`
//!
//! All that a record holds is an agent's or a model's word, and stays text: `timeline.rs` escapes it for a terminal,
//! and `page.rs` for a browser. Start reading at [`show`].

mod chart;
mod json;
mod page;
mod timeline;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use super::review::pager;
use super::{console, startup};
use crate::app::naming;
use crate::app::steps::{self, Found};
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::receipt::{Check, Receipt, Verdict};
use crate::record::Record;
use crate::sandbox::Runner;
use crate::state::{State, files};
use crate::text::{self, count};
use timeline::Timeline;

const LOOKED_AT_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  # What the last turn in this directory did, step by step.
  agentnode show
  # Watch a turn from another terminal.
  agentnode show --follow
  # One page with the steps, the diffs, the hosts and the cost.
  agentnode show --html turn.html")]
pub struct Options {
    /// A turn's id, a prefix of it, or `last`; or a session, to list its turns [default: last]
    #[arg(value_name = "TURN|SESSION")]
    name: Option<String>,
    /// Go on showing steps until the turn ends
    #[arg(short, long, conflicts_with = "html")]
    follow: bool,
    /// Print the answer as JSON; with `--follow`, a line for each step
    #[arg(long)]
    json: bool,
    /// Write one self-contained page to this file
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    html: Option<PathBuf>,
    /// Shorten no text, and add the model's reasoning
    #[arg(long, conflicts_with_all = ["json", "html"])]
    full: bool,
    /// Print straight to the terminal
    #[arg(long)]
    no_pager: bool,
}

/// A turn's record, and what else is known of it.
struct Shown {
    record: Record,
    /// `None` while it runs.
    receipt: Option<Receipt>,
}

impl Shown {
    fn of(state: &State, turn: &Name) -> Result<Self> {
        // Before the record, which is whole once there is a receipt.
        let receipt = filed(state, turn);
        let record = steps::read(state, turn)?;
        let signed = receipt.as_ref().and_then(|receipt| receipt.record.as_ref());
        if signed.is_some_and(|signed| signed.sha256 != record.sha256()) {
            console::say("warning: this record is not the one that the turn's receipt names");
        }
        Ok(Self { record, receipt })
    }

    fn ending(&self) -> String {
        let Some(receipt) = &self.receipt else {
            return "still running".into();
        };
        let mut ending = match (receipt.outcome.exit_code, receipt.outcome.code) {
            (None, Some(code)) => format!("failed ({})", code.name()),
            _ => receipt.ending(),
        };
        match receipt
            .check
            .as_ref()
            .and_then(|check| check.of(&receipt.id))
        {
            Some(attempt) if attempt.result == Verdict::Passed => {
                ending += ", and passed its check"
            }
            Some(attempt) if attempt.result == Verdict::Failed => {
                ending += ", and failed its check"
            }
            _ => {}
        }
        if self.record.end.is_none() {
            ending += "; the recording was cut short";
        }
        ending
    }

    fn check(&self) -> Option<&Check> {
        self.receipt.as_ref()?.check.as_ref()
    }

    fn duration_ms(&self) -> u64 {
        let last = self.record.steps.last().map(|step| match &step.reply {
            Some(reply) => reply.at_ms,
            None => step.call.at_ms,
        });
        let end = self.record.end.as_ref().map(|end| end.at_ms);
        end.or(last).unwrap_or(0)
    }
}

fn filed(state: &State, turn: &Name) -> Option<Receipt> {
    naming::turn(state, turn).filter(|_| state.receipt_path(turn).exists())
}

fn unreadable<T>(read: io::Result<T>) -> Result<T> {
    read.context(Code::StateFailed, || "cannot read the record's files")
}

pub async fn show(runner: &Runner, options: &Options) -> Result<u8> {
    let state = &runner.state;
    let turn = match steps::find(state, options.name.as_deref())? {
        Found::Session { name, turns } if !options.follow && options.html.is_none() => {
            return list_turns(state, &name, &turns, options.json);
        }
        found => found.turn()?,
    };
    if options.follow {
        return follow(runner, &turn, options).await;
    }
    let shown = Shown::of(state, &turn)?;
    if let Some(path) = &options.html {
        write_page(&shown, path)?;
    } else if options.json {
        console::print_json(&json::whole(&shown)?);
    } else {
        let pager = pager::users_choice().filter(|_| !options.no_pager);
        pager::show(pager, |out| {
            let mut timeline = Timeline::new(options.full);
            timeline.write_steps(&shown.record, true, out)?;
            timeline.write_end(&shown, out)
        })?;
    }
    Ok(0)
}

fn write_page(shown: &Shown, path: &Path) -> Result<()> {
    let page = unreadable(page::render(shown))?;
    files::write_for_user(path, |file| file.write_all(page.as_bytes()))
        .context(Code::OutputFailed, || {
            format!("cannot write `{}`", path.display())
        })?;
    console::say(&format!(
        "wrote {}; it has the turn's prompts, code and output",
        path.display()
    ));
    Ok(())
}

async fn follow(runner: &Runner, turn: &Name, options: &Options) -> Result<u8> {
    let state = &runner.state;
    while Record::open(state, turn)?.is_none() && steps::is_running(state, turn) {
        tokio::time::sleep(LOOKED_AT_EVERY).await;
    }
    let mut record = steps::read(state, turn)?;
    let mut timeline = Timeline::new(options.full);
    let mut printed = 0;
    let mut out = BufWriter::new(io::stdout());
    loop {
        let is_over = !steps::is_running(state, turn);
        record.read_more()?;
        if options.json {
            while printed < record.steps.len() && (is_over || record.is_settled(printed)) {
                let _ = writeln!(out, "{}", json::step(&record, &record.steps[printed])?);
                printed += 1;
            }
        } else {
            timeline.write_steps(&record, is_over, &mut out)?;
        }
        // A reader that has seen enough is no failure.
        if out.flush().is_err() || is_over {
            break;
        }
        tokio::time::sleep(LOOKED_AT_EVERY).await;
    }
    if !options.json {
        // This files the receipt of a runner that was killed.
        startup::make_ready(runner).await?;
        let receipt = filed(state, turn);
        timeline.write_end(&Shown { record, receipt }, &mut out)?;
    }
    Ok(0)
}

fn list_turns(state: &State, session: &Name, turns: &[Name], as_json: bool) -> Result<u8> {
    let mut listed = Vec::new();
    let mut rows = vec![["turn", "started", "steps", "cost", "files", "prompt"].map(String::from)];
    for turn in turns {
        let Some(record) = Record::read(state, turn)? else {
            continue;
        };
        let header = &record.header;
        let files = record
            .timeline()
            .map_or(0, |timeline| timeline.own_paths().count());
        let is_taken_back = steps::taken_back(state, header);
        listed.push(json!({
            "id": turn,
            "started_at": header.started_at,
            "prompt": header.prompt,
            "steps": record.steps.len(),
            "cost_usd": record.cost_usd(),
            "files_changed": files,
            "taken_back": is_taken_back,
        }));
        let prompt = header.prompt.as_deref().unwrap_or_default().trim_start();
        let prompt = prompt.lines().next().unwrap_or_default();
        rows.push([
            turn.to_string(),
            header.started_at.strftime("%Y-%m-%d %H:%M UTC").to_string(),
            record.steps.len().to_string(),
            text::cost(record.cost_usd()),
            files.to_string(),
            format!(
                "{}{prompt:.60}",
                if is_taken_back { "(taken back) " } else { "" }
            ),
        ]);
    }
    if as_json {
        console::print_json(&json!({"version": 1, "session": session, "turns": listed}));
    } else {
        console::print_lines(&text::table(&rows).join("\n"));
        console::say(&format!(
            "see one with `agentnode show TURN` or `agentnode diff TURN --alone`; `agentnode rewind {session}` takes the last back"
        ));
    }
    Ok(0)
}

pub fn rewind(state: &State, session: &str) -> Result<u8> {
    super::signals::hold_off();
    let taken = steps::rewind(state, session)?;
    let from = match &taken.earlier {
        Some(turn) => format!("goes on from turn {turn}"),
        None => "starts a new conversation".into(),
    };
    console::say(&format!(
        "took back turn {} and its changes to {}; the session {from}",
        taken.turn,
        count(taken.files, "file")
    ));
    if taken.has_commits {
        console::say("commits are not taken back; `apply --branch NAME --squash` leaves them out");
    }
    console::say(&format!(
        "`agentnode run --from {}` still goes on from it",
        taken.turn
    ));
    Ok(0)
}
