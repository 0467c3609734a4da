//! Tells which changed files the host would run or obey without being asked.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::changes::Change;
use super::listing::is_protected;
use super::path::RelPath;
use super::repository::Repository;
use crate::wire::bundle::link_stays_inside;
use crate::wire::files::FileKind;

/// Deep enough for `.claude/skills/NAME`, `.github/workflows/NAME` and their like.
const LINKS_WITHIN: usize = 3;
const MAX_INSTRUCTIONS: u64 = 16 << 20;
/// As many as the kernel follows.
const MAX_LINKS_IN_A_ROW: usize = 40;

pub struct Sensitive {
    names: Gitignore,
    /// The workspace's place in its repository, where `.github` may be the workspace itself.
    prefix: PathBuf,
    /// What this directory's own git settings, and its links under sensitive names, lead to.
    reached: Vec<PathBuf>,
    /// Why that could not be found out. Every path is then sensitive.
    pub doubt: Option<String>,
}

/// For one file beneath `root`.
pub fn is_sensitive(root: &Path, relative: &Path) -> bool {
    RelPath::new(relative.as_os_str().as_bytes())
        .is_none_or(|path| Sensitive::in_directory(root, [&path]).has_path(&path))
}

impl Sensitive {
    /// `changed` has the paths that will be asked about. The repositories that hold them have settings too.
    pub fn in_directory<'a>(root: &Path, changed: impl IntoIterator<Item = &'a RelPath>) -> Self {
        let mut sensitive = Self {
            names: Gitignore::empty(),
            prefix: PathBuf::new(),
            reached: Vec::new(),
            doubt: None,
        };
        if let Err(error) = sensitive.look(root, changed.into_iter()) {
            sensitive.doubt = Some(error.to_string());
        }
        sensitive
    }

    fn look<'a>(
        &mut self,
        root: &Path,
        changed: impl Iterator<Item = &'a RelPath>,
    ) -> io::Result<()> {
        self.names = sensitive_names().map_err(io::Error::other)?;
        let mut obeyed = Vec::new();
        let mut names = Vec::new();
        let Some(entries) = unless_missing(root, root.read_dir())? else {
            return Ok(());
        };
        for entry in entries {
            names.push(PathBuf::from(entry?.file_name()));
        }
        if let Some(repository) = Repository::around(root)? {
            self.prefix = repository.prefix().into();
            obeyed.extend(repository.obeyed_paths()?);
            names.extend(
                repository
                    .files()?
                    .iter()
                    .map(|file| PathBuf::from(OsStr::from_bytes(&file.path))),
            );
        }
        let directories: HashSet<_> = changed.flat_map(RelPath::ancestors).collect();
        for dir in directories.iter().map(|dir| root.join(dir.as_path())) {
            if Repository::starts_at(&dir)
                && let Some(inner) = Repository::around(&dir)?
            {
                obeyed.extend(inner.obeyed_paths()?);
            }
        }

        names.retain(|name| self.is_named(name) || name == Path::new(".github"));
        let named: Vec<_> = names.iter().map(|name| root.join(name)).collect();
        obeyed.extend(imported_by(&named)?);
        let mut links = Vec::new();
        for start in obeyed.iter().chain(&named) {
            links.extend(links_at(start)?);
        }
        for path in obeyed.iter().chain(&links) {
            let places = places_reached_from(path);
            self.reached.extend(
                places
                    .iter()
                    .filter_map(|place| place.strip_prefix(root).ok())
                    .map(PathBuf::from),
            );
        }
        Ok(())
    }

    fn is_named(&self, path: &Path) -> bool {
        self.names
            .matched_path_or_any_parents(self.prefix.join(path), false)
            .is_ignore()
    }

    pub fn has_path(&self, path: &RelPath) -> bool {
        // With a HEAD, git may take a directory for a bare repository, and obey its settings.
        self.doubt.is_some()
            || path.name() == "HEAD"
            || self.is_named(path.as_path())
            || is_protected(&self.reached, path)
    }

    /// A link counts if it leads out of the workspace or into `.git`, or stands where sensitive files would be.
    pub fn has_link(&self, path: &RelPath, target: &[u8]) -> bool {
        let into_git = Path::new(OsStr::from_bytes(target))
            .iter()
            .any(|part| part.eq_ignore_ascii_case(".git"));
        let shadows = ["workflows", "config"]
            .iter()
            .any(|inner| self.is_named(&path.as_path().join(inner)));
        let is_above_reached = self
            .reached
            .iter()
            .any(|reached| reached.starts_with(path.as_path()));
        !link_stays_inside(path.as_bytes(), target) || into_git || shadows || is_above_reached
    }

    pub(super) fn has(&self, change: &Change, content: &File) -> bool {
        let link = change
            .after
            .as_ref()
            .filter(|after| after.kind == FileKind::Link);
        self.has_path(&change.path)
            || link.is_some_and(|link| {
                link.content
                    .read(content)
                    .map_or(true, |target| self.has_link(&change.path, &target))
            })
    }
}

