//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::{
    Count, Filter, Format, MAX_RESULTS, Round, Said, Seen, ToolCall, ToolResult, conversation_of,
    inclusive_usage, limit, written_bytes,
};
use crate::broker::Refusal;
use crate::broker::gate::{Gate, Tool};
use crate::broker::value::{items, number, objects_mut, only, text};
use crate::policy::Provider;

const FIELDS: &str = "model input instructions stream stream_options max_output_tokens max_tool_calls temperature top_p top_logprobs \
    tools tool_choice parallel_tool_calls reasoning text include truncation context_management user metadata client_metadata \
    safety_identifier prompt_cache_key prompt_cache_retention service_tier store moderation prompt_cache_options \
    access_programs background background_options image storage_routing personality multi_agent";
const COUNTED_FIELDS: &str = "model input instructions tools tool_choice parallel_tool_calls reasoning text previous_response_id conversation";
const STATE: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
/// Items that report what the provider ran itself. Any other `…_call` asks the agent to act.
const HOSTED_CALLS: [&str; 6] = [
    "clock_call",
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
];

/// Compaction and token counts take no `store`.
pub struct Responses {
    pub stores: bool,
}

fn tool(definition: &Value) -> Tool<'_> {
    match text(&definition["type"]) {
        "function" | "custom" => Tool::Client(text(&definition["name"])),
        "namespace" => Tool::Namespace(text(&definition["name"])),
        kind @ ("local_shell" | "apply_patch" | "computer" | "computer_use_preview") => {
            Tool::Client(kind)
        }
        "shell"
            if definition["environment"].is_null()
                || definition["environment"]["type"] == "local" =>
        {
            Tool::Client("shell")
        }
        kind @ ("tool_search" | "video_read") if definition["execution"] == "client" => {
            Tool::Client(kind)
        }
        kind => Tool::Hosted(kind),
    }
}

/// The tool that an output item asks the agent to run.
fn called(item: &Value) -> Option<&str> {
    let kind = text(&item["type"]);
    if HOSTED_CALLS.contains(&kind) || item["execution"] == "server" {
        return None;
    }
    let tool = kind.strip_suffix("_call")?;
    Some(if matches!(tool, "function" | "custom_tool") {
        text(&item["name"])
    } else {
        tool
    })
}

fn arguments_of(call: &Value) -> &Value {
    ["arguments", "input", "action", "actions", "operation"]
        .iter()
        .find_map(|key| call.get(key))
        .unwrap_or(&Value::Null)
}

fn filter_item(item: &mut Value, index: u64, filter: &mut Filter) {
    if let Some(name) = called(item)
        && let Some(notice) = filter.check((0, index), item["namespace"].as_str(), name)
    {
        let content = json!([{"type": "output_text", "text": notice, "annotations": []}]);
        *item = json!({"type": "message", "id": format!("msg_agentnode_{index}"), "role": "assistant", "status": "completed", "content": content});
    }
}

