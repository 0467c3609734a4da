//! Carries out the host's messages.

use std::io;
use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use super::Supervisor;
use crate::channel::{Channel, Direction};
use crate::command::{Program, Running, Stdio};
use crate::commands::Commands;
use crate::disk::DiskWatch;
use crate::freezer::Frozen;
use crate::wire::frame::{self, Frame, StreamId};
use crate::wire::message::{GuestMessage, HostMessage, Progress};
use crate::{files, processes, surroundings};

/// A reply must fit the window that a new stream has.
const MAX_REASON: usize = 1000;

impl Supervisor {
    pub(super) fn obey(&mut self, message: HostMessage) -> io::Result<()> {
        match message {
            HostMessage::Hello { has_tree } => self.greet(has_tree)?,
            HostMessage::Start {
                argv,
                env,
                inherited,
                path_prefix,
                workdir,
                listen,
                terminal,
                stderr_on_terminal,
                disk_limit,
                process_limit,
            } if self.commands.is_none() => {
                self.process_limit = process_limit.map(|most| (most, Instant::now()));
                for address in listen {
                    self.listen(address)?;
                }
                self.disk_limit = disk_limit;
                self.disk = Some(DiskWatch::start(disk_limit)?);
                let program = Program {
                    argv,
                    env,
                    inherited,
                    path_prefix,
                    workdir,
                    keeps_orphans: false,
                    user: None,
                };
                self.start(
                    &program,
                    Stdio::open(
                        [frame::STDIN, frame::STDOUT, frame::STDERR],
                        terminal,
                        stderr_on_terminal,
                    )?,
                );
            }
            HostMessage::Exec {
                stream,
                argv,
                env,
                inherited,
                path_prefix,
                workdir,
                terminal,
                stderr_on_terminal,
                keeps_orphans,
                user,
            } => {
                let program = Program {
                    argv,
                    env,
                    inherited,
                    path_prefix,
                    workdir,
                    keeps_orphans,
                    user,
                };
                let stdio = Stdio::open(
                    [stream + 1, stream + 2, stream + 3],
                    terminal,
                    stderr_on_terminal,
                );
                let joined = stdio.and_then(|stdio| self.join(stream, &program, stdio));
                self.report(stream, &progress_of(joined));
            }
            HostMessage::Answer { id, found } => {
                if let Some((address, ports)) = &found {
                    self.listen_where_free(
                        ports.iter().map(|port| SocketAddrV4::new(*address, *port)),
                    );
                }
                self.names.answer(id, found.map(|(address, _)| address));
            }
            HostMessage::Listen { addresses } => self.listen_where_free(addresses),
            HostMessage::Dial { stream, port } => self.dialler.add(stream, port),
            HostMessage::ServeFiles {
                stream,
                holds_still,
            } => self.serve_files(stream, holds_still)?,
            HostMessage::Linger { milliseconds } if self.commands.is_none() => {
                self.lingers_for = Duration::from_millis(milliseconds.into());
                self.say(&GuestMessage::Lingering);
            }
            HostMessage::HoldFiles { seconds } => {
                self.holds_files_for = Duration::from_secs(seconds.into())
            }
            message => {
                if let Some(commands) = &mut self.commands {
                    steer(commands, &message);
                }
            }
        }
        Ok(())
    }

    fn greet(&mut self, has_tree: bool) -> io::Result<()> {
        self.is_greeted = true;
        let tree = has_tree.then(files::survey_tree).and_then(Result::ok);
        self.say(&GuestMessage::Ready {
            interfaces: surroundings::interfaces_up()?,
            faults: surroundings::lacking(),
            tree,
            limits: surroundings::limits(),
        });
        self.adopt(Channel::new(
            frame::FILES,
            files::serve()?,
            Direction::Both,
        )?);
        Ok(())
    }

    fn start(&mut self, program: &Program, (stdio, channels): (Stdio, Vec<Channel>)) {
        let workdir = &program.workdir;
        // The copy has no directory all of whose files were left out.
        let started = match std::fs::create_dir_all(workdir) {
            Err(cause) => Err(io::Error::other(format!(
                "cannot make the directory {workdir}: {cause}"
            ))),
            Ok(()) if program.argv.is_empty() => Ok(None),
            Ok(()) => Running::start(program, stdio, self.wire).map(Some),
        };
        match started {
            Ok(main) => {
                self.commands = Some(Commands::new(main));
                self.say(&GuestMessage::Started);
            }
            Err(error) => self.say(&GuestMessage::NotStarted {
                found: error.kind() != io::ErrorKind::NotFound,
                reason: error.to_string(),
            }),
        }
        for channel in channels {
            self.adopt(channel);
        }
    }

    fn join(
        &mut self,
        stream: StreamId,
        program: &Program,
        (stdio, channels): (Stdio, Vec<Channel>),
    ) -> io::Result<u32> {
        let Some(commands) = self
            .commands
            .as_mut()
            .filter(|commands| !commands.is_ending())
        else {
            return Err(io::Error::other("the turn is ending"));
        };
        let command = Running::start(program, stdio, self.wire)?;
        let pid = command.pid as u32;
        commands.join(stream, command);
        for channel in channels {
            self.channels.insert(channel.id(), channel);
        }
        Ok(pid)
    }

    /// It fails if a command listens on that port of every address, and so would answer itself.
    fn listen_where_free(&mut self, addresses: impl IntoIterator<Item = SocketAddrV4>) {
        for address in addresses {
            let _ = self.listen(address);
        }
    }

    pub(super) fn answer_dials(&mut self) {
        while let Some((stream, answer)) = self.dialler.next_answer() {
            let channel =
                answer.and_then(|socket| Channel::new(stream + 1, socket, Direction::Both));
            let connected = channel.map(|channel| drop(self.channels.insert(stream + 1, channel)));
            self.report(stream, &progress_of(connected.map(|()| 0)));
        }
    }

    fn serve_files(&mut self, stream: StreamId, holds_still: bool) -> io::Result<()> {
        // The commands may have used up the limit on threads.
        let Ok(server) = files::serve() else {
            self.outbox.queue(Frame::Close(stream));
            return Ok(());
        };
        self.adopt(Channel::new(stream, server, Direction::Both)?);
        if holds_still {
            let held = self
                .held_for
                .take()
                .map_or_else(Frozen::freeze, |(_, held)| held);
            self.held_for = Some((stream, held));
        }
        Ok(())
    }
}

fn steer(commands: &mut Commands, message: &HostMessage) {
    match *message {
        HostMessage::Signal { number } => commands.signal(number.into()),
        HostMessage::Kill => commands.kill_all(),
        HostMessage::Resize { size } if let Some(main) = commands.main() => main.resize(size),
        HostMessage::SignalOne { stream, number }
            if let Some(command) = commands.joined(stream) =>
        {
            command.signal(number.into());
        }
        HostMessage::ResizeOne { stream, size } if let Some(command) = commands.joined(stream) => {
            command.resize(size)
        }
        HostMessage::KillOne { stream } if let Some(command) = commands.joined(stream) => {
            processes::kill_tree(command.pid)
        }
        _ => {}
    }
}

fn progress_of(started: io::Result<u32>) -> Progress {
    match started {
        Ok(pid) => Progress::Started { pid },
        Err(error) => Progress::NotStarted {
            found: error.kind() != io::ErrorKind::NotFound,
            reason: error.to_string().chars().take(MAX_REASON).collect(),
        },
    }
}
