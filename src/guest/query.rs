//! A DNS query, and the reply to it.

use std::net::Ipv4Addr;

const HEADER: usize = 12;
pub const TYPE_A: u16 = 1;
const NAME_ERROR: u8 = 3;

pub struct Query {
    /// The header and the one question, which the reply repeats.
    packet: Vec<u8>,
    pub name: Vec<u8>,
    pub kind: u16,
}

impl Query {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_at_checked(HEADER)?;
        let is_one_plain_question = header[2] & 0xf8 == 0 && header[4..6] == [0, 1];
        let mut labels = Vec::new();
        while let [length @ 1..=63, after @ ..] = rest {
            let label;
            (label, rest) = after.split_at_checked(usize::from(*length))?;
            labels.push(label);
        }
        let [0, high, low, _, _, after @ ..] = rest else {
            return None;
        };
        let name = labels.join(&b'.');
        let kind = u16::from_be_bytes([*high, *low]);
        is_one_plain_question.then(|| Self {
            packet: packet[..packet.len() - after.len()].to_vec(),
            name,
            kind,
        })
    }

    /// A name that exists has an IPv4 address, and no record of any other kind.
    pub fn reply(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let record = if self.kind == TYPE_A { address } else { None };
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
            reply.starts_with(
                b"\x12\x34\x85\x80\0\x01\0\x01\0\0\0\0\x01A\x04test\0\0\x01\0\x01\xc0\x0c"
            ) && reply.ends_with(&[127, 64, 0, 1])
        );
        assert_eq!(query.reply(None)[3..8], [0x83, 0, 1, 0, 0]);
    }

    #[test]
    fn what_is_cut_short_or_compressed_is_ignored() {
        assert!((0..QUERY.len()).all(|length| Query::parse(&QUERY[..length]).is_none()));
        assert!(Query::parse(&[&QUERY[..HEADER], b"\xc0\x0c\0\x01\0\x01"].concat()).is_none());
    }
}
