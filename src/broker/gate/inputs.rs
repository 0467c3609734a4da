//! Refuses content that makes the provider fetch a URL, or open a file of the account's.

use serde_json::Value;

use super::Gate;
use crate::broker::Refusal;
use crate::broker::value::{items, text};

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

impl Gate<'_> {
    pub fn check_inputs(&mut self, content: &Value) -> Result<(), Refusal> {
        let Value::Object(object) = content else {
            for item in items(content) {
                self.check_inputs(item)?;
            }
            return Ok(());
        };
        let kind = text(&content["type"]);
        let is_bare_id = kind.is_empty()
            && object.values().filter(|value| !value.is_null()).count() == 1
            && content["id"].is_string();
        if matches!(kind, "container_upload" | "item_reference") || is_bare_id {
            self.need_state("a stored item")?;
        }
        for (key, value) in object {
            if INERT.contains(&key.as_str()) || value.is_null() {
                continue;
            }
            let key = key.to_ascii_lowercase();
            if key == "file_id" {
                self.need_state("file_id")?;
            }
            if key == "filedata" && text(&value["fileUri"]).contains("files/") {
                self.need_state("a stored file")?;
            }
            if names_url(kind, &key, value) {
                self.need_url_inputs()?;
            }
            self.check_inputs(value)?;
        }
        Ok(())
    }

    fn need_url_inputs(&mut self) -> Result<(), Refusal> {
        if self.policy.url_inputs != Some(true) {
            return Err(self.refuse(
                "an input by URL",
                "the policy doesn't let the provider fetch URLs; send the content itself, or set `model.url_inputs = true`",
            ));
        }
        self.input_unbounded = true;
        Ok(())
    }
}

/// `kind` is the type of the block that has this field, and `key` is in lower case.
fn names_url(kind: &str, key: &str, value: &Value) -> bool {
    match key {
        "source" => value["type"] == "url",
        "filedata" => true,
        "file_data" | "data" => {
            let start = text(value).get(..64).unwrap_or(text(value));
            start.contains("://") && is_remote(value) && kind != "text"
        }
        _ if key.ends_with("_url") => is_remote(value.get("url").unwrap_or(value)),
        _ => false,
    }
}

fn is_remote(url: &Value) -> bool {
    !text(url).starts_with("data:")
}
