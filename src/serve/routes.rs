//! Decides whom a request is for and whether it may be made, and hands it on.
//!
//! | What | Needs |
//! |---|---|
//! | `/healthz` | nothing |
//! | `/metrics`, and sandboxes as a whole | the key |
//! | commands, files and code in a sandbox | its access token; for one file, a URL signed with that |
//! | a sandbox's port | its id, and its traffic token if it isn't public |

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::{Method, StatusCode};
use serde_json::json;

use super::address::Place;
use super::headers::{ACCESS_TOKEN, KEY, SANDBOX_ID, SANDBOX_PORT, TRAFFIC_TOKEN};
use super::reply::{self, Answer, Fault, Reply, Request, header, parameter};
use super::sandboxes::Sandbox;
use super::{Server, control, files, filesystem, interpreter, ports, processes};

/// Where E2B has its own programs in a sandbox. Here the server answers for them.
const COMMANDS_PORT: u16 = 49983;
const CODE_PORT: u16 = 49999;
const PROCESS_CALLS: &str = "/process.Process/";
const FILESYSTEM_CALLS: &str = "/filesystem.Filesystem/";

pub async fn answer(server: &Arc<Server>, request: Request) -> Reply {
    let is_rpc = is_rpc(request.uri().path());
    let answer = route(server, request).await;
    let reply = answer.unwrap_or_else(|fault| fault.into_reply(is_rpc));
    server.metrics.count_reply(reply.status());
    reply
}

fn is_rpc(path: &str) -> bool {
    path.starts_with(PROCESS_CALLS) || path.starts_with(FILESYSTEM_CALLS)
}

async fn route(server: &Arc<Server>, request: Request) -> Answer {
    let place = header(&request, "host").and_then(|host| server.names.place_of(host));
    let (named, port) = match place {
        Some(Place::Port { sandbox, port }) => (Some(sandbox), Some(port)),
        Some(Place::Server) => (
            header(&request, SANDBOX_ID).map(String::from),
            header(&request, SANDBOX_PORT).and_then(|port| port.parse().ok()),
        ),
        None => {
            return Err(Fault::new(
                StatusCode::FORBIDDEN,
                "the server doesn't answer to that `Host`; start it with `--allow-host NAME`",
            ));
        }
    };
    let own_port = port.filter(|port| ![COMMANDS_PORT, CODE_PORT].contains(port));
    if let Some(origin) = request.headers().get("origin") {
        let origin = origin.to_str().unwrap_or_default();
        let sandbox = named.as_ref().filter(|_| own_port.is_some());
        if !sandbox.is_some_and(|sandbox| server.names.may_call(origin, sandbox)) {
            return Err(Fault::new(
                StatusCode::FORBIDDEN,
                "a page of that `Origin` may not call this; for a sandbox's ports, see `--allow-origin`",
            ));
        }
    }
    if let (Some(id), Some(port)) = (&named, own_port) {
        return to_port(server, id, port, request).await;
    }
    let path = request.uri().path();
    let is_inside = is_rpc(path)
        || ["/files", "/health", "/execute"].contains(&path)
        || path.starts_with("/contexts");
    if is_inside {
        let sandbox = holder_of_token(server, &request, named.as_deref())?;
        sandbox.rate.admit()?;
        check_user(&request)?;
        return inside(server, sandbox, request).await;
    }
    if path == "/healthz" {
        return health(server);
    }
    check_key(server, &request)?;
    server.rate_with_key.admit()?;
    if path == "/metrics" {
        return Ok(server.metrics.as_reply(server));
    }
    control::answer(server, request).await
}

fn health(server: &Server) -> Answer {
    if server.draining.is_cancelled() {
        return Err(Fault::draining());
    }
    reply::ok(&json!({"status": "ok"}))
}

fn unauthorized(cause: &str) -> Fault {
    Fault::new(StatusCode::UNAUTHORIZED, cause)
}

