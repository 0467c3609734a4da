//! A turn's files from step to step: how they are looked at, stored, and brought back.
//!
//! It trusts nothing that the guest says, as `gather/` doesn't. Start reading at `tracker.rs`, and then at
//! `timeline.rs`.

mod store;
mod taking_back;
mod timeline;
mod tracker;

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use similar::DiffTag;
use similar::udiff::UnifiedHunkHeader;

use super::changes::Change;
use super::hunks::Hunks;
use super::lines::{count_lines, lines};
use super::path::RelPath;
pub use store::{SavedFile, Store};
pub use timeline::{Base, Timeline};
pub use tracker::Tracker;

/// What changed between two looks. The spans point into the record's content.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Delta {
    changes: Vec<Change>,
    /// The files that had a secret, and so are not stored as they were.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    masked: Vec<RelPath>,
    /// How many were too large or too many.
    pub left_out: u64,
}

/// One file of a delta, as `show --json` lists it.
#[derive(Serialize)]
pub struct Changed {
    pub path: String,
    /// `added`, `modified` or `deleted`.
    pub status: &'static str,
    /// `None` for a binary file.
    pub lines_added: Option<usize>,
    pub lines_removed: Option<usize>,
}

impl Changed {
    pub fn size(&self) -> String {
        match self.lines_added.zip(self.lines_removed) {
            Some((added, removed)) => format!("+{added} -{removed}"),
            None => "binary".into(),
        }
    }
}

pub enum DiffLine {
    Heading(String),
    Same(String),
    Removed(String),
    Added(String),
}

impl Delta {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.left_out == 0
    }

    /// Whether it has each change, and each as it was.
    pub fn is_exact(&self) -> bool {
        self.masked.is_empty() && self.left_out == 0
    }

    pub fn list(&self, content: &File) -> io::Result<Vec<Changed>> {
        let mut list = Vec::new();
        for Change {
            path,
            before,
            after,
        } in &self.changes
        {
            let lines = count_lines(before.as_ref(), after.as_ref(), content)?;
            list.push(Changed {
                path: path.to_string(),
                status: match (before, after) {
                    (None, _) => "added",
                    (_, None) => "deleted",
                    _ => "modified",
                },
                lines_added: lines.map(|lines| lines.0),
                lines_removed: lines.map(|lines| lines.1),
            });
        }
        Ok(list)
    }

    /// Of the file at this place in `list`. It is empty for a binary file.
    pub fn diff(&self, place: usize, content: &File) -> io::Result<Vec<DiffLine>> {
        let Change { before, after, .. } = &self.changes[place];
        let Some(texts) = Hunks::between(before.as_ref(), after.as_ref(), content)? else {
            return Ok(Vec::new());
        };
        let [old, new] = [lines(&texts.old), lines(&texts.new)];
        let as_text = |line: &&[u8]| {
            let line = String::from_utf8_lossy(line);
            line.trim_end_matches(['\n', '\r']).to_owned()
        };
        let mut diff = Vec::new();
        for hunk in &texts.hunks {
            diff.push(DiffLine::Heading(UnifiedHunkHeader::new(hunk).to_string()));
            for step in hunk {
                let old = old[step.old_range()].iter().map(as_text);
                if step.tag() == DiffTag::Equal {
                    diff.extend(old.map(DiffLine::Same));
                } else {
                    diff.extend(old.map(DiffLine::Removed));
                    let new = new[step.new_range()].iter().map(as_text);
                    diff.extend(new.map(DiffLine::Added));
                }
            }
        }
        Ok(diff)
    }
}
