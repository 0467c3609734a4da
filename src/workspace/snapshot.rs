//! What is sent into a turn. A copy stays on the host, to tell later what the turn changed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, Metadata, MetadataExt};

use super::changes::Span;
use super::clean_copy::{Checkout, CleanCopy};
use super::contents::{Contents, Sent, StoredForms};
use super::ignore_rules::IgnoreRules;
use super::listing::{Listing, Selection};
use super::path::RelPath;
use super::tree::{Entry, Opened, Parent, Tree, entry_in};
use crate::error::{Code, Context, Result};
use crate::state::files::sha256_of;
use crate::text;
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileRequest};

const BUFFER: usize = 64 << 10;
const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// A file that changed this recently may change again within the same tick of the clock.
const MAY_CHANGE_UNSEEN_NANOS: i128 = 50_000_000;

pub struct Snapshot {
    pub root: PathBuf,
    pub secrets_kept_out: Vec<RelPath>,
    /// The user's edits that were not sent, since the session has pending changes of its own there.
    pub held_back: Vec<RelPath>,
    pub contents: Contents,
    /// The requests for the guest, contents included.
    pub(super) spool: File,
    /// What the guest doesn't have yet: paths to remove, then the spool from here.
    pub(super) unsent: (Vec<Vec<u8>>, u64),
    /// The places in `contents.files` of the files in that part of the spool.
    pub(super) fresh: Vec<usize>,
    pub(super) rules: IgnoreRules,
    pub(super) protected: Vec<PathBuf>,
}

/// What a session's container already holds.
pub struct Earlier {
    pub spool: File,
    pub contents: Contents,
    /// The paths of its changes that are neither applied nor discarded, if any are.
    pub pending: Option<BTreeSet<RelPath>>,
    /// Any file may have a change that was never gathered, so nothing is sent.
    pub is_unfinished: bool,
}

struct Spool {
    out: BufWriter<File>,
    length: u64,
    limit: u64,
}

impl Snapshot {
    /// `scratch` is a private directory for temporary files.
    pub fn take(
        selection: &Selection,
        scratch: &Path,
        disk_limit: u64,
        earlier: Option<Earlier>,
    ) -> Result<Self> {
        let take = || {
            // It has no name, so a crash leaves nothing.
            let new = || {
                tempfile::tempfile_in(scratch).map(|spool| Earlier {
                    spool,
                    contents: Contents::default(),
                    pending: None,
                    is_unfinished: false,
                })
            };
            Self::try_take(
                selection,
                scratch,
                disk_limit,
                earlier.map_or_else(new, Ok)?,
            )
        };
        take()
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
        earlier: Earlier,
    ) -> io::Result<Self> {
        let listing = Listing::of(selection)?;
        let checkout = listing
            .repository
            .as_ref()
            .map(|repository| Checkout::of(repository, &listing, scratch))
            .transpose()?;
        let Listing {
            files: paths,
            secrets_kept_out,
            rules,
            protected,
            repository,
            excludes,
            ..
        } = listing;
        let Earlier {
            mut spool,
            contents,
            pending,
            is_unfinished,
        } = earlier;
        let root = selection.root.clone();
        let start = contents.length;
        spool.set_len(start)?;
        spool.seek(SeekFrom::End(0))?;
        let mut out = Spool {
            out: BufWriter::with_capacity(BUFFER, spool.try_clone()?),
            length: start,
            limit: start.saturating_add(limit),
        };
        let held_back = Vec::new();
        let unsent = (Vec::new(), start);
        let fresh = Vec::new();
        let mut snapshot = Self {
            root,
            secrets_kept_out,
            held_back,
            contents,
            spool,
            unsent,
            fresh,
            rules,
            protected,
        };
        if !is_unfinished {
            snapshot.add_files(
                &mut out,
                paths,
                pending.clone().unwrap_or_default(),
                checkout.as_ref(),
            )?;
        }

        let Self {
            contents,
            unsent: (removals, _),
            rules,
            spool,
            ..
        } = &mut snapshot;
        // Pending commits lie on the history that the session has.
        let keeps_git = pending.is_some() || is_unfinished || contents.has_other_branches;
        if !keeps_git
            && let (Some(repository), Some(checkout)) = (&repository, &checkout)
            && match &contents.origin {
                Some(origin) => contents.has_own_commits || origin.base != repository.head()?,
                None => true,
            }
        {
            let clean = tempfile::tempdir_in(scratch)?;
            CleanCopy {
                dir: clean.path(),
                repository,
                checkout,
                selection,
            }
            .write(&excludes, contents)?;
            contents.has_own_commits = false;
            if start > 0 {
                removals.push(b".git".to_vec());
            }
            out.add_git(clean.path())?;
        }
        out.out.flush()?;
        contents.length = out.length;
        for sent in contents
            .files
            .iter()
            .filter(|sent| sent.path.name() == ".gitignore" && sent.kind != FileKind::Link)
        {
            let file = selection.root.join(sent.path.as_path());
            super::ignore_rules::check_size(&file, sent.content.size)?;
            rules.add(
                file.parent().unwrap_or(&selection.root),
                &sent.content.read(spool)?,
            );
        }
        Ok(snapshot)
    }

