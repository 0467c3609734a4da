//! Calls that the host makes for an agent package, under the same checks as any other.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::{HeaderValue, RETRY_AFTER};
use hyper::{Request, StatusCode};
use serde_json::Value;

use super::dialect::Target;
use super::format::Seen;
use super::value::text;
use super::{Broker, MAX_REQUEST};

const RETRIES: u32 = 4;
/// It doubles each time, unless the provider names a time.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

struct Failure {
    message: String,
    may_pass: bool,
    retry_after: Option<Duration>,
}

impl Broker {
    /// Tries again, as the providers' SDKs do, after a failure that may pass. The error is fit to
    /// show the package.
    pub async fn call(self: &Arc<Self>, path: &str, body: &Value) -> Result<Value, String> {
        let mut retries = 0;
        loop {
            let failure = match self.call_once(path, body).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => failure,
            };
            let pause = failure
                .retry_after
                .unwrap_or(FIRST_PAUSE * 2u32.pow(retries));
            if !failure.may_pass || retries == RETRIES || pause > LONGEST_PAUSE {
                return Err(failure.message);
            }
            let turn_over = &self.governor.turn_over;
            let waited = turn_over
                .run_until_cancelled(tokio::time::sleep(pause))
                .await;
            if waited.is_none() {
                return Err(failure.message);
            }
            retries += 1;
        }
    }

    async fn call_once(self: &Arc<Self>, path: &str, body: &Value) -> Result<Value, Failure> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.method = hyper::Method::POST;
        head.headers
            .insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        let target = Target {
            dialect: self.upstream.provider.dialect_of(text(&body["model"])),
            path,
            deployment: None,
        };
        let reply = self
            .decide(&head, target, body.to_string().into(), None)
            .await
            .map_err(|refusal| Failure {
                may_pass: refusal.status.is_server_error(),
                message: refusal.message,
                retry_after: None,
            })?;

        let (head, body) = reply.into_parts();
        let body = Limited::new(body, MAX_REQUEST).collect().await;
        let is_cut = body.is_err();
        let body: Value = body
            .ok()
            .and_then(|body| serde_json::from_slice(&body.to_bytes()).ok())
            .unwrap_or_default();
        let mut seen = Seen::default();
        // Google puts its error in a list.
        seen.observe_error(body.get(0).unwrap_or(&body));
        if head.status.is_success() && body.is_object() && seen.error.is_none() {
            return Ok(body);
        }

        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let is_passing = is_cut
            || head.status.is_server_error()
            || matches!(
                head.status,
                StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT
            )
            || (head.status.is_success() && seen.error.is_some());
        let is_final = header("x-should-retry") == Some("false")
            || body["error"]["code"] == "insufficient_quota";
        let words = seen.error.as_deref().unwrap_or("it sent no usable reply");
        Err(Failure {
            message: format!(
                "{} answered {}: {words}",
                self.upstream.provider.name,
                head.status.as_u16()
            ),
            may_pass: is_passing && !is_final,
            retry_after: header(RETRY_AFTER.as_str())
                .and_then(|seconds| seconds.parse().ok())
                .map(Duration::from_secs),
        })
    }
}
