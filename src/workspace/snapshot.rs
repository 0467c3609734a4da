//! What is sent into a turn. A copy stays on the host, to tell later what the turn changed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use tempfile::TempDir;

use super::changes::{Side, Span};
use super::clean_copy::{CleanCopy, Landed};
use super::contents::{Contents, Sent, Submodule};
use super::ignore_rules::{self, IgnoreRules};
use super::kept::{Kept, Survey};
use super::listing::{Listing, Selection};
use super::path::RelPath;
use super::session_branch::SessionBranch;
use super::spool::Spool;
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::error::{Code, Context, Result};
use crate::wire::files::FileKind;

pub struct Snapshot {
    pub root: PathBuf,
    pub secrets_kept_out: Vec<RelPath>,
    /// The user's edits that were not sent, since the session has pending changes of its own there.
    pub held_back: Vec<RelPath>,
    /// What the user should know of the copy.
    pub notices: Vec<String>,
    pub contents: Contents,
    /// For a workspace that may be kept for a later turn.
    pub kept: Option<Kept>,
    /// The requests for the guest, contents included.
    pub(super) spool: File,
    pub(super) unsent: Unsent,
    pub(super) rules: IgnoreRules,
    pub(super) protected: Vec<PathBuf>,
    /// The paths at which the copy follows the session's branch, and not the user's files.
    pub(super) from_branch: BTreeSet<Vec<u8>>,
}

/// What the guest doesn't have yet.
#[derive(Default)]
pub(super) struct Unsent {
    pub removals: Vec<Vec<u8>>,
    /// Where the new part of the spool starts.
    pub start: u64,
    /// The places in `contents.files` of the files in that part.
    pub files: Vec<usize>,
    /// Earlier requests of the spool that are sent again, each with its file's place.
    pub again: Vec<(usize, Span)>,
    /// Each `.git`, by its path in the workspace. No change is worked out against these.
    pub git_dirs: Vec<(Vec<u8>, TempDir)>,
}

/// What a session's container already holds.
pub struct Earlier {
    pub spool: File,
    pub contents: Contents,
    /// The paths of its changes that are neither applied nor discarded, if any are.
    pub pending: Option<BTreeSet<RelPath>>,
    /// Any file may have a change that was never gathered, so nothing is sent.
    pub is_unfinished: bool,
    /// The branch that its work last landed on, and the other branches that it has landed.
    pub branch: Option<String>,
    pub other_branches: Vec<String>,
    /// With this, the container is no session's. It is to get just what a fresh one would.
    pub kept: Option<Kept>,
}

impl Earlier {
    /// For a container that has been given nothing yet.
    pub fn nothing(spool: File) -> Self {
        Self {
            spool,
            contents: Contents::default(),
            pending: None,
            is_unfinished: false,
            branch: None,
            other_branches: Vec::new(),
            kept: None,
        }
    }
}

/// Where each file is read from.
struct Sources<'a> {
    paths: &'a BTreeSet<RelPath>,
    users: Tree,
    branch: Option<(&'a SessionBranch, Tree)>,
    /// Paths come in order, so the last directory is usually the next one too.
    open: Option<(Option<RelPath>, Parent)>,
    from_branch: Parent,
}

impl Sources<'_> {
    /// `None` if the file isn't to be sent. Git also lists files that were deleted, or whose
    /// directory is now a link.
    fn directory_of(&mut self, path: &RelPath) -> io::Result<Option<&Dir>> {
        let parent = match (&self.branch, &mut self.open) {
            (Some((branch, tree)), _) if branch.has(path.as_bytes()) => {
                self.from_branch = tree.parent_of(path)?;
                &self.from_branch
            }
            (_, open) => {
                let last = open.take().filter(|(dir, _)| *dir == path.parent());
                let found = match last {
                    Some(last) => last,
                    None => (path.parent(), self.users.parent_of(path)?),
                };
                &open.insert(found).1
            }
        };
        Ok(match parent {
            Parent::Open(dir) => Some(dir),
            Parent::Missing | Parent::Blocked(_) => None,
        })
    }
}

/// Makes the container's files the user's, except where it has pending changes.
struct Update<'a> {
    snapshot: &'a mut Snapshot,
    out: &'a mut Spool,
    copies: &'a [CleanCopy<'a>],
    pending: &'a BTreeSet<RelPath>,
    above_pending: HashSet<RelPath>,
    /// The container's version must go, as it was applied or discarded, or the user deleted the file.
    outdated: BTreeSet<RelPath>,
}

