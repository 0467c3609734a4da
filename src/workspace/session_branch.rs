//! The branch that a session's work landed on, from which the session goes on.
//!
//! The user need not check it out. Where it differs from the user's HEAD, its files are sent in
//! place of theirs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::Path;

use tempfile::TempDir;

use super::git::{git, output, output_given};
use super::index::IndexEntry;
use super::listing::Selection;
use super::path::RelPath;
use super::repository::Repository;
use super::tree_entry::{TreeEntry, list_tree, parse_tree};

pub struct SessionBranch {
    pub name: String,
    pub tip: String,
    /// Its files at and beneath the workspace.
    tree: BTreeMap<Vec<u8>, TreeEntry>,
    /// The paths at which it differs from the user's HEAD.
    differing: BTreeSet<Vec<u8>>,
    /// Holds the branch's files at those paths, in `files`.
    checkout: TempDir,
}

impl SessionBranch {
    /// `None` if the branch is gone, or the user's own HEAD has all of it.
    pub fn of(repository: &Repository, name: &str, scratch: &Path) -> io::Result<Option<Self>> {
        let Some(tip) = repository.tip_of(name)? else {
            return Ok(None);
        };
        let head = repository.head()?;
        if let Some(head) = &head
            && repository.is_ancestor(&tip, head)?
        {
            return Ok(None);
        }
        let files_of = |commit: &str| -> io::Result<BTreeMap<Vec<u8>, TreeEntry>> {
            let listing = output(list_tree(&mut git(&repository.dir), commit))?;
            Ok(parse_tree(&listing)
                .map(|(path, version)| (path.into(), version))
                .collect())
        };
        let tree = files_of(&tip)?;
        let users = match &head {
            Some(head) => files_of(head)?,
            None => BTreeMap::new(),
        };
        let paths = tree.keys().chain(users.keys());
        let branch = Self {
            differing: paths
                .filter(|path| tree.get(*path) != users.get(*path))
                .cloned()
                .collect(),
            checkout: tempfile::tempdir_in(scratch)?,
            name: name.into(),
            tip,
            tree,
        };
        branch.check_out(repository)?;
        Ok(Some(branch))
    }

    pub fn differing_paths(&self) -> BTreeSet<Vec<u8>> {
        self.differing.clone()
    }

    /// With the user's filters and line endings, as `git switch` would write them.
    fn check_out(&self, repository: &Repository) -> io::Result<()> {
        let scratch = self.checkout.path();
        let prefix = repository.prefix().join("");
        let mut entries = Vec::new();
        for (path, version) in self.files() {
            entries.extend(format!("{} {}\t", version.mode, version.id).bytes());
            entries.extend([prefix.as_os_str().as_encoded_bytes(), path, b"\0"].concat());
        }
        let with_own_index = || {
            let mut command = git(&repository.top);
            command.env("GIT_INDEX_FILE", scratch.join("index"));
            command.args([
                "-c",
                "core.splitIndex=false",
                "-c",
                "core.sparseCheckout=false",
            ]);
            command
        };
        output_given(
            with_own_index().args(["update-index", "-z", "--index-info"]),
            &entries,
            scratch,
        )?;
        std::fs::create_dir_all(self.files_dir(repository))?;
        output(
            with_own_index()
                .args(["checkout-index", "--all", "--prefix"])
                .arg(scratch.join("files/")),
        )?;
        Ok(())
    }

    fn files(&self) -> impl Iterator<Item = (&Vec<u8>, &TreeEntry)> {
        let present = self
            .differing
            .iter()
            .filter_map(|path| self.tree.get_key_value(path));
        present.filter(|(_, version)| !version.is_submodule())
    }

    /// Stands for the workspace, for the paths that [`Self::has`].
    pub fn files_dir(&self, repository: &Repository) -> std::path::PathBuf {
        self.checkout.path().join("files").join(repository.prefix())
    }

    /// Whether the file comes from the branch, and not from the user's directory.
    pub fn has(&self, path: &[u8]) -> bool {
        self.differing.contains(path)
    }

    /// Makes the list of the user's files the list of those to send.
    pub fn replace_files(&self, paths: &mut BTreeSet<RelPath>, selection: &Selection) {
        let mut own: BTreeSet<_> = self
            .files()
            .filter_map(|(path, _)| RelPath::new(path.as_slice()))
            .collect();
        own.retain(|path| !selection.excludes(path));
        let directories: HashSet<_> = own.iter().flat_map(RelPath::ancestors).collect();
        paths.retain(|path| {
            let is_in_the_way =
                directories.contains(path) || path.ancestors().any(|dir| own.contains(&dir));
            !self.has(path.as_bytes()) && !is_in_the_way
        });
        paths.extend(own);
    }

    /// The index of a fresh checkout. A file that stays the user's keeps its flags.
    pub fn index(&self, users: &[IndexEntry]) -> Vec<IndexEntry> {
        let users: HashMap<_, _> = users.iter().map(|entry| (&entry.path, entry)).collect();
        let mut entries = Vec::new();
        for (path, version) in &self.tree {
            let mut entry = IndexEntry::new(path.clone(), version.clone(), 0);
            if let Some(users) = users.get(path)
                && !self.has(path)
            {
                entry.skips_worktree = users.skips_worktree;
                entry.is_assumed_unchanged = users.is_assumed_unchanged;
                entry.stat = users.stat;
            }
            entries.push(entry);
        }
        entries
    }
}
