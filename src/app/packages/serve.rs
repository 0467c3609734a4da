//! An MCP server over installed packages. Each call passes the gate, as a `run` does.

use std::sync::Arc;

use futures::StreamExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Call, Dispatcher, Found, Outcome, find, mcp};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::state::State;

const CALLS_AT_ONCE: usize = 8;

/// One tool of one package, under the name that a client or a model sees.
pub struct Offer {
    pub slug: String,
    pub tool: Option<String>,
    pub described: Value,
}

pub fn offers(found: &Found, with_slug: bool) -> Vec<Offer> {
    let slug = &found.package.slug;
    let names = found.tool_names();
    let tools = if names.is_empty() && !found.terms.is_server() {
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
        let name = tool.map_or(slug.clone(), |tool| {
            if with_slug {
                format!("{slug}__{tool}")
            } else {
                tool.into()
            }
        });
        described["name"] = if with_slug {
            name.replace(['.', '/'], "_")
        } else {
            name
        }
        .into();
        Offer {
            slug: slug.clone(),
            tool: tool.map(String::from),
            described,
        }
    };
    tools.into_iter().map(offer).collect()
}

/// The tools of those packages that are installed.
pub(super) fn offered_to_agent(state: &State, slugs: &[String]) -> Vec<Value> {
    let lockfile = Lockfile::read(&Lockfile::path()).ok().flatten();
    let found = slugs
        .iter()
        .filter_map(|slug| find(state, lockfile.as_ref(), slug).ok());
    let spec = |Offer {
                    slug,
                    tool,
                    described,
                }| {
        let description = described["description"].as_str().unwrap_or_default();
        json!({"name": described["name"], "description": description, "input_schema": described["inputSchema"], "slug": slug, "tool": tool})
    };
    found
        .flat_map(|found| offers(&found, true))
        .map(spec)
        .collect()
}

/// The SDK wants its handler on any thread, so that passes each call to the one that runs turns.
struct Handler {
    offers: Arc<[Offer]>,
    calls: futures::channel::mpsc::UnboundedSender<(Call, oneshot::Sender<Value>)>,
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("agentnode", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self
            .offers
            .iter()
            .filter_map(|offer| serde_json::from_value(offer.described.clone()).ok());
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let offer = self
            .offers
            .iter()
            .find(|offer| offer.described["name"] == *request.name);
        let offer =
            offer.ok_or_else(|| ErrorData::invalid_params("there is no such tool", None))?;
        let (input, (reply, answer)) = (
            Json::of(&request.arguments.unwrap_or_default()),
            oneshot::channel(),
        );
        let _ = self.calls.unbounded_send((
            Call::new(&offer.slug, offer.tool.as_deref(), input, context.ct),
            reply,
        ));
        let result = answer
            .await
            .ok()
            .and_then(|result| serde_json::from_value(result).ok());
        result
            .map(CallToolResponse::Complete)
            .ok_or_else(|| ErrorData::internal_error("the tool gave no valid result", None))
    }
}

/// A `CallToolResult`.
pub fn as_tool_result(outcome: &Outcome) -> Value {
    let text = |text: &str, is_error: bool| json!({"content": [{"type": "text", "text": text}], "isError": is_error});
    match (&outcome.result, &outcome.error) {
        (Some(result), _) if outcome.mode_used == "mcp" => result.to_value(),
        (
            _,
            Some(Error {
                message,
                fix: Some(fix),
                ..
            }),
        ) => text(&format!("{message}; {fix}"), true),
        (_, Some(error)) => text(&error.message, true),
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

impl Dispatcher {
    /// Serves on stdin and stdout until the client leaves. With no `slugs`, it serves all that are installed.
    pub async fn serve(mut self, slugs: &[String], stop: &CancellationToken) -> Result<()> {
        let lockfile = Lockfile::read(&Lockfile::path())?;
        let all: Vec<_> = lockfile
            .iter()
            .flat_map(Lockfile::entries)
            .map(|(slug, _)| slug.clone())
            .collect();
        let mut offered = Vec::new();
        for slug in if slugs.is_empty() { &all } else { slugs } {
            match find(&self.runner.state, lockfile.as_ref(), slug) {
                Ok(found) => offered.extend(offers(&found, slugs.len() != 1)),
                Err(error) if slugs.is_empty() => self.person.tell(&format!("not served: {error}")),
                Err(error) => return Err(error),
            }
        }
        if offered.is_empty() {
            return Err(Error::new(
                Code::NotInstalled,
                format!("`{}` has no tool to serve", Lockfile::path().display()),
            )
            .fix("install a package; or, from another directory, set AGENTNODE_LOCKFILE"));
        }
        self.pool = Some(mcp::Pool::default());
        let ((sender, calls), over) = (futures::channel::mpsc::unbounded(), stop.child_token());
        let handler = Handler {
            offers: offered.into(),
            calls: sender.clone(),
        };
        let talking = async {
            let service = over
                .run_until_cancelled(
                    handler.serve_with_ct(rmcp::transport::stdio(), over.child_token()),
                )
                .await;
            if let Some(Ok(service)) = service {
                let _ = service.waiting().await;
            }
            over.cancel();
            sender.close_channel();
        };
        let working = calls.for_each_concurrent(
            CALLS_AT_ONCE,
            async |(mut call, reply): (Call, oneshot::Sender<Value>)| {
                let _ = reply.send(as_tool_result(&self.run(&mut call).await));
            },
        );
        let serving = async {
            tokio::join!(talking, working);
            futures::future::OptionFuture::from(self.pool.as_ref().map(mcp::Pool::close)).await;
        };
        tokio::task::LocalSet::new().run_until(serving).await;
        Ok(())
    }
}
