//! An MCP server over installed packages. Each call passes the gate, as a `run` does.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::offers::{Offer, as_tool_result, offers};
use super::{Call, Dispatcher, find, mcp};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Lockfile;

const CALLS_AT_ONCE: usize = 8;

/// A call, and where its result goes.
type Queued = (Call, oneshot::Sender<Value>);

/// The SDK wants its handler on any thread, so that passes each call to the one that runs turns.
struct Handler {
    offers: Arc<[Offer]>,
    calls: mpsc::Sender<Queued>,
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
        let input = Json::of(&request.arguments.unwrap_or_default());
        let call = Call::new(&offer.slug, offer.tool.as_deref(), input, context.ct);
        let (reply, answer) = oneshot::channel();
        let _ = self.calls.send((call, reply)).await;
        let result = answer
            .await
            .ok()
            .and_then(|result| serde_json::from_value(result).ok());
        result
            .map(CallToolResponse::Complete)
            .ok_or_else(|| ErrorData::internal_error("the tool gave no valid result", None))
    }
}

impl Dispatcher {
    /// Serves on stdin and stdout until the client leaves. With no `slugs`, it serves all that are
    /// installed.
    pub async fn serve(mut self, slugs: &[String], stop: &CancellationToken) -> Result<()> {
        let offered = self.offers_of(slugs)?;
        self.pool = Some(mcp::Pool::default());
        let (sender, calls) = mpsc::channel(CALLS_AT_ONCE);
        let over = stop.child_token();
        let handler = Handler {
            offers: offered.into(),
            calls: sender,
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
        };
        let serving = async {
            tokio::join!(talking, self.answer_all(calls, &over));
            if let Some(pool) = &self.pool {
                pool.close().await;
            }
        };
        tokio::task::LocalSet::new().run_until(serving).await;
        Ok(())
    }

    fn offers_of(&self, slugs: &[String]) -> Result<Vec<Offer>> {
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
            let cause = format!("`{}` has no tool to serve", Lockfile::path().display());
            return Err(Error::new(Code::NotInstalled, cause)
                .fix("install a package; or, from another directory, set AGENTNODE_LOCKFILE"));
        }
        Ok(offered)
    }

    /// Once it is `over`, it takes no new call, and ends when those that it has taken have.
    async fn answer_all(&self, mut calls: mpsc::Receiver<Queued>, over: &CancellationToken) {
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(()) = running.next() => {}
                () = over.cancelled(), if !calls.is_closed() => calls.close(),
                next = calls.recv(), if running.len() < CALLS_AT_ONCE => match next {
                    Some(queued) => running.push(self.answer(queued)),
                    None => return running.collect().await,
                },
            }
        }
    }

    async fn answer(&self, (mut call, reply): Queued) {
        let outcome = self.run(&mut call).await;
        let _ = reply.send(as_tool_result(&outcome));
    }
}
