//! What the clouds' layouts have in common.

use std::io;

use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use hyper::{Response, StatusCode};
use serde_json::Value;

use crate::broker::Refusal;
use crate::broker::endpoint::Address;
use crate::broker::gate::plain_name;
use crate::broker::request::{Chunks, Draft};
use crate::error::{Code, Error, Result};
use crate::state::variable;

/// Of a reply that is rewritten whole.
const MAX_REWRITTEN: usize = 64 << 20;
/// Anthropic's first version, which each cloud knows under a name of its own.
const FIRST_VERSION: &str = "2023-06-01";

/// The first of these variables that is set, and its value.
pub fn first_set(variables: &[&'static str]) -> Option<(&'static str, String)> {
    variables
        .iter()
        .find_map(|name| Some((*name, variable(name)?)))
}

/// The URL in the first of these variables that is set, or else the usual one.
pub fn address(
    variables: &[&'static str],
    usual: impl FnOnce() -> Result<String>,
) -> Result<Address> {
    let (variable, url) = match first_set(variables) {
        Some(found) => found,
        None => (variables[0], usual()?),
    };
    Ok(Address {
        url,
        variable: variable.into(),
    })
}

/// A region or a resource, which becomes part of a host's name.
pub fn host_label(source: &str, value: &str) -> Result<String> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    if value.is_empty() || !value.bytes().all(is_plain) {
        let cause = format!("{source} is not a plain name");
        return Err(Error::new(Code::ConfigInvalid, cause)
            .fix("give the name alone, which has only letters, digits and `-`"));
    }
    Ok(value.to_ascii_lowercase())
}

pub fn not_set_up(cause: &str, fix: &str) -> Error {
    Error::new(Code::ConfigInvalid, cause).fix(fix)
}

/// Refuses a model's id that, as a segment of a path, could lead to another route.
pub fn check_id(id: &str, punctuation: &str) -> Result<(), Refusal> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || punctuation.contains(letter);
    if id.starts_with(|first: char| first.is_ascii_alphanumeric()) && id.chars().all(is_plain) {
        return Ok(());
    }
    let cause = format!("`{}` is not the id of a model", plain_name(id));
    Err(Refusal::malformed(cause))
}

pub fn not_offered(cloud: &str, draft: &Draft) -> Refusal {
    let message = format!("{cloud} has nothing in the place of {}", draft.path);
    Refusal::new(StatusCode::NOT_FOUND, message)
}

/// Puts the version of Anthropic's API into the body, where the clouds read it.
pub fn add_anthropic_version(draft: &mut Draft, first_version: &str) {
    let asked = draft.headers.get("anthropic-version");
    let later = asked
        .and_then(|version| version.to_str().ok())
        .filter(|version| *version != FIRST_VERSION);
    draft.body["anthropic_version"] = later.unwrap_or(first_version).into();
}

/// Replaces a reply's JSON. A body that isn't JSON is given to `rewrite` as a string.
pub fn rewrite_json(
    reply: Response<Chunks>,
    rewrite: impl FnOnce(Value) -> Value + Send + 'static,
) -> Response<Chunks> {
    reply.map(|chunks| {
        let rewriting = async move {
            let body = Limited::new(StreamBody::new(chunks.map_ok(Frame::data)), MAX_REWRITTEN);
            let bytes = body.collect().await.map_err(io::Error::other)?.to_bytes();
            let json = serde_json::from_slice(&bytes)
                .unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
            Ok(rewrite(json).to_string().into())
        };
        futures::stream::once(rewriting).boxed()
    })
}
