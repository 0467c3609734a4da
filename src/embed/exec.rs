//! A command for a [`Sandbox`](super::Sandbox), and what becomes of it.

use std::ffi::OsString;
use std::fmt;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::Error;
use crate::app::joining;
use crate::error::{Code, Context};
use crate::policy::{Variable, parse_timeout};
use crate::sandbox::Control;
use crate::turn::join::{Client, Cut, JoinedCommand, Steering};

/// Of each of a command's two outputs. The command isn't trusted, and memory is the caller's.
const MAX_OUTPUT: u64 = 64 << 20;

/// A command that has yet to start.
#[derive(Clone, Default)]
#[must_use]
pub struct Exec {
    words: Vec<OsString>,
    env: Vec<OsString>,
    cwd: Option<String>,
    timeout: Option<Duration>,
    input: Vec<u8>,
}

impl Exec {
    /// A program of the image, with its arguments.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            words: words.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Starts it in this directory, by its path from the workspace.
    pub fn cwd(self, dir: &str) -> Self {
        Self {
            cwd: Some(dir.into()),
            ..self
        }
    }

    /// Sets a variable. One that holds a provider's key is refused.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env
            .push(OsString::from_iter([name.into(), "=".into(), value.into()]));
        self
    }

    /// Kills it, and all that it started, after this long.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            timeout: Some(limit),
            ..self
        }
    }

    /// Gives it these bytes on stdin, before anything that is written to [`Child::stdin`].
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            input: bytes.into(),
            ..self
        }
    }

    pub(super) fn start(self, client: &Client) -> crate::error::Result<Child> {
        if self.words.is_empty() {
            return Err(crate::error::Error::usage(
                "there is nothing to run",
                "give a command",
            ));
        }
        let variables = self
            .env
            .iter()
            .map(|text| Variable::parse(text))
            .collect::<Result<_, _>>()?;
        let mut exec = joining::command(&client.state, self.words, variables)?;
        exec.cwd = self.cwd;
        if let Some(limit) = self.timeout {
            exec.timeout_ms = parse_timeout(&format!("{}ms", limit.as_millis().max(1)))?;
        }
        let (command, [stdin, stdout, stderr]) = client.exec(exec)?;
        Ok(Child {
            steering: command.steering()?,
            command,
            input: self.input,
            stdin: Some(stdin),
            stdout: Some(stdout),
            stderr: Some(stderr),
        })
    }
}

/// A command that runs. Dropping it kills the command.
#[must_use = "dropping it kills the command"]
pub struct Child {
    command: JoinedCommand,
    steering: Steering,
    /// Until stdin is taken, or the command is waited for.
    input: Vec<u8>,
    stdin: Option<UnixStream>,
    stdout: Option<UnixStream>,
    stderr: Option<UnixStream>,
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exit {
    /// As `agentnode exec` would exit: the command's own, or 124 after a limit.
    pub status: u8,
    /// Whether its own timeout ended it.
    pub timed_out: bool,
}

/// How a command ended, and what it wrote. The bytes are the command's, and not to be trusted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finished {
    /// As in [`Exit`].
    pub status: u8,
    /// As in [`Exit`].
    pub timed_out: bool,
    /// Up to 64 MiB of it.
    pub stdout: Vec<u8>,
    /// Up to 64 MiB of it.
    pub stderr: Vec<u8>,
    /// Whether either was longer, and lost its end.
    pub is_cut: bool,
}

impl Child {
    /// The first call gives its stdin, which ends when that is dropped.
    pub fn stdin(&mut self) -> Option<impl Write + Send + use<>> {
        let mut stdin = self.stdin.take()?;
        // If it has stopped reading, the caller's own writes say so.
        let _ = stdin.write_all(&std::mem::take(&mut self.input));
        Some(stdin)
    }

    /// The first call gives its stdout. Until that is read or dropped, the command may wait for it.
    pub fn stdout(&mut self) -> Option<impl Read + Send + use<>> {
        self.stdout.take()
    }

    /// The same, for its stderr.
    pub fn stderr(&mut self) -> Option<impl Read + Send + use<>> {
        self.stderr.take()
    }

    /// Kills it, and what it started.
    pub fn kill(&self) {
        self.steering.send(Control::Kill);
    }

    /// Waits for its end. Output that nobody has taken is dropped.
    pub fn wait(self) -> Result<Exit, Error> {
        let Finished {
            status, timed_out, ..
        } = self.finish(0)?;
        Ok(Exit { status, timed_out })
    }

    pub(super) fn output(self) -> Result<Finished, Error> {
        self.finish(MAX_OUTPUT)
    }

    fn finish(self, kept: u64) -> Result<Finished, Error> {
        let Self {
            command,
            input,
            stdin,
            stdout,
            stderr,
            ..
        } = self;
        std::thread::scope(|scope| {
            // A command need not read its input.
            scope.spawn(move || stdin.map(|mut stdin| stdin.write_all(&input)));
            let readers =
                [stdout, stderr].map(|stream| scope.spawn(move || read_up_to(stream, kept)));
            let ending = command.wait().map_err(Error)?;
            let [stdout, stderr] = readers.map(|reader| {
                let read = reader
                    .join()
                    .unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
                read.context(Code::OutputFailed, || "cannot read the command's output")
                    .map_err(Error)
            });
            let ((stdout, lost_out), (stderr, lost_err)) = (stdout?, stderr?);
            Ok(Finished {
                status: ending.exit_status(),
                timed_out: ending.cut == Some(Cut::Timeout),
                stdout,
                stderr,
                is_cut: lost_out + lost_err > 0,
            })
        })
    }
}

/// Also returns how much came after that.
fn read_up_to(stream: Option<UnixStream>, limit: u64) -> io::Result<(Vec<u8>, u64)> {
    let mut bytes = Vec::new();
    let Some(mut stream) = stream else {
        return Ok((bytes, 0));
    };
    (&mut stream).take(limit).read_to_end(&mut bytes)?;
    Ok((bytes, io::copy(&mut stream, &mut io::sink())?))
}

/// The words and the variables are left out.
impl fmt::Debug for Exec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Exec")
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Child").finish_non_exhaustive()
    }
}
