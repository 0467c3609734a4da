//! Reads the user's repository with git.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io::{self};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::git::{answer, answer_line, git, output, output_given, path, unguarded_git};
use super::settings::Settings;
use super::tree_entry::is_id;

/// The settings that name a file which git obeys, and those that name a command which it runs unasked.
const PATH_KEYS: &str =
    r"core\.(hookspath|fsmonitor|attributesfile)|include\.path|includeif\..*\.path";
const COMMAND_KEYS: &str = concat!(
    r"filter\..*\.(clean|smudge|process)|diff\.external|diff\..*\.(command|textconv)|merge\..*\.driver|",
    r"hook\..*\.command|credential\.(.*\.)?helper|core\.(sshcommand|editor|pager|askpass)|pager\..*",
);

/// Where a copy's history comes from.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The user's commit, and the one that stands for it in the copy. `None` before the first commit.
    pub base: Option<String>,
    pub start: Option<String>,
    /// The pack of the user's own objects.
    pub pack: Option<String>,
    /// The short name of the branch that was checked out.
    #[serde(default)]
    pub branch: Option<String>,
    /// The copy's branches as they were sent, by their short names.
    #[serde(default)]
    pub branches: BTreeMap<String, String>,
    /// Every commit that was sent is one of these, or lies behind one.
    #[serde(default)]
    pub tips: Vec<String>,
    /// Whether a merge, a rebase or the like was under way.
    #[serde(default)]
    pub has_operation: bool,
}

impl Origin {
    /// For a patch, which is read against the user's files as they are.
    pub fn now(repository: &Repository) -> io::Result<Self> {
        let head = repository.head()?;
        Ok(Self {
            base: head.clone(),
            start: head,
            branch: repository.branch()?,
            ..Self::default()
        })
    }

    /// Whether the copy had commits of our own, in place of the user's.
    pub fn has_stand_ins(&self) -> bool {
        self.start != self.base
    }
}

#[derive(Clone)]
pub struct Repository {
    /// The directory that it was sought from.
    pub dir: PathBuf,
    pub top: PathBuf,
    pub git_dir: PathBuf,
}

/// A file that git lists.
pub struct Listed {
    pub path: Vec<u8>,
    pub is_tracked: bool,
}

