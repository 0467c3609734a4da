//! `agentnode run`

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::process::{Resource, getrlimit, setrlimit};

use super::grants::GrantOptions;
use super::run_package::{Order, PackageOptions};
use super::{console, signals, summary};
use crate::error::{Error, Result};
use crate::package::Lockfile;
use crate::policy::Agent;
use crate::state::State;
use crate::turn::grants::Grants;
use crate::turn::{self, Io, OUR_FAILURE, Output, Recording, Request};

#[derive(clap::Args)]
#[command(
    override_usage = "agentnode run [OPTIONS] -- COMMAND [ARG...]\n       agentnode run [OPTIONS] --agent NAME [PROMPT] [-- ARG...]\n       agentnode run [OPTIONS] SLUG[:TOOL] --input JSON",
    after_help = "With no options, a turn gets no network, no model and no files.\n\n\
        Exit status: the command's own; 124 if a limit ended it; 125 if agentnode refused or failed; \
        126 or 127 if the command can't be executed or wasn't found. A package's run exits 0, 1, 2 or 130."
)]
pub struct Options {
    /// What to ask the agent, which is otherwise interactive; or an installed package
    #[arg(value_name = "PROMPT|SLUG")]
    words: Vec<OsString>,
    /// The command, or more arguments for the agent
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,

    /// Print what would be granted, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    grants: GrantOptions,
    /// Apply the changes if the command exits 0
    #[arg(long, help_heading = "Files")]
    apply: bool,
    /// Read a package's input from this file
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    file: Vec<String>,

    /// Name the turn
    #[arg(long, help_heading = "Records")]
    id: Option<String>,
    /// Write the receipt here too
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    receipt: Option<PathBuf>,
    /// Leave out the closing summary, unless something went wrong
    #[arg(short, long, help_heading = "Records")]
    quiet: bool,
    #[command(flatten)]
    package: PackageOptions,
}

pub async fn run(options: Options) -> u8 {
    raise_descriptor_limit();
    if options.is_for_package() {
        return super::exit_status(super::with_state(async |state| options.run_package(state).await).await);
    }
    let Ok(state) = State::from_environment().inspect_err(console::report) else { return OUR_FAILURE };
    let grants = options.grants.settle(&state).await;
    if options.dry_run {
        return grants
            .inspect_err(console::report)
            .map(|grants| super::policy::show(&grants.policy, false))
            .map_or(OUR_FAILURE, |()| 0);
    }
    let request = grants.and_then(|grants| options.request(grants));
    let io = Io { controls: Some(signals::forward()), ..standard_streams(request.as_ref().ok()) };
    let report = turn::run(&state, options.recording(), request, io).await;
    summary::show(&state, &report, options.quiet);
    report.exit_status()
}

/// The usual 1,024 is fewer than the connections that a turn may have.
fn raise_descriptor_limit() {
    const NEEDED: u64 = 8192;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|current| current.max(NEEDED.min(limit.maximum.unwrap_or(NEEDED))));
    let _ = setrlimit(Resource::Nofile, limit);
}

/// A turn whose options can't be read is a refused turn, and is recorded as one.
pub async fn record_bad_usage() -> u8 {
    if let Ok(state) = State::from_environment() {
        let words: Vec<_> = std::env::args_os().take_while(|word| word != "--").collect();
        let value_of = |option: &str| {
            let joined = words.iter().find_map(|word| word.as_bytes().strip_prefix(format!("{option}=").as_bytes()));
            let apart = words.windows(2).find(|pair| pair[0] == option).map(|pair| pair[1].as_bytes());
            joined
                .or(apart)
                .filter(|value| !value.starts_with(b"-"))
                .map(|value| PathBuf::from(OsStr::from_bytes(value)))
        };
        let recording = Recording { receipt_copy: value_of("--receipt"), ..Recording::default() };
        turn::run(&state, recording, Err(Error::usage("bad usage", "see --help")), standard_streams(None)).await;
    }
    OUR_FAILURE
}

