//! The container's name server. It knows only what the host tells it.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use crate::wire::message::GuestMessage;

/// Further queries wait in the socket.
const MAX_WAITING: usize = 256;
const HEADER: usize = 12;
const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const NAME_ERROR: u8 = 3;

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
        Ok(Self { socket, waiting: BTreeMap::new(), next_id: 0 })
    }

    pub fn has_room(&self) -> bool {
        self.waiting.len() < MAX_WAITING
    }

    /// Reads the queries that have come, and returns the questions for the host.
    pub fn receive(&mut self) -> Vec<GuestMessage> {
        let (mut questions, mut packet) = (Vec::new(), [0; 512]);
        for _ in self.waiting.len()..MAX_WAITING {
            let Ok((length, asker)) = self.socket.recv_from(&mut packet) else { break };
            let Some(query) = Query::parse(&packet[..length]) else { continue };
            let name = query.name.to_ascii_lowercase();
            if name == b"localhost" || name.ends_with(b".localhost") {
                self.reply(asker, &query, Some(Ipv4Addr::LOCALHOST));
            } else if ![TYPE_A, TYPE_AAAA].contains(&query.kind) {
                self.reply(asker, &query, (!name.ends_with(b".arpa")).then_some(Ipv4Addr::UNSPECIFIED));
            } else {
                self.next_id = self.next_id.wrapping_add(1);
                self.waiting.insert(self.next_id, (asker, query));
                questions.push(GuestMessage::LookUp { id: self.next_id, name });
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

struct Query {
    /// The header and the one question, which the reply repeats.
    packet: Vec<u8>,
    name: Vec<u8>,
    kind: u16,
}

impl Query {
    fn parse(packet: &[u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_at_checked(HEADER)?;
        let is_one_plain_question = header[2] & 0xf8 == 0 && header[4..6] == [0, 1];
        let mut labels = Vec::new();
        while let [length @ 1..=63, after @ ..] = rest {
            let label;
            (label, rest) = after.split_at_checked(usize::from(*length))?;
            labels.push(label);
        }
        let [0, high, low, _, _, after @ ..] = rest else { return None };
        let (name, kind) = (labels.join(&b'.'), u16::from_be_bytes([*high, *low]));
        is_one_plain_question.then(|| Self { packet: packet[..packet.len() - after.len()].to_vec(), name, kind })
    }

    /// A name that exists has an IPv4 address, and no record of any other kind.
    fn reply(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let record = address.filter(|_| self.kind == TYPE_A);
        let mut reply = self.packet.clone();
        // An authoritative answer, with recursion as asked, and available.
        reply[2] = 0x84 | (reply[2] & 1);
        reply[3] = 0x80 | if address.is_some() { 0 } else { NAME_ERROR };
        reply[6..HEADER].copy_from_slice(&[0, u8::from(record.is_some()), 0, 0, 0, 0]);
        if let Some(address) = record {
            // The question's name, type A, class IN, an hour, and four bytes.
            reply.extend([0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0x0e, 0x10, 0, 4]);
            reply.extend(address.octets());
        }
        reply
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01\x01A\x04test\0\0\x01\0\x01";

    #[test]
    fn a_query_is_answered_without_its_options() {
        let query = Query::parse(&[QUERY, b"options"].concat()).unwrap();
        assert_eq!(query.name, b"A.test");
        let reply = query.reply(Some(Ipv4Addr::new(127, 64, 0, 1)));
        assert!(
            reply.starts_with(b"\x12\x34\x85\x80\0\x01\0\x01\0\0\0\0\x01A\x04test\0\0\x01\0\x01\xc0\x0c")
                && reply.ends_with(&[127, 64, 0, 1])
        );
        assert_eq!(query.reply(None)[3..8], [0x83, 0, 1, 0, 0]);
    }

    #[test]
    fn what_is_cut_short_or_compressed_is_ignored() {
        assert!((0..QUERY.len()).all(|length| Query::parse(&QUERY[..length]).is_none()));
        assert!(Query::parse(&[&QUERY[..HEADER], b"\xc0\x0c\0\x01\0\x01"].concat()).is_none());
    }
}
