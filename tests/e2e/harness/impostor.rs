//! An engine that starts nothing, and puts a test's own peer at the far end of the wire.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use super::Node;
use crate::wire::codec::Codec;
use crate::wire::frame::{Decoder, FILES, Frame, MAX_DATA, STDERR, STDOUT};
use crate::wire::message::{GuestMessage, HostMessage, WRITABLE};

/// The host's first credit for each stream.
const WINDOW: usize = 8 << 10;

pub type Act = fn(&mut Peer) -> io::Result<()>;

pub struct Peer {
    socket: BufReader<UnixStream>,
    decoder: Decoder,
    files_credit: usize,
}

impl Peer {
    /// In the engine's framing for stdout.
    pub fn send_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.socket
            .get_mut()
            .write_all(&[&[1, 0, 0, 0], &(bytes.len() as u32).to_be_bytes(), bytes].concat())
    }

    pub fn send(&mut self, frame: Frame<'_>) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.send_bytes(&bytes)
    }

    pub fn say(&mut self, message: GuestMessage) -> io::Result<()> {
        self.send(Frame::Message(&message.to_bytes()))
    }

    pub fn wait_for(&mut self, is_wanted: impl Fn(Frame<'_>) -> bool) -> io::Result<()> {
        loop {
            while let Some(frame) = self.decoder.next_frame()? {
                if let Frame::Credit(FILES, more) = frame {
                    self.files_credit += more as usize;
                }
                if is_wanted(frame) {
                    return Ok(());
                }
            }
            let chunk = self.socket.fill_buf()?;
            let count = Some(chunk.len())
                .filter(|count| *count > 0)
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            self.decoder.push(chunk);
            self.socket.consume(count);
        }
    }

    /// From here on, what the host sends is read and dropped.
    pub fn drain(&self) -> io::Result<()> {
        let mut socket = self.socket.get_ref().try_clone()?;
        thread::spawn(move || io::copy(&mut socket, &mut io::sink()));
        Ok(())
    }

    /// On the files stream, within its credit.
    pub fn reply(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.files_credit == 0 {
                self.wait_for(|frame| matches!(frame, Frame::Credit(FILES, _)))?;
            }
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.files_credit).min(MAX_DATA));
            self.files_credit -= part.len();
            self.send(Frame::Data(FILES, part))?;
        }
        Ok(())
    }

    /// As an honest guest, up to the command's start.
    pub fn start(&mut self) -> io::Result<()> {
        self.wait_for(|_| true)?;
        self.say(GuestMessage::Ready {
            interfaces: Vec::new(),
            faults: Vec::new(),
            tree: None,
            limits: Vec::new(),
        })?;
        self.send(Frame::Credit(FILES, u32::MAX))?;
        self.reply(&crate::wire::files::FileReply::Stamps { stamps: vec![7; 8] }.to_bytes())?;
        self.wait_for(|frame| matches!(frame, Frame::Message(it) if matches!(HostMessage::decode(&mut { it }), Ok(HostMessage::Start { .. }))))?;
        self.say(GuestMessage::Started)
    }

    /// As an honest guest, up to the command's end.
    pub fn exit(&mut self) -> io::Result<()> {
        self.start()?;
        for stream in [STDOUT, STDERR] {
            self.send(Frame::End(stream))?;
        }
        self.say(GuestMessage::Exited {
            status: 0,
            peak_memory: None,
            oom_kills: 0,
        })
    }

    /// Until the host leaves.
    pub fn stall(&mut self) -> io::Result<()> {
        self.wait_for(|_| false)
    }
}

impl Node {
    pub fn with_impostor(act: Act) -> Self {
        let node = Self::on_docker();
        let (path, created) = (
            node.path("impostor.sock"),
            Arc::new(Mutex::new(Value::Null)),
        );
        let listener = UnixListener::bind(&path).unwrap();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let created = Arc::clone(&created);
                thread::spawn(move || serve(BufReader::new(client), &created, act));
            }
        });
        node.with_env("DOCKER_HOST", format!("unix://{}", path.display()))
            .with_env("CI", "1")
    }
}

fn serve(mut socket: BufReader<UnixStream>, created: &Mutex<Value>, act: Act) -> io::Result<()> {
    let head: Vec<_> = (&mut socket)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
        .unwrap_or(0);
    let mut body = vec![0; length];
    socket.read_exact(&mut body)?;
    let asks = |words: &str| head.first().is_some_and(|line| line.contains(words));
    let answer = if asks("/attach") {
        socket
            .get_mut()
            .write_all(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")?;
        let mut peer = Peer {
            socket,
            decoder: Decoder::new(8 << 20),
            files_credit: WINDOW,
        };
        return act(&mut peer).and(peer.socket.get_ref().shutdown(std::net::Shutdown::Both));
    } else if asks("/info") {
        json!({"ServerVersion": "20.10.0", "OSType": "linux", "Architecture": std::env::consts::ARCH, "SecurityOptions": ["name=seccomp"],
            "MemoryLimit": true, "SwapLimit": true, "CpuCfsQuota": true, "PidsLimit": true})
    } else if asks("/images/") {
        json!({"Id": "sha256:0"})
    } else if asks("/volumes/") {
        json!({"Name": "support", "Driver": "", "Mountpoint": "", "Options": {}, "Scope": "local", "Labels": {"agentnode.ready-dirs": WRITABLE.join(":")}})
    } else if asks("/containers/create") {
        *created.lock().unwrap() = serde_json::from_slice(&body)?;
        json!({"Id": "only", "Warnings": []})
    } else if asks("/containers/agentnode-") && asks("/json") {
        let (asked, mounts) = (
            created.lock().unwrap(),
            WRITABLE.map(|dir| json!({"Type": "volume", "Destination": dir})),
        );
        json!({"Image": asked["Image"], "Config": *asked, "HostConfig": asked["HostConfig"], "Mounts": mounts})
    } else if asks("/containers/json") {
        json!([])
    } else {
        json!({})
    };
    let answer = answer.to_string();
    write!(
        socket.get_mut(),
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{answer}",
        answer.len()
    )
}
