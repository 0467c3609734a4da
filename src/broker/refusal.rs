//! The broker's own answer to a call that it doesn't pass on.

use http_body_util::{BodyExt, Full};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::Body;
use crate::error::Error;
use crate::policy::Dialect;

/// An answer of the broker's own, sent in the provider's error shape.
#[derive(Debug)]
pub struct Refusal {
    pub(super) status: StatusCode,
    pub(super) message: String,
    /// For an SDK to act on.
    pub(super) details: Option<Box<Value>>,
    /// For when only the user can mend it, since the agent may never show it.
    pub(super) warning: Option<String>,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            details: None,
            warning: None,
        }
    }

    pub(super) fn malformed(cause: impl std::fmt::Display) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            format!("the request is not valid: {cause}"),
        )
    }

    pub(super) fn forbidden(why: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, why)
    }

    pub(super) fn bad_gateway(why: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, why)
    }

    pub(super) fn told_to_user(self) -> Self {
        Self {
            warning: self.warning.or_else(|| Some(self.message.clone())),
            ..self
        }
    }

    pub(super) fn into_response(self, dialect: Dialect) -> Response<Body> {
        let status = self.status;
        tracing::debug!(%status, "model call refused");
        let mut json = error_body(dialect, status, &format!("agentnode: {}", self.message));
        if let Some(details) = self.details {
            json["error"]["details"] = *details;
        }
        let body = Full::from(json.to_string()).map_err(|never| match never {});
        let mut response = Response::new(body.boxed_unsync());
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if status.is_client_error() {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

/// A fault of the host's set-up, such as a login that has run out. Its words may quote a file or a
/// program of the host's, so they are for the user alone.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let warning = match &error.fix {
            Some(fix) => format!("{}; {fix}", error.message),
            None => error.message,
        };
        Self {
            warning: Some(warning),
            ..Self::new(
                StatusCode::UNAUTHORIZED,
                "the host can't use this API of the provider; the user has been told why",
            )
        }
    }
}

pub(super) fn error_body(dialect: Dialect, status: StatusCode, message: &str) -> Value {
    // At `insufficient_quota` the main agents and SDKs give up at once.
    let (kind, google) = match status.as_u16() {
        401 => ("authentication_error", "UNAUTHENTICATED"),
        403 => ("permission_error", "PERMISSION_DENIED"),
        404 => ("not_found_error", "NOT_FOUND"),
        413 => ("request_too_large", "INVALID_ARGUMENT"),
        429 => ("insufficient_quota", "RESOURCE_EXHAUSTED"),
        400..500 => ("invalid_request_error", "INVALID_ARGUMENT"),
        _ => ("api_error", "UNAVAILABLE"),
    };
    match dialect {
        Dialect::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
        Dialect::OpenAi => {
            json!({"error": {"message": message, "type": kind, "param": null, "code": kind}})
        }
        Dialect::Gemini => {
            json!({"error": {"code": status.as_u16(), "message": message, "status": google}})
        }
    }
}
