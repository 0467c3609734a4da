//! The commits that a branch gets: one for each of the agent's, with the same parents, and one for
//! what it left uncommitted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use super::versions::{Landed, Versions};
use super::work::Work;
use crate::workspace::commits::Commit;
use crate::workspace::path::RelPath;
use crate::workspace::tree_entry::TreeEntry;

#[derive(Clone, PartialEq)]
pub enum Tip {
    Users(String),
    /// A place in [`Plan::commits`].
    New(usize),
}

pub struct NewCommit<'a> {
    pub parents: Vec<Tip>,
    /// From its first parent. `None` deletes a file.
    pub changes: BTreeMap<RelPath, Option<TreeEntry>>,
    pub kind: Kind<'a>,
}

pub enum Kind<'a> {
    Agents(&'a Commit),
    Uncommitted,
    /// It stands for these of the agent's commits, and for what was uncommitted.
    Squashed(Vec<&'a Commit>),
}

pub struct Plan<'a> {
    pub versions: Versions<'a>,
    /// Each comes after its parents.
    pub commits: Vec<NewCommit<'a>>,
    /// The changes that can't be made without the user's uncommitted work.
    pub entangled: BTreeSet<RelPath>,
    /// The files that would be committed without the filter that hid their content.
    pub decrypted: BTreeSet<RelPath>,
    work: &'a Work<'a>,
    /// `None` before the repository's first commit.
    pub onto: Option<Tip>,
    /// What each of the agent's commits became. One that has nothing left stands for its parent.
    landed: HashMap<&'a str, Option<Tip>>,
}

impl<'a> Plan<'a> {
    /// Has the agent's commits, with `onto` in place of the one that the turn started on.
    pub fn new(work: &'a Work<'a>, onto: Option<&str>) -> io::Result<Self> {
        let mut plan = Self {
            versions: Versions::new(work, onto)?,
            commits: Vec::new(),
            entangled: BTreeSet::new(),
            decrypted: BTreeSet::new(),
            work,
            onto: onto.map(|id| Tip::Users(id.into())),
            landed: HashMap::new(),
        };
        for commit in &work.commits {
            let is_behind_head = work.behind_head.contains(&commit.id);
            let mut wanted = Vec::new();
            for change in &commit.changes {
                let landed =
                    plan.versions
                        .of_commit(&change.path, change.after.as_ref(), is_behind_head);
                match landed.map_err(naming(&change.path))? {
                    Landed::Version(version) => wanted.push((change.path.clone(), version)),
                    // The file as the turn left it may still land, and is refused if it can't.
                    Landed::Entangled | Landed::Decrypted if is_behind_head => {}
                    Landed::Decrypted => _ = plan.decrypted.insert(change.path.clone()),
                    Landed::Entangled => _ = plan.entangled.insert(change.path.clone()),
                    Landed::Unreviewed => {}
                }
            }
            let parents = plan.tips_for(&commit.parents);
            let tip = plan.add(parents, wanted, Kind::Agents(commit));
            plan.landed.insert(&commit.id, tip);
        }
        Ok(plan)
    }

    pub fn tip_for(&self, id: &str) -> Option<Tip> {
        match self.landed.get(id) {
            Some(landed) => landed.clone(),
            None if self.work.origin.start.as_deref() == Some(id) => self.onto.clone(),
            None => Some(Tip::Users(id.into())),
        }
    }

