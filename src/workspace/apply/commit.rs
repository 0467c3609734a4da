//! All of an apply's changes are made, or none.

use std::fs::File;
use std::io;

use super::permissions::Permissions;
use super::recovery;
use super::staging::Staging;
use crate::workspace::changes::Change;

impl Staging<'_> {
    /// Makes all the changes, or undoes those that it made.
    pub fn commit(
        self,
        mut changes: Vec<Change>,
        content: &File,
        earlier: &Permissions,
    ) -> io::Result<()> {
        // Deletions first: a file may take the place of a directory, and the other way round.
        changes.sort_by_key(|change| change.after.is_some());
        if let Err(error) = self.make(&changes, content, earlier) {
            return match recovery::undo(&self) {
                Ok(recovery) if recovery.has_leftovers() => {
                    let report = recovery.report(self.turn, ".".as_ref()).join("; ");
                    Err(io::Error::other(format!("{error}; {report}")))
                }
                Ok(_) => Err(error),
                Err(undoing) => Err(io::Error::other(format!(
                    "{error}; and undoing it failed: {undoing}"
                ))),
            };
        }
        for change in &changes {
            if change.after.is_none() {
                self.prune_above(&change.path);
            }
        }
        self.remove()
    }
}
