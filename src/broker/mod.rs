//! Model calls. The agent talks to the guest's loopback port, and the host adds the real key.

mod anthropic;
mod dialect;
mod headers;
mod openai;
mod upstream;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;

use crate::error::causes;
use dialect::Route;
pub use upstream::Upstream;

/// The most that Anthropic takes.
const MAX_REQUEST: usize = 32 << 20;
/// Requests held in memory at once, in bytes. Further ones wait.
const MAX_BUFFERED: usize = 2 * MAX_REQUEST;
const MAX_HEAD: usize = 64 << 10;
/// Longer than clients keep an idle connection, so that it is they who close it.
const IDLE_CONNECTION: Duration = Duration::from_secs(600);

type Body = UnsyncBoxBody<Bytes, reqwest::Error>;

/// Serves one provider for one turn.
pub struct Broker {
    upstream: Upstream,
    buffered: Semaphore,
    calls: AtomicU64,
}

/// An answer of the broker's own, sent in the provider's error shape.
struct Refusal(StatusCode, String);

impl Broker {
    pub fn new(upstream: Upstream) -> Arc<Self> {
        Arc::new(Self { upstream, buffered: Semaphore::new(MAX_BUFFERED), calls: AtomicU64::new(0) })
    }

    pub fn address(&self) -> std::net::SocketAddrV4 {
        self.upstream.provider.address()
    }

    /// The completions that were sent to the provider.
    pub fn calls(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    pub async fn serve(self: Arc<Self>, connection: impl AsyncRead + AsyncWrite + Unpin) {
        let service = hyper::service::service_fn(|request| async {
            let answer = self.forward(request).await;
            Ok::<_, Infallible>(answer.unwrap_or_else(|refusal| self.refuse(refusal)))
        });
        let served = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_CONNECTION)
            .max_buf_size(MAX_HEAD)
            .serve_connection(TokioIo::new(connection), service)
            .await;
        if let Err(error) = served {
            // hyper drops the connection without ending the body, so the client sees the cut.
            tracing::debug!(%error, "a model connection ended early");
        }
    }

    async fn forward(&self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        // Codex falls back to HTTP at once on a 426, and retries for seconds on anything else.
        if head.headers.get(header::UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            return Err(Refusal(StatusCode::UPGRADE_REQUIRED, "WebSockets are not brokered; use HTTP".into()));
        }
        let declared = body.size_hint().upper().map_or(MAX_REQUEST, |size| size.min(MAX_REQUEST as u64) as usize);
        let room = self.buffered.acquire_many(declared as u32).await;
        let body = read_request(body).await?;
        let provider = &self.upstream.provider;
        let path = head.uri.path().strip_prefix(&provider.path).unwrap_or_default();
        let Some(route) = Route::find(provider.dialect, &head.method, path) else {
            let message = format!("{} {} is not a route that is brokered", head.method, head.uri.path());
            return Err(Refusal(StatusCode::NOT_FOUND, message));
        };

        if route.is_completion {
            self.calls.fetch_add(1, Ordering::Relaxed);
        }
        let reply = self.upstream.send(&head, path, body).await.map_err(|error| {
            let cause = causes(&error.without_url());
            Refusal(StatusCode::BAD_GATEWAY, format!("cannot reach {}: {cause}", provider.name))
        })?;
        drop(room);
        tracing::debug!(provider = provider.name, route = route.path, status = %reply.status(), "model call");
        self.relay(reply)
    }

    fn relay(&self, reply: reqwest::Response) -> Result<Response<Body>, Refusal> {
        let (provider, status) = (&self.upstream.provider, reply.status());
        if status.is_redirection() {
            let message = format!(
                "{} answered with a redirect, which is never followed; check {}",
                provider.name, provider.base_url_env
            );
            return Err(Refusal(StatusCode::BAD_GATEWAY, message));
        }
        // The encodings that the client knows are already undone. Another could hide the key.
        if reply.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Refusal(StatusCode::BAD_GATEWAY, format!("{} answered in an unknown encoding", provider.name)));
        }
        let mask = self.upstream.mask.clone();
        let headers = headers::for_agent(reply.headers(), &mask);
        let chunks = mask.stream(Box::pin(reply.bytes_stream())).map_err(reqwest::Error::without_url);
        let mut response = Response::new(StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }

    fn refuse(&self, Refusal(status, message): Refusal) -> Response<Body> {
        tracing::debug!(%status, "model call refused");
        let json = dialect::error_body(self.upstream.provider.dialect, status, &format!("agentnode: {message}"));
        let mut response = Response::new(Full::from(json.to_string()).map_err(|never| match never {}).boxed_unsync());
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if status.is_client_error() {
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

async fn read_request(mut body: Incoming) -> Result<Bytes, Refusal> {
    let declared = body.size_hint().lower();
    let mut content = (declared <= MAX_REQUEST as u64).then(|| Vec::with_capacity(declared as usize));
    // An oversized body is still read to its end: a client that is cut off never sees the reason.
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Refusal(StatusCode::BAD_REQUEST, error.to_string()))?;
        let data = frame.data_ref().map_or(&[][..], Bytes::as_ref);
        content = content.filter(|content| content.len() + data.len() <= MAX_REQUEST);
        content.iter_mut().for_each(|content| content.extend_from_slice(data));
    }
    content
        .map(Bytes::from)
        .ok_or_else(|| Refusal(StatusCode::PAYLOAD_TOO_LARGE, "the request is larger than 32 MiB".into()))
}

#[cfg(test)]
mod tests;
