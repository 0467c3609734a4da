//! Amazon Bedrock: InvokeModel for Anthropic's models, and Mantle, which speaks the makers' own APIs.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{ACCEPT, CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::event_stream;
use super::login::{Login, aws};
use super::parts::{add_anthropic_version, address, check_id, not_offered, rewrite_json};
use super::place::Place;
use crate::broker::Refusal;
use crate::broker::key::Scheme;
use crate::broker::request::{Chunks, Draft, Layout};
use crate::broker::value::{number, remove};
use crate::error::Result;
use crate::policy::{Dialect, split_date};
use crate::state::{switched_on, variable};

const RUNTIME_URL: [&str; 2] = [
    "ANTHROPIC_BEDROCK_BASE_URL",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
];
const MANTLE_URL: &str = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL";
/// The models whose ids can't be made from their names.
const OLDER_IDS: [(&str, &str); 7] = [
    ("claude-haiku-4-5", "claude-haiku-4-5-20251001-v1:0"),
    ("claude-opus-4-0", "claude-opus-4-20250514-v1:0"),
    ("claude-opus-4-1", "claude-opus-4-1-20250805-v1:0"),
    ("claude-opus-4-5", "claude-opus-4-5-20251101-v1:0"),
    ("claude-opus-4-6", "claude-opus-4-6-v1"),
    ("claude-sonnet-4-0", "claude-sonnet-4-20250514-v1:0"),
    ("claude-sonnet-4-5", "claude-sonnet-4-5-20250929-v1:0"),
];
/// The start of a region's name, and the inference profile that keeps a call near it.
const GEOGRAPHIES: [(&str, &str); 8] = [
    ("us-gov-", "us-gov"),
    ("us-", "us"),
    ("eu-", "eu"),
    ("ap-northeast-1", "jp"),
    ("ap-northeast-3", "jp"),
    ("ap-southeast-2", "au"),
    ("ap-southeast-4", "au"),
    ("ap-", "apac"),
];
const REGIONAL_FACTOR: f64 = 1.1;
const GOVERNMENT_FACTOR: f64 = 1.2;
/// Counting needs an output limit, above any budget for thinking.
const LIMIT_TO_COUNT: u64 = 1024;

struct InvokeModel {
    region: String,
}

struct Mantle {
    region: String,
}

pub fn place(dialect: Dialect) -> Result<Place> {
    let region = aws::region()?;
    let mantle = |path: &str| Ok(format!("https://bedrock-mantle.{region}.api.aws{path}"));
    let uses_mantle = switched_on("CLAUDE_CODE_USE_MANTLE") || variable(MANTLE_URL).is_some();
    let (address, skip_variable) = match dialect {
        Dialect::Anthropic if uses_mantle => (
            address(&[MANTLE_URL], || mantle("/anthropic"))?,
            Some("CLAUDE_CODE_SKIP_MANTLE_AUTH"),
        ),
        Dialect::Anthropic => (
            address(&RUNTIME_URL, || {
                Ok(format!("https://bedrock-runtime.{region}.amazonaws.com"))
            })?,
            Some("CLAUDE_CODE_SKIP_BEDROCK_AUTH"),
        ),
        _ => (
            address(&["AWS_BEDROCK_BASE_URL"], || mantle("/openai/v1"))?,
            None,
        ),
    };
    let (service, layout): (_, Box<dyn Layout>) = {
        let region = region.clone();
        if dialect == Dialect::Anthropic && !uses_mantle {
            ("bedrock", Box::new(InvokeModel { region }))
        } else {
            ("bedrock-mantle", Box::new(Mantle { region }))
        }
    };
    Ok(Place {
        dialect,
        address,
        layout,
        key_variables: None,
        key_scheme: Scheme::Bearer,
        skip_variable,
        login: Login::Aws { region, service },
    })
}

fn price_factor(region: &str, id: &str) -> f64 {
    if region.starts_with("us-gov-") {
        GOVERNMENT_FACTOR
    } else if id.starts_with("global.") || id.contains(":inference-profile/global.") {
        1.0
    } else {
        REGIONAL_FACTOR
    }
}

impl Layout for Mantle {
    fn model_id(&self, model: &str) -> String {
        match model.split_once('-') {
            Some(("claude", _)) => format!("anthropic.{model}"),
            Some(("gpt", _)) => format!("openai.{model}"),
            _ => model.into(),
        }
    }

    fn price_factor(&self, id: &str) -> f64 {
        price_factor(&self.region, id)
    }

    fn rewrite(&self, draft: &mut Draft, id: &str) -> Result<(), Refusal> {
        if draft.body.is_object() {
            draft.body["model"] = id.into();
        }
        Ok(())
    }
}

