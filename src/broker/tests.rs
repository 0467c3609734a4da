//! The broker against a provider that each test plays by hand.

mod breakers;
mod caps;
mod documents;
mod failures;
mod fields;
mod ledger;
mod metering;
mod policing;
mod relaying;

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};

use super::dialect::Route;
use super::*;
use crate::events::Events;
use crate::policy::tests::policy;
use crate::policy::{Name, Policy, Provider, Providers};
use crate::state::State;
use crate::state::credentials::{Key, KeySource};
use crate::state::lease::Lease;

const KEY: &str = "sk-real-key-0123456789";
const MESSAGES: &str = "/v1/messages";
const ANTHROPIC: (&str, &str) = ("anthropic", MESSAGES);
const CHAT: (&str, &str) = ("openai", "/v1/chat/completions");
const RESPONSES: (&str, &str) = ("openai", "/v1/responses");
const GEMINI: (&str, &str) = ("gemini", "/v1beta/models/m:streamGenerateContent?alt=sse");
const CHUNKED: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

struct Rig {
    broker: Arc<Broker>,
    provider: TcpListener,
    state: State,
    /// What the user was told while the turn ran.
    warnings: std::sync::mpsc::Receiver<String>,
    _held: (Lease, tempfile::TempDir),
}

impl Rig {
    /// The model `m` costs $1 a million for input, and $1,000 for output.
    async fn new(provider: &str, source: &str) -> Self {
        Self::with(
            Providers::default().named(provider).unwrap(),
            &policy(&[source]),
            SharedBudget::default(),
        )
        .await
    }

    /// With the breakers of a turn that nobody watches.
    async fn unattended(provider: &str) -> Self {
        let mut policy = policy(&[""]);
        policy.breakers = policy.breakers.or_usual();
        Self::with(
            Providers::default().named(provider).unwrap(),
            &policy,
            SharedBudget::default(),
        )
        .await
    }

    async fn with(provider: &Provider, policy: &Policy, shared_budget: SharedBudget) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let base = format!("http://{}/prefix/", listener.local_addr().unwrap());
        let dir = tempfile::tempdir().unwrap();
        let state = State::open(dir.path()).unwrap();
        let turn = Name::random();
        let prices = serde_json::from_value(json!({"m": {"input": 1, "output": 1000}})).unwrap();
        let (sender, warnings) = std::sync::mpsc::channel();
        let events =
            Events::default().warnings_to(move |warning| drop(sender.send(warning.to_owned())));
        let governor =
            Governor::new(&state, &turn, policy, prices, shared_budget, &events).unwrap();
        let upstream = Upstream::new(provider, &base, real_key()).unwrap();
        let lease = Lease::take(&state, &turn, b"").unwrap().unwrap();
        Self {
            broker: Broker::new(upstream, &governor),
            provider: listener,
            state,
            warnings,
            _held: (lease, dir),
        }
    }

    async fn raw(&self, request: &str) -> DuplexStream {
        let (mut agent, served) = tokio::io::duplex(1 << 16);
        tokio::spawn(Arc::clone(&self.broker).serve(served));
        agent.write_all(request.as_bytes()).await.unwrap();
        agent
    }

    async fn post(&self, path: &str, body: impl ToString) -> DuplexStream {
        let body = body.to_string();
        // HTTP/1.0, so that the reply comes without chunks.
        self.raw(&format!(
            "POST {path} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        ))
        .await
    }

    /// The provider's end of the next call, its head, and its body.
    async fn accept(&self) -> (TcpStream, String, Value) {
        let mut connection = self.provider.accept().await.unwrap().0;
        let mut seen = String::new();
        loop {
            seen += &read_until(&mut connection, "}").await;
            if let Some((head, Ok(body))) = seen
                .split_once("\r\n\r\n")
                .map(|(head, body)| (head, serde_json::from_str(body)))
            {
                return (connection, head.into(), body);
            }
        }
    }

    /// Returns the body that the provider got, and the reply that the agent got.
    async fn exchange(&self, path: &str, body: Value, reply: &str) -> (Value, String) {
        let mut agent = self.post(path, body).await;
        let (connection, _, sent) = self.accept().await;
        answer(connection, reply).await;
        (sent, read_all(&mut agent).await)
    }

    /// The provider sends these bytes as they are, and hangs up. Returns what the agent got.
    async fn exchange_raw(&self, path: &str, body: Value, reply: &str) -> String {
        let mut agent = self.post(path, body).await;
        self.accept()
            .await
            .0
            .write_all(reply.as_bytes())
            .await
            .unwrap();
        read_all(&mut agent).await
    }

    /// The broker's own answer to a call that must not reach the provider.
    async fn refusal(&self, path: &str, body: impl ToString) -> String {
        let mut agent = self.post(path, body).await;
        tokio::select! {
            reply = read_all(&mut agent) => reply,
            _ = self.provider.accept() => panic!("the call was forwarded"),
        }
    }

    async fn record(&self) -> Record {
        self.broker.governor.close().await
    }
}

fn real_key() -> Key {
    Key {
        value: KEY.into(),
        source: KeySource::Variable("a test".into()),
    }
}

async fn answer(mut connection: TcpStream, body: &str) {
    let kind = if body.starts_with(['{', '[']) {
        "application/json"
    } else {
        "text/event-stream"
    };
    let reply = format!(
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: {kind}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    connection.write_all(reply.as_bytes()).await.unwrap();
}

fn error_reply(status: u16, message: &str) -> String {
    let body = json!({"error": {"message": message}}).to_string();
    format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn events(events: &[Value]) -> String {
    events
        .iter()
        .map(|event| format!("event: x\r\ndata: {event}\r\n\r\n"))
        .collect()
}

fn used(output_tokens: u64) -> String {
    json!({"usage": {"input_tokens": 100, "output_tokens": output_tokens}}).to_string()
}

/// Reads until `marker` has arrived, or to the end.
async fn read_until(stream: &mut (impl AsyncRead + Unpin), marker: &str) -> String {
    let mut seen = Vec::new();
    while !String::from_utf8_lossy(&seen).contains(marker)
        && stream.read_buf(&mut seen).await.unwrap() > 0
    {}
    String::from_utf8_lossy(&seen).into_owned()
}

async fn read_all(stream: &mut DuplexStream) -> String {
    read_until(stream, "\0").await
}

/// Lets time pass on a paused clock.
async fn wait(seconds: u64) {
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}
