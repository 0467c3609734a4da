//! The life of one container.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::background::{self, Job};
use super::blocking_stream::BlockingStream;
use super::guest::{Command, Guest, Spawned, TerminalUse};
use super::handle::Handle;
use super::launcher::{self, Launcher, Placement, Started};
use super::rescue_note::{self, RescueNote};
use super::runner::Runner;
use super::services::Services;
use super::spares;
use super::spec::ContainerSpec;
use super::supervise::{self, Exit, Supervision};
use crate::engine::{Container, Engine, NATIVE};
use crate::error::{Code, Error, Result};
use crate::policy::{Name, Policy};
use crate::state::lease::Lease;
use crate::wire::message::HostMessage;
use crate::workspace::{self, Counts, Destination, Gathered, Selection, Snapshot};

/// A pod that waits for another runner uses its quota meanwhile.
const POD_HOLDS_FILES_SECONDS: u32 = 3600;

/// A sealed container, the wire to its guest, and the lease that it is labelled with.
///
/// Dropping one can't leak. The wire closes, which ends the guest and all that it started. The lease
/// can't be released until the engine has confirmed the removal, so the next command finds it, and
/// removes the rest.
pub struct Sandbox {
    guest: Guest,
    container: OwnedContainer,
    spec: ContainerSpec,
    /// Whether the package's volume was gone or had changed, and was filled again.
    pub was_refilled: bool,
}

/// What remains of a sandbox once its wire is closed.
pub struct OwnedContainer {
    engine: Engine,
    id: String,
    lease: Arc<Lease>,
    /// A spare has a lease of its own, which goes with it. Any other has its turn's.
    was_spare: bool,
    has_more_volumes: bool,
}

impl Sandbox {
    /// Takes a spare if one fits, and otherwise starts a new container, once `may_start` agrees. If
    /// this fails or is cancelled, [`Sandbox::abandon`] removes whatever was made.
    pub async fn acquire(
        runner: &Runner,
        engine: &Engine,
        spec: &ContainerSpec,
        lease: &Arc<Lease>,
        placement: &mut Placement,
        may_start: impl Future<Output = Result<()>>,
    ) -> Result<Self> {
        // A lease that is on the engine already has a workspace there.
        if !lease.is_on_engine()
            && let Some(spare) = Self::from_spare(runner, engine, spec, placement).await
        {
            return Ok(spare);
        }
        let launcher = Launcher::check(runner, engine, spec, placement).await?;
        may_start.await?;
        lease.note_engine(&engine.address())?;
        let started = launcher.start(lease, placement).await?;
        Ok(Self::new(engine, spec, started, Arc::clone(lease)))
    }

    /// A spare that fails in any way is left for the sweep. Nothing has been sent to it.
    async fn from_spare(
        runner: &Runner,
        engine: &Engine,
        spec: &ContainerSpec,
        placement: &mut Placement,
    ) -> Option<Self> {
        if !engine.capabilities().keeps_spares || spec.is_build {
            return None;
        }
        let (lease, mut spare) = spares::claim(&runner.state, engine, spec)?;
        let greeting = async {
            let container = Container {
                pipe: engine.attach(&spare.container).await?,
                id: spare.container.clone(),
                confinement: spare.placement.confinement.clone(),
            };
            launcher::inspect(
                engine,
                container,
                spec,
                spare.tree_volume.as_mut(),
                &mut spare.placement,
            )
            .await
        };
        let Ok(Ok(Some(guest))) = tokio::time::timeout(spares::ANSWERS_WITHIN, greeting).await
        else {
            return None;
        };
        *placement = Placement {
            image: Some(spec.image.clone()),
            ..spare.placement
        };
        let started = Started {
            container: spare.container,
            guest,
            was_refilled: false,
        };
        let mut sandbox = Self::new(engine, spec, started, Arc::new(lease));
        sandbox.container.was_spare = true;
        Some(sandbox)
    }

    /// Opens the workspace that an abandoned lease's container had, with no process of its command
    /// left. `None` if the engine has lost it.
    pub async fn recover(launcher: &Launcher<'_>, lease: &Arc<Lease>) -> Result<Option<Self>> {
        let reopened = launcher.reopen(lease).await?;
        Ok(reopened
            .map(|started| Self::new(launcher.engine, launcher.spec, started, Arc::clone(lease))))
    }

    /// Removes whatever an `acquire` made that did not finish. If that fails, the lease stays.
    pub async fn abandon(engine: &Engine, lease: &Lease, was_cancelled: bool) {
        if !lease.is_on_engine() {
            return;
        }
        if was_cancelled && engine.address() != NATIVE {
            lease.let_requests_land().await;
        }
        if engine.clean_up(&lease.turn).await.is_ok() {
            lease.note_removal();
        }
    }

    fn new(engine: &Engine, spec: &ContainerSpec, started: Started, lease: Arc<Lease>) -> Self {
        let Started {
            container: id,
            guest,
            was_refilled,
        } = started;
        let container = OwnedContainer {
            engine: engine.clone(),
            id,
            lease,
            was_spare: false,
            has_more_volumes: spec.has_more_volumes(),
        };
        Self {
            guest,
            container,
            spec: spec.clone(),
            was_refilled,
        }
    }

    pub fn was_spare(&self) -> bool {
        self.container.was_spare
    }

    pub fn handle(&self) -> Handle {
        Handle::new(
            self.guest.link.opener(),
            self.container.id.clone(),
            Arc::clone(&self.guest.disk_used),
        )
    }

