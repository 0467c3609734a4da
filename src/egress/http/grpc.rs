//! Masks a reply of gRPC, message by message. The end of one can't wait for what follows, as that
//! of any other reply does: the server may send no more until the program has answered.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};

use crate::net::mask::Mask;

pub const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
/// A byte of flags, and a length of four.
const PREFIX: usize = 5;
const PLAIN: u8 = 0;
/// Packed or unpacked. gRPC's own limit is 4 MiB, unless a program raises it.
const MAX_COMPRESSED: usize = 32 << 20;

pub fn is_named_in(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes());
    // `application/grpc-web` has other framing.
    matches!(
        kind.and_then(|kind| kind.strip_prefix(b"application/grpc")),
        Some([] | [b'+' | b';', ..])
    )
}

/// Where in its messages a reply is.
pub struct Messages {
    /// How those that are compressed are.
    encoding: Option<HeaderValue>,
    prefix: Vec<u8>,
    left: usize,
    /// Set while a compressed message is being read.
    compressed: Option<Vec<u8>>,
}

impl Messages {
    pub fn of_reply(headers: &HeaderMap) -> Self {
        Self {
            encoding: headers.get("grpc-encoding").cloned(),
            prefix: Vec::new(),
            left: 0,
            compressed: None,
        }
    }

    /// Returns what can go on. `held` keeps the ending of an unfinished message.
    pub fn push(
        &mut self,
        mut chunk: Bytes,
        mask: &Mask,
        held: &mut Vec<u8>,
    ) -> io::Result<Vec<u8>> {
        let mut released = Vec::new();
        while chunk.has_remaining() {
            if self.left == 0 {
                self.prefix.push(chunk.get_u8());
                released.extend(self.read_prefix()?);
                continue;
            }
            let part = chunk.split_to(self.left.min(chunk.len()));
            self.left -= part.len();
            match &mut self.compressed {
                Some(compressed) => compressed.extend(part),
                None => {
                    held.extend(part);
                    released.extend(mask.release(held, self.left == 0));
                }
            }
            if self.left == 0
                && let Some(compressed) = self.compressed.take()
            {
                let mut message = self.unpacked(&compressed)?;
                released.push(PLAIN);
                released.extend((message.len() as u32).to_be_bytes());
                released.extend(mask.release(&mut message, true));
            }
        }
        Ok(released)
    }

    /// Returns the prefix once it is whole, unless its message will get another.
    fn read_prefix(&mut self) -> io::Result<Vec<u8>> {
        let Ok([flags, length @ ..]) = <[u8; PREFIX]>::try_from(&self.prefix[..]) else {
            return Ok(Vec::new());
        };
        self.left = u32::from_be_bytes(length) as usize;
        let prefix = std::mem::take(&mut self.prefix);
        if flags == PLAIN || self.left == 0 {
            return Ok(prefix);
        }
        if self.left > MAX_COMPRESSED {
            return Err(too_large());
        }
        self.compressed = Some(Vec::new());
        Ok(Vec::new())
    }

    /// Some servers compress although they were asked not to, and a secret can't be found in that.
    fn unpacked(&self, compressed: &[u8]) -> io::Result<Vec<u8>> {
        let decoder: Box<dyn Read> = match self.encoding.as_ref().map(HeaderValue::as_bytes) {
            Some(b"gzip") => Box::new(MultiGzDecoder::new(compressed)),
            Some(b"deflate") => Box::new(ZlibDecoder::new(compressed)),
            _ => {
                return Err(io::Error::other(
                    "a secret can't be masked in that encoding",
                ));
            }
        };
        let mut message = Vec::new();
        if decoder
            .take(MAX_COMPRESSED as u64 + 1)
            .read_to_end(&mut message)?
            > MAX_COMPRESSED
        {
            return Err(too_large());
        }
        Ok(message)
    }
}

fn too_large() -> io::Error {
    io::Error::other("a compressed message is larger than 32 MiB")
}

#[cfg(test)]
mod tests {
    use flate2::read::GzEncoder;

    use super::*;

    fn compressed(message: &[u8]) -> Vec<u8> {
        let mut packed = Vec::new();
        GzEncoder::new(message, flate2::Compression::fast())
            .read_to_end(&mut packed)
            .unwrap();
        [&[1], &(packed.len() as u32).to_be_bytes()[..], &packed].concat()
    }

    fn passed(encoding: &str, sent: &[u8], size: usize) -> io::Result<Vec<u8>> {
        let headers =
            HeaderMap::from_iter([("grpc-encoding".parse().unwrap(), encoding.parse().unwrap())]);
        let mut messages = Messages::of_reply(&headers);
        let (mask, mut held, mut got) = (Mask::new(["secret-value"]), Vec::new(), Vec::new());
        for chunk in sent.chunks(size) {
            got.extend(messages.push(Bytes::copy_from_slice(chunk), &mask, &mut held)?);
        }
        Ok(got)
    }

    #[test]
    fn however_it_is_cut_up_a_message_goes_on_whole_and_masked() {
        let plain = b"\0\0\0\0\0\0\0\0\0\x13secret-value secret";
        let sent = [&compressed(b"secret-value")[..], plain].concat();
        let expected = b"\0\0\0\0\x0c************\0\0\0\0\0\0\0\0\0\x13************ secret";
        for size in 1..=sent.len() {
            assert_eq!(passed("gzip", &sent, size).unwrap(), expected);
        }
    }

    #[test]
    fn a_message_that_cannot_be_searched_ends_the_reply() {
        assert!(passed("snappy", &compressed(b"a"), 99).is_err());
        assert!(passed("gzip", &compressed(&vec![0; MAX_COMPRESSED + 1]), 1 << 20).is_err());
    }
}
