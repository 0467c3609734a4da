//! The host's side of the conversation with one guest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::blocking_stream::BlockingStream;
use crate::engine::{Confinement, NetworkIsolation, Pipe};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Limits;
use crate::wire::link::{Event, FixedStreams, Link, Stream};
use crate::wire::message::{GuestMessage, HAS_CAPABILITIES, HostMessage, NO_DIRECTORY};
use crate::{blocking, clock};

/// How long the guest may take over a step that involves no work of the command's.
pub const ANSWERS_WITHIN: Duration = Duration::from_secs(30);

pub struct Guest {
    pub link: Link,
    stdio: Option<[Stream; 3]>,
    files: Option<Stream>,
    counts_processes: bool,
    /// As it last reported.
    pub disk_used: Arc<AtomicU64>,
}

/// What the guest found before any command had run. `GuestMessage::Ready` describes the fields.
pub struct Survey {
    pub tree: Option<(u64, u64)>,
    pub limits: Vec<u64>,
}

#[derive(Clone, Default)]
pub struct Command {
    /// An idle turn has none.
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, OsString>,
    /// The host's variables that nobody named, which the guest fits to the image. `env` beats them.
    pub inherited: Vec<(String, String)>,
    /// Directories to put first in `PATH`, each with its colon.
    pub path_prefix: String,
    /// Where it starts, in the container. For the main command, the guest makes it if need be.
    pub workdir: String,
}

pub enum Spawned<T = [Stream; 3]> {
    /// With its stdin, stdout and stderr.
    Started(T),
    /// `status` is 126 or 127, as in a shell.
    NotStarted { status: u8, cause: Error },
}

pub fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::GuestFailed, format!("the container failed: {cause}"))
        .fix("run `agentnode sandbox doctor`")
}

impl Guest {
    /// Refuses a container in which the guest finds a privilege or a network. Nothing untrusted has
    /// run yet, so the guest's word can still be taken.
    pub async fn greet(
        pipe: Pipe,
        confinement: &Confinement,
        has_tree: bool,
        is_build: bool,
    ) -> Result<(Self, Survey)> {
        let (
            link,
            FixedStreams {
                stdin,
                stdout,
                stderr,
                files,
            },
        ) = Link::open(pipe.incoming, pipe.outgoing);
        let mut guest = Self {
            link,
            stdio: Some([stdin, stdout, stderr]),
            files: Some(files),
            counts_processes: confinement.counts_processes,
            disk_used: Arc::default(),
        };
        let GuestMessage::Ready {
            interfaces,
            mut faults,
            tree,
            limits,
        } = guest.ask(&HostMessage::Hello { has_tree }).await?
        else {
            return Err(failed("it spoke out of turn"));
        };
        faults.retain(|fault| !(is_build && fault == HAS_CAPABILITIES));
        if !faults.is_empty() {
            let cause = format!("the container {}", faults.join(", and "));
            return Err(
                Error::new(Code::HardeningDropped, cause).fix("run `agentnode sandbox doctor`")
            );
        }
        let may_have_interface = confinement.network == Some(NetworkIsolation::NetworkPolicy);
        if !interfaces.is_empty() && !may_have_interface {
            let interfaces = interfaces.join(", ");
            let cause =
                format!("the container has a network ({interfaces}), although none was asked for");
            return Err(Error::new(Code::HardeningDropped, cause)
                .fix("use an engine that honours `--network none`"));
        }
        Ok((guest, Survey { tree, limits }))
    }

    pub async fn ask(&mut self, question: &HostMessage) -> Result<GuestMessage> {
        self.link.send(question);
        match clock::timeout(ANSWERS_WITHIN, self.link.next()).await {
            Ok(Ok(Event::Message(message))) => Ok(message),
            Ok(Ok(Event::Connection(..))) => Err(failed("it spoke out of turn")),
            Ok(Err(cause)) => Err(failed(cause)),
            Err(clock::TimedOut) => Err(failed("it did not answer")),
        }
    }

