//! Every reply of a provider passes here, so that none can give the key to the agent.

use std::io;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hyper::header::{CONTENT_ENCODING, HeaderValue};
use hyper::{Response, StatusCode};

use super::{Broker, Refusal, headers};
use crate::error::causes;

/// The body of a provider's reply, with the key masked.
pub(super) type MaskedBody = BoxStream<'static, io::Result<Bytes>>;

impl Broker {
    pub(super) fn check_and_mask(
        &self,
        sent: reqwest::Result<reqwest::Response>,
    ) -> Result<Response<MaskedBody>, Refusal> {
        let provider = &self.upstream.provider;
        let name = &provider.name;
        let reply = sent.map_err(|error| {
            let causes = causes(&error.without_url());
            Refusal::bad_gateway(format!("cannot reach {name}: {causes}"))
        })?;
        let status = reply.status();
        if status.is_redirection() {
            return Err(Refusal::bad_gateway(format!(
                "{name} answered with a redirect, which is never followed; check {}",
                provider.base_url_env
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

        let mask = self.upstream.mask.clone();
        let mut headers = headers::for_agent(reply.headers(), &mask);
        if status == StatusCode::UNAUTHORIZED {
            self.governor.warn(&self.upstream.key_rejected());
            // The key can't change during a turn. Without this, Claude Code tries it for three
            // minutes.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        let body = mask
            .stream(Box::pin(reply.bytes_stream()))
            .map_err(|error| io::Error::other(error.without_url()));
        let mut masked = Response::new(body.boxed());
        *masked.status_mut() = status;
        *masked.headers_mut() = headers;
        Ok(masked)
    }
}