fn check_key(server: &Server, request: &Request) -> Answer<()> {
    let bearer = header(request, "authorization").and_then(|value| value.strip_prefix("Bearer "));
    match header(request, KEY).or(bearer) {
        Some(key) if server.key.is(key) => Ok(()),
        _ => Err(unauthorized(
            "the key is missing or wrong; set E2B_API_KEY to the server's AGENTNODE_SERVE_KEY",
        )),
    }
}

/// An older SDK names no sandbox, so the token says which. One that is `named` must be that one.
fn holder_of_token(
    server: &Server,
    request: &Request,
    named: Option<&str>,
) -> Answer<Arc<Sandbox>> {
    let path = request.uri().path();
    let traffic_token = header(request, TRAFFIC_TOKEN).filter(|_| path.starts_with("/contexts"));
    let holder = match (header(request, ACCESS_TOKEN), traffic_token) {
        (Some(token), _) => server.sandboxes.find(|one| one.access_token.is(token)),
        (None, Some(token)) => server.sandboxes.find(|one| one.traffic_token.is(token)),
        (None, None) if path == "/files" && parameter(request, "signature").is_some() => {
            server.rate_of_strangers.admit()?;
            let signed = files::Signed::of(request)?;
            let signer = server.sandboxes.find(|one| signed.is_by(&one.access_token));
            Some(signer.ok_or_else(|| unauthorized("no running sandbox signed this URL"))?)
        }
        (None, None) => return Err(unauthorized("the sandbox's access token is missing")),
    };
    match (holder, named) {
        (Some(holder), Some(id)) if holder.id() == id => Ok(holder),
        (Some(holder), None) => Ok(holder),
        (_, Some(id)) if server.sandboxes.named(id).is_some() => {
            Err(unauthorized("that is not this sandbox's token"))
        }
        _ => Err(Fault::gone()),
    }
}

/// A turn has one user. E2B's name for its usual one is taken to mean ours.
fn check_user(request: &Request) -> Answer<()> {
    let basic = header(request, "authorization")
        .and_then(|value| STANDARD.decode(value.strip_prefix("Basic ")?).ok())
        .map(|login| String::from_utf8_lossy(&login).trim_end_matches(':').into());
    match basic.or_else(|| parameter(request, "username")) {
        Some(user) if !["", "user", "agent"].contains(&user.as_str()) => {
            Err(Fault::unsupported(format!("acting as the user `{user}`")))
        }
        _ => Ok(()),
    }
}

async fn inside(server: &Server, sandbox: Arc<Sandbox>, request: Request) -> Answer {
    let path = request.uri().path().to_owned();
    if let Some(call) = path.strip_prefix(PROCESS_CALLS) {
        return processes::answer(server, &sandbox.inside, &sandbox.processes, call, request).await;
    }
    if let Some(call) = path.strip_prefix(FILESYSTEM_CALLS) {
        return filesystem::answer(&sandbox.inside.client, &sandbox.watchers, call, request).await;
    }
    match (request.method(), path.as_str()) {
        (&Method::GET, "/health") => reply::nothing(),
        (&Method::GET, "/files") => files::download(&sandbox, request).await,
        (&Method::POST, "/files") => files::upload(&sandbox, request).await,
        _ => interpreter::answer(&sandbox.inside, &sandbox.contexts, request).await,
    }
}

async fn to_port(server: &Server, id: &str, port: u16, request: Request) -> Answer {
    let sandbox = server.sandboxes.named(id).ok_or_else(Fault::gone)?;
    let has_token = header(&request, TRAFFIC_TOKEN).is_some_and(|it| sandbox.traffic_token.is(it));
    if !sandbox.order.is_public() && !has_token {
        return Err(Fault::new(
            StatusCode::FORBIDDEN,
            "this sandbox's ports need its token, in the header `E2B-Traffic-Access-Token`",
        ));
    }
    sandbox.rate_of_ports.admit()?;
    ports::forward(server, &sandbox, port, request).await
}
