//! Reads a reply as it passes. Its bytes go on untouched, unless a tool list must be held, or a
//! chunk that only the broker asked for left out.

use std::io;

use bytes::Bytes;
use serde_json::Value;

use super::format::{Filter, Format, Seen, embeddings};

/// The largest event, or reply that isn't streamed.
const MAX_EVENT: usize = 64 << 20;
/// As text, OpenAI's largest batch of its largest vectors is some 140 MB.
const MAX_VECTORS: usize = 256 << 20;

pub struct Reader {
    format: &'static dyn Format,
    pub filter: Option<Filter>,
    pub is_stream: bool,
    /// The unfinished line of a stream, or all of a plain reply.
    held: Vec<u8>,
    data: Vec<u8>,
    is_named: bool,
    after_carriage_return: bool,
}

impl Reader {
    pub fn new(format: &'static dyn Format, filter: Option<Filter>, is_stream: bool) -> Self {
        Self {
            format,
            filter,
            is_stream,
            held: Vec::new(),
            data: Vec::new(),
            is_named: false,
            after_carriage_return: false,
        }
    }

    /// Returns what the agent gets now.
    pub fn push(&mut self, chunk: Bytes, seen: &mut Seen) -> io::Result<Bytes> {
        let mut filtered = Vec::new();
        let mut rest = &chunk[..];
        while self.is_stream
            && let Some(end) = memchr::memchr2(b'\n', b'\r', rest)
        {
            let completes_crlf =
                self.after_carriage_return && end == 0 && self.held.is_empty() && rest[0] == b'\n';
            self.after_carriage_return = rest[end] == b'\r';
            self.held.extend(&rest[..end]);
            rest = &rest[end + 1..];
            if !completes_crlf {
                self.end_line(seen, &mut filtered);
            }
        }
        self.held.extend(rest);
        let most = if self.format.is_conversation() {
            MAX_EVENT
        } else {
            MAX_VECTORS
        };
        if self.held.len() + self.data.len() > most {
            let cause = format!("the reply has a part larger than {} MiB", most >> 20);
            return Err(io::Error::other(cause));
        }
        Ok(if self.filter.is_some() {
            filtered.into()
        } else {
            chunk
        })
    }

    /// At a clean end. Returns what the agent is still owed.
    pub fn finish(&mut self, seen: &mut Seen) -> io::Result<Bytes> {
        let mut filtered = Vec::new();
        if self.is_stream {
            // One ends its last line, and one its last event.
            self.end_line(seen, &mut filtered);
            self.end_line(seen, &mut filtered);
            return Ok(filtered.into());
        }
        let reply = if self.format.is_conversation() {
            serde_json::from_slice(&self.held)
        } else {
            embeddings::without_vectors(&self.held)
        };
        let passed = match reply {
            // Gemini streams a list, unless it is asked for events.
            Ok(Value::Array(events)) => {
                let mut passed = Vec::new();
                for event in events {
                    passed.extend(self.pass(event, seen));
                }
                Some(Value::Array(passed))
            }
            Ok(reply) => self.pass(reply, seen).into_iter().next(),
            Err(_) => None,
        };
        if self.filter.is_none() {
            return Ok(Bytes::new());
        }
        match passed {
            Some(reply) => Ok(reply.to_string().into()),
            None => Err(io::Error::other(
                "the reply can't be checked against the tool list",
            )),
        }
    }

    fn pass(&mut self, event: Value, seen: &mut Seen) -> Vec<Value> {
        self.format.observe(&event, seen);
        seen.observe_error(&event);
        if let Some(said) = &mut seen.said {
            self.format.transcribe(&event, said);
        }
        match &mut self.filter {
            Some(filter) => self.format.filter(event, filter),
            None => Vec::new(),
        }
    }

    fn end_line(&mut self, seen: &mut Seen, filtered: &mut Vec<u8>) {
        let line = std::mem::take(&mut self.held);
        self.is_named |= line.starts_with(b"event:");
        if let Some(data) = line.strip_prefix(b"data:") {
            self.data.extend(data);
            self.data.push(b'\n');
        } else if line.is_empty() {
            self.end_event(seen, filtered);
        } else if line.starts_with(b":") && self.filter.is_some() {
            filtered.extend(b":\n");
        }
    }

    fn end_event(&mut self, seen: &mut Seen, filtered: &mut Vec<u8>) {
        let data = std::mem::take(&mut self.data);
        let is_named = std::mem::take(&mut self.is_named);
        if data.trim_ascii() == b"[DONE]" {
            seen.is_unfinished = false;
            if self.filter.is_some() {
                filtered.extend(b"data: [DONE]\n\n");
            }
        }
        // Under a tool list, an event that can't be read is dropped.
        let Ok(event) = serde_json::from_slice(&data) else {
            return;
        };
        for event in self.pass(event, seen) {
            if is_named
                && let Some(name) = event["type"].as_str()
                && !name.contains(char::is_control)
            {
                filtered.extend(format!("event: {name}\n").bytes());
            }
            filtered.extend(format!("data: {event}\n\n").bytes());
        }
    }
}
