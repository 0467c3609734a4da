//! The guest's one loop: the wire, the commands and every stream, on a single thread.
//!
//! It trusts the host, and decides nothing. Start reading at [`run`]; `orders.rs` carries out the host's messages.

mod orders;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, SocketAddrV4, TcpListener};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use crate::channel::{Channel, Direction, Outbox, is_transient};
use crate::commands::Commands;
use crate::dialler::Dialler;
use crate::disk::DiskWatch;
use crate::dns::NameServer;
use crate::freezer::Frozen;
use crate::surroundings;
use crate::sys::{self, PollFd};
use crate::wire::codec::Codec;
use crate::wire::frame::{self, Decoder, Frame, MAX_CONNECTIONS, MAX_DATA, StreamId};
use crate::wire::message::{
    FROZEN_AFTER_SECONDS, GuestMessage, HostMessage, Progress, SPARE_WAITS_SECONDS,
};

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
    /// From the turn's start until no process of it is left.
    commands: Option<Commands>,
    dialler: Dialler,
    wire: [RawFd; 2],
    disk: Option<DiskWatch>,
    /// The most that the command may have, and when they were last counted.
    process_limit: Option<(u32, Instant)>,
    disk_limit: u64,
    lingers_for: Duration,
    holds_files_for: Duration,
    is_greeted: bool,
    frozen: Option<Frozen>,
    /// For as long as this stream of files is open.
    held_for: Option<(StreamId, Frozen)>,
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
    sys::raise_descriptor_limit(sys::MAX_DESCRIPTORS as u64);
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
        commands: None,
        dialler: Dialler::default(),
        wire: [input.as_raw_fd(), output.as_raw_fd()],
        disk: None,
        process_limit: None,
        disk_limit: u64::MAX,
        lingers_for: Duration::ZERO,
        holds_files_for: Duration::ZERO,
        is_greeted: false,
        frozen: None,
        held_for: None,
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
        sys::poll(
            &mut fds,
            if guest.dialler.is_waiting() {
                TICK / 10
            } else {
                TICK
            },
        )?;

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
        guest.answer_dials();
        // An idle turn may have no process whose end would wake us.
        if fds[1].is_ready() || guest.commands.as_ref().is_some_and(Commands::is_ending) {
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
        if let Some(commands) = &mut guest.commands {
            commands.resume_those_due();
        }
        guest
            .channels
            .retain(|_, channel| !channel.finish(&mut guest.outbox));
        if let Some((_, held)) = guest
            .held_for
            .take_if(|(stream, _)| !guest.channels.contains_key(stream))
        {
            held.thaw();
        }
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

    fn report(&mut self, stream: StreamId, progress: &Progress) {
        self.outbox.queue(Frame::Data(stream, &progress.to_bytes()));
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
        if self.commands.is_some() && silence > Duration::from_secs(FROZEN_AFTER_SECONDS) {
            self.frozen.get_or_insert_with(Frozen::freeze).hold();
        }
        Ok(())
    }

    fn report_disk(&mut self, bytes: u64) {
        self.say(&GuestMessage::DiskUsed { bytes });
        // A command that keeps waking itself must not fill the disk while the host can't answer.
        if bytes > self.disk_limit
            && self.frozen.is_some()
            && let Some(commands) = &mut self.commands
        {
            commands.kill_all();
        }
    }

    fn can_accept(&self) -> bool {
        let connections = self
            .channels
            .range(frame::FIRST_CONNECTION..frame::FIRST_OF_HOST);
        self.channels.len() < MAX_CONNECTIONS || connections.count() < MAX_CONNECTIONS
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
        let mut ready: Vec<_> = channels
            .filter(|(channel, fd)| fd.is_ready() || channel.is_overdue())
            .collect();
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
        if let (Frame::Data(stream, keys), Some(commands)) = (frame, &mut self.commands) {
            commands.note_input(stream, keys);
        }
        match frame {
            Frame::Message(mut bytes) => self.obey(HostMessage::decode(&mut bytes)?),
            Frame::Open(..) => Ok(()),
            Frame::Data(id, _) | Frame::Credit(id, _) | Frame::End(id) | Frame::Close(id) => {
                if let Frame::Close(_) = frame {
                    self.dialler.forget(id);
                }
                match self.channels.get_mut(&id) {
                    Some(channel) => channel.receive(frame, &mut self.outbox),
                    None => Ok(()),
                }
            }
        }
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
        let Some(((most, counted), commands)) =
            self.process_limit.as_mut().zip(self.commands.as_mut())
        else {
            return;
        };
        if counted.elapsed() < TICK {
            return;
        }
        *counted = Instant::now();
        if surroundings::processes() > *most {
            // A fork bomb doubles while the host is asked.
            commands.kill_all();
            self.process_limit = None;
            self.say(&GuestMessage::TooManyProcesses);
        }
    }

    fn reap(&mut self) {
        let endings = self
            .commands
            .as_mut()
            .map(Commands::reap)
            .unwrap_or_default();
        for (stream, status) in endings.joined {
            self.report(stream, &Progress::Exited { status });
            for (_, output) in self.channels.range_mut(stream + 2..=stream + 3) {
                output.end_soon();
            }
        }
        if let Some(status) = endings.turn {
            self.commands = None;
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
