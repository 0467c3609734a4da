//! Workspaces that outlast their turn, so that the next turn on that directory is sent only what differs.
//!
//! One is claimed by moving it, so no two turns share it. What a turn left in one is hostile, and is put
//! right before the next command starts; `workspace/kept.rs` does that.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::cleanup::leave_to;
use super::volumes::COPY;
use super::{CONTAINERS, COPIES, Native, entries_in, kernel_setting, lock_once_free};
use crate::engine::guest::GUEST_HASH;
use crate::policy::Name;
use crate::state::files;

/// For one state directory. Those used least lately make room.
const MOST: usize = 8;
/// In a copy: what its last turn was sent.
const RECORD: &str = "record";
/// Its last container is killed when its turn ends.
const FREE_WITHIN: Duration = Duration::from_millis(200);

/// Nothing in a copy was synced, so none outlasts the machine's next start. Stamps are one guest's.
fn prefix_of(key: &str) -> String {
    format!(
        "{key}-{:.8}{GUEST_HASH:.8}-",
        kernel_setting("random/boot_id")
    )
}

impl Native {
    /// Gives the turn's container a copy that was kept under `key`, and moves its record to `record`.
    /// Returns whether there was one.
    pub(in crate::engine) async fn claim_copy(
        &self,
        key: &str,
        turn: &Name,
        record: &Path,
    ) -> bool {
        let prefix = prefix_of(key);
        let container = self.dir.join(CONTAINERS).join(turn.as_str());
        for (name, _) in self.copies().into_iter().rev() {
            let (kept, own) = (self.dir.join(COPIES).join(&name), container.join(COPY));
            if name.starts_with(&prefix)
                && let Ok(Some(_lock)) = lock_once_free(&kept, FREE_WITHIN).await
                && files::create_private_dir(&container).is_ok()
                && fs::rename(kept, &own).is_ok()
            {
                // Without its record, all in it is taken for what a turn left.
                let _ = fs::rename(own.join(RECORD), record);
                return true;
            }
        }
        false
    }

    /// Only for a container in which no process of a command is left.
    pub(in crate::engine) fn keep_copy(
        &self,
        key: &str,
        container: &str,
        record: &Path,
    ) -> io::Result<()> {
        let own = self.dir.join(CONTAINERS).join(container).join(COPY);
        let all = self.dir.join(COPIES);
        files::create_private_dir(&all)?;
        fs::rename(record, own.join(RECORD))?;
        fs::rename(
            own,
            all.join(format!("{}{}", prefix_of(key), Name::random())),
        )?;
        for (name, _) in self.copies().iter().rev().skip(MOST) {
            leave_to(self.throw_away(&all.join(name), "")?)?;
        }
        Ok(())
    }

    /// Each with when it was last used, the earliest first.
    pub fn copies(&self) -> Vec<(String, SystemTime)> {
        let mut copies = Vec::new();
        for name in entries_in(&self.dir.join(COPIES)) {
            if let Ok(used) = self
                .copy_dir(&name)
                .metadata()
                .and_then(|dir| dir.modified())
            {
                copies.push((name, used));
            }
        }
        copies.sort_by_key(|(_, used)| *used);
        copies
    }

    /// Whether it is gone.
    pub async fn remove_copy(&self, name: &str) -> bool {
        let removed = self
            .remove_once_free(&self.copy_dir(name), FREE_WITHIN)
            .await;
        removed.unwrap_or(false)
    }

    fn copy_dir(&self, name: &str) -> PathBuf {
        self.dir.join(COPIES).join(name)
    }
}
