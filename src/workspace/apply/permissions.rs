//! The permissions that an apply takes away, so that `undo` can give them back.

use std::collections::{BTreeMap, BTreeSet};

use cap_std::fs::{Metadata, MetadataExt, PermissionsExt};
use serde::{Deserialize, Serialize};

use crate::workspace::changes::Change;
use crate::workspace::path::RelPath;
use crate::workspace::tree::{Parent, Tree};

/// Each list is sorted by path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Permissions {
    files: Vec<(RelPath, u32)>,
    directories: Vec<(RelPath, u32)>,
}

fn metadata_of(tree: &Tree, path: &RelPath) -> Option<Metadata> {
    match tree.parent_of(path) {
        Ok(Parent::Open(dir)) => dir.symlink_metadata(path.name()).ok(),
        _ => None,
    }
}

impl Permissions {
    /// Of the files that these changes delete or give another kind, and of the directories that
    /// may go with them. Any other file keeps its own.
    pub fn lost_by(tree: &Tree, changes: &[Change]) -> Self {
        let mut files = BTreeMap::new();
        let mut above = BTreeSet::new();
        for change in changes {
            if let Some(before) = &change.before
                && change.after.as_ref().map(|after| after.kind) != Some(before.kind)
            {
                above.extend(change.path.ancestors());
                if let Some(file) = metadata_of(tree, &change.path).filter(Metadata::is_file) {
                    files.insert(change.path.clone(), file.mode() & 0o777);
                }
            }
        }
        let mut directories = Vec::new();
        for path in above {
            if let Some(dir) = metadata_of(tree, &path) {
                directories.push((path, dir.mode() & 0o7777));
            }
        }
        Self {
            files: files.into_iter().collect(),
            directories,
        }
    }

    pub(super) fn of_file(&self, path: &RelPath) -> Option<u32> {
        let place = self.files.binary_search_by_key(&path, |(path, _)| path);
        Some(self.files[place.ok()?].1)
    }

    /// A directory that is still there has the permissions that the user wants now.
    pub fn forget_existing_directories(&mut self, tree: &Tree) {
        self.directories
            .retain(|(path, _)| !metadata_of(tree, path).is_some_and(|found| found.is_dir()));
    }

    pub fn restore_directories(&self, tree: &Tree) {
        for (path, mode) in self.directories.iter().rev() {
            if let Ok(Parent::Open(parent)) = tree.parent_of(path)
                && let Ok(found) = parent.symlink_metadata(path.name())
                && found.is_dir()
            {
                // Some file systems have no permissions, and the files are back either way.
                let _ = parent.set_permissions(path.name(), PermissionsExt::from_mode(*mode));
            }
        }
    }
}
