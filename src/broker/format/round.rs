//! What the breakers see of a request: the tool results that the model has not seen yet.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::broker::value::{items, remove, text};

/// The results of one request that the breakers look at. Each costs a search of the request.
pub const MAX_RESULTS: usize = 32;
const MAX_SUMMARY: usize = 160;
/// Commands that pass time, and the agents' tools for a command that runs in the background.
const WAITING_WORDS: [&str; 7] = [
    "sleep",
    "wait",
    "wait_agent",
    "write_stdin",
    "BashOutput",
    "TaskOutput",
    "Monitor",
];

#[derive(Default)]
pub struct Round {
    /// Tells one conversation from another, such as a sub-agent's.
    pub conversation: u64,
    pub results: Vec<ToolResult>,
}

pub struct ToolResult {
    /// Tells a retry of a request from a new result.
    pub place: String,
    /// Of its call, as `Format::transcribe` gives that.
    pub id: String,
    pub call: ToolCall,
    pub output: Value,
    pub is_error: bool,
}

pub struct ToolCall {
    /// Of the tool's name and all its arguments.
    pub hash: u64,
    /// Their start, for the user. These are the model's words.
    pub summary: String,
    pub waits: bool,
}

impl ToolCall {
    /// `arguments` is JSON, or text that may hold JSON.
    pub fn new(name: &str, arguments: &Value) -> Self {
        let parsed = arguments
            .as_str()
            .and_then(|written| serde_json::from_str(written).ok());
        let mut arguments = parsed.unwrap_or_else(|| arguments.clone());
        // A model words this afresh each time that it runs the same command.
        if arguments.get("command").is_some() {
            remove(&mut arguments, "description");
        }
        let written = format!(
            "{name} {}",
            arguments
                .as_str()
                .map_or_else(|| arguments.to_string(), String::from)
        );
        let mut hasher = DefaultHasher::new();
        written.hash(&mut hasher);
        let unescaped = written.replace("\\n", " ");
        let mut words = unescaped.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        Self {
            hash: hasher.finish(),
            summary: format!("`{written:.MAX_SUMMARY$}`"),
            waits: words.any(|word| WAITING_WORDS.contains(&word)),
        }
    }
}

/// A conversation is known by what the user said before the model first spoke.
pub fn conversation_of(messages: &[Value]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for message in messages {
        if matches!(text(&message["role"]), "assistant" | "model")
            || text(&message["type"]).ends_with("_call")
        {
            break;
        }
        if message["role"] != "user" {
            continue;
        }
        let content = message.get("parts").unwrap_or(&message["content"]);
        // Agents send the same text now bare, and now as a block that is marked for the cache.
        if let Some(bare) = content.as_str() {
            bare.hash(&mut hasher);
        }
        for part in items(content) {
            text(&part["text"]).hash(&mut hasher);
        }
    }
    hasher.finish()
}
