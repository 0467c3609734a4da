//! What some engines can do and others can't.

use super::docker::{Progress, Recipe, RecipeInputs};
use super::{Confinement, Engine, Image, Launch, Pipe};
use crate::error::{Code, Error, Result};
use crate::policy::{Pin, PullTarget};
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
    /// It builds images, and looks up tags.
    pub builds_images: bool,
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
                builds_images: true,
                shows_kernel_limits: true,
                removes_slowly: true,
            },
            // A pod's limits are the kubelet's to set. A cluster answers a removal at once, and
            // carries it out afterwards.
            #[cfg(feature = "kubernetes")]
            Self::Kubernetes(_) => Capabilities {
                keeps_spares: false,
                keeps_trees: false,
                tries_underlays: false,
                builds_images: false,
                shows_kernel_limits: false,
                removes_slowly: false,
            },
            #[cfg(test)]
            Self::InMemory(_) => Capabilities {
                keeps_spares: false,
                keeps_trees: false,
                tries_underlays: false,
                builds_images: false,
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

    /// Docker and Podman are the engines that have all of the methods below. A caller looks at
    /// `capabilities` first, and any other engine refuses.
    fn capable(&self) -> Result<&super::Docker> {
        match self {
            Self::Docker(docker) => Ok(docker),
            #[cfg(any(test, feature = "kubernetes"))]
            _ => Err(Error::new(
                Code::EngineUnsupported,
                format!("the engine at {} can't do that", self.address()),
            )),
        }
    }
}

/// For `keeps_spares`.
impl Engine {
    /// All that a spare depends on besides its spec.
    pub fn fingerprint(&self) -> serde_json::Value {
        self.capable()
            .map(super::Docker::fingerprint)
            .unwrap_or_default()
    }

    /// Returns the container's id.
    pub async fn launch_spare(&self, launch: &Launch<'_>) -> Result<(String, Confinement)> {
        self.capable()?.launch_spare(launch).await
    }

    pub async fn attach(&self, id: &str) -> Result<Pipe> {
        self.capable()?.attach(id).await
    }
}

/// For `keeps_trees`.
impl Engine {
    pub fn known_tree_volume(&self, tree: &Tree) -> Option<TreeVolume> {
        self.capable().ok()?.known_tree_volume(tree)
    }

    /// A volume that holds `tree`, and is not the `spoiled` one. It is filled if need be.
    pub async fn tree_volume(
        &self,
        tree: &Tree,
        spoiled: Option<&TreeVolume>,
        lease: &Lease,
        image: &Image,
    ) -> Result<TreeVolume> {
        self.capable()?
            .tree_volume(tree, spoiled, lease, image)
            .await
    }

    /// Whether what the guest `saw`, a count of files and a stamp, is the tree as it was filled.
    pub fn is_intact(
        &self,
        tree: &Tree,
        volume: &mut TreeVolume,
        saw: Option<(u64, u64)>,
    ) -> Result<bool> {
        self.capable()?.is_intact(tree, volume, saw)
    }

    pub async fn remove_tree_volumes(&self, tree: &Tree) -> Result<()> {
        self.capable()?.remove_tree_volumes(tree).await
    }
}

/// For `builds_images`.
impl Engine {
    pub async fn pull(
        &self,
        target: &PullTarget,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        self.capable()?.pull(target, progress).await
    }

    pub async fn build_recipe(
        &self,
        recipe: Recipe,
        inputs: &RecipeInputs,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Pin> {
        self.capable()?.build_recipe(recipe, inputs, progress).await
    }

    pub async fn image_tagged(&self, tag: &PullTarget) -> Result<Option<Pin>> {
        self.capable()?.image_tagged(tag).await
    }

    /// Makes an image of a build's container.
    pub async fn commit(
        &self,
        container: &str,
        config: &ImageConfig,
        env: &[(String, String)],
    ) -> Result<Pin> {
        self.capable()?.commit(container, config, env).await
    }

    pub async fn forget_committed(&self, image: &Pin) {
        if let Ok(docker) = self.capable() {
            docker.forget_committed(image).await;
        }
    }

    pub async fn keep_built(
        &self,
        image: &Pin,
        recipe: Recipe,
        inputs: &RecipeInputs,
    ) -> Result<()> {
        self.capable()?.keep_built(image, recipe, inputs).await
    }

    pub async fn remove_layers_above(&self, base: &Pin, image: &Pin) {
        if let Ok(docker) = self.capable() {
            docker.remove_layers_above(base, image).await;
        }
    }

    pub async fn compile_guest(
        &self,
        lease: &Lease,
        toolchain: &Pin,
        architecture: &str,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        self.capable()?
            .compile_guest(lease, toolchain, architecture, progress)
            .await
    }
}
