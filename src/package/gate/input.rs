//! The input guard. It reads keys and values at every depth, and quotes none of them.

use serde_json::Value;

use super::{Decision, Verdict};
use crate::json::Json;
use crate::wire::message::WORKSPACE;

const LARGE_TEXT: usize = 1_000_000;
const LARGE_COLLECTION: usize = 10_000;
const DEEPEST_FOR_SERVER: usize = 20;
const SOURCE: &str = "input_guard";

#[derive(Debug, Default)]
pub struct Findings {
    traversal: bool,
    url: bool,
    outside_path: bool,
    shell_marks: bool,
    large_text: bool,
    large_collection: bool,
    keys: usize,
    depth: usize,
}

impl Findings {
    pub fn of(input: &Json, has_network: bool) -> Self {
        let mut findings = Self::default();
        findings.visit(input, 0);
        findings.url &= !has_network;
        findings
    }

    fn visit(&mut self, value: &Json, depth: usize) {
        self.depth = self.depth.max(depth);
        match value {
            Json::Text(text) => self.read(text),
            Json::List(items) => {
                self.large_collection |= items.len() > LARGE_COLLECTION;
                for item in items {
                    self.visit(item, depth + 1);
                }
            }
            Json::Object(fields) => {
                self.large_collection |= fields.len() > LARGE_COLLECTION;
                self.keys += fields.len();
                for (key, value) in fields {
                    self.read(key);
                    self.visit(value, depth + 1);
                }
            }
            _ => {}
        }
    }

    fn read(&mut self, text: &str) {
        let is_web = |(at, _): (usize, &str)| {
            let ends_in = |scheme: &[u8]| {
                at.checked_sub(scheme.len())
                    .is_some_and(|start| text.as_bytes()[start..at].eq_ignore_ascii_case(scheme))
            };
            ends_in(b"http") || ends_in(b"https")
        };
        let in_workspace = text
            .strip_prefix(WORKSPACE)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        self.large_text |= text.len() > LARGE_TEXT;
        self.traversal |= text.split(['/', '\\']).any(|part| part == "..");
        self.url |= text.match_indices("://").any(is_web);
        self.outside_path |= text.len() > 3
            && text.starts_with('/')
            && !text.starts_with("/*")
            && !text.starts_with("// ")
            && !in_workspace;
        self.shell_marks |= text.contains([';', '&', '|', '$', '`']);
    }

    /// What a person must confirm.
    pub fn objections(&self) -> Vec<Decision> {
        let found = [
            (
                self.traversal,
                "its input has a path that climbs out with `..`",
            ),
            (self.url, "its input has a URL, and it has no network"),
        ];
        let found = found.into_iter().filter(|(holds, _)| *holds);
        found
            .map(|(_, reason)| {
                Decision::new(Verdict::Prompt, SOURCE, reason).fix("leave that out of the input")
            })
            .collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let found = [
            (
                self.large_text,
                "its input has a string of more than 1,000,000 bytes",
            ),
            (
                self.large_collection,
                "its input has a collection of more than 10,000 items",
            ),
        ];
        found
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, warning)| warning.into())
            .collect()
    }
}

/// The stricter pass for an MCP server. `schema` is the tool's own.
pub fn check_arguments_for_server(
    input: &Json,
    findings: &Findings,
    schema: &Value,
    is_granted_nothing: bool,
) -> Option<Decision> {
    let denied = [
        (
            input.canonical().len() > LARGE_TEXT,
            "its arguments are larger than 1,000,000 bytes",
        ),
        (
            findings.depth > DEEPEST_FOR_SERVER,
            "its arguments are nested more than 20 deep",
        ),
        (
            findings.keys > LARGE_COLLECTION,
            "its arguments have more than 10,000 keys",
        ),
        (
            findings.traversal,
            "its arguments have a path that climbs out with `..`",
        ),
        (
            findings.outside_path,
            "its arguments have an absolute path outside /workspace",
        ),
        (
            findings.url,
            "its arguments have a URL, and it has no network",
        ),
    ];
    let denied = denied
        .into_iter()
        .find(|(holds, _)| *holds)
        .map(|(_, reason)| reason.to_owned());
    let (verdict, reason) = match denied.or_else(|| unlike_schema(input, schema)) {
        Some(reason) => (Verdict::Deny, reason),
        None if findings.shell_marks && !is_granted_nothing => (
            Verdict::Prompt,
            "its arguments have characters that a shell would obey".into(),
        ),
        None => return None,
    };
    Some(Decision::new(verdict, "guard.mcp_arguments", reason).fix("change the input"))
}

/// Checks the required arguments and their types. The server checks the rest.
fn unlike_schema(input: &Json, schema: &Value) -> Option<String> {
    let mut required = schema["required"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    if let Some(name) = required.find(|name| input.find(name).is_none()) {
        return Some(format!("its argument `{name:.80}` is missing"));
    }
    input.fields().iter().find_map(|(name, value)| {
        let wanted = schema["properties"][name]["type"].as_str()?;
        let fits = match value {
            Json::Null => true,
            Json::Bool(_) => wanted == "boolean",
            Json::Number(_) => wanted == "number" || wanted == "integer",
            Json::Text(_) => wanted == "string",
            Json::List(_) => wanted == "array",
            Json::Object(_) => wanted == "object",
        };
        (!fits).then(|| format!("its argument `{name:.80}` must be of type {wanted:.20}"))
    })
}
