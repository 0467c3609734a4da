//! OpenAI's Chat Completions API, which most other providers speak too.

use serde_json::{Value, json};

use super::{
    Count, Filter, Format, MAX_RESULTS, Round, Said, Seen, ToolCall, ToolResult, conversation_of,
    copies, inclusive_usage, limit, written_bytes,
};
use crate::broker::Refusal;
use crate::broker::gate::{Gate, Tool};
use crate::broker::value::{items, number, objects_mut, remove, text};
use crate::policy::Provider;

const FIELDS: &str = "model messages stream stream_options max_tokens max_completion_tokens n_predict n temperature top_p stop seed \
    frequency_penalty presence_penalty logit_bias logprobs top_logprobs response_format reasoning_effort verbosity tools tool_choice \
    parallel_tool_calls functions function_call user metadata safety_identifier prompt_cache_key prompt_cache_retention service_tier store web_search_options \
    models plugins provider reasoning thinking top_k min_p repeat_penalty repetition_penalty random_seed safe_prompt enable_thinking \
    chat_template_kwargs grammar json_schema moderation prompt_cache_options prediction modalities audio prompt_mode guardrails \
    transforms usage include_reasoning session_id cache_control top_a thinking_budget preserve_thinking enable_search think \
    keep_alive cache_prompt reasoning_format typical_p repeat_last_n min_tokens stop_token_ids guided_json guided_regex \
    guided_choice guided_grammar structured_outputs";
/// llama.cpp lets the later ones override the first.
const LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "n_predict"];

pub struct Chat;

fn tool(definition: &Value) -> Tool<'_> {
    match text(&definition["type"]) {
        "" | "function" => Tool::Client(text(&definition["function"]["name"])),
        "custom" => Tool::Client(text(&definition["custom"]["name"])),
        kind => Tool::Hosted(kind),
    }
}

fn name_of(call: &Value) -> &Value {
    if call["function"].is_object() {
        &call["function"]["name"]
    } else {
        &call["custom"]["name"]
    }
}

fn arguments_of(call: &Value) -> &Value {
    call["function"]
        .get("arguments")
        .unwrap_or(&call["custom"]["input"])
}

/// Returns whether the call, or this fragment of it, passes.
fn filter_call(
    call: &mut Value,
    place: (u64, u64),
    filter: &mut Filter,
    notices: &mut String,
) -> bool {
    if filter.calls.contains_key(&place) {
        // A later fragment must not add to a name that has passed. Mistral's client needs the empty one.
        for key in ["function", "custom"] {
            if let Some(inner) = call.get_mut(key)
                && inner["name"] != ""
            {
                remove(inner, "name");
            }
        }
    } else if let Some(notice) = filter.check(place, None, text(name_of(call))) {
        notices.push_str(&notice);
    }
    let Some(&Some(position)) = filter.calls.get(&place) else {
        return false;
    };
    // Clients collect calls into a list by this number, so it must have no gaps.
    if let Some(index) = call.get_mut("index") {
        *index = position.into();
    }
    true
}

/// Which of its choice's calls this is, or is a fragment of.
fn number_of(call: &Value, choice: u64, is_delta: bool, filter: &Filter) -> u64 {
    let known = filter
        .calls
        .keys()
        .filter(|place| place.0 == choice)
        .count() as u64;
    if !is_delta {
        return known;
    }
    // Without a number, a fragment with a name starts a call, and one without continues the last.
    match call["index"].as_u64() {
        Some(number) => number,
        None if text(name_of(call)).is_empty() => known.saturating_sub(1),
        None => known,
    }
}

fn filter_message(message: &mut Value, choice: u64, is_delta: bool, filter: &mut Filter) {
    remove(message, "function_call");
    let Some(Value::Array(calls)) = remove(message, "tool_calls") else {
        return;
    };
    let mut notices = String::new();
    let mut kept = Vec::new();
    for mut call in calls {
        let place = (choice, number_of(&call, choice, is_delta, filter));
        if filter_call(&mut call, place, filter, &mut notices) {
            kept.push(call);
        }
    }
    if !kept.is_empty() {
        message["tool_calls"] = kept.into();
    }
    if !notices.is_empty() {
        message["content"] = format!("{}{notices}", text(&message["content"])).into();
    }
}

impl Format for Chat {
    fn police(&self, body: &mut Value, gate: &mut Gate<'_>) -> Result<(), Refusal> {
        gate.check_fields(body, FIELDS, &[])?;
        gate.usual_tier(body, "service_tier");
        if body["enable_search"] != false {
            gate.hosted_field(body, "enable_search", "web_search");
        }
        gate.hosted_field(body, "web_search_options", "web_search");
        gate.hosted_field(body, "plugins", "web_search");
        gate.other_models(body, "models")?;
        // Left out, it means false.
        if gate.policy.account_state != Some(true) && body["store"] != false {
            gate.drop_field(body, "store");
        }
        gate.filter_tools(body, "tools", tool)?;
        for message in objects_mut(body, "messages") {
            gate.filter_tools(message, "tools", tool)?;
        }
        gate.drop_stale_choice(body, name_of, tool)?;
        if gate.policy.lists_tools() {
            gate.drop_field(body, "functions");
            gate.drop_field(body, "function_call");
        }
        // Without this a stream reports no usage.
        if body["stream"] == true {
            if !body["stream_options"].is_object() {
                body["stream_options"] = json!({});
            }
            gate.added_usage = body["stream_options"]["include_usage"] != true;
            body["stream_options"]["include_usage"] = true.into();
        }
        gate.check_inputs(&body["messages"])
    }

