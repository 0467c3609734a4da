//! The client's side of MCP.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::app::packages::conversation::Peer;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::names::check_tool_name;

const PROTOCOL: &str = "2025-06-18";
/// It has no greeting: each request says who asks.
const STATELESS_PROTOCOL: &str = "2026-07-28";
pub const MAX_TOOLS: usize = 1000;
pub const MAX_DESCRIPTIONS: usize = 4 << 20;

pub struct Client<'a> {
    pub peer: &'a mut Peer,
    last_id: u64,
    /// What goes with each request, if the server would not be greeted.
    envelope: Option<Json>,
}

impl<'a> Client<'a> {
    pub async fn greet(peer: &'a mut Peer) -> Result<Self> {
        let mut client = Self {
            peer,
            last_id: 0,
            envelope: None,
        };
        let about = json!({"name": "agentnode", "version": env!("CARGO_PKG_VERSION")});
        let hello = json!({"protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": about});
        // The greeting comes first, since some older servers end at a method that they don't know.
        if let Err(refusal) = client.request("initialize", Json::of(&hello)).await {
            client.envelope = Some(Json::of(&json!({
                "io.modelcontextprotocol/protocolVersion": STATELESS_PROTOCOL,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": about,
            })));
            return match client.request("server/discover", Json::object([])).await {
                Ok(_) => Ok(client),
                Err(_) => Err(refusal),
            };
        }
        let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        client.peer.send(&Json::of(&ready)).await?;
        Ok(client)
    }

    pub async fn request(&mut self, method: &str, mut params: Json) -> Result<Json> {
        self.last_id += 1;
        if let Some(envelope) = &self.envelope {
            params.set("_meta", envelope.clone());
        }
        self.peer
            .send(&framed(
                self.last_id.into(),
                [("method", method.into()), ("params", params)],
            ))
            .await?;
        loop {
            let mut message = self.peer.receive().await?;
            match (message.take("id"), message.get("method").as_str()) {
                (Some(id), Some("ping")) => {
                    self.peer
                        .send(&framed(id, [("result", Json::object([]))]))
                        .await?
                }
                // Sampling, roots and elicitation would each be a way round the gate.
                (Some(id), Some(_)) => {
                    let error = Json::of(&json!({"code": -32601, "message": "not offered"}));
                    self.peer.send(&framed(id, [("error", error)])).await?;
                }
                (Some(id), None) if id.as_u64() == Some(self.last_id) => {
                    if let Some(result) = message.take("result") {
                        return complete(result);
                    }
                    let said = message.get("error").get("message").as_str();
                    let said = said.unwrap_or("its answer has no result");
                    return Err(Error::new(Code::ToolFailed, format!("{said:.10000}")));
                }
                _ => {}
            }
        }
    }

    pub async fn tools(&mut self) -> Result<Vec<Value>> {
        let mut tools = Vec::new();
        let mut params = Json::object([]);
        let mut size = 0;
        let mut cursors = HashSet::new();
        loop {
            let page = self.request("tools/list", params).await?;
            size += page.line().len();
            tools.extend(
                page.get("tools")
                    .to_value()
                    .as_array()
                    .cloned()
                    .unwrap_or_default(),
            );
            if tools.len() > MAX_TOOLS || size > MAX_DESCRIPTIONS {
                return Err(too_many_tools());
            }
            // Some servers give the same cursor for ever.
            match page.get("nextCursor").as_str() {
                Some(cursor) if cursors.insert(cursor.to_owned()) => {
                    params = Json::object([("cursor", cursor.into())])
                }
                _ => break,
            }
        }
        let mut names = HashSet::new();
        tools.retain(|tool| {
            tool["name"]
                .as_str()
                .is_some_and(|name| check_tool_name(name).is_ok() && names.insert(name.to_owned()))
        });
        Ok(tools)
    }
}

pub fn too_many_tools() -> Error {
    let cause = "it lists more than 1,000 tools, or 4 MiB about them";
    Error::new(Code::ToolFailed, cause)
}

/// In the stateless protocol, a server that wants sampling, roots or elicitation says so in its result.
fn complete(mut result: Json) -> Result<Json> {
    let kind = result.take("resultType");
    match kind.as_ref().and_then(Json::as_str) {
        None | Some("complete") => Ok(result),
        Some(_) => Err(Error::new(
            Code::ToolFailed,
            "it asks for input, which is not offered",
        )),
    }
}

fn framed<const N: usize>(id: Json, rest: [(&str, Json); N]) -> Json {
    let head = [("jsonrpc", "2.0".into()), ("id", id)];
    Json::object(head.into_iter().chain(rest))
}
