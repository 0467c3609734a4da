//! What users do with a turn's record: find it, read its files at a step, go on from it, and take it back.
//!
//! A record's files are an agent's, and reach the user's only as pending changes do. Start reading at [`find`].

mod going_on;
mod rewind;

use std::path::Path;

use super::naming::{self, LAST, NamedSession};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::record::{self, Header, Record};
use crate::state::State;
use crate::text::count;
use crate::turn;
use crate::workspace::Pending;
use crate::workspace::steps::Base;
pub use going_on::Origin;
pub use rewind::rewind;

pub enum Found {
    Turn(Name),
    /// Its recorded turns, oldest first, and the one that runs.
    Session {
        name: Name,
        turns: Vec<Name>,
    },
}

/// A point in a turn.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    Step(usize),
    End,
}

/// The part of a turn's work that a user asks for.
#[derive(Clone, Copy)]
pub struct Part {
    pub up_to: Moment,
    /// Without what came before that step; or, at the end, before the turn.
    pub is_alone: bool,
}

/// What changes are read from a record for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// They are all there, masked ones too.
    Showing,
    /// They start from the user's files as those are now.
    Files,
    Branch,
}

impl Moment {
    pub fn parse(typed: &str) -> Result<Self> {
        match typed.trim().parse() {
            Ok(number @ 1..) => Ok(Self::Step(number)),
            _ if typed.trim().eq_ignore_ascii_case("end") => Ok(Self::End),
            _ => Err(Error::usage(
                format!("`{typed}` is not a step"),
                "give its number, from 1, or `end`; `agentnode show` lists them",
            )),
        }
    }

    /// Its place in the record's timeline.
    fn place_in(self, record: &Record) -> Result<usize> {
        let id = &record.header.id;
        let steps = record.steps.len();
        match self {
            Self::Step(number) if number <= steps => Ok(number),
            Self::End if record.end.is_some() => Ok(steps + 1),
            Self::Step(_) => Err(Error::usage(
                format!("turn {id} has {}", count(steps, "step")),
                "`end` names its last files",
            )),
            Self::End => Err(Error::new(
                Code::NothingPending,
                format!("the record of turn {id} has no end: the turn still runs, or its recording was cut short"),
            )
            .fix(format!("its last step so far is {steps}"))),
        }
    }
}

impl std::fmt::Display for Moment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Step(number) => number.fmt(formatter),
            Self::End => formatter.write_str("end"),
        }
    }
}

/// By a turn's id, a prefix, `last` or a session's name. With none, it is as with `last`.
pub fn find(state: &State, typed: Option<&str>) -> Result<Found> {
    let name = Name::parse(typed.unwrap_or(LAST).trim())?;
    if naming::turn(state, &name).is_some() {
        return Ok(Found::Turn(name));
    }
    if let Some(session) = naming::session(state, &name)? {
        let mut turns =
            Vec::from_iter(of_session(state, &session)?.into_iter().map(|turn| turn.id));
        for running in session.running_turns(state) {
            if !turns.contains(&running.id) {
                turns.push(running.id);
            }
        }
        let name = session.name;
        return Ok(Found::Session { name, turns });
    }
    let id = naming::expand(state, &name, || Ok(newest(state)))?;
    if naming::turn(state, &id).is_some() {
        return Ok(Found::Turn(id));
    }
    let cause = match id.as_str() {
        LAST => "no turn has a record yet".into(),
        _ => format!("there is no turn or session `{id}`"),
    };
    Err(Error::new(Code::NoRecord, cause).fix("`agentnode audit` lists recent turns"))
}

impl Found {
    /// Of a session, its last.
    pub fn turn(self) -> Result<Name> {
        match self {
            Self::Turn(id) => Ok(id),
            Self::Session { name, mut turns } => turns.pop().ok_or_else(|| {
                let cause = format!("no turn of the session `{name}` has a record");
                Error::new(Code::NoRecord, cause).fix(WHEN_RECORDED)
            }),
        }
    }
}

const WHEN_RECORDED: &str = "a turn has one from its first model call until `gc` removes it, unless `--no-record`, the ceiling or `CI` turns that off";

pub fn read(state: &State, turn: &Name) -> Result<Record> {
    Record::read(state, turn)?.ok_or_else(|| {
        Error::new(Code::NoRecord, format!("turn {turn} has no record")).fix(WHEN_RECORDED)
    })
}

