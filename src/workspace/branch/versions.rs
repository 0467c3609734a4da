//! What each of the turn's versions of a file becomes on a branch.
//!
//! The copy had the files as they are on disk, which may be decrypted, converted, or edited by the
//! user. A branch gets the agent's lines alone, on the file as it is committed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;

use super::blobs::Blobs;
use super::moved_lines::{MovedLines, Privacy};
use super::sent::{self, Sent, SentFiles};
use super::work::{Files, Work};
use crate::workspace::apply::merge::merge_texts;
use crate::workspace::blob::possible_ids;
use crate::workspace::changes::Side;
use crate::workspace::lines::text_of;
use crate::workspace::path::RelPath;
use crate::workspace::sparse::{Outside, PastVersions};
use crate::workspace::tree_entry::{LINK, TreeEntry};

#[derive(Clone, PartialEq)]
pub enum Landed {
    /// `None` if the file is absent.
    Version(Option<TreeEntry>),
    /// The user has not seen it as a change, or has discarded that.
    Unreviewed,
    /// It makes no sense without the user's uncommitted work, or collides with the branch's.
    Entangled,
    /// It has what the user's git stores encrypted, and no filter of its own.
    Decrypted,
}

pub struct Versions<'a> {
    work: &'a Work<'a>,
    pub blobs: Blobs<'a>,
    sent: SentFiles<'a>,
    sent_for_other_branches: SentFiles<'a>,
    /// During a merge or a rebase, this is its work and counts as committed.
    staged: HashMap<&'a RelPath, Option<&'a TreeEntry>>,
    moved_lines: MovedLines<'a>,
    /// The new names of files that had a filter and have none.
    unfiltered: HashSet<&'a RelPath>,
    /// The commit that the turn started on, and the one that its work goes on.
    pub base: Files,
    pub onto: Files,
    /// The user's other commits that the agent built on or merged.
    pub others: HashMap<String, Files>,
    /// Changed by a commit in a way that the branch doesn't get.
    pub left_out: BTreeSet<RelPath>,
    /// The user's own versions of the files that the commits change outside a sparse checkout.
    outside: PastVersions,
}

impl<'a> Versions<'a> {
    /// For a branch that goes on the user's commit `onto`.
    pub fn new(work: &'a Work<'a>, onto: Option<&str>) -> io::Result<Self> {
        let staged = work.history.staged.iter();
        let mut versions = Self {
            work,
            blobs: Blobs::new(work, onto)?,
            sent: sent::for_head(work),
            sent_for_other_branches: sent::for_other_branches(work),
            staged: staged
                .map(|staged| (&staged.path, staged.after.as_ref()))
                .collect(),
            moved_lines: MovedLines::default(),
            unfiltered: HashSet::new(),
            base: work.files_of(work.origin.base.as_deref())?,
            onto: work.files_of(onto)?,
            others: HashMap::new(),
            left_out: BTreeSet::new(),
            outside: PastVersions::new(),
        };
        versions.outside = versions.outside_checkout()?;
        for id in work.users_commits() {
            versions.others.insert(id.clone(), work.files_of(Some(id))?);
        }
        for (source, left) in sent::emptied(work) {
            versions.note_moved_lines(source, left)?;
        }
        for (path, old) in sent::renamed(work, &versions.sent) {
            versions.follow_rename(path, old)?;
        }
        Ok(versions)
    }

    fn outside_checkout(&self) -> io::Result<PastVersions> {
        let changes = self.work.commits.iter().flat_map(|commit| &commit.changes);
        let mut unsent: BTreeSet<_> = changes.map(|change| &change.path).collect();
        unsent.retain(|path| !self.sent.contains_key(path));
        if unsent.is_empty() {
            return Ok(PastVersions::new());
        }
        let root = &self.work.repository.dir;
        Outside::of(root)?.past_versions(root, &self.work.origin, unsent)
    }

