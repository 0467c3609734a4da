//! Starts a sealed container, and hands back the pipe to its guest.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures::TryStreamExt;
use rustix::fs::{CWD, Mode};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio_util::io::ReaderStream;

use super::control_groups::{ControlGroups, runtime_dir};
use super::lowering::{Lowered, lower};
use super::plan::{self, Plan};
use super::spec::{self, Parts};
use super::volumes::{self, Layout};
use super::{CONTAINERS, Native, failed, lock_once_free};
use crate::engine::{Confinement, Container, Launch, Piece, Pipe, wire_of};
use crate::error::{Code, Error, Result};
use crate::state::{files, variable};
use crate::wire::codec::Codec;

/// In a spare's directory: its stdin, stdout and stderr.
const FIFOS: [&str; 3] = ["in", "out", "err"];
const READ_AT_ONCE: usize = 256 << 10;
/// A container that is killed may first have to finish a write.
const ENDS_WITHIN: Duration = Duration::from_secs(60);
const BUSY_PROGRAM_TRIES: u32 = 100;

impl Native {
    pub(in crate::engine) async fn launch(&self, launch: &Launch<'_>) -> Result<Container> {
        let starting = || {
            let mut jailer = self.prepare(launch, "turn")?;
            let (stdin, to_guest) = io::pipe()?;
            let (from_guest, stdout) = io::pipe()?;
            let (complaints, stderr) = io::pipe()?;
            let_run(start(jailer.stdin(stdin).stdout(stdout).stderr(stderr))?);
            pipe_of(to_guest.into(), from_guest.into(), complaints.into())
        };
        let pipe = starting().map_err(failed("start the container"))?;
        tracing::debug!("started");
        Ok(Container {
            id: launch.lease.turn.to_string(),
            pipe,
            confinement: confinement_of(launch),
        })
    }

    /// Its wire is named pipes, whose first writer is the runner that claims it. It doesn't wait for the start.
    pub(in crate::engine) async fn launch_spare(
        &self,
        launch: &Launch<'_>,
    ) -> Result<(String, Confinement)> {
        let id = launch.lease.turn.to_string();
        let starting = || {
            let mut jailer = self.prepare(launch, "spare")?;
            let [stdin, stdout, stderr] =
                FIFOS.map(|name| self.dir.join(CONTAINERS).join(&id).join(name));
            for fifo in [&stdin, &stdout, &stderr] {
                rustix::fs::mkfifoat(CWD, fifo, Mode::RUSR | Mode::WUSR)?;
            }
            // A writer that is a reader too can open it alone.
            jailer.stdin(open_fifo(&stdin, true, false)?);
            jailer.stdout(open_fifo(&stdout, true, true)?);
            jailer.stderr(open_fifo(&stderr, true, true)?);
            start(&mut jailer).map(let_run)
        };
        starting().map_err(failed("start the container"))?;
        Ok((id, confinement_of(launch)))
    }

    pub(in crate::engine) async fn attach(&self, id: &str) -> Result<Pipe> {
        let [stdin, stdout, stderr] =
            FIFOS.map(|name| self.dir.join(CONTAINERS).join(id).join(name));
        let attaching = || {
            let from_guest = open_fifo(&stdout, true, false)?;
            let complaints = open_fifo(&stderr, true, false)?;
            // Last, since this is what fails if the container has ended.
            pipe_of(open_fifo(&stdin, false, true)?, from_guest, complaints)
        };
        attaching().map_err(failed("attach to the container"))
    }

    /// A spare ends as any container does, when the writer of its stdin has gone.
    pub(super) fn end_if_spare(container: &Path) {
        drop(open_fifo(&container.join(FIFOS[0]), false, true));
    }

    pub(in crate::engine) async fn reopen(&self, launch: &Launch<'_>) -> Result<Option<Container>> {
        let dir = self.dir.join(CONTAINERS).join(launch.lease.turn.as_str());
        if !dir.join(volumes::WORKSPACE_IN_CONTAINER).exists() {
            return Ok(None);
        }
        let free = lock_once_free(&dir, ENDS_WITHIN).await;
        if free.map_err(failed("wait for a container"))?.is_none() {
            return Err(Error::new(
                Code::EngineFailed,
                "the turn's container has not ended",
            ));
        }
        // They are still there if its jailer was killed, and its plan is about to be replaced.
        let earlier =
            fs::read(dir.join(plan::FILE)).and_then(|bytes| Plan::decode(&mut bytes.as_slice()));
        for group in earlier.iter().flat_map(|plan| &plan.groups) {
            let _ = fs::remove_dir(&group.dir);
        }
        self.launch(launch).await.map(Some)
    }

