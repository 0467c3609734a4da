//! `agentnode run --detach`, and `attach`

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{console, signals};
use crate::app::detached::Detached;
use crate::error::{Code, Context, Error, Result};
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
    recording.check(state)?;
    let id = recording
        .id
        .as_deref()
        .map_or(Ok(Name::random()), Name::parse)?;
    let (turn, messages) = Detached::create(
        state,
        id,
        session.map(|name| Name::parse(name.trim())).transpose()?,
        terminal,
    )?;
    let mut words: Vec<_> = std::env::args_os().skip(1).collect();
    let after_run = words
        .iter()
        .position(|word| word == "run")
        .map_or(0, |place| place + 1);
    words.insert(
        after_run,
        OsString::from(format!("--in-background={}", turn.id)),
    );
    let spawn = || {
        let mut runner = Command::new(std::env::current_exe()?);
        let mut stdin = tempfile::tempfile_in(state.root())?;
        stdin.write_all(prompt.unwrap_or_default().as_encoded_bytes())?;
        stdin.rewind()?;
        runner
            .args(words)
            .stdin(stdin)
            .stdout(Stdio::null())
            .stderr(messages);
        // SAFETY: a plain system call. Without a session of its own, the runner would end with this terminal.
        unsafe { runner.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        runner.spawn()
    };
    let mut runner = spawn().context(Code::StateFailed, || "cannot start the runner")?;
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

pub fn finish(turn: &Detached) -> u8 {
    let _ = io::stderr().write_all(&turn.messages());
    turn.status().unwrap_or_else(|| {
        console::say(&format!("the runner of turn {} was killed", turn.id));
        OUR_FAILURE
    })
}

pub async fn attach(state: &State, name: Option<&str>) -> Result<u8> {
    let turn = find(state, name)?;
    if turn.is_running()
        && turn.terminal.is_some()
        && io::stdin().is_terminal()
        && io::stdout().is_terminal()
    {
        console::say(&format!("attached to turn {}; Ctrl-] detaches", turn.id));
        turn.attach(state, signals::forward()).await?;
    } else {
        turn.is_running()
            .then(|| console::say(&format!("following turn {}; Ctrl-C detaches", turn.id)));
        signals::on_stop()
            .run_until_cancelled(turn.show(true))
            .await
            .transpose()?;
    }
    if !turn.is_running() {
        return Ok(finish(&turn));
    }
    let _ = writeln!(io::stderr());
    console::say(&format!("detached; turn {} goes on", turn.id));
    Ok(0)
}

fn find(state: &State, name: Option<&str>) -> Result<Detached> {
    let missing = |cause: String| {
        Error::new(Code::NothingPending, cause).fix(
            "`agentnode ps` lists them; only a turn started with `--detach` can be attached to",
        )
    };
    if let Some(name) = name {
        return Detached::find(state, &Name::parse(name.trim())?)
            .ok_or_else(|| missing(format!("there is no detached turn `{name}`")));
    }
    let mut running: Vec<_> = Detached::all(state)
        .into_iter()
        .filter(Detached::is_running)
        .collect();
    if running.len() > 1 {
        let ids = running.iter().map(|turn| turn.id.to_string());
        return Err(
            Error::new(Code::Ambiguous, "several turns are in the background")
                .details(ids)
                .fix("name one"),
        );
    }
    running
        .pop()
        .ok_or_else(|| missing("no turn is in the background".into()))
}
