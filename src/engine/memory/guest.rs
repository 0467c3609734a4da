//! The guest, and what a test's command can do.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use super::files::Files;
use super::streams::{Stream, Wire};
use crate::wire::codec::Codec;
use crate::wire::files::FileKind;
use crate::wire::frame::{self, Decoder, Frame};
use crate::wire::message::{GuestMessage, HostMessage};

const SIGKILL: u8 = 9;
const MAX_HOST_MESSAGE: usize = 8 << 20;

/// What a guest reports of its container.
#[derive(Clone, Default)]
pub struct Findings {
    pub interfaces: Vec<String>,
    pub faults: Vec<String>,
}

/// A command's view of its container.
pub struct Process {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The addresses that the guest was told to listen on.
    pub listening: Vec<SocketAddrV4>,
    files: Files,
    wire: Arc<Wire>,
    signals: mpsc::Receiver<u8>,
    answers: mpsc::Receiver<Option<Ipv4Addr>>,
    next_connection: AtomicU32,
}

/// The guest's hold on a command that runs.
struct Running {
    signals: mpsc::Sender<u8>,
    answers: mpsc::Sender<Option<Ipv4Addr>>,
}

struct Guest<P: ?Sized> {
    wire: Arc<Wire>,
    files: Files,
    findings: Findings,
    program: Arc<P>,
    command: Option<Running>,
}

/// Returns when the wire closes.
pub fn serve<P>(mut socket: UnixStream, files: Files, findings: Findings, program: Arc<P>)
where
    P: Fn(&Process) -> u8 + Send + Sync + ?Sized + 'static,
{
    let wire = Wire::new(socket.try_clone().unwrap());
    let mut guest = Guest {
        wire,
        files,
        findings,
        program,
        command: None,
    };
    let mut decoder = Decoder::new(MAX_HOST_MESSAGE);
    let mut buffer = vec![0; frame::MAX_DATA];
    while let Ok(count @ 1..) = socket.read(&mut buffer) {
        decoder.push(&buffer[..count]);
        while let Some(frame) = decoder.next_frame().unwrap() {
            match frame {
                Frame::Message(mut bytes) => guest.obey(HostMessage::decode(&mut bytes).unwrap()),
                frame => guest.wire.receive(frame),
            }
        }
    }
    guest.wire.close();
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

impl<P: Fn(&Process) -> u8 + Send + Sync + ?Sized + 'static> Guest<P> {
    fn obey(&mut self, message: HostMessage) {
        match (message, &self.command) {
            (HostMessage::Hello { .. }, _) => {
                let Findings { interfaces, faults } = self.findings.clone();
                self.wire.say(&GuestMessage::Ready {
                    interfaces,
                    faults,
                    tree: None,
                    limits: Vec::new(),
                });
                let files = self.files.clone();
                let stream = self.wire.stream(frame::FILES);
                thread::spawn(move || files.serve(stream));
            }
            (
                HostMessage::Start {
                    argv, env, listen, ..
                },
                None,
            ) => {
                let argv = argv.into_iter().map(text).collect();
                let env = env
                    .into_iter()
                    .map(|(name, value)| (text(name), text(value)))
                    .collect();
                self.start(argv, env, listen);
            }
            (HostMessage::Signal { number }, Some(command)) => _ = command.signals.send(number),
            (HostMessage::Kill, Some(command)) => _ = command.signals.send(SIGKILL),
            (HostMessage::Answer { found, .. }, Some(command)) => {
                let _ = command.answers.send(found.map(|(address, _)| address));
            }
            _ => {}
        }
    }

    fn start(
        &mut self,
        argv: Vec<String>,
        env: BTreeMap<String, String>,
        listening: Vec<SocketAddrV4>,
    ) {
        let (to_signal, signals) = mpsc::channel();
        let (to_answer, answers) = mpsc::channel();
        self.command = Some(Running {
            signals: to_signal,
            answers: to_answer,
        });
        let process = Process {
            argv,
            env,
            listening,
            files: self.files.clone(),
            wire: Arc::clone(&self.wire),
            signals,
            answers,
            next_connection: frame::FIRST_CONNECTION.into(),
        };
        self.wire.say(&GuestMessage::Started);
        let program = Arc::clone(&self.program);
        thread::spawn(move || {
            // As in a Rust program, a failed assertion is status 101.
            let running = std::panic::AssertUnwindSafe(|| program(&process));
            let status = std::panic::catch_unwind(running).unwrap_or(101);
            process.wire.send(Frame::End(frame::STDOUT));
            process.wire.send(Frame::End(frame::STDERR));
            process.wire.say(&GuestMessage::Exited {
                status,
                peak_memory: None,
                oom_kills: 0,
            });
        });
    }
}

impl Process {
    pub fn print(&self, text: &str) {
        self.wire
            .stream(frame::STDOUT)
            .write_all(text.as_bytes())
            .unwrap();
    }

    pub fn read(&self, path: &str) -> Option<String> {
        self.files.read(path.as_bytes()).map(text)
    }

    pub fn write(&self, path: &str, content: &str) {
        self.files
            .write(path.as_bytes(), FileKind::File, content.into());
    }

    pub fn remove(&self, path: &str) {
        self.files.remove(path.as_bytes());
    }

    pub fn look_up(&self, name: &str) -> Option<Ipv4Addr> {
        self.wire.say(&GuestMessage::LookUp {
            id: 0,
            name: name.into(),
        });
        self.answers.recv().unwrap()
    }

    /// It need not be an address that is listened on, since a real guest can lie too.
    pub fn connect(&self, address: SocketAddrV4) -> Stream {
        let id = self.next_connection.fetch_add(1, Ordering::Relaxed);
        self.wire.send(Frame::Open(id, address));
        self.wire.stream(id)
    }

    pub fn report_disk_use(&self, bytes: u64) {
        self.wire.say(&GuestMessage::DiskUsed { bytes });
    }

    /// Waits for a signal, and returns the status of a command that it ended.
    pub fn wait_for_signal(&self) -> u8 {
        128 + self.signals.recv().unwrap_or(SIGKILL)
    }

    /// Breaks the wire, as when the engine kills the container.
    pub fn lose_container(&self) {
        self.wire.close();
    }
}