impl Layout for InvokeModel {
    fn model_id(&self, model: &str) -> String {
        if !model.starts_with("claude-") {
            return model.into();
        }
        let geography = GEOGRAPHIES
            .iter()
            .find(|(start, _)| self.region.starts_with(start))
            .map_or("global", |(_, geography)| geography);
        match OLDER_IDS.iter().find(|(name, _)| *name == model) {
            Some((_, id)) => format!("{geography}.anthropic.{id}"),
            None if split_date(model).is_some() => format!("{geography}.anthropic.{model}-v1:0"),
            None => format!("{geography}.anthropic.{model}"),
        }
    }

    fn price_factor(&self, id: &str) -> f64 {
        price_factor(&self.region, id)
    }

    fn rewrite(&self, draft: &mut Draft, id: &str) -> Result<(), Refusal> {
        if !draft.body.is_object() {
            return Err(not_offered("Bedrock", draft));
        }
        check_id(id, "._:/-")?;
        remove(&mut draft.body, "model");
        let is_stream = remove(&mut draft.body, "stream") == Some(true.into());
        add_anthropic_version(draft, "bedrock-2023-05-31");
        move_betas_to_body(draft);
        let action = if draft.path.ends_with("/count_tokens") {
            draft.body = as_count(draft.body.take());
            draft.restore = Some(restore_count);
            "count-tokens"
        } else {
            draft.restore = Some(restore_message);
            if is_stream {
                "invoke-with-response-stream"
            } else {
                "invoke"
            }
        };
        draft.path = format!("/model/{}/{action}", id.replace('/', "%2F"));
        draft.query.clear();
        // Here it names the type of the model's own output, even in a stream.
        let json = HeaderValue::from_static("application/json");
        draft.headers.insert(ACCEPT, json);
        Ok(())
    }
}

fn move_betas_to_body(draft: &mut Draft) {
    let lists = draft.headers.get_all("anthropic-beta").iter();
    let mut betas = Vec::new();
    for beta in lists
        .filter_map(|list| list.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
    {
        // Claude Code keeps its own flag out of the body too.
        if !beta.is_empty() && !beta.starts_with("claude-code-") && !betas.contains(&beta) {
            betas.push(beta);
        }
    }
    if !betas.is_empty() {
        draft.body["anthropic_beta"] = betas.into();
    }
    draft.headers.remove("anthropic-beta");
}

fn as_count(mut body: Value) -> Value {
    if body["max_tokens"].is_null() {
        let thinking = number(&body["thinking"]["budget_tokens"]);
        body["max_tokens"] = LIMIT_TO_COUNT.max(thinking.saturating_add(1)).into();
    }
    json!({"input": {"invokeModel": {"body": STANDARD.encode(body.to_string())}}})
}

fn restore_count(reply: Response<Chunks>) -> Response<Chunks> {
    if !reply.status().is_success() {
        return restore_error(reply);
    }
    rewrite_json(reply, |count| json!({"input_tokens": count["inputTokens"]}))
}

fn restore_message(mut reply: Response<Chunks>) -> Response<Chunks> {
    if !reply.status().is_success() {
        return restore_error(reply);
    }
    let kind = reply.headers().get(CONTENT_TYPE);
    if !kind.is_some_and(|kind| kind.as_bytes().starts_with(event_stream::CONTENT_TYPE)) {
        return reply;
    }
    let events = HeaderValue::from_static("text/event-stream");
    reply.headers_mut().insert(CONTENT_TYPE, events);
    reply.map(event_stream::as_server_sent_events)
}

/// Bedrock's own errors have only a `message`.
fn restore_error(reply: Response<Chunks>) -> Response<Chunks> {
    let kind = match reply.status() {
        StatusCode::BAD_REQUEST => "invalid_request_error",
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        _ => "api_error",
    };
    rewrite_json(reply, move |error| {
        if error["error"].is_object() {
            return error;
        }
        let message = error.get("message").or(error.get("Message"));
        json!({"type": "error", "error": {"type": kind, "message": message.unwrap_or(&error)}})
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_becomes_the_profile_of_the_regions_geography_at_its_price() {
        let arn = "arn:aws:bedrock:us-east-1:1:application-inference-profile/a1";
        for (region, model, id, factor) in [
            (
                "us-east-1",
                "claude-opus-5-5",
                "us.anthropic.claude-opus-5-5",
                1.1,
            ),
            (
                "us-gov-west-1",
                "claude-opus-5-5",
                "us-gov.anthropic.claude-opus-5-5",
                1.2,
            ),
            (
                "sa-east-1",
                "claude-opus-4-6",
                "global.anthropic.claude-opus-4-6-v1",
                1.0,
            ),
            (
                "eu-west-1",
                "claude-haiku-4-5-20251001",
                "eu.anthropic.claude-haiku-4-5-20251001-v1:0",
                1.1,
            ),
            ("us-east-1", arn, arn, 1.1),
        ] {
            let layout = InvokeModel {
                region: region.into(),
            };
            assert_eq!(
                (layout.model_id(model).as_str(), layout.price_factor(id)),
                (id, factor)
            );
        }
    }
}
