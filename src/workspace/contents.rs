//! The stored list of what was sent into a workspace.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use super::changes::{Span, StoredKind};
use super::path::RelPath;
use super::repository::Origin;
use crate::wire::files::FileKind;

/// What a container's workspace was given. A session keeps it between turns.
#[derive(Default, Serialize, Deserialize)]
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
    /// They exist only in the container's `.git`, so that is not replaced.
    pub(super) has_other_branches: bool,
    /// The id of the container's newest stash, when its changes were last gathered.
    #[serde(default)]
    pub(super) stash: Option<String>,
    /// For the files that have a filter. Sorted by path.
    #[serde(default)]
    pub(super) stored_forms: Vec<StoredForms>,
}

#[derive(Serialize, Deserialize)]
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
#[derive(Serialize, Deserialize)]
pub struct StoredForms {
    pub path: RelPath,
    /// The current version first.
    pub ids: Vec<String>,
}
