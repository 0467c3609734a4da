//! Keeps a secret out of a reply that echoes it, without holding the reply back; and out of a record.

use std::io::{self, Read, Write};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use hyper::header::HeaderValue;
use memchr::memmem::Finder;

/// Shorter values, such as `ollama`, are words that a reply may well contain.
const SHORTEST_MASKED: usize = 8;
const PIECE: u64 = 256 << 10;

/// Overwrites secrets with `*`. Lengths are kept, so framing and `Content-Length` stay right.
#[derive(Clone, Default)]
pub struct Mask {
    secrets: Vec<Finder<'static>>,
}

impl Mask {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut secrets: Vec<_> = secrets
            .into_iter()
            .filter(|secret| secret.len() >= SHORTEST_MASKED)
            .collect();
        // A short one that is part of a long one would leave the rest of that showing.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self {
            secrets: secrets
                .into_iter()
                .map(|secret| Finder::new(secret).into_owned())
                .collect(),
        }
    }

    /// One that finds what any of them does.
    pub fn joined(masks: impl IntoIterator<Item = Self>) -> Self {
        let mut secrets: Vec<_> = masks.into_iter().flat_map(|mask| mask.secrets).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.needle().len()));
        Self { secrets }
    }

    pub fn text(&self, text: &str) -> String {
        let mut bytes = Vec::from(text);
        self.apply(&mut bytes);
        String::from_utf8_lossy(&bytes).into()
    }

    /// Returns whether it masked anything.
    pub fn copy(&self, from: &mut impl Read, to: &mut impl Write) -> io::Result<bool> {
        let mut has_masked = false;
        let mut held = Vec::new();
        while from.take(PIECE).read_to_end(&mut held)? > 0 {
            has_masked |= self.finds(&held);
            self.apply(&mut held);
            let decided = held.len() - self.undecided(&held);
            to.write_all(&held[..decided])?;
            held.drain(..decided);
        }
        to.write_all(&held)?;
        Ok(has_masked)
    }

    pub fn finds(&self, bytes: &[u8]) -> bool {
        self.secrets
            .iter()
            .any(|secret| secret.find(bytes).is_some())
    }

    pub fn header(&self, value: &HeaderValue) -> Option<HeaderValue> {
        let mut value = value.as_bytes().to_vec();
        self.apply(&mut value);
        HeaderValue::from_bytes(&value).ok()
    }

    fn apply(&self, bytes: &mut [u8]) {
        for secret in &self.secrets {
            let mut from = 0;
            while let Some(found) = secret.find(&bytes[from..]) {
                let end = from + found + secret.needle().len();
                bytes[from + found..end].fill(b'*');
                from = end;
            }
        }
    }

    /// Masks `held` and takes out what can go on. Unless it `is_last`, an ending that could be the
    /// start of a secret stays.
    pub fn release(&self, held: &mut Vec<u8>, is_last: bool) -> Vec<u8> {
        self.apply(held);
        let staying = if is_last { 0 } else { self.undecided(held) };
        let rest = held.split_off(held.len() - staying);
        std::mem::replace(held, rest)
    }

    /// The length of the longest ending of `bytes` that a secret starts with.
    fn undecided(&self, bytes: &[u8]) -> usize {
        let overlap = |secret: &[u8]| {
            (1..secret.len())
                .rev()
                .find(|length| bytes.ends_with(&secret[..*length]))
        };
        self.secrets
            .iter()
            .filter_map(|secret| overlap(secret.needle()))
            .max()
            .unwrap_or(0)
    }

    /// Masks a stream. Only an ending that could be the start of a secret waits for the next chunk.
    pub fn stream<E>(
        self,
        chunks: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> impl Stream<Item = Result<Bytes, E>> {
        futures::stream::unfold(Some((self, chunks, Vec::new())), |state| async {
            let (mask, mut chunks, mut held) = state?;
            match chunks.next().await {
                Some(Ok(chunk)) => {
                    held.extend_from_slice(&chunk);
                    let released = mask.release(&mut held, false);
                    Some((Ok(released.into()), Some((mask, chunks, held))))
                }
                Some(Err(error)) => Some((Err(error), None)),
                None if held.is_empty() => None,
                None => Some((Ok(held.into()), None)),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(chunks: Vec<&[u8]>) -> Vec<Bytes> {
        let chunks = chunks
            .into_iter()
            .map(|chunk| Ok::<_, ()>(Bytes::copy_from_slice(chunk)));
        let stream = Mask::new(["sk-sk-secret"]).stream(futures::stream::iter(chunks));
        futures::executor::block_on(stream.map(Result::unwrap).collect())
    }

    #[test]
    fn a_secret_is_masked_wherever_the_chunks_fall() {
        let reply = b"sk-sk-sk-secret, sk-sk-secret, sk-s";
        for size in 1..=reply.len() {
            assert_eq!(
                masked(reply.chunks(size).collect()).concat(),
                b"sk-************, ************, sk-s"
            );
        }
    }

    #[test]
    fn a_copy_is_masked_where_a_secret_spans_two_pieces() {
        let start = "x".repeat(PIECE as usize - 4);
        for (end, expected) in [("sk-sk-secret", "************"), ("sk-sk-", "sk-sk-")] {
            let mut copy = Vec::new();
            let whole = format!("{start}{end}");
            let has_masked = Mask::new(["sk-sk-secret"]).copy(&mut whole.as_bytes(), &mut copy);
            assert_eq!(has_masked.unwrap(), end != expected);
            assert!(copy == format!("{start}{expected}").into_bytes());
        }
    }

    #[test]
    fn a_whole_event_is_not_held_back() {
        assert_eq!(
            masked(vec![b"data: asks\n\n", b"next"])[0],
            "data: asks\n\n"
        );
    }
}
