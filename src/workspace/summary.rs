//! The changes as a list, for `diff --stat` and `diff --json`.

use serde::Serialize;

use super::lines::count_lines;
use super::review::{Item, Review};
use crate::error::{Code, Context, Result};

/// An item of `diff --json`.
#[derive(Serialize)]
pub struct Summary {
    pub path: String,
    /// `added`, `modified` or `deleted`; and in `--stat`, `renamed`.
    pub status: &'static str,
    pub sensitive: bool,
    /// `None` for a binary file.
    pub lines_added: Option<usize>,
    pub lines_removed: Option<usize>,
    old_mode: Option<&'static str>,
    new_mode: Option<&'static str>,
    pub size: Option<u64>,
    sha256: Option<String>,
    renamed_from: Option<String>,
    renamed_to: Option<String>,
}

impl Review<'_> {
    /// A rename is one item.
    pub fn summaries(&self) -> Result<Vec<Summary>> {
        let items = self.items().into_iter();
        items.map(|item| self.summary(item)).collect()
    }

    /// A rename is a deleted file and an added one, each of which names the other.
    pub fn summaries_by_path(&self) -> Result<Vec<Summary>> {
        let mut summaries = Vec::new();
        for item in self.items() {
            for change in item.changes() {
                let mut summary = self.summary(Item::of(change))?;
                if item.similarity.is_some() {
                    summary.sensitive = self.is_sensitive(item);
                    if change.after.is_some() {
                        summary.renamed_from = Some(item.old.path.to_string());
                    } else {
                        summary.renamed_to = Some(item.new.path.to_string());
                    }
                }
                summaries.push((&change.path, summary));
            }
        }
        summaries.sort_by_key(|(path, _)| *path);
        Ok(summaries.into_iter().map(|(_, summary)| summary).collect())
    }

    fn summary(&self, item: Item<'_>) -> Result<Summary> {
        self.check(item.changes())?;
        let before = item.before();
        let after = item.after();
        let lines = count_lines(before, after, &self.content)
            .context(Code::StateFailed, || "cannot read the changes")?;
        Ok(Summary {
            path: item.name(),
            status: match (before, after) {
                (None, _) => "added",
                (_, None) => "deleted",
                _ if item.similarity.is_some() => "renamed",
                _ => "modified",
            },
            sensitive: self.is_sensitive(item),
            lines_added: lines.map(|lines| lines.0),
            lines_removed: lines.map(|lines| lines.1),
            old_mode: before.map(|side| side.mode()),
            new_mode: after.map(|side| side.mode()),
            size: after.map(|side| side.content.size),
            sha256: after.map(|side| side.sha256.clone()),
            renamed_from: None,
            renamed_to: None,
        })
    }
}
