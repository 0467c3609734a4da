//! `agentnode ps`, `collect` and `gc`

use std::time::Duration;

use jiff::Timestamp;

use super::console;
use crate::app::collect::{self, Collected, Wreck};
use crate::app::gc::Gc;
use crate::app::listing;
use crate::error::{Error, Result};
use crate::policy::{Name, parse_timeout};
use crate::sandbox::Runner;
use crate::state::State;
use crate::text::count;

fn age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} d", seconds / 86_400),
    }
}

pub fn list(state: &State, json: bool) -> Result<u8> {
    let rows = listing::rows(state)?;
    if json {
        console::print_json(&rows);
    } else if rows.is_empty() {
        console::print("nothing is running, kept or pending");
    }
    for row in rows.iter().filter(|_| !json) {
        let details = [
            row.agent.clone(),
            row.session.as_ref().map(|session| format!("in {session}")),
            row.exit_code.map(|status| format!("exit {status}")),
            row.pending.map(|counts| format!("pending: {counts}")),
            row.directory.clone(),
        ];
        let (details, age) = (
            details.into_iter().flatten().collect::<Vec<_>>().join("; "),
            row.since.map(age).unwrap_or_default(),
        );
        console::print(
            format!(
                "{:8} {:14} {:9} {age:>7}  {details}",
                row.kind, row.name, row.state
            )
            .trim_end(),
        );
    }
    Ok(0)
}

pub async fn collect(runner: &Runner, typed: &str) -> Result<u8> {
    let name = Name::parse(typed.trim())?;
    let (what, pending) = match collect::collect(runner, &name).await? {
        Collected::Session(pending) => ("session", pending),
        Collected::Turn(pending) => ("turn", pending),
        Collected::Stranded => return Ok(super::FAILED),
    };
    let changes =
        pending.map(|it| format!("; pending: {}; see `agentnode diff {name}`", it.counts()));
    console::say(&format!(
        "ended the {what} {name}{}",
        changes.unwrap_or_default()
    ));
    Ok(0)
}

/// The part of `discard` for what has no changes that can be read. Returns whether `typed` named such a thing.
pub async fn discard_wreck(runner: &Runner, typed: &str) -> Result<bool> {
    let Ok(name) = Name::parse(typed.trim()) else {
        return Ok(false);
    };
    let said = match collect::discard_wreck(runner, &name).await? {
        Some(Wreck::DamagedSession) => {
            format!(
                "removed the damaged session {name}; any changes of its turns are still pending"
            )
        }
        Some(Wreck::CrashedTurn) => {
            format!("discarded turn {name}, whose changes were never gathered")
        }
        None => return Ok(false),
    };
    console::say(&said);
    Ok(true)
}

#[derive(clap::Args)]
pub struct GcOptions {
    /// Keep what was used more recently than this, such as 7d or 12h
    #[arg(long, value_name = "TIME", default_value = "7d")]
    older_than: String,
    /// Whatever its age
    #[arg(long, conflicts_with = "older_than")]
    all: bool,
    /// Also drop changes that were never applied, and the sessions that have them
    #[arg(long)]
    unapplied: bool,
    /// List what would go, and remove nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(long)]
    json: bool,
}

pub async fn gc(runner: &Runner, options: &GcOptions) -> Result<u8> {
    let unused_for = if options.all {
        Duration::ZERO
    } else if let Ok(number) = options.older_than.trim().parse::<f64>() {
        // Read as seconds, `7` would take what was meant to stay for a week.
        return Err(Error::usage(
            format!("`--older-than {number}` has no unit"),
            format!("write `{number}d` for days, or `{number}s`"),
        ));
    } else {
        parse_timeout(&options.older_than)?.map_or(Duration::MAX, Duration::from_millis)
    };
    let items = Gc {
        unused_for,
        drops_unapplied: options.unapplied,
        is_dry_run: options.dry_run,
    }
    .run(runner)
    .await?;
    if options.json {
        console::print_json(&items);
        return Ok(0);
    }
    let verb = if options.dry_run {
        "would remove"
    } else {
        "removed"
    };
    for item in &items {
        let what = format!("{} {}", item.kind, item.name);
        let fix = if item.is_kept_for_its_work() {
            "; `--unapplied` drops them"
        } else {
            ""
        };
        console::print(&item.kept.map_or(format!("{verb} {what}"), |why| {
            format!("kept {what}, as {why}{fix}")
        }));
    }
    console::say(&format!(
        "{verb} {}",
        count(
            items.iter().filter(|item| item.kept.is_none()).count(),
            "item"
        )
    ));
    Ok(0)
}
