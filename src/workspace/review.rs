//! A turn's changes as the user goes through them: listed, flagged, and chosen.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use super::changes::{Change, Side};
use super::path::RelPath;
use super::pending::Pending;
use super::renames::{self, Rename};
use super::sensitive::Sensitive;
use crate::error::{Code, Context, Error, Result};
use crate::state::State;
use crate::text;
use crate::wire::files::FileKind;

const NAMES_SHOWN: usize = 20;
const NAMES_ON_A_LINE: usize = 5;

/// The chosen ones among a turn's changes. At first that is all of them.
pub struct Review<'a> {
    pub pending: &'a Pending,
    pub(super) chosen: Vec<Change>,
    pub(super) content: File,
    pub(super) sensitive: Sensitive,
    /// The paths that the user named, which may be none. `None` if they had no say, as with `run --apply`.
    pub(super) named: Option<Vec<PathBuf>>,
    /// Empty unless they were looked for.
    renames: Vec<Rename>,
    /// The chosen files of which only some hunks are taken.
    pub(super) partial: HashMap<RelPath, Partial>,
    /// Whether edits that collide are both written, between markers.
    pub marks_conflicts: bool,
}

/// A file as it is with the hunks that were taken.
pub(super) struct Partial {
    pub kind: FileKind,
    pub text: Vec<u8>,
}

/// What the user sees as one change. `old` and `new` differ only in a rename.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub old: &'a Change,
    pub new: &'a Change,
    /// `Some` for a rename.
    pub similarity: Option<u8>,
}

impl<'a> Item<'a> {
    pub fn of(change: &'a Change) -> Self {
        Self {
            old: change,
            new: change,
            similarity: None,
        }
    }

    pub fn before(self) -> Option<&'a Side> {
        self.old.before.as_ref()
    }

    pub fn after(self) -> Option<&'a Side> {
        self.new.after.as_ref()
    }

    pub fn changes(self) -> impl Iterator<Item = &'a Change> {
        let count = if self.similarity.is_some() { 2 } else { 1 };
        [self.old, self.new].into_iter().take(count)
    }

    pub fn name(self) -> String {
        match self.similarity {
            Some(_) => format!("{} => {}", self.old.path, self.new.path),
            None => self.new.path.to_string(),
        }
    }
}

impl<'a> Review<'a> {
    pub fn of(pending: &'a Pending) -> Result<Self> {
        let (chosen, content) = pending.load()?;
        let sensitive = Sensitive::in_directory(
            pending.directory(),
            chosen.iter().map(|change| &change.path),
        );
        Ok(Self {
            pending,
            chosen,
            content,
            sensitive,
            named: None,
            renames: Vec::new(),
            partial: HashMap::new(),
            marks_conflicts: false,
        })
    }

    pub fn count(&self) -> usize {
        self.chosen.len()
    }

    /// How many files stay pending, in whole or in part, once the chosen changes are applied.
    pub fn count_left(&self) -> usize {
        let all = self.pending.counts();
        let all = (all.added + all.modified + all.deleted) as usize;
        all.saturating_sub(self.chosen.len()) + self.partial.len()
    }

    /// How many of those are applied in part.
    pub fn count_partial(&self) -> usize {
        self.partial.len()
    }

    /// From here on, a rename among the chosen changes is shown, flagged and chosen as one.
    pub fn find_renames(&mut self, state: &State) {
        let scratch = state.root().join("scratch");
        self.renames = renames::find(&self.chosen, &self.content, &scratch);
    }

