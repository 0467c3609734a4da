//! `agentnode ps`, `collect` and `gc`

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::console;
use crate::error::{Code, Error, Result};
use crate::policy::{Name, parse_timeout};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::sessions::Record;
use crate::text::count;
use crate::turn::detached::Detached;
use crate::turn::tidy::Tidy;
use crate::turn::{self, Control, Signal, remote, rescue, sessions, sweep};
use crate::workspace::{Counts, Pending};

#[derive(Default, Serialize)]
struct Row {
    /// `turn`, `session` or `spare`.
    kind: &'static str,
    name: String,
    /// `running`, `detached`, `idle`, `crashed` or `ended`.
    state: &'static str,
    since: Option<Timestamp>,
    session: Option<Name>,
    agent: Option<String>,
    directory: Option<String>,
    exit_code: Option<u8>,
    pending: Option<Counts>,
}

fn rows(state: &State) -> Result<Vec<Row>> {
    let (running, detached, pending, records) = (
        turn::running(state),
        Detached::all(state),
        Pending::all(state)?,
        Record::all(state)?,
    );
    let mut rows = Vec::new();
    for turn in &running {
        let is_detached = detached.iter().any(|it| it.id == turn.id);
        let (agent, directory) = (turn.grants.agent.clone(), turn.grants.workspace.clone());
        let (name, state) = (
            turn.id.to_string(),
            if is_detached { "detached" } else { "running" },
        );
        rows.push(Row {
            kind: "turn",
            name,
            state,
            since: Some(turn.started_at),
            session: turn.session.clone(),
            agent,
            directory,
            ..Row::default()
        });
    }
    for Record {
        name,
        agent,
        directory,
        used_at,
        is_unfinished,
        has_crashed,
        ..
    } in records.iter().cloned()
    {
        let state = if running
            .iter()
            .any(|turn| turn.session.as_ref() == Some(&name))
        {
            "running"
        } else if is_unfinished || has_crashed {
            "crashed"
        } else {
            "idle"
        };
        let pending = pending
            .iter()
            .rfind(|it| it.session() == Some(&name))
            .map(Pending::counts);
        rows.push(Row {
            kind: "session",
            name: name.to_string(),
            state,
            since: Some(used_at),
            agent,
            directory,
            pending,
            ..Row::default()
        });
    }
    let ended = |id: &Name, since, session: Option<&Name>| Row {
        kind: "turn",
        name: id.to_string(),
        state: "ended",
        since: Some(since),
        session: session.cloned(),
        exit_code: detached
            .iter()
            .find(|it| it.id == *id)
            .and_then(Detached::status),
        ..Row::default()
    };
    for it in pending.iter().filter(|it| {
        records
            .iter()
            .all(|record| Some(&record.name) != it.session())
    }) {
        let directory = Some(it.directory().to_string_lossy().into());
        rows.push(Row {
            pending: Some(it.counts()),
            directory,
            ..ended(&it.turn, it.created_at(), it.session())
        });
    }
    for note in rescue::stranded(state)
        .iter()
        .filter(|note| note.session.is_none())
    {
        let directory = Some(note.directory().to_string_lossy().into());
        rows.push(Row {
            state: "crashed",
            directory,
            ..ended(&note.turn, note.started_at, None)
        });
    }
    let unlisted: Vec<_> = detached
        .iter()
        .filter(|it| !it.is_running() && rows.iter().all(|row| row.name != it.id.as_str()))
        .collect();
    rows.extend(
        unlisted
            .into_iter()
            .map(|it| ended(&it.id, it.started_at, it.session.as_ref())),
    );
    let spare = |(name, spare): (Name, turn::spares::Spare)| Row {
        kind: "spare",
        name: name.to_string(),
        state: "idle",
        since: Some(spare.started_at),
        ..Row::default()
    };
    rows.extend(turn::spares::ready(state).into_iter().map(spare));
    Ok(rows)
}

fn age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} d", seconds / 86_400),
    }
}

pub fn list(state: &State, json: bool) -> Result<u8> {
    let rows = rows(state)?;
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

pub async fn collect(state: &State, typed: &str) -> Result<u8> {
    let name = Name::parse(typed.trim())?;
    let is_session = Record::load(state, &name)?.is_some()
        || turn::running(state)
            .iter()
            .any(|turn| turn.session.as_ref() == Some(&name));
    let (what, pending) = if is_session {
        ("session", sessions::end(state, &name).await?)
    } else if remote::send(state, &name, Control::Signal(Signal::Terminate)).is_ok() {
        while Lease::is_held(state, &name) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        ("turn", Pending::of_turn(state, &name)?)
    } else if let Some(note) = rescue::stranded(state)
        .into_iter()
        .find(|note| note.turn == name)
    {
        note.try_again(state)?;
        sweep::abandoned_turns(state).await;
        if rescue::stranded(state).iter().any(|note| note.turn == name) {
            return Ok(super::FAILED);
        }
        ("turn", Pending::of_turn(state, &name)?)
    } else if let Some(pending) = Pending::of_turn(state, &name)? {
        ("turn", Some(pending))
    } else {
        return Err(Error::new(
            Code::NothingPending,
            format!("there is no session or running detached turn `{name}`"),
        )
        .fix("`agentnode ps` lists them"));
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
pub async fn discard_wreck(state: &State, typed: &str) -> Result<bool> {
    let Ok(name) = Name::parse(typed.trim()) else {
        return Ok(false);
    };
    if crate::state::sessions::is_damaged(state, &name) {
        let crashed = rescue::stranded(state)
            .into_iter()
            .find(|note| note.session.as_ref() == Some(&name));
        sessions::discard_damaged(state, &name, crashed.as_ref().map(|note| &note.turn))?;
        console::say(&format!(
            "removed the damaged session {name}; any changes of its turns are still pending"
        ));
        return Ok(true);
    }
    if rescue::give_up(state, &name) {
        sweep::abandoned_turns(state).await;
        console::say(&format!(
            "discarded turn {name}, whose changes were never gathered"
        ));
        return Ok(true);
    }
    Ok(false)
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

pub async fn gc(state: &State, options: &GcOptions) -> Result<u8> {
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
    let items = Tidy {
        unused_for,
        drops_unapplied: options.unapplied,
        is_dry_run: options.dry_run,
    }
    .run(state)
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
