//! The steps of one model call, in order. Any of them may refuse it.

use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::admission::Completion;
use super::dialect::{Route, Target};
use super::endpoint::Endpoint;
use super::gate::Gate;
use super::json::parse_object;
use super::request::{Asked, Prepared};
use super::value::text;
use super::{Body, Broker, Refusal};

impl Broker {
    /// `room` is the request's share of the memory for requests, which it holds until it is sent.
    pub(super) async fn decide(
        self: &Arc<Self>,
        head: &Parts,
        target: Target<'_>,
        body: Bytes,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let answer = self.check_and_send(head, target, body, room).await;
        if let Err(refusal) = &answer
            && let Some(warning) = &refusal.warning
        {
            self.governor.warn(warning);
        }
        answer
    }

    async fn check_and_send(
        self: &Arc<Self>,
        head: &Parts,
        target: Target<'_>,
        body: Bytes,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        // Only a listed route is served.
        let provider = &self.upstream.provider;
        let Some((route, model_in_path)) = Route::find(target.dialect, &head.method, target.path)
        else {
            let message = format!(
                "{} {} is not a route that is brokered",
                head.method,
                head.uri.path()
            );
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        };
        let endpoint = self.upstream.endpoint(target.dialect)?;

        // What the policy doesn't grant is removed or refused.
        let mut gate = Gate::new(&self.governor.policy, provider);
        let model_in_path = model_in_path.or(target.deployment);
        let policed = police(route, endpoint, model_in_path, body, &mut gate);
        self.governor
            .note_withheld(std::mem::take(&mut gate.withheld));
        let (model, mut body) = policed?;

        // The request is made anew, for the provider's address and with the key.
        tracing::debug!(provider = provider.name, "model call");
        let asked = Asked {
            method: &head.method,
            path: target.path,
            query: head.uri.query(),
            headers: &head.headers,
            model: &model,
        };
        let (Route::Completion(format) | Route::Compaction(format) | Route::Embedding(format)) =
            route
        else {
            let request = endpoint.prepare(asked, body)?;
            return self.send_unmetered(endpoint, request).await;
        };

        // One that costs money must fit the caps, and its reply is metered.
        if let Some(listener) = self.prompt_listener.get()
            && format.is_conversation()
            && format.round(&body).results.is_empty()
        {
            listener.tell().await;
        }
        let completion = Completion {
            format,
            endpoint,
            asked,
            gate: &gate,
            can_lower: matches!(route, Route::Completion(_)),
        };
        let mut reservation = self.admit(&completion, &mut body).await?;
        if format.is_conversation() {
            reservation.begin_step(format, &body);
        }
        let request = endpoint.prepare(asked, body)?;
        if provider.cloud.is_some() {
            let id = endpoint.model_id(&model);
            self.governor
                .note_cloud_call(&provider.name, &request.url, &id);
        }
        self.complete(&completion, request, reservation, room).await
    }

    async fn send_unmetered(
        &self,
        endpoint: &Endpoint,
        request: Prepared,
    ) -> Result<Response<Body>, Refusal> {
        let answer = endpoint.send(request, &Arc::default()).await?;
        let reply = self.check_and_mask(endpoint, answer)?;
        Ok(reply.map(|chunks| StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()))
    }
}

/// Returns the model, and the body that may be sent.
fn police(
    route: Route,
    endpoint: &Endpoint,
    model_in_path: Option<&str>,
    body: Bytes,
    gate: &mut Gate<'_>,
) -> Result<(String, Value), Refusal> {
    match route {
        Route::Listing => {
            if let Some(model) = model_in_path {
                gate.check_model(model)?;
            }
            Ok((String::new(), Value::Null))
        }
        Route::Count(format)
        | Route::Completion(format)
        | Route::Compaction(format)
        | Route::Embedding(format) => {
            let mut body = parse_object(&body)?;
            let model = model_in_path.unwrap_or(text(&body["model"])).to_owned();
            gate.check_model_as(&model, &endpoint.model_id(&model))?;
            format.police(&mut body, gate)?;
            Ok((model, body))
        }
    }
}
