//! Model calls. The agent talks to the guest's loopback port; the host checks the request, adds the
//! real key, and meters the reply.

mod breakers;
mod budget;
mod call;
mod dialect;
mod estimate;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gate;
mod governor;
mod headers;
mod json;
mod purse;
mod reply;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;

use crate::error::causes;
use dialect::Route;
use gate::Gate;
pub use governor::{Governor, Record, Stop};
pub use purse::Purse;
pub use upstream::Upstream;

/// The most that Anthropic takes.
const MAX_REQUEST: usize = 32 << 20;
/// Requests held in memory at once, in bytes. Further ones wait.
const MAX_BUFFERED: usize = 2 * MAX_REQUEST;
const MAX_HEAD: usize = 64 << 10;
/// Longer than clients keep an idle connection, so that it is they who close it.
const IDLE_CONNECTION: Duration = Duration::from_secs(600);

type Body = UnsyncBoxBody<Bytes, io::Error>;
/// A provider's reply, with the key masked.
type Reply = BoxStream<'static, io::Result<Bytes>>;

/// Serves one provider for one turn.
pub struct Broker {
    upstream: Upstream,
    governor: Arc<Governor>,
    buffered: Arc<Semaphore>,
}

/// An answer of the broker's own, sent in the provider's error shape.
#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    message: String,
}

impl Refusal {
    fn malformed(cause: impl std::fmt::Display) -> Self {
        Self { status: StatusCode::BAD_REQUEST, message: format!("the request is not valid: {cause}") }
    }

    fn forbidden(why: &str) -> Self {
        Self { status: StatusCode::FORBIDDEN, message: why.into() }
    }

    fn bad_gateway(why: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, message: why.into() }
    }
}

impl Broker {
    pub fn new(upstream: Upstream, governor: &Arc<Governor>) -> Arc<Self> {
        Arc::new(Self { upstream, governor: Arc::clone(governor), buffered: Arc::new(Semaphore::new(MAX_BUFFERED)) })
    }

    pub fn address(&self) -> std::net::SocketAddrV4 {
        self.upstream.provider.address()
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

    async fn forward(self: &Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        // Codex falls back to HTTP at once on a 426, and retries for seconds on anything else.
        if head.headers.get(header::UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            return Err(Refusal {
                status: StatusCode::UPGRADE_REQUIRED,
                message: "WebSockets are not brokered; use HTTP".into(),
            });
        }
        let declared = body.size_hint().upper().map_or(MAX_REQUEST, |size| size.min(MAX_REQUEST as u64) as usize);
        let room = Arc::clone(&self.buffered).acquire_many_owned(declared as u32).await.ok();
        let path = head.uri.path().strip_prefix(&self.upstream.provider.path).unwrap_or_default();
        self.decide(&head, path, read_request(body).await?, room).await
    }

    /// A call that the host makes for a package, under the same checks. The error is fit to show it.
    pub async fn call(self: &Arc<Self>, path: &str, body: &Value) -> Result<Value, String> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.method = hyper::Method::POST;
        head.headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        let reply = self.decide(&head, path, body.to_string().into(), None).await.map_err(|refusal| refusal.message)?;
        let (name, status) = (&self.upstream.provider.name, reply.status());
        let body = http_body_util::Limited::new(reply.into_body(), MAX_REQUEST).collect().await;
        let body = body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
        body.filter(|_| status.is_success()).ok_or_else(|| format!("{name} answered {status}, with no usable reply"))
    }

