//! Starts the command, signals it, and reaps it and all that it left running.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use crate::channel::{Channel, Direction};
use crate::inherited;
use crate::sys::{self, Reaped};
use crate::wire::frame::{STDERR, STDIN, STDOUT, StreamId};
use crate::wire::message::HOME;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const EVERY_OTHER_PROCESS: i32 = -1;
/// Ctrl-Z, plain and in the two extended keyboard protocols.
const SUSPEND_KEYS: [&[u8]; 3] = [b"\x1a", b"\x1b[122;5u", b"\x1b[27;5;122~"];
const RESUME_AFTER: Duration = Duration::from_millis(500);

pub struct Running {
    pid: i32,
    terminal: Option<File>,
    status: Option<u8>,
    resume_at: Option<Instant>,
}

/// The command's three descriptors, and our ends of them.
pub struct Stdio {
    theirs: [File; 3],
    terminal: Option<File>,
}

impl Stdio {
    pub fn open(
        terminal_size: Option<(u16, u16)>,
        stderr_on_terminal: bool,
    ) -> io::Result<(Self, Vec<Channel>)> {
        let mut ours = Vec::new();
        let Some(size) = terminal_size else {
            let [stdin, stdout, stderr] = [STDIN, STDOUT, STDERR].map(|id| pipe(id, &mut ours));
            return Ok((
                Self {
                    theirs: [stdin?, stdout?, stderr?],
                    terminal: None,
                },
                ours,
            ));
        };
        let (terminal, theirs) = sys::open_terminal(size)?;
        ours.push(Channel::new(
            STDIN,
            terminal.try_clone()?,
            Direction::FromHost,
        )?);
        ours.push(Channel::new(
            STDOUT,
            terminal.try_clone()?,
            Direction::ToHost,
        )?);
        // Opened either way, so that the host always sees this stream end.
        let piped_stderr = pipe(STDERR, &mut ours)?;
        let stderr = if stderr_on_terminal {
            theirs.try_clone()?
        } else {
            piped_stderr
        };
        Ok((
            Self {
                theirs: [theirs.try_clone()?, theirs, stderr],
                terminal: Some(terminal),
            },
            ours,
        ))
    }
}

fn pipe(id: StreamId, ours: &mut Vec<Channel>) -> io::Result<File> {
    let (reader, writer) = io::pipe()?;
    sys::enlarge_pipe(&reader);
    let theirs: std::os::fd::OwnedFd = if id == STDIN {
        ours.push(Channel::new(id, writer, Direction::FromHost)?);
        reader.into()
    } else {
        ours.push(Channel::new(id, reader, Direction::ToHost)?);
        writer.into()
    };
    Ok(theirs.into())
}