    fn output_asked(&self, body: &Value) -> (Option<u64>, u64) {
        (
            LIMITS.iter().filter_map(|key| limit(&body[key])).max(),
            copies(&body["n"]),
        )
    }

    fn limit_output(&self, body: &mut Value, most: u64, provider: &Provider) {
        // OpenAI's newer models refuse the older name, and many other servers know no other.
        let serves_openai = provider.name == "openai" || provider.cloud.is_some();
        let usual = if serves_openai && body["max_tokens"].is_null() {
            "max_completion_tokens"
        } else {
            "max_tokens"
        };
        for key in LIMITS {
            if key == usual || body.get(key).is_some() {
                body[key] = limit(&body[key])
                    .map_or(most, |asked| asked.min(most))
                    .into();
            }
        }
    }

    fn count(&self, _: &str, _: &str, _: &Value) -> Option<Count> {
        None
    }

    fn round(&self, body: &Value) -> Round {
        let messages = items(&body["messages"]);
        let Some(last) = messages
            .iter()
            .rposition(|message| message["role"] == "assistant")
        else {
            return Round::default();
        };
        let results = messages[last..]
            .iter()
            .filter(|message| message["role"] == "tool")
            .take(MAX_RESULTS)
            .map(|result| {
                let id = &result["tool_call_id"];
                let call = items(&messages[last]["tool_calls"])
                    .iter()
                    .find(|call| call["id"] == *id)
                    .unwrap_or(&Value::Null);
                ToolResult {
                    place: format!("{last} {id}"),
                    id: text(id).into(),
                    call: ToolCall::new(text(name_of(call)), arguments_of(call)),
                    output: result["content"].clone(),
                    is_error: false,
                }
            });
        Round {
            conversation: conversation_of(messages),
            results: results.collect(),
        }
    }

    fn observe(&self, event: &Value, seen: &mut Seen) {
        let usage = &event["usage"];
        let choices = items(&event["choices"]);
        seen.observe_tier(&event["service_tier"]);
        for choice in choices {
            seen.output_bytes += written_bytes(&choice["delta"]);
            seen.observe_error(choice);
            let message = choice.get("delta").unwrap_or(&choice["message"]);
            seen.tool_calls += items(&message["tool_calls"])
                .iter()
                .filter(|call| !text(name_of(call)).is_empty())
                .count() as u64;
            seen.refused |= choice["finish_reason"] == "content_filter"
                || !text(&message["refusal"]).is_empty();
            if choice["finish_reason"].is_string() || choice["message"].is_object() {
                seen.reported = true.into();
            }
            seen.is_unfinished = seen.reported != true;
        }
        if usage["completion_tokens"].is_number() {
            // Some providers leave reasoning out of the completion, and count it only in the total.
            let output = number(&usage["completion_tokens"]).max(
                number(&usage["total_tokens"]).saturating_sub(number(&usage["prompt_tokens"])),
            );
            let deepseek = json!({"cached_tokens": usage["prompt_cache_hit_tokens"]});
            let details = usage
                .get("prompt_tokens_details")
                .filter(|details| details.is_object())
                .unwrap_or(&deepseek);
            seen.usage = inclusive_usage(&usage["prompt_tokens"], details, output);
            // Others report running totals in every chunk.
            seen.usage_is_final = choices.is_empty() || seen.reported == true;
        }
    }

    fn transcribe(&self, event: &Value, said: &mut Said) {
        let mut choices = items(&event["choices"]).iter();
        let Some(choice) = choices.find(|choice| number(&choice["index"]) == 0) else {
            return;
        };
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        said.add_text(&message["content"]);
        said.add_text(&message["refusal"]);
        said.add_reasoning(
            message
                .get("reasoning_content")
                .unwrap_or(&message["reasoning"]),
        );
        for call in items(&message["tool_calls"]) {
            let name = text(name_of(call));
            let known = said.calls.len() as u64;
            let place = match call["index"].as_u64() {
                Some(place) => place,
                None if name.is_empty() => known.saturating_sub(1),
                None => known,
            };
            if !said.calls.contains_key(&place) {
                said.begin_call(place, text(&call["id"]), name);
            }
            said.add_arguments(place, arguments_of(call));
        }
    }

    fn filter(&self, mut event: Value, filter: &mut Filter) -> Vec<Value> {
        if filter.hides_usage && event["usage"].is_object() && items(&event["choices"]).is_empty() {
            return Vec::new();
        }
        if !filter.policy.lists_tools() {
            return vec![event];
        }
        for (choice, place) in objects_mut(&mut event, "choices").zip(0..) {
            let choice_index = choice["index"].as_u64().unwrap_or(place);
            for key in ["delta", "message"] {
                if let Some(message) = choice.get_mut(key) {
                    filter_message(message, choice_index, key == "delta", filter);
                }
            }
            if choice["finish_reason"] == "tool_calls" && filter.blocked_all(choice_index) {
                choice["finish_reason"] = "stop".into();
            }
        }
        vec![event]
    }
}
