//! A WebSocket, once both sides have agreed on it. What the program sends goes unread. What the
//! server sends is masked, message by message, if the host has a secret.

use std::io;

use bytes::Bytes;
use hyper::header::{self, HeaderMap};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::Semaphore;
use tokio_util::io::StreamReader;

use crate::egress::{Stop, pump};
use crate::net::mask::Mask;

/// A larger frame goes on as several, so a message may have any size.
const PIECE: u64 = 256 << 10;
const FINAL: u8 = 0x80;
/// An extension would set one of these, and could hide a secret.
const RESERVED: u8 = 0x70;
const OPCODE: u8 = 0x0f;
const CONTINUATION: u8 = 0;
const CONTROL: u8 = 0x08;
const SCRAMBLED: u8 = 0x80;
const LONGEST_CONTROL: u64 = 125;

pub struct Upgrade {
    pub client: OnUpgrade,
    pub server: OnUpgrade,
    pub mask: Option<Mask>,
}

pub fn is_named_in(headers: &HeaderMap) -> bool {
    let protocol = headers.get(header::UPGRADE);
    protocol.is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

impl Upgrade {
    pub async fn carry(self, large_buffers: &Semaphore) -> Result<(), Stop> {
        let upgraded = tokio::try_join!(self.client, self.server);
        let (client, server) = upgraded.map_err(|_| Stop::Abandoned)?;
        let (client, server) = (TokioIo::new(client), TokioIo::new(server));
        let Some(mask) = self.mask else {
            return pump::tunnel(client, server, None, large_buffers).await;
        };
        let (from_server, to_server) = tokio::io::split(server);
        let server = tokio::io::join(masked(from_server, mask), to_server);
        pump::tunnel(client, server, None, large_buffers).await
    }
}

fn masked(from_server: impl AsyncRead + Unpin, mask: Mask) -> impl AsyncRead {
    let frames = Frames {
        source: BufReader::new(from_server),
        mask,
        held: Vec::new(),
        first_byte: 0,
        left: 0,
    };
    StreamReader::new(futures::stream::try_unfold(frames, |mut frames| async {
        let frame = frames.next().await?;
        io::Result::Ok(frame.map(|frame| (Bytes::from(frame), frames)))
    }))
}

struct Frames<R> {
    source: R,
    mask: Mask,
    /// The ending of a message's earlier frames, which could be the start of a secret.
    held: Vec<u8>,
    /// Of the frame that is being read.
    first_byte: u8,
    left: u64,
}

impl<R: AsyncRead + Unpin> Frames<R> {
    /// `None` once the server has closed, between two frames.
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.left == 0 && !self.read_header().await? {
            return Ok(None);
        }
        let mut piece = vec![0; self.left.min(PIECE) as usize];
        self.source.read_exact(&mut piece).await?;
        self.left -= piece.len() as u64;
        // One of these may come between two frames of a message.
        if self.first_byte & CONTROL != 0 {
            return Ok(Some(frame(
                self.first_byte,
                &self.mask.release(&mut piece, true),
            )));
        }
        let is_last = self.left == 0 && self.first_byte & FINAL != 0;
        let first_byte = (self.first_byte & OPCODE) | if is_last { FINAL } else { 0 };
        self.first_byte = (self.first_byte & FINAL) | CONTINUATION;
        self.held.extend(piece);
        Ok(Some(frame(
            first_byte,
            &self.mask.release(&mut self.held, is_last),
        )))
    }

    async fn read_header(&mut self) -> io::Result<bool> {
        if self
            .source
            .read(std::slice::from_mut(&mut self.first_byte))
            .await?
            == 0
        {
            return Ok(false);
        }
        let second_byte = self.source.read_u8().await?;
        self.left = match second_byte & !SCRAMBLED {
            126 => self.source.read_u16().await?.into(),
            127 => self.source.read_u64().await?,
            length => length.into(),
        };
        let is_long_control = self.first_byte & CONTROL != 0 && self.left > LONGEST_CONTROL;
        if self.first_byte & RESERVED != 0 || second_byte & SCRAMBLED != 0 || is_long_control {
            return Err(io::Error::other("a secret can't be masked in that frame"));
        }
        Ok(true)
    }
}

fn frame(first_byte: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![first_byte];
    match payload.len() {
        length @ 0..126 => frame.push(length as u8),
        length @ 126..65_536 => {
            frame.push(126);
            frame.extend((length as u16).to_be_bytes());
        }
        length => {
            frame.push(127);
            frame.extend((length as u64).to_be_bytes());
        }
    }
    frame.extend(payload);
    frame
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: u8 = 1;
    const PING: u8 = 9;

    async fn passed(frames: &[Vec<u8>]) -> io::Result<Vec<u8>> {
        let sent = frames.concat();
        let mut got = Vec::new();
        let mut reader = Box::pin(masked(&sent[..], Mask::new(["secret-value"])));
        reader.read_to_end(&mut got).await.map(|_| got)
    }

    #[tokio::test]
    async fn a_secret_is_masked_across_frames_and_a_messages_end_waits_for_nothing() {
        let sent = [
            frame(TEXT, b"a secret"),
            frame(FINAL | PING, b"secret-value"),
            frame(FINAL, b"-value, a secret"),
        ];
        let expected = [
            frame(TEXT, b"a "),
            frame(FINAL | PING, b"************"),
            frame(FINAL, b"************, a secret"),
        ];
        assert_eq!(passed(&sent).await.unwrap(), expected.concat());
    }

    #[tokio::test]
    async fn a_large_frame_goes_on_in_pieces() {
        let start = vec![b'.'; PIECE as usize - 3];
        let sent = frame(FINAL | TEXT, &[&start[..], b"secret-value"].concat());
        let expected = [frame(TEXT, &start), frame(FINAL, b"************")];
        assert!(passed(&[sent]).await.unwrap() == expected.concat());
    }

    #[tokio::test]
    async fn a_compressed_scrambled_or_cut_frame_ends_the_connection() {
        for sent in [
            vec![0xc1, 1, 0],
            vec![0x81, 0x80, 0, 0, 0, 0],
            vec![0x81, 2, 0],
        ] {
            assert!(passed(&[sent]).await.is_err());
        }
    }
}