    /// Makes the container's files the user's, except where it has `pending` changes.
    fn add_files(
        &mut self,
        out: &mut Spool,
        paths: BTreeSet<RelPath>,
        pending: BTreeSet<RelPath>,
        checkout: Option<&Checkout>,
    ) -> io::Result<()> {
        let tree = Tree::open(&self.root)?;
        let mut known: HashMap<_, _> = self
            .contents
            .files
            .drain(..)
            .map(|sent| (sent.path.clone(), sent))
            .collect();
        let above_pending: HashSet<_> = pending.iter().flat_map(RelPath::ancestors).collect();
        let is_held = |path: &RelPath| {
            !pending.is_empty()
                && (pending.contains(path)
                    || above_pending.contains(path)
                    || path.ancestors().any(|dir| pending.contains(&dir)))
        };
        // Applied or discarded since: either way, the user's version is now the one.
        let mut reviewed = &self.contents.diverged - &pending;
        let mut all = paths.clone();
        all.extend(known.keys().filter(|path| !paths.contains(path)).cloned());
        let mut open = (None, Parent::Open(tree.root.try_clone()?));
        for path in all {
            let earlier = known.remove(&path);
            let was_reviewed = reviewed.contains(&path);
            let mut add = |mut earlier: Option<Sent>| {
                if open.0 != path.parent() {
                    open = (path.parent(), tree.parent_of(&path)?);
                }
                // Git also lists files that were deleted, or whose directory is now a link.
                let dir = match &open.1 {
                    Parent::Open(dir) if paths.contains(&path) => Some(dir),
                    _ => None,
                };
                if !was_reviewed
                    && let Some(sent) = &mut earlier
                    && let Some(dir) = dir
                    && sent.is_still(dir, &self.spool)?
                {
                    return Ok(earlier);
                }
                let entry = dir.map_or(Ok(Entry::Missing), |dir| entry_in(dir, path.name()))?;
                if is_held(&path) {
                    self.held_back.push(path.clone());
                    return Ok(earlier);
                }
                match entry {
                    Entry::File(file) => {
                        reviewed.remove(&path);
                        self.fresh.push(self.contents.files.len());
                        let kind = file.kind;
                        let seen = seen(&file.metadata);
                        let mut modified = modified_at(&file.metadata);
                        if checkout.is_some_and(|checkout| checkout.must_not_be_read(&path)) {
                            modified = modified.min(trusted_by_git());
                        }
                        let content = out.put(path.as_bytes().into(), *file, modified)?;
                        let modified_seconds = modified / NANOS_PER_SECOND;
                        return Ok(Some(Sent {
                            path: path.clone(),
                            kind,
                            content,
                            stamp: 0,
                            seen,
                            modified_seconds,
                        }));
                    }
                    // A submodule that was never checked out.
                    Entry::Directory if earlier.is_none() => {
                        out.request(&FileRequest::MakeDirectory {
                            path: path.as_bytes().into(),
                        })?
                    }
                    _ => reviewed.extend(earlier.map(|sent| sent.path)),
                }
                Ok::<_, io::Error>(None)
            };
            let sent =
                add(earlier).map_err(|error| io::Error::other(format!("{path}: {error}")))?;
            self.contents.files.extend(sent);
        }
        self.unsent.0 = reviewed
            .iter()
            .map(|path| path.as_bytes().to_vec())
            .collect();
        self.contents.diverged = pending;
        Ok(())
    }

