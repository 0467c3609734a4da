//! The routes of each provider's API.

use hyper::Method;

use super::format::Format;
use super::format::anthropic::Messages;
use super::format::chat::Chat;
use super::format::embeddings::Embeddings;
use super::format::gemini::Gemini;
use super::format::responses::Responses;
use crate::policy::{Dialect, Provider};

/// What the path of an agent's request says.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub dialect: Dialect,
    /// Relative to the dialect's base URL.
    pub path: &'a str,
    /// Azure's own client names the model here.
    pub deployment: Option<&'a str>,
}

impl<'a> Target<'a> {
    /// A path that is beneath no base URL comes out empty, which is no route.
    pub fn of(provider: &Provider, path: &'a str) -> Self {
        let target = |dialect, path| Self {
            dialect,
            path,
            deployment: None,
        };
        if provider.cloud.is_none() {
            let path = path.strip_prefix(&provider.path).unwrap_or_default();
            return target(provider.dialect, path);
        }
        for dialect in provider.dialects() {
            if let Some(path) = path.strip_prefix(dialect.path_at_cloud()) {
                return target(dialect, path);
            }
        }
        match path.strip_prefix("/openai") {
            Some(path) if provider.dialect == Dialect::OpenAi => Self::of_azures_client(path),
            _ => target(provider.dialect, ""),
        }
    }

    fn of_azures_client(path: &'a str) -> Self {
        let in_deployment = path
            .strip_prefix("/deployments/")
            .and_then(|rest| Some(rest.split_at(rest.find('/')?)));
        Self {
            dialect: Dialect::OpenAi,
            path: in_deployment.map_or(path, |(_, path)| path),
            deployment: in_deployment.map(|(deployment, _)| deployment),
        }
    }
}

/// Files, batches and all other account-wide state are not among the routes.
#[derive(Clone, Copy)]
pub enum Route {
    /// A `GET`.
    Listing,
    /// It has a body, and costs nothing.
    Count(&'static dyn Format),
    Completion(&'static dyn Format),
    /// A completion that takes no output limit.
    Compaction(&'static dyn Format),
    /// It costs only its input.
    Embedding(&'static dyn Format),
}

impl Route {
    /// `path` is relative to the provider's base URL. Also returns the model, if the path names
    /// one.
    pub fn find<'a>(
        dialect: Dialect,
        method: &Method,
        path: &'a str,
    ) -> Option<(Self, Option<&'a str>)> {
        let path = match dialect {
            Dialect::Anthropic => path.strip_prefix("/v1/"),
            Dialect::OpenAi => path.strip_prefix('/'),
            Dialect::Gemini => path.strip_prefix("/v1/").or(path.strip_prefix("/v1beta/")),
        }?;
        let named = path
            .strip_prefix("models/")
            .filter(|name| is_plain_segment(name));
        // At Google, what follows a colon is an action.
        let names_a_model =
            named.is_some_and(|name| dialect != Dialect::Gemini || !name.contains(':'));
        let route = match (dialect, method.as_str(), path) {
            (_, "GET", _) if path == "models" || names_a_model => {
                return Some((Self::Listing, named));
            }
            (Dialect::Anthropic, "POST", "messages") => Self::Completion(&Messages),
            (Dialect::Anthropic, "POST", "messages/count_tokens") => Self::Count(&Messages),
            (Dialect::OpenAi, "POST", "chat/completions")
            | (Dialect::Gemini, "POST", "openai/chat/completions") => Self::Completion(&Chat),
            (Dialect::OpenAi, "POST", "embeddings")
            | (Dialect::Gemini, "POST", "openai/embeddings") => {
                Self::Embedding(&Embeddings::OpenAi)
            }
            (Dialect::OpenAi, "POST", "responses") => Self::Completion(&Responses { stores: true }),
            (Dialect::OpenAi, "POST", "responses/compact") => {
                Self::Compaction(&Responses { stores: false })
            }
            (Dialect::OpenAi, "POST", "responses/input_tokens") => {
                Self::Count(&Responses { stores: false })
            }
            (Dialect::Gemini, "POST", _) => {
                return match named?.split_once(':')? {
                    (model, "generateContent" | "streamGenerateContent") => {
                        Some((Self::Completion(&Gemini), Some(model)))
                    }
                    (model, "embedContent" | "batchEmbedContents") => {
                        Some((Self::Embedding(&Embeddings::Gemini), Some(model)))
                    }
                    (model, "countTokens") => Some((Self::Count(&Gemini), Some(model))),
                    _ => None,
                };
            }
            _ => return None,
        };
        Some((route, None))
    }
}

/// It has no slash, escape or dot segment, so it can't lead to another route.
fn is_plain_segment(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|next| next.is_ascii_alphanumeric() || "._:-".contains(next))
}

/// The path at which a key can be tried for nothing.
pub fn listing_path(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Anthropic => "/v1/models",
        Dialect::OpenAi => "/models",
        Dialect::Gemini => "/v1beta/models",
    }
}
