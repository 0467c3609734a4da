//! The description of a container.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::image;
use crate::engine::{Engine, Underlay};
use crate::error::Result;
use crate::policy::{Boundary, Granted, ImageChoice, Limits, Name, Pin};
use crate::state::State;
use crate::state::trees::Tree;

/// All that goes into the request for a container. Hosts, models and files don't, since they cross
/// the wire. So a container can be started before its turn is known.
///
/// One is made only from a [`Granted`]. A stored one, for a spare or a rescue, was made so earlier.
#[derive(Clone, Serialize, Deserialize)]
pub struct ContainerSpec {
    pub(super) image: Pin,
    pub(super) limits: Limits,
    #[serde(default)]
    pub(super) boundary: Boundary,
    /// A built package, or an agent that is brought in, which is mounted read-only.
    pub(super) tree: Option<Tree>,
    /// The id of the session whose volumes it gets.
    pub(super) session: Option<Name>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) underlay: Option<Underlay>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) writable: Vec<String>,
    /// No build is stored, so no stored spec can ask for root.
    #[serde(skip)]
    pub(super) is_build: bool,
    /// As the user named the image, for the advice if it is missing.
    #[serde(skip)]
    named_as: Option<ImageChoice>,
}

impl ContainerSpec {
    pub fn new(
        state: &State,
        granted: &Granted,
        tree: Option<Tree>,
        session: Option<Name>,
    ) -> Result<Self> {
        Ok(Self {
            image: image::pin_of(state, granted.image.as_ref())?,
            limits: granted.limits,
            boundary: granted.boundary.clone(),
            tree,
            session,
            underlay: None,
            writable: granted.writable.clone(),
            is_build: granted.is_build,
            named_as: Some(image::or_default(granted.image.as_ref())?),
        })
    }

    pub fn over(self, underlay: Option<Underlay>) -> Self {
        Self { underlay, ..self }
    }

    /// Whether its container has volumes of its own that the container's name doesn't lead to.
    pub(super) fn has_more_volumes(&self) -> bool {
        !self.writable.is_empty() || self.underlay.is_some()
    }

    pub fn is_for_session(&self, id: &Name) -> bool {
        self.session.as_ref() == Some(id)
    }

    pub fn image(&self) -> &Pin {
        &self.image
    }

    pub fn has_image(&self, image: &Pin) -> bool {
        self.image == *image
    }

    pub fn has_tree(&self, tree: &Tree) -> bool {
        self.tree
            .as_ref()
            .is_some_and(|own| own.sha256 == tree.sha256)
    }

    pub(super) fn image_choice(&self) -> ImageChoice {
        self.named_as
            .clone()
            .unwrap_or(ImageChoice::Pinned(self.image.clone()))
    }

    /// Two specs with one key can share a spare.
    pub(super) fn key(&self, engine: &Engine) -> String {
        let mut spec = self.clone();
        // The host watches the time and the disk, so the container doesn't depend on them.
        spec.limits.timeout_ms = None;
        spec.limits.disk_bytes = 0;
        let described = serde_json::json!([engine.fingerprint(), spec]);
        hex::encode(&Sha256::digest(described.to_string())[..16])
    }
}
