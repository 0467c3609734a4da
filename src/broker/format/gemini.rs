//! Google's Gemini API. The model is in the path.

use serde_json::{Value, json};

use super::{
    Count, Filter, Format, MAX_RESULTS, Round, Said, Seen, ToolCall, ToolResult, conversation_of,
    copies, limit, written_bytes,
};
use crate::broker::Refusal;
use crate::broker::gate::{Gate, Tool};
use crate::broker::value::{items, number, objects_mut, only, remove, text};
use crate::policy::{Provider, Usage};

const FIELDS: &str = "model contents systemInstruction tools toolConfig safetySettings generationConfig \
    generateContentRequest continuationToken store labels serviceTier cacheControl";
const COUNTED_FIELDS: &str =
    "contents systemInstruction tools toolConfig generationConfig cachedContent";
/// The keys beneath these are the user's own.
const FREE_FORM: [&str; 9] = [
    "schema",
    "args",
    "response",
    "parameters",
    "parametersJsonSchema",
    "responseSchema",
    "responseJsonSchema",
    "labels",
    "partMetadata",
];

pub struct Gemini;

/// The API takes `snake_case` too, and a lone object for a list. One spelling is checked and sent.
pub(super) fn normalise(value: &mut Value) -> Result<(), Refusal> {
    if let Value::Array(list) = value {
        for item in list {
            normalise(item)?;
        }
        return Ok(());
    }
    let Value::Object(object) = value else {
        return Ok(());
    };
    for (key, mut inner) in std::mem::take(object) {
        let key = camel_case(&key);
        if inner.is_object()
            && ["contents", "parts", "tools", "functionDeclarations"].contains(&key.as_str())
        {
            inner = json!([inner]);
        }
        if !FREE_FORM.contains(&key.as_str()) {
            normalise(&mut inner)?;
        }
        if object.insert(key, inner).is_some() {
            return Err(Refusal::malformed("a key is given in two spellings"));
        }
    }
    Ok(())
}

fn camel_case(key: &str) -> String {
    let mut words = key.split('_');
    let mut joined = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut letters = word.chars();
        if let Some(first) = letters.next() {
            joined.extend(first.to_uppercase());
        }
        joined.extend(letters);
    }
    joined
}

fn police_tools(body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
    for tools in objects_mut(body, "tools") {
        gate.filter_tools(tools, "functionDeclarations", |declaration| {
            Tool::Client(text(&declaration["name"]))
        })?;
        // Every other key names a tool that Google runs.
        let keys: Vec<_> = tools
            .as_object()
            .into_iter()
            .flat_map(|tools| tools.keys())
            .cloned()
            .collect();
        for key in keys {
            if key != "functionDeclarations" {
                gate.hosted_field(tools, &key, &key);
            }
        }
    }
    let kept: Vec<_> = items(&body["tools"])
        .iter()
        .filter(|tools| tools.as_object().is_some_and(|tools| !tools.is_empty()))
        .cloned()
        .collect();
    if kept.is_empty() {
        remove(body, "tools");
        remove(body, "toolConfig");
    } else {
        body["tools"] = kept.into();
    }
    Ok(())
}

fn narrow_tool_choice(body: &mut Value, gate: &Gate<'_>) {
    if let Some(calling) = body.pointer_mut("/toolConfig/functionCallingConfig")
        && let Some(Value::Array(names)) = calling.get_mut("allowedFunctionNames")
        && !names.is_empty()
    {
        names.retain(|name| gate.policy.allows_tool(None, text(name)));
        // An empty list would allow every tool.
        if names.is_empty() {
            *calling = json!({"mode": "NONE"});
        }
    }
}

fn parts(content: &Value) -> impl Iterator<Item = &Value> {
    items(&content["parts"]).iter()
}