    fn note_moved_lines(&mut self, source: Sent<'a>, left: Option<&Side>) -> io::Result<()> {
        let mut committed = None;
        let privacy = if self.blobs.filters.hides(source.path) {
            Privacy::Encrypted
        } else if self.is_conflict(source.path) || self.was_sent_as_committed(source)? {
            return Ok(());
        } else {
            if let Some(version) = self.committed(source.path) {
                committed = self.blobs.text(&version.id)?;
            }
            Privacy::Uncommitted
        };
        let content = &self.work.review.content;
        if let (Some(sent), Some(left)) = (text_of(source.side, content)?, text_of(left, content)?)
        {
            self.moved_lines.add(
                source.path,
                privacy,
                &sent,
                [&left, &committed.unwrap_or_default()],
            );
        }
        Ok(())
    }

    /// The user's uncommitted lines would otherwise reach the branch under the file's new name.
    fn follow_rename(&mut self, path: &'a RelPath, old: Sent<'a>) -> io::Result<()> {
        if old.side.is_none_or(|side| side.content.size == 0) {
            return Ok(());
        }
        if self.blobs.filters.hides(old.path) && !self.blobs.filters.has_filter(path) {
            self.unfiltered.insert(path);
        }
        if !self.onto.contains_key(path)
            && !self.is_conflict(old.path)
            && !self.was_sent_as_committed(old)?
        {
            self.sent.insert(path, old);
        }
        Ok(())
    }

    pub fn of_commit(
        &mut self,
        path: &RelPath,
        version: Option<&TreeEntry>,
        is_behind_head: bool,
    ) -> io::Result<Landed> {
        if version == self.base.get(path) {
            return Ok(self.as_it_is(path));
        }
        if self.is_inherited(path, version) || self.is_past_outside(path, version) {
            return Ok(Landed::Version(version.cloned()));
        }
        let is_submodule = version
            .into_iter()
            .chain(self.base.get(path))
            .any(TreeEntry::is_submodule);
        let mut sent = self.sent.get(path);
        if !is_behind_head {
            sent = self.sent_for_other_branches.get(path).or(sent);
        }
        let mut sent = match sent {
            Some(sent) if !is_submodule => *sent,
            _ => {
                self.left_out.insert(path.clone());
                return Ok(Landed::Unreviewed);
            }
        };
        if sent.side.is_none()
            && let Some(version) = version
            && let Some(old) = self.renamed_to(version)?
        {
            sent = old;
        }
        if !self.is_conflict(path) && self.is_users(sent, version)? {
            if sent.path == path && self.holds_same(sent, version) {
                self.left_out.insert(path.clone());
            }
            return Ok(self.unedited(path, sent, version.map(|version| version.mode.as_str())));
        }
        let Some(version) = version else {
            return self.deleted(path, sent);
        };
        let mut stored = version.clone();
        if version.mode != LINK
            && self.blobs.filters.has_filter(path)
            && !self.is_stored_already(&version.id)?
        {
            stored.id = self.blobs.add_filtered(path, &version.id)?;
        }
        self.edited(path, sent, stored)
    }

    /// `side` is the file as the turn left it.
    pub fn of_disk(&mut self, path: &RelPath, side: Option<&Side>) -> io::Result<Landed> {
        let Some(sent) = self.sent.get(path).copied() else {
            return Ok(Landed::Unreviewed);
        };
        let Some(side) = side else {
            return self.deleted(path, sent);
        };
        let is_unedited =
            sent.side.is_some_and(|sent| sent.sha256 == side.sha256) && !self.is_conflict(path);
        if is_unedited && self.others.is_empty() {
            return Ok(self.unedited(path, sent, Some(side.mode())));
        }
        let stored = TreeEntry::new(side.mode(), &self.blobs.add_file(path, side, true)?);
        if self.is_inherited(path, Some(&stored)) {
            Ok(Landed::Version(Some(stored)))
        } else if is_unedited {
            Ok(self.unedited(path, sent, Some(side.mode())))
        } else {
            self.edited(path, sent, stored)
        }
    }

    fn as_it_is(&self, path: &RelPath) -> Landed {
        Landed::Version(self.onto.get(path).cloned())
    }

