//! A completion that has been admitted, from its sending to its charge.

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
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::Instant;

use super::admission::Completion;
use super::endpoint::Endpoint;
use super::format::{Filter, Format};
use super::governor::Reservation;
use super::reply::Reader;
use super::request::{self, Prepared};
use super::{Body, Broker, Refusal};
use crate::policy::Dialect;

/// After the agent hangs up, the reply is read on for this long, since its usage comes last.
const DRAIN_WITHIN: Duration = Duration::from_secs(30);

type Chunks = mpsc::Sender<io::Result<Bytes>>;

/// A request on its way out.
struct Outgoing {
    format: &'static dyn Format,
    dialect: Dialect,
    request: Prepared,
    room: Option<OwnedSemaphorePermit>,
    /// Takes the head of the reply to the agent.
    head: oneshot::Sender<Result<Response<()>, Refusal>>,
}

impl Broker {
    /// Sends it from a task of its own, which outlives an agent that hangs up.
    pub(super) async fn complete(
        self: &Arc<Self>,
        call: &Completion<'_>,
        request: Prepared,
        reservation: Reservation,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let (head_sender, head) = oneshot::channel();
        let (chunks, mut received) = mpsc::channel(1);
        let outgoing = Outgoing {
            format: call.format,
            dialect: call.endpoint.dialect,
            request,
            room,
            head: head_sender,
        };
        self.governor
            .calls
            .spawn(Arc::clone(self).run_call(outgoing, chunks, reservation));

        let Ok(head) = head.await else {
            return Err(Refusal::bad_gateway("the turn is over"));
        };
        let chunks = futures::stream::poll_fn(move |context| received.poll_recv(context));
        let body = StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data)));
        let (head, ()) = head?.into_parts();
        Ok(Response::from_parts(head, body.boxed_unsync()))
    }

    async fn run_call(
        self: Arc<Self>,
        outgoing: Outgoing,
        chunks: Chunks,
        mut reservation: Reservation,
    ) {
        let endpoint = match self.upstream.endpoint(outgoing.dialect) {
            Ok(endpoint) => endpoint,
            Err(error) => return drop(outgoing.head.send(Err(error.into()))),
        };
        let abandoned = async {
            chunks.closed().await;
            tokio::time::sleep(DRAIN_WITHIN).await;
        };
        let turn_over = &self.governor.turn_over;
        let last = tokio::select! {
            biased;
            () = turn_over.cancelled() => return,
            last = self.exchange(endpoint, outgoing, &mut reservation, &chunks) => last,
            () = abandoned => return,
        };
        if reservation.is_sent.load(Ordering::SeqCst) {
            self.report_trouble(endpoint, &reservation);
        }
        // Charged before the agent sees the end, so that its next call finds what was left over.
        drop(reservation);
        let delivery = turn_over.run_until_cancelled(chunks.send(last));
        let _ = tokio::time::timeout(DRAIN_WITHIN, delivery).await;
    }

    /// Returns the reply's last bytes, or the error that cut it.
    async fn exchange(
        &self,
        endpoint: &Endpoint,
        outgoing: Outgoing,
        reservation: &mut Reservation,
        chunks: &Chunks,
    ) -> io::Result<Bytes> {
        reservation.started = Instant::now();
        let sent = endpoint.send(outgoing.request, &reservation.is_sent).await;
        drop(outgoing.room);
        match &sent {
            Ok(answer) => reservation.status = Some(answer.reply.status()),
            Err(_) => reservation.is_cut = true,
        }
        let (mut head, body) = match sent.and_then(|answer| self.check_and_mask(endpoint, answer)) {
            Ok(reply) => reply.into_parts(),
            Err(refusal) => {
                // A cut may pass. The rest is a fault of the set-up, which the agent can't mend.
                let may_pass = reservation.is_cut && reservation.is_sent.load(Ordering::SeqCst);
                let refusal = if may_pass {
                    refusal
                } else {
                    refusal.told_to_user()
                };
                let _ = outgoing.head.send(Err(refusal));
                return Ok(Bytes::new());
            }
        };
        if let Some(step) = &mut reservation.step {
            step.released().await;
        }
        let reader = self.reader_for(outgoing.format, &head.headers, reservation);
        // The agent must wait for our ending, not for a count of bytes.
        head.headers.remove(CONTENT_LENGTH);
        let _ = outgoing.head.send(Ok(Response::from_parts(head, ())));
        self.relay(body, reader, reservation, chunks).await
    }

    fn reader_for(
        &self,
        format: &'static dyn Format,
        headers: &hyper::HeaderMap,
        reservation: &Reservation,
    ) -> Reader {
        let policy = &self.governor.policy;
        let is_stream = headers.get(CONTENT_TYPE).is_some_and(|kind| {
            kind.as_bytes()
                .to_ascii_lowercase()
                .starts_with(b"text/event-stream")
        });
        let hides_usage = is_stream && reservation.hides_usage;
        let holds_tools = policy.lists_tools() && format.is_conversation();
        let is_rewritten = !reservation.is_rejected() && (holds_tools || hides_usage);
        let filter = if is_rewritten {
            Some(Filter::new(policy, hides_usage))
        } else {
            None
        };
        Reader::new(format, filter, is_stream)
    }

    /// Passes on all but the reply's last bytes, which it returns.
    async fn relay(
        &self,
        mut body: request::Chunks,
        mut reader: Reader,
        reservation: &mut Reservation,
        chunks: &Chunks,
    ) -> io::Result<Bytes> {
        loop {
            let calls_before = reservation.seen.tool_calls;
            let next = body.next().await;
            let is_last = next.is_none();
            let passed = match next {
                Some(Ok(chunk)) => {
                    reservation.reply_bytes += chunk.len() as u64;
                    reader.push(chunk, &mut reservation.seen)?
                }
                Some(Err(error)) => {
                    reservation.is_cut = true;
                    return Err(error);
                }
                None => reader.finish(&mut reservation.seen)?,
            };
            if let Some(filter) = &mut reader.filter {
                let blocked = filter.newly_blocked().into_iter();
                self.governor
                    .note_withheld(blocked.map(|name| format!("a call to {name}")));
            }
            let new_calls = reservation.seen.tool_calls - calls_before;
            if new_calls > 0 && !self.governor.count_tool_calls(new_calls) {
                return Err(io::Error::other("too many tool calls"));
            }
            if is_last {
                // A gateway gives a clean end to a stream that was cut behind it.
                reservation.is_cut = reader.is_stream && reservation.seen.is_unfinished;
                return Ok(passed);
            }
            let _ = chunks.send(Ok(passed)).await;
        }
    }
}
