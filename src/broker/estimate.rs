//! An upper bound on a request's input tokens, without any provider's tokenizer.
//!
//! A token is at least a byte. That alone would soon starve a long conversation, so the parts of
//! a request that an earlier one had too are bounded by what the provider counted then.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use serde_json::Value;

/// What providers add around a conversation, and around its tools.
const FRAMING: u64 = 256;
const TOOL_FRAMING: u64 = 1024;
const IMAGE: u64 = 50_000;
/// Anthropic scales images down.
const ANTHROPIC_IMAGE: u64 = 6_000;
const REMEMBERED: usize = 16;

/// A request's top-level values and messages, each with its hash and its bound.
#[derive(Default)]
pub struct Parts {
    parts: Vec<(u64, u64)>,
    /// It has a document, a sound or a film, whose tokens their size doesn't bound.
    pub has_media: bool,
    pub asks_long_cache: bool,
}

#[derive(Default)]
pub struct Estimator {
    hasher: RandomState,
    earlier: VecDeque<(String, Parts, u64)>,
}

impl Estimator {
    pub fn split(&self, body: &Value) -> Parts {
        let mut parts = Parts::default();
        for value in body.as_object().into_iter().flat_map(|body| body.values()) {
            for part in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                let mut hasher = self.hasher.build_hasher();
                let bound = parts.measure(part, &mut hasher);
                parts.parts.push((hasher.finish(), bound));
            }
        }
        parts
    }

    pub fn bound(&self, model: &str, request: &Parts, offers_tools: bool) -> u64 {
        let beyond = |earlier: &Parts| {
            let mut known = HashMap::<u64, u64>::new();
            earlier.parts.iter().for_each(|(hash, _)| *known.entry(*hash).or_default() += 1);
            let is_new = |hash: &u64, known: &mut HashMap<u64, u64>| {
                known.get_mut(hash).filter(|left| **left > 0).map(|left| *left -= 1).is_none()
            };
            request.parts.iter().filter(|(hash, _)| is_new(hash, &mut known)).map(|(_, bound)| bound).sum::<u64>()
        };
        let earlier = self
            .earlier
            .iter()
            .filter(|(other, ..)| other == model)
            .map(|(_, parts, tokens)| tokens.saturating_add(beyond(parts)));
        earlier.fold(beyond(&Parts::default()), u64::min) + FRAMING + if offers_tools { TOOL_FRAMING } else { 0 }
    }

    pub fn learn(&mut self, model: &str, request: Parts, input_tokens: u64) {
        self.earlier.push_front((model.into(), request, input_tokens));
        self.earlier.truncate(REMEMBERED);
    }
}

impl Parts {
    fn measure(&mut self, value: &Value, hasher: &mut impl Hasher) -> u64 {
        match value {
            Value::Array(items) => items.iter().map(|item| self.measure(item, hasher) + 1).sum::<u64>() + 2,
            Value::Object(object) => {
                let media_type = ["media_type", "mimeType"]
                    .iter()
                    .find_map(|key| value[key].as_str())
                    .filter(|_| value["data"].is_string());
                if let Some(media_type) = media_type.filter(|media_type| !media_type.starts_with("text/")) {
                    value["data"].hash(hasher);
                    self.has_media |= !media_type.starts_with("image/");
                    return if object.contains_key("media_type") { ANTHROPIC_IMAGE } else { IMAGE };
                }
                self.has_media |= ["file_data", "input_audio"].iter().any(|key| object.contains_key(*key));
                self.asks_long_cache |= object.contains_key("ttl") || value["cache_control"].get("ttl").is_some();
                // Agents move this mark from one request to the next.
                let fields = object.iter().filter(|(key, _)| *key != "cache_control");
                fields
                    .map(|(key, inner)| {
                        key.hash(hasher);
                        let url = inner
                            .get("url")
                            .unwrap_or(inner)
                            .as_str()
                            .filter(|url| key.ends_with("_url") && url.starts_with("data:"));
                        self.has_media |= url.is_some_and(|url| !url.starts_with("data:image/"));
                        let size = self.measure(inner, hasher);
                        key.len() as u64 + 4 + url.map_or(size, |_| IMAGE)
                    })
                    .sum::<u64>()
                    + 2
            }
            other => {
                other.hash(hasher);
                other.as_str().map_or(8, |text| text.len() as u64 + 2)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_the_provider_has_counted_is_bounded_by_its_count() {
        let (mut estimator, long) = (Estimator::default(), json!({"content": "x".repeat(100_000)}));
        let bound = |estimator: &Estimator, model, messages| {
            estimator.bound(model, &estimator.split(&json!({"messages": messages})), false)
        };
        assert!(bound(&estimator, "m", json!([long])) > 100_000);
        estimator.learn("m", estimator.split(&json!({"messages": [long]})), 25_000);
        assert!((25_000..26_000).contains(&bound(&estimator, "m", json!([long, "more"]))));
        assert!(bound(&estimator, "m", json!([long, long])) > 125_000);
        assert!(bound(&estimator, "other", json!([long])) > 100_000);
    }
}
