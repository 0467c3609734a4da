//! The guest's one loop: the wire, the command and every stream, on a single thread.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpListener};
use std::time::{Duration, Instant};

use crate::channel::{Channel, Direction, Outbox, is_transient};
use crate::command::{Running, Stdio};
use crate::disk::DiskWatch;
use crate::dns::NameServer;
use crate::freezer::Frozen;
use crate::sys::{self, PollFd};
use crate::wire::codec::Codec;
use crate::wire::frame::{self, Decoder, Frame, MAX_CONNECTIONS, MAX_DATA, StreamId};
use crate::wire::message::{FROZEN_AFTER_SECONDS, GuestMessage, HostMessage, SPARE_WAITS_SECONDS};
use crate::{files, surroundings};

/// A host that has not said hello by now is gone, even if the engine has not closed the pipe.
const GREETED_WITHIN: Duration = Duration::from_secs(20);
/// After its hello, a silent host may be a laptop that was closed for the weekend.
const LONGEST_PAUSE: Duration = Duration::from_secs(4 * 24 * 3600);
const HEARTBEAT: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(100);
const WINDOW_POOL: u32 = 2 << 20;
/// Room for the longest command line that Linux can start.
const MAX_HOST_MESSAGE: usize = 8 << 20;

struct Supervisor {
    outbox: Outbox,
    channels: BTreeMap<StreamId, Channel>,
    listeners: Vec<TcpListener>,
    names: NameServer,
    next_connection: StreamId,
    command: Option<Running>,
    disk: Option<DiskWatch>,
    /// The most that the command may have, and when they were last counted.
    process_limit: Option<(u32, Instant)>,
    disk_limit: u64,
    lingers_for: Duration,
    holds_files_for: Duration,
    is_greeted: bool,
    frozen: Option<Frozen>,
}

/// Returns when the wire closes, with how long to wait for another runner. When the guest exits, the kernel kills
/// every other process in the container.
pub fn run(mut input: File, mut output: File, is_spare: bool) -> io::Result<Duration> {
    // Outside a container of its own, ending "every other process" would end the user's.
    if std::process::id() != 1 {
        return Err(io::Error::other(
            "the guest must be the container's first process",
        ));
    }
    sys::become_non_dumpable()?;
    sys::forbid_core_dumps();
    sys::raise_descriptor_limit(8 * MAX_CONNECTIONS as u64);
    let mut child_exits = sys::child_exits()?;
    for pipe in [&input, &output] {
        sys::set_nonblocking(pipe)?;
        sys::enlarge_pipe(pipe);
    }

    let mut guest = Supervisor {
        outbox: Outbox {
            bytes: Vec::new(),
            window_pool: WINDOW_POOL,
        },
        channels: BTreeMap::new(),
        listeners: Vec::new(),
        names: NameServer::start()?,
        next_connection: frame::FIRST_CONNECTION,
        command: None,
        disk: None,
        process_limit: None,
        disk_limit: u64::MAX,
        lingers_for: Duration::ZERO,
        holds_files_for: Duration::ZERO,
        is_greeted: false,
        frozen: None,
    };
    let mut decoder = Decoder::new(MAX_HOST_MESSAGE);
    let mut scratch = vec![0; MAX_DATA];
    let mut last_heard = Instant::now();
    let mut last_beat = Instant::now();
    let mut round = 0;
    if is_spare {
        let is_wanted_within = |time| {
            let mut wire = [PollFd::new(&input, sys::READABLE)];
            sys::poll(&mut wire, time).is_err() || wire[0].is_ready()
        };
        crate::warm::read_ahead(|| is_wanted_within(Duration::ZERO));
        is_wanted_within(Duration::from_secs(SPARE_WAITS_SECONDS));
    }
    loop {
        let unsent = if guest.outbox.bytes.is_empty() {
            0
        } else {
            sys::WRITABLE
        };
        let mut fds = vec![
            PollFd::new(&input, sys::READABLE),
            PollFd::new(&child_exits, sys::READABLE),
            PollFd::new(&output, unsent),
            PollFd::new(
                &guest.names.socket,
                if guest.names.has_room() {
                    sys::READABLE
                } else {
                    0
                },
            ),
        ];
        guest.add_interests(&mut fds);
        sys::poll(&mut fds, TICK)?;

        round += 1;
        guest.serve_ready(&fds[4..], round, &mut scratch)?;
        if fds[3].is_ready() {
            for question in guest.names.receive().iter() {
                guest.say(question);
            }
        }
        if fds[0].is_ready() {
            match input.read(&mut scratch) {
                Ok(count) if count > 0 => decoder.push(&scratch[..count]),
                Err(error) if is_transient(&error) => {}
                _ => {
                    std::thread::sleep(guest.lingers_for);
                    return Ok(guest.holds_files_for);
                }
            }
            last_heard = Instant::now();
            if let Some(frozen) = guest.frozen.take() {
                frozen.thaw();
            }
            while let Some(frame) = decoder.next_frame()? {
                guest.receive(frame)?;
            }
        } else {
            guest.bear_silence(last_heard.elapsed())?;
        }
        if fds[1].is_ready() {
            let _ = child_exits.read(&mut scratch);
            guest.reap();
        }
        if let Some(bytes) = guest.disk.as_ref().and_then(DiskWatch::news) {
            guest.report_disk(bytes);
        }
        guest.count_processes();
        if last_beat.elapsed() > HEARTBEAT {
            guest.say(&GuestMessage::Heartbeat);
            last_beat = Instant::now();
        }
        if let Some(command) = &mut guest.command {
            command.resume_if_due();
        }
        guest
            .channels
            .retain(|_, channel| !channel.finish(&mut guest.outbox));
        if !guest.outbox.bytes.is_empty() {
            match output.write(&guest.outbox.bytes) {
                Ok(count) => drop(guest.outbox.bytes.drain(..count)),
                Err(error) if is_transient(&error) => {}
                Err(_) => return Ok(guest.holds_files_for),
            }
        }
    }
}

