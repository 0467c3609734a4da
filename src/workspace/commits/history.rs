//! `history.json`: what a branch needs to know of a turn, beyond its changes and its commits.

use std::collections::BTreeSet;
use std::io::{self, BufReader};

use serde::{Deserialize, Serialize};

use crate::workspace::changes::{HISTORY, Side};
use crate::workspace::path::RelPath;
use crate::workspace::pending::Pending;
use crate::workspace::tree_entry::Difference;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct History {
    pub version: u32,
    /// The files that the commits touch, and that the turn left as it got them. A file that is
    /// neither here nor pending gets no version of the agent's on a branch.
    pub unchanged: Vec<AsSent>,
    /// The pending files that the agent's other branches touch, which keep their versions there
    /// whatever becomes of those changes.
    pub on_other_branches: Vec<AsSent>,
    /// What the user had staged when the turn began.
    pub staged: Vec<Difference>,
    /// Of a merge that the turn left uncommitted: its other parents, its message, and what it staged.
    pub merge_heads: Vec<String>,
    pub merge_message: Option<String>,
    pub merged: Vec<Difference>,
    /// The commit of a cherry-pick that the turn left uncommitted.
    pub picked: Option<String>,
    pub is_rebasing: bool,
    /// Whether the copy ended on another branch than it started on.
    pub has_left_branch: bool,
    /// The files that the copy's git still takes for unresolved.
    pub conflicts: BTreeSet<RelPath>,
}

#[derive(Serialize, Deserialize)]
pub struct AsSent {
    pub path: RelPath,
    /// Its content is stored with the changes'.
    pub sent: Option<Side>,
    /// Whether a commit has a version of it that the user has never had.
    pub has_own_versions: bool,
}

impl Default for History {
    fn default() -> Self {
        Self {
            version: VERSION,
            unchanged: Vec::new(),
            on_other_branches: Vec::new(),
            staged: Vec::new(),
            merge_heads: Vec::new(),
            merge_message: None,
            merged: Vec::new(),
            picked: None,
            is_rebasing: false,
            has_left_branch: false,
            conflicts: BTreeSet::new(),
        }
    }
}

impl History {
    /// Empty for a turn that used no git, or that an earlier release ran.
    pub fn of(pending: &Pending) -> io::Result<Self> {
        let Some(file) = pending.open(HISTORY)? else {
            return Ok(Self::default());
        };
        let history: Self = serde_json::from_reader(BufReader::new(file))
            .map_err(|error| io::Error::other(format!("its {HISTORY} is damaged: {error}")))?;
        if history.version > VERSION {
            return Err(io::Error::other(format!(
                "its {HISTORY} is from a newer agentnode; upgrade"
            )));
        }
        Ok(history)
    }
}
