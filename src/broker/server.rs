//! The HTTP server that an agent talks to. It reads each request whole, within fixed bounds.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use super::dialect::Target;
use super::{Body, Broker, MAX_REQUEST, Refusal};

const MAX_HEAD: usize = 64 << 10;
/// Longer than clients keep an idle connection, so that it is they who close it.
const IDLE_CONNECTION: Duration = Duration::from_secs(600);

impl Broker {
    pub async fn serve(self: Arc<Self>, connection: impl AsyncRead + AsyncWrite + Unpin) {
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            let dialect = Target::of(&self.upstream.provider, request.uri().path()).dialect;
            let response = match self.forward(request).await {
                Ok(response) => response,
                Err(refusal) => refusal.into_response(dialect),
            };
            Ok::<_, Infallible>(response)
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
        if let Some(protocol) = head.headers.get(header::UPGRADE)
            && protocol.as_bytes().eq_ignore_ascii_case(b"websocket")
        {
            return Err(Refusal::new(
                StatusCode::UPGRADE_REQUIRED,
                "WebSockets are not brokered; use HTTP",
            ));
        }
        let declared = body.size_hint().upper().unwrap_or(u64::MAX);
        let size = declared.min(MAX_REQUEST as u64) as u32;
        let room = Arc::clone(&self.buffered)
            .acquire_many_owned(size)
            .await
            .ok();
        let target = Target::of(&self.upstream.provider, head.uri.path());
        let body = read_request(body).await?;
        self.decide(&head, target, body, room).await
    }
}

async fn read_request(mut body: Incoming) -> Result<Bytes, Refusal> {
    let declared = body.size_hint().lower();
    let mut is_too_large = declared > MAX_REQUEST as u64;
    let mut content = Vec::with_capacity(if is_too_large { 0 } else { declared as usize });
    // An oversized body is still read to its end: a client that is cut off never sees the reason.
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Refusal::malformed(&error))?;
        let Some(data) = frame.data_ref() else {
            continue;
        };
        is_too_large |= content.len() + data.len() > MAX_REQUEST;
        if is_too_large {
            content = Vec::new();
        } else {
            content.extend_from_slice(data);
        }
    }
    if is_too_large {
        return Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "the request is larger than 32 MiB",
        ));
    }
    Ok(content.into())
}