impl Format for Gemini {
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
        normalise(body)?;
        gate.check_fields(body, FIELDS, &["cachedContent"])?;
        gate.usual_tier(body, "serviceTier");
        gate.continues_reply |= !body["continuationToken"].is_null();
        if gate.policy.account_state != Some(true) && !body["store"].is_null() {
            body["store"] = false.into();
        }
        if let Some(model) = body["model"].as_str() {
            gate.check_model(model.trim_start_matches("models/"))?;
        }
        if let Some(inner) = body.get_mut("generateContentRequest")
            && inner.is_object()
        {
            self.police(inner, gate)?;
        }
        police_tools(body, gate)?;
        narrow_tool_choice(body, gate);
        gate.check_inputs(&body["contents"])?;
        gate.check_inputs(&body["systemInstruction"])
    }

    fn output_asked(&self, body: &Value) -> (Option<u64>, u64) {
        let config = &body["generationConfig"];
        (
            limit(&config["maxOutputTokens"]),
            copies(&config["candidateCount"]),
        )
    }

    fn limit_output(&self, body: &mut Value, limit: u64, _: &Provider) {
        if !body["generationConfig"].is_object() {
            body["generationConfig"] = json!({});
        }
        body["generationConfig"]["maxOutputTokens"] = limit.into();
    }

    fn count(&self, path: &str, model: &str, body: &Value) -> Option<Count> {
        let (path_of_model, _) = path.rsplit_once(':')?;
        let mut request = only(body, COUNTED_FIELDS);
        request["model"] = format!("models/{model}").into();
        Some(Count {
            path: format!("{path_of_model}:countTokens"),
            body: json!({"generateContentRequest": request}),
        })
    }

    fn round(&self, body: &Value) -> Round {
        let contents = items(&body["contents"]);
        let Some(last) = contents
            .iter()
            .rposition(|content| content["role"] == "model")
        else {
            return Round::default();
        };
        let calls = parts(&contents[last]).filter_map(|part| part.get("functionCall"));
        let results = contents[last..]
            .iter()
            .flat_map(parts)
            .filter_map(|part| part.get("functionResponse"));
        let results =
            calls
                .zip(results)
                .take(MAX_RESULTS)
                .enumerate()
                .map(|(position, (call, result))| ToolResult {
                    place: format!("{last} {position} {}", result["id"]),
                    id: text(&call["name"]).into(),
                    call: ToolCall::new(text(&call["name"]), &call["args"]),
                    output: result["response"].clone(),
                    is_error: !result["response"]["error"].is_null(),
                });
        Round {
            conversation: conversation_of(contents),
            results: results.collect(),
        }
    }

    fn observe(&self, event: &Value, seen: &mut Seen) {
        // Running totals, which some chunks leave out.
        for (name, count) in event["usageMetadata"].as_object().into_iter().flatten() {
            seen.reported[name] = number(count).max(number(&seen.reported[name])).into();
        }
        let count = |name| number(&seen.reported[name]);
        seen.usage = Usage {
            input_tokens: count("promptTokenCount")
                .saturating_sub(count("cachedContentTokenCount"))
                .saturating_add(count("toolUsePromptTokenCount")),
            cache_read_tokens: count("cachedContentTokenCount"),
            output_tokens: count("candidatesTokenCount")
                .saturating_add(count("thoughtsTokenCount")),
            ..Usage::default()
        };
        seen.observe_tier(&event["usageMetadata"]["serviceTier"]);
        let blocked = event["promptFeedback"]["blockReason"].is_string();
        seen.usage_is_final |= blocked;
        seen.refused |= blocked;
        for candidate in items(&event["candidates"]) {
            seen.tool_calls += parts(&candidate["content"])
                .filter(|part| part["functionCall"].is_object())
                .count() as u64;
            seen.usage_is_final |= candidate["finishReason"].is_string();
            seen.is_unfinished = !seen.usage_is_final;
            seen.output_bytes += written_bytes(&candidate["content"]);
            seen.refused |= matches!(
                text(&candidate["finishReason"]),
                "SAFETY" | "PROHIBITED_CONTENT" | "BLOCKLIST"
            );
        }
    }

    fn transcribe(&self, event: &Value, said: &mut Said) {
        for part in parts(&event["candidates"][0]["content"]) {
            if let Some(call) = part.get("functionCall") {
                // Its calls need have no id, and their results come in their order.
                let name = text(&call["name"]);
                said.add_call(name, name, &call["args"]);
            } else if part["thought"] == true {
                said.add_reasoning(&part["text"]);
            } else {
                said.add_text(&part["text"]);
            }
        }
    }

    fn filter(&self, mut event: Value, filter: &mut Filter) -> Vec<Value> {
        let contents = objects_mut(&mut event, "candidates")
            .filter_map(|candidate| candidate.get_mut("content"));
        for part in contents.flat_map(|content| objects_mut(content, "parts")) {
            let call = part.get("functionCall").or(part.get("function_call"));
            if let Some(call) = call
                && let Some(notice) = filter.check((0, 0), None, text(&call["name"]))
            {
                *part = json!({"text": notice});
            }
        }
        vec![event]
    }
}
