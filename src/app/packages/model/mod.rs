//! An agent package's model calls. The host picks the model, writes the request and sends it to the
//! broker.
//!
//! The package's messages are hostile: only their text and their tool calls are passed on. Start
//! reading at [`Model::complete`].

mod messages;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::conversation::Refusal;
use crate::broker::Broker;
use crate::error::Result;
use crate::package::gate::{ModelCaps, Settings};
use crate::package::metadata::Agent;
use crate::policy::{Dialect, Layer, Provider};
use crate::state::{State, config, credentials, variable};
use messages::{Originals, for_anthropic, for_chat, from_anthropic, from_chat, length, plain};

const MAX_MESSAGES: usize = 1000;
const COUNTS: &str = "requests calls ok refused_disabled refused_limit refused_input refused_output refused_model provider_errors";

pub struct Choice {
    pub provider: Provider,
    name: String,
}

/// `None` if the agent gets no model, or no provider has a key. Many agents that ask for one never
/// call it.
pub fn choose(
    state: &State,
    options: &Layer,
    agent: &Agent,
    settings: &Settings,
) -> Result<Option<Choice>> {
    if agent
        .model_access()
        .under(&settings.agent_sandbox.llm)
        .enabled
        != Some(true)
        || agent.steps().is_some()
    {
        return Ok(None);
    }
    let config::Llm {
        providers,
        default_provider,
        ..
    } = config::llm(state)?;
    let choice = |provider: &Provider| {
        let name = options
            .model
            .choose_model(&provider.default_model, &provider.name);
        Some(Choice {
            provider: provider.clone(),
            name,
        })
    };
    if let Some(named) = options.model.providers.iter().flatten().next() {
        return providers.named(&named.0.0).map(choice);
    }
    let first = ["openai", "anthropic"]
        .into_iter()
        .filter_map(|name| providers.named(name).ok());
    let in_order = first
        .filter(|provider| variable(&provider.key_env).is_some())
        .chain(providers.named(&default_provider).ok());
    // A cloud is used only if it is named.
    let others = providers
        .iter()
        .filter(|provider| !provider.key_optional && provider.cloud.is_none());
    for provider in in_order.chain(others) {
        if provider.key_optional
            || provider.cloud.is_some()
            || credentials::key_for(state, provider)?.is_some()
        {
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
    originals: Originals,
    tools_need_reasoning_off: bool,
}

impl Model {
    pub fn new(choice: Option<Choice>, agent: &Agent, settings: &Settings) -> Self {
        Self {
            choice,
            caps: agent.model_access().under(&settings.agent_sandbox.llm),
            system_prompt: agent.system_prompt.clone(),
            counts: COUNTS.split(' ').map(|count| (count, 0)).collect(),
            originals: Originals::default(),
            tools_need_reasoning_off: false,
        }
    }

    pub fn described(&self) -> Value {
        self.choice
            .as_ref()
            .map(|choice| json!({"provider": choice.provider.name, "model": choice.name}))
            .into()
    }

    /// The `llm` of the SDK's `agent_run` record.
    pub fn totals(&self) -> Value {
        let mut totals = json!(self.caps);
        for (count, number) in &self.counts {
            totals[count] = (*number).into();
        }
        totals["model"] = self
            .choice
            .as_ref()
            .map(|choice| choice.name.as_str())
            .into();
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
        let most_calls = self.caps.max_calls.unwrap_or_default();
        let most_output = self.caps.max_output_chars.unwrap_or_default();
        let (Some(choice), Some(broker)) = (&self.choice, broker) else {
            let why = match self.caps.enabled {
                Some(true) => {
                    "no provider has a key; run `agentnode auth set openai` or `agentnode auth set anthropic`"
                }
                _ => "this agent has no model access",
            };
            return Err(("refused_disabled", why.into()));
        };
        let model = choice.name.clone();
        let dialect = choice.provider.dialect_of(&model);
        if model.is_empty()
            || self
                .caps
                .allowed_models
                .as_ref()
                .is_some_and(|allowed| !allowed.contains(&model))
        {
            return Err((
                "refused_model",
                format!("the model `{model}` is not allowed; choose one with `--model`"),
            ));
        }
        if self.counts["calls"] >= most_calls {
            return Err((
                "refused_limit",
                format!("the agent has used its {most_calls} model calls"),
            ));
        }
        let messages = self.checked(&messages)?;
        self.count("calls");
        let reply = match dialect {
            Dialect::Anthropic => {
                let max_tokens = (most_output / 3).clamp(16, 8192);
                broker
                    .call(
                        "/v1/messages",
                        &for_anthropic(&model, &messages, tools, &self.originals, max_tokens),
                    )
                    .await
            }
            Dialect::OpenAi | Dialect::Gemini => {
                let path = if dialect == Dialect::Gemini {
                    "/v1beta/openai/chat/completions"
                } else {
                    "/chat/completions"
                };
                self.chat(
                    broker,
                    path,
                    for_chat(&model, messages, tools, &self.originals),
                )
                .await
            }
        };
        let reply = reply.map_err(|why| ("provider_errors", why))?;
        let (mut completion, original) = match dialect {
            Dialect::Anthropic => (from_anthropic(&reply), &reply),
            Dialect::OpenAi | Dialect::Gemini => {
                (from_chat(&reply), &reply["choices"][0]["message"])
            }
        };
        if length(&completion) > most_output {
            return Err((
                "refused_output",
                format!("the model's reply is longer than {most_output} characters"),
            ));
        }
        self.originals.keep(&mut completion, original);
        completion["role"] = "assistant".into();
        completion["usage"] = reply["usage"].clone();
        completion["model"] = model.into();
        Ok(completion)
    }

    /// The package's messages, with nothing but text and tool calls, after its system prompt.
    fn checked(&self, messages: &Value) -> Result<Vec<Value>, Refusal> {
        let most_input = self.caps.max_input_chars.unwrap_or_default();
        let listed = messages
            .as_array()
            .filter(|messages| (1..=MAX_MESSAGES).contains(&messages.len()));
        let messages: Option<Vec<_>> = listed.and_then(|listed| listed.iter().map(plain).collect());
        let Some(mut messages) = messages else {
            let why = "messages must be a list of up to 1,000, each with a role and text";
            return Err(("refused_input", why.into()));
        };
        if messages.iter().map(length).sum::<u64>() > most_input {
            let why = format!("the messages are longer than {most_input} characters");
            return Err(("refused_input", why));
        }
        if let Some(prompt) = &self.system_prompt
            && messages.iter().all(|message| message["role"] != "system")
        {
            let prompt: String = prompt.chars().take(most_input as usize).collect();
            messages.insert(0, json!({"role": "system", "content": prompt}));
        }
        Ok(messages)
    }

    /// On this route, OpenAI's newer models take tools only with reasoning switched off. Their
    /// error says which do.
    async fn chat(
        &mut self,
        broker: &Arc<Broker>,
        path: &str,
        mut request: Value,
    ) -> Result<Value, String> {
        let has_tools = !request["tools"].is_null();
        if !(has_tools && self.tools_need_reasoning_off) {
            match broker.call(path, &request).await {
                Err(why) if has_tools && why.contains("reasoning_effort") => {
                    self.tools_need_reasoning_off = true
                }
                reply => return reply,
            }
        }
        request["reasoning_effort"] = "none".into();
        broker.call(path, &request).await
    }
}
