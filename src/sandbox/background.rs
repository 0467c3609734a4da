//! What nobody need wait for: removing a finished turn's container, and starting the next spare.
//!
//! On Docker and Podman, a short-lived process does it. If that dies, the lease that it was given is swept as any other.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::runner::Runner;
use super::spec::ContainerSpec;
use super::{spares, strays};
use crate::engine::{ENGINE_VARIABLE, Engine};
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::{State, switched_on, variable};

/// The hidden command that takes a `Job`.
pub const COMMAND: &str = "after-turn";
/// The engine's work would compete with the runner's last steps.
const RUNNER_EXITS_WITHIN: Duration = Duration::from_millis(5);
const BURST: usize = 8;
const DELAY_PER_TURN_MS: u32 = 100;
const LONGEST_DELAY_MS: u32 = 5000;

/// Who removes a turn's container.
#[derive(Clone, Copy, Default)]
pub enum Removal {
    /// The turn itself, which waits for it.
    #[default]
    Awaited,
    /// Another `agentnode` process, which then keeps this many spares ready.
    InBackground { spares: usize },
    /// As `InBackground`, on an engine that needs no other `agentnode` process for that. Otherwise as `Awaited`.
    InBackgroundIfQuick { spares: usize },
}

impl Removal {
    /// A program that embeds us leaves nothing running, unless its user asks for spares.
    pub fn for_library() -> Self {
        if switched_on("AGENTNODE_WARM") {
            Self::InBackgroundIfQuick { spares: 1 }
        } else {
            Self::Awaited
        }
    }

    /// How many spares follow, or `None` if the turn waits for the removal.
    pub fn spares_on(self, engine: &Engine) -> Option<usize> {
        let capabilities = engine.capabilities();
        match self {
            _ if !capabilities.keeps_spares => None,
            Self::InBackground { spares } => Some(spares),
            Self::InBackgroundIfQuick { spares } if !capabilities.removes_slowly => Some(spares),
            Self::InBackgroundIfQuick { .. } | Self::Awaited => None,
        }
    }

    /// Only for the `agentnode` program itself, which is what is started. A CI job ends with its last
    /// command, so there nothing is left for later unless the user asks for spares.
    pub fn for_command_line() -> Self {
        if switched_on("AGENTNODE_WARM") {
            Self::InBackground { spares: 1 }
        } else if switched_on("CI") {
            Self::Awaited
        } else if variable("AGENTNODE_WARM").is_some() {
            Self::InBackground { spares: 0 }
        } else {
            Self::InBackground { spares: 1 }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub(super) container: String,
    pub(super) spec: ContainerSpec,
    pub(super) spares: usize,
    pub(super) lease: Name,
    pub(super) delay_ms: u32,
}

/// In a burst, the engine starts the other turns sooner if it has no container to remove meanwhile.
pub(super) fn delay_ms(state: &State, spec: &ContainerSpec) -> u32 {
    let turns = Lease::count(state);
    // Volumes that a container still has can't be removed.
    let has_lasting_volumes =
        spec.session.is_some() || spec.tree.is_some() || spec.underlay.is_some();
    if turns <= BURST || has_lasting_volumes {
        return 0;
    }
    (turns as u32)
        .saturating_mul(DELAY_PER_TURN_MS)
        .min(LONGEST_DELAY_MS)
}

impl Job {
    /// The lease goes along as the process's stdin, still locked.
    pub(super) fn hand_over(&self, runner: &Runner, lease: &Lease) -> io::Result<()> {
        let mut helper = Command::new(std::env::current_exe()?);
        helper.args([COMMAND, &serde_json::to_string(self)?]);
        helper.env("AGENTNODE_CONFIG", runner.state.root());
        if let Some(engine) = &runner.engine.name {
            helper.env(ENGINE_VARIABLE, engine);
        }
        helper
            .stdin(lease.shared()?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut helper = helper.process_group(0).spawn()?;
        // A runner that serves many calls must not collect dead children.
        std::thread::spawn(move || helper.wait());
        Ok(())
    }

    pub async fn carry_out(self, runner: &Runner) -> Result<()> {
        tokio::time::sleep(RUNNER_EXITS_WITHIN + Duration::from_millis(self.delay_ms.into())).await;
        let file = io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .context(Code::StateFailed, || "there is no lease")?;
        let lease = Lease::inherited(&runner.state, self.lease, file.into());
        let engine = runner.connect().await?;
        let removing = async {
            engine.remove_container(&self.container).await?;
            if self.spec.has_more_volumes() {
                engine.clean_up(&lease.turn).await?;
            }
            lease.release();
            Ok(())
        };
        let (removed, kept) = tokio::join!(
            removing,
            spares::keep_ready(runner, &engine, &self.spec, self.spares)
        );
        strays::remove(&runner.state, &engine).await;
        removed.and(kept)
    }
}