    fn tips_for<'i>(&self, ids: impl IntoIterator<Item = &'i String>) -> Vec<Tip> {
        let mut tips = Vec::new();
        for tip in ids.into_iter().filter_map(|id| self.tip_for(id)) {
            if !tips.contains(&tip) {
                tips.push(tip);
            }
        }
        tips
    }

    /// Returns the tip that has all of the turn's work, as `git add -A; git commit` would make it.
    pub fn add_uncommitted(&mut self) -> io::Result<Option<Tip>> {
        let work = self.work;
        let mut parents = self.tips_for(work.head.iter().chain(&work.history.merge_heads));
        if work.head.is_none() {
            parents.extend(self.onto.clone());
        }
        let on_disk = work.on_disk();
        let mut wanted = Vec::new();
        // A file outside a sparse checkout is only in the index.
        for merged in &work.history.merged {
            let is_submodule = merged.after.as_ref().is_some_and(TreeEntry::is_submodule);
            if (is_submodule || !on_disk.contains_key(&merged.path))
                && self
                    .versions
                    .is_inherited(&merged.path, merged.after.as_ref())
            {
                wanted.push((merged.path.clone(), merged.after.clone()));
            }
        }
        for (path, side) in on_disk {
            let committed = self.version_in(parents.first(), path);
            let mut known = committed.into_iter().chain(self.versions.base.get(path));
            if side.is_none() && known.any(TreeEntry::is_submodule) {
                continue;
            }
            match self.versions.of_disk(path, side).map_err(naming(path))? {
                Landed::Version(version) => wanted.push((path.clone(), version)),
                Landed::Decrypted => _ = self.decrypted.insert(path.clone()),
                Landed::Entangled | Landed::Unreviewed => _ = self.entangled.insert(path.clone()),
            }
        }
        Ok(self.add(parents, wanted, Kind::Uncommitted))
    }

    /// Returns one commit that has the files of `tip`.
    pub fn add_squashed(&mut self, tip: Option<&Tip>) -> io::Result<Option<Tip>> {
        let paths = self.work.paths.iter();
        let wanted = paths
            .map(|path| (path.clone(), self.version_in(tip, path).cloned()))
            .collect();
        let mut squashed = Vec::new();
        let mut built_on: Vec<_> = tip.into_iter().collect();
        for place in self.behind(tip) {
            built_on.extend(&self.commits[place].parents);
            if let Kind::Agents(commit) = self.commits[place].kind {
                squashed.push(commit);
            }
        }
        let parents = self.parents_of_squash(built_on)?;
        Ok(self.add(parents, wanted, Kind::Squashed(squashed)))
    }

    /// The user's newest commits that the work was built on. Without a branch that it merged or was
    /// rebased on, that branch's changes would pass for its own.
    fn parents_of_squash<'s>(&'s self, mut built_on: Vec<&'s Tip>) -> io::Result<Vec<Tip>> {
        let mut ids = Vec::new();
        let mut follows_only_from_onto = !self.work.history.has_left_branch;
        built_on.sort_by_key(|tip| Some(*tip) != self.onto.as_ref());
        for tip in built_on {
            if let Tip::Users(id) = tip
                && !ids.contains(&id)
            {
                ids.push(id);
                if let Some(Tip::Users(onto)) = &self.onto {
                    follows_only_from_onto &= self.work.repository.is_ancestor(id, onto)?;
                }
            }
        }
        // After an amend, the user's own commit can stay.
        if follows_only_from_onto {
            return Ok(self.onto.iter().cloned().collect());
        }
        let mut parents = Vec::new();
        for id in &ids {
            let mut is_newest = true;
            for other in ids.iter().filter(|other| *other != id) {
                is_newest &= !self.work.repository.is_ancestor(id, other)?;
            }
            if is_newest {
                parents.push(Tip::Users(id.to_string()));
            }
        }
        Ok(parents)
    }

    /// Whether the commit that the work goes on is among those that lead to `tip`.
    pub fn keeps_history(&self, tip: &Tip) -> bool {
        let parents = self
            .behind([tip])
            .into_iter()
            .flat_map(|place| &self.commits[place].parents);
        !self.work.is_rewritten
            || parents
                .chain([tip])
                .any(|tip| Some(tip) == self.onto.as_ref())
    }

    fn add(
        &mut self,
        parents: Vec<Tip>,
        wanted: Vec<(RelPath, Option<TreeEntry>)>,
        kind: Kind<'a>,
    ) -> Option<Tip> {
        let mut changes: BTreeMap<_, _> = wanted.into_iter().collect();
        changes.retain(|path, version| version.as_ref() != self.version_in(parents.first(), path));
        let was_empty = matches!(kind, Kind::Agents(commit) if commit.changes.is_empty());
        if changes.is_empty() && parents.len() < 2 && !was_empty {
            return parents.into_iter().next();
        }
        self.commits.push(NewCommit {
            parents,
            changes,
            kind,
        });
        Some(Tip::New(self.commits.len() - 1))
    }

    fn version_in<'s>(&'s self, mut tip: Option<&'s Tip>, path: &RelPath) -> Option<&'s TreeEntry> {
        loop {
            match tip? {
                users if Some(users) == self.onto.as_ref() => return self.versions.onto.get(path),
                Tip::Users(id) => return self.versions.others.get(id)?.get(path),
                Tip::New(place) => {
                    let commit = &self.commits[*place];
                    if let Some(version) = commit.changes.get(path) {
                        return version.as_ref();
                    }
                    tip = commit.parents.first();
                }
            }
        }
    }

    /// The places of the new commits that lead to these tips.
    pub fn behind<'t>(&self, tips: impl IntoIterator<Item = &'t Tip>) -> BTreeSet<usize> {
        let mut places = BTreeSet::new();
        let mut unvisited: Vec<_> = tips.into_iter().cloned().collect();
        while let Some(tip) = unvisited.pop() {
            if let Tip::New(place) = tip
                && places.insert(place)
            {
                unvisited.extend(self.commits[place].parents.iter().cloned());
            }
        }
        places
    }
}

fn naming(path: &RelPath) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{path}: {error}"))
}
