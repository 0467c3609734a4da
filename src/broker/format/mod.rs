//! The four layouts of requests and replies. Bodies stay loose JSON, since agents run ahead of any schema.

pub mod anthropic;
pub mod chat;
pub mod gemini;
pub mod responses;
mod round;

use std::collections::BTreeMap;

use serde_json::Value;

use super::Refusal;
use super::gate::Gate;
use crate::policy::{ModelLayer, Provider, Service, Usage};
use round::{MAX_RESULTS, conversation_of};
pub use round::{Round, ToolCall, ToolResult};

pub trait Format: Sync {
    /// Removes or refuses what the policy doesn't grant. `body` is an object.
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal>;

    /// The output limit that was asked for, and how many answers it applies to.
    fn output_asked(&self, body: &Value) -> (Option<u64>, u64);

    fn limit_output(&self, body: &mut Value, limit: u64, provider: &Provider);

    /// How to have the provider count the input of the request to `path`, if it can count all of it.
    fn count(&self, path: &str, model: &str, body: &Value) -> Option<Count>;

    fn round(&self, body: &Value) -> Round;

    /// Takes in one event of a stream, or a whole reply.
    fn observe(&self, event: &Value, seen: &mut Seen);

    /// What the agent gets in the place of one event, or of a whole reply, under a tool list.
    fn filter(&self, event: Value, filter: &mut Filter) -> Vec<Value>;
}

/// A request to the provider's free route for counting tokens.
pub struct Count {
    pub path: String,
    pub body: Value,
}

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
    /// For formats whose later events report only some of the counts.
    reported: Value,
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

    fn observe_tier(&mut self, tier: &Value) {
        if let Some(tier) = tier.as_str() {
            self.service.tier = tier.to_ascii_lowercase();
        }
    }
}

const MAX_ERROR: usize = 500;

/// The size of the text in a piece of a reply, without its labels.
fn written_bytes(piece: &Value) -> u64 {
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

/// A copy with only these fields, which are separated by spaces.
fn only(body: &Value, fields: &str) -> Value {
    fields
        .split_whitespace()
        .filter_map(|key| Some((key, body.get(key)?.clone())))
        .collect()
}

/// The state of the tool list over one reply.
pub struct Filter {
    policy: ModelLayer,
    /// The broker asked for a last chunk with the usage, which the agent doesn't expect.
    hides_usage: bool,
    blocked: Vec<String>,
    /// By a call's place in the reply: its place among those that passed, or `None`.
    calls: BTreeMap<(u64, u64), Option<u64>>,
}

impl Filter {
    pub fn new(policy: &ModelLayer, hides_usage: bool) -> Self {
        Self {
            policy: policy.clone(),
            hides_usage,
            blocked: Vec::new(),
            calls: BTreeMap::new(),
        }
    }

    pub fn newly_blocked(&mut self) -> Vec<String> {
        std::mem::take(&mut self.blocked)
    }

    /// `None` if the call may pass; otherwise the text that stands in its place.
    fn check(&mut self, place: (u64, u64), namespace: Option<&str>, name: &str) -> Option<String> {
        let allowed = !name.is_empty() && self.policy.allows_tool(namespace, name);
        let position = self
            .calls
            .iter()
            .filter(|(other, passed)| other.0 == place.0 && **other != place && passed.is_some())
            .count() as u64;
        self.calls.insert(place, allowed.then_some(position));
        self.blocked.extend((!allowed).then(|| name.to_owned()));
        (!allowed).then(|| {
            format!("[agentnode: the tool `{name}` is not allowed, so this call was not made.]")
        })
    }

    fn is_blocked(&self, place: (u64, u64)) -> bool {
        self.calls.get(&place) == Some(&None)
    }

    fn blocked_all(&self, choice: u64) -> bool {
        !self.calls.is_empty()
            && self
                .calls
                .iter()
                .all(|(place, passed)| place.0 != choice || passed.is_none())
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .or(value.as_f64().map(|float| float as u64))
        .unwrap_or(0)
}

/// Some servers take 0 and -1 for no limit.
fn limit(value: &Value) -> Option<u64> {
    Some(number(value)).filter(|limit| *limit > 0)
}

/// The number of answers. One that a server might read, and we can't, must not count as 1.
fn copies(value: &Value) -> u64 {
    if value.is_null() {
        1
    } else {
        value.as_u64().map_or(128, |count| count.max(1))
    }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The objects in the list under `key`. Unlike indexing, this adds no key and never panics.
fn objects_mut<'a>(
    value: &'a mut Value,
    key: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value
        .get_mut(key)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(|item| item.is_object())
}

pub fn remove(value: &mut Value, key: &str) -> Option<Value> {
    value
        .as_object_mut()?
        .shift_remove(key)
        .filter(|removed| !removed.is_null())
}

/// OpenAI's convention, in which the input includes the cached tokens.
fn inclusive_usage(input: &Value, details: &Value, output: u64) -> Usage {
    let (cache_read_tokens, cache_write_tokens) = (
        number(&details["cached_tokens"]),
        number(&details["cache_write_tokens"]),
    );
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
