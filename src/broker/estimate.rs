//! An upper bound on a request's input tokens, without any provider's tokenizer.
//!
//! A token is at least a byte. That alone would soon starve a long conversation, so the parts of
//! a request that an earlier one had too are bounded by what the provider counted then.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};

use serde_json::Value;

use super::media::Media;
use super::value::text;

/// For a guess, never for a bound.
pub const BYTES_PER_TOKEN: u64 = 3;
/// What providers add around a conversation, and around its tools.
const FRAMING: u64 = 256;
const TOOL_FRAMING: u64 = 1024;
const IMAGE: u64 = 50_000;
/// Anthropic scales images down.
const ANTHROPIC_IMAGE: u64 = 6_000;
const REMEMBERED: usize = 16;
const CONVERSATION: [&str; 5] = [
    "messages",
    "system",
    "input",
    "contents",
    "systemInstruction",
];
const FREE_FORM: [&str; 7] = [
    "input",
    "arguments",
    "args",
    "response",
    "tools",
    "tool",
    "tool_calls",
];

/// A request's top-level values and messages.
#[derive(Default)]
pub struct Parts {
    parts: Vec<Part>,
    never_known: u64,
    pub asks_long_cache: bool,
}

struct Part {
    hash: u64,
    /// Without its media.
    tokens: u64,
    has_media: bool,
}

/// The most tokens that a request has.
#[derive(Clone, Copy, Default)]
pub struct Bound {
    /// What the provider counted for an earlier request that this one goes on from.
    pub counted: u64,
    pub uncounted: u64,
    /// It has a document, a sound or a film that is in neither number, since size doesn't bound
    /// their tokens.
    pub lacks_media: bool,
}

impl Bound {
    pub fn tokens(self) -> u64 {
        self.counted.saturating_add(self.uncounted)
    }
}

#[derive(Default)]
pub struct Estimator {
    hasher: RandomState,
    earlier: VecDeque<Counted>,
}

struct Counted {
    model: String,
    parts: Parts,
    tokens: u64,
}

impl Estimator {
    pub fn split<'a>(&self, body: &'a Value) -> (Parts, Vec<Media<'a>>) {
        let mut parts = Parts::default();
        let mut walk = Walk::default();
        // These decide how much of the rest the provider counts.
        let trimming = self
            .hasher
            .hash_one([&body["context_management"], &body["truncation"]]);
        for (key, value) in body.as_object().into_iter().flatten() {
            for part in value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
            {
                let mut hasher = self.hasher.build_hasher();
                (key, trimming).hash(&mut hasher);
                let media_before = walk.media.len();
                let tokens = walk.measure(part, !CONVERSATION.contains(&key.as_str()), &mut hasher);
                // A deferred tool is counted only once it is used.
                if part["defer_loading"] == true && walk.media.len() == media_before {
                    parts.never_known += tokens;
                } else {
                    let has_media = walk.media.len() > media_before;
                    parts.parts.push(Part {
                        hash: hasher.finish(),
                        tokens,
                        has_media,
                    });
                }
            }
        }
        parts.asks_long_cache = walk.asks_long_cache
            || body["cache_control"].get("ttl").is_some()
            || body["prompt_cache_options"]
                .get("ttl")
                .is_some_and(|ttl| ttl != "30m");
        (parts, walk.media)
    }

    pub fn bound(&self, model: &str, request: &Parts, offers_tools: bool) -> Bound {
        let mut best = request.beyond(&Parts::default());
        for earlier in self.earlier.iter().filter(|earlier| earlier.model == model) {
            let bound = Bound {
                counted: earlier.tokens,
                ..request.beyond(&earlier.parts)
            };
            if (bound.lacks_media, bound.tokens()) < (best.lacks_media, best.tokens()) {
                best = bound;
            }
        }
        best.uncounted +=
            request.never_known + FRAMING + if offers_tools { TOOL_FRAMING } else { 0 };
        best
    }

    pub fn learn(&mut self, model: &str, request: Parts, input_tokens: u64) {
        self.earlier.push_front(Counted {
            model: model.into(),
            parts: request,
            tokens: input_tokens,
        });
        self.earlier.truncate(REMEMBERED);
    }
}

impl Parts {
    /// What this request has that the earlier one didn't.
    fn beyond(&self, earlier: &Self) -> Bound {
        let mut known = HashMap::<u64, u64>::new();
        for part in &earlier.parts {
            *known.entry(part.hash).or_default() += 1;
        }
        let mut bound = Bound::default();
        for part in &self.parts {
            match known.get_mut(&part.hash) {
                Some(left @ 1..) => *left -= 1,
                _ => {
                    bound.uncounted += part.tokens;
                    bound.lacks_media |= part.has_media;
                }
            }
        }
        bound
    }
}

