//! Streams of the Connect protocol, in JSON. A frame is a byte of flags, a length, and a message.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::reply::{self, Answer, Fault, MAX_MESSAGE, Reply, Request, header};

const HEAD: usize = 5;
const IS_LAST: u8 = 2;
const KEEPALIVE_EVERY: Duration = Duration::from_secs(20);

/// The messages of a client's stream.
pub struct Messages {
    body: Incoming,
    unread: BytesMut,
}

/// The messages of ours.
pub struct Events(mpsc::Sender<io::Result<Bytes>>);

pub fn refuse_binary(request: &Request) -> Answer<()> {
    match header(request, "content-type") {
        Some(kind) if kind.contains("proto") || kind.contains("grpc") => {
            Err(Fault::unsupported("a call that is not in JSON"))
        }
        _ => Ok(()),
    }
}

/// An older SDK may write it as `500.0`.
pub fn time_limit(request: &Request) -> Option<Duration> {
    let milliseconds: f64 = header(request, "connect-timeout-ms")?.parse().ok()?;
    let limit = Duration::try_from_secs_f64(milliseconds / 1000.0).ok()?;
    (!limit.is_zero()).then_some(limit)
}

/// With no limit, it never returns.
pub async fn time_up(limit: Option<Duration>) -> Fault {
    tokio::time::sleep(limit.unwrap_or(Duration::MAX)).await;
    Fault::new(StatusCode::GATEWAY_TIMEOUT, "the time is up")
}

impl Messages {
    pub fn of(request: Request) -> Self {
        Self {
            body: request.into_body(),
            unread: BytesMut::new(),
        }
    }

    /// For a call that sends just one.
    pub async fn only<T: DeserializeOwned>(mut self) -> Answer<T> {
        let message = self.next().await;
        // Until the body has ended, the client's going would not be noticed.
        reply::drop_rest(&mut self.body).await;
        message?.ok_or_else(|| Fault::invalid("the request has no message"))
    }

    /// It waits for as long as the client likes, which may be sending what somebody types.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Answer<Option<T>> {
        loop {
            if let Some([flags, length @ ..]) = self.unread.first_chunk::<HEAD>().copied() {
                let length = u32::from_be_bytes(length) as usize;
                if flags != 0 {
                    return Err(Fault::unsupported("a compressed message"));
                }
                if length > MAX_MESSAGE {
                    return Err(reply::too_large("a message", MAX_MESSAGE as u64));
                }
                if self.unread.len() >= HEAD + length {
                    self.unread.advance(HEAD);
                    return reply::parse(&self.unread.split_to(length)).map(Some);
                }
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.unread.extend(frame.into_data().unwrap_or_default()),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(Fault::invalid("the request's body broke off")),
            }
        }
    }
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let length = (text.len() as u32).to_be_bytes();
    [&[flags], &length[..], text.as_bytes()].concat().into()
}

impl Events {
    /// Waits for a client that reads slowly.
    pub async fn send(&self, message: &Value) {
        let _ = self.0.send(Ok(frame(0, message))).await;
    }
}

/// `work` is dropped if the client goes, or its time is up.
pub fn stream<Work>(
    limit: Option<Duration>,
    keepalive: Option<Value>,
    work: impl FnOnce(Events) -> Work,
) -> Reply
where
    Work: Future<Output = Answer<()>> + Send + 'static,
{
    let (sender, reply) = reply::streamed("application/connect+json");
    let work = work(Events(sender.clone()));
    tokio::spawn(async move {
        let events = Events(sender);
        let keeping_alive = async {
            loop {
                tokio::time::sleep(KEEPALIVE_EVERY).await;
                if let Some(keepalive) = &keepalive {
                    events.send(keepalive).await;
                }
            }
        };
        let done = tokio::select! {
            done = work => done,
            fault = time_up(limit) => Err(fault),
            () = events.0.closed() => return,
            never = keeping_alive => never,
        };
        let last = match done {
            Ok(()) => json!({}),
            Err(fault) => json!({"error": fault.as_rpc_error()}),
        };
        let _ = events.0.send(Ok(frame(IS_LAST, &last))).await;
    });
    reply
}