impl Supervisor {
    fn say(&mut self, message: &GuestMessage) {
        self.outbox.queue(Frame::Message(&message.to_bytes()));
    }

    fn bear_silence(&mut self, silence: Duration) -> io::Result<()> {
        if silence
            > if self.is_greeted {
                LONGEST_PAUSE
            } else {
                GREETED_WITHIN
            }
        {
            return Err(io::Error::other("the runner was silent for too long"));
        }
        if self.command.is_some() && silence > Duration::from_secs(FROZEN_AFTER_SECONDS) {
            self.frozen.get_or_insert_with(Frozen::freeze).hold();
        }
        Ok(())
    }

    fn report_disk(&mut self, bytes: u64) {
        self.say(&GuestMessage::DiskUsed { bytes });
        // A command that keeps waking itself must not fill the disk while the host can't answer.
        if bytes > self.disk_limit
            && self.frozen.is_some()
            && let Some(command) = &self.command
        {
            command.kill_all();
        }
    }

    fn can_accept(&self) -> bool {
        self.channels.len() < MAX_CONNECTIONS + frame::FILES as usize
    }

    fn add_interests(&self, fds: &mut Vec<PollFd>) {
        let accept = if self.can_accept() { sys::READABLE } else { 0 };
        fds.extend(
            self.channels
                .values()
                .map(|channel| channel.interest(&self.outbox)),
        );
        fds.extend(
            self.listeners
                .iter()
                .map(|listener| PollFd::new(listener, accept)),
        );
    }

    fn serve_ready(&mut self, fds: &[PollFd], round: usize, scratch: &mut [u8]) -> io::Result<()> {
        let (channel_fds, listener_fds) = fds.split_at(self.channels.len());
        let channels = self.channels.values_mut().zip(channel_fds);
        let mut ready: Vec<_> = channels.filter(|(_, fd)| fd.is_ready()).collect();
        // The outbox may fill part-way, so a different channel goes first each round.
        let first = round.checked_rem(ready.len()).unwrap_or(0);
        ready.rotate_left(first);
        for (channel, _) in ready {
            channel.pump(scratch, &mut self.outbox);
        }

        for (index, _) in listener_fds
            .iter()
            .enumerate()
            .filter(|(_, fd)| fd.is_ready())
        {
            self.accept(index)?;
        }
        Ok(())
    }

    fn accept(&mut self, listener: usize) -> io::Result<()> {
        while self.can_accept()
            && let Ok((socket, _)) = self.listeners[listener].accept()
        {
            let Ok(SocketAddr::V4(address)) = socket.local_addr() else {
                continue;
            };
            let _ = socket.set_nodelay(true);
            let id = self.next_connection;
            self.next_connection += 1;
            self.channels
                .insert(id, Channel::new(id, socket, Direction::Both)?);
            self.outbox.queue(Frame::Open(id, address));
        }
        Ok(())
    }