/// What is found on the way through a request.
#[derive(Default)]
struct Walk<'a> {
    media: Vec<Media<'a>>,
    asks_long_cache: bool,
}

impl<'a> Walk<'a> {
    /// In free-form JSON, such as a tool's arguments or schema, every byte is text whatever it is
    /// called.
    fn measure(&mut self, value: &'a Value, free_form: bool, hasher: &mut impl Hasher) -> u64 {
        match value {
            Value::Array(items) => {
                items
                    .iter()
                    .map(|item| self.measure(item, free_form, hasher) + 1)
                    .sum::<u64>()
                    + 2
            }
            Value::Object(object) => {
                object
                    .iter()
                    .map(|(key, inner)| self.measure_field(key, inner, free_form, hasher))
                    .sum::<u64>()
                    + 2
            }
            other => {
                other.hash(hasher);
                other.as_str().map_or(8, |text| text.len() as u64 + 2)
            }
        }
    }

    fn measure_field(
        &mut self,
        key: &str,
        value: &'a Value,
        free_form: bool,
        hasher: &mut impl Hasher,
    ) -> u64 {
        if key == "cache_control" {
            self.asks_long_cache |= value.get("ttl").is_some();
            // Agents move this mark from one request to the next.
            if !free_form
                && value.as_object().is_some_and(|mark| mark.len() <= 3)
                && value["type"] == "ephemeral"
            {
                return 0;
            }
        }
        key.hash(hasher);
        let size = key.len() as u64
            + 4
            + self.measure(value, free_form || FREE_FORM.contains(&key), hasher);
        let (media_type, data) = match key {
            _ if free_form => return size,
            "source" if value["type"] == "base64" => {
                (text(&value["media_type"]), text(&value["data"]))
            }
            "inlineData" => (text(&value["mimeType"]), text(&value["data"])),
            "image_url" => ("image/", text(value.get("url").unwrap_or(value))),
            "input_audio" => ("audio/", text(&value["data"])),
            "file_data" | "video_url" | "audio_url" | "document_url" => {
                let url = text(value.get("url").unwrap_or(value));
                url.strip_prefix("data:")
                    .and_then(|rest| rest.split_once(','))
                    .unwrap_or(("", url))
            }
            _ => return size,
        };
        if media_type.starts_with("text/") {
            return size;
        }
        let without_data = size - data.len() as u64;
        if media_type.starts_with("image/") {
            let image = if key == "source" {
                ANTHROPIC_IMAGE
            } else {
                IMAGE
            };
            return without_data + image;
        }
        self.media.push(Media {
            media_type: media_type.into(),
            base64: data.into(),
        });
        without_data
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_the_provider_has_counted_is_bounded_by_its_count() {
        let mut estimator = Estimator::default();
        let long = json!({"content": "x".repeat(100_000)});
        let bound = |estimator: &Estimator, model, messages| {
            estimator
                .bound(
                    model,
                    &estimator.split(&json!({"messages": messages})).0,
                    false,
                )
                .tokens()
        };
        assert!(bound(&estimator, "m", json!([long])) > 100_000);
        estimator.learn("m", estimator.split(&json!({"messages": [long]})).0, 25_000);
        assert!((25_000..26_000).contains(&bound(&estimator, "m", json!([long, "more"]))));
        assert!(bound(&estimator, "m", json!([long, long])) > 125_000);
        assert!(bound(&estimator, "other", json!([long])) > 100_000);
    }

    #[test]
    fn text_cannot_pass_for_an_image_a_mark_or_something_already_counted() {
        let mut estimator = Estimator::default();
        let long = "x".repeat(100_000);
        estimator.learn(
            "m",
            estimator.split(&json!({"stop_sequences": [long]})).0,
            1,
        );
        let image = json!({"source": {"type": "base64", "media_type": "image/png", "data": long}});
        let bound = |body| {
            estimator
                .bound("m", &estimator.split(&body).0, false)
                .tokens()
        };
        assert!(bound(json!({"messages": [image]})) < 7000);
        for disguised in [
            json!({"input": image}),
            json!({"input": {"cache_control": {"type": "ephemeral", "x": long}}}),
            json!({"cache_control": long}),
        ] {
            assert!(bound(json!({"messages": [disguised]})) > 100_000);
        }
        assert!(bound(json!({"system": long})) > 100_000);
        assert!(
            estimator
                .split(&json!({"tools": [{"properties": {"file_data": {}}}]}))
                .1
                .is_empty()
        );
    }
}
