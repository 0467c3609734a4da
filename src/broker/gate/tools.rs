//! Removes from a request the tools that the policy doesn't grant.

use serde_json::Value;

use super::Gate;
use crate::broker::Refusal;
use crate::broker::value::{items, remove, text};

pub enum Tool<'a> {
    /// Run by the agent.
    Client(&'a str),
    /// Run by the provider.
    Hosted(&'a str),
    Namespace(&'a str),
}

impl Gate<'_> {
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
        if !admitted {
            self.removed_tools = true;
            return Ok(false);
        }
        // An advisor, or an image generator, names a model of its own.
        if let Some(model) = definition["model"].as_str() {
            self.check_model(model)?;
        }
        let container = &definition["container"];
        if container.is_string()
            || !items(&container["file_ids"]).is_empty()
            || !definition["vector_store_ids"].is_null()
        {
            self.need_state("a tool's stored files")?;
        }
        self.offers_tools = true;
        Ok(true)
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
                    if self.admits(&definition, classify(&definition), namespace)? {
                        kept.push(definition);
                    }
                }
            }
            Some(_) => return Err(Refusal::malformed(format!("`{key}` is not a list"))),
        }
        if kept.is_empty() {
            remove(holder, key);
        } else {
            holder[key] = kept.into();
        }
        Ok(())
    }

    pub fn hosted_field(&mut self, body: &mut Value, key: &str, kind: &str) {
        if body[key].is_null() || !self.hosts(kind) {
            remove(body, key);
        }
    }

    pub(super) fn hosts(&mut self, kind: &str) -> bool {
        // One name covers a tool's dated versions, and its spellings at each provider.
        let family =
            match kind.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_') {
                "web_search_preview" | "googleSearch" | "googleSearchRetrieval" => "web_search",
                "urlContext" => "web_fetch",
                "code_interpreter" | "codeExecution" => "code_execution",
                "mcp_toolset" | "mcpServers" => "mcp",
                family => family,
            };
        let granted = self.policy.allows_hosted(family) || self.policy.allows_hosted(kind);
        if granted {
            self.input_unbounded = true;
        } else {
            self.withheld.push(format!("hosted tool {family}"));
        }
        granted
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
}
