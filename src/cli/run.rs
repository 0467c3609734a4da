//! `agentnode run`

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{console, signals, summary};
use crate::error::{Error, Result};
use crate::policy::{self, Agent, ImageChoice, Limits, Policy, Provider};
use crate::state::State;
use crate::turn::{self, Command, Io, OUR_FAILURE, Output, Recording, Request};
use crate::workspace;

// Values are taken as text and parsed later, so that a bad one still gets its receipt.
#[derive(clap::Args)]
#[command(
    override_usage = "agentnode run [OPTIONS] -- COMMAND [ARG...]\n       agentnode run [OPTIONS] --agent NAME [PROMPT] [-- ARG...]",
    after_help = "With no options, a turn gets no network, no model and no files.\n\n\
        Exit status: the command's own; 124 if a limit ended it; 125 if agentnode refused or failed; \
        126 or 127 if the command can't be executed or wasn't found."
)]
pub struct Options {
    /// What to ask the agent. Without one, on a terminal, the agent is interactive
    #[arg(value_name = "PROMPT")]
    words: Vec<OsString>,
    /// The command, or more arguments for the agent
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,

    /// Run a known agent (claude, codex), with its image and provider, on the current directory
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// A pin's name, REPO@sha256:DIGEST or sha256:ID. Never a tag
    #[arg(long, value_name = "PIN")]
    image: Option<String>,
    /// Allow model calls to this provider (anthropic, openai); the key stays on the host
    #[arg(long, value_name = "NAME")]
    provider: Vec<String>,
    /// Pass a variable in
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,

    /// Copy this directory in, and keep the changes for `diff` and `apply`
    #[arg(long, value_name = "DIR", help_heading = "Files")]
    workspace: Option<PathBuf>,
    /// Copy nothing in
    #[arg(long, conflicts_with = "workspace", help_heading = "Files")]
    no_workspace: bool,
    /// Apply the changes if the command exits 0
    #[arg(long, help_heading = "Files")]
    apply: bool,

    /// Such as 90s, 2h or none [default: 30m, and none on a terminal]
    #[arg(long, value_name = "TIME", help_heading = "Limits", allow_hyphen_values = true)]
    timeout: Option<String>,
    /// [default: 2g]
    #[arg(long, value_name = "SIZE", help_heading = "Limits", allow_hyphen_values = true)]
    memory: Option<String>,
    /// [default: 2]
    #[arg(long, value_name = "N", help_heading = "Limits", allow_hyphen_values = true)]
    cpus: Option<String>,
    /// Processes and threads [default: 512]
    #[arg(long, value_name = "N", help_heading = "Limits", allow_hyphen_values = true)]
    pids: Option<String>,
    /// [default: 10g]
    #[arg(long, value_name = "SIZE", help_heading = "Limits", allow_hyphen_values = true)]
    disk: Option<String>,

    /// Name the turn
    #[arg(long, help_heading = "Records")]
    id: Option<String>,
    /// Write the receipt here too
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    receipt: Option<PathBuf>,
    /// Leave out the closing summary, unless something went wrong
    #[arg(short, long, help_heading = "Records")]
    quiet: bool,
}

pub async fn run(options: Options) -> u8 {
    let controls = signals::forward();
    let Ok(state) = State::from_environment().inspect_err(console::report) else { return OUR_FAILURE };
    let request = options.request(&state);
    let io = Io { controls: Some(controls), ..standard_streams(request.as_ref().ok().map(|request| &request.command)) };
    let report = turn::run(&state, Recording { id: options.id, receipt_copy: options.receipt }, request, io).await;
    summary::show(&state, &report, options.quiet);
    report.exit_status()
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
        let recording = Recording { id: None, receipt_copy: value_of("--receipt") };
        turn::run(&state, recording, Err(Error::usage("bad usage", "see --help")), standard_streams(None)).await;
    }
    OUR_FAILURE
}

