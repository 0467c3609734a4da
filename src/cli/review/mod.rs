//! `agentnode diff`, `apply`, `discard` and `undo`.
//!
//! All that they show of a turn is the agent's, and is escaped on a terminal. Each command has its
//! file, and `apply.rs` has `discard` too.

mod apply;
mod diff;
mod interactive;
pub mod pager;
mod undo;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use super::console::{self, some_of};
use crate::app::review::Selection;
use crate::app::steps::{Moment, Part};
use crate::error::Result;
use crate::workspace::{Review, Style};
pub use apply::{ApplyOptions, apply, discard};
pub use diff::{DiffOptions, diff};
pub use undo::undo;

#[derive(clap::Args)]
pub struct Which {
    /// A turn's id or a session; for `diff` and `apply`, also a patch file [default: the one with
    /// pending changes for this directory]
    #[arg(value_name = "TURN|SESSION")]
    turn: Option<String>,
    /// Only the changes at or beneath these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl From<Which> for Selection {
    fn from(which: Which) -> Self {
        Self {
            name: which.turn,
            paths: which.paths,
            part: None,
            tell: console::say,
        }
    }
}

impl Which {
    fn at_step(mut self, step: Option<&str>, is_alone: bool) -> Result<Selection> {
        let mut up_to = step.map(Moment::parse).transpose()?;
        // As `run --from` takes it. Only a patch's file can have such a name.
        if let Some(typed) = self.turn.clone().filter(|typed| !Path::new(typed).exists())
            && let (Some((turn, step)), None) = (typed.split_once('@'), up_to)
        {
            up_to = Some(Moment::parse(step)?);
            self.turn = Some(turn.into());
        }
        let up_to = up_to.or(is_alone.then_some(Moment::End));
        Ok(Selection {
            part: up_to.map(|up_to| Part { up_to, is_alone }),
            ..self.into()
        })
    }
}

fn style() -> Style {
    let stdout = io::stdout();
    if stdout.is_terminal() {
        Style::Terminal {
            colour: console::has_colour(&stdout),
        }
    } else {
        Style::Exact { with_binary: false }
    }
}

pub fn flag_sensitive(review: &Review<'_>) {
    if let Some(doubt) = review.doubt() {
        return console::say(&format!(
            "cannot tell which files your machine would run or obey, so all need `--apply-sensitive`: {doubt}"
        ));
    }
    let paths: Vec<_> = review
        .sensitive_paths()
        .iter()
        .map(ToString::to_string)
        .collect();
    if !paths.is_empty() {
        let names = some_of(&paths);
        console::say(&format!(
            "your machine would run or obey these by itself, so they need `--apply-sensitive`: {names}"
        ));
    }
}
