//! The references that an apply moved in the user's repository, and how they are moved back.

use std::fs;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::git::{answer, git, output, output_given, path};
use crate::error::{Code, Context, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MovedRef {
    /// In full, as in `refs/heads/fix`.
    pub reference: String,
    /// `None` if the apply made it.
    pub from: Option<String>,
    pub to: String,
}

impl MovedRef {
    /// For a branch that was made a moment ago.
    pub fn of_new_branch(root: &Path, name: &str) -> io::Result<Self> {
        let reference = format!("refs/heads/{name}");
        let to = commit_at(root, &reference)?.ok_or(io::ErrorKind::NotFound)?;
        Ok(Self {
            reference,
            from: None,
            to,
        })
    }

    pub fn branch(&self) -> &str {
        let name = self.reference.strip_prefix("refs/heads/");
        name.unwrap_or(&self.reference)
    }
}

fn commit_at(root: &Path, reference: &str) -> io::Result<Option<String>> {
    let id = answer(git(root).args(["rev-parse", "--verify", "--quiet", reference]))?;
    Ok(id.map(|id| String::from_utf8_lossy(&id).trim_end().to_owned()))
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
        if is_checked_out(root, &moved.reference).context(Code::ApplyFailed, step)? {
            let cause = format!("nothing was undone: the branch `{branch}` is checked out");
            return Err(Error::new(Code::ApplyConflict, cause).fix(
                "switch to another branch where `git worktree list` shows it, and undo again",
            ));
        }
        due.push(moved.clone());
    }
    Ok(due)
}

/// In any worktree.
fn is_checked_out(root: &Path, reference: &str) -> io::Result<bool> {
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
    Ok(())
}
