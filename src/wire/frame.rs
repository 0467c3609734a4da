//! Frames: a kind (1 byte), a stream (4), a length (4), and that many bytes.

use std::io;
use std::net::SocketAddrV4;

use super::codec::{Codec, malformed};

pub type StreamId = u32;

pub const STDIN: StreamId = 1;
pub const STDOUT: StreamId = 2;
pub const STDERR: StreamId = 3;
pub const FILES: StreamId = 4;
/// Streams from here up are connections, opened by the guest in rising order.
pub const FIRST_CONNECTION: StreamId = 16;
/// Streams from here up are opened by the host, each by a message that names it.
pub const FIRST_OF_HOST: StreamId = 1 << 31;
/// Of those, open at once. A joined command takes four, and a connection two.
pub const MAX_OF_HOST: usize = 4096;
/// Connections open at once. Further ones wait in the listener's backlog.
pub const MAX_CONNECTIONS: usize = 1024;
/// The most data in one frame.
pub const MAX_DATA: usize = 64 * 1024;

const HEADER: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Message(&'a [u8]),
    /// A program connected to this address inside the container.
    Open(StreamId, SocketAddrV4),
    Data(StreamId, &'a [u8]),
    /// The sender has room for this many more bytes.
    Credit(StreamId, u32),
    /// The sender will write no more.
    End(StreamId),
    /// The sender has forgotten the stream. Without an `End` before it, the data was cut short.
    Close(StreamId),
}

impl Frame<'_> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, stream: StreamId, payload: &[u8]| {
            out.push(kind);
            (stream, payload.len() as u32).encode(out);
            out.extend_from_slice(payload);
        };
        match *self {
            Self::Message(message) => put(0, 0, message),
            Self::Open(stream, address) => put(1, stream, &address.to_bytes()),
            Self::Data(stream, data) => put(2, stream, data),
            Self::Credit(stream, bytes) => put(3, stream, &bytes.to_be_bytes()),
            Self::End(stream) => put(4, stream, &[]),
            Self::Close(stream) => put(5, stream, &[]),
        }
    }
}

/// Cuts a byte stream into frames. It holds one frame at most, besides the last chunk pushed.
pub struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
    max_payload: usize,
}

impl Decoder {
    pub fn new(max_payload: usize) -> Self {
        Self {
            buffer: Vec::new(),
            consumed: 0,
            max_payload,
        }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
        self.buffer.extend_from_slice(chunk);
    }

    pub fn next_frame(&mut self) -> io::Result<Option<Frame<'_>>> {
        let Some((mut header, rest)) = self.buffer[self.consumed..].split_at_checked(HEADER) else {
            return Ok(None);
        };
        let (kind, (stream, length)) = <(u8, (StreamId, u32))>::decode(&mut header)?;
        let length = length as usize;
        if length > self.max_payload {
            return Err(malformed("an oversized frame"));
        }
        let Some(mut payload) = rest.get(..length) else {
            return Ok(None);
        };
        self.consumed += HEADER + length;
        Ok(Some(match kind {
            0 => Frame::Message(payload),
            1 => Frame::Open(stream, Codec::decode(&mut payload)?),
            2 => Frame::Data(stream, payload),
            3 => Frame::Credit(stream, Codec::decode(&mut payload)?),
            4 => Frame::End(stream),
            5 => Frame::Close(stream),
            _ => return Err(malformed("an unknown frame")),
        }))
    }
}
