//! What is set up before a command does its work.

use std::sync::OnceLock;

use rustix::process::{Resource, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::app::recovery;
use crate::engine::EngineChoice;
use crate::error::Result;
use crate::sandbox::Runner;
use crate::state::{State, variable};

/// `--engine`, which every command takes.
static ENGINE: OnceLock<String> = OnceLock::new();

pub fn choose_engine(name: String) {
    let _ = ENGINE.set(name);
}

pub fn open_runner() -> Result<Runner> {
    let mut runner = Runner::new(State::from_environment()?)?;
    if let Some(engine) = ENGINE.get() {
        runner.engine.name = Some(engine.clone());
    }
    Ok(runner)
}

/// Refuses an engine that doesn't exist, and recovers what killed commands left.
pub async fn make_ready(runner: &Runner) -> Result<()> {
    check_engine(runner)?;
    Box::pin(recovery::sweep(runner)).await;
    Ok(())
}

pub fn check_engine(runner: &Runner) -> Result<()> {
    if let Some(engine) = &runner.engine.name {
        EngineChoice::parse(engine)?;
    }
    Ok(())
}

/// The usual 1,024 is fewer than the connections that a turn may have.
pub fn raise_descriptor_limit(turns: u64) {
    let needed = 8192 * turns;
    let mut limit = getrlimit(Resource::Nofile);
    let allowed = needed.min(limit.maximum.unwrap_or(needed));
    limit.current = limit.current.map(|current| current.max(allowed));
    let _ = setrlimit(Resource::Nofile, limit);
}

pub fn start_logging(verbose: u8) {
    let asked = variable("AGENTNODE_LOG").and_then(|level| level.parse().ok());
    let level = match verbose {
        0 => asked.unwrap_or(LevelFilter::OFF),
        1 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    };
    // Our own events alone: the libraries' would hold request bodies and registry logins.
    let ours =
        tracing_subscriber::filter::Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_timer(tracing_subscriber::fmt::time::uptime());
    let _ = tracing_subscriber::registry()
        .with(lines)
        .with(ours)
        .try_init();
}
