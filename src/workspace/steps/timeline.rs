//! Plays a record's deltas again, and makes changes of the files as they stood at any look.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use super::Delta;
use crate::policy::Name;
use crate::state::files::sha256_of;
use crate::workspace::apply::merge::append;
use crate::workspace::changes::{About, Change, Collector, Side};
use crate::workspace::path::RelPath;
use crate::workspace::pending::Pending;
use crate::workspace::review::Review;
use crate::workspace::tree::{Entry, Parent, Tree, entry_in};

/// The moments of a turn's first files, and of its last.
pub(super) const START: usize = 0;
pub(super) const END: usize = usize::MAX;

/// Every version of each file that a turn changed. A moment is the place of a delta, once that is played.
pub struct Timeline<'a> {
    pub(super) turn: &'a Name,
    pub(super) directory: &'a Path,
    pub(super) content: &'a File,
    pub(super) files: BTreeMap<&'a RelPath, Versions<'a>>,
}

pub(super) struct Versions<'a> {
    pub original: Option<&'a Side>,
    /// Each with its moment, in order.
    later: Vec<(usize, Option<&'a Side>)>,
    pub is_masked: bool,
}

/// What restored changes start from.
#[derive(Clone, Copy)]
pub enum Base {
    /// The files that the turn was sent.
    Original,
    /// The files at this moment.
    Moment(usize),
    /// The user's file, where that is one of the versions, as after an apply; and otherwise the original.
    Users,
}

pub struct Restored {
    /// `None` if nothing differs.
    pub pending: Option<Pending>,
    /// The files that are left out, as the record has them only with a secret masked.
    pub masked: Vec<String>,
}

pub(super) fn is_same(one: Option<&Side>, other: Option<&Side>) -> bool {
    one.map(Side::identity) == other.map(Side::identity)
}

impl<'a> Versions<'a> {
    pub fn at(&self, moment: usize) -> Option<&'a Side> {
        match self.later.iter().rfind(|(made, _)| *made <= moment) {
            Some((_, side)) => *side,
            None => self.original,
        }
    }

    /// The one that the user has, or else the original.
    pub fn users(&self, tree: &Tree, path: &RelPath) -> io::Result<Option<&'a Side>> {
        let entry = match tree.parent_of(path)? {
            Parent::Open(dir) => entry_in(&dir, path.name())?,
            Parent::Missing | Parent::Blocked(_) => Entry::Missing,
        };
        let found = match entry {
            Entry::File(mut file) => Some((file.kind, sha256_of(&mut file.content)?)),
            _ => None,
        };
        let found = found.as_ref().map(|(kind, hash)| (*kind, hash.as_str()));
        let mut sides = self.later.iter().map(|(_, side)| *side);
        Ok(sides
            .find(|side| side.map(Side::identity) == found)
            .unwrap_or(self.original))
    }
}

impl<'a> Timeline<'a> {
    pub fn new(
        turn: &'a Name,
        directory: &'a Path,
        content: &'a File,
        deltas: impl IntoIterator<Item = &'a Delta>,
    ) -> Self {
        let mut files = BTreeMap::new();
        for (moment, delta) in deltas.into_iter().enumerate() {
            for change in &delta.changes {
                let versions = files.entry(&change.path).or_insert(Versions {
                    original: change.before.as_ref(),
                    later: Vec::new(),
                    is_masked: false,
                });
                versions.later.push((moment, change.after.as_ref()));
                versions.is_masked |= delta.masked.contains(&change.path);
            }
        }
        Self {
            turn,
            directory,
            content,
            files,
        }
    }

    /// Those that differ between the turn's start and its end.
    pub fn own_paths(&self) -> impl Iterator<Item = &'a RelPath> {
        let files = self.files.iter();
        files
            .filter(|(_, versions)| !is_same(versions.at(START), versions.at(END)))
            .map(|(path, _)| *path)
    }

    /// The changes last as long as `scratch`. `typed` names them on a command line.
    pub fn restore(
        &self,
        moment: usize,
        base: Base,
        keeps_masked: bool,
        typed: &str,
        prompt: Option<String>,
        scratch: &Path,
    ) -> io::Result<Restored> {
        let mut changes = Collector::new(scratch)?;
        let mut masked = Vec::new();
        let users = match base {
            Base::Users => Some(Tree::open(self.directory)?),
            Base::Original | Base::Moment(_) => None,
        };
        for (path, versions) in &self.files {
            let before = match (base, &users) {
                (Base::Moment(earlier), _) => versions.at(earlier),
                (_, Some(users)) => versions.users(users, path)?,
                _ => versions.original,
            };
            let after = versions.at(moment);
            if is_same(before, after) {
                continue;
            }
            if versions.is_masked && !keeps_masked {
                masked.push(path.to_string());
                continue;
            }
            self.collect(path, [before, after], &mut changes)?;
        }
        let place = scratch.join("changes");
        let about = About {
            prompt,
            ..About::default()
        };
        changes.finish(&place, self.directory, about)?;
        let mut pending = Pending::at(place, self.turn).map_err(io::Error::other)?;
        if let Some(pending) = &mut pending {
            pending.patch = Some(typed.into());
        }
        Ok(Restored { pending, masked })
    }

    pub(super) fn collect(
        &self,
        path: &RelPath,
        [before, after]: [Option<&Side>; 2],
        changes: &mut Collector,
    ) -> io::Result<()> {
        let change = Change {
            path: path.clone(),
            before: before.cloned(),
            after: after.cloned(),
        };
        change.check(self.content)?;
        let mut store = |side: &Side| changes.store(side.kind, side.content.reader(self.content));
        let change = Change {
            before: before.map(&mut store).transpose()?,
            after: after.map(&mut store).transpose()?,
            ..change
        };
        changes.push(change);
        Ok(())
    }

    /// Has the turn's own changes start from the step that the user has applied, where there is one.
    pub fn follow_applied_steps(&self, review: &mut Review<'_>) -> io::Result<()> {
        let users = Tree::open(self.directory)?;
        for change in &mut review.chosen {
            let Some(versions) = self.files.get(&change.path) else {
                continue;
            };
            if versions.later.len() < 2 || versions.is_masked {
                continue;
            }
            let found = versions.users(&users, &change.path)?;
            if !is_same(found, versions.original) && !is_same(found, change.after.as_ref()) {
                let copy = |side: &Side| {
                    append(
                        &review.content,
                        side.kind,
                        side.content.reader(self.content),
                    )
                };
                change.before = found.map(copy).transpose()?;
            }
        }
        Ok(())
    }
}
