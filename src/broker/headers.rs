//! The headers that cross the broker. Both lists are allowlists; a final `*` matches any ending.

use hyper::header::{HeaderMap, HeaderName};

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

pub fn for_provider(headers: &HeaderMap) -> HeaderMap {
    let mut passed = HeaderMap::new();
    for (name, value) in headers {
        if is_listed(name, TO_PROVIDER) {
            passed.append(name, value.clone());
        }
    }
    passed
}

pub fn for_agent(headers: &HeaderMap, mask: &Mask) -> HeaderMap {
    let mut passed = HeaderMap::new();
    for (name, value) in headers {
        if is_listed(name, TO_AGENT)
            && let Some(masked) = mask.header(value)
        {
            passed.append(name, masked);
        }
    }
    passed
}

fn is_listed(name: &HeaderName, list: &[&str]) -> bool {
    list.iter().any(|entry| match entry.strip_suffix('*') {
        Some(prefix) => name.as_str().starts_with(prefix),
        None => name.as_str() == *entry,
    })
}
