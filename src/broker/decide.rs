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
use super::dialect::Route;
use super::gate::Gate;
use super::json::{parse_object, with_json};
use super::value::text;
use super::{Body, Broker, Refusal};

impl Broker {
    /// `room` is the request's share of the memory for requests, which it holds until it is sent.
    pub(super) async fn decide(
        self: &Arc<Self>,
        head: &Parts,
        path: &str,
        body: Bytes,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        let answer = self.check_and_send(head, path, body, room).await;
        if let Err(refusal) = &answer
            && refusal.is_for_user
        {
            self.governor.warn(&refusal.message);
        }
        answer
    }

    async fn check_and_send(
        self: &Arc<Self>,
        head: &Parts,
        path: &str,
        body: Bytes,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Response<Body>, Refusal> {
        // Only a listed route is served.
        let provider = &self.upstream.provider;
        let Some((route, model_in_path)) = Route::find(provider.dialect, &head.method, path) else {
            let message = format!(
                "{} {} is not a route that is brokered",
                head.method,
                head.uri.path()
            );
            return Err(Refusal::new(StatusCode::NOT_FOUND, message));
        };

        // What the policy doesn't grant is removed or refused.
        let mut gate = Gate::new(&self.governor.policy, provider);
        let policed = police(route, model_in_path, body, &mut gate);
        self.governor
            .note_withheld(std::mem::take(&mut gate.withheld));
        let (model, mut body) = policed?;

        // The request is made anew, for the provider's address and with the key.
        tracing::debug!(provider = provider.name, "model call");
        let query = head.uri.query();
        let request = self
            .upstream
            .request(&head.method, path, query, &head.headers);

        // One that costs money must fit the caps, and its reply is metered.
        match route {
            Route::Listing => self.send_unmetered(request).await,
            Route::Count(_) => self.send_unmetered(with_json(request, &body)).await,
            Route::Completion(format) | Route::Compaction(format) => {
                if let Some(listener) = self.prompt_listener.get()
                    && format.round(&body).results.is_empty()
                {
                    listener.tell().await;
                }
                let completion = Completion {
                    format,
                    path,
                    query,
                    headers: &head.headers,
                    model: &model,
                    gate: &gate,
                    can_lower: matches!(route, Route::Completion(_)),
                };
                let mut reservation = self.admit(&completion, &mut body).await?;
                reservation.begin_step(format, &body);
                self.complete(format, request, body, reservation, room)
                    .await
            }
        }
    }

    async fn send_unmetered(
        &self,
        request: reqwest::RequestBuilder,
    ) -> Result<Response<Body>, Refusal> {
        let reply = self.check_and_mask(request.send().await)?;
        Ok(reply.map(|chunks| StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()))
    }
}

/// Returns the model, and the body that may be sent.
fn police(
    route: Route,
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
        Route::Count(format) | Route::Completion(format) | Route::Compaction(format) => {
            let mut body = parse_object(&body)?;
            let model = model_in_path.unwrap_or(text(&body["model"])).to_owned();
            gate.check_model(&model)?;
            format.police(&mut body, gate)?;
            Ok((model, body))
        }
    }
}
