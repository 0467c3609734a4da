//! A running turn that a program works in.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::exec::{Child, Exec, Finished};
use super::{Error, Running, Turn, cannot_start};
use crate::app::joining;
use crate::app::review::{self, ApplyOptions, Selection, Unattended};
use crate::error::Result;
use crate::events::Event;
use crate::policy::FromText;
use crate::policy::network::Publish;
use crate::sandbox::{Runner, turn_has_ended};
use crate::state::State;
use crate::turn::join::Client;
use crate::workspace::{Review, Style};

/// A turn that runs, as `agentnode exec`, `cp`, `port`, `allow`, `diff`, `apply` and `stop` see it. Any number
/// of threads may use it at once. Each call blocks.
///
/// Dropping one that was started here kills its turn, whose changes stay pending. Dropping one that was joined
/// leaves it running.
///
/// ```no_run
/// use agentnode::{Exec, Sandbox, Turn};
///
/// let sandbox = Sandbox::start(Turn::idle().policy("[workspace]\ndir = '/srv/project'"))?;
/// let tests = sandbox.exec(Exec::new(["pytest", "-q"]))?;
/// println!("{}", String::from_utf8_lossy(&tests.stdout));
/// sandbox.stop()?;
/// # Ok::<(), agentnode::Error>(())
/// ```
pub struct Sandbox {
    runner: Runner,
    client: Client,
    started_here: Mutex<Option<Running>>,
}

/// A program that embeds us keeps its stderr.
fn say_nothing(_: &str) {}

impl Sandbox {
    /// Starts the turn, which is usually [`Turn::idle`], and returns once commands can join it.
    pub fn start(turn: Turn) -> Result<Self, Error> {
        let mut running = turn.start()?;
        if !running.any(|event| matches!(event, Event::Start { .. })) {
            running.wait()?;
            return Err(Error(turn_has_ended()));
        }
        let runner = running.handle.runner.clone();
        let client = Client {
            state: runner.state.clone(),
            turn: running.handle.id.clone(),
            tell: say_nothing,
        };
        Ok(Self {
            runner,
            client,
            started_here: Mutex::new(Some(running)),
        })
    }

    /// Joins a turn that runs, by its id, a prefix of that, or its session.
    pub fn join(turn: &str) -> Result<Self, Error> {
        Self::joined(State::from_environment(), turn).map_err(Error)
    }

    /// The same, with this state directory in place of `AGENTNODE_CONFIG` or `~/.agentnode`.
    pub fn join_in(state_dir: impl AsRef<Path>, turn: &str) -> Result<Self, Error> {
        Self::joined(State::open(state_dir.as_ref()), turn).map_err(Error)
    }

    fn joined(state: Result<State>, turn: &str) -> Result<Self> {
        let runner = Runner::new(state?)?;
        let client = joining::join(&runner.state, turn, say_nothing)?;
        Ok(Self {
            runner,
            client,
            started_here: Mutex::new(None),
        })
    }

    /// The turn's id.
    pub fn id(&self) -> &str {
        self.client.turn.as_str()
    }

    /// Runs a command to its end. A status other than 0 is no error.
    pub fn exec(&self, command: Exec) -> Result<Finished, Error> {
        self.spawn(command)?.output()
    }

    /// Starts a command, whose streams can be used while it runs.
    pub fn spawn(&self, command: Exec) -> Result<Child, Error> {
        command.start(&self.client).map_err(Error)
    }

    /// Copies a file or a directory in. `to` starts in the workspace.
    pub fn copy_in(&self, from: impl AsRef<Path>, to: &str) -> Result<(), Error> {
        joining::copy_in(&self.client, from.as_ref(), to).map_err(Error)
    }

    /// Copies a file or a directory out. It refuses one that would land in your workspace, and that your
    /// machine would run or obey by itself.
    pub fn copy_out(&self, from: &str, to: impl AsRef<Path>) -> Result<(), Error> {
        joining::copy_out(&self.client, from, to.as_ref(), false).map_err(Error)
    }

    /// Publishes a port of the turn if need be, and returns the address that leads there.
    pub fn port(&self, port: u16) -> Result<SocketAddr, Error> {
        let host_port =
            Publish::from_text(&port.to_string()).and_then(|asked| self.client.publish(asked));
        Ok((Ipv4Addr::LOCALHOST, host_port.map_err(Error)?).into())
    }

    /// Lets the turn reach one more host or preset, written as for `--allow`.
    pub fn allow(&self, host: &str) -> Result<(), Error> {
        block_on(|| async { joining::allow(&self.runner, &self.client, &[host.into()]).await })
    }

    /// Its changes so far, as a patch for `git apply`.
    pub fn diff(&self) -> Result<Vec<u8>, Error> {
        let mut patch = Vec::new();
        if let Some(shown) = self.changes().to_show(&self.runner.state).map_err(Error)? {
            let review = Review::of(&shown.pending).map_err(Error)?;
            review
                .write_diff(Style::Exact { with_binary: true }, &mut patch)
                .map_err(Error)?;
        }
        Ok(patch)
    }

    /// Writes into your files what [`diff`](Self::diff) last gave, or else its changes so far. It refuses, and
    /// writes nothing, if one of them conflicts or is a file that your machine would run or obey by itself.
    pub fn apply(&self) -> Result<(), Error> {
        block_on(|| async {
            review::apply(
                &self.runner.state,
                &self.changes(),
                &ApplyOptions::default(),
                &Unattended,
            )
            .await
            .map(drop)
        })
    }

    /// Ends the turn, and returns once its changes are pending and nothing of it is left.
    pub fn stop(self) -> Result<(), Error> {
        joining::stop(&self.client).map_err(Error)?;
        match self
            .started_here
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner)
        {
            Some(running) => running.wait().map(drop),
            None => Ok(()),
        }
    }

    fn changes(&self) -> Selection {
        Selection {
            name: Some(self.id().into()),
            paths: Vec::new(),
            part: None,
            tell: say_nothing,
        }
    }
}

/// On a thread of its own, since the caller's may be that of another runtime.
fn block_on<F: Future<Output = Result<()>>>(work: impl FnOnce() -> F + Send) -> Result<(), Error> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(cannot_start)?;
        runtime.block_on(Box::pin(work())).map_err(Error)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(8 << 20)
            .spawn_scoped(scope, run)
            .map_err(cannot_start)?;
        thread
            .join()
            .unwrap_or_else(|_| Err(cannot_start(std::io::Error::other("its thread panicked"))))
    })
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Sandbox").field(&self.id()).finish()
    }
}
