//! Model calls. The agent talks to the guest's loopback port; the host checks the request, adds the
//! real key, and meters the reply. Both the request and the reply are untrusted. Start at `Broker::decide`.

mod admission;
mod breakers;
mod budget;
mod call;
mod dialect;
mod estimate;
mod for_packages;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gate;
mod governor;
mod headers;
mod json;
mod media;
mod reply;
mod shared_budget;
mod trouble;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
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
use admission::Completion;
use dialect::Route;
use gate::Gate;
pub use governor::{Governor, Record, Stop};
pub use shared_budget::SharedBudget;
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
    /// Documents are unpacked one at a time, to bound the memory that this takes.
    unpacking: Arc<tokio::sync::Mutex<()>>,
    failures_running: AtomicU64,
}

/// An answer of the broker's own, sent in the provider's error shape.
#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    message: String,
    /// For an SDK to act on.
    details: Option<Value>,
    /// Only the user can mend it, and the agent may never show it.
    is_for_user: bool,
}

impl Refusal {
    fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            details: None,
            is_for_user: false,
        }
    }

    fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            format!("the request is not valid: {cause}"),
        )
    }

    fn forbidden(why: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, why)
    }

    fn bad_gateway(why: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, why)
    }

    fn told_to_user(self) -> Self {
        Self {
            is_for_user: true,
            ..self
        }
    }
}

