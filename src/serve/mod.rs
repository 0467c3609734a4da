//! `sandbox serve`: an HTTP server with E2B's API, each of whose sandboxes is a turn.
//!
//! A client has the key, and is trusted with the templates and no more. A sandbox's token is good for that sandbox
//! alone, and all that a sandbox says is hostile. Start reading at `routes.rs`, which decides who may ask what, and
//! then at `templates.rs`, which decides what a sandbox is granted.

mod address;
mod connect;
mod control;
mod files;
mod filesystem;
mod headers;
mod inside;
mod interpreter;
mod listener;
mod metrics;
mod ports;
mod processes;
mod rate;
mod reply;
mod routes;
mod sandboxes;
mod secret;
mod templates;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::error::Result;
use crate::sandbox::{Control, Runner, Signal, next_stop};
use crate::text::count;
use address::Names;
use listener::Listener;
use metrics::Metrics;
use rate::Rate;
use sandboxes::Sandboxes;
use secret::Secret;

/// Time for the last replies to be written.
const REPLIES_END_WITHIN: Duration = Duration::from_millis(200);

pub struct Settings {
    pub listen: SocketAddr,
    pub key: String,
    /// The files of a certificate chain and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Whether it may listen beyond loopback without TLS.
    pub allows_plain_http: bool,
    pub domain: Option<String>,
    pub more_hosts: Vec<String>,
    pub origins: Vec<String>,
    /// With none, every saved policy is one.
    pub templates: Vec<String>,
    pub max_sandboxes: usize,
    /// Requests a second: with the key, and for each sandbox.
    pub max_rate: u32,
    pub drain: Duration,
    /// Hears what the operator should read.
    pub tell: fn(&str),
}

struct Server {
    runner: Runner,
    settings: Settings,
    port: u16,
    names: Names,
    key: Secret,
    sandboxes: Sandboxes,
    rate_with_key: Rate,
    /// For signed URLs, whose sandbox must be searched for.
    rate_of_strangers: Rate,
    metrics: Metrics,
    /// No sandbox starts any more.
    draining: CancellationToken,
}

/// Returns once a signal has come, and no sandbox is left.
pub async fn serve(
    runner: &Runner,
    settings: Settings,
    mut signals: mpsc::Receiver<Control>,
    on_ready: impl FnOnce(&str),
) -> Result<()> {
    let key = Secret::key(&settings.key)?;
    templates::check(runner, &settings.templates)?;
    let listener = Listener::bind(&settings)?;
    templates::try_base(runner, &settings.templates, settings.tell).await?;
    let port = listener.address.port();
    let server = Arc::new(Server {
        runner: runner.clone(),
        port,
        names: Names::of(&settings, port)?,
        key,
        sandboxes: Sandboxes::new(settings.max_sandboxes),
        rate_with_key: Rate::new(settings.max_rate),
        rate_of_strangers: Rate::new(settings.max_rate),
        metrics: Metrics::default(),
        draining: CancellationToken::new(),
        settings,
    });
    on_ready(&listener.url());
    tokio::select! {
        never = listener.accept_for(&server) => never,
        () = server.run_down_on(&mut signals) => Ok(()),
    }
}

impl Server {
    async fn run_down_on(&self, signals: &mut mpsc::Receiver<Control>) {
        let signal = next_stop(signals).await;
        self.draining.cancel();
        let live = self.sandboxes.all().len();
        if signal == Signal::Terminate && live > 0 {
            let seconds = self.settings.drain.as_secs();
            (self.settings.tell)(&format!(
                "waiting up to {seconds} s for {} to end",
                count(live, "turn")
            ));
            tokio::select! {
                () = self.sandboxes.all_ended() => {}
                () = tokio::time::sleep(self.settings.drain) => {}
                _ = next_stop(signals) => {}
            }
        }
        self.sandboxes.stop_all();
        self.sandboxes.all_ended().await;
        tokio::time::sleep(REPLIES_END_WITHIN).await;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