impl Running {
    pub fn start(
        argv: &[Vec<u8>],
        env: &[(Vec<u8>, Vec<u8>)],
        inherited: &[(String, String)],
        path_prefix: &[u8],
        workdir: &str,
        stdio: Stdio,
    ) -> io::Result<Self> {
        let (name, arguments) = argv.split_first().ok_or(io::ErrorKind::NotFound)?;
        let name = OsStr::from_bytes(name);
        let search = search_path(env, path_prefix);

        // The copy has no directory all of whose files were left out.
        std::fs::create_dir_all(workdir).map_err(|cause| {
            io::Error::other(format!("cannot make the directory {workdir}: {cause}"))
        })?;
        let mut command = Command::new(locate(name, &search, workdir)?);
        command
            .arg0(name)
            .args(arguments.iter().map(|argument| OsStr::from_bytes(argument)));
        for (name, _) in std::env::vars_os().filter(is_the_engines) {
            command.env_remove(name);
        }
        command.envs(
            inherited
                .iter()
                .map(|(name, value)| (name, inherited::fit(name, value))),
        );
        command.envs(
            env.iter()
                .map(|(key, value)| (OsStr::from_bytes(key), OsStr::from_bytes(value))),
        );
        command.env("PATH", search);
        let [stdin, stdout, stderr] = stdio.theirs;
        command
            .current_dir(workdir)
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr);
        sys::detach_on_exec(&mut command, stdio.terminal.is_some());
        let pid = command.spawn()?.id() as i32;
        Ok(Self {
            pid,
            terminal: stdio.terminal,
            status: None,
            resume_at: None,
        })
    }

    /// As from a terminal, a signal that ends programs reaches the whole process group.
    pub fn signal(&self, number: i32) {
        let alone = [sys::SIGUSR1, sys::SIGUSR2].contains(&number);
        sys::signal(if alone { self.pid } else { -self.pid }, number);
    }

    pub fn resize(&self, size: (u16, u16)) {
        if let Some(terminal) = &self.terminal {
            sys::resize_terminal(terminal, size);
        }
    }

    /// A program that suspends itself on Ctrl-Z would wait for ever, as there is no shell to type `fg` in.
    pub fn note_input(&mut self, keys: &[u8]) {
        if self.terminal.is_some()
            && SUSPEND_KEYS
                .iter()
                .any(|key| keys.windows(key.len()).any(|typed| typed == *key))
        {
            self.resume_at = Some(Instant::now() + RESUME_AFTER);
        }
    }

    pub fn resume_if_due(&mut self) {
        if self
            .resume_at
            .take_if(|due| *due <= Instant::now())
            .is_some()
        {
            self.signal(sys::SIGCONT);
        }
    }

    pub fn kill_all(&self) {
        sys::signal(EVERY_OTHER_PROCESS, sys::SIGKILL);
    }

    /// The command's status, once no process is left that could still change a file.
    pub fn reap(&mut self) -> Option<u8> {
        loop {
            match sys::reap() {
                Reaped::Child { pid, raw_status } if pid == self.pid => {
                    let status = ExitStatus::from_raw(raw_status);
                    self.status = status
                        .code()
                        .or(status.signal().map(|n| 128 + n))
                        .map(|s| s as u8);
                    self.kill_all();
                }
                Reaped::Child { .. } => {}
                Reaped::NoneEnded => return None,
                Reaped::NoneLeft => return self.status,
            }
        }
    }
}

/// Unless `PATH` was granted, it ends with the place where `pip install` puts programs.
fn search_path(env: &[(Vec<u8>, Vec<u8>)], prefix: &[u8]) -> OsString {
    let mut search = OsStr::from_bytes(prefix).to_owned();
    match env.iter().rfind(|(key, _)| key == b"PATH") {
        Some((_, granted)) => search.push(OsStr::from_bytes(granted)),
        None => {
            search.push(std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into()));
            search.push(format!(":{HOME}/.local/bin"));
        }
    }
    search
}

/// A cluster adds its API server's address to every container, and Podman these others.
fn is_the_engines((name, value): &(OsString, OsString)) -> bool {
    name.as_bytes().starts_with(b"KUBERNETES_")
        || (name.as_bytes().to_ascii_lowercase().ends_with(b"_proxy") && value.is_empty())
        || [("container", "podman"), ("TERM", "xterm")]
            .iter()
            .any(|known| name == known.0 && value == known.1)
}

/// Unlike `execvp`, this doesn't turn "not found" into "denied" when `PATH` has a closed directory.
fn locate(name: &OsStr, search: &OsStr, workdir: &str) -> io::Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let files = std::env::split_paths(search).map(|dir| Path::new(workdir).join(dir).join(name));
    let mut not_executable = None;
    for path in files {
        match path.metadata().ok().filter(|found| found.is_file()) {
            Some(file) if file.permissions().mode() & 0o111 != 0 => return Ok(path),
            Some(_) => drop(not_executable.get_or_insert(path)),
            None => {}
        }
    }
    not_executable.ok_or(io::ErrorKind::NotFound.into())
}
