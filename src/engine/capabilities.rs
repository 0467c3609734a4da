//! What some engines can do and others can't.

use std::fs::File;
use std::path::Path;

use super::{Confinement, Engine, Image, Launch, Pipe, Progress, Recipe, RecipeInputs};
use crate::error::{Code, Error, Result};
use crate::policy::{Name, Pin, PullTarget};
use crate::state::State;
use crate::state::lease::Lease;
use crate::state::pins::ImageConfig;
use crate::state::trees::{Tree, TreeVolume};

/// There is no default, so a new engine has to answer each.
pub struct Capabilities {
    /// It can start a container that nobody is attached to, and attach to it later.
    pub keeps_spares: bool,
    /// It keeps a built package in a volume. Otherwise the package is copied in for each turn.
    pub keeps_trees: bool,
    /// It may be able to mount an underlay. Only a trial shows whether it is.
    pub tries_underlays: bool,
    /// It keeps a turn's workspace, for the next turn on that directory.
    pub keeps_copies: bool,
    /// It builds images, and looks up tags.
    pub builds_images: bool,
    /// It has a builder of its own for recipes. Otherwise they are built as environments are.
    pub builds_recipes: bool,
    /// A container has one user, who owns every file. A build is told that a change of owner or user worked.
    pub has_one_user: bool,
    /// The guest can read the container's limits from the kernel, and they are checked. Otherwise
    /// they are taken on the engine's word.
    pub shows_kernel_limits: bool,
    /// Removing a container takes long enough to be worth leaving to another process.
    pub removes_slowly: bool,
}

impl Engine {
    pub fn capabilities(&self) -> Capabilities {
        match self {
            Self::Docker(_) => Capabilities {
                keeps_spares: true,
                keeps_trees: true,
                tries_underlays: true,
                keeps_copies: false,
                builds_images: true,
                builds_recipes: true,
                has_one_user: false,
                shows_kernel_limits: true,
                removes_slowly: true,
            },
            // In a user namespace, a directory of an underlay could not be renamed.
            #[cfg(target_os = "linux")]
            Self::Native(_) => Capabilities {
                keeps_spares: true,
                keeps_trees: true,
                tries_underlays: false,
                keeps_copies: true,
                builds_images: true,
                builds_recipes: false,
                has_one_user: true,
                shows_kernel_limits: true,
                removes_slowly: false,
            },
            // A pod's limits are the kubelet's to set. A cluster answers a removal at once, and
            // carries it out afterwards.
            #[cfg(feature = "kubernetes")]
            Self::Kubernetes(_) => Capabilities {
                keeps_spares: false,
                keeps_trees: false,
                tries_underlays: false,
                keeps_copies: false,
                builds_images: false,
                builds_recipes: false,
                has_one_user: false,
                shows_kernel_limits: false,
                removes_slowly: false,
            },
            #[cfg(test)]
            Self::InMemory(_) => Capabilities {
                keeps_spares: false,
                keeps_trees: false,
                tries_underlays: false,
                keeps_copies: false,
                builds_images: false,
                builds_recipes: false,
                has_one_user: false,
                shows_kernel_limits: true,
                removes_slowly: false,
            },
        }
    }

    pub fn check_builds_images(&self) -> Result<()> {
        if self.capabilities().builds_images {
            return Ok(());
        }
        Err(Error::new(
            Code::EngineUnsupported,
            "a cluster builds no image, and looks up no tag",
        )
        .fix(
            "do that with `--engine docker`, push the image to a registry, and pin it: \
            `agentnode sandbox pull REPO@sha256:DIGEST --as NAME`",
        ))
    }

    /// A caller of the methods below looks at `capabilities` first. An engine that lacks one refuses.
    fn cannot(&self) -> Error {
        let cause = format!("the engine at {} can't do that", self.address());
        Error::new(Code::EngineUnsupported, cause)
    }
}

/// Gives `$call` on Docker, Podman and the native engine, and `$otherwise` on any other.
macro_rules! unless_cluster {
    ($self:ident, $engine:ident => $call:expr, $otherwise:expr) => {
        match $self {
            Engine::Docker($engine) => $call,
            #[cfg(target_os = "linux")]
            Engine::Native($engine) => $call,
            #[cfg(any(test, feature = "kubernetes"))]
            _ => $otherwise,
        }
    };
}

