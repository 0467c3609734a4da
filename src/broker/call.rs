//! A completion that has been admitted, from its sending to its settlement.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::Instant;

use super::format::{Filter, Format};
use super::governor::Reservation;
use super::reply::Reader;
use super::{Body, Broker, Refusal};

/// After the agent hangs up, the reply is read on for this long, since its usage comes last.
const DRAIN_WITHIN: Duration = Duration::from_secs(30);

type Chunks = mpsc::Sender<io::Result<Bytes>>;

/// Adds the body in such a way that the reservation learns whether a connection ever took it.
fn with_watched_body(
    request: reqwest::RequestBuilder,
    body: Value,
    reservation: &Reservation,
) -> reqwest::RequestBuilder {
    let body = serde_json::to_vec(&body).unwrap_or_default();
    let request = request
        .header(CONTENT_TYPE, "application/json")
        .header(CONTENT_LENGTH, body.len());
    let is_sent = Arc::clone(&reservation.is_sent);
    request.body(reqwest::Body::wrap_stream(futures::stream::once(
        async move {
            is_sent.store(true, Ordering::SeqCst);
            io::Result::Ok(body)
        },
    )))
}

impl Broker {
    /// Sends it from a task of its own, which outlives an agent that hangs up.
    pub(super) async fn complete(
        self: &Arc<Self>,
        format: &'static dyn Format,
        request: reqwest::RequestBuilder,
        body: Value,
        mut reservation: Reservation,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let request = with_watched_body(request, body, &reservation);
        let (head_sender, head) = oneshot::channel();
        let (chunks, mut received) = mpsc::channel(1);
        let broker = Arc::clone(self);
        self.governor.calls.spawn(async move {
            let exchange = async {
                reservation.started = Instant::now();
                let sent = request.send().await;
                drop(room);
                match &sent {
                    Ok(reply) => reservation.status = Some(reply.status()),
                    Err(_) => reservation.is_cut = true,
                }
                match broker.head_of(sent) {
                    Ok((head, reply)) => {
                        broker
                            .relay(
                                format,
                                (head, head_sender),
                                reply,
                                &mut reservation,
                                &chunks,
                            )
                            .await
                    }
                    Err(refusal) => {
                        // A cut may pass. The rest is a fault of the set-up, which the agent can't mend.
                        let may_pass =
                            reservation.is_cut && reservation.is_sent.load(Ordering::SeqCst);
                        let _ = head_sender.send(Err(if may_pass {
                            refusal
                        } else {
                            refusal.told_to_user()
                        }));
                        Ok(Bytes::new())
                    }
                }
            };
            let abandoned = async {
                chunks.closed().await;
                tokio::time::sleep(DRAIN_WITHIN).await;
            };
            let turn_over = &broker.governor.turn_over;
            let last = tokio::select! {
                biased;
                () = turn_over.cancelled() => return,
                last = exchange => last,
                () = abandoned => return,
            };
            if reservation.is_sent.load(Ordering::SeqCst) {
                broker.report_trouble(&reservation);
            }
            // Settled before the agent sees the end, so that its next call finds the change.
            drop(reservation);
            let _ = tokio::time::timeout(
                DRAIN_WITHIN,
                turn_over.run_until_cancelled(chunks.send(last)),
            )
            .await;
        });
        let head: Response<()> = head
            .await
            .map_err(|_| Refusal::bad_gateway("the turn is over"))??;
        let chunks = futures::stream::poll_fn(move |context| received.poll_recv(context));
        Ok(head
            .map(|()| StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))).boxed_unsync()))
    }

    /// Returns the reply's last bytes, or the error that cut it.
    async fn relay(
        &self,
        format: &'static dyn Format,
        (mut head, head_sender): (Response<()>, oneshot::Sender<Result<Response<()>, Refusal>>),
        mut reply: super::Reply,
        reservation: &mut Reservation,
        chunks: &Chunks,
    ) -> io::Result<Bytes> {
        let policy = &self.governor.policy;
        let is_stream = head.headers().get(CONTENT_TYPE).is_some_and(|kind| {
            kind.as_bytes()
                .to_ascii_lowercase()
                .starts_with(b"text/event-stream")
        });
        let hides_usage = is_stream && reservation.hides_usage;
        let is_rewritten = !reservation.is_rejected() && (policy.lists_tools() || hides_usage);
        let mut reader = Reader::new(
            format,
            is_rewritten.then(|| Filter::new(policy, hides_usage)),
            is_stream,
        );
        // The agent must wait for our ending, not for a count of bytes.
        head.headers_mut().remove(CONTENT_LENGTH);
        let _ = head_sender.send(Ok(head));
        loop {
            let chunk = reply
                .next()
                .await
                .transpose()
                .inspect_err(|_| reservation.is_cut = true)?;
            let calls_before = reservation.seen.tool_calls;
            let is_last = chunk.is_none();
            reservation.reply_bytes += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            let passed = match chunk {
                Some(chunk) => reader.push(chunk, &mut reservation.seen),
                None => reader.finish(&mut reservation.seen),
            }?;
            self.governor.note_withheld(
                reader
                    .filter
                    .iter_mut()
                    .flat_map(Filter::newly_blocked)
                    .map(|name| format!("a call to {name}")),
            );
            if reservation.seen.tool_calls > calls_before
                && !self
                    .governor
                    .count_tool_calls(reservation.seen.tool_calls - calls_before)
            {
                return Err(io::Error::other("too many tool calls"));
            }
            if is_last {
                // A gateway gives a clean end to a stream that was cut behind it.
                reservation.is_cut = is_stream && reservation.seen.is_unfinished;
                return Ok(passed);
            }
            let _ = chunks.send(Ok(passed)).await;
        }
    }
}