    /// The jailer says why, on the wire's other stream.
    pub(in crate::engine) async fn cause_of_loss(&self, _: &str) -> Option<String> {
        None
    }

    fn prepare(&self, launch: &Launch<'_>, role: &str) -> io::Result<Command> {
        let dir = format!("{CONTAINERS}/{}", launch.lease.turn);
        files::create_private_dir(&self.dir.join(&dir))?;
        let layout = self.layout(launch, &dir)?;
        let (limits, env) = (launch.limits, &launch.image.env);
        self.jailer_for(&dir, layout, self.groups(), (limits, env, role))
    }

    /// Writes the container's plan into its directory, and gives the command that carries it out.
    pub(super) fn jailer_for(
        &self,
        dir: &str,
        layout: Layout,
        groups: &ControlGroups,
        (limits, env, role): (&crate::policy::Limits, &[String], &str),
    ) -> io::Result<Command> {
        let parts = Parts {
            layers: layout.layers,
            build: layout.build,
            volumes: layout.volumes,
            limits,
            env,
            role,
        };
        let spec = spec::describe(&parts, self.owner, groups)?;
        tracing::trace!(spec = serde_json::to_string(&spec)?, "described");
        let Lowered { mut plan, scope } = lower(&spec, groups)?;
        plan.image = layout.image;
        plan.directories = layout.directories;
        plan.held = layout.held;
        fs::write(self.dir.join(dir).join(plan::FILE), plan.to_bytes())?;

        let mut jailer = match scope.split_first() {
            None => self.jailer_command()?,
            Some((program, options)) => {
                let mut systemd = Command::new(program);
                systemd
                    .args(options)
                    .arg(self.jailer()?)
                    .current_dir(&self.dir);
                systemd.env_clear().env("XDG_RUNTIME_DIR", runtime_dir());
                systemd.envs(variable("PATH").map(|path| ("PATH", path)));
                systemd
            }
        };
        jailer.args(["run", dir]);
        Ok(jailer)
    }

    /// It gets none of our variables, and none of our streams.
    pub(super) fn jailer_command(&self) -> io::Result<Command> {
        let mut jailer = Command::new(self.jailer()?);
        jailer.current_dir(&self.dir).env_clear();
        jailer
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(jailer)
    }
}

fn confinement_of(launch: &Launch<'_>) -> Confinement {
    Confinement {
        waived: launch.info.missing_limits.clone(),
        ..Confinement::default()
    }
}

pub fn start(jailer: &mut Command) -> io::Result<Child> {
    for _ in 0..BUSY_PROGRAM_TRIES {
        match jailer.spawn() {
            // Another thread's new child may have had the file open for a moment, as it was installed.
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
                std::thread::sleep(Duration::from_millis(1))
            }
            started => return started,
        }
    }
    jailer.spawn()
}

/// A runner that serves many turns must not collect dead children.
pub fn let_run(mut jailer: Child) {
    let _ = std::thread::Builder::new()
        .stack_size(64 << 10)
        .spawn(move || jailer.wait());
}

fn open_fifo(path: &Path, reads: bool, writes: bool) -> io::Result<OwnedFd> {
    let mut options = File::options();
    options
        .read(reads)
        .write(writes)
        .custom_flags(libc::O_NONBLOCK);
    Ok(options.open(path)?.into())
}

fn pipe_of(to_guest: OwnedFd, from_guest: OwnedFd, complaints: OwnedFd) -> io::Result<Pipe> {
    let wire = ReaderStream::with_capacity(Receiver::from_owned_fd(from_guest)?, READ_AT_ONCE);
    let complaints = ReaderStream::new(Receiver::from_owned_fd(complaints)?);
    let pieces = futures::stream::select(
        wire.map_ok(Piece::Wire),
        complaints.map_ok(Piece::Complaint),
    );
    Ok(Pipe {
        incoming: wire_of(pieces),
        outgoing: Box::pin(Sender::from_owned_fd(to_guest)?),
    })
}
