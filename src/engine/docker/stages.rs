//! Removes the images that a build made and nobody needs. An agent's download stage is larger than its image,
//! and holds the address of the user's index, with any login.

use std::collections::HashMap;

use bollard::query_parameters::{ListImagesOptionsBuilder, RemoveImageOptionsBuilder};

use super::Docker;
use crate::policy::Pin;

/// A recipe's download stage sets it first of all, to what replaces `{stage}`.
const STAGE_LABEL: &str = "agentnode.stage";

impl Docker {
    /// Also takes those that an interrupted build left. One that can't be removed waits for the next build.
    pub(super) async fn remove_stage(&self, stage: &str) {
        let filters = HashMap::from([("label", vec![format!("{STAGE_LABEL}={stage}")])]);
        let options = ListImagesOptionsBuilder::new()
            .all(true)
            .filters(&filters)
            .build();
        let mut left = self
            .client
            .list_images(Some(options))
            .await
            .unwrap_or_default();
        // An image can go only after those that were built on it.
        while let Some(last) = left
            .iter()
            .position(|image| left.iter().all(|other| other.parent_id != image.id))
        {
            self.remove_one_image(&left.swap_remove(last).id).await;
        }
    }

    /// Stops at an image that has a tag, which an earlier build made and kept.
    pub async fn remove_layers_above(&self, base: &Pin, image: &Pin) {
        let Ok(Some(base)) = self.image(base).await else {
            return;
        };
        let mut id = image.to_string();
        while id != base.id {
            let Ok(found) = self.client.inspect_image(&id).await else {
                return;
            };
            if found.repo_tags.is_some_and(|tags| !tags.is_empty()) {
                return;
            }
            let parent = self.parent_of(&id).await;
            self.remove_one_image(&id).await;
            let Some(parent) = parent else { return };
            id = parent;
        }
    }

    async fn parent_of(&self, id: &str) -> Option<String> {
        let all = self
            .client
            .list_images(Some(ListImagesOptionsBuilder::new().all(true).build()))
            .await
            .ok()?;
        let parent = all.into_iter().find(|image| image.id == id)?.parent_id;
        // Podman leaves the algorithm out.
        (!parent.is_empty()).then(|| format!("sha256:{}", parent.trim_start_matches("sha256:")))
    }

    /// The engine would otherwise go on to each parent that has no tag, and the user's own base may be one.
    async fn remove_one_image(&self, id: &str) {
        let options = RemoveImageOptionsBuilder::new().noprune(true).build();
        if let Err(error) = self.client.remove_image(id, Some(options), None).await {
            tracing::debug!(%error, id, "an image stays");
        }
    }
}
