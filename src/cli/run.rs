//! `agentnode run`

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::Parser;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::approvals::Prompter;
use super::event_file::EventFile;
use super::grants::GrantOptions;
use super::run_package::{Order, PackageOptions};
use super::{background, console, prompt, signals, summary};
use crate::app::detached::Detached;
use crate::app::{self, grants, sessions};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::package::Lockfile;
use crate::policy::{Agent, Granted, Name, Text, Variable};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::state::{agents, variable};
use crate::terminal::{Output, terminal_size};
use crate::turn::{Grants, Handling, Io, OUR_FAILURE, Recording, Request};

#[derive(Parser)]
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

    /// The prompt, even if it reads as an option
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<OsString>,
    /// Read the prompt from this file, or from stdin if it is `-`
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Print what would be granted, and run nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep the workspace and the conversation for later turns of this name
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Run in the background, and print the turn's id
    #[arg(short, long)]
    detach: bool,
    #[arg(long, hide = true)]
    in_background: Option<String>,
    /// Take the agent's place for an SDK; `agentnode shim` writes this
    #[arg(long, hide = true)]
    shim: bool,
    #[command(flatten)]
    grants: GrantOptions,
    /// Apply the changes if the command exits 0
    #[arg(long, help_heading = "Files")]
    apply: bool,
    /// Also apply files that your machine would run or obey by itself
    #[arg(long, help_heading = "Files")]
    apply_sensitive: bool,
    /// Write the changes there too, for `git apply` or `agentnode apply`
    #[arg(long, value_name = "FILE", help_heading = "Files")]
    patch: Option<PathBuf>,

    /// Name the turn
    #[arg(long, help_heading = "Records")]
    id: Option<String>,
    /// Write the receipt here too
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    receipt: Option<PathBuf>,
    /// Add a JSON line to this file for each event, as it happens
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    events: Option<PathBuf>,
    #[arg(skip)]
    listeners: Events,
    /// Leave out the closing summary, unless something went wrong
    #[arg(short, long, help_heading = "Records")]
    quiet: bool,
    #[command(flatten)]
    package: PackageOptions,
}

pub async fn run(mut options: Options) -> u8 {
    raise_descriptor_limit(1);
    let runs_here = !options.dry_run && (!options.detach || options.in_background.is_some());
    let file = match options
        .events
        .as_deref()
        .filter(|_| runs_here)
        .map(EventFile::open)
        .transpose()
    {
        Ok(file) => file,
        Err(error) => {
            console::report(&error);
            return record_bad_usage().await;
        }
    };
    options.listeners = file
        .as_ref()
        .map_or_else(Events::default, |file| file.listen(Events::default()));
    options.listeners = options.listeners.warnings_to(console::warn_now);
    let status = run_either(options).await;
    file.map_or(Ok(()), EventFile::finish)
        .inspect_err(console::report)
        .map_or(OUR_FAILURE, |()| status)
}

async fn run_either(mut options: Options) -> u8 {
    if options.is_for_package() {
        let done = async {
            let runner = options.open_runner()?;
            super::make_ready(&runner).await?;
            Box::pin(options.run_package(&runner)).await
        };
        return super::exit_status(done.await);
    }
    let done = async {
        let runner = options.open_runner()?;
        Box::pin(options.run_turn(&runner)).await
    };
    done.await
        .inspect_err(console::report)
        .unwrap_or(OUR_FAILURE)
}

/// The usual 1,024 is fewer than the connections that a turn may have.
pub fn raise_descriptor_limit(turns: u64) {
    let needed = 8192 * turns;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit
        .current
        .map(|current| current.max(needed.min(limit.maximum.unwrap_or(needed))));
    let _ = setrlimit(Resource::Nofile, limit);
}

/// A turn whose options can't be read is a refused turn, and is recorded as one.
pub async fn record_bad_usage() -> u8 {
    if let Ok(runner) = super::open_runner() {
        let words: Vec<_> = std::env::args_os()
            .take_while(|word| word != "--")
            .collect();
        let value_of = |option: &str| {
            let joined = words.iter().find_map(|word| {
                word.as_bytes()
                    .strip_prefix(format!("{option}=").as_bytes())
            });
            let apart = words
                .windows(2)
                .find(|pair| pair[0] == option)
                .map(|pair| pair[1].as_bytes());
            joined
                .or(apart)
                .filter(|value| !value.starts_with(b"-"))
                .map(|value| PathBuf::from(OsStr::from_bytes(value)))
        };
        let file = value_of("--events").and_then(|path| EventFile::open(&path).ok());
        let events = file
            .as_ref()
            .map_or_else(Events::default, |file| file.listen(Events::default()));
        let recording = Recording {
            receipt_copy: value_of("--receipt"),
            events,
            ..Recording::default()
        };
        app::run::run(
            &runner,
            recording,
            Err(Error::usage("bad usage", "see --help")),
            Io::default(),
        )
        .await;
        let _ = file.map(EventFile::finish);
    }
    OUR_FAILURE
}

