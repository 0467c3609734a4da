//! Google's Gemini API. The model is in the path.

use serde_json::{Value, json};

use super::{
    Count, Filter, Format, MAX_RESULTS, Round, Seen, ToolCall, ToolResult, conversation_of, copies,
    items, limit, number, objects_mut, only, remove, text, written_bytes,
};
use crate::broker::Refusal;
use crate::broker::gate::{Gate, Tool};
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
fn normalise(value: &mut Value) -> Result<(), Refusal> {
    let Value::Object(object) = value else {
        return value
            .as_array_mut()
            .into_iter()
            .flatten()
            .try_for_each(normalise);
    };
    for (key, mut inner) in std::mem::take(object) {
        let mut words = key.split('_');
        let first = words.next().unwrap_or_default().to_owned();
        let key = words.fold(first, |key, word| {
            key + &word
                .chars()
                .take(1)
                .flat_map(char::to_uppercase)
                .chain(word.chars().skip(1))
                .collect::<String>()
        });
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
        body["model"]
            .as_str()
            .into_iter()
            .try_for_each(|model| gate.check_model(model.trim_start_matches("models/")))?;
        body.get_mut("generateContentRequest")
            .filter(|inner| inner.is_object())
            .into_iter()
            .try_for_each(|inner| self.police(inner, gate))?;
        for tools in objects_mut(body, "tools") {
            gate.filter_tools(tools, "functionDeclarations", |declaration| {
                Tool::Client(text(&declaration["name"]))
            })?;
            let hosted: Vec<_> = tools
                .as_object()
                .into_iter()
                .flat_map(|tools| tools.keys())
                .filter(|key| *key != "functionDeclarations")
                .cloned()
                .collect();
            hosted
                .iter()
                .for_each(|key| gate.hosted_field(tools, key, key));
        }
        let tools: Vec<_> = items(&body["tools"])
            .iter()
            .filter(|tools| tools.as_object().is_some_and(|tools| !tools.is_empty()))
            .cloned()
            .collect();
        if tools.is_empty() {
            ["tools", "toolConfig"]
                .iter()
                .for_each(|key| drop(remove(body, key)));
        } else {
            body["tools"] = tools.into();
        }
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
        ["contents", "systemInstruction"]
            .iter()
            .try_for_each(|key| gate.check_inputs(&body[key]))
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
        (seen.usage_is_final, seen.refused) =
            (seen.usage_is_final || blocked, seen.refused || blocked);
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

    fn filter(&self, mut event: Value, filter: &mut Filter) -> Vec<Value> {
        let contents = objects_mut(&mut event, "candidates")
            .filter_map(|candidate| candidate.get_mut("content"));
        for part in contents.flat_map(|content| objects_mut(content, "parts")) {
            let call = part.get("functionCall").or(part.get("function_call"));
            if let Some(notice) =
                call.and_then(|call| filter.check((0, 0), None, text(&call["name"])))
            {
                *part = json!({"text": notice});
            }
        }
        vec![event]
    }
}
