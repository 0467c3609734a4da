//! Reads the user's repository with git, and makes a clean `.git` for the copy.
//!
//! Git runs only in the user's own tree, and in directories of our own making, and with nothing that its settings could
//! make it execute.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::path::RelPath;

/// How many commits of the current branch the copy gets.
const HISTORY: &str = "--max-count=50";
/// Set inside a hook, these would point git at another repository.
const REPOSITORY_VARIABLES: [&str; 7] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_NAMESPACE",
];

/// Where a copy's history comes from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The user's commit, and the one that stands for it in the copy. `None` before the first commit.
    pub base: Option<String>,
    pub start: Option<String>,
    /// The pack of the user's own objects.
    pub pack: Option<String>,
}

pub struct Repository {
    dir: PathBuf,
    pub top: PathBuf,
    pub git_dir: PathBuf,
}

pub(super) fn git(dir: &Path) -> Command {
    let mut git = unguarded_git(dir);
    git.args(["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null"]);
    git
}

/// Only for reading settings, which runs nothing.
fn unguarded_git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(dir).stdin(Stdio::null()).args(["-c", "safe.bareRepository=explicit"]);
    git.envs([
        ("GIT_OPTIONAL_LOCKS", "0"),
        ("GIT_NO_LAZY_FETCH", "1"),
        ("GIT_NO_REPLACE_OBJECTS", "1"),
        ("GIT_ALLOW_PROTOCOL", ""),
    ]);
    for name in REPOSITORY_VARIABLES {
        git.env_remove(name);
    }
    git
}

pub(super) fn output(git: &mut Command) -> io::Result<Vec<u8>> {
    let output = git.output().map_err(|error| io::Error::new(error.kind(), format!("cannot run git: {error}")))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let words = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("git: {}", words.split_whitespace().collect::<Vec<_>>().join(" "))))
}

pub(super) fn line(git: &mut Command) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&output(git)?).trim_end().to_owned())
}

