//! The options of `run`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Parser;

use crate::app::steps::Origin;
use crate::cli::grants::{FILES, GrantOptions, RECORDS, WHAT};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::Granted;
use crate::sandbox::Runner;
use crate::turn::{Handling, Recording};

const HOW: &str = "How to run it";
const CHECKS: &str = "Attempts";

const USAGE: &str = "\
agentnode run [OPTIONS] -- COMMAND [ARG...]
       agentnode run [OPTIONS] --agent NAME [PROMPT] [-- ARG...]
       agentnode run [OPTIONS] SLUG[:TOOL] --input JSON";

const NOTES: &str = "\
With no options, a turn gets no network, no model and no files.

Examples:
  # Have an agent work on a copy of this directory, for $2 at most.
  agentnode run --agent claude --budget 2 \"fix the failing test\"
  # Keep the conversation and the files for later turns.
  agentnode run --agent claude --session docs \"draft a README\"
  # Run a command on a copy of this directory, with the Python package index.
  agentnode run --workspace . --allow @pip -- make test
  # Try three times, and keep the smallest change that passes the tests.
  agentnode run --agent claude --attempts 3 --check pytest --protect tests/ \"fix the bug\"
  # See what a turn would be granted.
  agentnode run --agent claude --dry-run

Exit status: the command's own; 124 if a limit ended it; 125 if agentnode refused or failed; \
126 or 127 if the command can't be executed or wasn't found. With `--check`, 0 if an attempt passed and 1 if none did. A package's run exits 0, 1, 2 or 130.";

#[derive(Parser)]
#[command(override_usage = USAGE, after_help = NOTES)]
pub struct Options {
    /// What to ask the agent, which is otherwise interactive; or an installed package
    #[arg(value_name = "PROMPT|SLUG")]
    pub(super) words: Vec<OsString>,
    /// The command, or more arguments for the agent
    #[arg(last = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,

    /// The prompt, even if it reads as an option
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = WHAT)]
    pub(super) prompt: Option<OsString>,
    /// Read the prompt from this file, or from stdin if it is `-`
    #[arg(long, value_name = "FILE", conflicts_with = "prompt", help_heading = WHAT)]
    pub(super) prompt_file: Option<PathBuf>,

    /// Keep the workspace and the conversation for later turns of this name
    #[arg(long, value_name = "NAME", help_heading = HOW)]
    pub(super) session: Option<String>,
    /// Go on from a turn's last files and its conversation, or from the files of its step N
    #[arg(long, value_name = "TURN[@N]", help_heading = HOW)]
    pub(super) from: Option<String>,
    /// Run in the background, and print the turn's id
    #[arg(short, long, help_heading = HOW)]
    pub(super) detach: bool,
    /// Print what would be granted, and run nothing
    #[arg(long, help_heading = HOW)]
    pub(super) dry_run: bool,
    /// Be the runner of this detached turn; `--detach` adds this
    #[arg(long, hide = true)]
    pub(super) in_background: Option<String>,
    /// Take the agent's place for an SDK; `agentnode shim` writes this
    #[arg(long, hide = true)]
    pub(super) shim: bool,
    /// For `start`, which takes these options too.
    #[arg(skip)]
    pub(super) is_idle: bool,
    /// Its command runs in place of the project's agent.
    #[arg(skip)]
    pub(super) replaces_agent: bool,
    /// What `--from` names, for each turn that has been asked for.
    #[arg(skip)]
    pub(super) origins: Vec<Origin>,

    /// Test the changes with this shell command, in a fresh turn with no model and no network
    #[arg(long, value_name = "COMMAND", help_heading = CHECKS)]
    pub(super) check: Option<String>,
    /// Run this many turns side by side, under one budget, and keep the smallest change that passes
    #[arg(long, value_name = "N", requires = "check", help_heading = CHECKS)]
    pub(super) attempts: Option<usize>,
    /// Drop any change to these paths before the check
    #[arg(long, value_name = "GLOB", requires = "check", help_heading = CHECKS)]
    pub(super) protect: Vec<String>,

    #[command(flatten)]
    pub(super) grants: GrantOptions,
    /// Apply the changes if the command exits 0
    #[arg(long, help_heading = FILES)]
    pub(super) apply: bool,
    /// Also apply files that your machine would run or obey by itself
    #[arg(long, help_heading = FILES)]
    apply_sensitive: bool,
    /// Write the changes to this file too, for `git apply` or `agentnode apply`
    #[arg(long, value_name = "FILE", help_heading = FILES)]
    pub(super) patch: Option<PathBuf>,

    /// Give the turn this id, in place of a random one
    #[arg(long, help_heading = RECORDS)]
    id: Option<String>,
    /// Write the receipt to this file too
    #[arg(long, value_name = "FILE", help_heading = RECORDS)]
    receipt: Option<PathBuf>,
    /// Add a JSON line to this file for each event, as it happens
    #[arg(long, value_name = "FILE", help_heading = RECORDS)]
    pub(super) events: Option<PathBuf>,
    /// Leave out the closing summary, unless something went wrong
    #[arg(short, long, help_heading = RECORDS)]
    pub(super) quiet: bool,

    #[cfg(feature = "packages")]
    #[command(flatten)]
    pub(super) package: crate::cli::packages::CallOptions,
}

const START_USAGE: &str = "agentnode start [OPTIONS]";

const START_NOTES: &str = "\
It takes the grants of `run`, and prints the turn's id once commands can join it.

Examples:
  # A sandbox on a copy of this directory, and a shell in it.
  agentnode start --id work --workspace . --allow @pip
  agentnode exec work
  # One that keeps its files, with a port for its web server.
  agentnode start --session dev --workspace . --publish 8000 --timeout 8h";

#[derive(clap::Args)]
#[command(override_usage = START_USAGE, after_help = START_NOTES, mut_args = hide_if_not_for_start)]
pub struct StartOptions {
    #[command(flatten)]
    pub of_run: Box<Options>,
}

/// `start` has no command, prompt or package.
fn hide_if_not_for_start(option: clap::Arg) -> clap::Arg {
    let is_for_run = [
        "words",
        "command",
        "prompt",
        "prompt_file",
        "detach",
        "check",
        "attempts",
        "protect",
    ]
    .contains(&option.get_id().as_str());
    let is_for_package = option
        .get_help_heading()
        .is_some_and(|heading| heading.to_lowercase().contains("package"));
    if is_for_run || is_for_package {
        option.hide(true)
    } else {
        option
    }
}

impl Options {
    pub fn of_words(words: &[String]) -> Result<Self> {
        let words = ["run"].into_iter().chain(words.iter().map(String::as_str));
        Self::try_parse_from(words).map_err(|error| {
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default();
            Error::usage(
                cause.trim_start_matches("error: "),
                "see `agentnode run --help`",
            )
        })
    }

    /// What they would grant.
    pub async fn check(&self, runner: &Runner) -> Result<Granted> {
        Ok(self.grants.resolve(runner).await?.policy)
    }

    /// Whether this process only starts the turn's runner.
    pub(super) fn detaches(&self) -> bool {
        self.detach && self.in_background.is_none() && !self.dry_run
    }

    pub fn recording(&self, events: Events) -> Recording {
        Recording {
            id: self.in_background.clone().or(self.id.clone()),
            receipt_copy: self.receipt.clone(),
            parent: None,
            events,
        }
    }

    pub(super) fn handling(&self) -> Handling {
        Handling {
            apply: self.apply || self.apply_sensitive,
            applies_sensitive: self.apply_sensitive,
            patch: self.patch.clone(),
        }
    }
}
