//! Makes the `.git` of the copy, and that of each submodule, so that git says there what it says
//! in the user's repository.
//!
//! It is made anew from chosen objects, refs and settings, so no remote address, credential, hook
//! or stash can come along. It trusts the user's repository. Start reading at [`CleanCopy::of`] for
//! what is chosen, and at `writing.rs` for how it is written.

mod checkout;
mod config;
mod history;
mod operation;
mod outer_rules;
mod refs;
mod stand_in;
mod store;
mod writing;

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::io;
use std::path::Path;

use super::listing::{Listing, Selection, is_protected};
use super::path::RelPath;
use super::repository::Repository;
use super::session_branch::SessionBranch;
use super::settings::Settings;
use checkout::Checkout;
use operation::Operation;
use refs::{BRANCHES, Refs};
pub use store::PLACEHOLDER;

/// What one repository's copy will hold.
pub struct CleanCopy<'a> {
    /// `None` for the workspace's own repository, and the path of a submodule.
    pub place: Option<RelPath>,
    repository: Repository,
    selection: &'a Selection,
    session: Option<&'a SessionBranch>,
    checkout: Checkout,
    refs: Refs,
    operation: Operation,
}

/// What a session adds to the copy, once `apply --branch` has landed its work.
#[derive(Clone, Copy)]
pub struct Landed<'a> {
    /// The copy is on this branch, and not on the user's.
    pub current: Option<&'a SessionBranch>,
    pub others: &'a [String],
}

impl<'a> CleanCopy<'a> {
    /// The workspace's own comes first. A plain directory has none.
    pub fn all(
        listing: &Listing,
        selection: &'a Selection,
        landed: Landed<'a>,
        scratch: &Path,
    ) -> io::Result<Vec<Self>> {
        let Some(repository) = listing.repository.clone() else {
            if let Some(typed) = selection.refs.first() {
                return Err(io::Error::other(format!(
                    "`--ref {typed}` needs a git repository"
                )));
            }
            return Ok(Vec::new());
        };
        let source = Source {
            place: None,
            repository,
            settings: listing.settings.clone(),
            landed,
        };
        let mut copies = vec![Self::of(source, selection, &listing.files, scratch)?];
        // A submodule's history could show an excluded file too.
        let mut next = 0;
        while selection.exclude.is_none() && next < copies.len() {
            for source in copies[next].submodules(listing)? {
                copies.push(Self::of(source, selection, &listing.files, scratch)?);
            }
            next += 1;
        }
        Ok(copies)
    }

    fn of(
        source: Source<'a>,
        selection: &'a Selection,
        files: &BTreeSet<RelPath>,
        scratch: &Path,
    ) -> io::Result<Self> {
        let Source {
            place,
            repository,
            settings,
            landed,
        } = source;
        let session = landed.current;
        let mut copy = Self {
            checkout: Checkout::of(
                &repository,
                settings,
                session,
                (&selection.root, files),
                scratch,
            )?,
            refs: Refs::of(&repository, session)?,
            operation: Operation::default(),
            place,
            repository,
            selection,
            session,
        };
        copy.checkout.index.retain(|entry| {
            !RelPath::new(entry.path.as_slice()).is_some_and(|path| selection.excludes(&path))
        });
        if !copy.has_stand_ins() && session.is_none() {
            copy.operation = Operation::of(&copy.repository, scratch)?;
        }

        // Another branch may have an excluded file under another name.
        if selection.exclude.is_none() {
            copy.refs.choose_default_branch(&copy.checkout.settings);
        }
        for name in &copy.operation.branches {
            copy.refs.choose(name);
        }
        for name in landed.others {
            copy.refs.choose(&format!("{BRANCHES}{name}"));
        }
        if copy.place.is_none() {
            for typed in &selection.refs {
                copy.refs.choose_typed(&copy.repository, typed)?;
            }
        }
        if !copy.has_stand_ins() {
            copy.refs.choose_upstreams_and_tags();
        }
        copy.refs.forget_the_rest();
        Ok(copy)
    }

    /// Those that are checked out.
    fn submodules(&self, listing: &Listing) -> io::Result<Vec<Source<'a>>> {
        let entries = self
            .checkout
            .index
            .iter()
            .filter(|entry| entry.version.is_submodule());
        let places: BTreeSet<_> = entries
            .filter_map(|entry| self.in_workspace(&entry.path))
            .collect();
        let mut submodules = Vec::new();
        for place in places {
            let top = self.selection.root.join(place.as_path());
            if !is_protected(&listing.protected, &place)
                && Repository::starts_at(&top)
                && let Some(repository) = Repository::around(&top)?
                && repository.top == top
            {
                submodules.push(Source {
                    place: Some(place),
                    repository,
                    settings: Settings::of(&top)?,
                    landed: Landed {
                        current: None,
                        others: &[],
                    },
                });
            }
        }
        Ok(submodules)
    }

    /// Whether real history would show what the turn doesn't get.
    fn has_stand_ins(&self) -> bool {
        self.selection.exclude.is_some() || self.repository.dir != self.repository.top
    }

    fn in_workspace(&self, path: &[u8]) -> Option<RelPath> {
        match &self.place {
            Some(place) => RelPath::new([place.as_bytes(), b"/", path].concat()),
            None => RelPath::new(path),
        }
    }

    /// Whether the copy's git would find this file changed, if it ever read it.
    pub fn must_not_be_read(&self, path: &RelPath) -> bool {
        let inside = match &self.place {
            Some(place) => path
                .as_bytes()
                .strip_prefix(place.as_bytes())
                .and_then(|rest| rest.strip_prefix(b"/")),
            None => Some(path.as_bytes()),
        };
        inside.is_some_and(|inside| self.checkout.must_not_be_read(inside))
    }

    /// Whether its index holds the times of the files, and so is out of date once one is sent again.
    pub fn has_file_times(&self) -> bool {
        // `git merge --abort` refuses a file whose time isn't the index's.
        self.checkout.is_converted || self.operation.fills_the_index
    }

    /// Adds all that a session's next turn must see a change of.
    pub fn fingerprint(&self, hasher: &mut impl Hasher) {
        (
            &self.place,
            &self.refs,
            &self.operation,
            &self.checkout.outer_rules,
            &self.checkout.settings,
            self.has_file_times(),
        )
            .hash(hasher);
        for entry in &self.checkout.index {
            (
                &entry.path,
                &entry.version,
                entry.stage,
                entry.skips_worktree,
                entry.is_assumed_unchanged,
                entry.is_intent_to_add,
            )
                .hash(hasher);
        }
    }
}

struct Source<'a> {
    place: Option<RelPath>,
    repository: Repository,
    settings: Settings,
    landed: Landed<'a>,
}
