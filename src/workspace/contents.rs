//! The stored list of what was sent into a workspace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};

use super::blob::possible_ids;
use super::changes::{Span, StoredKind};
use super::path::RelPath;
use super::repository::Origin;
use super::tree_entry::Difference;
use crate::wire::files::FileKind;

/// What a container's workspace was given. A session keeps it between turns.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    /// Of the spool.
    pub(super) length: u64,
    /// Sorted by path.
    pub(super) files: Vec<Sent>,
    pub(super) origin: Option<Origin>,
    /// Put there by us and not from the user's directory, and so never a change.
    pub(super) set_aside: HashSet<RelPath>,
    /// The guest's stamps of those files.
    pub(super) delivered: HashSet<u64>,
    /// Where the container differed when its changes were last gathered.
    pub(super) diverged: BTreeSet<RelPath>,
    pub(super) has_own_commits: bool,
    /// Whether the container's `.git` has something that didn't come back, such as a stash.
    pub(super) has_other_branches: bool,
    /// The id of the container's newest stash, when its changes were last gathered.
    #[serde(default)]
    pub(super) stash: Option<String>,
    /// For the files that have a filter. Sorted by path.
    #[serde(default)]
    pub(super) stored_forms: Vec<StoredForms>,
    /// Where the index that was sent differs from HEAD.
    #[serde(default)]
    pub(super) staged: Vec<Difference>,
    /// Those that were sent with a `.git`.
    #[serde(default)]
    pub(super) submodules: Vec<Submodule>,
    /// Of what those were made from. Another release may work out another, which only sends them again.
    #[serde(default)]
    pub(super) git_fingerprint: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Submodule {
    pub path: RelPath,
    /// The commit that its copy started on.
    pub start: Option<String>,
}

impl Submodule {
    pub fn git_dir(&self) -> Vec<u8> {
        [self.path.as_bytes(), b"/.git"].concat()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Sent {
    pub path: RelPath,
    #[serde(with = "StoredKind")]
    pub kind: FileKind,
    pub content: Span,
    /// The guest's stamp of its copy, and ours of the user's file. 0 matches none.
    pub stamp: u64,
    pub seen: u64,
    /// The time that its copy was given.
    #[serde(default)]
    pub modified_seconds: u64,
}

/// What git has stored for a file that has a filter.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredForms {
    pub path: RelPath,
    /// The current version first.
    pub ids: Vec<String>,
}

impl Contents {
    pub(super) fn stored_forms_of(&self, path: &RelPath) -> Option<&StoredForms> {
        let place = self
            .stored_forms
            .binary_search_by(|forms| forms.path.cmp(path))
            .ok()?;
        Some(&self.stored_forms[place])
    }

    /// `None` takes a path out.
    pub(super) fn replace(&mut self, replacements: BTreeMap<RelPath, Option<Sent>>) {
        self.files
            .retain(|sent| !replacements.contains_key(&sent.path));
        self.files.extend(replacements.into_values().flatten());
        self.files.sort_by(|one, other| one.path.cmp(&other.path));
    }

    pub(super) fn position_of(&self, path: &RelPath) -> Option<usize> {
        self.files.binary_search_by(|sent| sent.path.cmp(path)).ok()
    }
}

impl StoredForms {
    pub fn has(&self, content: Span, file: &File) -> io::Result<bool> {
        let Some(model) = self.ids.first() else {
            return Ok(false);
        };
        Ok(possible_ids(model, content, file)?
            .iter()
            .any(|id| self.ids.contains(id)))
    }
}

/// The directories that hold a file of the user's.
pub struct UsersDirs(HashSet<RelPath>);

impl UsersDirs {
    pub fn of(contents: &Contents) -> Self {
        Self(
            contents
                .files
                .iter()
                .flat_map(|sent| sent.path.ancestors())
                .collect(),
        )
    }

    pub fn contains(&self, dir: &RelPath) -> bool {
        self.0.contains(dir)
    }

    pub fn iter(&self) -> impl Iterator<Item = &RelPath> {
        self.0.iter()
    }
}
