//! Every reply of a provider passes here, so that none can give the key to the agent.

use std::io;

use futures::{StreamExt, TryStreamExt};
use hyper::Response;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue};

use super::endpoint::{Answer, Endpoint};
use super::request::Chunks;
use super::{Broker, Refusal, headers};

impl Broker {
    pub(super) fn check_and_mask(
        &self,
        endpoint: &Endpoint,
        answer: Answer,
    ) -> Result<Response<Chunks>, Refusal> {
        let name = &self.upstream.provider.name;
        let is_key_rejected = answer.rejects_credential();
        let Answer {
            mut reply,
            mask,
            restore,
        } = answer;
        if reply.status().is_redirection() {
            return Err(Refusal::bad_gateway(format!(
                "{name} answered with a redirect, which is never followed; check {}",
                endpoint.url_variable
            )));
        }
        // The encodings that the client knows are already undone. Another could hide the key.
        if let Some(encoding) = reply.headers().get(CONTENT_ENCODING)
            && encoding != "identity"
        {
            return Err(Refusal::bad_gateway(format!(
                "{name} answered in an unknown encoding"
            )));
        }

        let (mut head, ()) = Response::new(()).into_parts();
        head.status = reply.status();
        head.headers = std::mem::take(reply.headers_mut());
        let chunks = reply.bytes_stream();
        let chunks = chunks.map_err(|error| io::Error::other(error.without_url()));
        let mut reply = Response::from_parts(head, chunks.boxed());
        // Before the mask, since a cloud's own encoding could hide the key too.
        if let Some(restore) = restore {
            reply.headers_mut().remove(CONTENT_LENGTH);
            reply = restore(reply);
        }

        let mut headers = headers::for_agent(reply.headers(), &mask);
        if is_key_rejected {
            self.governor.warn(&endpoint.key_rejected());
            // Another try would fare no better. Without this, Claude Code tries for three minutes.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        *reply.headers_mut() = headers;
        Ok(reply.map(|chunks| mask.stream(chunks).boxed()))
    }
}
