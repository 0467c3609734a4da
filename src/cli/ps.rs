//! `agentnode ps`, `collect` and `gc`

use std::time::Duration;

use jiff::Timestamp;

use super::console;
use crate::app::collect::{self, Collected};
use crate::app::gc::Gc;
use crate::app::{listing, naming};
use crate::error::{Error, Result};
use crate::policy::{Disk, FromText, Name, parse_timeout};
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
        return Ok(0);
    }
    if rows.is_empty() {
        console::print("nothing is running, kept or pending");
    }
    for row in &rows {
        let details = [
            row.agent.clone(),
            row.service
                .as_ref()
                .map(|name| format!("the service {name}")),
            row.session.as_ref().map(|session| format!("in {session}")),
            row.exit_code.map(|status| format!("exit {status}")),
            row.work
                .pending
                .is_some()
                .then(|| format!("pending: {}", row.work)),
            row.directory.clone(),
            row.progress.as_ref().map(ToString::to_string),
        ];
        let details = details.into_iter().flatten().collect::<Vec<_>>().join("; ");
        let age = row.since.map(age).unwrap_or_default();
        let line = format!(
            "{:8} {:14} {:9} {age:>7}  {details}",
            row.kind, row.name, row.state
        );
        console::print(line.trim_end());
    }
    Ok(0)
}

pub async fn collect(runner: &Runner, typed: &str) -> Result<u8> {
    let (name, collected) = collect::collect(runner, &Name::parse(typed.trim())?).await?;
    let (what, pending) = match collected {
        Collected::Session(pending) => ("session", pending),
        Collected::Turn(pending) => ("turn", pending),
        Collected::Stranded => return Ok(super::FAILED),
    };
    let mut line = format!("ended the {what} {name}");
    if let Some(pending) = pending {
        line += &format!(
            "; pending: {}; see `agentnode diff {}`",
            pending.counts(),
            naming::name_for(&runner.state, &pending)
        );
    }
    console::say(&line);
    Ok(0)
}

#[derive(clap::Args)]
pub struct GcOptions {
    /// Keep what was used more recently than this, such as 7d or 12h
    #[arg(long, value_name = "TIME", default_value = "7d")]
    older_than: String,
    /// Remove what is unused, whatever its age
    #[arg(long, conflicts_with = "older_than")]
    all: bool,
    /// Remove the oldest records of steps until the rest take no more than this
    #[arg(long, value_name = "SIZE", default_value = "2g")]
    max_records: String,
    /// Also drop changes that were never applied, and the sessions that have them
    #[arg(long)]
    unapplied: bool,
    /// List what would go, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the answer as JSON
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
    let gc = Gc {
        unused_for,
        max_record_bytes: Disk::from_text(&options.max_records)?.0,
        drops_unapplied: options.unapplied,
        is_dry_run: options.dry_run,
    };
    let items = gc.run(runner).await?;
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
        console::print(&match item.kept {
            Some(why) if item.is_kept_for_its_work() => {
                format!("kept {what}, as {why}; `--unapplied` drops them")
            }
            Some(why) => format!("kept {what}, as {why}"),
            None => format!("{verb} {what}"),
        });
    }
    let removed = items.iter().filter(|item| item.kept.is_none()).count();
    console::say(&format!("{verb} {}", count(removed, "item")));
    Ok(0)
}
