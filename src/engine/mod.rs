//! Container engines. Nothing outside this module knows their clients.
//!
//! An engine starts a sealed container and hands back a pipe to its guest, keeps a session's files, and
//! clears up. `tests/e2e/conformance.rs` is what each must pass.

mod capabilities;
mod docker;
mod guest;
mod info;
pub mod kubernetes;
mod selection;

use std::collections::BTreeSet;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWrite;

use crate::error::{Code, Error, Result};
use crate::policy::{self, Boundary, EngineLimit, Limits, Name};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::trees::{Tree, TreeVolume};
pub use docker::{Docker, Endpoint, Progress, Recipe, RecipeInputs};
pub use guest::{GUEST_PATH, has_guest_for};
pub use info::{GET_NATIVE_IMAGE, Info, check_applied};
use kubernetes::Cluster;
pub use selection::{ENGINE_VARIABLE, EngineChoice, EngineSelection};

const OWNER_LABEL: &str = "agentnode.owner";
const ROLE_LABEL: &str = "agentnode.role";
const TURN_LABEL: &str = "agentnode.turn";
const SESSION_LABEL: &str = "agentnode.session";
const MAX_LAST_WORDS: usize = 1024;

#[derive(Clone)]
pub enum Engine {
    /// Podman speaks its API too.
    Docker(Docker),
    Kubernetes(Cluster),
}

#[derive(Clone, Debug)]
pub struct Image {
    pub id: String,
    pin: policy::Pin,
    /// As Rust names it. A cluster doesn't say.
    architecture: Option<String>,
    /// The directories that it declares as `VOLUME`, sorted.
    volumes: Vec<String>,
}

pub struct Launch<'a> {
    pub lease: &'a Lease,
    pub info: &'a Info,
    pub image: &'a Image,
    pub limits: &'a Limits,
    pub boundary: &'a Boundary,
    pub tree: Option<&'a Tree>,
    /// The volume that holds the tree, on an engine that keeps one.
    pub tree_volume: Option<&'a TreeVolume>,
    /// The id of the session whose volumes it gets.
    pub session: Option<&'a Name>,
}

/// Drop both ends of the pipe before removing it: Docker hangs while they are open.
pub struct Container {
    pub id: String,
    pub pipe: Pipe,
    pub confinement: Confinement,
}

pub struct Pipe {
    pub incoming: BoxStream<'static, io::Result<Bytes>>,
    pub outgoing: Pin<Box<dyn AsyncWrite + Send>>,
}

/// How a container differs from one that Docker sealed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Confinement {
    /// The limits that it runs without.
    pub waived: BTreeSet<EngineLimit>,
    #[serde(rename = "seal")]
    pub network: Option<NetworkIsolation>,
    /// The guest must count processes, since the kernel doesn't.
    pub counts_processes: bool,
}

/// What keeps a pod off the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NetworkIsolation {
    InterfacesDown,
    NetworkPolicy,
}

/// The size of `/dev/shm`. Its files count as memory and outlast the command, so the guest needs the rest to
/// gather the changes.
fn shared_memory(limits: &Limits) -> u64 {
    limits.memory_bytes / 4 * 3
}

/// The URLs at which this turn's engine, or another that is set up here, is reached. No turn may be granted them.
/// One that can't be read can't be connected to either.
pub fn network_addresses(state: &State, selection: &EngineSelection) -> Vec<String> {
    let mut urls = Vec::new();
    if let Ok(EngineChoice::Kubernetes { .. }) = selection.choice(state) {
        urls.extend(kubernetes::server_of(state));
    }
    for choice in [EngineChoice::Docker, EngineChoice::Podman] {
        if let Ok(Some(endpoint)) = Endpoint::named(&choice) {
            urls.push(endpoint.url().replace("tcp://", "http://"));
        }
    }
    urls
}

