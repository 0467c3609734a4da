//! Connections whose requests are read: to hosts with rules or secrets, and all on port 80.
//!
//! It trusts its `Permit`, and neither the program nor the server. Start reading at
//! `Exchange::forward`, which lists the steps of one request. `check.rs` is what refuses one.

mod check;
mod grpc;
mod push;
mod reply;
mod upstream;
mod websocket;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::{Egress, Stop, lock};
use crate::net::mask::Mask;
use crate::policy::network::{Denial, Permit};
use check::strip_hop_headers;
use push::read_push;
use upstream::Upstream;
use websocket::Upgrade;

const MAX_HEAD: usize = 64 << 10;
const IDLE_CONNECTION: Duration = Duration::from_secs(600);
/// On one connection of HTTP/2. It is the least that the standard advises.
const REQUESTS_AT_ONCE: u32 = 100;
/// What one connection of HTTP/2 may make us hold in each direction.
const HTTP2_WINDOW: u32 = 1 << 20;
/// Less than the connection's, so that one request that has stalled doesn't stall the others.
const HTTP2_STREAM_WINDOW: u32 = HTTP2_WINDOW / 4;

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// What the program speaks to us.
#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    /// HTTP/1 over TLS.
    Https,
    /// Always over TLS.
    Http2,
}

struct Exchange {
    egress: Arc<Egress>,
    permit: Permit,
    protocol: Protocol,
    upstream: Upstream,
    /// Set once a WebSocket has been agreed.
    upgrade: std::sync::Mutex<Option<Upgrade>>,
}

/// `server` is a connection that was already dialled, if any.
pub(super) async fn serve(
    egress: &Arc<Egress>,
    permit: Permit,
    protocol: Protocol,
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    server: Option<TcpStream>,
) -> Result<(), Stop> {
    let exchange = Arc::new(Exchange {
        egress: Arc::clone(egress),
        permit,
        protocol,
        upstream: Upstream::new(server, protocol),
        upgrade: None.into(),
    });
    let service = hyper::service::service_fn(|request| Arc::clone(&exchange).answer(request));
    let client = TokioIo::new(client);
    let served = if protocol == Protocol::Http2 {
        http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .max_concurrent_streams(REQUESTS_AT_ONCE)
            .max_header_list_size(MAX_HEAD as u32)
            .initial_connection_window_size(HTTP2_WINDOW)
            .initial_stream_window_size(HTTP2_STREAM_WINDOW)
            .max_send_buf_size(MAX_HEAD)
            .serve_connection(client, service)
            .await
    } else {
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_CONNECTION)
            .max_buf_size(MAX_HEAD)
            .preserve_header_case(true)
            .serve_connection(client, service)
            .with_upgrades()
            .await
    };
    match served {
        Ok(()) => {}
        Err(error) if error.is_parse() => return Err(Denial::NotHttp.into()),
        Err(_) => return Err(Stop::Abandoned),
    }

    let upgrade = lock(&exchange.upgrade).take();
    match upgrade {
        Some(upgrade) => upgrade.carry(&egress.large_buffers).await,
        None => Ok(()),
    }
}

impl Exchange {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Infallible> {
        Ok(match self.forward(request).await {
            Ok(response) => response,
            Err(stop) => self.refuse(&stop),
        })
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Stop> {
        let wants_websocket = websocket::is_named_in(request.headers());
        let mut client_upgrade = None;
        if wants_websocket {
            client_upgrade = Some(hyper::upgrade::on(&mut request));
        }
        let (mut head, body) = request.into_parts();
        let mut body = body.map_err(io::Error::other).boxed_unsync();
        let is_chunked = !body.is_end_stream() && body.size_hint().exact().is_none();

        let limits = match self.check_request(&head, wants_websocket) {
            Ok(limits) => limits,
            Err(denial) => {
                // A stream of gRPC stays open until it has an answer.
                if !grpc::is_named_in(&head.headers) {
                    discard(body).await;
                }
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

        strip_hop_headers(&mut head.headers, wants_websocket);
        if is_chunked {
            // Without it, a GET would be sent with no body.
            head.headers.insert(
                header::TRANSFER_ENCODING,
                HeaderValue::from_static("chunked"),
            );
        }
        let mask = self.add_secrets(&mut head.headers);

        let request = Request::from_parts(head, body);
        let mut response = self.upstream.send(self, request).await?;
        let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switched {
            let (Some(client), true) = (client_upgrade, websocket::is_named_in(response.headers()))
            else {
                return Err(Denial::NotHttp.into());
            };
            *lock(&self.upgrade) = Some(Upgrade {
                client,
                server: hyper::upgrade::on(&mut response),
                mask: mask.clone(),
            });
        }
        strip_hop_headers(response.headers_mut(), switched);
        reply::relay(response, mask).map_err(Stop::Unreachable)
    }

    /// A secret goes only over TLS. Returns the mask for the reply, if the host has a secret.
    fn add_secrets(&self, headers: &mut HeaderMap) -> Option<Mask> {
        if !self.has_tls() || !self.egress.secrets.any_for(&self.permit) {
            return None;
        }
        // A secret can't be found in what is compressed.
        let identity = HeaderValue::from_static("identity");
        if grpc::is_named_in(headers) {
            headers.insert(grpc::ACCEPT_ENCODING, identity.clone());
        }
        headers.insert(header::ACCEPT_ENCODING, identity);
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        Some(self.egress.secrets.add_to_request(&self.permit, headers))
    }

    fn has_tls(&self) -> bool {
        self.protocol != Protocol::Http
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
