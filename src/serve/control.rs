//! The routes that take the key: create, connect, list, look at, time and kill sandboxes.

use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::HeaderValue;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::reply::{self, Answer, Fault, Request, header, parameter, read_json};
use super::sandboxes::{self, Sandbox};
use super::templates::{Order, Terms, USUAL_TIMEOUT};
use crate::app::joining;
use crate::blocking;

/// The SDK chooses its features by this. It lets stdin be closed, and a file be sent as it is.
const ENVD_VERSION: &str = "0.5.7";
/// Of its metadata and its variables together, which are kept for its life.
const MAX_KEPT: usize = 256 << 10;
const MAX_PAGE: usize = 100;

#[derive(Deserialize)]
struct Timeout {
    timeout: Option<u32>,
}

pub async fn answer(server: &Arc<Server>, request: Request) -> Answer {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let unversioned = path.strip_prefix("/v2").unwrap_or(&path);
    let steps: Vec<_> = unversioned.split('/').skip(1).collect();
    let named = |id| {
        let sandbox = server.sandboxes.named(id);
        sandbox.ok_or_else(|| Fault::not_found(format!("the sandbox {id}")))
    };
    match (method.as_str(), steps.as_slice()) {
        ("POST", ["sandboxes"]) => create(server, request).await,
        ("GET", ["sandboxes"]) => list(server, &request),
        ("GET", ["sandboxes", id]) if *id != "metrics" => {
            reply::ok(&with_tokens(server, &*named(id)?))
        }
        ("DELETE", ["sandboxes", id]) => {
            named(id)?.stop().await;
            reply::nothing()
        }
        ("POST", ["sandboxes", id, "connect"]) => {
            let sandbox = named(id)?;
            let Timeout { timeout } = read_json(request).await?;
            let end = end_after(&sandbox, timeout.unwrap_or(USUAL_TIMEOUT))?;
            sandbox.ends_at.send_modify(|own| *own = end.max(*own));
            reply::ok(&with_tokens(server, &sandbox))
        }
        ("POST", ["sandboxes", id, "timeout"]) => {
            let sandbox = named(id)?;
            let Timeout { timeout } = read_json(request).await?;
            let timeout = timeout.ok_or_else(|| Fault::invalid("`timeout` is missing"))?;
            sandbox.ends_at.send_replace(end_after(&sandbox, timeout)?);
            reply::nothing()
        }
        (_, ["sandboxes", _, what, ..]) => {
            Err(Fault::unsupported(format!("`{what}` of a sandbox")))
        }
        _ => Err(Fault::unsupported(format!("{method} {path}"))),
    }
}

async fn create(server: &Arc<Server>, request: Request) -> Answer {
    let key = header(&request, "idempotency-key").map(String::from);
    let order: Order = read_json(request).await?;
    let is_same = |one: &Sandbox| key.is_some() && one.idempotency_key == key;
    if let Some(made) = server.sandboxes.find(is_same) {
        return Ok(reply::with_json(
            StatusCode::CREATED,
            &with_tokens(server, &made),
        ));
    }
    order.refuse_unknown_options()?;
    let kept = order.metadata.iter().chain(&order.env_vars);
    if kept
        .map(|(name, value)| name.len() + value.len())
        .sum::<usize>()
        > MAX_KEPT
    {
        return Err(reply::too_large(
            "the sum of `metadata` and `envs`",
            MAX_KEPT as u64,
        ));
    }
    if !order.env_vars.is_empty() {
        // Otherwise each of its commands would be refused.
        let (state, env) = (server.runner.state.clone(), order.env_vars.clone());
        blocking::run(move || joining::command_with_values(&state, vec!["true".into()], &env))
            .await?;
    }
    let sandbox = sandboxes::start(server, order, key).await?;
    let timeout = sandbox.order.timeout.unwrap_or(USUAL_TIMEOUT);
    if let Err(fault) = check_timeout(&sandbox.terms, timeout) {
        sandbox.stop().await;
        return Err(fault);
    }
    Ok(reply::with_json(
        StatusCode::CREATED,
        &with_tokens(server, &sandbox),
    ))
}