    /// Whether it comes from the user's own history, by a merge or a rebase.
    pub fn is_inherited(&self, path: &RelPath, version: Option<&TreeEntry>) -> bool {
        let is_merged = self.work.origin.has_operation && self.staged.get(path) == Some(&version);
        !self.has_moved_on(path)
            && (is_merged || self.others.values().any(|files| files.get(path) == version))
    }

    /// A squash or a rebase carries such a version, with no commit of the user's as its parent.
    pub fn is_past_outside(&self, path: &RelPath, version: Option<&TreeEntry>) -> bool {
        !self.has_moved_on(path) && self.outside.contains(&(path.clone(), version.cloned()))
    }

    /// Whether the branch has another version of the file than the commit that the turn started on.
    pub fn has_moved_on(&self, path: &RelPath) -> bool {
        self.base.get(path) != self.onto.get(path)
    }

    /// Whether a merge or a rebase of the user's left it unresolved, or deleted it.
    fn is_conflict(&self, path: &RelPath) -> bool {
        self.work.origin.has_operation && self.staged.get(path) == Some(&None)
    }

    /// The file without the user's own uncommitted lines.
    fn committed(&self, path: &RelPath) -> Option<&TreeEntry> {
        match self.staged.get(path) {
            Some(staged) if self.work.origin.has_operation && !self.has_moved_on(path) => *staged,
            _ => self.onto.get(path),
        }
    }

    /// Whether a commit only took up the file as the user had it, on disk or staged.
    fn is_users(&self, sent: Sent<'_>, version: Option<&TreeEntry>) -> io::Result<bool> {
        let Some(version) = version else {
            return Ok(sent.side.is_none());
        };
        if self
            .staged
            .get(sent.path)
            .copied()
            .flatten()
            .is_some_and(|staged| staged.id == version.id)
        {
            return Ok(true);
        }
        match sent.side {
            Some(side) => Ok(
                possible_ids(&version.id, side.content, &self.work.review.content)?
                    .contains(&version.id),
            ),
            None => Ok(false),
        }
    }

