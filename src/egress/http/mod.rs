//! Connections whose requests are read: to hosts with rules or secrets, and all on port 80.

mod reply;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::git::Push;
use super::{Egress, Stop, lock, pump};
use crate::policy::network::{self, Denial, Host, Permit, PushLimits};
use upstream::Upstream;

const MAX_HEAD: usize = 64 << 10;
const IDLE_CONNECTION: Duration = Duration::from_secs(600);
/// With these a server would act on another method, path or host than the one that was checked.
const OVERRIDES: [&str; 8] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
    "forwarded",
];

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
        Ok::<_, Infallible>(
            exchange
                .forward(request)
                .await
                .unwrap_or_else(|stop| exchange.refuse(&stop)),
        )
    });
    let served = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_CONNECTION)
        .max_buf_size(MAX_HEAD)
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
    served.map_err(|error| {
        if error.is_parse() {
            Denial::NotHttp.into()
        } else {
            Stop::Abandoned
        }
    })?;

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
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let client_upgrade = wants_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let mut body = body.map_err(io::Error::other).boxed_unsync();
        let limits = match self.check(&head, wants_websocket) {
            Ok(limits) => limits,
            Err(denial) => return Err(refused_after_reading(body, denial).await),
        };
        if limits.apply() {
            let push;
            (push, body) = read_push(&head, body).await?;
            if let Some(report) = push.refusal(&limits) {
                self.egress.note(
                    self.permit.host(),
                    self.permit.port(),
                    &refused_after_reading(body, Denial::Push).await,
                );
                return Ok(reply::of_our_own(
                    StatusCode::OK,
                    "application/x-git-receive-pack-result",
                    report,
                ));
            }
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
        let mask = (self.tls && self.egress.secrets.any_for(&self.permit)).then(|| {
            head.headers.insert(
                header::ACCEPT_ENCODING,
                HeaderValue::from_static("identity"),
            );
            self.egress.secrets.attach(&self.permit, &mut head.headers)
        });
        let mut response = self
            .upstream
            .lock()
            .await
            .send(self, Request::from_parts(head, body))
            .await?;
        let switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switched {
            *lock(&self.upgrade) = Some((
                client_upgrade.ok_or(Denial::NotHttp)?,
                hyper::upgrade::on(&mut response),
            ));
        }
        strip_hop_headers(response.headers_mut(), switched);
        reply::relay(response, mask).map_err(Stop::Unreachable)
    }

    fn check(&self, head: &Parts, wants_websocket: bool) -> Result<PushLimits, Denial> {
        let (network, permit) = (&self.egress.network, &self.permit);
        let is_ours = |authority: &Authority| {
            let on_loopback =
                permit.host().is_localhost() && ["127.0.0.1", "[::1]"].contains(&authority.host());
            (on_loopback || Host::parse(authority.host()).is_ok_and(|host| host == *permit.host()))
                && authority
                    .port_u16()
                    .is_none_or(|port| port == permit.port())
                && !authority.as_str().contains('@')
        };
        let mut named = head
            .headers
            .get_all(header::HOST)
            .iter()
            .map(|value| Authority::try_from(value.as_bytes()));
        if !named.all(|authority| authority.is_ok_and(|authority| is_ours(&authority)))
            || !head.uri.authority().is_none_or(is_ours)
        {
            return Err(Denial::NameMismatch);
        }
        // After either, what is sent is no longer requests that could be checked or masked.
        let is_watched = self.tls || network.has_rules(permit);
        if head.method == Method::CONNECT
            || (is_watched && (wants_websocket || head.method == Method::TRACE))
        {
            return Err(Denial::NotHttp);
        }
        network.request(
            permit,
            &network::Request::new(
                head.method.as_str(),
                head.uri.path(),
                head.uri.query().unwrap_or_default(),
            ),
        )
    }

    fn refuse(&self, stop: &Stop) -> Response<Body> {
        let (host, port) = (self.permit.host(), self.permit.port());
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
async fn refused_after_reading(mut body: Body, denial: Denial) -> Stop {
    while let Some(Ok(_)) = body.frame().await {}
    denial.into()
}

/// Returns the push's commands, and the body whole again. None of it has been sent on.
async fn read_push(head: &Parts, body: Body) -> Result<(Push, Body), Stop> {
    if head.headers.contains_key(header::CONTENT_ENCODING) {
        return Err(Denial::Push.into());
    }
    let (mut chunks, mut start, mut parsed_at) = (body.into_data_stream(), Vec::new(), 0);
    loop {
        let chunk = chunks.try_next().await.map_err(|_| Stop::Abandoned)?;
        start.extend(chunk.iter().flatten());
        // Parsed again only when it has doubled, or a body of tiny chunks would take quadratic time.
        if chunk.is_some() && start.len() < 2 * parsed_at {
            continue;
        }
        parsed_at = start.len();
        match (Push::parse(&start)?, chunk) {
            (Some(push), _) => {
                let whole =
                    futures::stream::once(std::future::ready(Ok(start.into()))).chain(chunks);
                return Ok((
                    push,
                    StreamBody::new(whole.map_ok(Frame::data)).boxed_unsync(),
                ));
            }
            (None, None) => return Err(Denial::Push.into()),
            (None, Some(_)) => {}
        }
    }
}

/// Each side's framing is made anew, so that the two can't disagree on where a message ends.
fn strip_hop_headers(headers: &mut HeaderMap, upgrading: bool) {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let hops = [
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "expect",
        "http2-settings",
        "alt-svc",
    ];
    let upgrade = ["connection", "upgrade"].into_iter().filter(|_| !upgrading);
    for name in hops.into_iter().chain(OVERRIDES).chain(upgrade) {
        headers.remove(name);
    }
}
