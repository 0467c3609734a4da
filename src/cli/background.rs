//! `agentnode run --detach`, `start` and `attach`

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::{BAD_USAGE, FAILED, INTERRUPTED, console, signals};
use crate::app::detached::Detached;
use crate::app::naming;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::State;
use crate::turn::{OUR_FAILURE, Recording};

/// Runs this same command line again in the background, and returns once its command has started.
pub async fn start(
    state: &State,
    recording: &Recording,
    session: Option<&str>,
    terminal: Option<(u16, u16)>,
    prompt: Option<&OsStr>,
) -> Result<u8> {
    let (turn, mut runner) = detach(state, recording, session, terminal, prompt)?;
    while !turn.has_started() && matches!(runner.try_wait(), Ok(None)) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    if !turn.has_started() {
        turn.show(false).await?;
        let status = finish(&turn);
        turn.delete();
        return Ok(status);
    }
    console::print(turn.id.as_str());
    console::say(&format!(
        "running in the background; see it with `agentnode attach {0}`, or end it with `agentnode collect {0}`",
        turn.id
    ));
    Ok(0)
}

/// As `start`, for a turn with no main command. What it takes to get ready is shown meanwhile.
pub async fn start_idle(state: &State, recording: &Recording, session: Option<&str>) -> Result<u8> {
    let (turn, mut runner) = detach(state, recording, session, None, None)?;
    let id = &turn.id;
    let shown = signals::on_stop()
        .run_until_cancelled(turn.show_until_started())
        .await;
    if shown.is_none() {
        let _ = rustix::process::kill_process(Pid::from_child(&runner), Signal::TERM);
        let _ = runner.wait();
        turn.delete();
        return Ok(INTERRUPTED);
    }
    if !turn.has_started() {
        finish(&turn);
        turn.delete();
        let is_bad_usage = naming::turn(state, id)
            .is_some_and(|receipt| receipt.outcome.code == Some(Code::Usage));
        return Ok(if is_bad_usage { BAD_USAGE } else { FAILED });
    }
    let _ = io::stderr().write_all(&turn.messages_around_start().0);
    console::print(id.as_str());
    let limits = naming::turn(state, id)
        .map(|receipt| receipt.limits())
        .unwrap_or_default();
    let [(_, timeout), ..] = limits.as_written();
    let limit = limits
        .timeout_ms
        .map(|_| format!(", or its `--timeout` of {timeout}"))
        .unwrap_or_default();
    console::say(&format!(
        "`agentnode exec {id}` opens a shell in it; it runs until `agentnode stop {id}`{limit}"
    ));
    Ok(0)
}

fn detach(
    state: &State,
    recording: &Recording,
    session: Option<&str>,
    terminal: Option<(u16, u16)>,
    prompt: Option<&OsStr>,
) -> Result<(Detached, Child)> {
    recording.check(state)?;
    let id = match &recording.id {
        Some(id) => Name::parse(id)?,
        None => Name::random(),
    };
    let session = session.map(|name| Name::parse(name.trim())).transpose()?;
    let (turn, messages) = Detached::create(state, id, session, terminal)?;
    let runner = spawn_runner(state, &turn.id, prompt, messages)
        .context(Code::StateFailed, || "cannot start the runner")?;
    Ok((turn, runner))
}

fn spawn_runner(
    state: &State,
    id: &Name,
    prompt: Option<&OsStr>,
    messages: File,
) -> io::Result<Child> {
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    let after_run = words
        .iter()
        .position(|word| word == "run" || word == "start")
        .map_or(0, |place| place + 1);
    words.insert(after_run, OsString::from(format!("--in-background={id}")));
    let mut stdin = tempfile::tempfile_in(state.root())?;
    stdin.write_all(prompt.unwrap_or_default().as_encoded_bytes())?;
    stdin.rewind()?;
    let mut runner = Command::new(std::env::current_exe()?);
    runner
        .args(words)
        .stdin(stdin)
        .stdout(Stdio::null())
        .stderr(messages);
    // SAFETY: a plain system call. Without a session of its own, the runner would end with this
    // terminal.
    unsafe { runner.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    runner.spawn()
}

/// Prints a turn's output, until that ends or the user interrupts.
pub async fn show(turn: &Detached, follows: bool) -> Result<()> {
    let shown = signals::on_stop()
        .run_until_cancelled(turn.show(follows))
        .await;
    shown.unwrap_or(Ok(()))
}

/// Shows what an ended turn's runner said, and returns its exit status.
pub fn finish(turn: &Detached) -> u8 {
    let _ = io::stderr().write_all(&turn.messages());
    if let Some(status) = turn.status() {
        return status;
    }
    console::say(&format!("the runner of turn {} was killed", turn.id));
    OUR_FAILURE
}

pub async fn attach(state: &State, name: Option<&str>) -> Result<u8> {
    let turn = Detached::to_attach(state, name)?;
    if turn.is_running()
        && turn.terminal.is_some()
        && io::stdin().is_terminal()
        && io::stdout().is_terminal()
    {
        console::say(&format!("attached to turn {}; Ctrl-] detaches", turn.id));
        turn.attach(state, signals::forward()).await?;
    } else {
        if turn.is_running() {
            console::say(&format!("following turn {}; Ctrl-C detaches", turn.id));
        }
        show(&turn, true).await?;
    }
    if !turn.is_running() {
        return Ok(finish(&turn));
    }
    let _ = writeln!(io::stderr());
    console::say(&format!("detached; turn {} goes on", turn.id));
    Ok(0)
}
