//! What the meter has read of a reply.

use serde_json::Value;

use super::Said;
use crate::broker::value::{number, text};
use crate::policy::{Service, Usage};

const MAX_ERROR: usize = 500;

/// What a reply has said so far.
#[derive(Default)]
pub struct Seen {
    pub usage: Usage,
    /// Until then the counts are only a start.
    pub usage_is_final: bool,
    pub tool_calls: u64,
    pub refused: bool,
    pub service: Service,
    /// The provider's words, if it reported one.
    pub error: Option<String>,
    /// The size of what the model has written in a stream.
    pub output_bytes: u64,
    /// A stream has begun, and has not come to its proper end.
    pub is_unfinished: bool,
    /// `None` unless somebody listens.
    pub said: Option<Said>,
    /// For formats whose later events report only some of the counts.
    pub(super) reported: Value,
}

impl Seen {
    /// Every format reports an error in the same way, in a stream or as a whole reply.
    pub fn observe_error(&mut self, event: &Value) {
        let error = event
            .get("response")
            .unwrap_or(event)
            .get("error")
            .filter(|error| !error.is_null());
        if error.is_some() || matches!(text(&event["type"]), "error" | "response.failed") {
            let error = error.unwrap_or(event);
            self.error = Some(
                text(error.get("message").unwrap_or(error))
                    .chars()
                    .take(MAX_ERROR)
                    .collect(),
            );
        }
    }

    pub(super) fn observe_tier(&mut self, tier: &Value) {
        if let Some(tier) = tier.as_str() {
            self.service.tier = tier.to_ascii_lowercase();
        }
    }
}

/// The size of the text in a piece of a reply, without its labels.
pub(super) fn written_bytes(piece: &Value) -> u64 {
    match piece {
        Value::String(written) => written.len() as u64,
        Value::Array(pieces) => pieces.iter().map(written_bytes).sum(),
        Value::Object(fields) => {
            let written = fields
                .iter()
                .filter(|(key, _)| !matches!(key.as_str(), "type" | "role"));
            written.map(|(_, piece)| written_bytes(piece)).sum()
        }
        _ => 0,
    }
}

/// OpenAI's convention, in which the input includes the cached tokens.
pub(super) fn inclusive_usage(input: &Value, details: &Value, output: u64) -> Usage {
    let cache_read_tokens = number(&details["cached_tokens"]);
    let cache_write_tokens = number(&details["cache_write_tokens"]);
    Usage {
        input_tokens: number(input)
            .saturating_sub(cache_read_tokens)
            .saturating_sub(cache_write_tokens),
        cache_read_tokens,
        cache_write_tokens,
        output_tokens: output,
        long_cache_write_tokens: number(&details["cache_write_tokens_details"]["ttl_12h_tokens"]),
    }
}
