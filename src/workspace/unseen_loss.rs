//! Refuses changes that would cost the user something which they don't seem to touch: work that the turn stashed
//! or committed on another branch, and files outside a sparse checkout.

use std::collections::{HashMap, HashSet};
use std::io;

use super::blob::possible_ids;
use super::changes::Change;
use super::commits::History;
use super::git::{git, line, output};
use super::lines::{lines, text_of};
use super::path::RelPath;
use super::repository::Repository;
use super::review::{Review, listed};
use super::sparse::{Outside, PastVersions};
use super::tree_entry::TreeEntry;
use crate::error::{Code, Context, Error, Result};
use crate::text;

const MAX_TEXT: u64 = 16 << 20;

impl Review<'_> {
    /// The stash doesn't come back, so what the turn put there would be gone for good.
    pub(super) fn refuse_stashed_work(&self, due: &[Change]) -> Result<()> {
        let turn = &self.pending.turn;
        if self.named.is_none() && self.pending.has_new_stash() {
            let cause = "nothing was applied: the turn left a stash, which may hold your own uncommitted work";
            return Err(Error::new(Code::ApplyConflict, cause).fix(format!(
                "read `agentnode diff {turn}`, and then run `agentnode apply {turn}`"
            )));
        }
        if !self.pending.has_stash() && self.pending.other_branches().is_empty() {
            return Ok(());
        }
        let step = || "cannot tell whether the changes take back your uncommitted work";
        let lost = self.taken_back(due).context(Code::ApplyFailed, step)?;
        if lost.is_empty() {
            return Ok(());
        }
        let files = text::count(lost.len(), "file");
        let left = if self.pending.has_stash() {
            "a stash"
        } else {
            "another branch"
        };
        let cause = format!(
            "nothing was applied: the turn left {left}, and your uncommitted work in {files} would be lost"
        );
        Err(Error::new(Code::ApplyConflict, cause).details(listed(&lost)).fix(format!(
            "keep your work with `agentnode discard {turn} -- PATH...`, and apply the rest; or give it up by naming each file: `agentnode apply {turn} -- PATH...`"
        )))
    }

    fn taken_back<'a>(&self, due: &'a [Change]) -> io::Result<Vec<&'a RelPath>> {
        let root = self.pending.directory();
        let mut listing = Vec::new();
        if let Some(repository) = Repository::around(root)?
            && let Some(head) = repository.head()?
        {
            listing = output(git(root).args(["ls-tree", "-r", "-z", &head]))?;
        }
        let mut committed = HashMap::new();
        for row in listing.split(|byte| *byte == 0) {
            if let Some(tab) = memchr::memchr(b'\t', row)
                && let Some((_, id)) = str::from_utf8(&row[..tab])
                    .ok()
                    .and_then(|entry| entry.split_once(" blob "))
            {
                committed.insert(&row[tab + 1..], id);
            }
        }
        // A branch comes back without the user's lines.
        let history = History::of(self.pending)?;
        let mut on_branches: HashSet<_> = history
            .on_other_branches
            .iter()
            .map(|file| &file.path)
            .collect();
        if self.pending.began_in_operation() {
            // These are a merge's work, which a branch keeps.
            for staged in &history.staged {
                on_branches.remove(&staged.path);
            }
        }
        let mut lost = Vec::new();
        for change in due {
            if !self.pending.has_stash() && !on_branches.contains(&change.path) {
                continue;
            }
            let is_named = self
                .named
                .as_ref()
                .is_some_and(|named| named.contains(&root.join(change.path.as_path())));
            if !is_named
                && self.takes_back(change, committed.get(change.path.as_bytes()).copied())?
            {
                lost.push(&change.path);
            }
        }
        Ok(lost)
    }

    /// Whether the file differs from the committed one with this id, and the change undoes some of that.
    fn takes_back(&self, change: &Change, id: Option<&str>) -> io::Result<bool> {
        change.check(&self.content)?;
        let Some(before) = &change.before else {
            return Ok(id.is_some());
        };
        let mut committed = Vec::new();
        if let Some(id) = id {
            if possible_ids(id, before.content, &self.content)?
                .iter()
                .any(|possible| possible == id)
            {
                return Ok(false);
            }
            let root = self.pending.directory();
            let size: u64 = line(git(root).args(["cat-file", "-s", id]))?
                .parse()
                .map_err(io::Error::other)?;
            if size > MAX_TEXT {
                return Ok(true);
            }
            committed = output(git(root).args(["cat-file", "blob", id]))?;
        }
        let Some(after) = &change.after else {
            return Ok(true);
        };
        match (
            text_of(Some(before), &self.content)?,
            text_of(Some(after), &self.content)?,
        ) {
            (Some(users), Some(turns)) => Ok(undoes_edit(&committed, &users, &turns)),
            _ => Ok(before.sha256 != after.sha256),
        }
    }

    /// The copy lacked the files outside a sparse checkout, so `diff` shows one in their place as new.
    pub(super) fn refuse_outside_checkout<'a>(
        &self,
        changes: impl Iterator<Item = &'a Change>,
    ) -> Result<()> {
        let added: Vec<_> = changes.filter(|change| change.before.is_none()).collect();
        let step = || "cannot tell which files are outside your sparse checkout";
        let paths = self
            .outside_checkout(added)
            .context(Code::ApplyFailed, step)?;
        if paths.is_empty() {
            return Ok(());
        }
        let files = text::count(paths.len(), "new file");
        let cause = format!(
            "nothing was applied: {files} would replace what git tracks outside your sparse checkout"
        );
        Err(Error::new(Code::ApplyConflict, cause).details(listed(&paths)).fix(format!(
            "leave them out with `agentnode discard {} -- PATH...`; or widen the checkout with `git sparse-checkout add DIR`, and run the turn again",
            self.pending.turn
        )))
    }

    fn outside_checkout<'a>(&self, mut added: Vec<&'a Change>) -> io::Result<Vec<&'a RelPath>> {
        let root = self.pending.directory();
        if added.is_empty() || Repository::around(root)?.is_none() {
            return Ok(Vec::new());
        }
        let outside = Outside::of(root)?;
        added.retain(|change| outside.collides_with(&change.path));
        let mut past = PastVersions::new();
        if let Some(origin) = self.pending.origin() {
            past = outside.past_versions(root, origin, added.iter().map(|change| &change.path))?;
        }
        let mut paths = Vec::new();
        for change in added {
            if !self.is_past_version(change, &past)? {
                paths.push(&change.path);
            }
        }
        Ok(paths)
    }

    /// Git brings such a file into the checkout when a merge has a conflict in it.
    fn is_past_version(&self, change: &Change, past: &PastVersions) -> io::Result<bool> {
        let model = past.iter().find_map(|(_, version)| version.as_ref());
        let (Some(after), Some(model)) = (&change.after, model) else {
            return Ok(false);
        };
        let ids = possible_ids(&model.id, after.content, &self.content)?;
        Ok(ids.iter().any(|id| {
            past.contains(&(change.path.clone(), Some(TreeEntry::new(after.mode(), id))))
        }))
    }
}

/// Whether a line that the user added is gone, or one that they removed is back, or their order is undone.
fn undoes_edit(committed: &[u8], users: &[u8], turns: &[u8]) -> bool {
    let mut counts = HashMap::<&[u8], [usize; 3]>::new();
    for (place, text) in [committed, users, turns].into_iter().enumerate() {
        for line in lines(text) {
            counts.entry(line).or_default()[place] += 1;
        }
    }
    let is_undone = |[committed, users, turns]: [usize; 3]| {
        (users > committed && turns < users) || (users < committed && turns > users)
    };
    let is_reordering = counts
        .values()
        .all(|[committed, users, _]| committed == users);
    (is_reordering && committed != users) || counts.into_values().any(is_undone)
}
