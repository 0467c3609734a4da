//! All that is known of a turn's work: its changes, its commits, and how the copy ended.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::Path;

use crate::workspace::changes::{OBJECTS, Side};
use crate::workspace::commits::{Commit, History, Quarantine, ancestors};
use crate::workspace::git::{git, output};
use crate::workspace::path::RelPath;
use crate::workspace::repository::{Origin, Repository};
use crate::workspace::review::Review;
use crate::workspace::tree_entry::{TreeEntry, list_tree, parse_tree};

/// Of one of the user's commits, the files that the turn's work touches.
pub type Files = HashMap<RelPath, TreeEntry>;

pub struct Work<'a> {
    pub review: &'a Review<'a>,
    pub repository: &'a Repository,
    pub scratch: &'a Path,
    pub origin: Origin,
    pub history: History,
    pub quarantine: Quarantine,
    pub commits: Vec<Commit>,
    /// The commit that the copy ended on.
    pub head: Option<String>,
    /// The ids of the agent's commits that lead to that one.
    pub behind_head: HashSet<String>,
    /// Whether that doesn't follow from the one that it started on.
    pub is_rewritten: bool,
    /// Every path at which any of it differs from that one.
    pub paths: BTreeSet<RelPath>,
}

impl<'a> Work<'a> {
    pub fn of(
        review: &'a Review<'a>,
        repository: &'a Repository,
        origin: Origin,
        scratch: &'a Path,
    ) -> io::Result<Self> {
        let pending = review.pending;
        let mut history = History::of(pending)?;
        let quarantine = Quarantine::of(pending.open(OBJECTS)?.as_ref(), repository, scratch)?;
        let mut head = pending.head().map(String::from);
        let heads = head
            .iter()
            .chain(&history.merge_heads)
            .chain(pending.other_branches().values());
        let commits = quarantine.new_commits(&origin, heads)?;
        if origin.has_stand_ins() {
            let is_new = |id: &String| commits.iter().any(|commit| commit.id == *id);
            head = head.filter(is_new);
            history.merge_heads.retain(is_new);
        }

        let mut paths: BTreeSet<_> = review
            .chosen
            .iter()
            .map(|change| change.path.clone())
            .collect();
        paths.extend(history.unchanged.iter().map(|file| file.path.clone()));
        let changes = commits.iter().flat_map(|commit| &commit.changes);
        paths.extend(
            changes
                .chain(&history.merged)
                .map(|change| change.path.clone()),
        );
        let mut is_rewritten = false;
        if let (Some(start), Some(head)) = (&origin.start, &head) {
            paths.extend(
                quarantine
                    .differences(start, head)?
                    .into_iter()
                    .map(|change| change.path),
            );
            is_rewritten = !origin.has_stand_ins() && quarantine.count(start, &[head])? > 0;
        }
        Ok(Self {
            behind_head: ancestors(&commits, head.iter().chain(&history.merge_heads)),
            head: head.or(origin.start.clone()),
            review,
            repository,
            scratch,
            origin,
            history,
            quarantine,
            commits,
            is_rewritten,
            paths,
        })
    }

    /// Each file as the turn left it, where a branch may differ from the agent's last commit.
    pub fn on_disk(&self) -> BTreeMap<&RelPath, Option<&Side>> {
        let unchanged = self
            .history
            .unchanged
            .iter()
            .map(|file| (&file.path, file.sent.as_ref()));
        let changed = self
            .review
            .chosen
            .iter()
            .map(|change| (&change.path, change.after.as_ref()));
        unchanged.chain(changed).collect()
    }

    /// Those that the agent built on or merged, but for the one that it started on.
    pub fn users_commits(&self) -> BTreeSet<&String> {
        let new: HashSet<_> = self.commits.iter().map(|commit| &commit.id).collect();
        let parents = self.commits.iter().flat_map(|commit| &commit.parents);
        let all = parents.chain(&self.head).chain(&self.history.merge_heads);
        all.filter(|id| !new.contains(id) && Some(*id) != self.origin.start.as_ref())
            .collect()
    }

    pub fn files_of(&self, commit: Option<&str>) -> io::Result<Files> {
        let mut files = Files::new();
        let Some(commit) = commit else {
            return Ok(files);
        };
        for (path, version) in
            parse_tree(&output(list_tree(&mut git(&self.repository.dir), commit))?)
        {
            if let Some(path) = RelPath::new(path)
                && self.paths.contains(&path)
            {
                files.insert(path, version);
            }
        }
        Ok(files)
    }
}