/// Declares methods that those three have, each of that name and shape.
macro_rules! all_but_clusters {
    ($($(#[$doc:meta])* async fn $name:ident(&self $(, $argument:ident: $kind:ty)*) -> $answer:ty;)*) => {
        impl Engine {$(
            $(#[$doc])*
            pub async fn $name(&self $(, $argument: $kind)*) -> $answer {
                unless_cluster!(self, engine => Box::pin(engine.$name($($argument),*)).await, Err(self.cannot()))
            }
        )*}
    };
}

all_but_clusters! {
    /// Returns the container's id.
    async fn launch_spare(&self, launch: &Launch<'_>) -> Result<(String, Confinement)>;
    async fn attach(&self, id: &str) -> Result<Pipe>;
    async fn fill_tree_volume(&self, tree: &Tree, bundle: File, lease: &Lease, image: &Image) -> Result<TreeVolume>;
    /// One that is in use stays. It `waits` for one whose last container is on its way out.
    async fn remove_volumes_of_tree(&self, tree: &Tree, waits: bool) -> Result<()>;
    /// Returns the pin of what the registry served.
    async fn pull(&self, target: &PullTarget, progress: &mut dyn FnMut(Progress)) -> Result<Pin>;
    async fn image_tagged(&self, tag: &PullTarget) -> Result<Option<Pin>>;
    /// Makes an image of a build's container.
    async fn commit(&self, container: &str, config: &ImageConfig, env: &[(String, String)]) -> Result<Pin>;
    /// The image that `keep_built` was given for the same inputs, if it is still there.
    async fn built_before(&self, recipe: Recipe, inputs: &RecipeInputs) -> Result<Option<Pin>>;
    async fn keep_built(&self, image: &Pin, recipe: Recipe, inputs: &RecipeInputs) -> Result<()>;
}

impl Engine {
    pub(super) fn state(&self) -> Result<&State> {
        unless_cluster!(self, engine => Ok(&engine.state), Err(self.cannot()))
    }

    /// All that a spare depends on besides its spec.
    pub fn fingerprint(&self) -> serde_json::Value {
        unless_cluster!(self, engine => engine.fingerprint(), serde_json::Value::Null)
    }

    pub async fn forget_committed(&self, image: &Pin) {
        unless_cluster!(self, engine => engine.forget_committed(image).await, {})
    }

    pub async fn remove_layers_above(&self, base: &Pin, image: &Pin) {
        unless_cluster!(self, engine => engine.remove_layers_above(base, image).await, {})
    }

    /// Starts to remove a container, and doesn't wait for more than the engine's word.
    pub async fn discard_container(&self, id: &str) -> Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Native(native) => native.discard_container(id),
            _ => self.remove_container(id).await,
        }
    }
}

/// For `keeps_copies`. A copy's record says what its last turn was sent, and is a directory.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
impl Engine {
    /// Gives the turn's container a copy that was kept under `key`, and moves its record to `record`.
    /// Returns whether there was one.
    pub async fn claim_copy(&self, key: &str, turn: &Name, record: &Path) -> bool {
        match self {
            #[cfg(target_os = "linux")]
            Self::Native(native) => native.claim_copy(key, turn, record).await,
            _ => false,
        }
    }

    /// If this fails, the next turn is only sent more.
    pub fn keep_copy(&self, key: &str, container: &str, record: &Path) {
        #[cfg(target_os = "linux")]
        if let Self::Native(native) = self
            && let Err(error) = native.keep_copy(key, container, record)
        {
            tracing::debug!(%error, "the workspace was not kept");
        }
    }
}

/// For `builds_recipes`.
impl Engine {
    pub async fn build_recipe(
        &self,
        recipe: Recipe,
        inputs: &RecipeInputs,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        match self {
            Self::Docker(docker) => docker.build_recipe(recipe, inputs, progress).await,
            _ => Err(self.cannot()),
        }
    }

    pub async fn compile_guest(
        &self,
        lease: &Lease,
        toolchain: &Pin,
        architecture: &str,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        match self {
            Self::Docker(docker) => {
                docker
                    .compile_guest(lease, toolchain, architecture, progress)
                    .await
            }
            _ => Err(self.cannot()),
        }
    }
}
