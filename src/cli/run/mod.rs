//! `agentnode run`: makes a request of the options and the prompt, and shows how its turn ended.
//!
//! A request that is refused still goes to `app`, which gives it a receipt. Start reading at
//! `run_turn`.

mod bad_usage;
mod event_file;
mod options;
#[cfg(feature = "packages")]
mod package;
mod prompt;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use super::prompter::Prompter;
use super::{background, console, policy, signals, startup, summary};
use crate::app::detached::Detached;
use crate::app::shim::{self, Purpose};
use crate::app::{self, grants, sessions, triggers};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::{Agent, Name};
use crate::sandbox::Runner;
use crate::sandbox::background::Removal;
use crate::terminal::{Output, terminal_size};
use crate::turn::{Grants, Io, OUR_FAILURE, Request};
pub use bad_usage::record_bad_usage;
use event_file::EventFile;
pub use options::Options;
pub use prompt::mark_dashed_text;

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
        let runner = &self.open_runner()?;
        let state = &runner.state;
        let prompt = self.read_prompt().await;
        let has_prompt = !matches!(prompt, Ok(None));
        let is_interactive = !has_prompt && self.command.is_empty();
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
        let grants = self.resolve(runner, attended).await;
        if self.dry_run {
            policy::show(&grants?.policy, false);
            return Ok(0);
        }

        let request = grants.and_then(|grants| self.request(grants, prompt?));
        let io = match &detached {
            Some(turn) => turn.streams()?,
            None => standard_streams(request.as_ref().ok()),
        };
        let prompter = Prompter::default();
        let recording = self.recording(prompter.listen(state, events));
        let io = io.controlled_by(signals::forward());
        let report = app::run::run(runner, recording, request, io).await;
        drop(prompter);
        triggers::note_turn_ended(state, &report);
        summary::show(state, &report, self.quiet);
        if let Some(turn) = detached {
            turn.note_status(report.exit_status());
        }
        Ok(report.exit_status())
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
        let grants = match &self.session {
            Some(session) => {
                sessions::resolve(runner, session, named, layer, attended, console::say).await?
            }
            None => grants::resolve(runner, named, layer, attended).await?,
        };
        console::say_each(&grants.notices);
        if !self.dry_run
            && let Some(session) = &grants.session
        {
            sessions::gather_leftovers(runner, session).await?;
        }
        Ok(grants)
    }

    fn request(&self, mut grants: Grants, prompt: Option<OsString>) -> Result<Request> {
        let has_terminal = self.detach || is_watched();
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

/// Whether a person is there, and sees the command's output.
fn is_watched() -> bool {
    console::is_attended() && io::stdout().is_terminal()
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

    let mut streams = Io::detached(Output::to(io::stdout()), Output::to(io::stderr()));
    if reads_stdin {
        streams.stdin = stdin.as_fd().try_clone_to_owned().ok().map(Into::into);
        if stdin.is_terminal() && io::stdout().is_terminal() {
            streams.terminal = Some(terminal_size(io::stdout()));
        }
    }
    streams
}
