//! Connects to a port of the container's own loopback, for a published port or a service.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use crate::wire::frame::StreamId;

/// On loopback the answer comes at once, unless the server's backlog is full.
const ANSWERS_WITHIN: Duration = Duration::from_millis(2);
const TRIED_AGAIN_AFTER: Duration = Duration::from_millis(20);
const GIVEN_UP_AFTER: Duration = Duration::from_secs(30);

struct Dial {
    stream: StreamId,
    port: u16,
    asked_at: Instant,
}

#[derive(Default)]
pub struct Dialler {
    waiting: VecDeque<Dial>,
    busy_until: Option<Instant>,
}

impl Dialler {
    pub fn add(&mut self, stream: StreamId, port: u16) {
        self.waiting.push_back(Dial {
            stream,
            port,
            asked_at: Instant::now(),
        });
    }

    /// Nobody would close a connection that the host has stopped waiting for.
    pub fn forget(&mut self, stream: StreamId) {
        self.waiting.retain(|dial| dial.stream != stream);
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The next dial that has an answer.
    pub fn next_answer(&mut self) -> Option<(StreamId, io::Result<TcpStream>)> {
        if self.busy_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let dial = self.waiting.pop_front()?;
        match connect(dial.port) {
            Err(error)
                if error.kind() == ErrorKind::TimedOut
                    && dial.asked_at.elapsed() < GIVEN_UP_AFTER =>
            {
                self.busy_until = Some(Instant::now() + TRIED_AGAIN_AFTER);
                self.waiting.push_back(dial);
                None
            }
            answer => Some((dial.stream, answer)),
        }
    }
}

/// Some servers take `localhost` to mean IPv6 alone.
fn connect(port: u16) -> io::Result<TcpStream> {
    let at = |address: IpAddr| {
        TcpStream::connect_timeout(&SocketAddr::new(address, port), ANSWERS_WITHIN)
    };
    let socket = match at(Ipv4Addr::LOCALHOST.into()) {
        Err(refused) if refused.kind() == ErrorKind::ConnectionRefused => {
            match at(Ipv6Addr::LOCALHOST.into()) {
                Err(error) if error.kind() != ErrorKind::TimedOut => Err(refused),
                second => second,
            }
        }
        first => first,
    }?;
    socket.set_nodelay(true)?;
    Ok(socket)
}