    fn receive(&mut self, frame: Frame<'_>) -> io::Result<()> {
        if let (Frame::Data(frame::STDIN, keys), Some(command)) = (frame, &mut self.command) {
            command.note_input(keys);
        }
        match frame {
            Frame::Message(mut bytes) => self.obey(HostMessage::decode(&mut bytes)?),
            Frame::Open(..) => Ok(()),
            Frame::Data(id, _) | Frame::Credit(id, _) | Frame::End(id) | Frame::Close(id) => {
                match self.channels.get_mut(&id) {
                    Some(channel) => channel.receive(frame, &mut self.outbox),
                    None => Ok(()),
                }
            }
        }
    }

    fn obey(&mut self, message: HostMessage) -> io::Result<()> {
        match (message, &self.command) {
            (HostMessage::Hello { has_tree }, _) => {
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
            }
            (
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
                },
                None,
            ) => {
                self.process_limit = process_limit.map(|most| (most, Instant::now()));
                for address in listen {
                    self.listen(address)?;
                }
                self.disk_limit = disk_limit;
                self.disk = Some(DiskWatch::start(disk_limit)?);
                let (stdio, channels) = Stdio::open(terminal, stderr_on_terminal)?;
                let started =
                    Running::start(&argv, &env, &inherited, &path_prefix, &workdir, stdio);
                let report = match started {
                    Ok(command) => {
                        self.command = Some(command);
                        GuestMessage::Started
                    }
                    Err(error) => GuestMessage::NotStarted {
                        found: error.kind() != io::ErrorKind::NotFound,
                        reason: error.to_string(),
                    },
                };
                self.say(&report);
                for channel in channels {
                    self.adopt(channel);
                }
            }
            (HostMessage::Answer { id, found }, _) => {
                for (address, port) in found
                    .iter()
                    .flat_map(|(address, ports)| ports.iter().map(|port| (*address, *port)))
                {
                    // It fails if the command listens on that port of every address, and so would answer itself.
                    let _ = self.listen(SocketAddrV4::new(address, port));
                }
                self.names.answer(id, found.map(|(address, _)| address));
            }
            (HostMessage::Linger { milliseconds }, None) => {
                self.lingers_for = Duration::from_millis(milliseconds.into());
                self.say(&GuestMessage::Lingering);
            }
            (HostMessage::HoldFiles { seconds }, _) => {
                self.holds_files_for = Duration::from_secs(seconds.into())
            }
            (HostMessage::Signal { number }, Some(command)) => command.signal(number.into()),
            (HostMessage::Resize { size }, Some(command)) => command.resize(size),
            (HostMessage::Kill, Some(command)) => command.kill_all(),
            _ => {}
        }
        Ok(())
    }

    fn adopt(&mut self, channel: Channel) {
        self.channels
            .insert(channel.id(), channel.widened(&mut self.outbox));
    }

    fn listen(&mut self, address: SocketAddrV4) -> io::Result<()> {
        let listener = TcpListener::bind(address)
            .map_err(|error| io::Error::other(format!("cannot listen on {address}: {error}")))?;
        listener.set_nonblocking(true)?;
        sys::deepen_backlog(&listener);
        self.listeners.push(listener);
        Ok(())
    }

    fn count_processes(&mut self) {
        let Some(((most, counted), command)) =
            self.process_limit.as_mut().zip(self.command.as_ref())
        else {
            return;
        };
        if counted.elapsed() < TICK {
            return;
        }
        *counted = Instant::now();
        if surroundings::processes() > *most {
            // A fork bomb doubles while the host is asked.
            command.kill_all();
            self.process_limit = None;
            self.say(&GuestMessage::TooManyProcesses);
        }
    }

    fn reap(&mut self) {
        if let Some(status) = self.command.as_mut().and_then(Running::reap) {
            self.command = None;
            self.disk = None;
            let peak_memory = surroundings::peak_memory();
            let oom_kills = surroundings::oom_kills();
            self.say(&GuestMessage::Exited {
                status,
                peak_memory,
                oom_kills,
            });
        }
    }
}
