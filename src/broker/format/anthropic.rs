//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{
    Count, Filter, Format, MAX_RESULTS, Round, Said, Seen, ToolCall, ToolResult, conversation_of,
    limit, written_bytes,
};
use crate::broker::Refusal;
use crate::broker::gate::{Gate, Tool};
use crate::broker::value::{items, number, objects_mut, only, remove, text};
use crate::policy::{Provider, Service, Usage};

const FIELDS: &str = "model messages system max_tokens stream stop_sequences temperature top_k top_p metadata thinking tools \
    tool_choice context_management output_config output_format cache_control service_tier mcp_servers fallbacks \
    inference_geo speed compaction diagnostics resumption server_timeout_minutes fallback_credit_token";
const COUNTED_FIELDS: &str =
    "model messages system tools tool_choice thinking output_config output_format cache_control";
const STATE: [&str; 2] = ["container", "thread"];
const CLIENT_RUN: [&str; 6] = [
    "bash_",
    "text_editor_",
    "computer_",
    "browser_",
    "memory_",
    "wait_",
];
const LEAST_THINKING: u64 = 1024;

pub struct Messages;

fn tool(definition: &Value) -> Tool<'_> {
    match text(&definition["type"]) {
        "" | "custom" => Tool::Client(text(&definition["name"])),
        // A set of tools, such as the browser's, has no name.
        kind if CLIENT_RUN.iter().any(|prefix| kind.starts_with(prefix)) => {
            Tool::Client(definition["name"].as_str().unwrap_or(kind))
        }
        kind => Tool::Hosted(kind),
    }
}

/// Whether every tool that a block adds or refers to, at any depth, may be offered.
fn adds_only_allowed(value: &Value, gate: &mut Gate<'_>) -> Result<bool, Refusal> {
    let kind = text(&value["type"]);
    if kind == "tool_reference" {
        return Ok(gate.policy.allows_tool(
            None,
            value["tool_name"].as_str().unwrap_or(text(&value["name"])),
        ));
    }
    let is_wrapper = value.is_array()
        || matches!(kind, "tool_addition" | "tool_definition" | "ephemeral")
        || (kind.is_empty() && value["name"].is_null());
    if !is_wrapper {
        return gate.admits(value, tool(value), None);
    }
    let mut allowed = match value["name"].as_str() {
        Some(name) => gate.policy.allows_tool(None, name),
        None => true,
    };
    // All are looked at, even after one has failed, since a later one may refuse the whole request.
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|object| object.values());
    for inner in items(value).iter().chain(fields) {
        allowed &= adds_only_allowed(inner, gate)?;
    }
    Ok(allowed)
}

fn police_blocks(holder: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
    for block in objects_mut(holder, "content") {
        if matches!(text(&block["type"]), "tool_addition" | "tool_reference")
            && !adds_only_allowed(block, gate)?
        {
            *block = json!({"type": "text", "text": "(A tool that is not allowed was left out.)"});
        }
        police_blocks(block, gate)?;
    }
    Ok(())
}

/// A thread is a conversation that the provider keeps. Given this code, the SDK sends the whole of
/// it each time.
fn check_thread(gate: &Gate<'_>) -> Result<(), Refusal> {
    let why = if gate.policy.account_state != Some(true) {
        "the policy lacks `model.account_state = true`"
    } else if gate.policy.enforces_cap() {
        "a cap can't bound what it costs"
    } else {
        return Ok(());
    };
    let message =
        format!("`thread` is not passed on, as {why}; send the whole conversation without it");
    let details = json!({"error_code": "thread_unsupported_request"});
    Err(Refusal {
        details: Some(details.into()),
        ..Refusal::new(hyper::StatusCode::BAD_REQUEST, message)
    })
}

fn usage_of(usage: &Value) -> Usage {
    Usage {
        input_tokens: number(&usage["input_tokens"]),
        cache_read_tokens: number(&usage["cache_read_input_tokens"]),
        cache_write_tokens: number(&usage["cache_creation_input_tokens"]),
        output_tokens: number(&usage["output_tokens"]),
        long_cache_write_tokens: number(&usage["cache_creation"]["ephemeral_1h_input_tokens"]),
    }
}

fn observe_usage(usage: &Value, seen: &mut Seen) {
    let Some(counts) = usage.as_object() else {
        return;
    };
    // The counts are running totals, and a later event may leave some out.
    for (name, count) in counts {
        if !count.is_null() {
            seen.reported[name] = count.clone();
        }
    }
    // Compaction is billed, and is not in the totals. After a fallback, those are the last
    // attempt's alone.
    let iterations = items(&seen.reported["iterations"]);
    let fell_back = iterations
        .iter()
        .any(|iteration| iteration["type"] == "fallback_message");
    seen.usage = if fell_back {
        Usage::default()
    } else {
        usage_of(&seen.reported)
    };
    for iteration in iterations {
        if fell_back || iteration["type"] != "message" {
            seen.usage.add(&usage_of(iteration));
        }
    }
}

fn filter_message(message: &mut Value, filter: &mut Filter) {
    for (block, index) in objects_mut(message, "content").zip(0..) {
        if block["type"] == "tool_use"
            && let Some(notice) = filter.check((0, index), None, text(&block["name"]))
        {
            *block = json!({"type": "text", "text": notice});
        }
    }
    if message["stop_reason"] == "tool_use" && filter.blocked_all(0) {
        message["stop_reason"] = "end_turn".into();
    }
}

