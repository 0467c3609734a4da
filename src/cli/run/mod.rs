//! `agentnode run`: makes a request of the options and the prompt, and shows how its turn ended.
//!
//! A request that is refused still goes to `app`, which gives it a receipt. Start reading at
//! `run_turn`.

mod attempts;
mod bad_usage;
mod event_file;
mod options;
#[cfg(feature = "packages")]
mod package;
mod prompt;
mod status;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use super::prompter::Prompter;
use super::{background, console, policy, signals, startup, summary};
use crate::app::detached::Detached;
use crate::app::shim::{self, Purpose};
use crate::app::steps::Origin;
use crate::app::{self, grants, project, sessions, triggers};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::{Agent, Layer, Name};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::terminal::{Output, terminal_size};
use crate::turn::{Grants, Io, Main, OUR_FAILURE, Recording, Report, Request};
pub use bad_usage::record_bad_usage;
use event_file::EventFile;
pub use options::{Options, StartOptions};
pub use prompt::mark_dashed_text;
use status::StatusLines;

pub async fn run(options: Options) -> u8 {
    startup::raise_descriptor_limit(1);
    let events = Events::default().warnings_to(console::warn_now);
    let path = match &options.events {
        Some(path) if !options.dry_run && !options.detaches() => path,
        _ => return run_either(options, events).await,
    };
    let file = match EventFile::open(path) {
        Ok(file) => file,
        Err(error) => {
            console::report(&error);
            return record_bad_usage().await;
        }
    };
    let status = run_either(options, file.listen(events)).await;
    console::reported(file.finish()).map_or(OUR_FAILURE, |()| status)
}

/// `agentnode start`
pub async fn start(mut options: Options) -> Result<u8> {
    let has_words = !options.words.is_empty() || !options.command.is_empty();
    let is_for_run = has_words
        || options.prompt.is_some()
        || options.prompt_file.is_some()
        || options.check.is_some();
    #[cfg(feature = "packages")]
    let is_for_run = is_for_run || options.package.any_given();
    if is_for_run {
        return Err(Error::usage(
            "`start` takes no command, prompt or check",
            "run one in the turn with `agentnode exec`, or use `agentnode run --detach`",
        ));
    }
    options.is_idle = true;
    options.detach = true;
    if !options.detaches() {
        return Ok(run(options).await);
    }
    let recording = options.recording(Events::default());
    background::start_idle(
        &options.open_runner()?.state,
        &recording,
        options.session.as_deref(),
    )
    .await
}

async fn run_either(mut options: Options, events: Events) -> u8 {
    #[cfg(feature = "packages")]
    if options.is_for_package() {
        return super::exit_status(Box::pin(options.run_package(events)).await);
    }
    console::reported(Box::pin(options.run_turn(events)).await).unwrap_or(OUR_FAILURE)
}

impl Options {
    fn open_runner(&self) -> Result<Runner> {
        Ok(Runner {
            is_dry_run: self.dry_run,
            ..startup::open_runner()?
        })
    }

    async fn run_turn(&mut self, events: Events) -> Result<u8> {
        let mut runner = self.open_runner()?;
        // A name that is wrong is told of with the turn's other refusals.
        if let Some(Ok(origin)) = self
            .from
            .as_ref()
            .map(|from| Origin::load(&runner.state, from))
        {
            runner = runner.preferring(origin.engine.as_ref());
        }
        let runner = &runner;
        let state = &runner.state;
        let prompt = if self.is_idle {
            Ok(None)
        } else {
            self.read_prompt().await
        };
        let has_prompt = !matches!(prompt, Ok(None));
        let prompt = self.check_attempts(has_prompt).and(prompt);
        let is_interactive = !has_prompt && self.command.is_empty() && !self.is_idle;
        if self.detaches()
            && let Ok(prompt) = &prompt
        {
            let has_terminal = is_interactive || (!has_prompt && is_watched());
            let terminal = has_terminal.then(|| terminal_size(io::stdin()));
            let recording = self.recording(events);
            let session = self.session.as_deref();
            return background::start(state, &recording, session, terminal, prompt.as_deref())
                .await;
        }
        let detached = match &self.in_background {
            Some(id) => Detached::load(state, &Name::parse(id)?),
            None => None,
        };
        // Somebody will attach to an interactive agent, and can end it.
        let attended = console::is_attended() || (detached.is_some() && is_interactive);
        if self.check.is_some() {
            match &prompt {
                Ok(prompt) if !self.dry_run => {
                    let io = detached.as_ref().map(Detached::streams).transpose()?;
                    let status = self
                        .run_attempts(runner, events, prompt.clone(), attended, io)
                        .await?;
                    if let Some(turn) = detached {
                        turn.note_status(status);
                    }
                    return Ok(status);
                }
                _ => self.grants.agent.truncate(1),
            }
        }
        let grants = self.resolve(runner, attended).await;
        if self.dry_run {
            policy::show(&grants?.policy, false);
            return Ok(0);
        }

        let request = grants.and_then(|grants| self.request(grants, prompt?));
        let mut io = match &detached {
            Some(turn) => turn.streams()?,
            None => standard_streams(request.as_ref().is_ok_and(reads_input)),
        };
        io.shows_news = !self.quiet;
        let status = StatusLines::default();
        let mut recording = self.recording(events);
        let has_model = request
            .as_ref()
            .is_ok_and(|request| !request.grants.policy.providers.is_empty());
        if has_model && !self.quiet && !self.shim && io.terminal.is_none() {
            recording.events = status.listen(state, None, recording.events);
        }
        let report = attend(runner, recording, request, io).await;
        drop(status);
        triggers::note_turn_ended(state, &report);
        summary::show(state, &report, self.quiet);
        if let Some(turn) = detached {
            turn.note_status(report.exit_status());
        }
        Ok(report.exit_status())
    }

