//! Where a provider takes one dialect. Every request to a provider is made and sent here, and only
//! here is a credential added to one.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::future::BoxFuture;
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use serde_json::Value;
use tokio::time::Instant;
use url::Url;

use super::gateway::GatewayHeaders;
use super::key::ProviderKey;
use super::request::{Asked, Draft, Layout, Prepared, Restore};
use super::{Refusal, headers};
use crate::error::{Code, Error, Result, causes};
use crate::net::{self, mask::Mask};
use crate::policy::{Dialect, Price, Prices, Provider};
use crate::state::credentials::KeySource;

/// Google's API would take any field of the body from the query too.
const QUERY_KEYS: [&str; 8] = [
    "beta",
    "alt",
    "limit",
    "after",
    "after_id",
    "before_id",
    "pageSize",
    "pageToken",
];
/// AWS answers 403 with one of these, where others answer 401.
const AWS_REJECTIONS: [&str; 3] = ["ExpiredToken", "InvalidSignature", "UnrecognizedClient"];

pub struct Endpoint {
    pub(super) dialect: Dialect,
    pub(super) key_source: KeySource,
    /// The variable that sets its address.
    pub(super) url_variable: String,
    provider: Provider,
    base: Url,
    client: reqwest::Client,
    gateway: GatewayHeaders,
    credential: Credential,
    layout: Option<Box<dyn Layout>>,
}

/// An address, and the variable that it came from or that would replace it.
pub struct Address {
    pub url: String,
    pub variable: String,
}

pub enum Credential {
    Key(ProviderKey),
    #[cfg_attr(not(feature = "clouds"), expect(dead_code))]
    Login(Box<dyn Signer>),
}

/// A cloud's login, whose credentials run out and are renewed.
pub trait Signer: Send + Sync {
    /// Adds a credential, and returns what keeps it out of the reply. One that was issued before
    /// `rejected` is renewed first.
    fn sign<'a>(
        &'a self,
        request: &'a mut Prepared,
        rejected: Option<Instant>,
    ) -> BoxFuture<'a, Result<Mask>>;
}

/// A provider's reply, which may still hold a credential.
pub struct Answer {
    pub reply: reqwest::Response,
    pub mask: Mask,
    pub restore: Option<Restore>,
}

impl Endpoint {
    pub fn new(
        provider: &Provider,
        dialect: Dialect,
        address: Address,
        (credential, key_source): (Credential, KeySource),
        layout: Option<Box<dyn Layout>>,
    ) -> Result<Self> {
        let base = parse_base(provider, &address)?;
        // With a key that a program gave, this machine's account may be another customer's.
        let gateway = match key_source {
            KeySource::Given => GatewayHeaders::default(),
            _ => GatewayHeaders::of_host(provider, dialect)?,
        };
        Ok(Self {
            dialect,
            key_source,
            url_variable: address.variable,
            provider: provider.clone(),
            client: net::http_client(&base)?,
            base,
            gateway,
            credential,
            layout,
        })
    }