fn check_timeout(terms: &Terms, seconds: u32) -> Answer<()> {
    match terms.limits.timeout_ms {
        Some(limit) if u64::from(seconds) * 1000 > limit && seconds != USUAL_TIMEOUT => {
            Err(Fault::invalid(format!(
                "a timeout can't be longer than the template's time limit of {} s",
                limit / 1000
            )))
        }
        _ => Ok(()),
    }
}

fn end_after(sandbox: &Sandbox, seconds: u32) -> Answer<Timestamp> {
    check_timeout(&sandbox.terms, seconds)?;
    Ok(sandbox.terms.end_after(sandbox.started_at, seconds))
}

fn described(sandbox: &Sandbox) -> Value {
    let limits = &sandbox.terms.limits;
    let time = |time: Timestamp| format!("{time:.3}");
    json!({
        "sandboxID": sandbox.id(),
        "templateID": sandbox.order.template(),
        "alias": sandbox.order.template(),
        "clientID": "agentnode",
        "envdVersion": ENVD_VERSION,
        "startedAt": time(sandbox.started_at),
        "endAt": time(*sandbox.ends_at.borrow()),
        "cpuCount": limits.cpus.ceil() as u64,
        "memoryMB": limits.memory_bytes >> 20,
        "diskSizeMB": limits.disk_bytes >> 20,
        "state": "running",
        "metadata": sandbox.order.metadata,
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}

fn with_tokens(server: &Server, sandbox: &Sandbox) -> Value {
    let mut described = described(sandbox);
    described["envdAccessToken"] = sandbox.access_token.expose().into();
    described["trafficAccessToken"] = sandbox.traffic_token.expose().into();
    described["domain"] = server.names.domain.as_str().into();
    described
}

fn list(server: &Server, request: &Request) -> Answer {
    let mut sandboxes = server.sandboxes.all();
    if parameter(request, "state").is_some_and(|states| !states.contains("running")) {
        sandboxes.clear();
    }
    if let Some(template) = parameter(request, "template") {
        sandboxes.retain(|one| one.order.template() == template);
    }
    if let Some(time) = parameter(request, "startedAfter") {
        let time: Timestamp = time
            .parse()
            .map_err(|_| Fault::invalid("`startedAfter` is not a time with a zone"))?;
        sandboxes.retain(|one| one.started_at > time);
    }
    let metadata = parameter(request, "metadata").unwrap_or_default();
    for (name, value) in url::form_urlencoded::parse(metadata.as_bytes()) {
        // The SDK encodes each once more than a query needs.
        let [name, value] =
            [&name, &value].map(|text| percent_decode_str(text).decode_utf8_lossy());
        sandboxes.retain(|one| {
            one.order
                .metadata
                .get(&*name)
                .is_some_and(|own| *own == value)
        });
    }

    // A page's token is its last place, so one that ends meanwhile shifts no other.
    let place = |one: &Sandbox| format!("{:020}-{}", one.started_at.as_nanosecond(), one.id());
    let is_oldest_first = parameter(request, "order").is_some_and(|order| order == "asc");
    sandboxes.sort_by_cached_key(|one| place(one));
    if !is_oldest_first {
        sandboxes.reverse();
    }
    if let Some(last) = parameter(request, "nextToken") {
        sandboxes.retain(|one| place(one) != last && (place(one) > last) == is_oldest_first);
    }
    let asked = parameter(request, "limit").and_then(|limit| limit.parse().ok());
    let size = asked.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    let page = sandboxes.iter().take(size).map(|one| described(one));
    let mut reply = reply::ok(&page.collect())?;
    if sandboxes.len() > size
        && let Ok(token) = HeaderValue::from_str(&place(&sandboxes[size - 1]))
    {
        reply.headers_mut().insert("x-next-token", token);
    }
    Ok(reply)
}
