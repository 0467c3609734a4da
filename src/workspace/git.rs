//! Reads the user's repository with git, and makes a clean `.git` for the copy.
//!
//! Git runs only in the user's own tree, before the turn, and with nothing that its settings could
//! make it execute.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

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

pub struct Repository {
    dir: PathBuf,
    pub top: PathBuf,
    pub git_dir: PathBuf,
}

fn git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(dir).stdin(Stdio::null());
    git.args(["-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "-c", "safe.bareRepository=explicit"]);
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

fn output(git: &mut Command) -> io::Result<Vec<u8>> {
    let output = git.output().map_err(|error| io::Error::new(error.kind(), format!("cannot run git: {error}")))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let words = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("git: {}", words.split_whitespace().collect::<Vec<_>>().join(" "))))
}

fn line(git: &mut Command) -> io::Result<String> {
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
    pub fn excludes(&self) -> Vec<u8> {
        let configured = path(git(&self.dir).args(["config", "--path", "core.excludesFile"])).ok();
        let config_home = crate::state::variable("XDG_CONFIG_HOME").map(PathBuf::from);
        let usual =
            config_home.or_else(|| Some(std::env::home_dir()?.join(".config"))).map(|dir| dir.join("git/ignore"));
        let files = configured.or(usual).into_iter().chain([self.git_dir.join("info/exclude")]);
        files.filter_map(|file| fs::read(self.top.join(file)).ok()).collect::<Vec<_>>().join(&b'\n')
    }

    /// Fills the empty directory `clean` with the current branch and its recent history. Nothing
    /// is copied but objects, so no remote, credential, hook, stash or other branch can come along.
    pub fn write_clean_copy(&self, clean: &Path, excludes: &[u8]) -> io::Result<()> {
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

        let copy = CleanCopy { dir: clean, borrowed: self.git_dir.join("objects") };
        let head = if self.dir == self.top { self.copy_history(&copy)? } else { self.copy_subtree(&copy)? };
        let Some(head) = head else { return Ok(()) };
        let reference = clean.join(branch.as_deref().unwrap_or("HEAD"));
        fs::create_dir_all(reference.parent().unwrap_or(clean))?;
        fs::write(reference, format!("{head}\n"))?;
        output(copy.git().args(["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "read-tree", "HEAD"]))
            .map(drop)
    }

    /// Returns the newest commit, or `None` if there is none yet.
    fn copy_history(&self, copy: &CleanCopy<'_>) -> io::Result<Option<String>> {
        let Ok(head) = line(git(&self.dir).args(["rev-parse", "--verify", "--quiet", "HEAD^{commit}"])) else {
            return Ok(None);
        };
        let graph = line(git(&self.dir).args(["rev-list", "--parents", HISTORY, &head, "--"]))?;
        let commits: Vec<Vec<_>> = graph.lines().map(|line| line.split(' ').collect()).collect();
        let included: HashSet<_> = commits.iter().map(|commit| commit[0]).collect();
        // In a shallow clone, a commit that shows no parent may still name one.
        let was_shallow = self.git_dir.join("shallow").exists();
        let is_edge =
            |commit: &&Vec<&str>| commit.iter().any(|id| !included.contains(id)) || (was_shallow && commit.len() == 1);
        let edges: String = commits.iter().filter(is_edge).map(|commit| format!("{}\n", commit[0])).collect();
        if !edges.is_empty() {
            fs::write(copy.dir.join("shallow"), edges)?;
        }
        copy.pack(&output(git(&self.dir).args([
            "rev-list",
            "--objects",
            "--missing=allow-any",
            HISTORY,
            &head,
            "--",
        ]))?)?;
        Ok(Some(head))
    }

    /// History would show the rest of the repository, so a subdirectory gets one commit of its own.
    fn copy_subtree(&self, copy: &CleanCopy<'_>) -> io::Result<Option<String>> {
        let Ok(tree) = line(git(&self.dir).args(["rev-parse", "--verify", "--quiet", "HEAD:./"])) else {
            return Ok(None);
        };
        copy.pack(&output(git(&self.dir).args(["rev-list", "--objects", "--missing=allow-any", &tree, "--"]))?)?;
        let identity = ["-c", "user.name=agentnode", "-c", "user.email=agentnode@localhost"];
        line(copy.git().args(identity).args(["commit-tree", "--no-gpg-sign", "-m", "Start of the turn", &tree]))
            .map(Some)
    }
}

struct CleanCopy<'a> {
    dir: &'a Path,
    borrowed: PathBuf,
}

impl CleanCopy<'_> {
    fn git(&self) -> Command {
        let mut git = git(self.dir);
        git.env("GIT_DIR", self.dir);
        git
    }

    fn pack(&self, objects: &[u8]) -> io::Result<()> {
        let mut list = tempfile::tempfile_in(self.dir)?;
        list.write_all(objects)?;
        list.rewind()?;
        let alternates = self.dir.join("objects/info");
        fs::create_dir(&alternates)?;
        fs::write(alternates.join("alternates"), self.borrowed.as_os_str().as_bytes())?;
        // No search for new deltas: the pack only crosses a local pipe.
        output(
            self.git()
                .args(["pack-objects", "--quiet", "--window=0", "--compression=1", "objects/pack/pack"])
                .stdin(list),
        )?;
        fs::remove_dir_all(alternates)
    }
}
