//! The client's side of MCP, towards an installed server in a turn.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::conversation::{Peer, converse};
use super::{Assessment, Call, Dispatcher, Found, Outcome, interrupted, tool};
use crate::app::grants;
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Installed;
use crate::package::terms::{Terms, check_tool_name};
use crate::sandbox::Runner;
use crate::turn::{Contents, Grants, Recording, Request};
use crate::wire::message::TREE;

pub const SECONDS_TO_START: u64 = 10;
const PROTOCOL: &str = "2025-06-18";
const MAX_TOOLS: usize = 1000;
const MAX_DESCRIPTIONS: usize = 4 << 20;

type Job = (Json, oneshot::Sender<Result<Json>>);

/// Servers that stay up between calls, by their build and their grants.
#[derive(Default)]
pub struct Pool {
    servers: RefCell<HashMap<String, mpsc::Sender<Job>>>,
    turns: TaskTracker,
    closed: CancellationToken,
}

impl Pool {
    pub async fn close(&self) {
        self.servers.borrow_mut().clear();
        self.turns.close();
        if tokio::time::timeout(Duration::from_secs(3), self.turns.wait())
            .await
            .is_err()
        {
            self.closed.cancel();
            self.turns.wait().await;
        }
    }
}

struct Client<'a> {
    peer: &'a mut Peer,
    last_id: u64,
}

impl<'a> Client<'a> {
    async fn greet(peer: &'a mut Peer) -> Result<Self> {
        let mut client = Self { peer, last_id: 0 };
        let about = json!({"name": "agentnode", "version": env!("CARGO_PKG_VERSION")});
        client
            .request(
                "initialize",
                Json::of(
                    &json!({"protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": about}),
                ),
            )
            .await?;
        client
            .peer
            .send(&Json::of(
                &json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
            ))
            .await?;
        Ok(client)
    }

    async fn request(&mut self, method: &str, params: Json) -> Result<Json> {
        self.last_id += 1;
        let framed = |id: Json, rest: Vec<(&str, Json)>| {
            Json::object(
                [("jsonrpc", "2.0".into()), ("id", id)]
                    .into_iter()
                    .chain(rest),
            )
        };
        self.peer
            .send(&framed(
                self.last_id.into(),
                vec![("method", method.into()), ("params", params)],
            ))
            .await?;
        loop {
            let mut message = self.peer.receive().await?;
            match (message.take("id"), message.get("method").as_str()) {
                (Some(id), Some("ping")) => {
                    self.peer
                        .send(&framed(id, vec![("result", Json::object([]))]))
                        .await?
                }
                // Sampling, roots and elicitation would each be a way round the gate.
                (Some(id), Some(_)) => {
                    let error = Json::of(&json!({"code": -32601, "message": "not offered"}));
                    self.peer.send(&framed(id, vec![("error", error)])).await?;
                }
                (Some(id), None) if id.as_u64() == Some(self.last_id) => {
                    let said = format!(
                        "{:.10000}",
                        message
                            .get("error")
                            .get("message")
                            .as_str()
                            .unwrap_or("its answer has no result")
                    );
                    return message
                        .take("result")
                        .ok_or_else(|| Error::new(Code::ToolFailed, said));
                }
                _ => {}
            }
        }
    }

    async fn tools(&mut self) -> Result<Vec<Value>> {
        let (mut tools, mut params, mut size) = (Vec::new(), Json::object([]), 0);
        let (mut seen, mut names) = (
            std::collections::HashSet::new(),
            std::collections::HashSet::new(),
        );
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
                return Err(Error::new(
                    Code::ToolFailed,
                    "it lists more than 1,000 tools, or 4 MiB about them",
                ));
            }
            // Some servers give the same cursor for ever.
            let Some(cursor) = page
                .get("nextCursor")
                .as_str()
                .filter(|cursor| seen.insert(cursor.to_string()))
            else {
                break;
            };
            params = Json::object([("cursor", cursor.into())]);
        }
        tools.retain(|tool| {
            tool["name"]
                .as_str()
                .is_some_and(|name| check_tool_name(name).is_ok() && names.insert(name.to_owned()))
        });
        Ok(tools)
    }
}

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
    terms: &Terms,
    cancel: &CancellationToken,
) -> Result<Vec<Value>> {
    let grants = grants::resolve(
        runner,
        None,
        Found::sealed(package, Some(tool::SECONDS))?,
        false,
    )
    .await?;
    let mut request = server_request(grants, package);
    // Many servers won't start while their variables are unset.
    request.contents.env.extend(
        terms
            .secrets()
            .map(|(name, _)| (name.into(), "agentnode-placeholder".into())),
    );
    converse(
        runner,
        (Recording::default(), request),
        cancel,
        async |peer| Client::greet(peer).await?.tools().await,
    )
    .await
    .0
}

