//! The side of one who joins a turn. Each call blocks, and has a connection of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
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
pub struct Command(Connection);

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
            match serde_json::from_slice(&line).map_err(|_| unexpected())? {
                Answer::Notice(notice) => (self.tell)(&notice),
                Answer::Failed(error) => return Err(error),
                answer => return Ok(answer),
            }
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
        let socket = match socket::connect(&self.state, &self.turn, &theirs) {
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
        Ok((connection, ours.try_into().map_err(|_| unexpected())?))
    }

    /// Also returns its stdin, stdout and stderr.
    pub fn exec(&self, exec: Exec) -> Result<(Command, [UnixStream; 3])> {
        let (mut connection, streams) = self.ask(&Ask::Exec(exec))?;
        connection.done()?;
        Ok((Command(connection), streams))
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
            .0
            .socket
            .get_ref()
            .try_clone()
            .context(Code::StateFailed, || "cannot make a socket")?;
        Ok(Steering(Arc::new(Mutex::new(socket))))
    }

    /// Returns once it has ended and its output has been taken.
    pub fn wait(mut self) -> Result<Ending> {
        match self.0.answer()? {
            Answer::Ended(ending) => Ok(ending),
            _ => Err(unexpected()),
        }
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        // A `Steering` may still hold the socket open.
        let _ = self.0.socket.get_ref().shutdown(std::net::Shutdown::Both);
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
