//! Holds one request to the policy. Fields and tools are allowlisted, since providers keep adding
//! them.
//!
//! It trusts the policy, and nothing in the request. Each format's `police` calls these checks.
//! Start reading at `Gate::check_model` and `Gate::check_fields`, then `tools.rs` and `inputs.rs`.

mod inputs;
mod tools;

use hyper::StatusCode;
use serde_json::Value;

use super::Refusal;
use super::value::{items, remove, text};
use crate::policy::{ModelLayer, Provider};
pub use tools::Tool;

/// Only the account's own settings may choose a dearer tier.
const USUAL_TIERS: [&str; 6] = [
    "auto",
    "default",
    "flex",
    "standard",
    "standard_only",
    "unspecified",
];
const FIELDS_NAMED: usize = 5;

pub struct Gate<'a> {
    pub policy: &'a ModelLayer,
    provider: &'a Provider,
    /// What was removed or refused, by name.
    pub withheld: Vec<String>,
    pub offers_tools: bool,
    removed_tools: bool,
    /// The request didn't ask for its usage, and now does.
    pub added_usage: bool,
    /// The provider will fetch or make more input, so not even it can count that beforehand.
    pub input_unbounded: bool,
    /// Some of the input is stored in the account.
    pub uses_state: bool,
    /// It goes on with an earlier reply, which is then input too.
    pub continues_reply: bool,
    /// It must be served in one region, which costs more.
    pub is_regional: bool,
}

/// The agent's word, made fit for a command that the user may paste.
pub fn plain_name(name: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._:/@+-".contains(letter);
    name.chars()
        .take(80)
        .map(|letter| if is_plain(letter) { letter } else { '_' })
        .collect()
}

impl<'a> Gate<'a> {
    pub fn new(policy: &'a ModelLayer, provider: &'a Provider) -> Self {
        Self {
            policy,
            provider,
            withheld: Vec::new(),
            offers_tools: false,
            removed_tools: false,
            added_usage: false,
            input_unbounded: false,
            uses_state: false,
            continues_reply: false,
            is_regional: false,
        }
    }

    pub fn refuse(&mut self, what: &str, why: &str) -> Refusal {
        self.withheld.push(what.into());
        Refusal::forbidden(why)
    }

    pub fn check_model(&mut self, model: &str) -> Result<(), Refusal> {
        self.check_model_as(model, model)
    }

    /// `id` is what the provider is sent for it.
    pub fn check_model_as(&mut self, model: &str, id: &str) -> Result<(), Refusal> {
        // These search the web with no tool in the request.
        let searches = model.contains("-search")
            || model.contains("deep-research")
            || model.contains(":online")
            || model.starts_with("perplexity/");
        if self.policy.allows_model_as(model, id) && (!searches || self.hosts("web_search")) {
            return Ok(());
        }
        let model: String = model.chars().take(100).collect();
        Err(self.refuse(
            &format!("model {model}"),
            &format!("the policy doesn't allow the model `{model}`"),
        ))
    }

    /// A list of models to fall back on. Under a cap it is removed, since a call has one price.
    pub fn other_models(&mut self, body: &mut Value, key: &str) -> Result<(), Refusal> {
        for entry in items(&body[key]) {
            self.check_model(entry.as_str().unwrap_or(text(&entry["model"])))?;
        }
        if self.policy.enforces_cap() || !body[key].is_array() {
            self.drop_field(body, key);
        }
        Ok(())
    }

    /// Refuses a field that isn't known: sent, it might grant something, and left out, it might
    /// lift a restriction. `state` are the fields that use what is stored in the account.
    pub fn check_fields(
        &mut self,
        body: &mut Value,
        known: &str,
        state: &[&str],
    ) -> Result<(), Refusal> {
        for key in state {
            if !body[key].is_null() {
                self.need_state(key)?;
            }
        }
        let provider = self.provider;
        let is_known = |key: &str| {
            state.contains(&key)
                || known.split_whitespace().any(|known| known == key)
                || provider.extra_fields().any(|extra| extra == key)
        };
        let Some(fields) = body.as_object_mut() else {
            return Ok(());
        };
        fields.retain(|key, value| is_known(key) || !value.is_null());
        let unknown: Vec<_> = fields
            .keys()
            .filter(|key| !is_known(key))
            .take(FIELDS_NAMED)
            .map(|key| plain_name(key))
            .collect();
        if unknown.is_empty() {
            return Ok(());
        }
        self.withheld
            .extend(unknown.iter().map(|key| format!("field {key}")));
        let all: Vec<_> = provider
            .extra_fields()
            .chain(unknown.iter().map(String::as_str))
            .collect();
        let message = format!(
            "a model call was refused, as the broker doesn't know the field `{}`; if that grants nothing, run \
             `agentnode config set llm.providers.{}.extra_fields {}` on the host",
            unknown.join("`, `"),
            provider.name,
            all.join(",")
        );
        Err(Refusal::new(StatusCode::BAD_REQUEST, message).told_to_user())
    }

    /// Removes a request for a dearer tier.
    pub fn usual_tier(&mut self, body: &mut Value, key: &str) {
        if !USUAL_TIERS.contains(&text(&body[key]).to_ascii_lowercase().as_str()) {
            self.drop_field(body, key);
        }
    }

    pub fn drop_field(&mut self, body: &mut Value, key: &str) {
        if remove(body, key).is_some() {
            self.withheld.push(format!("field {key}"));
        }
    }

    fn need_state(&mut self, what: &str) -> Result<(), Refusal> {
        self.uses_state = true;
        if self.policy.account_state == Some(true) {
            return Ok(());
        }
        let fix = "send the content itself, or set `model.account_state = true`";
        let why = format!(
            "the policy doesn't allow {what}, which uses what is stored in the account; {fix}"
        );
        Err(self.refuse(what, &why))
    }
}
