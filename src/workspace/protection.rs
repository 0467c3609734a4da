//! The paths that a turn which is checked may not change.

use std::io;

use super::listing::{matches, patterns};
use super::pending::Pending;
use crate::error::{Code, Context, Result};

impl Pending {
    /// Drops the changes that match these `.gitignore` patterns, and returns their paths.
    pub fn drop_protected(&self, globs: &[String]) -> Result<Vec<String>> {
        // The user's file system may fold case.
        let protected: io::Result<_> = patterns(globs, self.directory(), true);
        let protected = protected.context(Code::Usage, || "`--protect` has a bad pattern")?;
        let _lock = self.lock()?;
        let (mut changes, _) = self.load()?;
        changes.retain(|change| matches(&protected, change.path.as_path()));
        if !changes.is_empty() {
            self.remove_changes(&changes)?;
        }
        Ok(Vec::from_iter(
            changes.iter().map(|change| change.path.to_string()),
        ))
    }
}