    /// For a program, which gives the prompt and the command apart from the options.
    pub async fn request_of_program(
        &mut self,
        runner: &Runner,
        prompt: Option<String>,
        command: Vec<String>,
        is_idle: bool,
    ) -> Result<Request> {
        self.prompt = prompt.map(Into::into);
        self.command = command.into_iter().map(Into::into).collect();
        self.is_idle = is_idle;
        if self.check.is_some() {
            return Err(Error::usage(
                "`--check` is for the command line",
                "leave it out",
            ));
        }
        let grants = self.resolve(runner, false).await?;
        self.request(grants, self.prompt.clone())
    }

    async fn resolve(&mut self, runner: &Runner, attended: bool) -> Result<Grants> {
        let mut layer = self.grants.layer()?;
        if self.shim
            && shim::adapt(&runner.state, &mut layer, &mut self.command)? == Purpose::Version
        {
            self.session = None;
            self.apply = false;
            self.patch = None;
        }
        let named = self.grants.policy.as_deref();
        let mut project = None;
        if let Some(from) = &self.from {
            let mut origin = Origin::load(&runner.state, from)?;
            project = origin.layer.take().filter(|_| named.is_none());
            layer.workspace.dir = layer.workspace.dir.or(origin.directory.clone());
            self.origins.push(origin);
        }
        if project.is_none() {
            project = self.project_policy(runner)?;
        }
        self.replaces_agent = project.is_some() && layer.agent.is_none() && self.wants_no_agent();
        let project = match project {
            Some(project) if self.replaces_agent => Some(project.in_agents_image().without_agent()),
            Some(project) if layer.agent.is_some() => Some(project.without_agent()),
            project => project,
        };
        let asked = grants::stack(&runner.state, named, layer)?;
        let grants = match &self.session {
            Some(session) => {
                sessions::resolve(runner, session, project, asked, attended, console::say).await?
            }
            None => {
                let layer = grants::on_top_of(project, asked);
                grants::resolve_layer(runner, layer, attended, &|_| {}).await?
            }
        };
        console::say_each(&grants.notices);
        if !self.dry_run
            && let Some(session) = &grants.session
        {
            sessions::gather_leftovers(runner, session).await?;
        }
        Ok(grants)
    }

    /// The project's own, unless a policy is named.
    fn project_policy(&self, runner: &Runner) -> Result<Option<Layer>> {
        if self.grants.policy.is_some() || self.shim {
            return Ok(None);
        }
        project::default_policy(&runner.state, console::say)
    }

    /// A started session may be given a prompt later.
    fn wants_no_agent(&self) -> bool {
        let has_prompt =
            !self.words.is_empty() || self.prompt.is_some() || self.prompt_file.is_some();
        if self.is_idle {
            self.session.is_none()
        } else {
            !self.command.is_empty() && !has_prompt
        }
    }

    fn request(&mut self, mut grants: Grants, prompt: Option<OsString>) -> Result<Request> {
        let has_terminal = self.detach || is_watched();
        match &grants.agent {
            _ if self.is_idle => {}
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
                    "write `agentnode run -- COMMAND`, or add `--agent NAME`; `agentnode init` makes one the project's default",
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
        if self.replaces_agent {
            // A session of the project's has that agent still.
            request.main = Main::Command;
        }
        if self.is_idle {
            // `stop` returns when nothing is left.
            request.main = Main::Nothing;
        } else {
            request.removal = Removal::for_command_line();
        }
        if let Some(origin) = self.origins.last_mut() {
            console::say_each(&origin.add_to(&mut request)?);
        }
        if self.check.is_some()
            && (request.grants.policy.workspace.is_none() || request.grants.policy.read_only)
        {
            return Err(Error::usage(
                "`--check` has no changes to test, as none come back from this turn",
                "add `--workspace DIR`, and use no read-only policy",
            ));
        }
        Ok(request)
    }
}

/// Runs a turn that takes this process's signals, and asks its questions on this terminal.
pub async fn attend(
    runner: &Runner,
    mut recording: Recording,
    request: Result<Request>,
    io: Io,
) -> Report {
    let prompter = Prompter::default();
    recording.events = prompter.listen(&runner.state, recording.events);
    app::run::run(
        runner,
        recording,
        request,
        io.controlled_by(signals::forward()),
    )
    .await
}

/// Whether a person is there, and sees the command's output.
fn is_watched() -> bool {
    console::is_attended() && io::stdout().is_terminal()
}

/// `has_input` is false for an agent that would wait for the end of stdin.
pub fn standard_streams(has_input: bool) -> Io {
    let stdin = io::stdin();
    // Reading the terminal from a background job would stop the runner.
    let in_background =
        rustix::termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp());
    let mut streams = Io::detached(Output::to(io::stdout()), Output::to(io::stderr()));
    if has_input && !in_background {
        streams.stdin = stdin.as_fd().try_clone_to_owned().ok().map(Into::into);
        if stdin.is_terminal() && io::stdout().is_terminal() {
            streams.terminal = Some(terminal_size(io::stdout()));
        }
    }
    streams
}

pub fn reads_input(request: &Request) -> bool {
    match (&request.grants.agent, &request.prompt) {
        (Some(agent), Some(_)) => agent.reads_stdin_with_prompt && !io::stdin().is_terminal(),
        _ => true,
    }
}
