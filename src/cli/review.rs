//! `agentnode diff`, `apply` and `discard`

use std::io::{self, BufWriter, IsTerminal};

use super::{console, signals};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::State;
use crate::turn::record_review;
use crate::workspace::{self, Pending, Style};

#[derive(clap::Args)]
pub struct Which {
    /// The turn's id [default: the one turn with pending changes for this directory]
    turn: Option<String>,
}

pub fn diff(state: &State, which: &Which) -> Result<u8> {
    let pending = match which.find(state) {
        // As with `git diff`, having nothing to show is no failure.
        Err(error) if error.code == Code::NothingPending && which.turn.is_none() => {
            console::say(&error.message);
            return Ok(0);
        }
        found => found?,
    };
    let stdout = io::stdout();
    let style =
        if stdout.is_terminal() { Style::Terminal { colour: console::has_colour(&stdout) } } else { Style::Exact };
    workspace::write_diff(&pending, style, &mut BufWriter::new(stdout.lock())).map(|()| 0)
}

pub fn apply(state: &State, which: &Which) -> Result<u8> {
    settle(state, which, ("apply", "applied"), workspace::apply)
}

pub fn discard(state: &State, which: &Which) -> Result<u8> {
    settle(state, which, ("discard", "discarded"), workspace::discard)
}

fn settle(
    state: &State,
    which: &Which,
    (event, done): (&'static str, &str),
    action: fn(&Pending) -> Result<()>,
) -> Result<u8> {
    let pending = which.find(state)?;
    signals::hold_off();
    let result = action(&pending);
    let recorded = record_review(state, event, &pending, &result);
    result?;
    console::say(&format!("{done} turn {} in {}: {}", pending.turn, pending.directory().display(), pending.counts()));
    recorded.map(|()| 0)
}

impl Which {
    fn find(&self, state: &State) -> Result<Pending> {
        self.look_up(state).inspect(|pending| {
            if pending.left_out() > 0 {
                let files = crate::text::count(pending.left_out(), "file");
                console::say(&format!(
                    "these changes are incomplete: {files} went past the limits, so deletions were left out too"
                ));
            }
        })
    }

    fn look_up(&self, state: &State) -> Result<Pending> {
        let Some(typed) = &self.turn else { return only_one_here(state) };
        let turn = Name::parse(typed.trim())?;
        Pending::of_turn(state, &turn)?.ok_or_else(|| {
            let cause = if state.receipt_path(&turn).exists() {
                format!("turn {turn} has no pending changes")
            } else {
                format!("there is no turn `{turn}`")
            };
            Error::new(Code::NothingPending, cause).fix("leave the id out to see what is pending for this directory")
        })
    }
}

/// Among the turns of the nearest workspace that holds the current directory.
pub fn only_one_here(state: &State) -> Result<Pending> {
    let here = std::env::current_dir()
        .and_then(|dir| dir.canonicalize())
        .context(Code::WorkspaceInvalid, || "cannot find the current directory")?;
    let (mut around, elsewhere): (Vec<_>, Vec<_>) =
        Pending::all(state)?.into_iter().partition(|pending| here.starts_with(pending.directory()));
    let depth = |pending: &Pending| pending.directory().components().count();
    let nearest = around.iter().map(depth).max();
    around.retain(|pending| Some(depth(pending)) == nearest);
    if around.len() > 1 {
        return Err(Error::new(
            Code::Ambiguous,
            format!("{} turns have pending changes for this directory", around.len()),
        )
        .details(
            around.iter().map(|it| {
                format!("{}  {}  {}", it.turn, it.created_at().strftime("%Y-%m-%d %H:%M:%S UTC"), it.counts())
            }),
        )
        .fix("add the id of one to the command"));
    }
    around.pop().ok_or_else(|| {
        let hint = elsewhere
            .last()
            .map(|latest| format!("; turn {} has some for {}", latest.turn, latest.directory().display()));
        Error::new(
            Code::NothingPending,
            format!("no changes are pending for this directory{}", hint.unwrap_or_default()),
        )
    })
}
