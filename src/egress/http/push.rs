//! Holds a git push back until its commands have been read.

use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header;
use hyper::http::request::Parts;

use super::Body;
use crate::egress::Stop;
use crate::egress::git::Push;
use crate::policy::network::Denial;

/// Returns the push's commands, and the body whole again. None of it has been sent on.
pub async fn read_push(head: &Parts, body: Body) -> Result<(Push, Body), Stop> {
    if head.headers.contains_key(header::CONTENT_ENCODING) {
        return Err(Denial::Push.into());
    }
    let mut chunks = body.into_data_stream();
    let mut start = Vec::new();
    let mut parsed_at = 0;
    loop {
        let chunk = chunks.try_next().await.map_err(|_| Stop::Abandoned)?;
        start.extend(chunk.iter().flatten());
        // Parsed again only when it has doubled, or a body of tiny chunks would take quadratic
        // time.
        if chunk.is_some() && start.len() < 2 * parsed_at {
            continue;
        }
        parsed_at = start.len();
        match (Push::parse(&start)?, chunk) {
            (Some(push), _) => {
                let whole =
                    futures::stream::once(std::future::ready(Ok(start.into()))).chain(chunks);
                return Ok((
                    push,
                    StreamBody::new(whole.map_ok(Frame::data)).boxed_unsync(),
                ));
            }
            (None, None) => return Err(Denial::Push.into()),
            (None, Some(_)) => {}
        }
    }
}
