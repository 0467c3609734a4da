//! The read-only volumes that hold built trees.

use std::fs::File;

use bollard::models::{HostConfig, Mount, VolumeCreateRequest};
use bollard::query_parameters::RemoveVolumeOptions;

use super::support::volume_mount;
use super::{Docker, Image, failed, found, status_of};
use crate::error::Result;
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::trees::{Tree, TreeVolume};
use crate::wire::message::TREE;

pub(super) const TREE_LABEL: &str = "agentnode.tree";
pub(super) const FREE_WITHIN: std::time::Duration = std::time::Duration::from_secs(5);

impl Docker {
    pub(super) fn tree_mount(&self, tree: &Tree, copy: &TreeVolume, read_only: bool) -> Mount {
        let mut labels = self.labels("tree", None);
        labels.insert(TREE_LABEL.into(), tree.sha256.clone());
        volume_mount(Some(&copy.volume), TREE, read_only, false, &labels)
    }

    /// Returns a new volume that holds the tree's `bundle`.
    pub async fn fill_tree_volume(
        &self,
        tree: &Tree,
        bundle: File,
        lease: &Lease,
        image: &Image,
    ) -> Result<TreeVolume> {
        let copy = TreeVolume::in_volume(format!(
            "agentnode-tree-{:.12}-{}",
            tree.sha256,
            Name::random()
        ));
        let mounts = Some(vec![self.tree_mount(tree, &copy, false)]);
        let labels = mounts
            .iter()
            .flatten()
            .find_map(|mount| mount.volume_options.clone()?.labels);
        let request = VolumeCreateRequest {
            name: Some(copy.volume.clone()),
            labels,
            ..Default::default()
        };
        self.client
            .create_volume(request)
            .await
            .map_err(failed("create a volume"))?;
        let loader = self
            .loader(
                lease,
                &image.id,
                HostConfig {
                    mounts,
                    ..Default::default()
                },
            )
            .await?;
        loader.write_from(TREE, bundle).await?;
        loader.remove().await?;
        Ok(copy)
    }

    /// One that is in use stays. It `waits` for one whose last container is on its way out.
    pub async fn remove_volumes_of_tree(&self, tree: &Tree, waits: bool) -> Result<()> {
        for (name, _) in self
            .volumes(&format!("{TREE_LABEL}={}", tree.sha256))
            .await?
        {
            if waits {
                let _ = self.remove_volume_once_free(&name).await;
            } else {
                self.remove_volume_if_unused(&name).await;
            }
        }
        Ok(())
    }

    /// For a volume whose last container may still be on its way out.
    pub(super) async fn remove_volume_once_free(
        &self,
        name: &str,
    ) -> Result<(), bollard::errors::Error> {
        let started = std::time::Instant::now();
        loop {
            match found(
                self.client
                    .remove_volume(name, None::<RemoveVolumeOptions>)
                    .await,
            ) {
                Err(error) if status_of(&error) == Some(409) && started.elapsed() < FREE_WITHIN => {
                    tokio::time::sleep(FREE_WITHIN / 100).await
                }
                removed => return removed.map(drop),
            }
        }
    }

    pub async fn remove_volume_if_unused(&self, name: &str) -> bool {
        found(
            self.client
                .remove_volume(name, None::<RemoveVolumeOptions>)
                .await,
        )
        .is_ok()
    }
}
