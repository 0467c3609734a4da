//! Holds one request to the policy. Fields and tools are allowlisted, since providers keep adding them.

use hyper::StatusCode;
use serde_json::Value;

use super::Refusal;
use super::format::{items, remove, text};
use crate::policy::{ModelLayer, Provider};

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
/// What the model wrote, or a tool's schema: the provider acts on none of it.
const INERT: [&str; 7] = [
    "input",
    "arguments",
    "args",
    "response",
    "tools",
    "citations",
    "annotations",
];

pub enum Tool<'a> {
    /// Run by the agent.
    Client(&'a str),
    /// Run by the provider.
    Hosted(&'a str),
    Namespace(&'a str),
}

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
        // These search the web with no tool in the request.
        let searches = model.contains("-search")
            || model.contains("deep-research")
            || model.contains(":online")
            || model.starts_with("perplexity/");
        if self.policy.allows_model(model) && (!searches || self.hosts("web_search")) {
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
        items(&body[key]).iter().try_for_each(|entry| {
            self.check_model(entry.as_str().unwrap_or(text(&entry["model"])))
        })?;
        if self.policy.enforces_cap() || !body[key].is_array() {
            self.drop_field(body, key);
        }
        Ok(())
    }

    /// Refuses a field that isn't known: sent, it might grant something, and left out, it might lift a restriction.
    /// `state` are the fields that use what is stored in the account.
    pub fn check_fields(
        &mut self,
        body: &mut Value,
        known: &str,
        state: &[&str],
    ) -> Result<(), Refusal> {
        for key in state.iter().filter(|key| !body[key].is_null()) {
            self.need_state(key)?;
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
        self.withheld
            .extend(remove(body, key).map(|_| format!("field {key}")));
    }

    pub fn hosted_field(&mut self, body: &mut Value, key: &str, kind: &str) {
        if body[key].is_null() || !self.hosts(kind) {
            remove(body, key);
        }
    }

    fn hosts(&mut self, kind: &str) -> bool {
        // One name covers a tool's dated versions, and its spellings at each provider.
        let family = match kind.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_') {
            "web_search_preview" | "googleSearch" | "googleSearchRetrieval" => "web_search",
            "urlContext" => "web_fetch",
            "code_interpreter" | "codeExecution" => "code_execution",
            "mcp_toolset" | "mcpServers" => "mcp",
            family => family,
        };
        let granted = self.policy.allows_hosted(family) || self.policy.allows_hosted(kind);
        self.input_unbounded |= granted;
        self.withheld
            .extend((!granted).then(|| format!("hosted tool {family}")));
        granted
    }

    pub fn admits(
        &mut self,
        definition: &Value,
        tool: Tool<'_>,
        namespace: Option<&str>,
    ) -> Result<bool, Refusal> {
        let admitted = match tool {
            Tool::Client(name) => self.policy.allows_tool(namespace, name),
            Tool::Hosted(kind) => self.hosts(kind),
            Tool::Namespace(_) => !definition["tools"].is_null(),
        };
        // An advisor, or an image generator, names a model of its own.
        definition["model"]
            .as_str()
            .filter(|_| admitted)
            .into_iter()
            .try_for_each(|model| self.check_model(model))?;
        let container = &definition["container"];
        if admitted
            && (container.is_string()
                || !items(&container["file_ids"]).is_empty()
                || !definition["vector_store_ids"].is_null())
        {
            self.need_state("a tool's stored files")?;
        }
        self.offers_tools |= admitted;
        self.removed_tools |= !admitted;
        Ok(admitted)
    }

    /// Removes the list itself if that leaves it empty.
    pub fn filter_tools(
        &mut self,
        holder: &mut Value,
        key: &str,
        classify: fn(&Value) -> Tool<'_>,
    ) -> Result<(), Refusal> {
        self.filter_within(holder, key, classify, None)
    }

    fn filter_within(
        &mut self,
        holder: &mut Value,
        key: &str,
        classify: fn(&Value) -> Tool<'_>,
        namespace: Option<&str>,
    ) -> Result<(), Refusal> {
        let mut kept = Vec::new();
        match holder.get_mut(key).map(Value::take) {
            None | Some(Value::Null) => {}
            Some(Value::Array(definitions)) => {
                for mut definition in definitions {
                    if let Tool::Namespace(name) = classify(&definition) {
                        let name = name.to_owned();
                        self.filter_within(&mut definition, "tools", classify, Some(&name))?;
                    }
                    kept.extend(
                        self.admits(&definition, classify(&definition), namespace)?
                            .then_some(definition),
                    );
                }
            }
            Some(_) => return Err(Refusal::malformed(format!("`{key}` is not a list"))),
        }
        if kept.is_empty() {
            drop(remove(holder, key))
        } else {
            holder[key] = kept.into()
        }
        Ok(())
    }

    /// The provider would refuse a choice of a tool that is gone.
    pub fn drop_stale_choice(
        &mut self,
        body: &mut Value,
        name_of: fn(&Value) -> &Value,
        classify: fn(&Value) -> Tool<'_>,
    ) -> Result<(), Refusal> {
        if body["tool_choice"]["type"] == "allowed_tools" && self.offers_tools {
            // This choice restricts, so it is narrowed and not removed.
            let choice = &mut body["tool_choice"];
            let holder = if choice["allowed_tools"].is_object() {
                &mut choice["allowed_tools"]
            } else {
                choice
            };
            if self.removed_tools {
                self.filter_tools(holder, "tools", classify)?;
            }
            if holder["tools"].is_null() {
                body["tool_choice"] = "none".into();
            }
            return Ok(());
        }
        let choice = &body["tool_choice"];
        let is_plain =
            choice.is_string() || matches!(text(&choice["type"]), "auto" | "any" | "none");
        let is_stale = match name_of(choice).as_str() {
            Some(name) => !self.policy.allows_tool(None, name),
            None => !is_plain && self.removed_tools,
        };
        if is_stale || !self.offers_tools {
            remove(body, "tool_choice");
        }
        if !self.offers_tools {
            remove(body, "parallel_tool_calls");
        }
        Ok(())
    }

    /// Refuses content that makes the provider fetch a URL, or open a file of the account's.
    pub fn check_inputs(&mut self, content: &Value) -> Result<(), Refusal> {
        let Value::Object(object) = content else {
            return items(content)
                .iter()
                .try_for_each(|item| self.check_inputs(item));
        };
        let kind = text(&content["type"]);
        let is_bare_id = kind.is_empty()
            && object.values().filter(|value| !value.is_null()).count() == 1
            && content["id"].is_string();
        if matches!(kind, "container_upload" | "item_reference") || is_bare_id {
            self.need_state("a stored item")?;
        }
        for (key, value) in object
            .iter()
            .filter(|(key, value)| !INERT.contains(&key.as_str()) && !value.is_null())
        {
            let is_remote = |url: &Value| !text(url).starts_with("data:");
            let names_url = match key.to_ascii_lowercase().as_str() {
                "file_id" => self.need_state("file_id").map(|()| false)?,
                "source" => value["type"] == "url",
                "filedata" if text(&value["fileUri"]).contains("files/") => {
                    self.need_state("a stored file").map(|()| true)?
                }
                "filedata" => true,
                "file_data" | "data" => {
                    text(value).get(..64).unwrap_or(text(value)).contains("://")
                        && is_remote(value)
                        && kind != "text"
                }
                key if key.ends_with("_url") => is_remote(value.get("url").unwrap_or(value)),
                _ => false,
            };
            if names_url && self.policy.url_inputs != Some(true) {
                return Err(self.refuse(
                    "an input by URL",
                    "the policy doesn't let the provider fetch URLs; send the content itself, or set `model.url_inputs = true`",
                ));
            }
            self.input_unbounded |= names_url;
            self.check_inputs(value)?;
        }
        Ok(())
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
