//! The container's name server. It knows only what the host tells it.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use crate::query::{Query, TYPE_A};
use crate::wire::message::GuestMessage;

/// Further queries wait in the socket.
const MAX_WAITING: usize = 256;
const TYPE_AAAA: u16 = 28;

pub struct NameServer {
    pub socket: UdpSocket,
    waiting: BTreeMap<u32, (SocketAddr, Query)>,
    next_id: u32,
}

impl NameServer {
    pub fn start() -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 53))
            .map_err(|error| io::Error::other(format!("cannot serve DNS: {error}")))?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            waiting: BTreeMap::new(),
            next_id: 0,
        })
    }

    pub fn has_room(&self) -> bool {
        self.waiting.len() < MAX_WAITING
    }

    /// Reads the queries that have come, and returns the questions for the host.
    pub fn receive(&mut self) -> Vec<GuestMessage> {
        let mut questions = Vec::new();
        let mut packet = [0; 512];
        for _ in self.waiting.len()..MAX_WAITING {
            let Ok((length, asker)) = self.socket.recv_from(&mut packet) else {
                break;
            };
            let Some(query) = Query::parse(&packet[..length]) else {
                continue;
            };
            let name = query.name.to_ascii_lowercase();
            if name == b"localhost" || name.ends_with(b".localhost") {
                self.reply(asker, &query, Some(Ipv4Addr::LOCALHOST));
            } else if ![TYPE_A, TYPE_AAAA].contains(&query.kind) {
                self.reply(
                    asker,
                    &query,
                    (!name.ends_with(b".arpa")).then_some(Ipv4Addr::UNSPECIFIED),
                );
            } else {
                self.next_id = self.next_id.wrapping_add(1);
                self.waiting.insert(self.next_id, (asker, query));
                questions.push(GuestMessage::LookUp {
                    id: self.next_id,
                    name,
                });
            }
        }
        questions
    }

    pub fn answer(&mut self, id: u32, address: Option<Ipv4Addr>) {
        if let Some((asker, query)) = self.waiting.remove(&id) {
            self.reply(asker, &query, address);
        }
    }

    fn reply(&self, asker: SocketAddr, query: &Query, address: Option<Ipv4Addr>) {
        let _ = self.socket.send_to(&query.reply(address), asker);
    }
}
