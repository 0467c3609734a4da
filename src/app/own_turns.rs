//! Turns that run a command of agentnode's own choosing. None has a setup step or connectors.

use std::io::{Read, Seek};

use tokio::sync::mpsc;

use super::recovery;
use crate::engine::GUEST_PATH;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Ceiling, Granted, ImageChoice, Policy};
use crate::receipt::Receipt;
use crate::sandbox::{Control, Runner, next_stop};
use crate::state::policies;
use crate::terminal::Output;
use crate::turn::{self, Grants, Io, Recording, Report, Request};

const TIME_LIMIT_MS: u64 = 60_000;
const MAX_OUTPUT: u64 = 64 << 10;

pub struct Ran {
    pub receipt: Receipt,
    /// Its stdout and stderr together.
    pub output: String,
}

pub async fn run(
    runner: &Runner,
    recording: Recording,
    request: Result<Request>,
    io: Io,
) -> Report {
    recovery::before_turn(runner, request.as_ref().ok()).await;
    Box::pin(turn::run(runner, recording, request, io)).await
}

/// For a wait that comes before a turn's command.
pub async fn unless_stopped<T>(
    work: impl Future<Output = T>,
    controls: &mut mpsc::Receiver<Control>,
) -> Result<T> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        _ = next_stop(controls) => Err(Error::new(Code::Interrupted, "interrupted before the command started")),
    }
}

/// Each host that a turn was denied, as a line beneath an error.
pub fn denials_of(receipt: &Receipt) -> Vec<String> {
    let denied = receipt.egress.denied.iter();
    denied
        .map(|denied| {
            format!(
                "blocked {}, as {}",
                denied.host,
                denied.reason.explanation()
            )
        })
        .collect()
}

/// Grants for a short command, with `policy`'s image and limits.
pub fn short_grants(runner: &Runner, ceiling: &Ceiling, mut policy: Policy) -> Result<Grants> {
    policy.limits.timeout_ms = Some(TIME_LIMIT_MS);
    policy.boundary.runtime = ceiling
        .file()
        .and_then(|ceiling| ceiling.boundary().runtime);
    policy.boundary.inherit(&runner.boundary);
    Ok(Grants::new(ceiling.check(policy, &|_| Vec::new())?.granted))
}

/// Runs a short command, and returns what it printed, whatever its status.
pub async fn run_for_output(runner: &Runner, request: Request) -> Result<Ran> {
    let mut file = tempfile::tempfile_in(runner.state.root())
        .context(Code::StateFailed, || "cannot make a temporary file")?;
    let io = Io::detached(Output::to(&file), Output::to(&file));
    let report = run(runner, Recording::default(), Ok(request), io).await;
    report.as_result()?;

    let step = || "cannot read a temporary file";
    let mut output = Vec::new();
    file.rewind().context(Code::StateFailed, step)?;
    file.take(MAX_OUTPUT)
        .read_to_end(&mut output)
        .context(Code::StateFailed, step)?;
    Ok(Ran {
        receipt: report.receipt,
        output: String::from_utf8_lossy(&output).trim().into(),
    })
}

/// Tries an image with a command that must succeed.
pub async fn check(runner: &Runner, policy: Policy, argv: &[&str]) -> Result<Ran> {
    let ceiling = policies::ceiling(&runner.state)?.for_own_checks();
    let grants = short_grants(runner, &ceiling, policy)?;
    let ran = run_for_output(runner, Request::for_command(grants, argv)).await?;
    if ran.receipt.outcome.exit_code != Some(0) {
        return Err(Error::new(
            Code::GuestFailed,
            format!("it {}: {}", ran.receipt.ending(), ran.output),
        ));
    }
    Ok(ran)
}

/// A short turn whose command is the guest itself, with these words. Nothing of the image runs.
pub fn for_the_guest(
    runner: &Runner,
    of_turn: &Granted,
    image: &ImageChoice,
    words: &[&str],
) -> Result<Request> {
    let policy = Policy {
        image: Some(image.clone()),
        limits: of_turn.limits,
        boundary: of_turn.boundary.clone(),
        ..Policy::default()
    };
    let grants = short_grants(
        runner,
        &policies::ceiling(&runner.state)?.for_own_checks(),
        policy,
    )?;
    Ok(Request::for_command(
        grants,
        [GUEST_PATH].iter().chain(words),
    ))
}
