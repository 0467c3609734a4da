//! An upper bound on a request's input tokens, without any provider's tokenizer.
//!
//! A token is at least a byte. That alone would soon starve a long conversation, so the parts of
//! a request that an earlier one had too are bounded by what the provider counted then.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use serde_json::Value;

use super::format::text;

/// What providers add around a conversation, and around its tools.
const FRAMING: u64 = 256;
const TOOL_FRAMING: u64 = 1024;
const IMAGE: u64 = 50_000;
/// Anthropic scales images down.
const ANTHROPIC_IMAGE: u64 = 6_000;
const REMEMBERED: usize = 16;
const CONVERSATION: [&str; 5] = ["messages", "system", "input", "contents", "systemInstruction"];
const FREE_FORM: [&str; 7] = ["input", "arguments", "args", "response", "tools", "tool", "tool_calls"];

/// A request's top-level values and messages, each with its hash and its bound.
#[derive(Default)]
pub struct Parts {
    parts: Vec<(u64, u64)>,
    never_known: u64,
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
        let mut parts = Parts { asks_long_cache: body["cache_control"].get("ttl").is_some(), ..Parts::default() };
        // These decide how much of the rest the provider counts.
        let trimming = self.hasher.hash_one([&body["context_management"], &body["truncation"]]);
        for (key, value) in body.as_object().into_iter().flatten() {
            for part in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                let mut hasher = self.hasher.build_hasher();
                (key, trimming).hash(&mut hasher);
                let bound = parts.measure(part, !CONVERSATION.contains(&key.as_str()), &mut hasher);
                // A deferred tool is counted only once it is used.
                if part["defer_loading"] == true {
                    parts.never_known += bound
                } else {
                    parts.parts.push((hasher.finish(), bound))
                }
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
        earlier.fold(beyond(&Parts::default()), u64::min)
            + request.never_known
            + FRAMING
            + if offers_tools { TOOL_FRAMING } else { 0 }
    }

    pub fn learn(&mut self, model: &str, request: Parts, input_tokens: u64) {
        self.earlier.push_front((model.into(), request, input_tokens));
        self.earlier.truncate(REMEMBERED);
    }
}

impl Parts {
    /// In free-form JSON, such as a tool's arguments or schema, every byte is text whatever it is called.
    fn measure(&mut self, value: &Value, free_form: bool, hasher: &mut impl Hasher) -> u64 {
        match value {
            Value::Array(items) => items.iter().map(|item| self.measure(item, free_form, hasher) + 1).sum::<u64>() + 2,
            Value::Object(object) => {
                object.iter().map(|(key, inner)| self.measure_field(key, inner, free_form, hasher)).sum::<u64>() + 2
            }
            other => {
                other.hash(hasher);
                other.as_str().map_or(8, |text| text.len() as u64 + 2)
            }
        }
    }

    fn measure_field(&mut self, key: &str, value: &Value, free_form: bool, hasher: &mut impl Hasher) -> u64 {
        if key == "cache_control" {
            self.asks_long_cache |= value.get("ttl").is_some();
            // Agents move this mark from one request to the next.
            if !free_form && value.as_object().is_some_and(|mark| mark.len() <= 3) && value["type"] == "ephemeral" {
                return 0;
            }
        }
        key.hash(hasher);
        let size = key.len() as u64 + 4 + self.measure(value, free_form || FREE_FORM.contains(&key), hasher);
        let (media_type, data, image) = match key {
            _ if free_form => return size,
            "source" if value["type"] == "base64" => {
                (text(&value["media_type"]), text(&value["data"]), ANTHROPIC_IMAGE)
            }
            "inlineData" => (text(&value["mimeType"]), text(&value["data"]), IMAGE),
            "image_url" => ("image/", text(value.get("url").unwrap_or(value)), IMAGE),
            "file_data" | "input_audio" | "video_url" | "audio_url" | "document_url" => ("", "", 0),
            _ => return size,
        };
        self.has_media |= !media_type.starts_with("image/") && !media_type.starts_with("text/");
        if media_type.starts_with("image/") { size - data.len() as u64 + image } else { size }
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

    #[test]
    fn text_cannot_pass_for_an_image_a_mark_or_something_already_counted() {
        let (mut estimator, long) = (Estimator::default(), "x".repeat(100_000));
        estimator.learn("m", estimator.split(&json!({"stop_sequences": [long]})), 1);
        let image = json!({"source": {"type": "base64", "media_type": "image/png", "data": long}});
        let bound = |body| estimator.bound("m", &estimator.split(&body), false);
        assert!(bound(json!({"messages": [image]})) < 7000);
        for disguised in [
            json!({"input": image}),
            json!({"input": {"cache_control": {"type": "ephemeral", "x": long}}}),
            json!({"cache_control": long}),
        ] {
            assert!(bound(json!({"messages": [disguised]})) > 100_000);
        }
        assert!(bound(json!({"system": long})) > 100_000);
        assert!(!estimator.split(&json!({"tools": [{"properties": {"file_data": {}}}]})).has_media);
    }
}
