//! `agentnode mcp add`, `list` and `remove`

use serde_json::json;

use crate::app::packages::remote::{Remote, only_reads};
use crate::cli::console;
use crate::error::{Code, Error, Result};
use crate::package::names::check_slug;
use crate::state::State;
use crate::state::config::{self, RemoteServer};
use crate::text;

#[derive(clap::Args)]
pub struct Added {
    /// What `--connector` will call it
    name: String,
    /// Its URL, which takes streamable HTTP
    url: String,
    /// The variable that holds its token; or, in lower case, the key store's entry
    #[arg(long, value_name = "VARIABLE")]
    token_env: Option<String>,
    /// Send the token as this header, and not as a bearer token
    #[arg(long, value_name = "NAME", requires = "token_env")]
    header: Option<String>,
    /// No stranger writes what it answers, so its answers don't make later calls ask
    #[arg(long)]
    trusted: bool,
}

/// Nothing is stored unless the server answers.
pub async fn add(state: &State, added: Added) -> Result<()> {
    let name = added.name.trim().to_ascii_lowercase();
    check_slug(&name).map_err(|cause| Error::usage(cause, "choose another name"))?;
    // A token given in its variable's place must not be stored, or quoted.
    let is_name = |text: &str| {
        text.bytes()
            .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
    };
    if added
        .token_env
        .as_deref()
        .is_some_and(|variable| !is_name(variable))
    {
        return Err(Error::usage(
            "`--token-env` takes a variable's name, in capitals",
            "write one such as `--token-env GITHUB_TOKEN`; never the token itself",
        ));
    }
    let server = RemoteServer {
        url: added.url.trim().into(),
        token_env: added.token_env,
        header: added.header,
        trusted: added.trusted,
    };
    let mut connection = Remote::load(state, &name, &server)?.connect().await?;
    let version = connection.version();
    connection.close().await;
    config::put_remote_server(state, &name, Some(&server))?;

    let tools = text::count(connection.tools.len(), "tool");
    console::print(&format!(
        "added {name}: MCP {}, {tools}",
        text::escape(&version)
    ));
    for tool in &connection.tools {
        let kind = if only_reads(tool) { "reads" } else { "writes" };
        console::print(&format!(
            "  {kind:6} {}",
            tool["name"].as_str().unwrap_or_default()
        ));
    }
    Ok(())
}

/// It shows only the host of a URL, since the rest may hold a key.
pub fn list(state: &State, as_json: bool) -> Result<()> {
    let servers = config::remote_servers(state)?;
    let origin = |server: &RemoteServer| {
        let url = url::Url::parse(&server.url);
        url.map(|url| url.origin().ascii_serialization())
            .unwrap_or_default()
    };
    if as_json {
        let described = servers.iter().map(|(name, server)| {
            json!({"name": name, "origin": origin(server), "token_env": server.token_env, "trusted": server.trusted})
        });
        console::print_json(&Vec::from_iter(described));
    } else if servers.is_empty() {
        console::print("there is no remote server; add one with `agentnode mcp add NAME URL`");
    } else {
        let rows = servers.iter().map(|(name, server)| {
            let token = server.token_env.as_deref().unwrap_or("no token");
            let trust = if server.trusted { "trusted" } else { "" };
            [name.clone(), origin(server), token.into(), trust.into()]
        });
        for line in text::table(&Vec::from_iter(rows)) {
            console::print(line.trim_end());
        }
    }
    Ok(())
}

pub fn remove(state: &State, typed: &str) -> Result<()> {
    let name = typed.trim().to_ascii_lowercase();
    let servers = config::remote_servers(state)?;
    if !servers.contains_key(&name) {
        let cause = format!("there is no remote server `{typed}`");
        return Err(Error::new(Code::NotInstalled, cause).fix("see `agentnode mcp list`"));
    }
    config::put_remote_server(state, &name, None)?;
    console::print(&format!("removed {name}"));
    Ok(())
}
