//! The MCP server that an agent sees: streamable HTTP with plain JSON replies. It only passes calls on.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::sync::{Mutex, Semaphore, mpsc, oneshot};

use crate::wire::link::Stream;

pub const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 29100);
const MAX_HEAD: usize = 16 << 10;
const MAX_REQUEST: usize = 1 << 20;
const REQUESTS_AT_ONCE: usize = 8;
const IDLE_CONNECTION: Duration = Duration::from_secs(600);
/// Newest first.
const VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

/// A call's `params`, and where its result goes.
pub type Order = (Value, oneshot::Sender<Value>);

pub struct Desk {
    tools: Vec<Value>,
    room: Semaphore,
    orders: mpsc::Sender<Order>,
    pub(super) inbox: Mutex<mpsc::Receiver<Order>>,
}

impl Desk {
    pub fn new(tools: Vec<Value>) -> Arc<Self> {
        let (orders, inbox) = mpsc::channel(1);
        Arc::new(Self {
            tools,
            room: Semaphore::new(REQUESTS_AT_ONCE),
            orders,
            inbox: Mutex::new(inbox),
        })
    }

    pub async fn serve(self: Arc<Self>, connection: Stream) {
        let service = hyper::service::service_fn(|request| async {
            let (status, body) = self.answer(request).await.map_or_else(
                |status| (status, String::new()),
                |it| (StatusCode::OK, it.to_string()),
            );
            let mut response = Response::new(Full::<Bytes>::from(body));
            *response.status_mut() = status;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            Ok::<_, Infallible>(response)
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_CONNECTION)
            .max_buf_size(MAX_HEAD);
        let _ = server
            .serve_connection(TokioIo::new(connection), service)
            .await;
    }

    /// The error is a status with no body.
    async fn answer(&self, request: Request<Incoming>) -> Result<Value, StatusCode> {
        if request.method() != Method::POST {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let _room = self.room.acquire().await;
        let body = Limited::new(request.into_body(), MAX_REQUEST)
            .collect()
            .await
            .map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?;
        let message = serde_json::from_slice(&body.to_bytes())
            .ok()
            .filter(Value::is_object)
            .ok_or(StatusCode::BAD_REQUEST)?;
        let (id, params) = (
            message.get("id").ok_or(StatusCode::ACCEPTED)?,
            &message["params"],
        );
        let result = match message["method"].as_str().ok_or(StatusCode::ACCEPTED)? {
            "initialize" => json!({
                "protocolVersion": VERSIONS.iter().find(|known| params["protocolVersion"] == **known).unwrap_or(&VERSIONS[0]),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "agentnode", "version": env!("CARGO_PKG_VERSION")},
            }),
            "ping" => json!({}),
            "tools/list" => json!({"tools": self.tools}),
            "tools/call" => {
                let (reply, result) = oneshot::channel();
                let _ = self.orders.send((params.clone(), reply)).await;
                result.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?
            }
            _ => {
                return Ok(
                    json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32601, "message": "not offered"}}),
                );
            }
        };
        Ok(json!({"jsonrpc": "2.0", "id": id, "result": result}))
    }
}
