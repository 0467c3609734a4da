//! The user's files outside the workspace: those that go into a turn by name, and outputs that come out.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ignore::gitignore::Gitignore;

use super::listing::{Listing, Selection, patterns};
use super::path::RelPath;
use super::sensitive::Sensitive;
use super::tree::{Entry, Parent, Tree, entry_in};
use crate::state::secret_files::is_likely_secret;
use crate::text;
use crate::wire::bundle::{self, Member};
use crate::wire::files::FileKind;

const MAX_FILES: u64 = 200_000;

/// Fills a bundle from the host, within a size.
pub struct Packer {
    out: bundle::Writer,
    bytes_left: u64,
    limit: u64,
    pub files: u64,
    /// What stayed out of a directory because it looks like a secret.
    pub likely_secrets: Vec<PathBuf>,
}

impl Packer {
    pub fn new(scratch: &Path, limit: u64) -> io::Result<Self> {
        Ok(Self {
            out: bundle::Writer::new(tempfile::tempfile_in(scratch)?),
            bytes_left: limit,
            limit,
            files: 0,
            likely_secrets: Vec::new(),
        })
    }

    fn add(&mut self, member: &Member, content: impl io::Read) -> io::Result<()> {
        let too_much = || {
            io::Error::other(format!(
                "that is more than 200,000 files, or more than {}",
                text::size(self.limit)
            ))
        };
        if member.size > self.bytes_left || self.files >= MAX_FILES {
            return Err(too_much());
        }
        self.bytes_left -= member.size;
        self.files += 1;
        self.out.add(member, content)
    }

