//! The turn's commands: the main one, whose end is the turn's, and those that joined it.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::command::Running;
use crate::processes::EVERY_OTHER;
use crate::sys::{self, Reaped};
use crate::wire::frame::{STDIN, StreamId};

pub struct Commands {
    /// An idle turn has none.
    main: Option<Running>,
    /// By the stream of its progress.
    joined: BTreeMap<StreamId, Running>,
    /// The turn's, once it is ending.
    status: Option<u8>,
}

#[derive(Default)]
pub struct Endings {
    pub joined: Vec<(StreamId, u8)>,
    /// The turn's status, once no process is left that could still change a file.
    pub turn: Option<u8>,
}

impl Commands {
    pub fn new(main: Option<Running>) -> Self {
        Self {
            main,
            joined: BTreeMap::new(),
            status: None,
        }
    }

    pub fn is_ending(&self) -> bool {
        self.status.is_some()
    }

    pub fn join(&mut self, stream: StreamId, command: Running) {
        self.joined.insert(stream, command);
    }

    pub fn main(&self) -> Option<&Running> {
        self.main.as_ref()
    }

    pub fn joined(&self, stream: StreamId) -> Option<&Running> {
        self.joined.get(&stream)
    }

    /// In an idle turn it asks every process to end. A shell on a terminal heeds only the hang-up.
    pub fn signal(&mut self, number: i32) {
        match &self.main {
            Some(main) => main.signal(number),
            None if [sys::SIGUSR1, sys::SIGUSR2].contains(&number) => {}
            None => {
                self.status = Some(0);
                sys::signal(EVERY_OTHER, sys::SIGTERM);
                for command in self
                    .joined
                    .values()
                    .filter(|command| command.has_terminal())
                {
                    command.signal(sys::SIGHUP);
                }
            }
        }
    }

    pub fn kill_all(&mut self) {
        if self.main.is_none() {
            self.status = Some(0);
        }
        sys::signal(EVERY_OTHER, sys::SIGKILL);
    }

    pub fn note_input(&mut self, stream: StreamId, keys: &[u8]) {
        let command = match stream {
            STDIN => self.main.as_mut(),
            _ => self.joined.get_mut(&stream.wrapping_sub(1)),
        };
        if let Some(command) = command {
            command.note_input(keys);
        }
    }

    pub fn resume_those_due(&mut self) {
        for command in self.main.iter_mut().chain(self.joined.values_mut()) {
            command.resume_if_due();
        }
    }

    pub fn reap(&mut self) -> Endings {
        let mut endings = Endings::default();
        loop {
            let (pid, status) = match sys::reap() {
                Reaped::Child { pid, raw_status } => (pid, as_in_a_shell(raw_status)),
                Reaped::NoneEnded => return endings,
                Reaped::NoneLeft => {
                    endings.turn = self.status;
                    return endings;
                }
            };
            if self.main.as_ref().is_some_and(|main| main.pid == pid) && self.status.is_none() {
                self.status = Some(status);
                self.kill_all();
            }
            for (stream, _) in self.joined.extract_if(.., |_, command| command.pid == pid) {
                endings.joined.push((stream, status));
            }
        }
    }
}

pub fn as_in_a_shell(raw_status: i32) -> u8 {
    let status = ExitStatus::from_raw(raw_status);
    status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8
}
