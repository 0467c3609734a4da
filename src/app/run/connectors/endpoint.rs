//! The MCP server that an agent sees: streamable HTTP with plain JSON replies. It decides nothing,
//! and only passes calls on.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore, mpsc, oneshot};

use super::versions::{self, Era};
use crate::sandbox::Service;
use crate::wire::link::Stream;

pub const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29100);
const MAX_HEAD: usize = 16 << 10;
const MAX_REQUEST: usize = 1 << 20;
const REQUESTS_AT_ONCE: usize = 8;
const IDLE_CONNECTION: Duration = Duration::from_secs(600);

pub struct ToolCall {
    pub params: Value,
    pub reply: oneshot::Sender<Value>,
}

pub struct Endpoint {
    tools: Vec<Value>,
    room: Semaphore,
    sender: mpsc::Sender<ToolCall>,
    calls: Mutex<mpsc::Receiver<ToolCall>>,
}

impl Service for Endpoint {
    fn serve(self: Arc<Self>, _: SocketAddrV4, connection: Stream) -> BoxFuture<'static, ()> {
        async move {
            let service = hyper::service::service_fn(|request| self.respond(request));
            let mut server = hyper::server::conn::http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_CONNECTION)
                .max_buf_size(MAX_HEAD);
            let _ = server
                .serve_connection(TokioIo::new(connection), service)
                .await;
        }
        .boxed()
    }
}

impl Endpoint {
    pub fn new(tools: Vec<Value>) -> Arc<Self> {
        let (sender, calls) = mpsc::channel(1);
        Arc::new(Self {
            tools,
            room: Semaphore::new(REQUESTS_AT_ONCE),
            sender,
            calls: Mutex::new(calls),
        })
    }

    pub async fn next_call(&self) -> Option<ToolCall> {
        self.calls.lock().await.recv().await
    }

    async fn respond(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let (status, answer) = match self.answer(request).await {
            Ok((status, answer)) => (status, answer.to_string()),
            Err(status) => (status, String::new()),
        };
        let mut response = Response::new(answer.into());
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(response)
    }

    /// The error is a status with no body.
    async fn answer(&self, request: Request<Incoming>) -> Result<(StatusCode, Value), StatusCode> {
        if request.method() != Method::POST {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let _room = self.room.acquire().await;
        let Ok(body) = Limited::new(request.into_body(), MAX_REQUEST)
            .collect()
            .await
        else {
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        };
        let Ok(message @ Value::Object(_)) = serde_json::from_slice(&body.to_bytes()) else {
            return Err(StatusCode::BAD_REQUEST);
        };
        // Anything else is a notification or a response, and gets no answer.
        let (Some(id), Some(method)) = (message.get("id"), message["method"].as_str()) else {
            return Err(StatusCode::ACCEPTED);
        };
        let params = &message["params"];
        let failed =
            |status, error| Ok((status, json!({"jsonrpc": "2.0", "id": id, "error": error})));
        let era = match Era::of(method, params) {
            Ok(era) => era,
            Err(error) => return failed(StatusCode::BAD_REQUEST, error),
        };
        let result = match (method, era) {
            ("initialize", _) => versions::greeting(params),
            ("server/discover", Era::Stateless) => versions::discovery(),
            ("ping", _) => json!({}),
            ("tools/list", _) => json!({"tools": self.tools}),
            ("tools/call", _) => self.call(params).await?,
            _ => {
                let error = json!({"code": -32601, "message": "not offered"});
                return failed(era.status_for_unknown_method(), error);
            }
        };
        let result = era.fit(method, result);
        Ok((
            StatusCode::OK,
            json!({"jsonrpc": "2.0", "id": id, "result": result}),
        ))
    }

    async fn call(&self, params: &Value) -> Result<Value, StatusCode> {
        let (reply, result) = oneshot::channel();
        let params = params.clone();
        let _ = self.sender.send(ToolCall { params, reply }).await;
        result.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
    }
}