impl Update<'_> {
    fn is_held(&self, path: &RelPath) -> bool {
        !self.pending.is_empty()
            && (self.pending.contains(path)
                || self.above_pending.contains(path)
                || path.ancestors().any(|dir| self.pending.contains(&dir)))
    }

    fn add(
        &mut self,
        path: &RelPath,
        dir: io::Result<Option<&Dir>>,
        earlier: Option<Sent>,
    ) -> io::Result<()> {
        let sent = dir.and_then(|dir| self.file(path, dir, earlier));
        let sent = sent.map_err(|error| io::Error::other(format!("{path}: {error}")))?;
        self.snapshot.contents.files.extend(sent);
        Ok(())
    }

    /// Returns what the container will have been sent at `path`.
    fn file(
        &mut self,
        path: &RelPath,
        dir: Option<&Dir>,
        mut earlier: Option<Sent>,
    ) -> io::Result<Option<Sent>> {
        if !self.outdated.contains(path)
            && let Some(sent) = &mut earlier
            && let Some(dir) = dir
            && match self.snapshot.kept {
                // A fresh copy would have the file's new time.
                Some(_) => sent.is_untouched(dir),
                None => sent.is_still(dir, &self.snapshot.spool)?,
            }
        {
            return Ok(earlier);
        }
        let entry = match dir {
            Some(dir) => entry_in(dir, path.name())?,
            None => Entry::Missing,
        };
        if self.is_held(path) {
            self.snapshot.held_back.push(path.clone());
            return Ok(earlier);
        }
        match entry {
            Entry::File(file) => {
                self.outdated.remove(path);
                self.snapshot
                    .unsent
                    .files
                    .push(self.snapshot.contents.files.len());
                let must_not_be_read = self.copies.iter().any(|copy| copy.must_not_be_read(path));
                return self.out.add_file(path, *file, must_not_be_read).map(Some);
            }
            // A submodule that was never checked out.
            Entry::Directory if earlier.is_none() => self.out.add_directory(path)?,
            _ => self.outdated.extend(earlier.map(|sent| sent.path)),
        }
        Ok(None)
    }
}

fn fingerprint_of(copies: &[CleanCopy<'_>]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for copy in copies {
        copy.fingerprint(&mut hasher);
    }
    hasher.finish()
}

impl Snapshot {
    /// `scratch` is a private directory for temporary files.
    pub fn take(
        selection: &Selection,
        scratch: &Path,
        disk_limit: u64,
        earlier: Option<Earlier>,
    ) -> Result<Self> {
        Self::try_take(selection, scratch, disk_limit, earlier)
            .context(Code::WorkspaceInvalid, || {
                format!("cannot copy `{}`", selection.root.display())
            })
            .map_err(|error| {
                error.fix(
                    "mend that, `--exclude` what the turn doesn't need, or use `--no-workspace`",
                )
            })
    }

    fn try_take(
        selection: &Selection,
        scratch: &Path,
        limit: u64,
        earlier: Option<Earlier>,
    ) -> io::Result<Self> {
        let mut earlier = match earlier {
            Some(earlier) => earlier,
            // It has no name, so a crash leaves nothing.
            None => Earlier::nothing(tempfile::tempfile_in(scratch)?),
        };
        let mut listing = Listing::of(selection)?;
        let mut contents = std::mem::take(&mut earlier.contents);
        if earlier.kept.is_some() {
            contents.set_aside.clear();
            contents.delivered.clear();
        }
        let mut out = Spool::continuing(&earlier.spool, contents.length, limit)?;
        let mut snapshot = Self {
            root: selection.root.clone(),
            secrets_kept_out: std::mem::take(&mut listing.secrets_kept_out),
            held_back: Vec::new(),
            notices: Vec::new(),
            unsent: Unsent {
                start: contents.length,
                ..Unsent::default()
            },
            contents,
            kept: earlier.kept.take(),
            spool: earlier.spool.try_clone()?,
            rules: std::mem::replace(&mut listing.rules, IgnoreRules::new(&selection.root)),
            protected: listing.protected.clone(),
            from_branch: BTreeSet::new(),
        };
        if !earlier.is_unfinished {
            snapshot.bring_up_to_date(&mut out, selection, listing, &earlier, scratch)?;
        }
        snapshot.contents.length = out.finish()?;
        snapshot.add_ignore_files()?;
        Ok(snapshot)
    }