fn path(git: &mut Command) -> io::Result<PathBuf> {
    let bytes = output(git)?;
    Ok(OsStr::from_bytes(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into())
}

impl Repository {
    pub fn starts_at(dir: &Path) -> bool {
        dir.join(".git").is_file() || dir.join(".git/HEAD").exists()
    }

    /// The repository that `dir` is in. One that git can't read is an error, not "no repository":
    /// its ignore rules may be keeping secrets out.
    pub fn around(dir: &Path) -> io::Result<Option<Self>> {
        if !dir.ancestors().any(Self::starts_at) {
            return Ok(None);
        }
        let top = path(git(dir).args(["rev-parse", "--show-toplevel"]))?.canonicalize()?;
        let git_dir = dir.join(path(git(dir).args(["rev-parse", "--git-common-dir"]))?).canonicalize()?;
        Ok(Some(Self { dir: dir.to_owned(), top, git_dir }))
    }

    /// Whether an enclosing repository ignores the directory itself, and so would list nothing in it.
    pub fn ignores_directory(&self) -> bool {
        self.dir != self.top && output(git(&self.dir).args(["check-ignore", "--quiet", "."])).is_ok()
    }

    /// Tracked files, and untracked ones that aren't ignored, each with whether it is tracked.
    pub fn files(&self) -> io::Result<Vec<(Vec<u8>, bool)>> {
        let listing =
            output(git(&self.dir).args(["ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard"]))?;
        let entries = listing.split(|byte| *byte == 0).filter_map(|entry| entry.split_at_checked(2));
        Ok(entries.map(|(tag, path)| (path.to_vec(), tag != b"? ")).collect())
    }

    /// The patterns that apply without being in any `.gitignore`: the user's, then the repository's.
    pub fn excludes(&self) -> io::Result<Vec<u8>> {
        let configured = path(git(&self.dir).args(["config", "--path", "core.excludesFile"])).ok();
        let config_home = crate::state::variable("XDG_CONFIG_HOME").map(PathBuf::from);
        let usual =
            config_home.or_else(|| Some(std::env::home_dir()?.join(".config"))).map(|dir| dir.join("git/ignore"));
        let files = configured.or(usual).into_iter().chain([self.git_dir.join("info/exclude")]);
        let read = files.map(|file| super::ignore_rules::read_file(&self.top.join(file)));
        Ok(read.collect::<io::Result<Vec<_>>>()?.join(&b'\n'))
    }

    pub fn head(&self) -> Option<String> {
        line(git(&self.dir).args(["rev-parse", "--verify", "--quiet", "HEAD^{commit}"])).ok()
    }

    /// The hooks, and the other files that git's settings make it run or read.
    pub fn obeyed_paths(&self) -> Vec<PathBuf> {
        let keys = r"^(core\.(hookspath|fsmonitor)|include\.path|includeif\..*\.path)$";
        let settings =
            output(unguarded_git(&self.dir).args(["config", "-z", "--path", "--get-regexp", keys])).unwrap_or_default();
        let named = settings.split(|byte| *byte == 0).filter_map(|setting| {
            let (key, value) = setting.split_at(setting.iter().position(|byte| *byte == b'\n')?);
            Some(if key.starts_with(b"core") { &self.top } else { &self.git_dir }.join(OsStr::from_bytes(&value[1..])))
        });
        named.chain([self.git_dir.join("hooks")]).collect()
    }

    /// Fills the empty directory `clean` with the current branch and its recent history. Nothing
    /// is copied but objects, so no remote, credential, hook, stash or other branch can come along.
    pub fn write_clean_copy(
        &self,
        clean: &Path,
        excludes: &[u8],
        is_excluded: Option<impl Fn(&RelPath) -> bool>,
    ) -> io::Result<Origin> {
        let branch = line(git(&self.dir).args(["symbolic-ref", "--quiet", "HEAD"])).ok();
        let branch = branch.filter(|name| name.starts_with("refs/heads/") && !name.contains(".."));
        let format = line(git(&self.dir).args(["rev-parse", "--show-object-format"]))?;
        for dir in ["objects/pack", "refs/heads", "info"] {
            fs::create_dir_all(clean.join(dir))?;
        }
        let extension = if format == "sha256" {
            "repositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256"
        } else {
            "repositoryformatversion = 0"
        };
        // Without it, files checked out with CRLF would all seem modified.
        let autocrlf = line(git(&self.dir).args(["config", "core.autocrlf"])).ok();
        let autocrlf = autocrlf
            .filter(|value| !value.is_empty() && value.bytes().all(|it| it.is_ascii_alphanumeric()))
            .unwrap_or("false".into());
        fs::write(
            clean.join("config"),
            format!("[core]\n\tbare = false\n\tfilemode = true\n\tautocrlf = {autocrlf}\n\t{extension}\n"),
        )?;
        fs::write(clean.join("HEAD"), format!("ref: {}\n", branch.as_deref().unwrap_or("refs/heads/main")))?;
        fs::write(clean.join("info/exclude"), excludes)?;

        let Some(base) = self.head() else { return Ok(Origin::default()) };
        let (copy, alternates) = (CleanCopy(clean), clean.join("objects/info"));
        fs::create_dir(&alternates)?;
        fs::write(alternates.join("alternates"), self.git_dir.join("objects").as_os_str().as_bytes())?;
        let (start, objects) = match is_excluded {
            None if self.dir == self.top => (base.clone(), self.history(&copy, &base)?),
            _ => self.one_commit(&copy, is_excluded)?,
        };
        // No search for new deltas: the pack only crosses a local pipe.
        let pack =
            copy.given(&objects, &["pack-objects", "--quiet", "--window=0", "--compression=1", "objects/pack/pack"])?;
        fs::remove_dir_all(alternates)?;
        let reference = clean.join(branch.as_deref().unwrap_or("HEAD"));
        fs::create_dir_all(reference.parent().unwrap_or(clean))?;
        fs::write(reference, format!("{start}\n"))?;
        output(copy.git().args(["read-tree", "HEAD"]))?;
        Ok(Origin { base: Some(base), start: Some(start), pack: pack.lines().next().map(String::from) })
    }

    /// The objects of the latest commits.
    fn history(&self, copy: &CleanCopy<'_>, head: &str) -> io::Result<Vec<u8>> {
        let graph = line(git(&self.dir).args(["rev-list", "--parents", HISTORY, head, "--"]))?;
        let commits: Vec<Vec<_>> = graph.lines().map(|line| line.split(' ').collect()).collect();
        let included: HashSet<_> = commits.iter().map(|commit| commit[0]).collect();
        // In a shallow clone, a commit that shows no parent may still name one.
        let was_shallow = self.git_dir.join("shallow").exists();
        let is_edge =
            |commit: &&Vec<&str>| commit.iter().any(|id| !included.contains(id)) || (was_shallow && commit.len() == 1);
        let edges: String = commits.iter().filter(is_edge).map(|commit| format!("{}\n", commit[0])).collect();
        if !edges.is_empty() {
            fs::write(copy.0.join("shallow"), edges)?;
        }
        output(git(&self.dir).args(["rev-list", "--objects", "--missing=allow-any", HISTORY, head, "--"]))
    }

    /// History would show what the turn doesn't get, so then it has one commit of its own. Returns its objects too.
    fn one_commit(
        &self,
        copy: &CleanCopy<'_>,
        is_excluded: Option<impl Fn(&RelPath) -> bool>,
    ) -> io::Result<(String, Vec<u8>)> {
        let mut tree = line(git(&self.dir).args(["rev-parse", "--verify", "--quiet", "HEAD:./"]))
            .or_else(|_| copy.given(b"", &["mktree"]))?;
        if let Some(is_excluded) = is_excluded {
            let listing = output(copy.git().args(["ls-tree", "-r", "-z", &tree]))?;
            let is_kept = |row: &&[u8]| {
                let path = row
                    .splitn(2, |byte| *byte == b'\t')
                    .nth(1)
                    .and_then(|path| RelPath::new(path.strip_suffix(b"\0")?));
                path.is_some_and(|path| !is_excluded(&path))
            };
            let kept: Vec<_> = listing.split_inclusive(|byte| *byte == 0).filter(is_kept).collect();
            copy.given(&kept.concat(), &["update-index", "-z", "--index-info"])?;
            tree = line(copy.git().args(["write-tree", "--missing-ok"]))?;
        }
        let identity = ["-c", "user.name=agentnode", "-c", "user.email=agentnode@localhost"];
        let commit =
            line(copy.git().args(identity).args(["commit-tree", "--no-gpg-sign", "-m", "Start of the turn", &tree]))?;
        Ok((commit, output(copy.git().args(["rev-list", "--objects", "--missing=allow-any", &tree, "--"]))?))
    }
}

struct CleanCopy<'a>(&'a Path);

impl CleanCopy<'_> {
    fn git(&self) -> Command {
        let mut git = git(self.0);
        git.env("GIT_DIR", self.0).args(["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"]);
        git
    }

    fn given(&self, input: &[u8], arguments: &[&str]) -> io::Result<String> {
        let mut file = tempfile::tempfile_in(self.0)?;
        file.write_all(input)?;
        file.rewind()?;
        line(self.git().args(arguments).stdin(file))
    }
}
