//! `agentnode exec`

use std::ffi::OsString;

use super::run::{attend, standard_streams};
use super::{console, signals, startup, summary};
use crate::app::joining::{self, Target};
use crate::blocking;
use crate::error::{Code, Result};
use crate::events::{Events, name_of};
use crate::policy::{Name, Variable, parse_timeout};
use crate::sandbox::background::Removal;
use crate::sandbox::{Runner, TerminalUse, next_stop};
use crate::terminal::Pumps;
use crate::turn::join::{Client, Cut, Exec};
use crate::turn::{OUR_FAILURE, Recording, Request};

#[derive(clap::Args)]
#[command(after_help = "\
In a running turn, the command joins it. For an idle session, or a turn whose changes are pending, a new turn \
starts on those files.

Examples:
  # A shell beside the agent.
  agentnode exec last
  # Run the tests on what an agent left pending, before you apply it.
  agentnode exec 3f2a -- pytest -q

Exit status: as for `run`.")]
pub struct Options {
    /// Start in this directory, by its path from where the turn's own command starts
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable for this command; with no value, pass yours in
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Kill the command, and all that it started, after this long
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    timeout: Option<String>,
    /// As for `docker exec`. Neither is needed
    #[arg(short = 'i', short_alias = 't', hide = true, action = clap::ArgAction::Count)]
    _out_of_habit: u8,
    /// The turn's id, a prefix of it, `last`, or its session
    #[arg(value_name = "TURN|SESSION")]
    turn: String,
    /// The command [default: a shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub async fn run(options: Options) -> u8 {
    let error = match exec(options).await {
        Ok(status) => return status,
        Err(error) => error,
    };
    console::report(&error);
    match error.code {
        Code::CommandNotExecutable => 126,
        Code::CommandNotFound => 127,
        _ => OUR_FAILURE,
    }
}

async fn exec(options: Options) -> Result<u8> {
    let runner = startup::open_runner()?;
    let state = &runner.state;
    let variables = options
        .env
        .iter()
        .map(|text| Variable::parse(text))
        .collect::<Result<_>>()?;
    let exec = Exec {
        cwd: options.cwd,
        timeout_ms: options
            .timeout
            .as_deref()
            .map(parse_timeout)
            .transpose()?
            .flatten(),
        ..joining::command(state, options.command, variables)?
    };
    // Joining is meant to be quick, and needs nothing recovered.
    if let Ok(Target::Running(turn)) = joining::find(state, &options.turn) {
        return join(&runner, turn, exec).await;
    }
    startup::make_ready(&runner).await?;
    let attended = console::is_attended();
    match joining::find(state, &options.turn)? {
        Target::Running(turn) => join(&runner, turn, exec).await,
        Target::IdleSession(session) => Ok(in_new_turn(
            &runner,
            joining::on_session(&runner, &session, exec, attended).await?,
        )
        .await),
        Target::Pending(pending) => {
            let (runner, request) = joining::on_changes(&runner, *pending, exec, attended).await?;
            Ok(in_new_turn(&runner, request).await)
        }
    }
}

async fn join(runner: &Runner, turn: Name, mut exec: Exec) -> Result<u8> {
    let io = standard_streams(true);
    exec.terminal = TerminalUse {
        size: io.terminal,
        has_stderr: io.stderr.is_terminal(),
    };
    let client = Client {
        state: runner.state.clone(),
        turn,
        tell: console::say_beside_command,
    };
    let (command, streams) = client.exec(exec)?;
    let steering = command.steering()?;
    let mut controls = signals::forward();
    let mut pumps = Pumps::start(
        io.stdin,
        io.stdout,
        io.stderr,
        io.terminal.is_some(),
        streams,
    );
    let mut waiting = Box::pin(blocking::run(move || command.wait()));
    let ending = loop {
        tokio::select! {
            ending = &mut waiting => break ending,
            Some(control) = controls.recv() => steering.send(control),
        }
    };
    tokio::select! {
        biased;
        written = pumps.finish() => written?,
        signal = next_stop(&mut controls) => return Ok(signal.exit_status()),
    }
    drop(pumps);
    let ending = ending?;
    match ending.cut {
        Some(Cut::Timeout) => {
            console::say("the command reached its `--timeout`, and was killed; the turn goes on")
        }
        Some(Cut::EndOfTurn(Some(limit))) => console::say(&format!(
            "turn {} reached its {} limit, which ended the command",
            client.turn,
            name_of(limit)
        )),
        Some(Cut::EndOfTurn(None)) => console::say(&format!(
            "turn {} has ended, and the command with it",
            client.turn
        )),
        None => {}
    }
    Ok(ending.exit_status())
}

async fn in_new_turn(runner: &Runner, mut request: Request) -> u8 {
    startup::raise_descriptor_limit(1);
    console::say_each(&request.grants.notices);
    request.removal = Removal::for_command_line();
    let recording = Recording {
        events: Events::default().warnings_to(console::warn_now),
        ..Recording::default()
    };
    let mut io = standard_streams(true);
    io.shows_news = true;
    let report = Box::pin(attend(runner, recording, Ok(request), io)).await;
    summary::show_for_exec(&runner.state, &report);
    report.exit_status()
}
