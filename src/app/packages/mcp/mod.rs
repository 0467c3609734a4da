//! Calls an installed MCP server, which runs in a turn.
//!
//! All that a server says is hostile. Start reading at `Dispatcher::call_server`; `client.rs`
//! speaks the protocol, and `pool.rs` keeps a server up between calls.

mod client;
mod pool;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::conversation::{Peer, converse};
use super::{Assessment, Call, Dispatcher, Outcome, interrupted, limits};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Installed;
use crate::package::metadata::Metadata;
use crate::sandbox::Runner;
use crate::turn::{Contents, Grants, Recording, Request};
use crate::wire::message::TREE;
use client::Client;
pub use client::{MAX_DESCRIPTIONS, MAX_TOOLS, too_many_tools};
pub use pool::Pool;

fn server_request(grants: Grants, package: &Installed) -> Request {
    let program = package
        .command
        .iter()
        .take(1)
        .map(|program| format!("{TREE}/bin/{program}"));
    let words = program
        .chain(package.command.iter().skip(1).cloned())
        .map(Into::into)
        .collect();
    let env = vec![
        ("PYTHONPATH".into(), TREE.into()),
        ("NODE_PATH".into(), format!("{TREE}/node_modules")),
    ];
    let contents = Contents {
        tree: Some(package.tree.clone()),
        env,
        ..Contents::default()
    };
    Request {
        words,
        contents,
        ..Request::new(grants)
    }
}

/// Starts a server with nothing granted, and asks for its tools.
pub async fn list_tools(
    runner: &Runner,
    package: &Installed,
    metadata: &Metadata,
    cancel: &CancellationToken,
) -> Result<Vec<Value>> {
    let grants = limits::trial_grants(runner, package).await?;
    let mut request = server_request(grants, package);
    // Many servers won't start while their variables are unset.
    request.contents.env.extend(
        metadata
            .secrets()
            .map(|(name, _)| (name.into(), "agentnode-placeholder".into())),
    );
    converse(
        runner,
        Recording::default(),
        request,
        cancel,
        async |peer| Client::greet(peer).await?.tools().await,
    )
    .await
    .0
}

impl Dispatcher {
    pub(super) async fn call_server(&self, call: &Call, admitted: Assessment) -> Outcome {
        let Assessment {
            found,
            grants,
            tool,
            ..
        } = admitted;
        let params = Json::object([
            ("name", tool.as_deref().unwrap_or_default().into()),
            ("arguments", call.input.clone()),
        ]);
        let is_single_use = grants.policy.workspace.is_some() || !grants.policy.secrets.is_empty();
        let request =
            self.for_package(server_request(grants, &found.package), &found.package, call);
        let result = match &self.pool {
            Some(pool) if !is_single_use => {
                let calling = pool.call(&self.runner, &self.person, request, params);
                let result = call.cancel.run_until_cancelled(calling).await;
                result.unwrap_or(Err(interrupted()))
            }
            _ => self.call_once(call, request, params).await,
        };
        let mut outcome = Outcome::new("mcp", result);
        if let Some(result) = &outcome.result
            && is_error(result)
        {
            let content = result.get("content").to_value();
            let said = content[0]["text"]
                .as_str()
                .unwrap_or("the tool reported an error");
            outcome.error = Some(Error::new(Code::ToolFailed, format!("{said:.10000}")));
        }
        outcome
    }

    async fn call_once(&self, call: &Call, request: Request, params: Json) -> Result<Json> {
        let talk = async |peer: &mut Peer| {
            let result = match Client::greet(peer).await {
                Ok(mut client) => client.request("tools/call", params).await,
                Err(error) => Err(error),
            };
            peer.is_to_be_killed |= match &result {
                Ok(result) => is_error(result),
                Err(error) => error.code == Code::ToolFailed,
            };
            result
        };
        let recording = call.recording.clone();
        let (result, report) = converse(&self.runner, recording, request, &call.cancel, talk).await;
        self.person.turn_ended(&report);
        result
    }
}

fn is_error(result: &Json) -> bool {
    *result.get("isError") == Json::Bool(true)
}
