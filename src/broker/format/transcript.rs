//! What a turn's record keeps of one call: what the model was newly told, and what it answered.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::broker::value::{items, text};

/// In bytes, of all that is kept of one reply.
const MAX_KEPT: usize = 8 << 20;
const MAX_CALLS: usize = 1000;

/// A reply, put together from its pieces.
#[derive(Default)]
pub struct Said {
    pub text: String,
    pub reasoning: String,
    /// By their places in the reply.
    pub calls: BTreeMap<u64, Called>,
    kept: usize,
}

#[derive(Default)]
pub struct Called {
    pub id: String,
    pub name: String,
    /// JSON, or the free text that some tools take.
    pub arguments: String,
}

impl Said {
    fn has_room_for(&mut self, piece: &str) -> bool {
        self.kept = self.kept.saturating_add(piece.len());
        self.kept <= MAX_KEPT
    }

    pub(super) fn add_text(&mut self, piece: &Value) {
        if self.has_room_for(text(piece)) {
            self.text += text(piece);
        }
    }

    pub(super) fn add_reasoning(&mut self, piece: &Value) {
        if self.has_room_for(text(piece)) {
            self.reasoning += text(piece);
        }
    }

    pub(super) fn begin_call(&mut self, place: u64, id: &str, name: &str) {
        if self.calls.len() < MAX_CALLS && self.has_room_for(id) && self.has_room_for(name) {
            let called = Called {
                id: id.into(),
                name: name.into(),
                arguments: String::new(),
            };
            self.calls.insert(place, called);
        }
    }

    /// For a format that doesn't number its calls.
    pub(super) fn add_call(&mut self, id: &str, name: &str, arguments: &Value) {
        let place = self.calls.len() as u64;
        self.begin_call(place, id, name);
        self.add_arguments(place, arguments);
    }

    pub(super) fn add_arguments(&mut self, place: u64, piece: &Value) {
        let piece = match piece {
            Value::Null => return,
            Value::String(piece) => piece.clone(),
            whole => whole.to_string(),
        };
        if self.has_room_for(&piece)
            && let Some(call) = self.calls.get_mut(&place)
        {
            call.arguments += &piece;
        }
    }
}

/// The user's words, if a request ends with some. Agents put their own reminders before them.
pub fn last_prompt(body: &Value) -> Option<&str> {
    let messages = ["messages", "input", "contents"]
        .iter()
        .find_map(|key| body.get(key))?;
    if let Some(bare) = messages.as_str() {
        return Some(bare);
    }
    let last = items(messages)
        .iter()
        .rfind(|message| !matches!(text(&message["role"]), "system" | "developer"))
        .filter(|message| message["role"] == "user")?;
    let content = last.get("parts").unwrap_or(&last["content"]);
    content
        .as_str()
        .or_else(|| items(content).last()?["text"].as_str())
}

/// A tool's result as text. A picture or a document is only named.
pub fn plain(output: &Value) -> String {
    match output {
        Value::Null => String::new(),
        Value::String(whole) => whole.clone(),
        Value::Array(parts) => Vec::from_iter(parts.iter().map(plain_part)).join("\n"),
        other => other.to_string(),
    }
}

fn plain_part(part: &Value) -> String {
    match (part["text"].as_str(), text(&part["type"])) {
        (Some(words), _) => words.into(),
        (None, kind @ ("image" | "input_image" | "image_url" | "document" | "input_file")) => {
            format!("[{kind}]")
        }
        (None, _) => part.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::broker::format::{Format, anthropic, chat, gemini, responses};

    fn check(format: &dyn Format, events: &Value, id: &str) {
        let mut said = Said::default();
        for event in items(events) {
            format.transcribe(event, &mut said);
        }
        assert_eq!(
            (&*said.text, &*said.reasoning),
            ("Look.", "Hm."),
            "{events}"
        );
        let calls = said.calls.values();
        let calls: Vec<_> = calls
            .map(|call| (&*call.id, &*call.name, &*call.arguments))
            .collect();
        assert_eq!(calls, [(id, "ls", r#"{"a":1}"#)], "{events}");
    }

    #[test]
    fn a_reply_reads_the_same_in_each_format_whether_streamed_or_whole() {
        let delta =
            |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        let streamed = json!([
            delta(0, json!({"thinking": "Hm."})),
            delta(1, json!({"text": "Lo"})),
            delta(1, json!({"text": "ok."})),
            {"index": 2, "content_block": {"type": "tool_use", "id": "c", "name": "ls", "input": {}}},
            delta(2, json!({"partial_json": "{\"a\""})),
            delta(2, json!({"partial_json": ":1}"})),
        ]);
        check(&anthropic::Messages, &streamed, "c");
        let whole = json!([{"content": [
            {"type": "thinking", "thinking": "Hm."},
            {"type": "text", "text": "Look."},
            {"type": "tool_use", "id": "c", "name": "ls", "input": {"a": 1}},
        ]}]);
        check(&anthropic::Messages, &whole, "c");

        let delta = |delta| json!({"choices": [{"index": 0, "delta": delta}]});
        let streamed = json!([
            delta(json!({"reasoning_content": "Hm.", "content": "Lo"})),
            delta(
                json!({"content": "ok.", "tool_calls": [{"index": 0, "id": "c", "function": {"name": "ls", "arguments": "{\"a\""}}]})
            ),
            delta(json!({"tool_calls": [{"index": 0, "function": {"arguments": ":1}"}}]})),
        ]);
        check(&chat::Chat, &streamed, "c");
        let call = json!({"id": "c", "function": {"name": "ls", "arguments": "{\"a\":1}"}});
        let whole = json!([{"choices": [{"message": {"content": "Look.", "reasoning": "Hm.", "tool_calls": [call]}}]}]);
        check(&chat::Chat, &whole, "c");

        let output = json!([
            {"type": "reasoning", "summary": [{"text": "Hm."}]},
            {"type": "message", "content": [{"text": "Look."}]},
            {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{\"a\":1}"},
        ]);
        let done = |item| json!({"type": "response.output_item.done", "item": item});
        let mut streamed = Vec::from_iter(items(&output).iter().map(done));
        streamed.push(json!({"type": "response.completed", "response": {"output": output}}));
        let format = responses::Responses { stores: true };
        check(&format, &streamed.into(), "c");
        check(&format, &json!([{"output": output}]), "c");

        let parts = json!([
            {"text": "Hm.", "thought": true},
            {"text": "Look."},
            {"functionCall": {"name": "ls", "args": {"a": 1}}},
        ]);
        let whole = json!([{"candidates": [{"content": {"parts": parts}}]}]);
        check(&gemini::Gemini, &whole, "ls");
    }

    #[test]
    fn a_prompt_is_the_last_text_of_the_user_and_no_tools_result() {
        let asked = |content| json!({"messages": [{"role": "user", "content": content}]});
        assert_eq!(last_prompt(&asked(json!("fix it"))), Some("fix it"));
        let reminded = asked(json!([{"text": "a reminder"}, {"text": "fix it"}]));
        assert_eq!(last_prompt(&reminded), Some("fix it"));
        assert_eq!(last_prompt(&asked(json!([{"type": "tool_result"}]))), None);
    }
}
