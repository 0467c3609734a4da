//! Connections whose requests are read: to hosts with rules or secrets, and all on port 80.
//!
//! It trusts its `Permit`, and neither the program nor the server. Start reading at
//! `Exchange::forward`, which lists the steps of one request. `check.rs` is what refuses one.

mod check;
mod push;
mod reply;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::{Egress, Stop, lock, pump};
use crate::policy::network::{Denial, Permit};
use check::strip_hop_headers;
use push::read_push;
use upstream::Upstream;

const MAX_HEAD: usize = 64 << 10;
const IDLE_CONNECTION: Duration = Duration::from_secs(600);

type Body = UnsyncBoxBody<Bytes, io::Error>;

struct Exchange<'a> {
    egress: &'a Egress,
    permit: Permit,
    tls: bool,
    upstream: tokio::sync::Mutex<Upstream>,
    /// The client's side and the server's, once a WebSocket has been agreed.
    upgrade: std::sync::Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

/// `server` is a connection that was already dialled, if any.
pub(super) async fn serve(
    egress: &Arc<Egress>,
    permit: Permit,
    tls: bool,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    server: Option<TcpStream>,
) -> Result<(), Stop> {
    let exchange = Exchange {
        egress,
        permit,
        tls,
        upstream: Upstream::new(server).into(),
        upgrade: None.into(),
    };
    let service = hyper::service::service_fn(|request| async {
        let response = match exchange.forward(request).await {
            Ok(response) => response,
            Err(stop) => exchange.refuse(&stop),
        };
        Ok::<_, Infallible>(response)
    });
    let served = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_CONNECTION)
        .max_buf_size(MAX_HEAD)
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
    match served {
        Ok(()) => {}
        Err(error) if error.is_parse() => return Err(Denial::NotHttp.into()),
        Err(_) => return Err(Stop::Abandoned),
    }

    let Some((client, server)) = lock(&exchange.upgrade).take() else {
        return Ok(());
    };
    let (client, server) = tokio::try_join!(client, server).map_err(|_| Stop::Abandoned)?;
    pump::tunnel(
        TokioIo::new(client),
        TokioIo::new(server),
        None,
        &egress.large_buffers,
    )
    .await
}

impl Exchange<'_> {
    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Stop> {
        let wants_websocket = request
            .headers()
            .get(header::UPGRADE)
            .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let client_upgrade = if wants_websocket {
            Some(hyper::upgrade::on(&mut request))
        } else {
            None
        };
        let (mut head, body) = request.into_parts();
        let mut body = body.map_err(io::Error::other).boxed_unsync();

        let limits = match self.check_request(&head, wants_websocket) {
            Ok(limits) => limits,
            Err(denial) => {
                discard(body).await;
                return Err(denial.into());
            }
        };
        if limits.apply() {
            let (push, whole_body) = read_push(&head, body).await?;
            if let Some(report) = push.refusal(&limits) {
                discard(whole_body).await;
                return Ok(self.refuse_push(report));
            }
            body = whole_body;
        }

        let is_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
        strip_hop_headers(&mut head.headers, wants_websocket);
        if is_chunked {
            // Without it, a GET would be sent with no body.
            head.headers.insert(
                header::TRANSFER_ENCODING,
                HeaderValue::from_static("chunked"),
            );
        }
        // A secret goes only over TLS.
        let mut mask = None;
        if self.tls && self.egress.secrets.any_for(&self.permit) {
            head.headers.insert(
                header::ACCEPT_ENCODING,
                HeaderValue::from_static("identity"),
            );
            mask = Some(
                self.egress
                    .secrets
                    .add_to_request(&self.permit, &mut head.headers),
            );
        }

        let request = Request::from_parts(head, body);
        let mut response = self.upstream.lock().await.send(self, request).await?;
        let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switched {
            let Some(client_upgrade) = client_upgrade else {
                return Err(Denial::NotHttp.into());
            };
            *lock(&self.upgrade) = Some((client_upgrade, hyper::upgrade::on(&mut response)));
        }
        strip_hop_headers(response.headers_mut(), switched);
        reply::relay(response, mask).map_err(Stop::Unreachable)
    }

    fn refuse_push(&self, report: Vec<u8>) -> Response<Body> {
        self.egress
            .note(self.permit.host(), self.permit.port(), &Denial::Push.into());
        reply::of_our_own(
            StatusCode::OK,
            "application/x-git-receive-pack-result",
            report,
        )
    }

    fn refuse(&self, stop: &Stop) -> Response<Body> {
        let host = self.permit.host();
        let port = self.permit.port();
        self.egress.note(host, port, stop);
        let (status, why) = match stop {
            Stop::Denied(denial) => (
                StatusCode::FORBIDDEN,
                format!("blocked a request to {host}: {}", denial.explanation()),
            ),
            Stop::Unreachable(error) => (
                StatusCode::BAD_GATEWAY,
                format!("cannot reach {host}:{port}: {error}"),
            ),
            Stop::Abandoned => (StatusCode::BAD_REQUEST, "the request was cut short".into()),
        };
        reply::of_our_own(
            status,
            "text/plain; charset=utf-8",
            format!("agentnode: {why}\n").into(),
        )
    }
}

/// A client that is cut off while it sends never sees the reason.
async fn discard(mut body: Body) {
    while let Some(Ok(_)) = body.frame().await {}
}