impl Broker {
    pub fn new(upstream: Upstream, governor: &Arc<Governor>) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            governor: Arc::clone(governor),
            buffered: Arc::new(Semaphore::new(MAX_BUFFERED)),
            unpacking: Arc::default(),
            failures_running: AtomicU64::new(0),
        })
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

    async fn forward(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Refusal> {
        let (head, body) = request.into_parts();
        // Codex falls back to HTTP at once on a 426, and retries for seconds on anything else.
        if head
            .headers
            .get(header::UPGRADE)
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
        {
            return Err(Refusal::new(
                StatusCode::UPGRADE_REQUIRED,
                "WebSockets are not brokered; use HTTP",
            ));
        }
        let declared = body
            .size_hint()
            .upper()
            .map_or(MAX_REQUEST, |size| size.min(MAX_REQUEST as u64) as usize);
        let room = Arc::clone(&self.buffered)
            .acquire_many_owned(declared as u32)
            .await
            .ok();
        let path = head
            .uri
            .path()
            .strip_prefix(&self.upstream.provider.path)
            .unwrap_or_default();
        self.decide(&head, path, read_request(body).await?, room)
            .await
    }

    async fn decide(
        self: &Arc<Self>,
        head: &hyper::http::request::Parts,
        path: &str,
        body: Bytes,
        room: Option<tokio::sync::OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let answer = self.check_and_send(head, path, body, room).await;
        if let Err(refusal) = &answer
            && refusal.is_for_user
        {
            self.governor.warn(&refusal.message);
        }
        answer
    }

    async fn check_and_send(
        self: &Arc<Self>,
        head: &hyper::http::request::Parts,
        path: &str,
        body: Bytes,
        room: Option<tokio::sync::OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let provider = &self.upstream.provider;
        let Some((route, model_in_path)) = Route::find(provider.dialect, &head.method, path) else {
            let message = format!(
                "{} {} is not a route that is brokered",
                head.method,
                head.uri.path()
            );
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        };

        let mut gate = Gate::new(&self.governor.policy, provider);
        let policed = police(route, model_in_path, body, &mut gate);
        self.governor
            .note_withheld(std::mem::take(&mut gate.withheld));
        let (model, mut body) = policed?;
        tracing::debug!(provider = provider.name, "model call");
        let request = self
            .upstream
            .request(&head.method, path, head.uri.query(), &head.headers);
        let request = match route {
            Route::Listing => request,
            Route::Count(_) => with_json(request, &body),
            Route::Completion(format) | Route::Compaction(format) => {
                let completion = Completion {
                    format,
                    path,
                    query: head.uri.query(),
                    headers: &head.headers,
                    model: &model,
                    gate: &gate,
                    can_lower: matches!(route, Route::Completion(_)),
                };
                let reservation = self.admit(&completion, &mut body).await?;
                return self
                    .complete(format, request, body, reservation, room)
                    .await;
            }
        };
        let (head, reply) = self.head_of(request.send().await)?;
        Ok(head.map(|()| StreamBody::new(reply.map_ok(Frame::data)).boxed_unsync()))
    }

    fn head_of(
        &self,
        sent: reqwest::Result<reqwest::Response>,
    ) -> Result<(Response<()>, Reply), Refusal> {
        let provider = &self.upstream.provider;
        let reply = sent.map_err(|error| {
            Refusal::bad_gateway(format!(
                "cannot reach {}: {}",
                provider.name,
                causes(&error.without_url())
            ))
        })?;
        if reply.status().is_redirection() {
            return Err(Refusal::bad_gateway(format!(
                "{} answered with a redirect, which is never followed; check {}",
                provider.name, provider.base_url_env
            )));
        }
        // The encodings that the client knows are already undone. Another could hide the key.
        if reply
            .headers()
            .get(header::CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
        {
            return Err(Refusal::bad_gateway(format!(
                "{} answered in an unknown encoding",
                provider.name
            )));
        }
        let (mask, mut head) = (self.upstream.mask.clone(), Response::new(()));
        (*head.status_mut(), *head.headers_mut()) =
            (reply.status(), headers::for_agent(reply.headers(), &mask));
        if reply.status() == StatusCode::UNAUTHORIZED {
            self.governor.warn(&self.upstream.key_rejected());
            // The key can't change during a turn. Without this, Claude Code tries it for three minutes.
            head.headers_mut()
                .insert("x-should-retry", HeaderValue::from_static("false"));
        }
        Ok((
            head,
            mask.stream(Box::pin(reply.bytes_stream()))
                .map_err(|error| io::Error::other(error.without_url()))
                .boxed(),
        ))
    }

    fn refuse(
        &self,
        Refusal {
            status,
            message,
            details,
            ..
        }: Refusal,
    ) -> Response<Body> {
        tracing::debug!(%status, "model call refused");
        let mut json = dialect::error_body(
            self.upstream.provider.dialect,
            status,
            &format!("agentnode: {message}"),
        );
        if let Some(details) = details {
            json["error"]["details"] = details;
        }
        let mut response = Response::new(
            Full::from(json.to_string())
                .map_err(|never| match never {})
                .boxed_unsync(),
        );
        *response.status_mut() = status;
        response.headers_mut().insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        );
        if status.is_client_error() {
            response
                .headers_mut()
                .insert("x-should-retry", HeaderValue::from_static("false"));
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
    let (Route::Count(format) | Route::Completion(format) | Route::Compaction(format)) = route
    else {
        return model_in_path
            .map_or(Ok(()), |model| gate.check_model(model))
            .map(|()| (String::new(), Value::Null));
    };
    let mut body = json::parse_object(&body)?;
    let model = model_in_path
        .unwrap_or(format::text(&body["model"]))
        .to_owned();
    gate.check_model(&model)?;
    format.police(&mut body, gate).map(|()| (model, body))
}

/// What was checked is what is sent, so it is written anew and never passed as it came.
fn with_json(request: reqwest::RequestBuilder, body: &Value) -> reqwest::RequestBuilder {
    request
        .header(header::CONTENT_TYPE, "application/json")
        .body(serde_json::to_vec(body).unwrap_or_default())
}

async fn read_request(mut body: Incoming) -> Result<Bytes, Refusal> {
    let declared = body.size_hint().lower();
    let mut content =
        (declared <= MAX_REQUEST as u64).then(|| Vec::with_capacity(declared as usize));
    // An oversized body is still read to its end: a client that is cut off never sees the reason.
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Refusal::malformed(&error))?;
        let data = frame.data_ref().map_or(&[][..], Bytes::as_ref);
        content = content.filter(|content| content.len() + data.len() <= MAX_REQUEST);
        content
            .iter_mut()
            .for_each(|content| content.extend_from_slice(data));
    }
    content.map(Bytes::from).ok_or_else(|| {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "the request is larger than 32 MiB",
        )
    })
}

#[cfg(test)]
mod tests;
