//! The bytes to and from a guest.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::io::AsyncWrite;

const MAX_LAST_WORDS: usize = 1024;

pub struct Pipe {
    pub incoming: BoxStream<'static, io::Result<Bytes>>,
    pub outgoing: Pin<Box<dyn AsyncWrite + Send>>,
}

/// A piece of what a guest's process wrote.
pub(super) enum Piece {
    Wire(Bytes),
    Complaint(Bytes),
}

/// The guest's stdout is the wire. Its stderr says why it died, and becomes the pipe's last error.
pub(super) fn wire_of(
    pieces: impl futures::Stream<Item = io::Result<Piece>> + Send + 'static,
) -> BoxStream<'static, io::Result<Bytes>> {
    let last_words = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&last_words);
    let wire = pieces.filter_map(move |piece| {
        std::future::ready(match piece {
            Ok(Piece::Wire(bytes)) => Some(Ok(bytes)),
            Ok(Piece::Complaint(words)) => {
                let mut heard = heard.lock().unwrap_or_else(PoisonError::into_inner);
                let room = MAX_LAST_WORDS - heard.len();
                heard.extend(words.iter().take(room));
                None
            }
            Err(error) => Some(Err(error)),
        })
    });
    let ending = futures::stream::once(async move {
        let words = last_words.lock().unwrap_or_else(PoisonError::into_inner);
        let words = String::from_utf8_lossy(&words);
        Err(io::Error::other(if words.is_empty() {
            "the container stopped"
        } else {
            words.trim()
        }))
    });
    wire.chain(ending).boxed()
}
