//! Moves references in the user's repository, all of them or none, and moves them back.

use std::fs;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::git::{answer_line, git, line, output, output_given, path};
use crate::error::{Code, Context, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MovedRef {
    /// In full, as in `refs/heads/fix`.
    pub reference: String,
    /// `None` if the apply made it.
    pub from: Option<String>,
    pub to: String,
    /// Whether it was checked out in the workspace, so that the index followed it.
    #[serde(default)]
    pub has_index: bool,
}

impl MovedRef {
    pub fn branch(&self) -> &str {
        let name = self.reference.strip_prefix("refs/heads/");
        name.unwrap_or(&self.reference)
    }

    /// Fails if the user has staged something that the move would overwrite.
    pub(super) fn check_index(&self, root: &Path) -> io::Result<()> {
        self.move_index(root, Direction::Forward, &["--dry-run"])
    }

    /// As `git switch` does between the two commits: what the user has staged stays staged.
    fn move_index(&self, root: &Path, direction: Direction, options: &[&str]) -> io::Result<()> {
        if !self.has_index {
            return Ok(());
        }
        let from = match &self.from {
            Some(from) => from.clone(),
            None => line(git(root).args(["hash-object", "-t", "tree", "--stdin"]))?,
        };
        let trees = match direction {
            Direction::Forward => [&from, &self.to],
            Direction::Back => [&self.to, &from],
        };
        output(
            git(root)
                .args(["read-tree", "-m", "-i"])
                .args(options)
                .args(trees),
        )?;
        Ok(())
    }
}

enum Direction {
    Forward,
    Back,
}

fn commit_at(root: &Path, reference: &str) -> io::Result<Option<String>> {
    answer_line(git(root).args(["rev-parse", "--verify", "--quiet", reference]))
}

/// Fails if one is no longer where it was. `message` goes into each one's log.
pub(super) fn move_forward(
    root: &Path,
    refs: &[MovedRef],
    message: &str,
    scratch: &Path,
) -> io::Result<()> {
    let mut script = String::new();
    for moved in refs {
        script += &match &moved.from {
            Some(from) => format!("update {} {} {from}\n", moved.reference, moved.to),
            None => format!("create {} {}\n", moved.reference, moved.to),
        };
    }
    let mut update = git(root);
    update.args([
        "update-ref",
        "--no-deref",
        "--create-reflog",
        "-m",
        message,
        "--stdin",
    ]);
    output_given(&mut update, script.as_bytes(), scratch)?;
    for moved in refs {
        moved.move_index(root, Direction::Forward, &[])?;
    }
    Ok(())
}

pub(super) fn is_current(root: &Path, reference: &str) -> io::Result<bool> {
    let current = answer_line(git(root).args(["symbolic-ref", "--quiet", "HEAD"]))?;
    Ok(current.as_deref() == Some(reference))
}

/// Returns those that aren't back already. Each must be where it was left, and not in use.
pub(super) fn still_to_move_back(root: &Path, refs: &[MovedRef]) -> Result<Vec<MovedRef>> {
    let mut due = Vec::new();
    for moved in refs {
        let branch = moved.branch();
        let step = || format!("nothing was undone: cannot look at the branch `{branch}`");
        let now = commit_at(root, &moved.reference).context(Code::ApplyFailed, step)?;
        if now == moved.from {
            continue;
        }
        if now.as_ref() != Some(&moved.to) {
            let cause = format!("nothing was undone: the branch `{branch}` has moved since");
            return Err(Error::new(Code::ApplyConflict, cause).fix(format!(
                "keep its newer commits on another branch, run `git branch -f {branch} {:.12}`, and undo again",
                moved.to
            )));
        }
        let has_index = moved.has_index
            && is_current(root, &moved.reference).context(Code::ApplyFailed, step)?;
        if has_index {
            moved
                .move_index(root, Direction::Back, &["--dry-run"])
                .context(
                    Code::ApplyConflict,
                    || "nothing was undone: it would overwrite what you have staged",
                )?;
        } else if is_checked_out(root, &moved.reference).context(Code::ApplyFailed, step)? {
            let cause = format!("nothing was undone: the branch `{branch}` is checked out");
            return Err(Error::new(Code::ApplyConflict, cause).fix(
                "switch to another branch where `git worktree list` shows it, and undo again",
            ));
        }
        due.push(MovedRef {
            has_index,
            ..moved.clone()
        });
    }
    Ok(due)
}

/// In any worktree.
pub(super) fn is_checked_out(root: &Path, reference: &str) -> io::Result<bool> {
    let listing = output(git(root).args(["worktree", "list", "--porcelain"]))?;
    let wanted = format!("branch {reference}");
    if String::from_utf8_lossy(&listing)
        .lines()
        .any(|line| line == wanted)
    {
        return Ok(true);
    }
    // While a branch is being rebased, git lists its worktree as detached.
    let common = root.join(path(git(root).args(["rev-parse", "--git-common-dir"]))?);
    let linked = common.join("worktrees").read_dir().into_iter().flatten();
    for git_dir in linked.flatten().map(|entry| entry.path()).chain([common]) {
        for note in ["rebase-merge/head-name", "rebase-apply/head-name"] {
            if fs::read_to_string(git_dir.join(note)).is_ok_and(|name| name.trim() == reference) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// All of them or none, and only from where they were left.
pub(super) fn move_back(root: &Path, refs: &[MovedRef], scratch: &Path) -> io::Result<()> {
    if refs.is_empty() {
        return Ok(());
    }
    let mut script = String::new();
    for moved in refs {
        script += &match &moved.from {
            Some(from) => format!("update {} {from} {}\n", moved.reference, moved.to),
            None => format!("delete {} {}\n", moved.reference, moved.to),
        };
    }
    let mut update = git(root);
    update.args([
        "update-ref",
        "--no-deref",
        "-m",
        "agentnode undo",
        "--stdin",
    ]);
    output_given(&mut update, script.as_bytes(), scratch)?;
    for moved in refs {
        moved.move_index(root, Direction::Back, &[])?;
    }
    Ok(())
}