impl Options {
    fn recording(&self) -> Recording {
        Recording { id: self.id.clone(), receipt_copy: self.receipt.clone(), parent: None }
    }

    fn is_for_package(&self) -> bool {
        let is_listed = |word: &OsString| {
            let slug = word.to_str().and_then(|word| word.split(':').next()).unwrap_or_default();
            Lockfile::read(&Lockfile::path()).ok().flatten().is_some_and(|lockfile| lockfile.entry(slug).is_some())
        };
        let may_be = !self.grants.may_name_agent() && self.command.is_empty();
        self.package.any_given() || !self.file.is_empty() || (may_be && self.words.first().is_some_and(is_listed))
    }

    async fn run_package(&self, state: &State) -> Result<u8> {
        let ([target], []) = (self.words.as_slice(), self.command.as_slice()) else {
            return Err(Error::usage(
                "these options are for one package",
                "write `agentnode run SLUG[:TOOL] --input JSON`",
            ));
        };
        let (target, layer) = (&target.to_string_lossy(), self.grants.for_package()?);
        let order = Order {
            target,
            files: &self.file,
            layer,
            recording: self.recording(),
            apply: self.apply,
            dry_run: self.dry_run,
        };
        self.package.run(state, order).await
    }

    fn request(&self, grants: Grants) -> Result<Request> {
        let prompt = match &grants.agent {
            Some(agent) => self.prompt_for(agent)?,
            None if !self.words.is_empty() => {
                return Err(Error::usage(
                    "a command goes after `--`, and a prompt needs an agent",
                    "write `agentnode run -- COMMAND`, or add `--agent NAME`",
                ));
            }
            None if self.command.is_empty() => {
                return Err(Error::usage(
                    "there is nothing to run",
                    "write `agentnode run -- COMMAND`, or `agentnode run --agent NAME PROMPT`",
                ));
            }
            None => None,
        };
        if self.apply && grants.policy.workspace.is_none() {
            return Err(Error::usage("`--apply` has no workspace to apply changes to", "add `--workspace DIR`"));
        }
        if self.apply && grants.policy.read_only {
            return Err(Error::usage(
                "the policy makes the workspace read-only",
                "leave `--apply` out, or choose another policy",
            ));
        }
        Ok(Request { grants, prompt, words: self.command.clone(), apply: self.apply, ..Request::default() })
    }

    fn prompt_for(&self, agent: &Agent) -> Result<Option<OsString>> {
        match self.words.as_slice() {
            [prompt] if prompt.as_bytes().trim_ascii().is_empty() => {
                Err(Error::usage("the prompt is empty", "say what the agent should do"))
            }
            [] if self.command.is_empty() && !(console::is_attended() && io::stdout().is_terminal()) => {
                let fix = format!("give one: `agentnode run --agent {} \"fix the failing test\"`", agent.name);
                Err(Error::usage("with no terminal to talk on, the agent needs a prompt", fix))
            }
            [] | [_] => Ok(self.words.first().cloned()),
            _ => Err(Error::usage("the prompt is in several pieces", "put quotes around it")),
        }
    }
}

fn standard_streams(request: Option<&Request>) -> Io {
    let stdin = io::stdin();
    // Reading the terminal from a background job would stop the runner.
    let in_background = rustix::termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp());
    let reads_stdin = !in_background
        && request.is_some_and(|request| match (&request.grants.agent, &request.prompt) {
            (Some(agent), Some(_)) => agent.reads_stdin_with_prompt && !stdin.is_terminal(),
            _ => true,
        });
    let on_terminal = reads_stdin && stdin.is_terminal() && io::stdout().is_terminal();
    Io {
        stdin: stdin.as_fd().try_clone_to_owned().ok().filter(|_| reads_stdin).map(Into::into),
        terminal: on_terminal.then(|| turn::terminal_size(io::stdout())),
        ..Io::detached(Output::to(io::stdout()), Output::to(io::stderr()))
    }
}
