//! The user's index, and how their files on disk differ from what it stores, though git calls them
//! unchanged.
//!
//! Filters, line endings, `ident`, encodings, `core.fileMode`, a sparse checkout and
//! `assume-unchanged` all do that.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::outer_rules::OuterRules;
use crate::workspace::git::{git, output, output_given};
use crate::workspace::index::{self, IndexEntry};
use crate::workspace::path::RelPath;
use crate::workspace::repository::Repository;
use crate::workspace::session_branch::SessionBranch;
use crate::workspace::settings::{Settings, attributes};

/// Words of an attributes file that may make a checkout write something other than what is stored.
const CONVERTING_WORDS: [&str; 4] = ["filter", "ident", "working-tree-encoding", "crlf"];
/// Git itself passes over a larger attributes file.
const MAX_ATTRIBUTES: u64 = 100 << 20;

pub struct Checkout {
    pub settings: Settings,
    pub outer_rules: OuterRules,
    /// The entries that the copy's index gets.
    pub index: Vec<IndexEntry>,
    /// The tracked files that the user's git passes through a program.
    filtered: HashSet<Vec<u8>>,
    assumed_unchanged: HashSet<Vec<u8>>,
    has_filters: bool,
    /// Whether a file that the user's git calls unchanged may differ from a fresh checkout of it.
    pub is_converted: bool,
}

impl Checkout {
    /// `files` are those that are sent from the directory `root`.
    pub fn of(
        repository: &Repository,
        settings: Settings,
        session: Option<&SessionBranch>,
        (root, files): (&Path, &BTreeSet<RelPath>),
        scratch: &Path,
    ) -> io::Result<Self> {
        let outer_rules = OuterRules::of(repository, &settings)?;
        let mut all_attributes = [
            outer_rules.attributes.as_slice(),
            &outer_rules.info_attributes,
        ]
        .concat();
        for path in files
            .iter()
            .filter(|path| path.as_bytes().ends_with(b".gitattributes"))
        {
            let file = root.join(path.as_path());
            if file
                .metadata()
                .is_ok_and(|file| file.is_file() && file.len() < MAX_ATTRIBUTES)
            {
                all_attributes.extend(std::fs::read(file)?);
            }
        }
        let mentions =
            |word: &str| memchr::memmem::find(&all_attributes, word.as_bytes()).is_some();

        let mut index = index::of_user(&repository.dir)?;
        if let Some(session) = session {
            index = session.index(&index);
        }
        let assumed = index.iter().filter(|entry| entry.is_assumed_unchanged);
        let mut checkout = Self {
            has_filters: mentions("filter") && settings.has_filters(),
            is_converted: CONVERTING_WORDS.into_iter().any(mentions)
                || settings.autocrlf() != "false"
                || settings.is("core.eol", "crlf")
                || settings.is_off("core.filemode")
                || settings.is_off("core.symlinks")
                || index
                    .iter()
                    .any(|entry| entry.skips_worktree || entry.is_assumed_unchanged),
            assumed_unchanged: assumed.map(|entry| entry.path.clone()).collect(),
            filtered: HashSet::new(),
            settings,
            outer_rules,
            index,
        };
        let paths = checkout.index.iter().map(|entry| entry.path.as_slice());
        checkout.filtered = checkout
            .filters_of(&repository.dir, paths, scratch)?
            .into_keys()
            .collect();
        Ok(checkout)
    }

    /// Those of these paths that the user's git passes through a program, each with its filter.
    pub fn filters_of<'a>(
        &self,
        root: &Path,
        paths: impl Iterator<Item = &'a [u8]>,
        scratch: &Path,
    ) -> io::Result<HashMap<Vec<u8>, String>> {
        if !self.has_filters {
            return Ok(HashMap::new());
        }
        let mut found = attributes(git(root).args(["check-attr", "filter"]), paths, scratch)?;
        found.retain(|attribute| self.settings.runs_filter(&attribute.value));
        Ok(found
            .into_iter()
            .map(|attribute| (attribute.path, attribute.value))
            .collect())
    }

    /// Whether the copy's git would find this file changed, if it ever read it.
    pub fn must_not_be_read(&self, path: &[u8]) -> bool {
        self.filtered.contains(path) || self.assumed_unchanged.contains(path)
    }

    /// The files that differ from their entries in `index`.
    pub fn changed(
        &self,
        repository: &Repository,
        session: Option<&SessionBranch>,
        scratch: &Path,
    ) -> io::Result<HashSet<Vec<u8>>> {
        let mut status = self.settings.git_without_filters(&repository.dir)?;
        status.args(["status", "--porcelain", "-z", "--no-renames", "-uno"]);
        status.args(["--ignore-submodules=all", "--", "."]);
        let prefix = repository.prefix().join("");
        let mut changed = HashSet::new();
        for row in output(&mut status)?.split(|byte| *byte == 0) {
            let [staged, unstaged, b' ', path @ ..] = row else {
                continue;
            };
            let Some(path) = path.strip_prefix(prefix.as_os_str().as_bytes()) else {
                continue;
            };
            // Without its filter, git can't tell whether the content changed.
            let is_edited = *unstaged != b' ' && !self.filtered.contains(path);
            // On a session's branch, nothing is staged.
            if is_edited || (session.is_some() && *staged != b' ') {
                changed.insert(path.to_vec());
            }
        }
        changed.extend(self.changed_under_a_filter(&repository.dir, scratch));
        if let Some(session) = session {
            changed.retain(|path| !session.has(path));
        }
        Ok(changed)
    }

    /// As `git status` does, this runs the user's filter only where the size and the time can't tell.
    fn changed_under_a_filter(&self, root: &Path, scratch: &Path) -> Vec<Vec<u8>> {
        let mut changed = Vec::new();
        let mut in_doubt = Vec::new();
        for entry in self
            .index
            .iter()
            .filter(|entry| self.filtered.contains(&entry.path))
        {
            let Ok(file) = root.join(OsStr::from_bytes(&entry.path)).symlink_metadata() else {
                continue;
            };
            let stat = entry.stat;
            let time = (file.mtime() as u32, file.mtime_nsec() as u32);
            // Git writes a size of 0 where it isn't sure itself.
            if stat.size != 0 && stat.size != file.len() as u32 {
                changed.push(entry.path.clone());
            } else if file.is_file() && (stat.size == 0 || time != (stat.seconds, stat.nanoseconds))
            {
                in_doubt.push(entry);
            }
        }
        if in_doubt.is_empty() {
            return changed;
        }

        let mut paths = Vec::new();
        for entry in &in_doubt {
            let whole = root.join(OsStr::from_bytes(&entry.path));
            paths.extend(crate::workspace::path::quoted(whole.as_os_str().as_bytes()).bytes());
            paths.push(b'\n');
        }
        // If the filter fails, they all count as changed.
        let ids = output_given(
            git(root).args(["hash-object", "--stdin-paths"]),
            &paths,
            scratch,
        )
        .unwrap_or_default();
        let mut ids = ids.split(|byte| *byte == b'\n');
        for entry in in_doubt {
            if ids.next() != Some(entry.version.id.as_bytes()) {
                changed.push(entry.path.clone());
            }
        }
        changed
    }
}