impl Format for Responses {
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
        if !body["background"].is_null() && body["background"] != false {
            return Err(gate.refuse("background", "a background response can't be metered"));
        }
        gate.check_fields(body, FIELDS, &STATE)?;
        gate.usual_tier(body, "service_tier");
        if body["multi_agent"]["enabled"] != false {
            gate.hosted_field(body, "multi_agent", "multi_agent");
        }
        gate.filter_tools(body, "tools", tool)?;
        for item in objects_mut(body, "input") {
            gate.filter_tools(item, "tools", tool)?;
        }
        if let Some(input) = body.get_mut("input").and_then(Value::as_array_mut) {
            input.retain(|item| item["type"] != "additional_tools" || !item["tools"].is_null());
        }
        for item in objects_mut(body, "input") {
            if item["type"] == "tool_search_output" && item["tools"].is_null() {
                item["tools"] = json!([]);
            }
        }
        gate.drop_stale_choice(body, |choice| &choice["name"], tool)?;
        // Left out, it means true.
        if self.stores && gate.policy.account_state != Some(true) {
            body["store"] = false.into();
        }
        gate.check_inputs(&body["input"])?;
        gate.check_inputs(&body["instructions"])
    }

    fn output_asked(&self, body: &Value) -> (Option<u64>, u64) {
        (limit(&body["max_output_tokens"]), 1)
    }

    fn limit_output(&self, body: &mut Value, limit: u64, _: &Provider) {
        body["max_output_tokens"] = limit.into();
    }

    fn count(&self, _: &str, _: &str, body: &Value) -> Option<Count> {
        let count = Count {
            path: "/responses/input_tokens".into(),
            body: only(body, COUNTED_FIELDS),
        };
        body["prompt"].is_null().then_some(count)
    }

    fn round(&self, body: &Value) -> Round {
        let input = items(&body["input"]);
        let Some(last) = input
            .iter()
            .rposition(|item| called(item).is_some() || item["role"] == "assistant")
        else {
            return Round::default();
        };
        let outputs = input[last..]
            .iter()
            .filter(|item| text(&item["type"]).ends_with("_call_output"));
        let results = outputs.take(MAX_RESULTS).map(|result| {
            let id = &result["call_id"];
            let call = input[..=last]
                .iter()
                .rfind(|item| called(item).is_some() && item["call_id"] == *id);
            let call = call.unwrap_or(&Value::Null);
            ToolResult {
                place: format!("{last} {id}"),
                id: text(id).into(),
                call: ToolCall::new(called(call).unwrap_or_default(), arguments_of(call)),
                output: result["output"].clone(),
                is_error: result["status"] == "failed",
            }
        });
        Round {
            conversation: conversation_of(input),
            results: results.collect(),
        }
    }

    fn observe(&self, event: &Value, seen: &mut Seen) {
        let response = event.get("response").unwrap_or(event);
        let usage = &response["usage"];
        if usage["output_tokens"].is_number() && response["status"] != "in_progress" {
            seen.usage = inclusive_usage(
                &usage["input_tokens"],
                &usage["input_tokens_details"],
                number(&usage["output_tokens"]),
            );
            seen.usage_is_final = true;
        }
        seen.observe_tier(&response["service_tier"]);
        seen.output_bytes += written_bytes(&event["delta"]);
        match text(&event["type"]) {
            "response.created" => seen.is_unfinished = true,
            "response.completed" | "response.incomplete" => seen.is_unfinished = false,
            "response.output_item.added" => seen.output_bytes += 1,
            _ => {}
        }
        let done = (event["type"] == "response.output_item.done").then_some(&event["item"]);
        for item in items(&event["output"]).iter().chain(done) {
            seen.tool_calls += u64::from(called(item).is_some());
            seen.refused |= items(&item["content"])
                .iter()
                .any(|part| part["type"] == "refusal");
        }
        seen.refused |= response["incomplete_details"]["reason"] == "content_filter";
    }

    fn transcribe(&self, event: &Value, said: &mut Said) {
        let done = (event["type"] == "response.output_item.done").then_some(&event["item"]);
        for item in items(&event["output"]).iter().chain(done) {
            if let Some(name) = called(item) {
                said.add_call(text(&item["call_id"]), name, arguments_of(item));
            }
            for part in items(&item["summary"])
                .iter()
                .chain(items(&item["content"]))
            {
                if item["type"] == "reasoning" {
                    said.add_reasoning(&part["text"]);
                } else {
                    said.add_text(part.get("refusal").unwrap_or(&part["text"]));
                }
            }
        }
    }

    fn filter(&self, mut event: Value, filter: &mut Filter) -> Vec<Value> {
        let index = event["output_index"].as_u64();
        match event.get_mut("item") {
            Some(item) => filter_item(item, index.unwrap_or(0), filter),
            None if index.is_some_and(|index| filter.is_blocked((0, index))) => return Vec::new(),
            None => {}
        }
        let response = if event["response"].is_object() {
            &mut event["response"]
        } else {
            &mut event
        };
        for (item, index) in objects_mut(response, "output").zip(0..) {
            filter_item(item, index, filter);
        }
        vec![event]
    }
}
