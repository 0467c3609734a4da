//! The worst that a completion can cost, which is worked out before it may go.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::StatusCode;
use hyper::body::Frame;
use serde_json::Value;

use super::budget::WorstCase;
use super::endpoint::Endpoint;
use super::estimate::{BYTES_PER_TOKEN, Bound};
use super::format::Format;
use super::gate::{Gate, plain_name};
use super::governor::{PlannedCall, Reservation};
use super::media::{self, Media};
use super::request::Asked;
use super::{Broker, Refusal};
use crate::policy::{Price, Provider, Usage};

/// For a model whose own limits the price table doesn't give.
const USUAL_MAX_OUTPUT: u64 = 32_768;
const USUAL_MAX_INPUT: u64 = 1_000_000;
/// A token a byte is some four times too many. From this size on, that is worth a request to put
/// right.
const WORTH_COUNTING: u64 = 100_000;
/// Providers call their counts estimates, so one part in this many is added.
const COUNT_MARGIN: u64 = 20;
const COUNT_WITHIN: Duration = Duration::from_secs(30);
const COUNT_AGAIN_AFTER: Duration = Duration::from_secs(1);
const MAX_COUNT_REPLY: usize = 64 << 10;

/// A request that has passed the gate.
pub(super) struct Completion<'a> {
    pub format: &'static dyn Format,
    pub endpoint: &'a Endpoint,
    pub asked: Asked<'a>,
    pub gate: &'a Gate<'a>,
    /// It takes an output limit.
    pub can_lower: bool,
}

impl Broker {
    /// Waits until the call may go, and sets its output limit.
    pub(super) async fn admit(
        &self,
        call: &Completion<'_>,
        body: &mut Value,
    ) -> Result<Reservation, Refusal> {
        let planned = self.plan(call, body).await?;
        let is_output_priced = planned.worst_case.per_output > 0;
        let round = call.format.round(body);
        let mut reservation = self.governor.admit(planned, &round).await?;
        reservation.hides_usage = call.gate.added_usage;
        if call.can_lower
            && is_output_priced
            && let Some(limit) = reservation.output_limit
        {
            call.format
                .limit_output(body, limit, &self.upstream.provider);
        }
        Ok(reservation)
    }

    async fn plan(&self, call: &Completion<'_>, body: &Value) -> Result<PlannedCall, Refusal> {
        let governor = &self.governor;
        let provider = &self.upstream.provider;
        let model = call.asked.model;
        let price = call.endpoint.price(&governor.prices, model);
        if price.is_none() && governor.policy.enforces_cap() {
            governor.note_withheld([format!("model {model}, which has no price")]);
            return Err(no_price(provider, model));
        }
        let mut service = governor
            .turn_state()
            .services
            .get(&provider.name)
            .cloned()
            .unwrap_or_default();
        service.is_regional |= call.gate.is_regional;
        let worst_price = price.clone().unwrap_or_default().at_least_for(&service);

        let (parts, media) = governor.turn_state().estimator.split(body);
        let bound = governor
            .turn_state()
            .estimator
            .bound(model, &parts, call.gate.offers_tools);
        let most_input = self
            .most_input(call, body, bound, media, &worst_price)
            .await?;
        let mut input_tokens = most_input
            .or(worst_price.max_input)
            .unwrap_or(USUAL_MAX_INPUT);
        if call.gate.continues_reply {
            input_tokens =
                input_tokens.saturating_add(governor.turn_state().spent.usage.output_tokens);
        }
        let (input, per_token) = worst_price.worst_case(input_tokens, parts.asks_long_cache);
        let (asked, copies) = call.format.output_asked(body);
        let output = match asked {
            Some(asked) => asked,
            None if call.can_lower => worst_price.max_output.unwrap_or(USUAL_MAX_OUTPUT),
            None => USUAL_MAX_OUTPUT,
        };
        Ok(PlannedCall {
            provider: provider.name.clone(),
            model: model.into(),
            is_conversation: call.format.is_conversation(),
            price,
            worst_case: WorstCase {
                input,
                per_output: per_token.saturating_mul(copies),
                output,
                can_lower: call.can_lower,
            },
            parts,
            likely_input: Usage {
                input_tokens: (bound.uncounted / BYTES_PER_TOKEN).min(input_tokens),
                cache_read_tokens: bound.counted,
                ..Usage::default()
            },
        })
    }