impl Repository {
    pub fn starts_at(dir: &Path) -> bool {
        match dir.join(".git/HEAD").symlink_metadata() {
            Ok(_) => true,
            // One that can't be entered is for git to refuse.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                dir.join(".git").exists()
            }
            Err(_) => dir.join(".git").is_file(),
        }
    }

    /// The repository that `dir` is in. One that git can't read is an error, not "no repository":
    /// its ignore rules may be keeping secrets out.
    pub fn around(dir: &Path) -> io::Result<Option<Self>> {
        if !dir.ancestors().any(Self::starts_at) {
            return Ok(None);
        }
        let top = path(git(dir).args(["rev-parse", "--show-toplevel"]))?.canonicalize()?;
        let git_dir = dir
            .join(path(git(dir).args(["rev-parse", "--git-common-dir"]))?)
            .canonicalize()?;
        Ok(Some(Self {
            dir: dir.to_owned(),
            top,
            git_dir,
        }))
    }

    /// The way from the top to the directory.
    pub fn prefix(&self) -> &Path {
        self.dir.strip_prefix(&self.top).unwrap_or(Path::new(""))
    }

    /// Whether an enclosing repository ignores the directory itself, and so would list nothing in it.
    pub fn ignores_directory(&self) -> io::Result<bool> {
        Ok(self.dir != self.top
            && answer(git(&self.dir).args(["check-ignore", "--quiet", "."]))?.is_some())
    }

    /// Tracked files, and untracked ones that aren't ignored.
    pub fn files(&self) -> io::Result<Vec<Listed>> {
        let listing = output(git(&self.dir).args([
            "ls-files",
            "-z",
            "-v",
            "--cached",
            "--others",
            "--exclude-standard",
        ]))?;
        let mut files = Vec::new();
        for row in listing.split(|byte| *byte == 0) {
            let [tag, b' ', path @ ..] = row else {
                continue;
            };
            files.push(Listed {
                path: path.into(),
                is_tracked: *tag != b'?',
            });
        }
        Ok(files)
    }

    /// The file that the setting `key` names, or else the one that git looks for among the user's settings.
    pub fn users_file(
        &self,
        settings: &Settings,
        key: &str,
        usual_name: &str,
    ) -> io::Result<Option<PathBuf>> {
        if settings.get(key).is_some() {
            return Ok(Some(
                self.top
                    .join(path(git(&self.dir).args(["config", "--path", key]))?),
            ));
        }
        let config_home = crate::state::variable("XDG_CONFIG_HOME").map(PathBuf::from);
        let config_home = config_home.or_else(|| Some(std::env::home_dir()?.join(".config")));
        Ok(config_home.map(|dir| self.top.join(dir).join("git").join(usual_name)))
    }

    /// The patterns that apply without being in any `.gitignore`: the user's, then the repository's.
    pub fn excludes(&self, settings: &Settings) -> io::Result<Vec<u8>> {
        let users = self.users_file(settings, "core.excludesfile", "ignore")?;
        let files = users.into_iter().chain([self.git_dir.join("info/exclude")]);
        let read = files.map(|file| super::ignore_rules::read_file(&file));
        Ok(read.collect::<io::Result<Vec<_>>>()?.join(&b'\n'))
    }

    /// `None` before the first commit.
    pub fn head(&self) -> io::Result<Option<String>> {
        answer_line(git(&self.dir).args(["rev-parse", "--verify", "--quiet", "HEAD"]))
    }

    /// The short name of the one that is checked out. `None` on a detached HEAD.
    pub fn branch(&self) -> io::Result<Option<String>> {
        let name = answer_line(git(&self.dir).args(["symbolic-ref", "--quiet", "HEAD"]))?;
        Ok(name.and_then(|name| name.strip_prefix("refs/heads/").map(String::from)))
    }

    /// `None` if there is no such branch.
    pub fn tip_of(&self, branch: &str) -> io::Result<Option<String>> {
        let reference = format!("refs/heads/{branch}");
        answer_line(git(&self.dir).args(["rev-parse", "--verify", "--quiet", &reference]))
    }

    /// Those of these objects that it has.
    pub fn objects_among<'a>(
        &self,
        ids: impl Iterator<Item = &'a str>,
        scratch: &Path,
    ) -> io::Result<HashSet<String>> {
        let input: String = ids.map(|id| format!("{id}\n")).collect();
        let mut check = git(&self.dir);
        check.args(["cat-file", "--buffer", "--batch-check=%(objectname)"]);
        let answers = output_given(&mut check, input.as_bytes(), scratch)?;
        let answers = String::from_utf8_lossy(&answers);
        Ok(answers
            .lines()
            .filter(|answer| is_id(answer))
            .map(String::from)
            .collect())
    }

    /// A commit is its own ancestor.
    pub fn is_ancestor(&self, ancestor: &str, commit: &str) -> io::Result<bool> {
        let question = ["merge-base", "--is-ancestor", ancestor, commit];
        Ok(ancestor == commit || answer(git(&self.dir).args(question))?.is_some())
    }

    /// The hooks, and the other files that git's settings make it run or read.
    pub fn obeyed_paths(&self) -> io::Result<Vec<PathBuf>> {
        let mut obeyed = vec![self.git_dir.join("hooks")];
        let keys = format!("^({PATH_KEYS}|{COMMAND_KEYS})$");
        let mut config = unguarded_git(&self.top);
        let listing = answer(config.args([
            "config",
            "-z",
            "--show-origin",
            "--path",
            "--get-regexp",
            &keys,
        ]))?;
        let listing = listing.unwrap_or_default();
        let fields: Vec<_> = listing.split(|byte| *byte == 0).collect();
        let from_top = |path: &[u8]| self.top.join(OsStr::from_bytes(path));
        for [origin, setting] in fields.as_chunks().0 {
            let Some(end) = memchr::memchr(b'\n', setting) else {
                continue;
            };
            let key = &setting[..end];
            let value = &setting[end + 1..];
            if key.starts_with(b"include") {
                let including = from_top(origin.strip_prefix(b"file:").unwrap_or_default());
                obeyed.push(including.with_file_name("").join(OsStr::from_bytes(value)));
            } else if [
                &b"core.hookspath"[..],
                b"core.fsmonitor",
                b"core.attributesfile",
            ]
            .contains(&key)
            {
                obeyed.push(from_top(value));
            } else {
                // A command line, which git runs from the top. Any of its words may be a script.
                let words = value
                    .split(|byte| byte.is_ascii_whitespace() || b"'\"!=;|&<>()".contains(byte));
                obeyed.extend(words.map(from_top).filter(|path| path.is_file()));
            }
        }
        Ok(obeyed)
    }
}