    /// Adds a file, or what is beneath a directory, as `name`. In a directory, likely secrets stay out,
    /// and links are followed only if asked.
    pub fn add_path(
        &mut self,
        source: &Path,
        name: &Path,
        follows_links: bool,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> io::Result<()> {
        let source = &source.canonicalize()?;
        let mut walk = ignore::WalkBuilder::new(source);
        walk.standard_filters(false)
            .follow_links(follows_links)
            .filter_entry(|entry| entry.file_name() != ".git");
        for entry in walk.build() {
            let entry = match entry {
                Err(error)
                    if error
                        .io_error()
                        .is_some_and(|error| error.kind() == io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                Err(ignore::Error::WithDepth { err, .. })
                    if matches!(*err, ignore::Error::Loop { .. }) =>
                {
                    continue;
                }
                Err(error) if is_link_loop(&error) => continue,
                entry => entry.map_err(io::Error::other)?,
            };
            let path = entry.path();
            let metadata = entry.metadata().map_err(io::Error::other)?;
            if metadata.is_dir() || !is_wanted(path) {
                continue;
            }
            if entry.depth() > 0 && is_likely_secret(path) {
                self.likely_secrets.push(path.into());
                continue;
            }
            let name: PathBuf = name
                .iter()
                .chain(path.strip_prefix(source).unwrap_or(path))
                .collect();
            let kind = if metadata.mode() & 0o100 == 0 {
                FileKind::File
            } else {
                FileKind::Executable
            };
            let modified = metadata.mtime().try_into().unwrap_or(0);
            let member = Member {
                name: name.as_os_str().as_bytes().into(),
                kind,
                size: metadata.len(),
                modified,
            };
            if metadata.is_symlink() {
                self.add(
                    &Member {
                        kind: FileKind::Link,
                        ..member
                    },
                    fs::read_link(path)?.as_os_str().as_bytes(),
                )?;
            } else if metadata.is_file() {
                self.add(&member, File::open(path)?)?;
            } else if entry.depth() == 0 {
                return Err(io::Error::other("it is neither a file nor a directory"));
            }
        }
        Ok(())
    }

    /// Adds the workspace's files that match, with no times, so that the bundle's hash is theirs alone.
    /// Returns the patterns that match no file.
    pub fn add_matching(
        &mut self,
        selection: &Selection,
        globs: &[String],
    ) -> io::Result<Vec<String>> {
        let mut unmatched = BTreeMap::new();
        for glob in globs.iter().filter(|glob| !glob.starts_with('!')) {
            unmatched.insert(
                glob.clone(),
                patterns(std::slice::from_ref(glob), &selection.root, false)?,
            );
        }
        let matches = |globs: &Option<Gitignore>, path: &Path| {
            globs
                .iter()
                .any(|glob| glob.matched_path_or_any_parents(path, false).is_ignore())
        };
        let wanted = patterns(globs, &selection.root, false)?;
        self.add_chosen(selection, |path| {
            unmatched.retain(|_, glob| !matches(glob, path));
            matches(&wanted, path)
        })?;
        Ok(unmatched.into_keys().collect())
    }

    /// The same, for the files of the workspace that `is_wanted` takes.
    pub fn add_chosen(
        &mut self,
        selection: &Selection,
        mut is_wanted: impl FnMut(&Path) -> bool,
    ) -> io::Result<()> {
        let tree = Tree::open(&selection.root)?;
        for path in Listing::of(selection)?
            .files
            .iter()
            .filter(|path| is_wanted(path.as_path()))
        {
            let Parent::Open(dir) = tree.parent_of(path)? else {
                continue;
            };
            if let Entry::File(file) = entry_in(&dir, path.name())? {
                let member = Member::undated(path.as_bytes(), file.kind, file.metadata.len());
                self.add(&member, file.content)?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<File> {
        self.out.finish()
    }
}

fn is_link_loop(error: &ignore::Error) -> bool {
    let ignore::Error::WithPath { path, .. } = error else {
        return false;
    };
    path.metadata()
        .is_err_and(|error| error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error()))
}

/// The files of an output that would land in the workspace, where the host would run or obey them.
pub fn sensitive_in_output(
    collected: &File,
    destination: &Path,
    root: &Path,
) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    bundle::each(collected, |member, _| {
        names.push(member.name.clone());
        Ok(())
    })?;
    sensitive_among(&names, destination, root)
}

/// The first part of each name stands for `destination`.
pub(super) fn sensitive_among(
    names: &[Vec<u8>],
    destination: &Path,
    root: &Path,
) -> io::Result<Vec<String>> {
    let real = destination.ancestors().skip(1).find_map(|known| {
        Some(
            known
                .canonicalize()
                .ok()?
                .join(destination.strip_prefix(known).ok()?),
        )
    });
    let Some(inside) = real.as_ref().and_then(|real| real.strip_prefix(root).ok()) else {
        return Ok(Vec::new());
    };
    let mut paths = Vec::new();
    let mut found = Vec::new();
    for name in names {
        let path: PathBuf = inside
            .iter()
            .chain(Path::new(OsStr::from_bytes(name)).iter().skip(1))
            .collect();
        match RelPath::new(path.as_os_str().as_bytes()) {
            Some(path) => paths.push(path),
            None => found.push(path.to_string_lossy().into_owned()),
        }
    }
    let sensitive = Sensitive::in_directory(root, &paths);
    if let Some(doubt) = sensitive.doubt {
        return Err(io::Error::other(doubt));
    }
    found.extend(
        paths
            .iter()
            .filter(|path| sensitive.has_path(path))
            .map(ToString::to_string),
    );
    Ok(found)
}

/// Writes a collected file or directory, as `cp -r` would, and returns where. `None` if it was empty.
///
/// The names are the agent's. So no link is made, nothing is executable, and a directory is always a new one.
pub fn write_output(collected: &File, destination: &Path) -> io::Result<Option<PathBuf>> {
    let mut written: Option<(PathBuf, bool)> = None;
    bundle::each(collected, |member, content| {
        if member.kind == FileKind::Link {
            return Ok(());
        }
        let Some(name) = RelPath::new(member.name.as_slice()) else {
            return Ok(());
        };
        let inner: PathBuf = name.as_path().iter().skip(1).collect();
        let is_directory = inner != Path::new("");
        let path = match &written {
            Some((top, true)) if is_directory => top.join(inner),
            Some(_) => return Err(io::Error::other("it is both a file and a directory")),
            None if is_directory => written
                .insert((new_directory(destination)?, true))
                .0
                .join(inner),
            None => written.insert((destination.to_owned(), false)).0.clone(),
        };
        let dir = Path::new(".").join(&path).with_file_name("");
        fs::create_dir_all(&dir)?;
        let mut file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o666))
            .tempfile_in(dir)?;
        io::copy(content, &mut file)?;
        file.persist(path).map(drop).map_err(io::Error::from)
    })?;
    Ok(written.map(|(path, _)| path))
}

fn new_directory(wanted: &Path) -> io::Result<PathBuf> {
    let numbered =
        (1..1000).map(|number| wanted.with_added_extension(OsStr::new(&number.to_string())));
    let is_free = |path: &PathBuf| {
        path.symlink_metadata().is_err() || path.read_dir().is_ok_and(|mut it| it.next().is_none())
    };
    [wanted.to_owned()]
        .into_iter()
        .chain(numbered)
        .find(is_free)
        .ok_or(io::ErrorKind::AlreadyExists.into())
}