/// Declares the interface: each engine has a method of that name and shape.
macro_rules! every_engine {
    ($($(#[$doc:meta])* async fn $name:ident(&self $(, $argument:ident: $kind:ty)*) -> $answer:ty;)*) => {
        impl Engine {$(
            $(#[$doc])*
            pub async fn $name(&self $(, $argument: $kind)*) -> $answer {
                match self {
                    Self::Docker(engine) => Box::pin(engine.$name($($argument),*)).await,
                    Self::Kubernetes(engine) => Box::pin(engine.$name($($argument),*)).await,
                }
            }
        )*}
    };
}

every_engine! {
    async fn info(&self) -> Result<Info>;
    async fn image(&self, pin: &policy::Pin) -> Result<Option<Image>>;
    /// After an error, `clean_up` removes whatever was made.
    async fn launch(&self, launch: &Launch<'_>) -> Result<Container>;
    /// A guest on the workspace that the lease's container had, with no process of its command left. `None` if
    /// that is gone. It is never for a session.
    async fn reopen(&self, launch: &Launch<'_>) -> Result<Option<Container>>;
    /// What the engine knows of why a container's wire broke.
    async fn cause_of_loss(&self, id: &str) -> Option<String>;
    async fn remove_container(&self, id: &str) -> Result<()>;
    /// Removes everything of one turn, however far it got.
    async fn clean_up(&self, turn: &Name) -> Result<()>;
    /// The turns of this state directory that have a container or a volume.
    async fn turns_present(&self) -> Result<BTreeSet<Name>>;
    async fn has_session(&self, session: &Name) -> Result<bool>;
    async fn remove_session(&self, session: &Name) -> Result<()>;
    /// The volumes of sessions and of trees that no container has, each with that session's id or that tree's hash.
    async fn lasting_volumes(&self) -> Result<Vec<(String, String)>>;
    /// Whether it is gone.
    async fn remove_volume_if_unused(&self, name: &str) -> bool;
    /// Removes `all` that brings the guest in, or what is out of date. What is in use stays.
    async fn remove_support(&self, all: bool) -> Result<()>;
}

impl Engine {
    pub async fn connect(state: &State, selection: &EngineSelection) -> Result<Self> {
        let engine = match selection.choice(state)? {
            EngineChoice::Kubernetes { namespace } => {
                Self::Kubernetes(Box::pin(Cluster::connect(state, namespace)).await?)
            }
            choice => Self::Docker(Docker::connect(
                state,
                Endpoint::find(state, &choice).await?,
            )?),
        };
        match selection
            .address
            .as_ref()
            .filter(|address| **address != engine.address())
        {
            Some(earlier) => {
                let cause = format!(
                    "the engine was at {earlier}, and is now at {}",
                    engine.address()
                );
                Err(Error::new(Code::EngineUnavailable, cause)
                    .fix("switch the context back, or resume to use the new one"))
            }
            None => Ok(engine),
        }
    }

    /// Tells this engine from others that the same state directory uses.
    pub fn address(&self) -> String {
        match self {
            Self::Docker(docker) => docker.endpoint().url().into(),
            Self::Kubernetes(cluster) => cluster.address(),
        }
    }

    /// As `info`, which is slow, or what that said a short while ago.
    pub async fn recent_info(&self, state: &State) -> Result<Info> {
        let identity = match self {
            Self::Docker(docker) => docker.endpoint().identity(),
            Self::Kubernetes(cluster) => cluster.address(),
        };
        if let Some(known) = Info::remembered(state, &identity) {
            return Ok(known);
        }
        self.info()
            .await
            .inspect(|info| info.remember(state, identity))
    }
}

/// A piece of what a guest's process wrote.
enum Piece {
    Wire(Bytes),
    Complaint(Bytes),
}

/// The guest's stdout is the wire. Its stderr says why it died, and becomes the pipe's last error.
fn wire_of(
    pieces: impl futures::Stream<Item = io::Result<Piece>> + Send + 'static,
) -> BoxStream<'static, io::Result<Bytes>> {
    let last_words = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&last_words);
    let wire = pieces.filter_map(move |piece| {
        std::future::ready(match piece {
            Ok(Piece::Wire(bytes)) => Some(Ok(bytes)),
            Ok(Piece::Complaint(words)) => {
                let mut heard = heard.lock().unwrap_or_else(PoisonError::into_inner);
                let room = MAX_LAST_WORDS - heard.len();
                heard.extend(words.iter().take(room));
                None
            }
            Err(error) => Some(Err(error)),
        })
    });
    let ending = futures::stream::once(async move {
        let words = last_words.lock().unwrap_or_else(PoisonError::into_inner);
        let words = String::from_utf8_lossy(&words);
        Err(io::Error::other(if words.is_empty() {
            "the container stopped"
        } else {
            words.trim()
        }))
    });
    wire.chain(ending).boxed()
}
