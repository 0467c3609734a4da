//! The headers that cross the broker. Both lists are allowlists; a final `*` matches any ending.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::net::mask::Mask;

/// No credential, no cookie, and nothing that picks an organisation, a project or another route.
const TO_PROVIDER: &[&str] = &[
    "accept",
    "user-agent",
    "anthropic-beta",
    "anthropic-dangerous-direct-browser-access",
    "anthropic-version",
    "openai-beta",
    "originator",
    "session-id",
    "thread-id",
    "x-app",
    "x-claude-code-*",
    "x-client-request-id",
    "x-codex-*",
    "x-goog-api-client",
    "x-openai-*",
    "x-stainless-*",
];

const TO_AGENT: &[&str] = &[
    "cache-control",
    "content-length",
    "content-type",
    "request-id",
    "retry-after*",
    "anthropic-ratelimit-*",
    "openai-model",
    "x-codex-*",
    "x-models-etag",
    "x-ratelimit-*",
    "x-reasoning-included",
    "x-request-id",
    "x-should-retry",
];

fn listed<'a>(
    headers: &'a HeaderMap,
    list: &'a [&str],
) -> impl Iterator<Item = (HeaderName, &'a HeaderValue)> {
    let matches = |name: &str, entry: &str| {
        entry
            .strip_suffix('*')
            .map_or(name == entry, |prefix| name.starts_with(prefix))
    };
    let allowed = headers
        .iter()
        .filter(move |(name, _)| list.iter().any(|entry| matches(name.as_str(), entry)));
    allowed.map(|(name, value)| (name.clone(), value))
}

pub fn for_provider(headers: &HeaderMap) -> HeaderMap {
    listed(headers, TO_PROVIDER)
        .map(|(name, value)| (name, value.clone()))
        .collect()
}

pub fn for_agent(headers: &HeaderMap, mask: &Mask) -> HeaderMap {
    listed(headers, TO_AGENT)
        .filter_map(|(name, value)| Some((name, mask.header(value)?)))
        .collect()
}
