//! What nobody need wait for: removing a finished turn's container, and starting the next spare.
//!
//! A short-lived process does it. If that dies, the lease that it was given is swept as any other.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::container::Shape;
use super::{spares, sweep};
use crate::engine::Engine;
use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::{ENGINE_VARIABLE, State, switched_on, variable};

/// The hidden command that takes a `Job`.
pub const COMMAND: &str = "after-turn";
/// The engine's work would compete with the runner's last steps.
const RUNNER_EXITS_WITHIN: Duration = Duration::from_millis(5);
const BURST: usize = 8;
const DELAY_PER_TURN_MS: u32 = 100;
const LONGEST_DELAY_MS: u32 = 5000;

/// How many spares to leave ready. Without one of these, a turn removes its container itself, and waits.
#[derive(Clone, Copy)]
pub struct Afterwards(pub usize);

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub(super) container: String,
    pub(super) shape: Shape,
    pub(super) spares: usize,
    pub(super) lease: Name,
    pub(super) delay_ms: u32,
}

/// In a burst, the engine starts the other turns sooner if it has no container to remove meanwhile.
pub(super) fn delay_ms(state: &State, shape: &Shape) -> u32 {
    let turns = Lease::count(state);
    // Volumes that a container still has can't be removed.
    let can_wait = turns > BURST && shape.session.is_none() && shape.tree.is_none();
    if can_wait {
        (turns as u32)
            .saturating_mul(DELAY_PER_TURN_MS)
            .min(LONGEST_DELAY_MS)
    } else {
        0
    }
}

impl Afterwards {
    /// Only for the `agentnode` program itself, which is what is started. A CI job ends with its last
    /// command, so there nothing is left for later unless the user asks for spares.
    pub fn for_command_line() -> Option<Self> {
        match variable("AGENTNODE_WARM").map(|_| switched_on("AGENTNODE_WARM")) {
            None | Some(false) if switched_on("CI") => None,
            warm => Some(Self(usize::from(warm != Some(false)))),
        }
    }
}

impl Job {
    /// The lease goes along as the process's stdin, still locked.
    pub(super) fn hand_over(&self, state: &State, lease: &Lease) -> std::io::Result<()> {
        let mut helper = Command::new(std::env::current_exe()?);
        helper
            .args([COMMAND, &serde_json::to_string(self)?])
            .env("AGENTNODE_CONFIG", state.root())
            .process_group(0);
        helper.envs(
            state
                .engine
                .as_ref()
                .map(|engine| (ENGINE_VARIABLE, engine)),
        );
        let mut helper = helper
            .stdin(lease.shared()?)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        // A runner that serves many calls must not collect dead children.
        std::thread::spawn(move || helper.wait());
        Ok(())
    }

    pub async fn carry_out(self, state: &State) -> Result<()> {
        tokio::time::sleep(RUNNER_EXITS_WITHIN + Duration::from_millis(self.delay_ms.into())).await;
        let file = std::io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .context(Code::StateFailed, || "there is no lease")?;
        let (lease, engine) = (
            Lease::inherited(state, self.lease, file.into()),
            Engine::connect(state).await?,
        );
        let removed = async {
            engine
                .remove_container(&self.container)
                .await
                .map(|()| sweep::release(state, lease))
        };
        let (removed, kept) = tokio::join!(
            removed,
            spares::keep_ready(state, &engine, &self.shape, self.spares)
        );
        sweep::stray_containers(state, &engine).await;
        removed.and(kept)
    }
}