impl Format for Messages {
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
        if !body["thread"].is_null() {
            check_thread(gate)?;
        }
        gate.check_fields(body, FIELDS, &STATE)?;
        gate.usual_tier(body, "service_tier");
        gate.usual_tier(body, "speed");
        gate.is_regional = Service::is_region(text(&body["inference_geo"]));
        gate.continues_reply = body["resumption"]["token"].is_string();
        gate.hosted_field(body, "mcp_servers", "mcp");
        gate.other_models(body, "fallbacks")?;
        gate.filter_tools(body, "tools", tool)?;
        gate.drop_stale_choice(body, |choice| &choice["name"], tool)?;
        for message in objects_mut(body, "messages") {
            police_blocks(message, gate)?;
        }
        gate.check_inputs(&body["messages"])?;
        gate.check_inputs(&body["system"])
    }

    fn output_asked(&self, body: &Value) -> (Option<u64>, u64) {
        (limit(&body["max_tokens"]), 1)
    }

    fn limit_output(&self, body: &mut Value, limit: u64, _: &Provider) {
        // 0 warms the cache, and asks for no output.
        if body["max_tokens"] != 0 {
            body["max_tokens"] = limit.into();
        }
        // The API wants the thinking budget below the limit.
        if number(&body["thinking"]["budget_tokens"]) < limit {
            return;
        }
        if limit > LEAST_THINKING {
            body["thinking"]["budget_tokens"] = (limit / 2).max(LEAST_THINKING).into();
        } else {
            remove(body, "thinking");
        }
    }

    fn count(&self, _: &str, _: &str, body: &Value) -> Option<Count> {
        let count = Count {
            path: "/v1/messages/count_tokens".into(),
            body: only(body, COUNTED_FIELDS),
        };
        STATE.iter().all(|key| body[key].is_null()).then_some(count)
    }

    fn round(&self, body: &Value) -> Round {
        let messages = items(&body["messages"]);
        let Some(last) = messages
            .iter()
            .rposition(|message| message["role"] == "assistant")
        else {
            return Round::default();
        };
        let blocks = messages[last..]
            .iter()
            .flat_map(|message| items(&message["content"]));
        let results = blocks
            .filter(|block| block["type"] == "tool_result")
            .take(MAX_RESULTS)
            .map(|result| {
                let id = &result["tool_use_id"];
                let call = items(&messages[last]["content"])
                    .iter()
                    .find(|call| call["id"] == *id)
                    .unwrap_or(&Value::Null);
                ToolResult {
                    place: format!("{last} {id}"),
                    id: text(id).into(),
                    call: ToolCall::new(text(&call["name"]), &call["input"]),
                    output: result["content"].clone(),
                    is_error: result["is_error"] == true,
                }
            });
        Round {
            conversation: conversation_of(messages),
            results: results.collect(),
        }
    }

    fn observe(&self, event: &Value, seen: &mut Seen) {
        observe_usage(&event["message"]["usage"], seen);
        observe_usage(&event["usage"], seen);
        let is_fast = seen.reported["speed"] == "fast";
        seen.observe_tier(&seen.reported[if is_fast { "speed" } else { "service_tier" }].clone());
        seen.service.is_regional = Service::is_region(text(&seen.reported["inference_geo"]));
        match text(&event["type"]) {
            "message_start" => seen.is_unfinished = true,
            "message_stop" => seen.is_unfinished = false,
            "content_block_start" => seen.output_bytes += 1,
            "content_block_delta" => seen.output_bytes += written_bytes(&event["delta"]),
            _ => {}
        }
        seen.usage_is_final |= event["usage"]["output_tokens"].is_number();
        let blocks = items(&event["content"])
            .iter()
            .chain([&event["content_block"]]);
        seen.tool_calls += blocks.filter(|block| block["type"] == "tool_use").count() as u64;
        seen.refused |=
            event["stop_reason"] == "refusal" || event["delta"]["stop_reason"] == "refusal";
    }

    fn transcribe(&self, event: &Value, said: &mut Said) {
        let index = number(&event["index"]);
        let blocks = items(&event["content"]).iter().zip(0..);
        for (block, place) in
            blocks.chain([(&event["content_block"], index), (&event["delta"], index)])
        {
            said.add_text(&block["text"]);
            said.add_reasoning(&block["thinking"]);
            if matches!(
                text(&block["type"]),
                "tool_use" | "server_tool_use" | "mcp_tool_use"
            ) {
                said.begin_call(place, text(&block["id"]), text(&block["name"]));
                // In a stream it starts empty, and comes in pieces.
                if block["input"] != json!({}) {
                    said.add_arguments(place, &block["input"]);
                }
            }
            said.add_arguments(place, &block["partial_json"]);
        }
    }

    fn filter(&self, mut event: Value, filter: &mut Filter) -> Vec<Value> {
        let index = number(&event["index"]);
        if event["content_block"]["type"] == "tool_use"
            && let Some(notice) =
                filter.check((0, index), None, text(&event["content_block"]["name"]))
        {
            event["content_block"] = json!({"type": "text", "text": ""});
            return vec![
                event,
                json!({"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": notice}}),
            ];
        }
        if event["type"] == "content_block_delta" && filter.is_blocked((0, index)) {
            return Vec::new();
        }
        filter_message(&mut event, filter);
        for key in ["message", "delta"] {
            if let Some(inner) = event.get_mut(key) {
                filter_message(inner, filter);
            }
        }
        vec![event]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_attempt_of_a_fallback_counts_once() {
        let attempt = |kind, input, output| serde_json::json!({"type": kind, "input_tokens": input, "output_tokens": output});
        let mut usage = attempt("", 400, 200);
        let mut seen = Seen::default();
        usage["iterations"] = vec![
            attempt("message", 500, 0),
            attempt("fallback_message", 400, 200),
        ]
        .into();
        Messages.observe(&serde_json::json!({"usage": usage}), &mut seen);
        assert_eq!(
            (seen.usage.input_tokens, seen.usage.output_tokens),
            (900, 200)
        );
    }
}
