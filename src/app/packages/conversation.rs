//! A turn whose command speaks JSON lines with the host. Whatever it says is hostile.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::interrupted;
use crate::app::own_turns;
use crate::broker::Broker;
use crate::error::{Code, Error, Result};
use crate::json::{Json, TOO_MANY_VALUES};
use crate::receipt::Limit;
use crate::sandbox::{Control, Runner};
use crate::text;
use crate::turn::{Handover, Io, Recording, Report, Request};

const MAX_LINE: u64 = 32 << 20;
const LAST_WORDS: usize = 4 << 10;
/// Time for a command to exit by itself, once it has been answered and its stdin is closed.
const GRACE: Duration = Duration::from_secs(2);

/// Why the host won't do what an agent asks: a kind, which picks the exception, and the cause.
pub type Refusal = (&'static str, String);

pub struct Peer {
    input: Box<dyn AsyncWrite + Unpin>,
    output: BufReader<Box<dyn AsyncRead + Unpin>>,
    pub brokers: Vec<Arc<Broker>>,
    /// Ends what the host is doing for it.
    pub over: CancellationToken,
    /// Keeps it from exiting as if it had succeeded.
    pub is_to_be_killed: bool,
}

fn silent() -> Error {
    Error::new(Code::NoAnswer, "it ended without an answer")
}

impl Peer {
    pub fn new(
        input: impl AsyncWrite + Unpin + 'static,
        output: impl AsyncRead + Unpin + 'static,
    ) -> Self {
        Self {
            input: Box::new(input),
            output: BufReader::new(Box::new(output)),
            brokers: Vec::new(),
            over: CancellationToken::new(),
            is_to_be_killed: false,
        }
    }

    pub async fn send(&mut self, message: &Json) -> Result<()> {
        self.input
            .write_all((message.line() + "\n").as_bytes())
            .await
            .map_err(|_| silent())
    }

    /// The next line that is a JSON object. Servers do print others.
    pub async fn receive(&mut self) -> Result<Json> {
        loop {
            let mut line = Vec::new();
            match (&mut self.output)
                .take(MAX_LINE)
                .read_until(b'\n', &mut line)
                .await
            {
                Ok(count) if count as u64 == MAX_LINE => {
                    return Err(
                        self.too_large(format!("it is larger than {}", text::size(MAX_LINE)))
                    );
                }
                Ok(1..) => {}
                _ => return Err(silent()),
            }
            match Json::parse(&String::from_utf8_lossy(&line)) {
                Ok(message @ Json::Object(_)) => return Ok(message),
                Err(cause) if cause.starts_with(TOO_MANY_VALUES) => {
                    return Err(self.too_large(TOO_MANY_VALUES.into()));
                }
                _ => {}
            }
        }
    }

    fn too_large(&mut self, cause: String) -> Error {
        self.is_to_be_killed = true;
        Error::new(Code::ToolFailed, format!("its answer is refused: {cause}"))
    }

    /// Sends `job`, and returns the `result` that comes back.
    pub async fn exchange(&mut self, job: &Json) -> Result<Json> {
        self.send(job).await?;
        result_of(self.receive().await?)
    }
}

pub fn result_of(mut message: Json) -> Result<Json> {
    if let Some(result) = message.take("result") {
        return Ok(result);
    }
    let cause = message
        .get("error")
        .as_str()
        .unwrap_or("its answer has no result");
    Err(Error::new(Code::ToolFailed, cause))
}

/// Where a program gave no answer, its last words on stderr may say why.
pub fn with_last_words(error: Error, words: Vec<String>) -> Error {
    if error.code == Code::NoAnswer {
        error.details(words)
    } else {
        error
    }
}

/// Reads to the end, and keeps only the last lines.
pub async fn last_words(mut stream: impl AsyncRead + Unpin) -> Vec<String> {
    let mut kept = Vec::new();
    let mut buffer = vec![0; LAST_WORDS];
    while let Ok(count @ 1..) = stream.read(&mut buffer).await {
        kept.extend_from_slice(&buffer[..count]);
        kept.drain(..kept.len().saturating_sub(LAST_WORDS));
    }
    String::from_utf8_lossy(&kept)
        .lines()
        .filter(|line| !line.trim().is_empty())
        .map(String::from)
        .collect()
}

/// Runs the turn and `talk` side by side. When either ends, or on `cancel`, so does the other.
pub async fn converse<T>(
    runner: &Runner,
    recording: Recording,
    request: Request,
    cancel: &CancellationToken,
    talk: impl AsyncFnOnce(&mut Peer) -> Result<T>,
) -> (Result<T>, Report) {
    let (orders, controls) = mpsc::channel(1);
    let (handover, handed) = oneshot::channel();
    let over = cancel.child_token();
    let talked = CancellationToken::new();
    let running = async {
        let io = Io {
            controls: Some(controls),
            handover: Some(handover),
            ..Io::default()
        };
        let report = own_turns::run(runner, recording, Ok(request), io).await;
        over.cancel();
        report
    };
    let talking = async {
        let Ok(Handover {
            streams: [stdin, stdout, stderr],
            brokers,
        }) = handed.await
        else {
            return Err(silent());
        };
        let mut peer = Peer {
            brokers,
            over: over.clone(),
            ..Peer::new(stdin, stdout)
        };
        let answered = async {
            let answer = talk(&mut peer).await;
            if peer.is_to_be_killed {
                over.cancel();
            } else {
                let _ = peer.input.shutdown().await;
            }
            talked.cancel();
            answer
        };
        let (answer, words) = tokio::join!(answered, last_words(stderr));
        answer.map_err(|error| with_last_words(error, words))
    };
    let ending = async {
        let lingering = async {
            talked.cancelled().await;
            tokio::time::sleep(GRACE).await;
        };
        over.run_until_cancelled(lingering).await;
        let _ = orders.try_send(Control::Kill);
    };
    let (report, answer, ()) = tokio::join!(Box::pin(running), talking, ending);
    let failure = match report.receipt.outcome.limit {
        _ if cancel.is_cancelled() => Some(interrupted()),
        Some(Limit::Time) if answer.is_ok() => None,
        Some(limit) => {
            let code = if limit == Limit::Time {
                Code::TimedOut
            } else {
                Code::ToolFailed
            };
            Some(Error::new(code, format!("it {}", report.receipt.ending())))
        }
        None => report.errors.first().cloned(),
    };
    match failure {
        Some(error) => (Err(error), report),
        None => (answer, report),
    }
}
