//! What differs between providers' APIs.

use hyper::{Method, StatusCode};

use super::{anthropic, openai};
use crate::policy::Dialect;

/// A route that may be called. Files, batches and all other account-wide state are not among them.
pub struct Route {
    pub method: Method,
    /// Relative to the provider's base URL. A final `*` stands for a model's name.
    pub path: &'static str,
    pub is_completion: bool,
}

impl Route {
    pub const fn completion(path: &'static str) -> Self {
        Self { method: Method::POST, path, is_completion: true }
    }

    pub const fn free(method: Method, path: &'static str) -> Self {
        Self { method, path, is_completion: false }
    }

    pub fn find(dialect: Dialect, method: &Method, path: &str) -> Option<&'static Self> {
        let routes: &[Self] = match dialect {
            Dialect::Anthropic => &anthropic::ROUTES,
            Dialect::OpenAi => &openai::ROUTES,
        };
        routes.iter().find(|route| route.method == method && route.matches(path))
    }

    fn matches(&self, path: &str) -> bool {
        let Some(prefix) = self.path.strip_suffix('*') else {
            return path == self.path;
        };
        // No slash, escape or dot segment, so the name can't lead to another route.
        path.strip_prefix(prefix).is_some_and(|name| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.chars().all(|next| next.is_ascii_alphanumeric() || "._:-".contains(next))
        })
    }
}

/// The header that carries the key, and what comes before the key in it.
pub fn key_header(dialect: Dialect) -> (&'static str, &'static str) {
    match dialect {
        Dialect::Anthropic => ("x-api-key", ""),
        Dialect::OpenAi => ("authorization", "Bearer "),
    }
}

pub fn error_body(dialect: Dialect, status: StatusCode, message: &str) -> serde_json::Value {
    match dialect {
        Dialect::Anthropic => anthropic::error_body(status, message),
        Dialect::OpenAi => openai::error_body(status, message),
    }
}
