//! How the versions of MCP differ, for a server that has only tools.

use hyper::StatusCode;
use serde_json::{Value, json};

const STATELESS: &str = "2026-07-28";
/// Newest first.
const GREETED: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];
const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const UNSUPPORTED_VERSION: i32 = -32022;

#[derive(Clone, Copy, PartialEq)]
pub enum Era {
    /// The client begins with `initialize`.
    Greeted,
    /// Each request names its version.
    Stateless,
}

impl Era {
    /// The error is JSON-RPC's.
    pub fn of(method: &str, params: &Value) -> Result<Self, Value> {
        match params["_meta"][VERSION_KEY].as_str() {
            _ if method == "initialize" => Ok(Self::Greeted),
            Some(STATELESS) => Ok(Self::Stateless),
            Some(other) if !GREETED.contains(&other) => Err(json!({
                "code": UNSUPPORTED_VERSION,
                "message": "that version is not spoken",
                "data": {"supported": all_versions(), "requested": other},
            })),
            _ => Ok(Self::Greeted),
        }
    }

    pub fn status_for_unknown_method(self) -> StatusCode {
        match self {
            // To such a client, a 404 says that its session has ended.
            Self::Greeted => StatusCode::OK,
            Self::Stateless => StatusCode::NOT_FOUND,
        }
    }

    /// A connector's server may be of the other era than the agent.
    pub fn fit(self, method: &str, mut result: Value) -> Value {
        let Some(fields) = result.as_object_mut() else {
            return result;
        };
        if self == Self::Stateless {
            fields.insert("resultType".into(), "complete".into());
            if matches!(method, "server/discover" | "tools/list") {
                fields.insert("ttlMs".into(), 0.into());
                fields.insert("cacheScope".into(), "private".into());
            }
            return result;
        }
        // The older versions have structured results only as objects.
        fields.retain(|key, value| {
            key != "resultType" && (key != "structuredContent" || value.is_object())
        });
        let tools = fields.get_mut("tools").and_then(Value::as_array_mut);
        for tool in tools.into_iter().flatten().filter_map(Value::as_object_mut) {
            tool.retain(|key, schema| key != "outputSchema" || schema["type"] == "object");
        }
        result
    }
}

fn all_versions() -> Vec<&'static str> {
    [STATELESS].into_iter().chain(GREETED).collect()
}

fn about() -> Value {
    json!({"name": "agentnode", "version": env!("CARGO_PKG_VERSION")})
}

pub fn greeting(params: &Value) -> Value {
    let asked = GREETED
        .into_iter()
        .find(|known| params["protocolVersion"] == *known);
    json!({
        "protocolVersion": asked.unwrap_or(GREETED[0]),
        "capabilities": {"tools": {}},
        "serverInfo": about(),
    })
}

pub fn discovery() -> Value {
    json!({
        "supportedVersions": all_versions(),
        "capabilities": {"tools": {}},
        "_meta": {"io.modelcontextprotocol/serverInfo": about()},
    })
}
