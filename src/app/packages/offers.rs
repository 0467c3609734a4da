//! Packages' tools, and their results, as an MCP client or a model sees them.

use serde_json::{Value, json};

use super::{Found, Outcome, find};
use crate::json::Json;
use crate::package::Lockfile;
use crate::state::State;

/// One tool of one package, under the name that a client or a model sees.
pub struct Offer {
    pub slug: String,
    pub tool: Option<String>,
    pub described: Value,
}

pub fn offers(found: &Found, with_slug: bool) -> Vec<Offer> {
    let slug = &found.package.slug;
    let names = found.tool_names();
    let tools = if names.is_empty() && !found.metadata.is_server() {
        vec![None]
    } else {
        names.into_iter().map(Some).collect()
    };
    let offer = |tool: Option<&str>| {
        let known = found
            .package
            .tools
            .iter()
            .find(|described| described["name"].as_str() == tool);
        let mut described = known.cloned().unwrap_or(json!({"description": slug}));
        if !described["inputSchema"].is_object() {
            described["inputSchema"] = json!({"type": "object"});
        }
        described["name"] = match tool {
            Some(tool) if with_slug => shared_name(slug, tool).into(),
            Some(tool) => tool.into(),
            None => slug.as_str().into(),
        };
        Offer {
            slug: slug.clone(),
            tool: tool.map(String::from),
            described,
        }
    };
    tools.into_iter().map(offer).collect()
}

/// A tool's name among those of other servers.
pub fn shared_name(slug: &str, tool: &str) -> String {
    format!("{slug}__{tool}").replace(['.', '/'], "_")
}

/// The tools of those packages that are installed.
pub(super) fn offered_to_agent(state: &State, slugs: &[String]) -> Vec<Value> {
    let lockfile = Lockfile::read(&Lockfile::path()).ok().flatten();
    let mut tools = Vec::new();
    for found in slugs
        .iter()
        .filter_map(|slug| find(state, lockfile.as_ref(), slug).ok())
    {
        for offer in offers(&found, true) {
            tools.push(json!({
                "name": offer.described["name"],
                "description": offer.described["description"].as_str().unwrap_or_default(),
                "input_schema": offer.described["inputSchema"],
                "slug": offer.slug,
                "tool": offer.tool,
            }));
        }
    }
    tools
}

/// A `CallToolResult`.
pub fn as_tool_result(outcome: &Outcome) -> Value {
    match (&outcome.result, &outcome.error) {
        (Some(result), _) if outcome.mode_used == "mcp" => result.to_value(),
        (_, Some(error)) => match &error.fix {
            Some(fix) => text(&format!("{error}; {fix}"), true),
            None => text(&error.message, true),
        },
        (Some(Json::Text(result)), None) => text(result, false),
        (result, None) => {
            let result = result.as_ref().unwrap_or(&Json::Null);
            let mut reply = text(&result.canonical(), false);
            if matches!(result, Json::Object(_)) {
                reply["structuredContent"] = result.to_value();
            }
            reply
        }
    }
}

fn text(text: &str, is_error: bool) -> Value {
    json!({"content": [{"type": "text", "text": text}], "isError": is_error})
}
