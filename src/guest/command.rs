//! Starts one command, and signals it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::channel::{Channel, Direction};
use crate::wire::frame::{FIRST_OF_HOST, StreamId};
use crate::wire::message::{AGENT_PROGRAMS, HOME, NO_DIRECTORY};
use crate::{inherited, surroundings, sys};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Ctrl-Z, plain and in the two extended keyboard protocols.
const SUSPEND_KEYS: [&[u8]; 3] = [b"\x1a", b"\x1b[122;5u", b"\x1b[27;5;122~"];
const RESUME_AFTER: Duration = Duration::from_millis(500);

/// `HostMessage::Start` and `Exec` describe the fields.
pub struct Program {
    pub argv: Vec<Vec<u8>>,
    pub env: Vec<(Vec<u8>, Vec<u8>)>,
    pub inherited: Vec<(String, String)>,
    pub path_prefix: Vec<u8>,
    pub workdir: String,
    pub keeps_orphans: bool,
    pub user: Option<(u32, u32)>,
}

pub struct Running {
    pub pid: i32,
    terminal: Option<File>,
    has_keeper: bool,
    resume_at: Option<Instant>,
}

/// The command's three descriptors, and our ends of them.
pub struct Stdio {
    theirs: [File; 3],
    terminal: Option<File>,
}

impl Stdio {
    pub fn open(
        [stdin, stdout, stderr]: [StreamId; 3],
        terminal_size: Option<(u16, u16)>,
        stderr_on_terminal: bool,
    ) -> io::Result<(Self, Vec<Channel>)> {
        let mut ours = Vec::new();
        let Some(size) = terminal_size else {
            let stdin = pipe(stdin, Direction::FromHost, &mut ours);
            let [stdout, stderr] =
                [stdout, stderr].map(|id| pipe(id, Direction::ToHost, &mut ours));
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
            stdin,
            terminal.try_clone()?,
            Direction::FromHost,
        )?);
        ours.push(Channel::new(
            stdout,
            terminal.try_clone()?,
            Direction::ToHost,
        )?);
        // Opened either way, so that the host always sees this stream end.
        let piped_stderr = pipe(stderr, Direction::ToHost, &mut ours)?;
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

fn pipe(id: StreamId, direction: Direction, ours: &mut Vec<Channel>) -> io::Result<File> {
    let (reader, writer) = io::pipe()?;
    // The kernel gives a user only so much for pipes, which hundreds of joined commands would use up.
    if id < FIRST_OF_HOST {
        sys::enlarge_pipe(&reader);
    }
    let theirs: std::os::fd::OwnedFd = if direction == Direction::FromHost {
        ours.push(Channel::new(id, writer, Direction::FromHost)?);
        reader.into()
    } else {
        ours.push(Channel::new(id, reader, Direction::ToHost)?);
        writer.into()
    };
    Ok(theirs.into())
}

impl Running {
    /// `wire` has the guest's own descriptors, which no command may get at.
    pub fn start(program: &Program, stdio: Stdio, wire: [RawFd; 2]) -> io::Result<Self> {
        let Program {
            argv,
            env,
            inherited,
            path_prefix,
            workdir,
            ..
        } = program;
        let (name, arguments) = argv.split_first().ok_or(io::ErrorKind::NotFound)?;
        let name = OsStr::from_bytes(name);
        let search = search_path(env, path_prefix);

        if !Path::new(workdir).is_dir() {
            return Err(io::Error::other(format!(
                "{NO_DIRECTORY} {workdir} to start it in"
            )));
        }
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
        match program.user {
            Some(ids) if surroundings::has_one_user() => {
                sys::rename_user_on_exec(&mut command, ids)
            }
            Some((user, group)) => _ = command.uid(user).gid(group),
            None => {}
        }
        sys::detach_on_exec(
            &mut command,
            stdio.terminal.is_some(),
            wire,
            program.keeps_orphans,
        );
        let pid = command.spawn()?.id() as i32;
        Ok(Self {
            pid,
            terminal: stdio.terminal,
            has_keeper: program.keeps_orphans,
            resume_at: None,
        })
    }

    /// As from a terminal, a signal that ends programs reaches the whole process group.
    pub fn signal(&self, number: i32) {
        let alone = [sys::SIGUSR1, sys::SIGUSR2].contains(&number) && !self.has_keeper;
        sys::signal(if alone { self.pid } else { -self.pid }, number);
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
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
}

pub fn find_on_path(program: &str) -> io::Result<PathBuf> {
    locate(program.as_ref(), &search_path(&[], b""), "/")
}

/// Unless `PATH` was granted, it ends with the place where `pip install` puts programs. After that come those of
/// an agent that was brought in.
fn search_path(env: &[(Vec<u8>, Vec<u8>)], prefix: &[u8]) -> OsString {
    let mut search = OsStr::from_bytes(prefix).to_owned();
    match env.iter().rfind(|(key, _)| key == b"PATH") {
        Some((_, granted)) => search.push(OsStr::from_bytes(granted)),
        None => {
            search.push(std::env::var_os("PATH").unwrap_or(DEFAULT_PATH.into()));
            search.push(format!(":{HOME}/.local/bin"));
        }
    }
    if Path::new(AGENT_PROGRAMS).is_dir() {
        search.push(format!(":{AGENT_PROGRAMS}"));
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
