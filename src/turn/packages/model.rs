//! An agent package's model calls. The host picks the model, writes the request and sends it to the broker.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::agent::Refusal;
use crate::broker::Broker;
use crate::error::Result;
use crate::package::terms::Agent;
use crate::policy::gate::{ModelCaps, Settings};
use crate::policy::{Dialect, Layer, Provider};
use crate::state::{State, config, credentials, variable};

const MAX_MESSAGES: usize = 1000;
const COUNTS: &str =
    "requests calls ok refused_disabled refused_limit refused_input refused_output refused_model provider_errors";

pub struct Choice {
    pub provider: Provider,
    name: String,
}

/// `None` if the agent gets no model, or no provider has a key. Many agents that ask for one never call it.
pub fn choose(state: &State, options: &Layer, agent: &Agent, settings: &Settings) -> Result<Option<Choice>> {
    if agent.model_access().under(&settings.agent_sandbox.llm).enabled != Some(true) || agent.steps().is_some() {
        return Ok(None);
    }
    let config::Llm { providers, default_provider, .. } = config::llm(state)?;
    let choice = |provider: &Provider| {
        let name = options.model.choose_model(&provider.default_model, &provider.name);
        Some(Choice { provider: provider.clone(), name })
    };
    if let Some(named) = options.model.providers.iter().flatten().next() {
        return providers.named(&named.0.0).map(choice);
    }
    let first = ["openai", "anthropic"].into_iter().filter_map(|name| providers.named(name).ok());
    let in_order = first.filter(|it| variable(&it.key_env).is_some()).chain(providers.named(&default_provider).ok());
    for provider in in_order.chain(providers.iter().filter(|it| !it.key_optional)) {
        if provider.key_optional || credentials::key_for(state, provider)?.is_some() {
            return Ok(choice(provider));
        }
    }
    Ok(None)
}

pub struct Model {
    choice: Option<Choice>,
    caps: ModelCaps,
    system_prompt: Option<String>,
    counts: BTreeMap<&'static str, u64>,
}

impl Model {
    pub fn new(choice: Option<Choice>, agent: &Agent, settings: &Settings) -> Self {
        let (caps, system_prompt) =
            (agent.model_access().under(&settings.agent_sandbox.llm), agent.system_prompt.clone());
        Self { choice, caps, system_prompt, counts: COUNTS.split(' ').map(|count| (count, 0)).collect() }
    }

    pub fn described(&self) -> Value {
        self.choice.as_ref().map(|choice| json!({"provider": choice.provider.name, "model": choice.name})).into()
    }

