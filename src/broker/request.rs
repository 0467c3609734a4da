//! A request on its way to a provider: as the agent asked for it, as it is laid out, and as it is sent.

use std::io;

use bytes::Bytes;
use futures::stream::BoxStream;
use hyper::{HeaderMap, Method, Response};
use serde_json::Value;
use url::Url;

use super::Refusal;
use crate::policy::Provider;

/// The body of a provider's reply.
pub type Chunks = BoxStream<'static, io::Result<Bytes>>;

/// Turns a cloud's reply into the one that the model's maker would have sent.
pub type Restore = fn(Response<Chunks>) -> Response<Chunks>;

/// What the agent asked for, once its route is known.
#[derive(Clone, Copy)]
pub struct Asked<'a> {
    pub method: &'a Method,
    /// A route's, so the request stays beneath the base URL whatever the agent wrote.
    pub path: &'a str,
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
    /// Empty for a list of models.
    pub model: &'a str,
}

/// A request in the maker's own layout, with only the headers and query keys that may pass.
pub struct Draft {
    /// Beneath the base URL, and percent-encoded.
    pub path: String,
    pub query: Vec<(String, String)>,
    pub headers: HeaderMap,
    /// Null if it has none.
    pub body: Value,
    pub restore: Option<Restore>,
}

/// All of a request but its credential.
#[derive(Clone)]
pub struct Prepared {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub restore: Option<Restore>,
}

/// How a cloud's API differs from that of the model's maker.
pub trait Layout: Send + Sync {
    /// The cloud's id for a model that the agent names. One that is an id already stays as it is.
    fn model_id(&self, model: &str) -> String;

    /// The user's own id for the model, or else the cloud's.
    fn id_to_send(&self, provider: &Provider, model: &str) -> String {
        match provider.model_ids.get(model) {
            Some(own) => own.clone(),
            None => self.model_id(model),
        }
    }

    /// What the cloud's price is, as a multiple of the maker's.
    fn price_factor(&self, id: &str) -> f64;

    /// `id` is empty for a list of models.
    fn rewrite(&self, draft: &mut Draft, id: &str) -> Result<(), Refusal>;
}
