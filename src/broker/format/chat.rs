//! OpenAI's Chat Completions API, which most other providers speak too.

use serde_json::{Value, json};

use super::{
    Count, Filter, Format, MAX_RESULTS, Round, Seen, ToolCall, ToolResult, conversation_of, copies,
    inclusive_usage, items, limit, number, objects_mut, remove, text, written_bytes,
};
use crate::broker::Refusal;
use crate::broker::gate::{Gate, Tool};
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

/// Returns whether the call, or this fragment of it, passes.
fn filter_call(
    call: &mut Value,
    place: (u64, u64),
    filter: &mut Filter,
    notices: &mut String,
) -> bool {
    if !filter.calls.contains_key(&place) {
        notices.extend(filter.check(place, None, text(name_of(call))));
    } else {
        // A later fragment must not add to a name that has passed.
        ["function", "custom"]
            .iter()
            .for_each(|key| drop(call.get_mut(key).and_then(|inner| remove(inner, "name"))));
    }
    // Clients collect calls into a list by this number, so it must have no gaps.
    let position = filter.calls.get(&place).copied().flatten();
    position
        .zip(call.get_mut("index"))
        .into_iter()
        .for_each(|(position, index)| *index = position.into());
    position.is_some()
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
        objects_mut(body, "messages")
            .try_for_each(|message| gate.filter_tools(message, "tools", tool))?;
        gate.drop_stale_choice(body, name_of, tool)?;
        if gate.policy.lists_tools() {
            ["functions", "function_call"]
                .iter()
                .for_each(|key| gate.drop_field(body, key));
        }
        // Without this a stream reports no usage.
        if body["stream"] == true {
            if !body["stream_options"].is_object() {
                body["stream_options"] = json!({});
            }
            gate.added_usage =
                std::mem::replace(&mut body["stream_options"]["include_usage"], true.into())
                    != true;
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
        let usual = if provider.name == "openai" && body["max_tokens"].is_null() {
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
            .filter(|it| it["role"] == "tool")
            .take(MAX_RESULTS)
            .map(|result| {
                let id = &result["tool_call_id"];
                let call = items(&messages[last]["tool_calls"])
                    .iter()
                    .find(|it| it["id"] == *id)
                    .unwrap_or(&Value::Null);
                let arguments = call["function"]
                    .get("arguments")
                    .unwrap_or(&call["custom"]["input"]);
                ToolResult {
                    place: format!("{last} {id}"),
                    call: ToolCall::new(text(name_of(call)), arguments),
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
        let (usage, choices) = (&event["usage"], items(&event["choices"]));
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
                let Some(message) = choice.get_mut(key).filter(|message| message.is_object())
                else {
                    continue;
                };
                remove(message, "function_call");
                let Some(Value::Array(calls)) = remove(message, "tool_calls") else {
                    continue;
                };
                let mut notices = String::new();
                let kept = calls.into_iter().filter_map(|mut call| {
                    // Without a number, a fragment with a name starts a call, and one without continues the last.
                    let known = filter
                        .calls
                        .keys()
                        .filter(|place| place.0 == choice_index)
                        .count() as u64;
                    let place = if key == "delta" && text(name_of(&call)).is_empty() {
                        known.saturating_sub(1)
                    } else {
                        known
                    };
                    let place = (
                        choice_index,
                        call["index"]
                            .as_u64()
                            .filter(|_| key == "delta")
                            .unwrap_or(place),
                    );
                    filter_call(&mut call, place, filter, &mut notices).then_some(call)
                });
                let kept: Vec<_> = kept.collect();
                if !kept.is_empty() {
                    message["tool_calls"] = kept.into();
                }
                if !notices.is_empty() {
                    message["content"] = format!("{}{notices}", text(&message["content"])).into();
                }
            }
            if choice["finish_reason"] == "tool_calls" && filter.blocked_all(choice_index) {
                choice["finish_reason"] = "stop".into();
            }
        }
        vec![event]
    }
}