    /// The file with uncommitted lines that this is, under a name that it had only for a while.
    fn renamed_to(&self, version: &TreeEntry) -> io::Result<Option<Sent<'a>>> {
        for (path, sent) in &self.sent {
            if sent.path != *path && self.is_users(*sent, Some(version))? {
                return Ok(Some(*sent));
            }
        }
        Ok(None)
    }

    /// Whether the agent changed nothing of it, not even its mode.
    fn holds_same(&self, sent: Sent<'_>, version: Option<&TreeEntry>) -> bool {
        version.is_none_or(|version| !self.is_new_mode(sent, &version.mode))
    }

    /// Git may not trust the mode on disk, or the user may have changed it.
    fn is_new_mode(&self, sent: Sent<'_>, mode: &str) -> bool {
        let staged = self.staged.get(sent.path).copied().flatten();
        let mut known = self
            .base
            .get(sent.path)
            .into_iter()
            .chain(staged)
            .map(|version| version.mode.as_str());
        sent.side.map(Side::mode) != Some(mode) && !known.any(|known| known == mode)
    }

    fn mode(&self, sent: Sent<'_>, mode: &str) -> String {
        match self.committed(sent.path) {
            Some(onto) if !self.is_new_mode(sent, mode) => onto.mode.clone(),
            _ => mode.into(),
        }
    }

    /// The agent left its content as the user had it, so it stays as it is committed.
    fn unedited(&self, path: &RelPath, sent: Sent<'_>, mode: Option<&str>) -> Landed {
        let (Some(onto), Some(mode)) = (self.committed(sent.path), mode) else {
            let is_renamed = sent.path != path;
            return if is_renamed {
                Landed::Entangled
            } else {
                self.as_it_is(path)
            };
        };
        Landed::Version(Some(TreeEntry::new(&self.mode(sent, mode), &onto.id)))
    }

    fn deleted(&mut self, path: &RelPath, sent: Sent<'_>) -> io::Result<Landed> {
        let has_moved_on = self.has_moved_on(path) && self.onto.contains_key(path);
        if self.is_conflict(path) || self.is_inherited(path, None) {
            Ok(Landed::Version(None))
        } else if sent.side.is_none() || sent.path != path {
            Ok(self.as_it_is(path))
        } else if has_moved_on && !self.was_sent_as_committed(sent)? {
            Ok(Landed::Entangled)
        } else {
            Ok(Landed::Version(None))
        }
    }

    fn edited(&mut self, path: &RelPath, sent: Sent<'_>, stored: TreeEntry) -> io::Result<Landed> {
        let landed = self.without_users_edits(path, sent, stored)?;
        let Landed::Version(Some(version)) = &landed else {
            return Ok(landed);
        };
        if self.unfiltered.contains(path) && !self.is_stored_already(&version.id)? {
            return Ok(Landed::Decrypted);
        }
        if self.moved_lines.is_empty() {
            return Ok(landed);
        }
        let mut committed = None;
        if let Some(version) = self.committed(sent.path) {
            committed = self.blobs.text(&version.id)?;
        }
        let text = self.blobs.text(&version.id)?.unwrap_or_default();
        let found = self
            .moved_lines
            .found_in(path, &text, &committed.unwrap_or_default());
        Ok(if found.contains(&Privacy::Encrypted) {
            Landed::Decrypted
        } else if found.contains(&Privacy::Uncommitted) {
            Landed::Entangled
        } else {
            landed
        })
    }

    fn without_users_edits(
        &mut self,
        path: &RelPath,
        sent: Sent<'_>,
        stored: TreeEntry,
    ) -> io::Result<Landed> {
        if self.is_conflict(path) || self.onto.get(path) == Some(&stored) {
            return Ok(Landed::Version(Some(stored)));
        }
        let mode = self.mode(sent, &stored.mode);
        let onto = self.committed(sent.path).cloned();
        if self.was_sent_as_committed(sent)?
            || onto.as_ref().is_some_and(|onto| onto.id == stored.id)
        {
            return Ok(Landed::Version(Some(TreeEntry::new(&mode, &stored.id))));
        }
        let Some(side) = sent.side else {
            return Ok(Landed::Entangled);
        };
        // A checkout in the copy may have changed its line endings, and nothing else.
        let had = self.blobs.add_file(sent.path, side, false)?;
        if had == stored.id {
            return Ok(self.unedited(path, sent, Some(&stored.mode)));
        }
        let Some(onto) = onto else {
            return Ok(Landed::Entangled);
        };
        if self.blobs.filters.converts(path)
            || self.blobs.filters.converts(sent.path)
            || [side.mode(), &onto.mode, &stored.mode].contains(&LINK)
        {
            return Ok(Landed::Entangled);
        }

        // The agent's change, from the version that it had to this one, is made to the committed file.
        if let Some(had) = self.blobs.text(&had)?
            && let Some(committed) = self.blobs.text(&onto.id)?
            && let Some(agents) = self.blobs.text(&stored.id)?
            && let Some(merged) = merge_texts(&had, &committed, &agents)?
        {
            let id = self.blobs.add_text(&merged)?;
            return Ok(Landed::Version(Some(TreeEntry { mode, id })));
        }
        Ok(Landed::Entangled)
    }

    fn was_sent_as_committed(&mut self, sent: Sent<'_>) -> io::Result<bool> {
        match (sent.side, self.committed(sent.path).cloned()) {
            (Some(side), Some(onto)) => Ok(self.blobs.add_unconverted(side)? == onto.id
                || self.blobs.add_file(sent.path, side, false)? == onto.id),
            (side, onto) => Ok(side.is_none() && onto.is_none()),
        }
    }

    /// As after `git mv`, which keeps what the filter made.
    fn is_stored_already(&self, id: &str) -> io::Result<bool> {
        Ok(!self
            .work
            .repository
            .objects_among([id].into_iter(), self.work.scratch)?
            .is_empty())
    }
}
