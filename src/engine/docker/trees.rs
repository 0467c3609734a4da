//! The read-only volumes that hold built trees.

use bollard::models::{HostConfig, Mount, VolumeCreateRequest};
use bollard::query_parameters::RemoveVolumeOptions;
use sha2::{Digest, Sha256};

use super::support::volume_mount;
use super::{Docker, GUEST_HASH, Image, failed, found, status_of};
use crate::error::Result;
use crate::policy::Name;
use crate::state::lease::Lease;
use crate::state::trees::{Tree, TreeVolume};
use crate::wire::message::TREE;

pub(super) const TREE_LABEL: &str = "agentnode.tree";
pub(super) const FREE_WITHIN: std::time::Duration = std::time::Duration::from_secs(5);

impl Docker {
    /// A stamp means something only to the guest that took it, and on that engine.
    fn place(&self) -> String {
        hex::encode(&Sha256::digest([self.endpoint.url(), GUEST_HASH].join(" "))[..8])
    }

    pub(super) fn tree_mount(&self, tree: &Tree, copy: &TreeVolume, read_only: bool) -> Mount {
        let mut labels = self.labels("tree", None);
        labels.insert(TREE_LABEL.into(), tree.sha256.clone());
        volume_mount(Some(&copy.volume), TREE, read_only, false, &labels)
    }

    pub fn known_tree_volume(&self, tree: &Tree) -> Option<TreeVolume> {
        tree.copy_at(&self.state, &self.place())
    }

    /// A volume that holds `tree`, and is not the `spoiled` one. It is filled if need be.
    pub async fn tree_volume(
        &self,
        tree: &Tree,
        spoiled: Option<&TreeVolume>,
        lease: &Lease,
        image: &Image,
    ) -> Result<TreeVolume> {
        let known = || {
            self.known_tree_volume(tree)
                .filter(|copy| spoiled.is_none_or(|spoiled| spoiled.volume != copy.volume))
        };
        if let Some(copy) = known() {
            return Ok(copy);
        }
        let _lock = self.state.wait_for_lock("trees").await?;
        if let Some(copy) = known() {
            return Ok(copy);
        }
        let bundle = tree.verified(&self.state).await?;
        for (name, _) in self
            .volumes(&format!("{TREE_LABEL}={}", tree.sha256))
            .await?
        {
            self.remove_volume_if_unused(&name).await;
        }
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
        // Noted last, so that a volume which was left half filled is never used.
        tree.note_copy(&self.state, &self.place(), &copy)?;
        Ok(copy)
    }

    /// Whether what the guest `saw`, a count of files and a stamp, is the tree as it was filled.
    pub fn is_intact(
        &self,
        tree: &Tree,
        copy: &mut TreeVolume,
        saw: Option<(u64, u64)>,
    ) -> Result<bool> {
        let Some((_, stamp)) = saw.filter(|(files, _)| *files == tree.files) else {
            return Ok(false);
        };
        if copy.stamp.is_none() {
            copy.stamp = Some(stamp);
            tree.note_copy(&self.state, &self.place(), copy)?;
        }
        Ok(copy.stamp == Some(stamp))
    }

    /// One that is in use stays.
    pub async fn remove_tree_volumes(&self, tree: &Tree) -> Result<()> {
        for (name, _) in self
            .volumes(&format!("{TREE_LABEL}={}", tree.sha256))
            .await?
        {
            let _ = self.remove_volume_once_free(&name).await;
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