    async fn decide(
        self: &Arc<Self>,
        head: &hyper::http::request::Parts,
        path: &str,
        body: Bytes,
        room: Option<tokio::sync::OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let provider = &self.upstream.provider;
        let Some((route, model_in_path)) = Route::find(provider.dialect, &head.method, path) else {
            let message = format!("{} {} is not a route that is brokered", head.method, head.uri.path());
            return Err(Refusal { status: StatusCode::NOT_FOUND, message });
        };

        let mut gate = Gate::new(&self.governor.policy);
        let policed = police(route, model_in_path, body, &mut gate);
        self.governor.note_withheld(std::mem::take(&mut gate.withheld));
        let (model, mut body) = policed?;
        tracing::debug!(provider = provider.name, "model call");
        let request = self.upstream.request(&head.method, path, head.uri.query(), &head.headers);
        let request = match route {
            Route::Listing => request,
            Route::Count(_) => with_json(request, body),
            Route::Completion(format) | Route::Compaction(format) => {
                let ticket =
                    self.admit(format, matches!(route, Route::Completion(_)), &model, &mut body, &gate).await?;
                return self.complete(format, with_json(request, body), ticket, room).await;
            }
        };
        let (head, reply) = self.head_of(request.send().await)?;
        Ok(head.map(|()| StreamBody::new(reply.map_ok(Frame::data)).boxed_unsync()))
    }

    fn head_of(&self, sent: reqwest::Result<reqwest::Response>) -> Result<(Response<()>, Reply), Refusal> {
        let provider = &self.upstream.provider;
        let reply = sent.map_err(|error| {
            Refusal::bad_gateway(format!("cannot reach {}: {}", provider.name, causes(&error.without_url())))
        })?;
        if reply.status().is_redirection() {
            return Err(Refusal::bad_gateway(format!(
                "{} answered with a redirect, which is never followed; check {}",
                provider.name, provider.base_url_env
            )));
        }
        // The encodings that the client knows are already undone. Another could hide the key.
        if reply.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(Refusal::bad_gateway(format!("{} answered in an unknown encoding", provider.name)));
        }
        let (mask, mut head) = (self.upstream.mask.clone(), Response::new(()));
        (*head.status_mut(), *head.headers_mut()) = (reply.status(), headers::for_agent(reply.headers(), &mask));
        Ok((
            head,
            mask.stream(Box::pin(reply.bytes_stream())).map_err(|error| io::Error::other(error.without_url())).boxed(),
        ))
    }

    fn refuse(&self, Refusal { status, message }: Refusal) -> Response<Body> {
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

/// Returns the model, and the body that may be sent.
fn police(
    route: Route,
    model_in_path: Option<&str>,
    body: Bytes,
    gate: &mut Gate<'_>,
) -> Result<(String, Value), Refusal> {
    let (Route::Count(format) | Route::Completion(format) | Route::Compaction(format)) = route else {
        return model_in_path.map_or(Ok(()), |model| gate.check_model(model)).map(|()| (String::new(), Value::Null));
    };
    let mut body = json::parse_object(&body)?;
    let model = model_in_path.unwrap_or(format::text(&body["model"])).to_owned();
    gate.check_model(&model)?;
    format.police(&mut body, gate).map(|()| (model, body))
}

/// What was checked is what is sent, so it is written anew and never passed as it came.
fn with_json(request: reqwest::RequestBuilder, body: Value) -> reqwest::RequestBuilder {
    request.header(header::CONTENT_TYPE, "application/json").body(serde_json::to_vec(&body).unwrap_or_default())
}

async fn read_request(mut body: Incoming) -> Result<Bytes, Refusal> {
    let declared = body.size_hint().lower();
    let mut content = (declared <= MAX_REQUEST as u64).then(|| Vec::with_capacity(declared as usize));
    // An oversized body is still read to its end: a client that is cut off never sees the reason.
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Refusal::malformed(&error))?;
        let data = frame.data_ref().map_or(&[][..], Bytes::as_ref);
        content = content.filter(|content| content.len() + data.len() <= MAX_REQUEST);
        content.iter_mut().for_each(|content| content.extend_from_slice(data));
    }
    content.map(Bytes::from).ok_or_else(|| Refusal {
        status: StatusCode::PAYLOAD_TOO_LARGE,
        message: "the request is larger than 32 MiB".into(),
    })
}

#[cfg(test)]
mod tests;
