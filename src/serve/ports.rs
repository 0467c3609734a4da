//! Passes a request on to a server in a sandbox, and a WebSocket too.

use std::io;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::Server;
use super::headers::{ACCESS_TOKEN, KEY, SANDBOX_ID, SANDBOX_PORT, TRAFFIC_TOKEN};
use super::reply::{Answer, Fault, Request};
use super::sandboxes::Sandbox;
use crate::app::joining;
use crate::blocking;

pub async fn forward(
    server: &Server,
    sandbox: &Sandbox,
    port: u16,
    mut request: Request,
) -> Answer {
    let published = sandbox.terms.ports.as_ref();
    if published.is_some_and(|ports| !ports.contains(&port)) {
        let cause = format!("the template doesn't publish port {port}");
        return Err(Fault::new(StatusCode::FORBIDDEN, cause));
    }
    keep_secrets_out(server, &mut request);
    let (client, host_port) = (sandbox.inside.client.clone(), server.port);
    let stream = blocking::run(move || client.connect(port, host_port)).await?;
    let failed = |cause: hyper::Error| {
        let cause = format!("the server on port {port} gave no reply: {cause}");
        Fault::final_one(StatusCode::BAD_GATEWAY, cause)
    };
    let stream = TokioIo::new(joining::as_async(stream)?);
    let handshake = hyper::client::conn::http1::handshake(stream);
    let (mut sender, connection) = handshake.await.map_err(failed)?;
    tokio::spawn(connection.with_upgrades());

    let outside = hyper::upgrade::on(&mut request);
    let mut reply = sender.send_request(request).await.map_err(failed)?;
    if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(join(outside, hyper::upgrade::on(&mut reply)));
    }
    Ok(reply.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}

/// A client may send the same headers everywhere. An application's own `X-API-Key` passes.
fn keep_secrets_out(server: &Server, request: &mut Request) {
    let headers = request.headers_mut();
    for name in [TRAFFIC_TOKEN, SANDBOX_ID, SANDBOX_PORT] {
        headers.remove(name);
    }
    for name in [KEY, ACCESS_TOKEN, "authorization"] {
        let is_ours = headers.get_all(name).iter().any(|value| {
            let value = value.to_str().unwrap_or_default();
            let value = value.strip_prefix("Bearer ").unwrap_or(value);
            let holder = server.sandboxes.find(|one| one.access_token.is(value));
            server.key.is(value) || holder.is_some()
        });
        if is_ours {
            headers.remove(name);
        }
    }
}

async fn join(outside: OnUpgrade, inside: OnUpgrade) {
    if let Ok((outside, inside)) = tokio::try_join!(outside, inside) {
        let (mut outside, mut inside) = (TokioIo::new(outside), TokioIo::new(inside));
        let _ = tokio::io::copy_bidirectional(&mut outside, &mut inside).await;
    }
}
