//! The layouts of requests and replies. Bodies stay loose JSON, since agents run ahead of any
//! schema.
//!
//! Nothing in a body is trusted. Start reading at [`Format`], and then at `police` in
//! `anthropic.rs`, which holds a request to the policy. `filter.rs` holds a reply to the tool list.

pub mod anthropic;
pub mod chat;
pub mod embeddings;
mod filter;
pub mod gemini;
pub mod responses;
mod round;
mod seen;
mod transcript;

use serde_json::Value;

use super::Refusal;
use super::gate::Gate;
use super::value::number;
use crate::policy::Provider;
pub use filter::Filter;
use round::{MAX_RESULTS, conversation_of};
pub use round::{Round, ToolCall, ToolResult};
pub use seen::Seen;
use seen::{inclusive_usage, written_bytes};
pub use transcript::{Called, Said, last_prompt, plain};

pub trait Format: Sync {
    /// `false` if the model writes nothing. Such a call has no tools, and is not a step.
    fn is_conversation(&self) -> bool {
        true
    }

    /// Removes or refuses what the policy doesn't grant. `body` is an object.
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal>;

    /// The output limit that was asked for, and how many answers it applies to.
    fn output_asked(&self, body: &Value) -> (Option<u64>, u64);

    fn limit_output(&self, body: &mut Value, limit: u64, provider: &Provider);

    /// How to have the provider count the input of the request to `path`, if it can count all of
    /// it.
    fn count(&self, path: &str, model: &str, body: &Value) -> Option<Count>;

    fn round(&self, body: &Value) -> Round;

    /// Takes in one event of a stream, or a whole reply.
    fn observe(&self, event: &Value, seen: &mut Seen);

    /// As `observe`, for the turn's record.
    fn transcribe(&self, event: &Value, said: &mut Said);

    /// What the agent gets in the place of one event, or of a whole reply, under a tool list.
    fn filter(&self, event: Value, filter: &mut Filter) -> Vec<Value>;
}

/// A request to the provider's free route for counting tokens.
pub struct Count {
    pub path: String,
    pub body: Value,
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
