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

use crate::sandbox::Service;
use crate::wire::link::Stream;

pub const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29100);
const MAX_HEAD: usize = 16 << 10;
const MAX_REQUEST: usize = 1 << 20;
const REQUESTS_AT_ONCE: usize = 8;
const IDLE_CONNECTION: Duration = Duration::from_secs(600);
/// Newest first.
const VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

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
        let mut response = Response::new(Full::default());
        match self.answer(request).await {
            Ok(answer) => *response.body_mut() = answer.to_string().into(),
            Err(status) => *response.status_mut() = status,
        }
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(response)
    }

    /// The error is a status with no body.
    async fn answer(&self, request: Request<Incoming>) -> Result<Value, StatusCode> {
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
        let result = match method {
            "initialize" => {
                let version = VERSIONS
                    .into_iter()
                    .find(|known| params["protocolVersion"] == *known);
                json!({
                    "protocolVersion": version.unwrap_or(VERSIONS[0]),
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "agentnode", "version": env!("CARGO_PKG_VERSION")},
                })
            }
            "ping" => json!({}),
            "tools/list" => json!({"tools": self.tools}),
            "tools/call" => {
                let (reply, result) = oneshot::channel();
                let _ = self
                    .sender
                    .send(ToolCall {
                        params: params.clone(),
                        reply,
                    })
                    .await;
                result.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?
            }
            _ => {
                let error = json!({"code": -32601, "message": "not offered"});
                return Ok(json!({"jsonrpc": "2.0", "id": id, "error": error}));
            }
        };
        Ok(json!({"jsonrpc": "2.0", "id": id, "result": result}))
    }
}
