//! Keeps each built tree in a read-only volume, on the engines that have `keeps_trees`.

use sha2::{Digest, Sha256};

use super::guest::GUEST_HASH;
use super::{Engine, Image};
use crate::error::Result;
use crate::state::lease::Lease;
use crate::state::trees::{Tree, TreeVolume};

impl Engine {
    /// A stamp means something only to the guest that took it, and on that engine.
    fn place(&self) -> String {
        hex::encode(&Sha256::digest([&self.address(), GUEST_HASH].join(" "))[..8])
    }

    pub fn known_tree_volume(&self, tree: &Tree) -> Option<TreeVolume> {
        tree.copy_at(self.state().ok()?, &self.place())
    }

    /// A volume that holds `tree`, and is not the `spoiled` one. It is filled if need be.
    pub async fn tree_volume(
        &self,
        tree: &Tree,
        spoiled: Option<&TreeVolume>,
        lease: &Lease,
        image: &Image,
    ) -> Result<TreeVolume> {
        let state = self.state()?;
        let known = || {
            self.known_tree_volume(tree)
                .filter(|copy| spoiled.is_none_or(|spoiled| spoiled.volume != copy.volume))
        };
        if let Some(copy) = known() {
            return Ok(copy);
        }
        let _lock = state.wait_for_lock("trees").await?;
        if let Some(copy) = known() {
            return Ok(copy);
        }
        let bundle = tree.verified(state).await?;
        self.remove_volumes_of_tree(tree, false).await?;
        let copy = self.fill_tree_volume(tree, bundle, lease, image).await?;
        // Noted last, so that a volume which was left half filled is never used.
        tree.note_copy(state, &self.place(), &copy)?;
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
            tree.note_copy(self.state()?, &self.place(), copy)?;
        }
        Ok(copy.stamp == Some(stamp))
    }
}
