//! A way into a running sandbox, for any task: more commands, connections to its ports, and its files.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::blocking_stream::BlockingStream;
use super::control::Control;
use super::guest::{self, ANSWERS_WITHIN, Command, Spawned, TerminalUse};
use crate::clock;
use crate::error::{Code, Error, Result};
use crate::wire::codec::{Codec, malformed};
use crate::wire::frame::StreamId;
use crate::wire::link::{Opener, Stream};
use crate::wire::message::{HostMessage, Progress};

const MAX_PROGRESS: usize = 8 << 10;
/// The guest keeps trying a busy server for half as long.
const CONNECTS_WITHIN: Duration = Duration::from_secs(60);

/// It doesn't keep the sandbox alive. Once that has ended, all that is asked of it fails.
#[derive(Clone)]
pub struct Handle {
    opener: Opener,
    /// The engine's name for it.
    pub container: String,
    disk_used: Arc<AtomicU64>,
}

#[derive(Clone, Copy, Default)]
pub struct ExecOptions {
    pub terminal: TerminalUse,
    /// So that `Control::Kill` reaches even the daemons that it starts.
    pub keeps_orphans: bool,
    /// A uid and a gid. Only a build can give them.
    pub user: Option<(u32, u32)>,
}

/// A command that has joined the turn. Dropping it before its end kills it.
pub struct Joined {
    /// In the container, by the guest's word.
    pub pid: u32,
    opener: Opener,
    progress: Reports,
    has_ended: bool,
}

/// The guest's words about one command or one dial.
struct Reports {
    stream: Stream,
    unread: Vec<u8>,
}

impl Reports {
    fn on(stream: Stream) -> Self {
        Self {
            stream,
            unread: Vec::new(),
        }
    }

    /// It may be cancelled, and called again.
    async fn next(&mut self) -> io::Result<Progress> {
        loop {
            let mut rest = self.unread.as_slice();
            if let Ok(progress) = Progress::decode(&mut rest) {
                self.unread = rest.to_vec();
                return Ok(progress);
            }
            if self.unread.len() > MAX_PROGRESS
                || self.stream.read_buf(&mut self.unread).await? == 0
            {
                return Err(malformed("a report on a command"));
            }
        }
    }
}

pub fn turn_has_ended() -> Error {
    Error::new(Code::TurnEnded, "the turn has ended")
        .fix("`agentnode ps` lists those that run, and what they left pending")
}

fn lost(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::BrokenPipe => turn_has_ended(),
        _ => guest::failed(cause),
    }
}

impl Handle {
    pub(super) fn new(opener: Opener, container: String, disk_used: Arc<AtomicU64>) -> Self {
        Self {
            opener,
            container,
            disk_used,
        }
    }

    /// As the guest last measured it.
    pub fn disk_used(&self) -> u64 {
        self.disk_used.load(Ordering::Relaxed)
    }

    pub async fn exec(
        &self,
        command: &Command,
        options: ExecOptions,
    ) -> Result<Spawned<(Joined, [Stream; 3])>> {
        let exec = |stream| HostMessage::Exec {
            stream,
            argv: command.argv_as_bytes(),
            env: command.env_as_bytes(),
            inherited: command.inherited.clone(),
            path_prefix: command.path_prefix.clone().into(),
            workdir: command.workdir.clone(),
            terminal: options.terminal.size,
            stderr_on_terminal: options.terminal.has_stderr,
            keeps_orphans: options.keeps_orphans,
            user: options.user,
        };
        let [progress, stdin, stdout, stderr] = self.opener.open(exec).map_err(lost)?;
        let mut joined = Joined {
            pid: 0,
            opener: self.opener.clone(),
            progress: Reports::on(progress),
            has_ended: false,
        };
        match clock::timeout(ANSWERS_WITHIN, joined.progress.next()).await {
            Ok(Ok(Progress::Started { pid })) => {
                joined.pid = pid;
                Ok(Spawned::Started((joined, [stdin, stdout, stderr])))
            }
            Ok(Ok(Progress::NotStarted { found, reason })) => {
                Ok(command.not_started(found, &reason))
            }
            Ok(Ok(Progress::Exited { .. })) => Err(guest::failed("it spoke out of turn")),
            Ok(Err(cause)) => Err(lost(cause)),
            Err(clock::TimedOut) => Err(guest::failed("it did not answer")),
        }
    }

    /// Connects to a port of the container's own loopback.
    pub async fn dial(&self, port: u16) -> io::Result<Stream> {
        let [progress, connection] = self
            .opener
            .open(|stream| HostMessage::Dial { stream, port })?;
        match clock::timeout(CONNECTS_WITHIN, Reports::on(progress).next()).await {
            Ok(Ok(Progress::Started { .. })) => Ok(connection),
            Ok(Err(cause)) => Err(cause),
            _ => Err(io::ErrorKind::ConnectionRefused.into()),
        }
    }

    /// A stream that speaks `wire::files`. With `holds_still`, every process is stopped until it is dropped.
    pub fn files(&self, holds_still: bool) -> Result<Stream> {
        let [files] = self
            .opener
            .open(|stream| HostMessage::ServeFiles {
                stream,
                holds_still,
            })
            .map_err(lost)?;
        Ok(files)
    }

    /// As `files`, for work on a thread of its own.
    pub fn blocking_files(&self, holds_still: bool) -> Result<BlockingStream> {
        self.files(holds_still).map(BlockingStream::new)
    }

    pub fn listen(&self, addresses: Vec<SocketAddrV4>) {
        self.opener.send(&HostMessage::Listen { addresses });
    }
}

impl Joined {
    fn stream(&self) -> StreamId {
        self.progress.stream.id()
    }

    pub fn obey(&self, control: Control) {
        let stream = self.stream();
        self.opener.send(&match control {
            Control::Signal(signal) => HostMessage::SignalOne {
                stream,
                number: signal as u8,
            },
            Control::Resize(size) => HostMessage::ResizeOne { stream, size },
            Control::Kill | Control::Stop => HostMessage::KillOne { stream },
        });
    }

    /// Its status. It may be cancelled, and called again.
    pub async fn wait(&mut self) -> Result<u8> {
        match self.progress.next().await.map_err(lost)? {
            Progress::Exited { status } => {
                self.has_ended = true;
                Ok(status)
            }
            _ => Err(guest::failed("it spoke out of turn")),
        }
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        if !self.has_ended {
            self.obey(Control::Kill);
        }
    }
}