    fn bring_up_to_date(
        &mut self,
        out: &mut Spool,
        selection: &Selection,
        mut listing: Listing,
        earlier: &Earlier,
        scratch: &Path,
    ) -> io::Result<()> {
        let mut branch = None;
        let mut branch_files = None;
        if let (Some(repository), Some(name)) = (&listing.repository, &earlier.branch) {
            branch = SessionBranch::of(repository, name, scratch)?;
            if let Some(branch) = &branch {
                self.notices
                    .push(format!("the session goes on from the branch {name}"));
                branch_files = Some((branch, Tree::open(&branch.files_dir(repository))?));
                self.from_branch = branch.differing_paths();
                branch.replace_files(&mut listing.files, selection);
            }
        }
        let landed = Landed {
            current: branch.as_ref(),
            others: &earlier.other_branches,
        };
        let copies = CleanCopy::all(&listing, selection, landed, scratch)?;
        let was_worked_in = self.contents.has_own_commits || !self.contents.diverged.is_empty();
        let sources = Sources {
            paths: &listing.files,
            users: Tree::open(&self.root)?,
            branch: branch_files,
            open: None,
            from_branch: Parent::Missing,
        };
        self.add_files(
            out,
            sources,
            earlier.pending.clone().unwrap_or_default(),
            &copies,
        )?;

        if self.kept.is_some() {
            return self.update_kept_git(out, &copies, scratch);
        }
        // Pending commits lie on the history that the container has, and a stash exists only there.
        let keeps_stash = self.contents.has_other_branches && earlier.branch.is_none();
        if earlier.pending.is_some() || keeps_stash || copies.is_empty() {
            return Ok(());
        }
        let fingerprint = Some(fingerprint_of(&copies));
        let has_old_times =
            !self.unsent.files.is_empty() && copies.iter().any(CleanCopy::has_file_times);
        if was_worked_in || has_old_times || self.contents.git_fingerprint != fingerprint {
            self.add_git(out, &copies, scratch)?;
            self.contents.git_fingerprint = fingerprint;
        }
        Ok(())
    }

