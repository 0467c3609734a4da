//! The side of one who joins a turn. Each call blocks, and has a connection of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::protocol::{Answer, Ask, Ending, Exec, MAX_LINE, Widening, as_line};
use super::socket;
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::policy::network::Publish;
use crate::sandbox::{Control, turn_has_ended};
use crate::state::State;
use crate::state::lease::Lease;
use crate::workspace::Pending;

#[derive(Clone)]
pub struct Client {
    pub state: State,
    pub turn: Name,
    /// Hears what the user should read. It may quote the agent.
    pub tell: fn(&str),
}

struct Connection {
    socket: BufReader<UnixStream>,
    tell: fn(&str),
}

/// A command that has joined a turn. Dropping it before its end kills it.
pub struct Command {
    connection: Connection,
    /// In the container, by the guest's word.
    pub pid: u32,
}

/// Signals a command from another thread.
#[derive(Clone)]
pub struct Steering(Arc<Mutex<UnixStream>>);

/// A running turn's changes, which its runner keeps for as long as this lasts.
pub struct Changes(Connection);

fn unexpected() -> Error {
    Error::new(Code::StateFailed, "the turn's runner answered out of turn")
        .fix("use the release of agentnode that started the turn")
}

impl Connection {
    fn send(&self, ask: &Ask) -> Result<()> {
        let mut socket = self.socket.get_ref();
        socket
            .write_all(&as_line(ask))
            .map_err(|_| turn_has_ended())
    }

    fn answer(&mut self) -> Result<Answer> {
        loop {
            let mut line = Vec::new();
            if !matches!(
                (&mut self.socket)
                    .take(MAX_LINE)
                    .read_until(b'\n', &mut line),
                Ok(1..)
            ) {
                return Err(turn_has_ended());
            }
            if let Some(answer) = self.understand(&line)? {
                return Ok(answer);
            }
        }
    }

    /// `None` for a notice.
    fn understand(&self, line: &[u8]) -> Result<Option<Answer>> {
        match serde_json::from_slice(line).map_err(|_| unexpected())? {
            Answer::Notice(notice) => (self.tell)(&notice),
            Answer::Failed(error) => return Err(error),
            answer => return Ok(Some(answer)),
        }
        Ok(None)
    }

    /// As `answer`, holding no thread. The connection is of no use afterwards.
    async fn last_answer(&mut self) -> Result<Answer> {
        use tokio::io::{AsyncBufReadExt, AsyncReadExt};

        let socket = self.socket.get_ref().try_clone().and_then(|socket| {
            socket.set_nonblocking(true)?;
            tokio::net::UnixStream::from_std(socket)
        });
        let socket = socket.context(Code::StateFailed, || "cannot make a socket")?;
        let unread = AsyncReadExt::chain(self.socket.buffer(), socket);
        let mut unread = tokio::io::BufReader::new(unread);
        loop {
            let mut line = Vec::new();
            let mut bounded = (&mut unread).take(MAX_LINE);
            if !matches!(bounded.read_until(b'\n', &mut line).await, Ok(1..)) {
                return Err(turn_has_ended());
            }
            if let Some(answer) = self.understand(&line)? {
                return Ok(answer);
            }
        }
    }

    fn into_command(mut self) -> Result<Command> {
        match self.answer()? {
            Answer::Started { pid } => Ok(Command {
                connection: self,
                pid,
            }),
            _ => Err(unexpected()),
        }
    }

    fn done(&mut self) -> Result<()> {
        match self.answer()? {
            Answer::Done => Ok(()),
            _ => Err(unexpected()),
        }
    }
}

impl Client {
    /// Whether a turn of exactly this id runs, and listens.
    pub fn can_join(state: &State, turn: &Name) -> bool {
        socket::exists(state, turn)
            && Lease::is_held(state, turn)
            && !state.receipt_path(turn).exists()
    }

    /// Also returns our ends of `N` streams, whose others the runner gets.
    fn ask<const N: usize>(&self, ask: &Ask) -> Result<(Connection, [UnixStream; N])> {
        let pairs: io::Result<Vec<_>> = (0..N).map(|_| UnixStream::pair()).collect();
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs
            .context(Code::StateFailed, || "cannot make a socket")?
            .into_iter()
            .unzip();
        let theirs: Vec<_> = theirs.iter().map(AsFd::as_fd).collect();
        let connection = self.ask_with(ask, &theirs)?;
        Ok((connection, ours.try_into().map_err(|_| unexpected())?))
    }

