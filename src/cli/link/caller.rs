//! The program at the other end of one request.

use std::os::unix::net;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::sync::CancellationToken;

use crate::app::joining;
use crate::error::{Code, Context, Error, Result};
use crate::text::escape;
use crate::turn::join::as_line;

/// Room for a tool's largest input, with each character escaped.
const MAX_LINE: u64 = 128 << 20;

const MAX_NOTICES: usize = 1000;

/// What would have gone to stderr. It goes with the next answer.
static NOTICES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn keep_notice(text: &str) {
    let mut notices = NOTICES.lock().unwrap_or_else(PoisonError::into_inner);
    if notices.len() < MAX_NOTICES {
        notices.push(text.into());
    }
}

#[derive(Clone)]
pub struct Caller {
    /// With the part of a line that has come.
    from: Rc<tokio::sync::Mutex<(BufReader<OwnedReadHalf>, Vec<u8>)>>,
    to: Rc<tokio::sync::Mutex<OwnedWriteHalf>>,
    /// Cancelled once the program has ended.
    ending: CancellationToken,
}

impl Caller {
    pub fn new(connection: net::UnixStream, ending: CancellationToken) -> Result<Self> {
        let (from, to) = joining::as_async(connection)?.into_split();
        Ok(Self {
            from: Rc::new((BufReader::new(from), Vec::new()).into()),
            to: Rc::new(to.into()),
            ending,
        })
    }

    /// `None` once it has gone. It may be cancelled, and called again.
    pub async fn next<T: DeserializeOwned>(&self) -> Option<Result<T>> {
        let (from, line) = &mut *self.from.lock().await;
        let mut bounded = from.take(MAX_LINE.saturating_sub(line.len() as u64));
        let reading = bounded.read_until(b'\n', line);
        self.ending.run_until_cancelled(reading).await?.ok()?;
        let line = std::mem::take(line);
        if line.is_empty() {
            return None;
        }
        Some(serde_json::from_slice(&line).context(Code::Usage, || "an argument can't be used"))
    }

    /// Drops the work if the caller goes.
    pub async fn while_there<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            done = work => done,
            _ = self.next::<Value>() => Err(Error::new(Code::Interrupted, "interrupted")),
        }
    }

    /// One that has gone needs no answer.
    pub async fn tell(&self, kind: &str, content: Value) {
        let notices = std::mem::take(&mut *NOTICES.lock().unwrap_or_else(PoisonError::into_inner));
        let mut lines = Vec::new();
        for notice in notices {
            lines.extend(as_line(&json!({"notice": notice})));
        }
        lines.extend(as_line(&json!({kind: content})));
        let mut to = self.to.lock().await;
        self.ending.run_until_cancelled(to.write_all(&lines)).await;
    }

    pub async fn finish(&self, answer: Result<Value>) {
        match answer {
            Ok(value) => self.tell("done", value).await,
            Err(error) => self.tell("error", described(&error)).await,
        }
    }
}

/// Its text may quote an agent, and will be printed in a traceback.
pub fn described(error: &Error) -> Value {
    let lines = [&error.message].into_iter().chain(&error.details);
    json!({
        "code": error.code,
        "message": lines.map(|line| escape(line)).collect::<Vec<_>>().join("\n"),
        "fix": error.fix.as_deref().map(escape),
        "retryable": !error.code.is_refusal(),
    })
}
