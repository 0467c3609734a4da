//! A package's messages, which have OpenAI's shape, to and from each provider's own.

use std::collections::HashMap;

use serde_json::{Value, json};

/// Where providers put a model's reasoning, or its signature, in a message or a tool call.
const REASONING: [&str; 4] = [
    "reasoning_content",
    "reasoning_details",
    "reasoning",
    "extra_content",
];

/// The model's messages as the provider sent them. Providers want their reasoning and its
/// signatures back in the next round. The host keeps them, so that this works however a package
/// copies a reply into its messages.
#[derive(Default)]
pub struct Originals(HashMap<String, Value>);

impl Originals {
    fn key(message: &Value) -> String {
        match message["tool_calls"].get(0) {
            Some(call) => format!("call {}", call["id"]),
            None => format!("text {}", message["content"]),
        }
    }

    /// Some providers give calls no id, or the same one in each round. Such a call gets one of
    /// ours.
    pub fn keep(&mut self, completion: &mut Value, original: &Value) {
        let is_taken = self.0.contains_key(&Self::key(completion));
        let round = self.0.len();
        for (position, call) in completion["tool_calls"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .enumerate()
        {
            if is_taken || call["id"] == "" {
                // Mistral takes nine letters and digits, and nothing else.
                call["id"] = format!("c{round:04}n{position:03}").into();
            }
        }
        self.0.insert(Self::key(completion), original.clone());
    }

    fn of(&self, message: &Value) -> &Value {
        match self.0.get(&Self::key(message)) {
            Some(original) if message["role"] == "assistant" => original,
            _ => &Value::Null,
        }
    }
}

fn copy_reasoning(from: &Value, to: &mut Value) {
    for key in REASONING {
        if !from[key].is_null() {
            to[key] = from[key].clone();
        }
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn tool_call(id: &Value, name: &Value, arguments: &str) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    json!({
        "id": text(id),
        "type": "function",
        "function": {"name": text(name), "arguments": arguments},
    })
}

/// A message in OpenAI's shape, with text and tool calls and nothing else.
pub fn plain(message: &Value) -> Option<Value> {
    let role = message["role"]
        .as_str()
        .filter(|role| ["system", "user", "assistant", "tool"].contains(role))?;
    let content = match &message["content"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        parts => parts
            .as_array()?
            .iter()
            .map(|part| part["text"].as_str())
            .collect::<Option<_>>()?,
    };
    let mut plain = json!({"role": role, "content": content});
    let call = |call: &Value| {
        Some(tool_call(
            &call["id"],
            &call["function"]["name"],
            call["function"]["arguments"].as_str()?,
        ))
    };
    if list(&message["tool_calls"]).next().is_some() {
        plain["tool_calls"] = list(&message["tool_calls"])
            .map(call)
            .collect::<Option<_>>()?;
    }
    if role == "tool" {
        plain["tool_call_id"] = message["tool_call_id"].as_str()?.into();
    }
    Some(plain)
}

pub fn length(message: &Value) -> u64 {
    let texts = ["content", "tool_call_id"]
        .into_iter()
        .filter_map(|key| message[key].as_str());
    let calls = list(&message["tool_calls"]).map(|call| call.to_string().len());
    texts
        .map(|text| text.chars().count())
        .chain(calls)
        .sum::<usize>() as u64
}

pub fn for_chat(
    model: &str,
    mut messages: Vec<Value>,
    tools: &[Value],
    originals: &Originals,
) -> Value {
    for message in &mut messages {
        let original = originals.of(message);
        copy_reasoning(original, message);
        let calls = message
            .get_mut("tool_calls")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        for (call, original) in calls.zip(list(&original["tool_calls"])) {
            copy_reasoning(original, call);
        }
    }
    let mut request = json!({"model": model, "messages": messages});
    if !tools.is_empty() {
        let offer = |tool| json!({"type": "function", "function": described(tool, "parameters")});
        request["tools"] = tools.iter().map(offer).collect();
    }
    request
}

/// Providers differ in what they call a tool's schema.
fn described(tool: &Value, schema_key: &str) -> Value {
    json!({
        "name": tool["name"],
        "description": tool["description"],
        schema_key: tool["input_schema"],
    })
}

pub fn from_chat(reply: &Value) -> Value {
    let choice = &reply["choices"][0];
    let content: String = match &choice["message"]["content"] {
        Value::String(text) => text.clone(),
        // Mistral's reasoning models answer in parts.
        parts => list(parts)
            .filter_map(|part| part["text"].as_str())
            .collect(),
    };
    let call = |call: &Value| {
        let function = &call["function"];
        let arguments = function["arguments"]
            .as_str()
            .map_or_else(|| function["arguments"].to_string(), String::from);
        tool_call(&call["id"], &function["name"], &arguments)
    };
    let calls: Vec<_> = list(&choice["message"]["tool_calls"]).map(call).collect();
    let calls = Some(calls).filter(|calls| !calls.is_empty());
    json!({"content": content, "tool_calls": calls, "finish_reason": choice["finish_reason"]})
}

pub fn for_anthropic(
    model: &str,
    messages: &[Value],
    tools: &[Value],
    originals: &Originals,
    max_tokens: u64,
) -> Value {
    let (system, rest): (Vec<_>, Vec<_>) = messages
        .iter()
        .partition(|message| message["role"] == "system");
    let messages: Vec<_> = rest
        .into_iter()
        .map(|message| as_anthropic(message, originals))
        .collect();
    let mut request = json!({"model": model, "max_tokens": max_tokens, "messages": messages});
    if !system.is_empty() {
        request["system"] = system
            .iter()
            .filter_map(|message| message["content"].as_str())
            .collect::<Vec<_>>()
            .join("\n\n")
            .into();
    }
    if !tools.is_empty() {
        let offer = |tool| described(tool, "input_schema");
        request["tools"] = tools.iter().map(offer).collect();
    }
    request
}

fn as_anthropic(message: &Value, originals: &Originals) -> Value {
    if message["role"] == "tool" {
        let result = json!({
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        });
        return json!({"role": "user", "content": [result]});
    }
    // Thinking is signed along with its place among the other blocks.
    let original = originals.of(message);
    let as_given = from_anthropic(original);
    if !original.is_null()
        && ["content", "tool_calls"]
            .iter()
            .all(|key| as_given[key] == message[key])
    {
        return json!({"role": "assistant", "content": original["content"]});
    }
    let thinking = list(&original["content"])
        .filter(|block| {
            matches!(
                block["type"].as_str(),
                Some("thinking" | "redacted_thinking")
            )
        })
        .cloned();
    let text =
        (message["content"] != "").then(|| json!({"type": "text", "text": message["content"]}));
    let uses = list(&message["tool_calls"]).map(tool_use);
    let content: Vec<_> = thinking.chain(text).chain(uses).collect();
    json!({"role": message["role"], "content": content})
}

fn tool_use(call: &Value) -> Value {
    let arguments = call["function"]["arguments"].as_str().unwrap_or_default();
    json!({
        "type": "tool_use",
        "id": call["id"],
        "name": call["function"]["name"],
        "input": serde_json::from_str(arguments).unwrap_or(json!({})),
    })
}

pub fn from_anthropic(reply: &Value) -> Value {
    let content: String = list(&reply["content"])
        .filter_map(|block| block["text"].as_str())
        .collect();
    let uses = list(&reply["content"]).filter(|block| block["type"] == "tool_use");
    let calls: Vec<_> = uses
        .map(|block| tool_call(&block["id"], &block["name"], &block["input"].to_string()))
        .collect();
    json!({
        "content": content,
        "tool_calls": Some(calls).filter(|calls| !calls.is_empty()),
        "finish_reason": reply["stop_reason"],
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The message that a package sends back for a completion.
    fn echo(completion: &Value) -> Value {
        plain(&json!({"role": "assistant", "content": completion["content"], "tool_calls": completion["tool_calls"]}))
            .unwrap()
    }

    #[test]
    fn each_round_gets_its_own_reasoning_back_though_the_calls_have_no_ids() {
        let mut originals = Originals::default();
        let messages = ["first", "second"].map(|round| {
            let call =
                json!({"id": "", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"signature": round}});
            let message = json!({"content": null, "reasoning_content": round, "tool_calls": [call]});
            let mut completion = from_chat(&json!({"choices": [{"message": message}]}));
            originals.keep(&mut completion, &message);
            echo(&completion)
        });
        let sent = for_chat("m", messages.into(), &[], &originals);
        for (message, round) in list(&sent["messages"]).zip(["first", "second"]) {
            assert_eq!(
                [
                    &message["reasoning_content"],
                    &message["tool_calls"][0]["extra_content"]["signature"]
                ],
                [round; 2]
            );
        }
    }

    #[test]
    fn signed_thinking_goes_back_in_its_place_and_a_packages_edit_is_kept() {
        let thinking = json!({"type": "thinking", "thinking": "", "signature": "s"});
        let reply = json!({"content": [{"type": "text", "text": "a"}, thinking, {"type": "tool_use", "id": "t", "name": "f", "input": {}}]});
        let mut originals = Originals::default();
        let mut completion = from_anthropic(&reply);
        originals.keep(&mut completion, &reply);
        let sent = |message| {
            for_anthropic("m", &[message], &[], &originals, 1)["messages"][0]["content"].take()
        };
        assert_eq!(sent(echo(&completion)), reply["content"]);
        completion["content"] = "edited".into();
        let edited = sent(echo(&completion));
        assert_eq!(
            (&edited[0], &edited[1]["text"]),
            (&thinking, &json!("edited"))
        );
    }
}