    /// In tokens. `None` if nothing short of the model's whole context bounds it.
    async fn most_input(
        &self,
        call: &Completion<'_>,
        body: &Value,
        bound: Bound,
        media: Vec<Media<'_>>,
        price: &Price,
    ) -> Result<Option<u64>, Refusal> {
        if call.gate.input_unbounded {
            return Ok(None);
        }
        let is_complete = !bound.lacks_media && !call.gate.uses_state;
        let (cost, _) = price.worst_case(bound.tokens(), true);
        if !self.governor.policy.enforces_cap() || cost == 0 {
            return Ok(is_complete.then_some(bound.tokens()));
        }
        if is_complete
            && (bound.uncounted < WORTH_COUNTING || cost <= self.governor.money_left().await? / 2)
        {
            return Ok(Some(bound.tokens()));
        }
        if let Ok(Some(count)) =
            tokio::time::timeout(COUNT_WITHIN, self.count_at_provider(call, body)).await
        {
            return Ok(Some(count.saturating_add(count.div_ceil(COUNT_MARGIN))));
        }
        if is_complete || call.gate.uses_state {
            return Ok(is_complete.then_some(bound.tokens()));
        }
        let media: Vec<_> = media.into_iter().map(Media::into_owned).collect();
        let unpacking = Arc::clone(&self.unpacking).lock_owned().await;
        let estimating = tokio::task::spawn_blocking(move || {
            let _unpacking = unpacking;
            media::tokens(&media)
        });
        let Ok(Some(estimate)) = estimating.await else {
            return Ok(None);
        };
        let context = price.max_input.unwrap_or(USUAL_MAX_INPUT);
        let tokens = bound.tokens().saturating_add(estimate);
        Ok((tokens < context).then_some(tokens))
    }

    /// `None` if the provider can't or won't. The caller then uses a larger bound, and it limits
    /// the time.
    async fn count_at_provider(&self, call: &Completion<'_>, body: &Value) -> Option<u64> {
        let count = call.format.count(call.asked.path, call.asked.model, body)?;
        // Another query could ask for a stream.
        let query = call.asked.query.filter(|query| *query == "beta=true");
        let mut headers = call.asked.headers.clone();
        headers.remove(hyper::header::ACCEPT);
        let asked = Asked {
            path: &count.path,
            query,
            headers: &headers,
            ..call.asked
        };
        let request = call.endpoint.prepare(asked, count.body).ok()?;
        let mut pause = COUNT_AGAIN_AFTER;
        // The larger bound could end the turn, so a failure that may pass is waited out.
        let reply = loop {
            let answer = call.endpoint.send(request.clone(), &Arc::default()).await;
            let reply = self.check_and_mask(call.endpoint, answer.ok()?).ok()?;
            match reply.status() {
                status if status.is_success() => break reply.into_body(),
                StatusCode::NOT_IMPLEMENTED => return None,
                status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {}
                _ => return None,
            }
            tokio::time::sleep(pause).await;
            pause *= 2;
        };
        let reply = Limited::new(StreamBody::new(reply.map_ok(Frame::data)), MAX_COUNT_REPLY);
        let reply: Value = serde_json::from_slice(&reply.collect().await.ok()?.to_bytes()).ok()?;
        reply
            .get("input_tokens")
            .unwrap_or(&reply["totalTokens"])
            .as_u64()
            .filter(|tokens| *tokens > 0)
    }
}

fn no_price(provider: &Provider, model: &str) -> Refusal {
    let model = plain_name(model);
    let mut message = format!(
        "under a cap a model needs a price, and {model} has none; give it in USD per million tokens, on the host: \
         agentnode config set llm.prices.{model} '{{\"input\": 3, \"output\": 15}}'"
    );
    if provider.cloud.is_some() {
        message += &format!(
            "; or say which model it is: agentnode config set llm.providers.{}.model_ids.MODEL {model}",
            provider.name
        );
    }
    Refusal::forbidden(&message).told_to_user()
}