impl Options {
    pub fn of_words(words: &[String]) -> Result<Self> {
        Self::try_parse_from(["run"].into_iter().chain(words.iter().map(String::as_str))).map_err(
            |error| {
                Error::usage(
                    error
                        .to_string()
                        .lines()
                        .next()
                        .unwrap_or_default()
                        .trim_start_matches("error: "),
                    "see `agentnode run --help`",
                )
            },
        )
    }

    /// What they would grant.
    pub async fn check(&self, runner: &Runner) -> Result<Granted> {
        Ok(self.grants.resolve(runner).await?.policy)
    }

    fn open_runner(&self) -> Result<Runner> {
        Ok(Runner {
            is_dry_run: self.dry_run,
            ..super::open_runner()?
        })
    }

    async fn run_turn(&mut self, runner: &Runner) -> Result<u8> {
        let state = &runner.state;
        let prompt = self.read_prompt().await;
        let has_prompt = !matches!(prompt, Ok(None));
        let is_interactive = !has_prompt && self.command.is_empty();
        if self.detach
            && self.in_background.is_none()
            && !self.dry_run
            && let Ok(prompt) = &prompt
        {
            let has_terminal = is_interactive
                || (!has_prompt && console::is_attended() && io::stdout().is_terminal());
            let terminal = has_terminal.then(|| terminal_size(io::stdin()));
            let prompt = prompt.as_deref();
            return background::start(
                state,
                &self.recording(),
                self.session.as_deref(),
                terminal,
                prompt,
            )
            .await;
        }
        let detached = self
            .in_background
            .as_deref()
            .map(Name::parse)
            .transpose()?
            .and_then(|id| Detached::find(state, &id));
        // Somebody will attach to an interactive agent, and can end it.
        let grants = self
            .resolve(
                runner,
                console::is_attended() || (detached.is_some() && is_interactive),
            )
            .await;
        if self.dry_run {
            super::policy::show(&grants?.policy, false);
            return Ok(0);
        }
        let request = grants.and_then(|grants| self.request(grants, prompt?));
        let io = detached.as_ref().map_or_else(
            || Ok(standard_streams(request.as_ref().ok())),
            Detached::streams,
        )?;
        let prompter = Prompter::default();
        self.listeners = prompter.listen(state, self.listeners.clone());
        let report = app::run::run(
            runner,
            self.recording(),
            request,
            Io {
                controls: Some(signals::forward()),
                ..io
            },
        )
        .await;
        drop(prompter);
        if report.receipt.outcome.exit_code.is_some() {
            crate::state::triggers::note_ended(state, &report.receipt.id);
        }
        summary::show(state, &report, self.quiet);
        detached.inspect(|turn| turn.note_status(report.exit_status()));
        Ok(report.exit_status())
    }

    async fn resolve(&mut self, runner: &Runner, attended: bool) -> Result<Grants> {
        let state = &runner.state;
        let mut layer = self.grants.layer()?;
        if let Some(agent) = layer.agent.as_ref().filter(|_| self.shim) {
            let agent = agents::named(state, &agent.0.name)?;
            let passed = agent
                .shim
                .env
                .iter()
                .filter(|name| variable(name).is_some());
            passed.for_each(|name| {
                layer.env.get_or_insert_default().push(Text(Variable {
                    name: name.clone(),
                    value: None,
                }))
            });
            let named = app::shim::files_named_in(&agent, &mut self.command).into_iter();
            named.for_each(|file| {
                layer
                    .workspace
                    .files
                    .get_or_insert_default()
                    .push(Text(file))
            });
            // SDKs ask for the version first, and give that little time.
            if matches!(&self.command[..], [only] if ["-v", "-V", "--version"].iter().any(|option| only == option))
            {
                (
                    self.session,
                    self.apply,
                    self.patch,
                    layer.workspace.enabled,
                ) = (None, false, None, Some(false));
                layer.setup = Some(Default::default());
            }
        }
        let named = self.grants.policy.as_deref();
        let grants = match &self.session {
            Some(session) => sessions::resolve(runner, session, named, layer, attended).await?,
            None => grants::resolve(runner, named, layer, attended).await?,
        };
        grants
            .notices
            .iter()
            .for_each(|notice| console::say(notice));
        if let Some(session) = grants.session.as_ref().filter(|_| !self.dry_run) {
            sessions::gather_leftovers(runner, session).await?;
        }
        Ok(grants)
    }

