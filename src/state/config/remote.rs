//! The user's remote MCP servers, under `remote_mcp` in `config.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{invalid, load, put};
use crate::error::Result;
use crate::state::State;

const SECTION: &str = "remote_mcp";

#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteServer {
    pub url: String,
    /// The variable that holds its token; or, in lower case, the key store's entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_env: Option<String>,
    /// The header that takes the token, if it is not a bearer token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// The user vouches that no stranger writes what it answers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub trusted: bool,
}

pub fn remote_servers(state: &State) -> Result<BTreeMap<String, RemoteServer>> {
    let config = load(state)?;
    let servers = serde_path_to_error::deserialize::<_, Option<_>>(&config[SECTION]);
    // The parser's words could quote a URL, which may hold a token.
    servers.map(Option::unwrap_or_default).map_err(|cause| {
        let place = cause.path();
        invalid(
            state,
            format!("{SECTION}.{place} is not a server with a `url`"),
        )
    })
}

/// `None` removes it.
pub fn put_remote_server(state: &State, name: &str, server: Option<&RemoteServer>) -> Result<()> {
    let value = server.map_or(Value::Null, |server| serde_json::json!(server));
    put(state, &[SECTION, name], value)
}
