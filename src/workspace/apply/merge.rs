//! Joins the user's edit of a file with the turn's.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use super::three_way::{self, Markers, Versions};
use crate::state::files::copy_hashing;
use crate::wire::files::FileKind;
use crate::workspace::changes::{Change, Side, Span};
use crate::workspace::lines::text_of;
use crate::workspace::tree::{Entry, Parent, Tree, entry_in};

/// A merge holds all three versions in memory, and an index of their lines.
pub const MAX_TEXT: u64 = 16 << 20;

/// `None` if the two edits of `base` touch the same lines, or a version has too many.
pub fn merge_texts(base: &[u8], ours: &[u8], theirs: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let versions = Versions { base, ours, theirs };
    match three_way::merge(versions, &Markers::default(), &std::env::temp_dir())? {
        Some(merged) if !merged.has_markers => Ok(Some(merged.text)),
        _ => Ok(None),
    }
}

pub struct Merger<'a> {
    /// The user's version and the merged one are added to its end.
    pub content: &'a File,
    pub scratch: &'a Path,
    /// With none, edits that collide are not merged.
    pub markers: Option<Markers>,
}

pub struct Joined {
    /// From the user's version to the merged one.
    pub change: Change,
    pub has_markers: bool,
}

impl Merger<'_> {
    /// `None` if the two can't be joined.
    pub(super) fn merge(&self, tree: &Tree, change: &Change) -> io::Result<Option<Joined>> {
        let base = change.before.as_ref();
        let Some(turns) = &change.after else {
            return Ok(None);
        };
        // Two new files have nothing in common, so they can only be joined with markers.
        if base.is_none() && self.markers.is_none() {
            return Ok(None);
        }
        let mut stored = base.into_iter().chain([turns]);
        if !stored.all(|side| is_mergeable(side.kind, side.content.size)) {
            return Ok(None);
        }
        let Some(users) = self.store_users_version(tree, change)? else {
            return Ok(None);
        };
        let kind = if turns.kind == base.map_or(FileKind::File, |base| base.kind) {
            users.kind
        } else {
            turns.kind
        };
        let is_as_base = |side: &Side| base.is_some_and(|base| base.sha256 == side.sha256);
        let mut has_markers = false;
        let merged = if is_as_base(&users) || users.sha256 == turns.sha256 {
            turns.clone()
        } else if is_as_base(turns) {
            users.clone()
        } else {
            let Some(merged) = self.merge_lines(base, &users, turns)? else {
                return Ok(None);
            };
            has_markers = merged.has_markers;
            append(self.content, kind, merged.text.as_slice())?
        };
        let change = Change {
            path: change.path.clone(),
            before: Some(users),
            after: Some(Side { kind, ..merged }),
        };
        Ok(Some(Joined {
            change,
            has_markers,
        }))
    }

    fn store_users_version(&self, tree: &Tree, change: &Change) -> io::Result<Option<Side>> {
        if let Parent::Open(dir) = tree.parent_of(&change.path)?
            && let Entry::File(file) = entry_in(&dir, change.path.name())?
            && is_mergeable(file.kind, file.metadata.len())
        {
            return append(self.content, file.kind, file.content.take(MAX_TEXT)).map(Some);
        }
        Ok(None)
    }

    fn merge_lines(
        &self,
        base: Option<&Side>,
        users: &Side,
        turns: &Side,
    ) -> io::Result<Option<three_way::Merged>> {
        let (Some(base), Some(ours), Some(theirs)) = (
            text_of(base, self.content)?,
            text_of(Some(users), self.content)?,
            text_of(Some(turns), self.content)?,
        ) else {
            return Ok(None);
        };
        let versions = Versions {
            base: &base,
            ours: &ours,
            theirs: &theirs,
        };
        let markers = self.markers.clone().unwrap_or_default();
        let merged = three_way::merge(versions, &markers, self.scratch)?;
        Ok(merged.filter(|merged| !merged.has_markers || self.markers.is_some()))
    }
}

fn is_mergeable(kind: FileKind, size: u64) -> bool {
    kind != FileKind::Link && size <= MAX_TEXT
}

pub fn append(mut content: &File, kind: FileKind, mut from: impl Read) -> io::Result<Side> {
    let offset = content.seek(io::SeekFrom::End(0))?;
    copy_hashing(&mut from, &mut content).map(|(size, sha256)| Side {
        kind,
        sha256,
        content: Span { offset, size },
    })
}