    fn recording(&self) -> Recording {
        Recording {
            id: self.in_background.clone().or(self.id.clone()),
            receipt_copy: self.receipt.clone(),
            parent: None,
            events: self.listeners.clone(),
        }
    }

    fn handling(&self) -> Handling {
        Handling {
            apply: self.apply || self.apply_sensitive,
            applies_sensitive: self.apply_sensitive,
            patch: self.patch.clone(),
        }
    }

    fn is_for_package(&self) -> bool {
        let is_listed = |word: &OsString| {
            let slug = word
                .to_str()
                .and_then(|word| word.split(':').next())
                .unwrap_or_default();
            Lockfile::read(&Lockfile::path())
                .ok()
                .flatten()
                .is_some_and(|lockfile| lockfile.entry(slug).is_some())
        };
        let may_be =
            !self.grants.may_name_agent() && self.command.is_empty() && self.session.is_none();
        self.package.any_given()
            || (may_be
                && self
                    .words
                    .first()
                    .is_some_and(|word| !self.grants.file.is_empty() || is_listed(word)))
    }

    async fn run_package(&mut self, runner: &Runner) -> Result<u8> {
        let files = self.package.take_input_files(&mut self.grants.file);
        self.words.extend(
            self.prompt
                .take()
                .or(self.prompt_file.take().map(Into::into)),
        );
        let ([target], [], None, false) = (
            self.words.as_slice(),
            self.command.as_slice(),
            &self.session,
            self.detach,
        ) else {
            return Err(Error::usage(
                "a package is called with its name and its input, and in no session",
                "write `agentnode run SLUG[:TOOL] --input JSON`",
            ));
        };
        let (target, layer) = (&target.to_string_lossy(), self.grants.for_package()?);
        let order = Order {
            target,
            files: &files,
            layer,
            recording: self.recording(),
            handling: self.handling(),
            dry_run: self.dry_run,
        };
        self.package.run(runner, order).await
    }

    async fn read_prompt(&self) -> Result<Option<OsString>> {
        let given: Vec<_> = self.words.iter().chain(&self.prompt).collect();
        if given.len() + usize::from(self.prompt_file.is_some()) > 1 && self.grants.may_name_agent()
        {
            return Err(Error::usage(
                "the prompt is in several pieces",
                "give one, and put quotes around it",
            ));
        }
        let file = match (given.first(), &self.prompt_file) {
            (Some(word), _) if *word != prompt::STDIN => return Ok(Some(OsString::clone(word))),
            // The command that detached this runner has read the prompt, and hands it over on stdin.
            (None, Some(file)) if self.in_background.is_none() => file.as_path(),
            (None, None) if self.command.is_empty() && !self.shim && !self.dry_run => {
                return prompt::read_piped().await;
            }
            (None, None) => return Ok(None),
            _ => Path::new(prompt::STDIN),
        };
        prompt::read_file(file).await.map(Some)
    }

    fn request(&self, mut grants: Grants, prompt: Option<OsString>) -> Result<Request> {
        let has_terminal = self.detach || (console::is_attended() && io::stdout().is_terminal());
        match &grants.agent {
            Some(agent)
                if prompt.is_none() && self.command.is_empty() && !has_terminal && !self.shim =>
            {
                let fix = format!(
                    "give one: `agentnode run --agent {} \"fix the failing test\"`; or `-`, to wait for it on stdin",
                    agent.name
                );
                return Err(Error::usage(
                    "with no terminal to talk on, the agent needs a prompt",
                    fix,
                ));
            }
            None if prompt.is_some() => {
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
            _ => {}
        }
        if self.shim {
            grants.agent = grants.agent.map(Agent::for_shim);
        }
        let mut request = Request::for_command(grants, &self.command);
        request.prompt = prompt;
        request.handling = self.handling();
        request.removal = Removal::for_command_line();
        Ok(request)
    }
}

fn standard_streams(request: Option<&Request>) -> Io {
    let stdin = io::stdin();
    // Reading the terminal from a background job would stop the runner.
    let in_background =
        rustix::termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp());
    let reads_stdin = !in_background
        && request.is_some_and(|request| match (&request.grants.agent, &request.prompt) {
            (Some(agent), Some(_)) => agent.reads_stdin_with_prompt && !stdin.is_terminal(),
            _ => true,
        });
    let on_terminal = reads_stdin && stdin.is_terminal() && io::stdout().is_terminal();
    Io {
        stdin: stdin
            .as_fd()
            .try_clone_to_owned()
            .ok()
            .filter(|_| reads_stdin)
            .map(Into::into),
        terminal: on_terminal.then(|| terminal_size(io::stdout())),
        ..Io::detached(Output::to(io::stdout()), Output::to(io::stderr()))
    }
}
