//! The paths that a turn which is checked may not change.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::changes::Change;
use super::listing::{Selection, matches, patterns};
use super::pending::Pending;
use crate::error::{Code, Context, Result};
use crate::wire::files::FileKind;

impl Pending {
    /// Drops the changes that match these `.gitignore` patterns, and returns what is left and their paths.
    pub fn drop_protected(&self, globs: &[String]) -> Result<(Option<Self>, Vec<String>)> {
        // The user's file system may fold case.
        let protected = patterns(globs, self.directory(), true);
        let Some(protected) = protected.context(Code::Usage, || "`--protect` has a bad pattern")?
        else {
            return Ok((self.reopen()?, Vec::new()));
        };
        let _lock = self.lock()?;
        let is_protected = |change: &Change| {
            let path = change.path.as_path();
            let is_link = change
                .after
                .as_ref()
                .is_some_and(|side| side.kind == FileKind::Link);
            // Through a link, other files would appear at protected paths.
            protected
                .matched_path_or_any_parents(path, is_link)
                .is_ignore()
                || (is_link
                    && globs
                        .iter()
                        .any(|glob| lies_beneath(glob, &change.path.to_string())))
        };
        let (mut dropped, others): (Vec<_>, Vec<_>) =
            self.load()?.0.into_iter().partition(is_protected);

        // A file that is put back needs its directories, and the place of any that replaced it.
        let restored = dropped.iter().filter(|change| change.before.is_some());
        let restored: HashSet<_> = restored.map(|change| change.path.clone()).collect();
        let needed: HashSet<_> = restored.iter().flat_map(|path| path.ancestors()).collect();
        for change in others {
            if needed.contains(&change.path)
                || change.path.ancestors().any(|dir| restored.contains(&dir))
            {
                dropped.push(change);
            }
        }
        if !dropped.is_empty() {
            self.remove_changes(&dropped)?;
        }
        let paths = dropped.iter().map(|change| change.path.to_string());
        Ok((self.reopen()?, paths.collect()))
    }

    fn reopen(&self) -> Result<Option<Self>> {
        let mut again = Self::at(self.dir().into(), &self.turn)?;
        if let Some(again) = &mut again {
            again.patch = self.patch.clone();
        }
        Ok(again)
    }
}

impl Selection {
    /// Those of these patterns that match none of its files.
    pub fn unmatched<'g>(&self, globs: &'g [String]) -> io::Result<Vec<&'g String>> {
        let paths = self.paths()?;
        let mut unmatched = Vec::new();
        for glob in globs.iter().filter(|glob| !glob.starts_with('!')) {
            let pattern = patterns(std::slice::from_ref(glob), &self.root, true)?;
            if !paths
                .iter()
                .any(|path| matches(&pattern, Path::new(OsStr::from_bytes(path))))
            {
                unmatched.push(glob);
            }
        }
        Ok(unmatched)
    }
}

fn lies_beneath(glob: &str, dir: &str) -> bool {
    let glob = glob.trim_start_matches('/').to_lowercase();
    glob.starts_with(&format!("{}/", dir.to_lowercase()))
}