impl Dispatcher {
    pub(super) async fn call_server(
        &self,
        call: &Call,
        Assessment {
            found,
            grants,
            tool,
            ..
        }: Assessment,
    ) -> Outcome {
        let params = Json::object([
            ("name", tool.as_deref().unwrap_or_default().into()),
            ("arguments", call.input.clone()),
        ]);
        let is_single_use = grants.policy.workspace.is_some() || !grants.policy.secrets.is_empty();
        let request =
            self.for_package(server_request(grants, &found.package), &found.package, call);
        let result = match self.pool.as_ref().filter(|_| !is_single_use) {
            Some(pool) => call
                .cancel
                .run_until_cancelled(self.call_pooled(pool, request, params))
                .await
                .unwrap_or(Err(interrupted())),
            None => {
                let talk = async |peer: &mut Peer| {
                    let result = async {
                        Client::greet(peer)
                            .await?
                            .request("tools/call", params)
                            .await
                    }
                    .await;
                    peer.is_to_be_killed |= request_failed(&result);
                    result
                };
                let (result, report) = converse(
                    &self.runner,
                    (call.recording.clone(), request),
                    &call.cancel,
                    talk,
                )
                .await;
                self.person.turn_ended(&report);
                result
            }
        };
        let failure = result
            .as_ref()
            .ok()
            .filter(|_| request_failed(&result))
            .map(|result| {
                let content = result.get("content").to_value();
                Error::new(
                    Code::ToolFailed,
                    format!(
                        "{:.10000}",
                        content[0]["text"]
                            .as_str()
                            .unwrap_or("the tool reported an error")
                    ),
                )
            });
        let outcome = Outcome::new("mcp", result);
        Outcome {
            error: outcome.error.clone().or(failure),
            ..outcome
        }
    }

    async fn call_pooled(&self, pool: &Pool, request: Request, params: Json) -> Result<Json> {
        let key = format!(
            "{:?} {:?} {}",
            request.words,
            request.contents.tree,
            request.grants.policy.sha256()
        );
        let running = pool
            .servers
            .borrow()
            .get(&key)
            .filter(|server| !server.is_closed())
            .cloned();
        let server = running.unwrap_or_else(|| {
            let (server, jobs) = mpsc::channel(16);
            let (runner, person, closed) = (
                self.runner.clone(),
                self.person.clone(),
                pool.closed.clone(),
            );
            pool.turns.spawn_local(async move {
                person.turn_ended(&keep_serving(&runner, request, jobs, &closed).await)
            });
            pool.servers.borrow_mut().insert(key, server.clone());
            server
        });
        let (reply, answer) = oneshot::channel();
        let _ = server.send((params, reply)).await;
        answer
            .await
            .unwrap_or_else(|_| Err(Error::new(Code::NoAnswer, "the server stopped")))
    }
}

fn request_failed(result: &Result<Json>) -> bool {
    match result {
        Ok(result) => *result.get("isError") == Json::Bool(true),
        Err(error) => error.code == Code::ToolFailed,
    }
}

async fn keep_serving(
    runner: &Runner,
    request: Request,
    mut jobs: mpsc::Receiver<Job>,
    closed: &CancellationToken,
) -> crate::turn::Report {
    async fn within<T>(seconds: u64, step: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| {
            Error::new(
                Code::TimedOut,
                format!("the server did not answer in {seconds} s"),
            )
        };
        tokio::time::timeout(Duration::from_secs(seconds), step)
            .await
            .map_err(late)?
    }
    let mut waiting = None;
    let talk = async |peer: &mut Peer| {
        let over = peer.over.clone();
        let mut client = within(SECONDS_TO_START + tool::SECONDS, Client::greet(peer)).await?;
        while let Some(Some((params, reply))) = over.run_until_cancelled(jobs.recv()).await {
            // The client has cancelled it.
            if reply.is_closed() {
                continue;
            }
            match within(tool::SECONDS, client.request("tools/call", params)).await {
                Err(error) if error.code != Code::ToolFailed || client.peer.is_to_be_killed => {
                    waiting = Some(reply);
                    return Err(error);
                }
                result => drop(reply.send(result)),
            }
        }
        Ok(())
    };
    let (ended, report) = converse(runner, (Recording::default(), request), closed, talk).await;
    jobs.close();
    if let Err(error) = ended {
        let unanswered = waiting.into_iter().chain(std::iter::from_fn(|| {
            jobs.try_recv().ok().map(|(_, reply)| reply)
        }));
        unanswered.for_each(|reply| drop(reply.send(Err(error.clone()))));
    }
    report
}