    /// The `llm` of the SDK's `agent_run` record.
    pub fn totals(&self) -> Value {
        let mut totals = json!(self.caps);
        self.counts.iter().for_each(|(count, number)| totals[count] = (*number).into());
        totals["model"] = self.choice.as_ref().map(|choice| choice.name.as_str()).into();
        totals
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    pub async fn complete(
        &mut self,
        broker: Option<&Arc<Broker>>,
        messages: Value,
        tools: &[Value],
    ) -> Result<Value, Refusal> {
        self.count("requests");
        let completion = self.try_complete(broker, messages, tools).await;
        self.count(completion.as_ref().map_or_else(|(kind, _)| *kind, |_| "ok"));
        completion
    }

    async fn try_complete(
        &mut self,
        broker: Option<&Arc<Broker>>,
        messages: Value,
        tools: &[Value],
    ) -> Result<Value, Refusal> {
        let [most_calls, most_input, most_output] =
            [self.caps.max_calls, self.caps.max_input_chars, self.caps.max_output_chars].map(Option::unwrap_or_default);
        let (Some(choice), Some(broker)) = (&self.choice, broker) else {
            let why = match self.caps.enabled {
                Some(true) => {
                    "no provider has a key; run `agentnode auth set openai` or `agentnode auth set anthropic`"
                }
                _ => "this agent has no model access",
            };
            return Err(("refused_disabled", why.into()));
        };
        let (model, dialect) = (choice.name.clone(), choice.provider.dialect);
        if model.is_empty() || self.caps.allowed_models.as_ref().is_some_and(|allowed| !allowed.contains(&model)) {
            return Err(("refused_model", format!("the model `{model}` is not allowed; choose one with `--model`")));
        }
        if self.counts["calls"] >= most_calls {
            return Err(("refused_limit", format!("the agent has used its {most_calls} model calls")));
        }
        let messages = messages.as_array().filter(|messages| (1..=MAX_MESSAGES).contains(&messages.len()));
        let mut messages = (messages.and_then(|messages| messages.iter().map(plain).collect::<Option<Vec<_>>>()))
            .ok_or(("refused_input", "messages must be a list of up to 1,000, each with a role and text".into()))?;
        if messages.iter().map(length).sum::<u64>() > most_input {
            return Err(("refused_input", format!("the messages are longer than {most_input} characters")));
        }
        if let Some(prompt) = self.system_prompt.as_ref().filter(|_| messages.iter().all(|it| it["role"] != "system")) {
            messages.insert(
                0,
                json!({"role": "system", "content": prompt.chars().take(most_input as usize).collect::<String>()}),
            );
        }
        self.count("calls");
        let (path, request) = match dialect {
            Dialect::Anthropic => {
                ("/v1/messages", for_anthropic(&model, &messages, tools, (most_output / 3).clamp(16, 8192)))
            }
            Dialect::OpenAi => ("/chat/completions", for_chat(&model, messages, tools)),
            Dialect::Gemini => ("/v1beta/openai/chat/completions", for_chat(&model, messages, tools)),
        };
        let reply = broker.call(path, &request).await.map_err(|why| ("provider_errors", why))?;
        let mut completion = if dialect == Dialect::Anthropic { from_anthropic(&reply) } else { from_chat(&reply) };
        if length(&completion) > most_output {
            return Err(("refused_output", format!("the model's reply is longer than {most_output} characters")));
        }
        (completion["role"], completion["usage"], completion["model"]) =
            ("assistant".into(), reply["usage"].clone(), model.into());
        Ok(completion)
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn tool_call(id: &Value, name: &Value, arguments: &str) -> Value {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    json!({"id": text(id), "type": "function", "function": {"name": text(name), "arguments": arguments}})
}

/// A message in OpenAI's shape, with text and tool calls and nothing else.
fn plain(message: &Value) -> Option<Value> {
    let role = message["role"].as_str().filter(|role| ["system", "user", "assistant", "tool"].contains(role))?;
    let content = match &message["content"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        parts => parts.as_array()?.iter().map(|part| part["text"].as_str()).collect::<Option<_>>()?,
    };
    let mut plain = json!({"role": role, "content": content});
    let call =
        |call: &Value| Some(tool_call(&call["id"], &call["function"]["name"], call["function"]["arguments"].as_str()?));
    if list(&message["tool_calls"]).next().is_some() {
        plain["tool_calls"] = list(&message["tool_calls"]).map(call).collect::<Option<_>>()?;
    }
    if role == "tool" {
        plain["tool_call_id"] = message["tool_call_id"].as_str()?.into();
    }
    Some(plain)
}

fn length(message: &Value) -> u64 {
    let texts = ["content", "tool_call_id"].into_iter().filter_map(|key| message[key].as_str());
    let calls = list(&message["tool_calls"]).map(|call| call.to_string().len());
    texts.map(|text| text.chars().count()).chain(calls).sum::<usize>() as u64
}

fn for_chat(model: &str, messages: Vec<Value>, tools: &[Value]) -> Value {
    let mut request = json!({"model": model, "messages": messages});
    let function = |tool: &Value| json!({"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]});
    if !tools.is_empty() {
        request["tools"] = tools.iter().map(|tool| json!({"type": "function", "function": function(tool)})).collect();
    }
    request
}

fn from_chat(reply: &Value) -> Value {
    let choice = &reply["choices"][0];
    let content = choice["message"]["content"].as_str().unwrap_or_default();
    json!({"content": content, "tool_calls": choice["message"]["tool_calls"], "finish_reason": choice["finish_reason"]})
}

fn for_anthropic(model: &str, messages: &[Value], tools: &[Value], max_tokens: u64) -> Value {
    let (system, rest): (Vec<_>, Vec<_>) = messages.iter().partition(|message| message["role"] == "system");
    let convert = |message: &Value| {
        if message["role"] == "tool" {
            let result =
                json!({"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]});
            return json!({"role": "user", "content": [result]});
        }
        let text = (message["content"] != "").then(|| json!({"type": "text", "text": message["content"]}));
        let uses = list(&message["tool_calls"]).map(|call| {
            let input = call["function"]["arguments"].as_str().and_then(|text| serde_json::from_str(text).ok());
            json!({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": input.unwrap_or(json!({}))})
        });
        json!({"role": message["role"], "content": text.into_iter().chain(uses).collect::<Vec<_>>()})
    };
    let mut request = json!({"model": model, "max_tokens": max_tokens, "messages": rest.into_iter().map(convert).collect::<Vec<_>>()});
    if !system.is_empty() {
        request["system"] =
            system.iter().filter_map(|it| it["content"].as_str()).collect::<Vec<_>>().join("\n\n").into();
    }
    if !tools.is_empty() {
        let offer = |tool: &Value| json!({"name": tool["name"], "description": tool["description"], "input_schema": tool["input_schema"]});
        request["tools"] = tools.iter().map(offer).collect();
    }
    request
}

fn from_anthropic(reply: &Value) -> Value {
    let content: String = list(&reply["content"]).filter_map(|block| block["text"].as_str()).collect();
    let uses = list(&reply["content"]).filter(|block| block["type"] == "tool_use");
    let calls: Vec<_> =
        uses.map(|block| tool_call(&block["id"], &block["name"], &block["input"].to_string())).collect();
    json!({"content": content, "tool_calls": Some(calls).filter(|calls| !calls.is_empty()), "finish_reason": reply["stop_reason"]})
}
