//! Turns one of AWS's binary event streams into the server-sent events that Anthropic would send.

use std::io;

use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use aws_smithy_types::event_stream::Message;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::BytesMut;
use futures::StreamExt;
use serde_json::{Value, json};

use crate::broker::request::Chunks;
use crate::broker::value::{remove, text};

pub const CONTENT_TYPE: &[u8] = b"application/vnd.amazon.eventstream";

struct Decoding {
    chunks: Chunks,
    decoder: MessageFrameDecoder,
    buffer: BytesMut,
    /// Some of a frame has come, and not all of it.
    is_within_frame: bool,
}

pub fn as_server_sent_events(chunks: Chunks) -> Chunks {
    let decoding = Decoding {
        chunks,
        decoder: MessageFrameDecoder::new_with_size_limits(),
        buffer: BytesMut::new(),
        is_within_frame: false,
    };
    let events = futures::stream::try_unfold(decoding, |mut decoding| async {
        let Some(message) = decoding.next_message().await? else {
            return Ok(None);
        };
        Ok(Some((event_of(&message)?.into(), decoding)))
    });
    events.boxed()
}

impl Decoding {
    async fn next_message(&mut self) -> io::Result<Option<Message>> {
        loop {
            let decoded = self.decoder.decode_frame(&mut self.buffer);
            // The decoder's own words could quote the frame.
            let decoded =
                decoded.map_err(|_| io::Error::other("a frame of the reply is damaged"))?;
            if let DecodedFrame::Complete(message) = decoded {
                self.is_within_frame = !self.buffer.is_empty();
                return Ok(Some(message));
            }
            match self.chunks.next().await.transpose()? {
                Some(chunk) => {
                    self.is_within_frame |= !chunk.is_empty();
                    self.buffer.extend_from_slice(&chunk);
                }
                None if self.is_within_frame => return Err(io::ErrorKind::UnexpectedEof.into()),
                None => return Ok(None),
            }
        }
    }
}

fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    let mut headers = message.headers().iter();
    let found = headers.find(|header| header.name().as_str() == name)?;
    Some(found.value().as_string().ok()?.as_str())
}

/// Empty for a frame that Anthropic has no event for.
fn event_of(message: &Message) -> io::Result<String> {
    let payload: Value = serde_json::from_slice(message.payload()).unwrap_or_default();
    let mut event: Value = match header(message, ":message-type") {
        Some("event") if header(message, ":event-type") == Some("chunk") => {
            let bytes = STANDARD.decode(text(&payload["bytes"]));
            serde_json::from_slice(&bytes.map_err(io::Error::other)?)?
        }
        Some("event") => return Ok(String::new()),
        _ => error_of(message, &payload),
    };
    remove(&mut event, "amazon-bedrock-invocationMetrics");
    match event["type"].as_str() {
        Some(name) if !name.contains(char::is_control) => {
            Ok(format!("event: {name}\ndata: {event}\n\n"))
        }
        _ => Ok(String::new()),
    }
}

/// Throttling too comes as a frame, after the 200. Clients choose by the type whether to try again.
fn error_of(message: &Message, payload: &Value) -> Value {
    let code = header(message, ":exception-type").or(header(message, ":error-code"));
    let kind = match code {
        Some("throttlingException") => "rate_limit_error",
        Some("serviceUnavailableException") => "overloaded_error",
        Some("validationException") => "invalid_request_error",
        _ => "api_error",
    };
    let words = payload["message"]
        .as_str()
        .or(header(message, ":error-message"))
        .or(code);
    json!({"type": "error", "error": {"type": kind, "message": words}})
}

#[cfg(test)]
mod tests {
    use aws_smithy_eventstream::frame::write_message_to;
    use aws_smithy_types::event_stream::{Header, HeaderValue};

    use super::*;

    fn frame(headers: [(&'static str, &'static str); 2], payload: Value) -> Vec<u8> {
        let headers =
            headers.map(|(name, value)| Header::new(name, HeaderValue::String(value.into())));
        let mut bytes = Vec::new();
        write_message_to(
            &Message::new_from_parts(headers.into(), payload.to_string()),
            &mut bytes,
        )
        .unwrap();
        bytes
    }

    /// What comes out when the bytes arrive one by one, and whether that ended well.
    async fn decoded(bytes: &[u8]) -> (String, bool) {
        let singly = Vec::from_iter(bytes.iter().map(|byte| Ok(vec![*byte].into())));
        let mut events = as_server_sent_events(futures::stream::iter(singly).boxed());
        let mut said = String::new();
        while let Some(event) = events.next().await {
            let Ok(event) = event else {
                return (said, false);
            };
            said += str::from_utf8(&event).unwrap();
        }
        (said, true)
    }

    #[tokio::test]
    async fn frames_become_events_and_a_cut_or_damaged_one_is_an_error() {
        let chunk = frame(
            [(":message-type", "event"), (":event-type", "chunk")],
            json!({"bytes": STANDARD.encode("{\n\"type\": \"ping\"}")}),
        );
        let throttled = frame(
            [
                (":message-type", "exception"),
                (":exception-type", "throttlingException"),
            ],
            json!({"message": "Slow down"}),
        );
        let ping = "event: ping\ndata: {\"type\":\"ping\"}\n\n";
        let error = r#"{"type":"error","error":{"type":"rate_limit_error","message":"Slow down"}}"#;
        let mut both = [chunk.clone(), throttled].concat();
        assert_eq!(
            decoded(&both).await,
            (format!("{ping}event: error\ndata: {error}\n\n"), true)
        );
        for length in chunk.len() + 1..both.len() {
            assert_eq!(decoded(&both[..length]).await, (ping.into(), false));
        }
        both[chunk.len() + 30] ^= 1;
        assert_eq!(decoded(&both).await, (ping.into(), false));
    }
}