fn sensitive_names() -> Result<Gitignore, ignore::Error> {
    let mut builder = GitignoreBuilder::new("");
    builder.case_insensitive(true)?;
    for line in include_str!("../../policies/sensitive.gitignore").lines() {
        builder.add_line(None, line)?;
    }
    builder.build()
}

/// What isn't there hides nothing. What can't be read may.
fn unless_missing<T>(path: &Path, looked: io::Result<T>) -> io::Result<Option<T>> {
    match looked {
        Ok(found) => Ok(Some(found)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error()) => {
            Ok(None)
        }
        Err(error) => Err(io::Error::other(format!("{}: {error}", path.display()))),
    }
}

/// The links at this path, and a little way beneath it.
fn links_at(start: &Path) -> io::Result<Vec<PathBuf>> {
    let mut links = Vec::new();
    let mut unvisited = vec![(start.to_owned(), 0)];
    while let Some((path, depth)) = unvisited.pop() {
        let is_link = path.is_symlink();
        if depth < LINKS_WITHIN
            && (depth == 0 || !is_link)
            && let Some(entries) = unless_missing(&path, path.read_dir())?
        {
            for entry in entries {
                unvisited.push((entry?.path(), depth + 1));
            }
        }
        if is_link {
            links.push(path);
        }
    }
    Ok(links)
}

/// Where a path really is, and where each link leads on from there: replacing any of them changes what is read.
fn places_reached_from(path: &Path) -> Vec<PathBuf> {
    let mut places = Vec::new();
    let mut next = Some(path.to_owned());
    while places.len() < MAX_LINKS_IN_A_ROW
        && let Some(path) = next.take()
    {
        // What doesn't exist yet could be made by the turn.
        let mut ways = path.ancestors().skip(usize::from(path.is_symlink()));
        places.extend(ways.find_map(|known| {
            Some(
                known
                    .canonicalize()
                    .ok()?
                    .join(path.strip_prefix(known).ok()?),
            )
        }));
        next = path
            .read_link()
            .ok()
            .map(|target| path.with_file_name("").join(target));
    }
    places
}

/// The files that agents' instructions take in with `@PATH`, directly or not.
fn imported_by(files: &[PathBuf]) -> io::Result<BTreeSet<PathBuf>> {
    let mut unread = files.to_vec();
    let mut imported = BTreeSet::new();
    while let Some(file) = unread.pop() {
        if !file
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("md"))
        {
            continue;
        }
        let Some(found) = unless_missing(&file, file.metadata())?.filter(|found| found.is_file())
        else {
            continue;
        };
        if found.len() > MAX_INSTRUCTIONS {
            return Err(io::Error::other(format!(
                "`{}` is larger than 16 MiB",
                file.display()
            )));
        }
        let text = unless_missing(&file, std::fs::read(&file))?.unwrap_or_default();
        for word in String::from_utf8_lossy(&text)
            .split(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
        {
            let Some(name) = word.strip_prefix('@') else {
                continue;
            };
            // Most such words name no file.
            if let Ok(real) = file
                .with_file_name(name.trim_end_matches(['.', ',', ';', ':', ')']))
                .canonicalize()
                && real.is_file()
                && imported.insert(real.clone())
            {
                unread.push(real);
            }
        }
    }
    Ok(imported)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_count_at_any_depth_and_in_any_case() {
        let dir = tempfile::tempdir().unwrap();
        let sensitive = Sensitive::in_directory(dir.path(), []);
        let has = |path: &str| sensitive.has_path(&RelPath::new(path).unwrap());
        for path in [
            ".envrc",
            "a/.VSCode/tasks.json",
            ".github/workflows/ci.yml",
            "sub/claude.md",
            ".cargo/config.toml",
        ] {
            assert!(has(path), "{path}");
        }
        for path in [
            "src/main.rs",
            ".github/CODEOWNERS",
            ".env.example",
            ".gitignore",
            "head/a.c",
            "bin/head",
        ] {
            assert!(!has(path), "{path}");
        }
        let has_link = |path: &str, target: &str| {
            sensitive.has_link(&RelPath::new(path).unwrap(), target.as_bytes())
        };
        assert!(
            has_link("a", "../b")
                && has_link(".github", "x")
                && has_link("a", ".git/hooks")
                && !has_link("a/b", "../c")
        );
    }
}
