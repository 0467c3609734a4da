//! Tells which changed files the host would run or obey without being asked.

use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::changes::Change;
use super::git::Repository;
use super::listing::is_protected;
use super::path::RelPath;
use crate::wire::bundle::link_stays_inside;
use crate::wire::files::FileKind;

/// Deep enough for `.claude/skills/NAME`, `.github/workflows/NAME` and their like.
const LINKS_WITHIN: usize = 3;
const MAX_INSTRUCTIONS: u64 = 16 << 20;

pub struct Sensitive {
    names: Gitignore,
    /// The workspace's place in its repository, where `.github` may be the workspace itself.
    prefix: PathBuf,
    /// What this directory's own git settings, and its links under sensitive names, lead to.
    reached: Vec<PathBuf>,
}

impl Sensitive {
    pub fn in_directory(root: &Path) -> Self {
        let mut builder = GitignoreBuilder::new("");
        let _ = builder.case_insensitive(true);
        include_str!("../../policies/sensitive.gitignore").lines().for_each(|line| _ = builder.add_line(None, line));
        let repository = Repository::around(root).ok().flatten();
        let prefix =
            repository.as_ref().and_then(|it| root.strip_prefix(&it.top).ok()).map(PathBuf::from).unwrap_or_default();
        let mut sensitive = Self { names: builder.build().unwrap_or(Gitignore::empty()), prefix, reached: Vec::new() };

        let mut obeyed = repository.as_ref().map(Repository::obeyed_paths).unwrap_or_default();
        let listed = repository.and_then(|repository| repository.files().ok()).unwrap_or_default();
        let listed = listed.into_iter().map(|(path, _)| PathBuf::from(std::ffi::OsString::from_vec(path)));
        let at_top = root.read_dir().into_iter().flatten().flatten().map(|entry| PathBuf::from(entry.file_name()));
        let named = at_top
            .chain(listed)
            .filter(|name| sensitive.is_named(name) || name == Path::new(".github"))
            .map(|name| root.join(name));
        let named: Vec<_> = named.collect();
        obeyed.extend(imported_by(&named));
        let beneath = obeyed.clone().into_iter().chain(named).flat_map(|start| {
            let walk = ignore::WalkBuilder::new(&start).standard_filters(false).max_depth(Some(LINKS_WITHIN)).build();
            walk.flatten().map(ignore::DirEntry::into_path).chain([start])
        });
        obeyed.extend(beneath.filter(|path| path.is_symlink()));
        let inside = |path: &PathBuf| {
            // What doesn't exist yet could be made by the turn.
            let target = path.read_link().map_or(path.clone(), |target| path.with_file_name("").join(target));
            let real = target
                .ancestors()
                .find_map(|known| Some(known.canonicalize().ok()?.join(target.strip_prefix(known).ok()?)))?;
            real.strip_prefix(root).ok().map(PathBuf::from)
        };
        sensitive.reached = obeyed.iter().filter_map(inside).collect();
        sensitive
    }

    fn is_named(&self, path: &Path) -> bool {
        self.names.matched_path_or_any_parents(self.prefix.join(path), false).is_ignore()
    }

    pub fn has_path(&self, path: &RelPath) -> bool {
        // With a HEAD, git may take a directory for a bare repository, and obey its settings.
        path.name() == "HEAD" || self.is_named(path.as_path()) || is_protected(&self.reached, path)
    }

    /// A link counts if it leads out of the workspace or into `.git`, or stands where sensitive files would be.
    pub fn has_link(&self, path: &RelPath, target: &[u8]) -> bool {
        let into_git =
            Path::new(std::ffi::OsStr::from_bytes(target)).iter().any(|part| part.eq_ignore_ascii_case(".git"));
        let shadows = ["workflows", "config"].iter().any(|inner| self.is_named(&path.as_path().join(inner)));
        let is_above_reached = self.reached.iter().any(|reached| reached.starts_with(path.as_path()));
        !link_stays_inside(path.as_bytes(), target) || into_git || shadows || is_above_reached
    }

    pub(super) fn has(&self, change: &Change, content: &File) -> bool {
        let link = change.after.as_ref().filter(|after| after.kind == FileKind::Link);
        self.has_path(&change.path)
            || link.is_some_and(|link| {
                link.content.read(content).map_or(true, |target| self.has_link(&change.path, &target))
            })
    }
}

/// The files that agents' instructions take in with `@PATH`, directly or not.
fn imported_by(files: &[PathBuf]) -> Vec<PathBuf> {
    let (mut unread, mut imported) = (files.to_vec(), std::collections::BTreeSet::new());
    while let Some(file) = unread.pop() {
        let is_small = || file.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_INSTRUCTIONS);
        if !file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("md")) || !is_small() {
            continue;
        }
        let text = std::fs::read(&file).unwrap_or_default();
        for word in String::from_utf8_lossy(&text).split(|it: char| it.is_whitespace() || it == '\u{feff}') {
            let named = word
                .strip_prefix('@')
                .map(|name| file.with_file_name("").join(name.trim_end_matches(['.', ',', ';', ':', ')'])));
            let real = named.and_then(|path| path.canonicalize().ok()).filter(|path| path.is_file());
            unread.extend(real.filter(|path| imported.insert(path.clone())));
        }
    }
    imported.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_count_at_any_depth_and_in_any_case() {
        let dir = tempfile::tempdir().unwrap();
        let sensitive = Sensitive::in_directory(dir.path());
        let has = |path: &str| sensitive.has_path(&RelPath::new(path).unwrap());
        for path in
            [".envrc", "a/.VSCode/tasks.json", ".github/workflows/ci.yml", "sub/claude.md", ".cargo/config.toml"]
        {
            assert!(has(path), "{path}");
        }
        for path in ["src/main.rs", ".github/CODEOWNERS", ".env.example", ".gitignore", "head/a.c", "bin/head"] {
            assert!(!has(path), "{path}");
        }
        let has_link = |path: &str, target: &str| sensitive.has_link(&RelPath::new(path).unwrap(), target.as_bytes());
        assert!(
            has_link("a", "../b")
                && has_link(".github", "x")
                && has_link("a", ".git/hooks")
                && !has_link("a/b", "../c")
        );
    }
}