impl Options {
    fn request(&self, state: &State) -> Result<Request> {
        let command = self.command()?;
        let agent = match &command {
            Command::Agent { agent, .. } => Some(agent),
            Command::Plain(_) => None,
        };
        let workspace = self.workspace.clone().or_else(|| (agent.is_some() && !self.no_workspace).then(|| ".".into()));
        if self.apply && workspace.is_none() {
            return Err(Error::usage("`--apply` has no workspace to apply changes to", "add `--workspace DIR`"));
        }
        let variables = self.env.iter().map(|text| parse_variable(text)).collect::<Result<BTreeMap<_, _>>>()?;
        let providers = self.provider.iter().chain(agent.map(|agent| &agent.provider));
        let image = self.image.as_deref().map(ImageChoice::parse).transpose()?;
        let policy = Policy {
            agent: agent.map(|agent| agent.name.clone()),
            image: image.or(agent.map(|agent| ImageChoice::Named(agent.image.clone()))),
            providers: providers.map(|name| Ok(Provider::named(name)?.name.clone())).collect::<Result<_>>()?,
            env: variables.keys().cloned().collect(),
            workspace: workspace.map(|dir| workspace::check_directory(&dir, state.root())).transpose()?,
            limits: self.limits()?,
        };
        let env_values = variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Ok(Request { policy, command, env_values, apply: self.apply })
    }

    fn command(&self) -> Result<Command> {
        let Some(name) = &self.agent else {
            return match (self.words.is_empty(), self.command.is_empty()) {
                (true, false) => Ok(Command::Plain(self.command.clone())),
                (true, true) => Err(Error::usage(
                    "there is nothing to run",
                    "write `agentnode run -- COMMAND`, or `agentnode run --agent NAME PROMPT`",
                )),
                (false, _) => Err(Error::usage(
                    "a command goes after `--`, and a prompt needs an agent",
                    "write `agentnode run -- COMMAND`, or add `--agent NAME`",
                )),
            };
        };
        let agent = Box::new(Agent::named(name)?);
        let prompt = match self.words.as_slice() {
            [prompt] if prompt.as_bytes().trim_ascii().is_empty() => {
                return Err(Error::usage("the prompt is empty", "say what the agent should do"));
            }
            [] if self.command.is_empty() && !(console::is_attended() && io::stdout().is_terminal()) => {
                let fix = format!("give one: `agentnode run --agent {} \"fix the failing test\"`", agent.name);
                return Err(Error::usage("with no terminal to talk on, the agent needs a prompt", fix));
            }
            [] | [_] => self.words.first().cloned(),
            _ => return Err(Error::usage("the prompt is in several pieces", "put quotes around it")),
        };
        Ok(Command::Agent { agent, prompt, arguments: self.command.clone() })
    }

    fn limits(&self) -> Result<Limits> {
        let usual = Limits::default();
        let usual_timeout = usual.timeout_ms.filter(|_| !console::is_attended());
        Ok(Limits {
            timeout_ms: self.timeout.as_deref().map_or(Ok(usual_timeout), policy::parse_timeout)?,
            memory_bytes: self.memory.as_deref().map_or(Ok(usual.memory_bytes), policy::parse_memory)?,
            cpus: self.cpus.as_deref().map_or(Ok(usual.cpus), policy::parse_cpus)?,
            pids: self.pids.as_deref().map_or(Ok(usual.pids), policy::parse_pids)?,
            disk_bytes: self.disk.as_deref().map_or(Ok(usual.disk_bytes), policy::parse_disk)?,
        })
    }
}

fn parse_variable(text: &OsStr) -> Result<(String, Option<OsString>)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
    if name.is_empty() || !name.chars().all(|it| it.is_ascii_alphanumeric() || "_.".contains(it)) {
        // Not quoted: it may be a value that lost its name.
        return Err(Error::usage(
            "`--env` was given something that is not a variable's name",
            "write `--env NAME` or `--env NAME=VALUE`",
        ));
    }
    Ok((name.into(), parts.next().map(|value| OsStr::from_bytes(value).into())))
}

fn standard_streams(command: Option<&Command>) -> Io {
    let stdin = io::stdin();
    // Reading the terminal from a background job would stop the runner.
    let in_background = rustix::termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp());
    let reads_stdin = !in_background
        && match command {
            Some(Command::Agent { agent, prompt: Some(_), .. }) => {
                agent.reads_stdin_with_prompt && !stdin.is_terminal()
            }
            other => other.is_some(),
        };
    let on_terminal = reads_stdin && stdin.is_terminal() && io::stdout().is_terminal();
    Io {
        stdin: stdin.as_fd().try_clone_to_owned().ok().filter(|_| reads_stdin).map(Into::into),
        terminal: on_terminal.then(|| turn::terminal_size(io::stdout())),
        ..Io::detached(Output::to(io::stdout()), Output::to(io::stderr()))
    }
}
