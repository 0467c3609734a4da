//! A completion, from its admission to its settlement.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::Response;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::budget::Ask;
use super::format::{Filter, Format};
use super::gate::Gate;
use super::governor::{Application, Ticket};
use super::reply::Reader;
use super::{Body, Broker, Refusal};

/// For a model whose own limits the price table doesn't give.
const USUAL_MAX_OUTPUT: u64 = 32_768;
const USUAL_MAX_INPUT: u64 = 1_000_000;
/// After the agent hangs up, the reply is read on for this long, since its usage comes last.
const DRAIN_WITHIN: Duration = Duration::from_secs(30);

type Chunks = mpsc::Sender<io::Result<Bytes>>;

impl Broker {
    /// Waits until the call may go, and sets its output limit.
    pub(super) async fn admit(
        &self,
        format: &'static dyn Format,
        can_lower: bool,
        model: &str,
        body: &mut Value,
        gate: &Gate<'_>,
    ) -> Result<Ticket, Refusal> {
        let (governor, provider) = (&self.governor, &self.upstream.provider);
        let price = governor.prices.of(provider, model);
        if price.is_none() && governor.policy.enforces_cap() {
            governor.note_withheld([format!("model {model}, which has no price")]);
            let fix = "set one on the host with `agentnode config set llm.prices.MODEL`";
            return Err(Refusal::forbidden(&format!(
                "under a cap, a model needs a price, and this one has none; {fix}"
            )));
        }
        let limits = price.clone().unwrap_or_default();
        let parts = governor.books().estimator.split(body);
        let known = governor.books().estimator.bound(model, &parts, gate.offers_tools);
        let input =
            if gate.input_unbounded || parts.has_media { limits.max_input.unwrap_or(USUAL_MAX_INPUT) } else { known };
        let (input, per_token) = limits.worst_case(input, parts.asks_long_cache);
        let (asked, copies) = format.output_asked(body);
        let output = asked.or(limits.max_output.filter(|_| can_lower)).unwrap_or(USUAL_MAX_OUTPUT);
        let ask = Ask { input, per_output: per_token.saturating_mul(copies), output, can_lower };

        let application = Application {
            provider: provider.name.clone(),
            model: model.into(),
            price,
            ask,
            parts,
            likely_tokens: known / 4,
        };
        let mut ticket = governor.admit(application, &format.new_results(body)).await?;
        ticket.hides_usage = gate.added_usage;
        if let Some(limit) = ticket.output_limit.filter(|_| can_lower && per_token > 0) {
            format.limit_output(body, limit, provider);
        }
        Ok(ticket)
    }

    /// Sends it from a task of its own, which outlives an agent that hangs up.
    pub(super) async fn complete(
        self: &Arc<Self>,
        format: &'static dyn Format,
        request: reqwest::RequestBuilder,
        mut ticket: Ticket,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let ((head_sender, head), (chunks, mut received)) = (oneshot::channel(), mpsc::channel(1));
        let broker = Arc::clone(self);
        self.governor.calls.spawn(async move {
            let exchange = async {
                let sent = request.send().await;
                drop(room);
                ticket.is_free =
                    sent.as_ref().map_or_else(reqwest::Error::is_connect, |reply| !reply.status().is_success());
                match broker.head_of(sent) {
                    Err(refusal) => Err(head_sender.send(Err(refusal))),
                    Ok((head, reply)) => {
                        Ok(broker.relay(format, (head, head_sender), reply, &mut ticket, &chunks).await)
                    }
                }
            };
            let abandoned = async {
                chunks.closed().await;
                tokio::time::sleep(DRAIN_WITHIN).await;
            };
            let last = tokio::select! {
                done = exchange => done.unwrap_or_else(|_| Ok(Bytes::new())),
                () = abandoned => return,
                () = broker.governor.turn_over.cancelled() => return,
            };
            // Settled before the agent sees the end, so that its next call finds the change.
            drop(ticket);
            let _ =
                tokio::time::timeout(DRAIN_WITHIN, broker.governor.turn_over.run_until_cancelled(chunks.send(last)))
                    .await;
        });
        let head: Response<()> = head.await.map_err(|_| Refusal::bad_gateway("the turn is over"))??;
        let chunks = futures::stream::poll_fn(move |context| received.poll_recv(context));
        Ok(head.map(|()| StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))).boxed_unsync()))
    }

    /// Returns the reply's last bytes, or the error that cut it.
    async fn relay(
        &self,
        format: &'static dyn Format,
        (mut head, head_sender): (Response<()>, oneshot::Sender<Result<Response<()>, Refusal>>),
        mut reply: super::Reply,
        ticket: &mut Ticket,
        chunks: &Chunks,
    ) -> io::Result<Bytes> {
        let policy = &self.governor.policy;
        let is_stream = head
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"text/event-stream"));
        let is_rewritten = !ticket.is_free && (policy.lists_tools() || (is_stream && ticket.hides_usage));
        let mut reader =
            Reader::new(format, is_rewritten.then(|| Filter::new(policy, is_stream && ticket.hides_usage)), is_stream);
        // The agent must wait for our ending, not for a count of bytes.
        head.headers_mut().remove(CONTENT_LENGTH);
        let _ = head_sender.send(Ok(head));
        loop {
            let (chunk, calls_before) = (reply.next().await.transpose()?, ticket.seen.tool_calls);
            let is_last = chunk.is_none();
            ticket.reply_bytes += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            let passed = match chunk {
                Some(chunk) => reader.push(chunk, &mut ticket.seen),
                None => reader.finish(&mut ticket.seen),
            }?;
            self.governor.note_withheld(
                reader.filter.iter_mut().flat_map(Filter::newly_blocked).map(|name| format!("a call to {name}")),
            );
            if ticket.seen.tool_calls > calls_before
                && !self.governor.count_tool_calls(ticket.seen.tool_calls - calls_before)
            {
                return Err(io::Error::other("too many tool calls"));
            }
            if is_last {
                return Ok(passed);
            }
            let _ = chunks.send(Ok(passed)).await;
        }
    }
}