    fn ask_with(&self, ask: &Ask, streams: &[BorrowedFd<'_>]) -> Result<Connection> {
        let socket = match socket::connect(&self.state, &self.turn, streams) {
            Ok(socket) => socket,
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && Lease::is_held(&self.state, &self.turn) =>
            {
                let cause = format!("turn {} has no socket to be joined by", self.turn);
                return Err(Error::new(Code::StateFailed, cause).fix(
                    "if it is only starting, try again; a turn of an earlier release has none",
                ));
            }
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound
                        | io::ErrorKind::ConnectionRefused
                        | io::ErrorKind::BrokenPipe
                ) =>
            {
                return Err(turn_has_ended());
            }
            failed => failed.context(Code::StateFailed, || {
                format!("cannot join turn {}", self.turn)
            })?,
        };
        let connection = Connection {
            socket: BufReader::new(socket),
            tell: self.tell,
        };
        connection.send(ask)?;
        Ok(connection)
    }

    /// Also returns its stdin, stdout and stderr.
    pub fn exec(&self, exec: Exec) -> Result<(Command, [UnixStream; 3])> {
        let (connection, streams) = self.ask(&Ask::Exec(exec))?;
        Ok((connection.into_command()?, streams))
    }

    /// As `exec`, with sockets whose other ends the caller has given away.
    pub fn exec_on(&self, exec: Exec, streams: [UnixStream; 3]) -> Result<Command> {
        self.ask_with(&Ask::Exec(exec), &streams.each_ref().map(AsFd::as_fd))?
            .into_command()
    }

    /// A connection to a port of the turn, for one who listens on `host_port`.
    pub fn connect(&self, port: u16, host_port: u16) -> Result<UnixStream> {
        let (mut connection, [stream]) = self.ask(&Ask::Connect { port, host_port })?;
        connection.done()?;
        Ok(stream)
    }

    /// `work` gets a stream that speaks `wire::files`, what is left of the turn's disk, and its limit.
    pub fn with_files<T>(
        &self,
        work: impl FnOnce(&mut UnixStream, u64, u64) -> Result<T>,
    ) -> Result<T> {
        let (mut connection, [mut files]) = self.ask(&Ask::Files)?;
        match connection.answer()? {
            Answer::Files { room, limit } => work(&mut files, room, limit),
            _ => Err(unexpected()),
        }
    }

    /// Returns the host's port.
    pub fn publish(&self, Publish { port, host_port }: Publish) -> Result<u16> {
        match self
            .ask::<0>(&Ask::Publish { port, host_port })?
            .0
            .answer()?
        {
            Answer::Published { host_port } => Ok(host_port),
            _ => Err(unexpected()),
        }
    }

    pub fn allow(&self, widening: Widening) -> Result<()> {
        self.ask::<0>(&Ask::Allow(widening))?.0.done()
    }

    /// `None` if it has changed nothing.
    pub fn changes(&self, to_apply: bool) -> Result<Option<(Pending, Changes)>> {
        let (mut connection, []) = self.ask(&Ask::Changes { to_apply })?;
        let Answer::Changes { dir } = connection.answer()? else {
            return Err(unexpected());
        };
        let pending = Pending::of_running_turn(Path::new(&dir), &self.turn)?;
        Ok(pending.map(|pending| (pending, Changes(connection))))
    }

    /// Returns as soon as the runner has heard.
    pub fn ask_to_stop(&self) -> Result<()> {
        self.ask::<0>(&Ask::Stop)?.0.done()
    }
}

impl Command {
    pub fn steering(&self) -> Result<Steering> {
        let socket = self
            .connection
            .socket
            .get_ref()
            .try_clone()
            .context(Code::StateFailed, || "cannot make a socket")?;
        Ok(Steering(Arc::new(Mutex::new(socket))))
    }

    /// Returns once it has ended and its output has been taken.
    pub fn wait(mut self) -> Result<Ending> {
        match self.connection.answer()? {
            Answer::Ended(ending) => Ok(ending),
            _ => Err(unexpected()),
        }
    }

    /// As `wait`, holding no thread. It may be called once.
    pub async fn ended(&mut self) -> Result<Ending> {
        match self.connection.last_answer().await? {
            Answer::Ended(ending) => Ok(ending),
            _ => Err(unexpected()),
        }
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        // A `Steering` may still hold the socket open.
        let socket = self.connection.socket.get_ref();
        let _ = socket.shutdown(std::net::Shutdown::Both);
    }
}

impl Steering {
    /// A command that has ended is no error.
    pub fn send(&self, control: Control) {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = socket.write_all(&as_line(&Ask::Steer(control)));
    }
}

impl Changes {
    /// Returns once the turn no longer counts what was applied among its changes.
    pub fn note_applied(mut self) -> Result<()> {
        self.0.send(&Ask::Applied)?;
        self.0.done()
    }
}