    /// Runs `work` on a thread of its own, with the stream for files. After an error that stream is
    /// out of step, and is not used again.
    pub async fn with_files<T: Send + 'static>(
        &mut self,
        step: &'static str,
        work: impl FnOnce(&mut BlockingStream) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(stream) = self.files.take() else {
            return Err(failed(step));
        };
        let mut files = BlockingStream::new(stream);
        let working = blocking::run(move || {
            let done = work(&mut files).context(Code::WorkspaceFailed, || step)?;
            Ok((done, files.stream))
        });
        let (done, stream) = self.ignoring_events(working).await?;
        self.files = Some(stream);
        Ok(done)
    }

    pub async fn spawn(
        &mut self,
        command: &Command,
        terminal: TerminalUse,
        listen: Vec<SocketAddrV4>,
        limits: &Limits,
    ) -> Result<Spawned> {
        let start = HostMessage::Start {
            argv: command.argv_as_bytes(),
            env: command.env_as_bytes(),
            inherited: command.inherited.clone(),
            path_prefix: command.path_prefix.clone().into(),
            workdir: command.workdir.clone(),
            listen,
            terminal: terminal.size,
            stderr_on_terminal: terminal.has_stderr,
            disk_limit: limits.disk_bytes,
            process_limit: self.counts_processes.then_some(limits.pids),
        };
        let answer = self.ask(&start).await?;
        match (answer, self.stdio.take()) {
            (GuestMessage::Started, Some(streams)) => Ok(Spawned::Started(streams)),
            (GuestMessage::NotStarted { found, reason }, _) => {
                Ok(command.not_started(found, &reason))
            }
            _ => Err(failed("it spoke out of turn")),
        }
    }

    /// Late connections must not fill the queue of events, or the wire would stand still.
    pub async fn ignoring_events<T>(&mut self, work: impl Future<Output = T>) -> T {
        let discard = async {
            while self.link.next().await.is_ok() {}
            std::future::pending().await
        };
        tokio::select! {
            done = work => done,
            never = discard => never,
        }
    }
}

/// Which of the command's streams are a terminal.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct TerminalUse {
    /// Rows and columns. `None` gives it pipes.
    pub size: Option<(u16, u16)>,
    pub has_stderr: bool,
}

impl Command {
    pub(super) fn argv_as_bytes(&self) -> Vec<Vec<u8>> {
        self.argv.iter().cloned().map(OsString::into_vec).collect()
    }

    pub(super) fn env_as_bytes(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let as_bytes = |(name, value): (&String, &OsString)| {
            (name.clone().into_bytes(), value.clone().into_vec())
        };
        self.env.iter().map(as_bytes).collect()
    }

    pub(super) fn not_started<T>(&self, found: bool, reason: &str) -> Spawned<T> {
        let program = self
            .argv
            .first()
            .map(|program| program.to_string_lossy())
            .unwrap_or_default();
        if found {
            // The numbers are Linux's, whatever the host is.
            let fix = if reason.starts_with(NO_DIRECTORY) {
                "name a directory that the turn has"
            } else if reason.ends_with("(os error 7)") {
                "one word can have 128 KiB; put the long part in a file, or give it on stdin"
            } else if reason.ends_with("(os error 11)") {
                "end some of the turn's processes, or raise its `pids` limit"
            } else {
                "check that it is a program, and executable by uid 1000"
            };
            let cause = Error::new(
                Code::CommandNotExecutable,
                format!("`{program}` can't be executed: {reason}"),
            )
            .fix(fix);
            return Spawned::NotStarted { status: 126, cause };
        }
        let cause = format!(
            "`{program}` was not found in the image, or the interpreter that it needs was not"
        );
        let fix = if program.contains(' ') {
            "run a command line with a shell: `-- sh -c '...'`"
        } else {
            "check its name, or choose an `--image` that has it"
        };
        Spawned::NotStarted {
            status: 127,
            cause: Error::new(Code::CommandNotFound, cause).fix(fix),
        }
    }
}
