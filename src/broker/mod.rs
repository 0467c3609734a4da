//! Model calls. The agent talks to a loopback port of the guest. The host checks each request, adds
//! the real key, and meters the reply.
//!
//! It trusts the policy and the user's settings. It trusts neither the request nor the reply.
//!
//! Start reading at `decide.rs`, which lists the steps of one call. From there:
//!
//! - `endpoint.rs` makes the request, `key.rs` adds the key, and `provider_reply.rs` keeps that out
//!   of the reply;
//! - `cloud/` has the addresses, layouts and logins of Bedrock, Vertex and Azure;
//! - `dialect.rs`, `headers.rs` and `gate/` hold the routes, headers and fields that may pass;
//! - `admission.rs` and `governor/` hold a call to the caps;
//! - `format/` knows the layout of each provider's requests and replies.

mod admission;
mod breakers;
mod budget;
mod call;
#[cfg(feature = "clouds")]
mod cloud;
#[cfg(not(feature = "clouds"))]
#[path = "no_clouds.rs"]
mod cloud;
mod decide;
mod dialect;
mod endpoint;
mod estimate;
mod for_packages;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gate;
mod gateway;
mod governor;
mod headers;
mod json;
mod key;
mod media;
mod prompts;
mod provider_reply;
mod refusal;
mod reply;
mod request;
mod server;
mod shared_budget;
mod trouble;
mod upstream;
mod value;

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use tokio::sync::Semaphore;

use crate::net::mask::Mask;
pub use cloud::{model_ids as cloud_model_ids, urls as cloud_urls};
pub use format::Called;
pub use governor::{Begun, CallNews, Ended, Governor, Hold, Record, StepListener, Stop};
pub use prompts::PromptListener;
use refusal::Refusal;
pub use shared_budget::SharedBudget;
pub use upstream::Upstream;

/// The most that Anthropic takes.
const MAX_REQUEST: usize = 32 << 20;
/// Requests held in memory at once, in bytes. Further ones wait.
const MAX_BUFFERED: usize = 2 * MAX_REQUEST;

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// Serves one provider for one turn.
pub struct Broker {
    upstream: Upstream,
    governor: Arc<Governor>,
    buffered: Arc<Semaphore>,
    /// Documents are unpacked one at a time, to bound the memory that this takes.
    unpacking: Arc<tokio::sync::Mutex<()>>,
    failures_running: AtomicU64,
    prompt_listener: OnceLock<PromptListener>,
}

impl Broker {
    pub fn new(upstream: Upstream, governor: &Arc<Governor>) -> Arc<Self> {
        Arc::new(Self {
            upstream,
            governor: Arc::clone(governor),
            buffered: Arc::new(Semaphore::new(MAX_BUFFERED)),
            unpacking: Arc::default(),
            failures_running: AtomicU64::new(0),
            prompt_listener: OnceLock::new(),
        })
    }

    pub fn tell_of_prompts(&self, listener: PromptListener) {
        let _ = self.prompt_listener.set(listener);
    }

    /// Finds its key.
    pub fn mask(&self) -> Mask {
        self.upstream.mask()
    }

    /// So that a login that has run out refuses the turn, and not its first call.
    pub async fn sign_in(&self) -> crate::error::Result<()> {
        self.upstream.sign_in().await
    }

    pub fn address(&self) -> std::net::SocketAddrV4 {
        self.upstream.provider.address()
    }
}

#[cfg(test)]
mod tests;
