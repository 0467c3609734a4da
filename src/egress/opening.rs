//! The first bytes that a program sends: whether they are TLS, and for which name.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::Stop;
use crate::policy::network::{Denial, Host};

/// How long a client that should speak first may stay silent.
pub const PATIENCE: Duration = Duration::from_secs(10);
const MAX_HELLO: usize = 16 << 10;

pub enum Opening {
    Tls { server_name: Option<String> },
    Plain,
}

impl Opening {
    /// On a shared address, another name would reach another tenant. No name at all reaches none.
    pub fn check_name(&self, host: &Host) -> Result<(), Denial> {
        let Self::Tls {
            server_name: Some(name),
        } = self
        else {
            return Ok(());
        };
        match Host::parse(name) {
            Ok(named) if named == *host => Ok(()),
            _ => Err(Denial::NameMismatch),
        }
    }
}

/// Reads into `seen` until it can tell. Cancelling it loses nothing.
pub async fn read(
    client: &mut (impl AsyncRead + Unpin),
    seen: &mut Vec<u8>,
) -> Result<Opening, Stop> {
    loop {
        if let Some(opening) = classify(seen)? {
            return Ok(opening);
        }
        seen.reserve(2048);
        match client.read_buf(seen).await {
            Ok(0) if seen.is_empty() => return Ok(Opening::Plain),
            Ok(1..) => {}
            _ => return Err(Stop::Abandoned),
        }
    }
}

pub(super) fn classify(mut seen: &[u8]) -> Result<Option<Opening>, Denial> {
    // Any kind of TLS record counts, since a server may skip one that comes before the hello.
    match seen {
        [] | [0x14..=0x18] => return Ok(None),
        [0x14..=0x18, 0x03, ..] if seen.len() > MAX_HELLO => return Err(Denial::NameMismatch),
        [0x14..=0x18, 0x03, ..] => {}
        _ => return Ok(Some(Opening::Plain)),
    }
    let mut acceptor = Acceptor::default();
    while !seen.is_empty() {
        acceptor
            .read_tls(&mut seen)
            .map_err(|_| Denial::NameMismatch)?;
        if let Some(accepted) = acceptor.accept().map_err(|_| Denial::NameMismatch)? {
            return Ok(Some(Opening::Tls {
                server_name: accepted.client_hello().server_name().map(String::from),
            }));
        }
    }
    Ok(None)
}

/// A stream with the bytes that were already read put back.
pub struct Replayed<S> {
    first: Bytes,
    rest: S,
}

impl<S> Replayed<S> {
    pub fn new(first: Vec<u8>, rest: S) -> Self {
        Self {
            first: first.into(),
            rest,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Replayed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.first.is_empty() {
            self.first = Bytes::new();
            return Pin::new(&mut self.rest).poll_read(context, buffer);
        }
        let count = self.first.len().min(buffer.remaining());
        buffer.put_slice(&self.first[..count]);
        self.first.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Replayed<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.rest).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rest).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rest).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::egress::fuzzing::hello;

    fn verdict(bytes: &[u8]) -> Result<(), Denial> {
        classify(bytes)?
            .unwrap()
            .check_name(&Host::parse("a.test").unwrap())
    }

    #[test]
    fn another_name_is_found_however_the_hello_is_cut_up() {
        assert_eq!(verdict(&hello("A.test")), Ok(()));
        let other = hello("b.test");
        assert!((0..other.len()).all(|length| matches!(classify(&other[..length]), Ok(None))));
        let in_small_records = other[5..]
            .chunks(7)
            .flat_map(|part| [&[0x16, 3, 1, 0, part.len() as u8], part].concat())
            .collect();
        let after_an_alert = [&[0x15, 3, 3, 0, 2, 1, 90], other.as_slice()].concat();
        for disguised in [other, in_small_records, after_an_alert] {
            assert_eq!(verdict(&disguised), Err(Denial::NameMismatch));
        }
    }
}
