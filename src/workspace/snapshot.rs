//! What is sent into a turn. A copy stays on the host, to tell later what the turn changed.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::MetadataExt;

use super::changes::Span;
use super::ignore_rules::IgnoreRules;
use super::listing::Listing;
use super::path::RelPath;
use super::tree::{Entry, Opened, Parent, Tree, entry_in};
use crate::error::{Code, Context, Result};
use crate::text;
use crate::wire::codec::{Codec, malformed};
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::wire::message::HOME;

const BUFFER: usize = 64 << 10;

pub struct Snapshot {
    pub root: PathBuf,
    pub secrets_kept_out: Vec<RelPath>,
    /// The requests for the guest, contents included. It has no name, so a crash leaves nothing.
    pub(super) spool: File,
    /// Sorted by path, and in the order of the spool.
    pub(super) files: Vec<Sent>,
    pub(super) rules: IgnoreRules,
    pub(super) protected: Vec<PathBuf>,
}

pub(super) struct Sent {
    pub path: RelPath,
    pub kind: FileKind,
    pub content: Span,
    pub stamp: u64,
}

struct Spool {
    out: BufWriter<File>,
    length: u64,
    limit: u64,
}

impl Snapshot {
    /// `scratch` is a private directory for temporary files.
    pub fn take(root: &Path, state: &Path, scratch: &Path, disk_limit: u64) -> Result<Self> {
        Self::try_take(root, state, scratch, disk_limit)
            .context(Code::WorkspaceInvalid, || format!("cannot copy `{}`", root.display()))
            .map_err(|error| {
                error.fix("mend that, add what the turn doesn't need to .gitignore, or use `--no-workspace`")
            })
    }

    fn try_take(root: &Path, state: &Path, scratch: &Path, limit: u64) -> io::Result<Self> {
        let Listing { files: paths, secrets_kept_out, mut rules, protected, repository, excludes } =
            Listing::of(root, state)?;
        let mut spool =
            Spool { out: BufWriter::with_capacity(BUFFER, tempfile::tempfile_in(scratch)?), length: 0, limit };
        let files = spool.add_tree(&Tree::open(root)?, paths, "")?;
        if let Some(repository) = repository {
            let clean = tempfile::tempdir_in(scratch)?;
            repository.write_clean_copy(clean.path(), &excludes)?;
            spool.add_tree(&Tree::open(clean.path())?, all_entries(clean.path())?, ".git/")?;
        }
        let spool = spool.out.into_inner().map_err(io::Error::from)?;
        for sent in files.iter().filter(|sent| sent.path.name() == ".gitignore" && sent.kind != FileKind::Link) {
            let file = root.join(sent.path.as_path());
            rules.add(file.parent().unwrap_or(root), &sent.content.read(&spool)?);
        }
        Ok(Self { root: root.to_owned(), secrets_kept_out, spool, files, rules, protected })
    }
}

fn all_entries(dir: &Path) -> io::Result<Vec<RelPath>> {
    let mut files = Vec::new();
    for entry in ignore::WalkBuilder::new(dir).standard_filters(false).build() {
        let entry = entry.map_err(io::Error::other)?;
        files.extend(entry.path().strip_prefix(dir).ok().and_then(|path| RelPath::new(path.as_os_str().as_bytes())));
    }
    Ok(files)
}

impl Spool {
    fn request(&mut self, request: &FileRequest) -> io::Result<()> {
        let bytes = request.to_bytes();
        self.length += bytes.len() as u64;
        self.out.write_all(&bytes)
    }

    fn add_tree(
        &mut self,
        tree: &Tree,
        paths: impl IntoIterator<Item = RelPath>,
        prefix: &str,
    ) -> io::Result<Vec<Sent>> {
        let mut sent = Vec::new();
        let mut open = (None, Parent::Open(tree.root.try_clone()?));
        for path in paths {
            let mut add = || {
                if open.0 != path.parent() {
                    open = (path.parent(), tree.parent_of(&path)?);
                }
                // Git also lists files that were deleted, or whose directory is now a link.
                let Parent::Open(dir) = &open.1 else { return Ok(None) };
                let name = [prefix.as_bytes(), path.as_bytes()].concat();
                let file = match entry_in(dir, path.name())? {
                    Entry::File(file) => file,
                    // A submodule that was never checked out.
                    Entry::Directory => return self.request(&FileRequest::MakeDirectory { path: name }).map(|()| None),
                    Entry::Missing | Entry::Special => return Ok(None),
                };
                let kind = file.kind;
                self.put(name, *file).map(|content| Some((kind, content)))
            };
            let added = add().map_err(|error| io::Error::other(format!("{prefix}{path}: {error}")))?;
            sent.extend(added.map(|(kind, content)| Sent { path, kind, content, stamp: 0 }));
        }
        Ok(sent)
    }

    fn put(&mut self, path: Vec<u8>, file: Opened) -> io::Result<Span> {
        let size = file.metadata.len();
        if self.length.saturating_add(size) > self.limit {
            let limit = text::size(self.limit);
            return Err(io::Error::other(format!("the workspace is larger than the turn's `--disk` of {limit}")));
        }
        let seconds = u64::try_from(file.metadata.mtime()).unwrap_or(0);
        let modified = seconds.saturating_mul(1_000_000_000).saturating_add(file.metadata.mtime_nsec() as u64);
        self.request(&FileRequest::Put { path, kind: file.kind, size, modified })?;
        if io::copy(&mut file.content.take(size), &mut self.out)? != size {
            return Err(io::Error::other("it changed while it was being copied"));
        }
        self.length += size;
        Ok(Span { offset: self.length - size, size })
    }
}

/// Sends the snapshot, bundles for their directories and files for `HOME`, and waits until the guest has written them.
pub fn send(
    snapshot: Option<&mut Snapshot>,
    deliveries: &[(File, String)],
    home_files: &[(String, Vec<u8>)],
    guest: &mut (impl Read + Write),
) -> io::Result<()> {
    let mut spooled = 0;
    if let Some(Snapshot { spool, .. }) = snapshot.as_deref() {
        let mut spool = BufReader::with_capacity(BUFFER, spool);
        spool.rewind()?;
        spooled = io::copy(&mut spool, guest)?;
    }
    let mut buffered = BufWriter::with_capacity(BUFFER, &mut *guest);
    for (bundle, dir) in deliveries {
        spooled += 8 * super::bundle::deliver(bundle, dir, &mut buffered)?;
    }
    buffered.into_inner()?;
    let now = u64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(0);
    let mut requests = Vec::new();
    for (path, content) in home_files {
        let path = format!("{HOME}/{path}").into_bytes();
        FileRequest::Put { path, kind: FileKind::File, size: content.len() as u64, modified: now }
            .encode(&mut requests);
        requests.extend_from_slice(content);
    }
    FileRequest::Sync.encode(&mut requests);
    guest.write_all(&requests)?;

    // A stamp is shorter than the request for its file.
    let limit = spooled + requests.len() as u64 + 8192;
    match (FileReply::read_from(&mut BufReader::new(guest), limit)?, snapshot) {
        (FileReply::Failed { reason }, _) => Err(io::Error::other(reason)),
        (FileReply::Stamps { .. }, None) => Ok(()),
        (FileReply::Stamps { stamps }, Some(snapshot)) if stamps.len() >= snapshot.files.len() => {
            snapshot.files.iter_mut().zip(stamps).for_each(|(sent, stamp)| sent.stamp = stamp);
            Ok(())
        }
        _ => Err(malformed("a reply out of turn")),
    }
}