    /// Sorted by path, with a rename at its new name.
    pub(super) fn items(&self) -> Vec<Item<'_>> {
        let chosen_at = |path| {
            let place = self
                .chosen
                .binary_search_by_key(&path, |change| &change.path);
            Some(&self.chosen[place.ok()?])
        };
        let mut items = Vec::new();
        let mut renamed = HashSet::new();
        for rename in &self.renames {
            if let (Some(old), Some(new)) = (chosen_at(&rename.from), chosen_at(&rename.to)) {
                renamed.extend([&old.path, &new.path]);
                items.push(Item {
                    old,
                    new,
                    similarity: Some(rename.similarity),
                });
            }
        }
        for change in &self.chosen {
            if !renamed.contains(&change.path) {
                items.push(Item::of(change));
            }
        }
        items.sort_by_key(|item| &item.new.path);
        items
    }

    /// A rename is if either of its names is.
    pub(super) fn is_sensitive(&self, item: Item<'_>) -> bool {
        item.changes()
            .any(|change| self.sensitive.has(change, &self.content))
    }

    /// Keeps the changes at or beneath these absolute paths. Each must have one.
    pub fn narrow_to(&mut self, paths: &[PathBuf]) -> Result<()> {
        let root = self.pending.directory();
        let is_under =
            |change: &Change, path: &Path| root.join(change.path.as_path()).starts_with(path);
        let paths: Vec<_> = paths.iter().map(|path| without_dots(path)).collect();
        if let Some(path) = paths
            .iter()
            .find(|path| !self.chosen.iter().any(|change| is_under(change, path)))
        {
            return Err(Error::new(
                Code::NothingPending,
                format!("no change is pending at `{}`", path.display()),
            )
            .fix(format!(
                "`agentnode diff --stat {}` lists them",
                self.pending.as_typed()
            )));
        }
        self.chosen
            .retain(|change| paths.is_empty() || paths.iter().any(|path| is_under(change, path)));
        self.named = Some(paths);
        Ok(())
    }

    /// Comes before any use of what is stored for these changes.
    pub(super) fn check<'b>(&self, changes: impl IntoIterator<Item = &'b Change>) -> Result<()> {
        let turn = &self.pending.turn;
        for change in changes {
            let checked = change
                .check(&self.content)
                .context(Code::StateFailed, || format!("cannot read turn {turn}"));
            checked.map_err(|error| {
                error.fix(format!(
                    "drop that change with `agentnode discard {turn} -- PATH`"
                ))
            })?;
        }
        Ok(())
    }

    pub fn sensitive_paths(&self) -> Vec<&RelPath> {
        self.chosen
            .iter()
            .filter(|change| self.sensitive.has(change, &self.content))
            .map(|change| &change.path)
            .collect()
    }

    /// Why the sensitive files can't be told from the others, so that all count as sensitive.
    pub fn doubt(&self) -> Option<&str> {
        self.sensitive.doubt.as_deref()
    }

    pub fn skip_sensitive(&mut self) -> Result<()> {
        self.refuse_in_doubt()?;
        let mut skipped = HashSet::new();
        for item in self.items() {
            if self.is_sensitive(item) {
                skipped.extend(item.changes().map(|change| change.path.clone()));
            }
        }
        self.chosen.retain(|change| !skipped.contains(&change.path));
        Ok(())
    }

    pub(super) fn refuse_in_doubt(&self) -> Result<()> {
        let Some(doubt) = self.doubt() else {
            return Ok(());
        };
        let cause = format!(
            "nothing was applied: cannot tell which files your machine would run or obey: {doubt}"
        );
        Err(Error::new(Code::ApplySensitive, cause)
            .fix("mend that; or read all the changes, and add `--apply-sensitive`"))
    }

    pub fn refuse_sensitive(&self) -> Result<()> {
        self.refuse_in_doubt()?;
        let rest = format!(
            "agentnode apply {} --skip-sensitive",
            self.pending.as_typed()
        );
        refuse_sensitive(
            &self.sensitive_paths(),
            &format!("add `--apply-sensitive`; or apply the rest with `{rest}`"),
        )
    }
}

pub(super) fn listed(paths: &[&RelPath]) -> impl Iterator<Item = String> {
    let more = paths
        .len()
        .checked_sub(NAMES_SHOWN)
        .filter(|more| *more > 0)
        .map(|more| format!("and {more} more"));
    paths
        .iter()
        .take(NAMES_SHOWN)
        .map(ToString::to_string)
        .chain(more)
}

/// The first few, on one line.
pub(super) fn some_names(names: &[impl ToString]) -> String {
    let shown: Vec<_> = names
        .iter()
        .take(NAMES_ON_A_LINE)
        .map(ToString::to_string)
        .collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

pub(super) fn refuse_sensitive(paths: &[&RelPath], then: &str) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let cause = format!(
        "nothing was applied: your machine would run or obey {} by itself",
        text::count(paths.len(), "changed file")
    );
    Err(Error::new(Code::ApplySensitive, cause)
        .details(listed(paths))
        .fix(format!("read them, and {then}")))
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            _ = plain.pop()
        } else {
            plain.push(part)
        }
    }
    plain
}