    /// Makes what was spooled last, before anything that refers to it is stored.
    pub fn sync(&self) -> io::Result<()> {
        self.spool.sync_data()
    }

    pub fn files_sent(&self) -> usize {
        self.fresh.len()
    }
}

impl Contents {
    pub(super) fn stored_forms_of(&self, path: &RelPath) -> Option<&StoredForms> {
        let place = self
            .stored_forms
            .binary_search_by(|forms| forms.path.cmp(path))
            .ok()?;
        Some(&self.stored_forms[place])
    }

    pub(super) fn position_of(&self, path: &RelPath) -> Option<usize> {
        self.files.binary_search_by(|sent| sent.path.cmp(path)).ok()
    }
}

impl Sent {
    fn is_still(&mut self, dir: &Dir, spool: &File) -> io::Result<bool> {
        if self.seen != 0
            && dir
                .symlink_metadata(self.path.name())
                .is_ok_and(|metadata| seen(&metadata) == self.seen)
        {
            return Ok(true);
        }
        let Entry::File(mut file) = entry_in(dir, self.path.name())? else {
            return Ok(false);
        };
        let is_same = (file.kind, file.metadata.len()) == (self.kind, self.content.size)
            && sha256_of(&mut file.content)? == sha256_of(&mut self.content.reader(spool))?;
        if is_same {
            self.seen = seen(&file.metadata);
        }
        Ok(is_same)
    }
}

/// In nanoseconds.
fn modified_at(metadata: &Metadata) -> u64 {
    let seconds = u64::try_from(metadata.mtime()).unwrap_or(0);
    seconds
        .saturating_mul(NANOS_PER_SECOND)
        .saturating_add(metadata.mtime_nsec() as u64)
}

/// Git reads a file that is as new as its index, whatever the index says of it. This time is before that.
fn trusted_by_git() -> u64 {
    u64::try_from(jiff::Timestamp::now().as_second() - 2).unwrap_or(0) * NANOS_PER_SECOND
}

fn seen(metadata: &Metadata) -> u64 {
    let changed = i128::from(metadata.ctime()) * 1_000_000_000 + i128::from(metadata.ctime_nsec());
    let tick = if metadata.ctime_nsec() == 0 {
        2_000_000_000
    } else {
        MAY_CHANGE_UNSEEN_NANOS
    };
    if jiff::Timestamp::now().as_nanosecond() - changed < tick {
        return 0;
    }
    let parts = [
        changed as u64,
        metadata.mtime() as u64,
        metadata.ino(),
        metadata.len(),
    ];
    parts.iter().fold(0, |mixed, part| {
        (mixed ^ part)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
    })
}

impl Spool {
    fn request(&mut self, request: &FileRequest) -> io::Result<()> {
        let bytes = request.to_bytes();
        self.length += bytes.len() as u64;
        self.out.write_all(&bytes)
    }

    fn add_git(&mut self, clean: &Path) -> io::Result<()> {
        let tree = Tree::open(clean)?;
        for entry in ignore::WalkBuilder::new(clean)
            .standard_filters(false)
            .build()
        {
            let entry = entry.map_err(io::Error::other)?;
            let name = entry
                .path()
                .strip_prefix(clean)
                .map_err(io::Error::other)?
                .as_os_str();
            let path = [b".git/", name.as_bytes()].concat();
            match entry_in(
                &tree.root,
                if name.is_empty() { ".".as_ref() } else { name },
            )? {
                Entry::File(file) => {
                    let modified = modified_at(&file.metadata);
                    self.put(path, *file, modified)?;
                }
                _ => self.request(&FileRequest::MakeDirectory { path })?,
            }
        }
        Ok(())
    }

    fn put(&mut self, path: Vec<u8>, file: Opened, modified: u64) -> io::Result<Span> {
        let size = file.metadata.len();
        if self.length.saturating_add(size) > self.limit {
            let limit = text::size(self.limit);
            return Err(io::Error::other(format!(
                "the workspace is larger than the turn's `--disk` of {limit}"
            )));
        }
        self.request(&FileRequest::Put {
            path,
            kind: file.kind,
            size,
            modified,
        })?;
        if io::copy(&mut file.content.take(size), &mut self.out)? != size {
            return Err(io::Error::other("it changed while it was being copied"));
        }
        self.length += size;
        Ok(Span {
            offset: self.length - size,
            size,
        })
    }
}
