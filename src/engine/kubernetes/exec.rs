//! Runs the guest in a pod, with a pipe to it. Each WebSocket message starts with the number of its stream.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use serde_json::Value;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::{CopyToBytes, SinkWriter};

use super::api::Failure;
use super::pod::HELPER;
use super::{Cluster, text};
use crate::engine::{GUEST_PATH, Piece, Pipe, wire_of};
use crate::error::{Code, Error, Result};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
/// The guest gives up on a canary sooner.
const LINE_WITHIN: Duration = Duration::from_secs(40);
const MAX_LINE: usize = 1024;
/// A new node runs pods before it has its certificate, or its tunnel. Nothing has started then.
const NODE_NOT_REACHED: [&str; 2] = ["error dialing backend", "No agent available"];

impl Cluster {
    /// The kube crate's own pumps stall when both directions are full, so the socket is driven here.
    pub(super) async fn exec(&self, pod: &str, words: &[&str]) -> Result<Pipe> {
        let command = [&[GUEST_PATH], words].concat();
        let started = Instant::now();
        let connection = loop {
            match self.api.exec(pod, HELPER, &command).await {
                Err(Failure::Refused {
                    status: 500..,
                    message,
                }) if NODE_NOT_REACHED.iter().any(|words| message.contains(words))
                    && started.elapsed() < self.patience() =>
                {
                    tokio::time::sleep(Duration::from_secs(1)).await
                }
                answer => break answer,
            }
        };
        let (sink, messages) = connection
            .map_err(self.api.failed("connect to the pod"))?
            .into_stream()
            .split();
        let framed = sink.sink_map_err(io::Error::other).with(|data: Bytes| {
            std::future::ready(Ok::<_, io::Error>(Message::binary(
                [&[STDIN][..], &data].concat(),
            )))
        });
        let pieces = messages.filter_map(|message| {
            std::future::ready(message.map_err(io::Error::other).map(piece_of).transpose())
        });
        Ok(Pipe {
            incoming: wire_of(pieces),
            outgoing: Box::pin(SinkWriter::new(CopyToBytes::new(framed))),
        })
    }

    /// The one line that the guest prints.
    pub(super) async fn ask(&self, pod: &str, words: &[&str]) -> Result<String> {
        let mut pipe = self.exec(pod, words).await?;
        let mut line = Vec::new();
        let failed = |cause: String| {
            Error::new(
                Code::EngineFailed,
                format!("the pod {pod} did not answer: {cause}"),
            )
        };
        while !line.ends_with(b"\n") && line.len() < MAX_LINE {
            let next = tokio::time::timeout(LINE_WITHIN, pipe.incoming.next())
                .await
                .ok()
                .flatten();
            line.extend(
                next.ok_or_else(|| failed("it is silent".into()))?
                    .map_err(|cause| failed(cause.to_string()))?,
            );
        }
        Ok(String::from_utf8_lossy(&line).trim().into())
    }
}

fn piece_of(message: Message) -> Option<Piece> {
    let Message::Binary(data) = message else {
        return None;
    };
    match *data.first()? {
        STDOUT => Some(Piece::Wire(data.slice(1..))),
        STDERR => Some(Piece::Complaint(data.slice(1..))),
        STATUS => Some(Piece::Complaint(
            text(&serde_json::from_slice::<Value>(&data[1..]).ok()?["message"])
                .to_owned()
                .into(),
        )),
        _ => None,
    }
}