pub fn is_running(state: &State, turn: &Name) -> bool {
    turn::running(state)
        .iter()
        .any(|running| running.id == *turn)
}

/// One that runs, or else the one that ended last: in this directory if there is any, and otherwise anywhere.
fn newest(state: &State) -> Option<Name> {
    let mut turns = turn::running(state);
    turns.retain(|turn| turn.has_model());
    turns.reverse();
    let mut ended = Vec::from_iter(record::all(state).into_iter().map(|stored| stored.turn));
    ended.sort_by_cached_key(|id| state.receipt_path(id).metadata().ok()?.modified().ok());
    let ended = ended.iter().rev().filter_map(|id| naming::turn(state, id));

    let here = naming::here().unwrap_or_default();
    let mut anywhere = None;
    for turn in turns.into_iter().chain(ended) {
        if turn.parent_id.is_some() {
            continue;
        }
        if turn.workspace().is_none_or(|dir| here.starts_with(dir)) {
            return Some(turn.id);
        }
        anywhere.get_or_insert(turn.id);
    }
    anywhere
}

/// Oldest first. Those of an ended session are not a later one's, though it has the same name.
fn of_session(state: &State, session: &NamedSession) -> Result<Vec<Header>> {
    let id = session.record(state)?.map(|record| record.id);
    let directory = session.directory.as_deref().map(Path::new);
    let mut turns = Vec::new();
    for stored in record::all(state) {
        // One that is damaged must not hide the others.
        let Ok(Some(Record { header, .. })) = Record::open(state, &stored.turn) else {
            continue;
        };
        let is_its = match &id {
            Some(_) => header.session_id == id,
            None => {
                header.session.as_ref() == Some(&session.name) && header.directory() == directory
            }
        };
        if is_its {
            turns.push(header);
        }
    }
    turns.sort_by_key(|turn| turn.started_at);
    Ok(turns)
}

/// Those of its turns that `rewind` has taken back.
pub fn taken_back(state: &State, header: &Header) -> bool {
    let sessions = crate::state::sessions::Record::readable(state);
    sessions
        .iter()
        .any(|session| session.taken_back.contains(&header.id))
}

/// `None` if nothing differs. The changes last as long as `scratch`.
pub fn changes_in(
    state: &State,
    record: &Record,
    part: Part,
    purpose: Purpose,
    scratch: &Path,
    tell: &mut dyn FnMut(&str),
) -> Result<Option<Pending>> {
    let id = &record.header.id;
    let timeline = record.timeline()?;
    let moment = part.up_to.place_in(record)?;
    let base = match part.up_to {
        _ if purpose == Purpose::Files => Base::Users,
        _ if !part.is_alone => Base::Original,
        Moment::Step(number) => Base::Moment(number - 1),
        Moment::End => Base::Moment(0),
    };
    let is_shown = purpose == Purpose::Showing;
    let typed = format!("{id} --step {}", part.up_to);
    let headline = record
        .header
        .prompt
        .as_ref()
        .and_then(|prompt| prompt.trim_start().lines().next());
    let restored = timeline
        .restore(
            moment,
            base,
            is_shown,
            &typed,
            headline.map(String::from),
            scratch,
        )
        .context(Code::StateFailed, || {
            format!("cannot read the files of turn {id}")
        })?;

    let step = record.steps.get(moment - 1);
    let delta = step
        .map(|step| &step.delta)
        .or(record.end.as_ref().map(|end| &end.delta));
    if let Some(left_out @ 1..) = delta.map(|delta| delta.left_out) {
        let files = count(left_out, "file");
        tell(&format!(
            "these changes are incomplete: the record lacks {files}, as too large or too many"
        ));
    }
    if step.is_some_and(|step| step.is_late) {
        tell(
            "the files were still being read when the reply went on, so they may have some later work",
        );
    }
    if !restored.masked.is_empty() {
        let names = restored.masked.join(", ");
        tell(&format!(
            "left out, as the record has these only with a secret masked: {names}"
        ));
    }
    let check = naming::turn(state, id).and_then(|receipt| receipt.check);
    let (Some(check), Some(pending), false) = (check, &restored.pending, is_shown) else {
        return Ok(restored.pending);
    };
    let (left, dropped) = pending.drop_protected(&check.protect)?;
    if !dropped.is_empty() {
        tell(&format!(
            "left out, as the turn's `--protect` covers them: {}",
            dropped.join(", ")
        ));
    }
    Ok(left)
}
