//! Requests' bodies, replies, and refusals.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::error::{Code, Error};
use crate::text;

/// Of a request that is held whole. A file is streamed.
pub const MAX_MESSAGE: usize = 16 << 20;
/// How long a body may be silent.
const BODY_GOES_ON_WITHIN: Duration = Duration::from_secs(60);

pub type Request = hyper::Request<Incoming>;
pub type Body = UnsyncBoxBody<Bytes, io::Error>;
pub type Reply = Response<Body>;
pub type Answer<T = Reply> = Result<T, Fault>;

#[derive(Clone, Debug)]
pub struct Fault {
    pub status: StatusCode,
    pub message: String,
    /// Whether the SDK's own retries would be in vain.
    is_final: bool,
}

impl Fault {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: text::escape(&message.into()),
            is_final: false,
        }
    }

    pub fn final_one(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            is_final: true,
            ..Self::new(status, message)
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("{what} was not found"))
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        let message = format!("{what} is not supported by agentnode");
        Self::new(StatusCode::NOT_IMPLEMENTED, message)
    }

    pub fn too_many(most: usize, what: &str) -> Self {
        let message = format!("a sandbox can have {most} {what} at most; end one first");
        Self::final_one(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// The SDK knows a sandbox that has ended by this status and these words.
    pub fn draining() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the server is shutting down",
        )
    }

    pub fn gone() -> Self {
        Self::final_one(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    /// The Connect protocol's layout.
    pub fn as_rpc_error(&self) -> Value {
        let code = match self.status.as_u16() {
            400 | 413 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            409 => "already_exists",
            429 => "resource_exhausted",
            501 => "unimplemented",
            502 | 503 => "unavailable",
            504 => "deadline_exceeded",
            _ => "internal",
        };
        json!({"code": code, "message": self.message})
    }

    pub fn into_reply(self, is_rpc: bool) -> Reply {
        let content = if is_rpc {
            self.as_rpc_error()
        } else {
            json!({"code": self.status.as_u16(), "message": self.message})
        };
        let mut reply = with_json(self.status, &content);
        if self.is_final {
            set(&mut reply, "should-retry", "false");
        } else if self.status == StatusCode::TOO_MANY_REQUESTS {
            set(&mut reply, RETRY_AFTER.as_str(), "1");
        }
        reply
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::TurnEnded => return Self::gone(),
            Code::FileNotFound => StatusCode::NOT_FOUND,
            Code::FileExists => StatusCode::CONFLICT,
            Code::PermissionDenied | Code::AboveCeiling => StatusCode::FORBIDDEN,
            Code::FileTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::PortUnavailable => StatusCode::BAD_GATEWAY,
            Code::EngineFull | Code::EngineUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Usage
            | Code::IsADirectory
            | Code::NotADirectory
            | Code::CommandNotFound
            | Code::CommandNotExecutable => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let fix = error.fix.map(|fix| format!("; {fix}")).unwrap_or_default();
        let message = format!("{}{fix} [{}]", error.message, error.code.name());
        Self::new(status, message)
    }
}

pub fn set(reply: &mut Reply, name: &'static str, value: &'static str) {
    let value = HeaderValue::from_static(value);
    reply.headers_mut().insert(name, value);
}

pub fn with_bytes(status: StatusCode, kind: &'static str, content: impl Into<Bytes>) -> Reply {
    let body = Full::new(content.into()).map_err(|never| match never {});
    let mut reply = Response::new(body.boxed_unsync());
    *reply.status_mut() = status;
    set(&mut reply, CONTENT_TYPE.as_str(), kind);
    reply
}

pub fn with_json(status: StatusCode, content: &Value) -> Reply {
    with_bytes(status, "application/json", content.to_string())
}

pub fn ok(content: &Value) -> Answer {
    Ok(with_json(StatusCode::OK, content))
}

pub fn nothing() -> Answer {
    let mut reply = Reply::default();
    *reply.status_mut() = StatusCode::NO_CONTENT;
    Ok(reply)
}

/// An error cuts the connection, so that a part isn't taken for the whole.
pub fn streamed(kind: &'static str) -> (mpsc::Sender<io::Result<Bytes>>, Reply) {
    let (sender, mut parts) = mpsc::channel::<io::Result<Bytes>>(2);
    let frames = futures::stream::poll_fn(move |context| parts.poll_recv(context))
        .map(|part| part.map(Frame::data));
    let mut reply = Response::new(StreamBody::new(frames).boxed_unsync());
    set(&mut reply, CONTENT_TYPE.as_str(), kind);
    (sender, reply)
}

pub fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

pub fn parameter(request: &Request, name: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(request.uri().query()?.as_bytes());
    Some(pairs.find(|(key, _)| key == name)?.1.into())
}

/// `None` at its end.
pub async fn next_part(body: &mut Incoming) -> Answer<Option<Bytes>> {
    match tokio::time::timeout(BODY_GOES_ON_WITHIN, body.frame()).await {
        Ok(None) => Ok(None),
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        _ => Err(Fault::invalid("the request's body broke off")),
    }
}

/// A client that is cut off while it sends never sees why.
pub async fn drop_rest(body: &mut Incoming) {
    let dropping = async { while let Ok(Some(_)) = next_part(body).await {} };
    let _ = tokio::time::timeout(Duration::from_secs(10), dropping).await;
}

pub fn too_large(what: &str, limit: u64) -> Fault {
    let cause = format!("{what} is larger than {}", text::size(limit));
    Fault::new(StatusCode::PAYLOAD_TOO_LARGE, cause)
}

/// No body is an empty object.
pub async fn read_json<T: DeserializeOwned>(request: Request) -> Answer<T> {
    let mut body = request.into_body();
    let mut content = Vec::new();
    while let Some(part) = next_part(&mut body).await? {
        if content.len() + part.len() > MAX_MESSAGE {
            drop_rest(&mut body).await;
            return Err(too_large("the request", MAX_MESSAGE as u64));
        }
        content.extend(part);
    }
    parse(if content.is_empty() { b"{}" } else { &content })
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Answer<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json))
        .map_err(|cause| Fault::invalid(format!("the request can't be used: {cause}")))
}
