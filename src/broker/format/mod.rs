//! The four layouts of requests and replies. Bodies stay loose JSON, since agents run ahead of any schema.

pub mod anthropic;
pub mod chat;
pub mod gemini;
pub mod responses;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use super::Refusal;
use super::gate::Gate;
use crate::policy::{ModelLayer, Provider, Usage};

pub trait Format: Sync {
    /// Removes or refuses what the policy doesn't grant. `body` is an object.
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal>;

    /// The output limit that was asked for, and how many answers it applies to.
    fn output_asked(&self, body: &Value) -> (Option<u64>, u64);

    fn limit_output(&self, body: &mut Value, limit: u64, provider: &Provider);

    /// The tool results that the model has not seen yet.
    fn new_results(&self, body: &Value) -> Vec<ToolResult>;

    /// Takes in one event of a stream, or a whole reply.
    fn observe(&self, event: &Value, seen: &mut Seen);

    /// What the agent gets in the place of one event, or of a whole reply, under a tool list.
    fn filter(&self, event: Value, filter: &mut Filter) -> Vec<Value>;
}

/// The results of one request that the breakers look at. Each costs a search of the request.
const MAX_RESULTS: usize = 32;

/// The start of a call, and a hash of all of it.
fn describe(call: &[&Value]) -> String {
    let (written, mut hasher) = (serde_json::to_string(call).unwrap_or_default(), DefaultHasher::new());
    written.hash(&mut hasher);
    format!("{written:.256} {:x}", hasher.finish())
}

pub struct ToolResult {
    /// Tells a retry of a request from a new result.
    pub place: String,
    /// The tool's name and arguments, as `describe` gives them.
    pub call: String,
    pub output: Value,
    pub is_error: bool,
}

/// What a reply has said so far.
#[derive(Default)]
pub struct Seen {
    pub usage: Usage,
    /// Until then the counts are only a start.
    pub usage_is_final: bool,
    pub tool_calls: u64,
    pub refused: bool,
    /// For formats whose later events report only some of the counts.
    reported: Value,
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
        Self { policy: policy.clone(), hides_usage, blocked: Vec::new(), calls: BTreeMap::new() }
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
        (!allowed).then(|| format!("[agentnode: the tool `{name}` is not allowed, so this call was not made.]"))
    }

    fn is_blocked(&self, place: (u64, u64)) -> bool {
        self.calls.get(&place) == Some(&None)
    }

    fn blocked_all(&self, choice: u64) -> bool {
        !self.calls.is_empty() && self.calls.iter().all(|(place, passed)| place.0 != choice || passed.is_none())
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value.as_u64().or(value.as_f64().map(|float| float as u64)).unwrap_or(0)
}

/// Some servers take 0 and -1 for no limit.
fn limit(value: &Value) -> Option<u64> {
    Some(number(value)).filter(|limit| *limit > 0)
}

/// The number of answers. One that a server might read, and we can't, must not count as 1.
fn copies(value: &Value) -> u64 {
    if value.is_null() { 1 } else { value.as_u64().map_or(128, |count| count.max(1)) }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The objects in the list under `key`. Unlike indexing, this adds no key and never panics.
fn objects_mut<'a>(value: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter(|item| item.is_object())
}

pub fn remove(value: &mut Value, key: &str) -> Option<Value> {
    value.as_object_mut()?.shift_remove(key).filter(|removed| !removed.is_null())
}

/// OpenAI's convention, in which the input includes the cached tokens.
fn inclusive_usage(input: &Value, details: &Value, output: u64) -> Usage {
    let (cache_read_tokens, cache_write_tokens) =
        (number(&details["cached_tokens"]), number(&details["cache_write_tokens"]));
    Usage {
        input_tokens: number(input).saturating_sub(cache_read_tokens).saturating_sub(cache_write_tokens),
        cache_read_tokens,
        cache_write_tokens,
        output_tokens: output,
        long_cache_write_tokens: number(&details["cache_write_tokens_details"]["ttl_12h_tokens"]),
    }
}