    /// The host has each `.git` as it was made, so one is made anew only if the user's has changed.
    fn update_kept_git(
        &mut self,
        out: &mut Spool,
        copies: &[CleanCopy<'_>],
        scratch: &Path,
    ) -> io::Result<()> {
        let fingerprint = Some(fingerprint_of(copies));
        let Some(mut kept) = self.kept.take() else {
            return Ok(());
        };
        if self.contents.git_fingerprint == fingerprint {
            self.notices.clone_from(&kept.git_notices);
            for (number, copy) in copies
                .iter()
                .enumerate()
                .filter(|(_, copy)| copy.has_file_times())
            {
                copy.write_index(&kept.git_dir(number), &self.contents)?;
                kept.forget_index(number);
            }
        } else {
            kept.forget_git()?;
            self.contents.origin = None;
            self.contents.staged.clear();
            self.add_git(out, copies, scratch)?;
            self.contents.git_fingerprint = fingerprint;
            kept.git_notices.clone_from(&self.notices);
            for (place, made) in self.unsent.git_dirs.drain(..) {
                kept.add_git(place, made.path())?;
            }
        }
        self.kept = Some(kept);
        Ok(())
    }

    /// For a kept workspace. What it has is then known from `survey` alone.
    pub fn plan_repairs(&mut self, survey: Survey) {
        if let Some(kept) = &mut self.kept {
            let repairs = kept.repairs(survey, &self.contents, &self.unsent.files);
            self.unsent.removals = repairs.removals;
            self.unsent.again = repairs.resent;
        }
    }

    /// The bytes of the user's files, and those of the spool, which also has their earlier versions.
    pub fn sizes(&self) -> (u64, u64) {
        let files = self.contents.files.iter();
        (
            files.map(|sent| sent.content.size).sum(),
            self.contents.length,
        )
    }

    fn add_files(
        &mut self,
        out: &mut Spool,
        mut sources: Sources<'_>,
        pending: BTreeSet<RelPath>,
        copies: &[CleanCopy<'_>],
    ) -> io::Result<()> {
        let mut known = std::mem::take(&mut self.contents.files)
            .into_iter()
            .peekable();
        let mut update = Update {
            outdated: &self.contents.diverged - &pending,
            above_pending: pending.iter().flat_map(RelPath::ancestors).collect(),
            pending: &pending,
            snapshot: self,
            out,
            copies,
        };
        // Both lists are sorted.
        for path in sources.paths {
            while let Some(gone) = known.next_if(|sent| sent.path < *path) {
                update.add(&gone.path.clone(), Ok(None), Some(gone))?;
            }
            let earlier = known.next_if(|sent| sent.path == *path);
            update.add(path, sources.directory_of(path), earlier)?;
        }
        for gone in known {
            update.add(&gone.path.clone(), Ok(None), Some(gone))?;
        }
        let removals = update
            .outdated
            .iter()
            .map(|path| path.as_bytes().to_vec())
            .collect();
        self.unsent.removals = removals;
        self.contents.diverged = pending;
        Ok(())
    }

    /// Replaces each `.git` that the container has.
    fn add_git(
        &mut self,
        out: &mut Spool,
        copies: &[CleanCopy<'_>],
        scratch: &Path,
    ) -> io::Result<()> {
        if self.contents.origin.is_some() || self.unsent.start > 0 {
            self.unsent.removals.push(b".git".to_vec());
        }
        for submodule in self.contents.submodules.drain(..) {
            self.unsent.removals.push(submodule.git_dir());
        }
        self.contents.stored_forms.clear();
        self.contents.has_own_commits = false;
        self.contents.has_other_branches = false;
        self.contents.stash = None;

        for copy in copies {
            let dir = tempfile::tempdir_in(scratch)?;
            let written = copy.write(dir.path(), &self.contents)?;
            out.count_directory(dir.path())?;
            self.notices.extend(written.notices);
            self.contents.stored_forms.extend(written.stored_forms);
            if let Some(path) = copy.place.clone() {
                let submodule = Submodule {
                    path,
                    start: written.origin.start,
                };
                self.unsent.git_dirs.push((submodule.git_dir(), dir));
                self.contents.submodules.push(submodule);
            } else {
                self.unsent.git_dirs.push((b".git".to_vec(), dir));
                self.contents.origin = Some(written.origin);
                self.contents.staged = written.staged;
            }
        }
        self.contents
            .stored_forms
            .sort_by(|one, other| one.path.cmp(&other.path));
        Ok(())
    }

    /// As they were sent, which in a session may not be as they are now.
    pub(super) fn add_ignore_files(&mut self) -> io::Result<()> {
        for sent in &self.contents.files {
            if sent.path.name() == ".gitignore" && sent.kind != FileKind::Link {
                let file = self.root.join(sent.path.as_path());
                ignore_rules::check_size(&file, sent.content.size)?;
                self.rules.set(
                    file.parent().unwrap_or(&self.root),
                    &sent.content.read(&self.spool)?,
                );
            }
        }
        Ok(())
    }

    /// To gather changes with, while this one stays as it is.
    pub(super) fn duplicate(&self) -> io::Result<Self> {
        Ok(Self {
            root: self.root.clone(),
            secrets_kept_out: Vec::new(),
            held_back: Vec::new(),
            notices: Vec::new(),
            contents: self.contents.clone(),
            kept: None,
            spool: self.spool.try_clone()?,
            unsent: Unsent::default(),
            rules: self.rules.clone(),
            protected: self.protected.clone(),
            from_branch: BTreeSet::new(),
        })
    }

    /// Takes each of these sides, whose content is in `content`, for what the container was sent. Its files stay
    /// as they are.
    pub(super) fn rebase<'a>(
        &mut self,
        sides: impl IntoIterator<Item = (&'a RelPath, Option<&'a Side>)>,
        content: &File,
    ) -> io::Result<()> {
        let mut out = Spool::continuing(&self.spool, self.contents.length, u64::MAX)?;
        let mut replacements = BTreeMap::new();
        for (path, side) in sides {
            let sent = side
                .map(|side| out.add_side(path, side, content))
                .transpose()?;
            replacements.insert(path.clone(), sent);
        }
        self.contents.length = out.finish()?;
        self.contents.replace(replacements);
        Ok(())
    }

    /// Makes what was spooled last, before anything that refers to it is stored.
    pub fn sync(&self) -> io::Result<()> {
        self.spool.sync_data()
    }

    pub fn files_sent(&self) -> usize {
        self.unsent.files.len()
    }
}