    /// What was checked is what is sent, so the body is written anew and never passed as it came.
    pub(super) fn prepare(&self, asked: Asked<'_>, body: Value) -> Result<Prepared, Refusal> {
        let query = url::form_urlencoded::parse(asked.query.unwrap_or_default().as_bytes());
        let mut draft = Draft {
            path: asked.path.into(),
            query: query
                .into_owned()
                .filter(|(name, _)| QUERY_KEYS.contains(&name.as_str()))
                .collect(),
            headers: headers::for_provider(asked.headers),
            body,
            restore: None,
        };
        if let Credential::Key(key) = &self.credential {
            key.add_to_request(&mut draft.headers, asked.path);
        }
        self.gateway.add_to(&mut draft.headers);
        if let Some(layout) = &self.layout {
            layout.rewrite(&mut draft, &self.model_id(asked.model))?;
        }

        let mut url = self.base.clone();
        let beneath = self.base.path().trim_end_matches('/');
        url.set_path(&format!("{beneath}{}", draft.path));
        for (name, value) in &draft.query {
            url.query_pairs_mut().append_pair(name, value);
        }
        let mut headers = draft.headers;
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mut body = Bytes::new();
        if !draft.body.is_null() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            body = serde_json::to_vec(&draft.body).unwrap_or_default().into();
        }
        Ok(Prepared {
            method: asked.method.clone(),
            url,
            headers,
            body,
            restore: draft.restore,
        })
    }

    /// `is_sent` is set once a connection has taken the body.
    pub(super) async fn send(
        &self,
        request: Prepared,
        is_sent: &Arc<AtomicBool>,
    ) -> Result<Answer, Refusal> {
        let Credential::Login(signer) = &self.credential else {
            return self.send_once(request, self.mask(), is_sent).await;
        };
        let mut rejected = None;
        loop {
            let mut signed = request.clone();
            let mask = signer.sign(&mut signed, rejected).await?;
            let signed_at = Instant::now();
            let mask = Mask::joined([mask, self.mask()]);
            let answer = self.send_once(signed, mask, is_sent).await?;
            if rejected.is_some() || !answer.rejects_credential() {
                return Ok(answer);
            }
            // It may have run out early. A call that was turned down cost nothing, so it goes again.
            rejected = Some(signed_at);
            is_sent.store(false, Ordering::SeqCst);
        }
    }

    async fn send_once(
        &self,
        request: Prepared,
        mask: Mask,
        is_sent: &Arc<AtomicBool>,
    ) -> Result<Answer, Refusal> {
        let mut sending = self
            .client
            .request(request.method, request.url)
            .headers(request.headers);
        if !request.body.is_empty() {
            let (body, is_sent) = (request.body, Arc::clone(is_sent));
            sending = sending
                .header(CONTENT_LENGTH, body.len())
                .body(reqwest::Body::wrap_stream(futures::stream::once(
                    async move {
                        is_sent.store(true, Ordering::SeqCst);
                        io::Result::Ok(body)
                    },
                )));
        }
        let reply = sending.send().await.map_err(|error| {
            let causes = causes(&error.without_url());
            Refusal::bad_gateway(format!("cannot reach {}: {causes}", self.provider.name))
        })?;
        Ok(Answer {
            reply,
            mask,
            restore: request.restore,
        })
    }

    /// Gets the login's first credential. It sends nothing to the provider.
    pub(super) async fn sign_in(&self) -> Result<()> {
        let Credential::Login(signer) = &self.credential else {
            return Ok(());
        };
        let mut unsent = Prepared {
            method: hyper::Method::GET,
            url: self.base.clone(),
            headers: Default::default(),
            body: Bytes::new(),
            restore: None,
        };
        signer.sign(&mut unsent, None).await.map(drop)
    }

    /// Finds the secrets that stay the same for the whole turn.
    pub(super) fn mask(&self) -> Mask {
        match &self.credential {
            Credential::Key(key) => Mask::joined([key.mask(), self.gateway.mask()]),
            Credential::Login(_) => self.gateway.mask(),
        }
    }

    pub(super) fn model_id(&self, model: &str) -> String {
        match &self.layout {
            Some(layout) if !model.is_empty() => layout.id_to_send(&self.provider, model),
            _ => model.into(),
        }
    }

    pub(super) fn price(&self, prices: &Prices, model: &str) -> Option<Price> {
        let Some(layout) = &self.layout else {
            return prices.of(&self.provider, model);
        };
        let factor = layout.price_factor(&self.model_id(model));
        prices.marked_up(&self.provider, model, factor)
    }

    /// What to tell the user when the provider turns the credential down.
    pub(super) fn key_rejected(&self) -> String {
        let name = &self.provider.name;
        let source = &self.key_source;
        let store = format!("run `agentnode auth set {name}`");
        match &self.credential {
            Credential::Login(_) => format!(
                "{name} rejected the credentials from {source}, even once renewed; \
                 sign in again, and check this machine's clock"
            ),
            Credential::Key(key) if key.is_empty() => {
                format!("{name} wants a key, and none is set; {store}")
            }
            Credential::Key(_) if *source == KeySource::Store => {
                format!("{name} rejected the key from {source}; {store}")
            }
            Credential::Key(_) => format!(
                "{name} rejected the key from {source}; correct it there, or remove it and {store}"
            ),
        }
    }
}

impl Answer {
    pub fn rejects_credential(&self) -> bool {
        let aws_error = self.reply.headers().get("x-amzn-errortype");
        let aws_error = aws_error.and_then(|kind| kind.to_str().ok());
        self.reply.status() == hyper::StatusCode::UNAUTHORIZED
            || aws_error.is_some_and(|kind| AWS_REJECTIONS.iter().any(|is| kind.starts_with(is)))
    }
}

/// The messages never quote the URL, which may hold a token.
fn parse_base(provider: &Provider, address: &Address) -> Result<Url> {
    net::credentials_may_go_to(&address.url).map_err(|cause| {
        let fix = match provider.cloud {
            Some(_) => "set it to the whole URL, from https://".into(),
            None => format!("set it to a URL such as {}, or unset it", provider.base_url),
        };
        Error::new(Code::ConfigInvalid, format!("{} {cause}", address.variable)).fix(fix)
    })
}
