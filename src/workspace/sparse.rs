//! The files that git tracks outside the user's sparse checkout. The copy lacks them, so `diff`
//! can't show a change to one. A merge or a rebase there still moves them between the user's versions.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::process::Stdio;

use super::git::{git, output};
use super::path::RelPath;
use super::repository::Origin;
use super::tree_entry::{RAW_DIFF, TreeEntry, parse_differences};

/// Of the commits that change these files, this many of the newest are read.
const MAX_COMMITS: usize = 1000;
const PATHS_AT_ONCE: usize = 200;

/// Each file with each version that a commit gave it. `None` is a deletion.
pub type PastVersions = HashSet<(RelPath, Option<TreeEntry>)>;

#[derive(Default)]
pub struct Outside {
    files: HashSet<RelPath>,
    directories: HashSet<RelPath>,
}

impl Outside {
    pub fn of(root: &Path) -> io::Result<Self> {
        let mut outside = Self::default();
        let listing = output(git(root).args(["ls-files", "-z", "-t", "--cached"]))?;
        for row in listing.split(|byte| *byte == 0) {
            if let Some(path) = row.strip_prefix(b"S ").and_then(RelPath::new)
                && root.join(path.as_path()).symlink_metadata().is_err()
            {
                outside.directories.extend(path.ancestors());
                outside.files.insert(path);
            }
        }
        Ok(outside)
    }

    /// Whether a new file there would take the place of any.
    pub fn collides_with(&self, path: &RelPath) -> bool {
        self.files.contains(path)
            || self.directories.contains(path)
            || path.ancestors().any(|dir| self.files.contains(&dir))
    }

    /// For those of `paths` that lie outside, in the user's commits that the turn was sent.
    pub fn past_versions<'a>(
        &self,
        root: &Path,
        origin: &Origin,
        paths: impl IntoIterator<Item = &'a RelPath>,
    ) -> io::Result<PastVersions> {
        let mut versions = PastVersions::new();
        if origin.has_stand_ins() || origin.tips.is_empty() {
            return Ok(versions);
        }
        let paths = paths.into_iter().filter(|path| self.files.contains(*path));
        let paths: Vec<_> = paths.map(RelPath::as_path).collect();
        for some in paths.chunks(PATHS_AT_ONCE) {
            let mut list = git(root)
                .args(["--literal-pathspecs", "rev-list", "--full-history"])
                .args(["--ignore-missing", &format!("--max-count={MAX_COMMITS}")])
                .args(origin.tips.iter().chain(&origin.base))
                .arg("--")
                .args(some)
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?;
            let diff = output(
                git(root)
                    .args(["--literal-pathspecs", "diff-tree", "--stdin"])
                    .args(["--root", "-m", "--no-commit-id"])
                    .args(RAW_DIFF)
                    .arg("--")
                    .args(some)
                    .stdin(list.stdout.take().map_or(Stdio::null(), Stdio::from)),
            );
            // If it failed, fewer versions are known, and those files are left out or refused.
            list.wait()?;
            for difference in parse_differences(&diff?).into_iter().flatten() {
                versions.insert((difference.path, difference.after));
            }
        }
        Ok(versions)
    }
}