    /// Where the copy of what its workspace was sent is stored, outside a session.
    pub fn rescue_dir(&self, runner: &Runner) -> PathBuf {
        runner.state.scratch_path(&self.container.lease.turn)
    }

    /// Copies files in or out. `step` says which, in an error.
    pub async fn with_files<T: Send + 'static>(
        &mut self,
        step: &'static str,
        work: impl FnOnce(&mut BlockingStream) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.guest.with_files(step, work).await
    }

    /// Makes the note by which a later command can gather the changes, if this runner can't. Once it
    /// is stored, the workspace is not removed before [`Sandbox::forget_workspace`].
    pub fn rescue_note(
        &self,
        runner: &Runner,
        turn: &Name,
        session: Option<Name>,
        policy: &Policy,
    ) -> Result<RescueNote> {
        let OwnedContainer {
            engine,
            lease,
            was_spare,
            ..
        } = &self.container;
        if *was_spare {
            lease.note_engine(&engine.address())?;
        }
        if session.is_none() {
            // Only a pod's guest acts on this. Elsewhere the workspace outlives the container.
            self.guest.link.send(&HostMessage::HoldFiles {
                seconds: POD_HOLDS_FILES_SECONDS,
            });
        }
        let mut note = RescueNote::new(runner, engine, turn, &self.spec, policy);
        note.lease = lease.turn.clone();
        note.session = session;
        Ok(note)
    }

    pub fn forget_workspace(&self, runner: &Runner) {
        rescue_note::remove(&runner.state, &self.container.lease.turn);
    }

    pub async fn spawn(
        &mut self,
        command: &Command,
        terminal: TerminalUse,
        services: &Services,
    ) -> Result<Spawned> {
        self.guest
            .spawn(command, terminal, services.addresses(), &self.spec.limits)
            .await
    }

    /// Serves the command until no process of it is left.
    pub async fn wait(&mut self, supervision: Supervision<'_>) -> Result<Exit> {
        supervise::until_exit(&mut self.guest, &self.spec.limits, supervision).await
    }

    /// Stores what changed since `snapshot` was sent. Returns the snapshot too, which a session keeps.
    pub async fn gather(
        &mut self,
        mut snapshot: Snapshot,
        selection: Selection,
        destination: Destination,
    ) -> Result<(Gathered, Snapshot)> {
        let is_of_session = destination.session.is_some();
        let gather = move |files: &mut BlockingStream| {
            let gathered = workspace::gather(&mut snapshot, &selection, files, destination)?;
            Ok((gathered, snapshot))
        };
        let (mut gathered, snapshot) = self.with_files("cannot gather the changes", gather).await?;
        if let Some(cause) = gathered.lack_of_room.take() {
            let is_empty = gathered.counts == Counts::default() && !gathered.has_commits;
            // The workspace has the only copy. After an error it is kept, as a session's always is.
            if is_empty && !is_of_session {
                return Err(Error::new(Code::WorkspaceFailed, cause).fix("free some room there"));
            }
            gathered.notices.push(format!(
                "{cause}; free some, or set AGENTNODE_CONFIG to another"
            ));
        }
        Ok((gathered, snapshot))
    }

    /// Ends the guest. The wire is closed first, since an engine hangs in a removal while it is open.
    pub async fn close(self) -> OwnedContainer {
        self.guest.link.close().await;
        self.container
    }

    /// Closes it, and starts `spares` more like it, with no wait for the engine. Only for one in which no
    /// process of a command is left.
    pub async fn close_in_background(self, runner: &Runner, spares: usize) {
        if self.container.engine.capabilities().removes_slowly {
            return self.leave_to_helper(runner, spares).await;
        }
        let container = self.container;
        if !rescue_note::exists(&runner.state, &container.lease.turn)
            && container
                .engine
                .discard_container(&container.id)
                .await
                .is_ok()
        {
            container.note_removal();
        }
        // Only now, so that the container's own jailer finds it discarded.
        self.guest.link.close().await;
        let _ = spares::keep_ready(runner, &container.engine, &self.spec, spares).await;
    }

    async fn leave_to_helper(mut self, runner: &Runner, spares: usize) {
        let delay_ms = background::delay_ms(&runner.state, &self.spec);
        if delay_ms > 0 {
            let _ = self
                .guest
                .ask(&HostMessage::Linger {
                    milliseconds: delay_ms,
                })
                .await;
        }
        let OwnedContainer { id, lease, .. } = self.container;
        let job = Job {
            container: id,
            spec: self.spec,
            spares,
            lease: lease.turn.clone(),
            delay_ms,
        };
        // If it can't be started, the engine still removes the container, and the next sweep the lease.
        let _ = job.hand_over(runner, &lease);
        self.guest.link.close().await;
    }
}

impl OwnedContainer {
    /// What the engine knows of why the wire broke.
    pub async fn cause_of_loss(&self) -> Option<String> {
        self.engine.cause_of_loss(&self.id).await
    }

    /// Leaves it for the next command if its workspace has changes that were never gathered.
    pub async fn remove(self, runner: &Runner) -> Result<()> {
        if rescue_note::exists(&runner.state, &self.lease.turn) {
            return Ok(());
        }
        self.engine.remove_container(&self.id).await?;
        if self.has_more_volumes {
            self.engine.clean_up(&self.lease.turn).await?;
        }
        self.note_removal();
        Ok(())
    }

    fn note_removal(&self) {
        self.lease.note_removal();
        if self.was_spare {
            self.lease.release();
        }
    }
}
