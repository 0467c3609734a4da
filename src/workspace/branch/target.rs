//! The branch that the user named: whether the work may go on it, and on which commit.

use super::names::Names;
use super::work::Work;
use crate::error::{Code, Context, Error, Result};

pub struct Target {
    pub name: String,
    /// `None` if the branch is new.
    pub tip: Option<String>,
    /// In the workspace's own worktree, whose files must then follow it.
    pub is_checked_out: bool,
}

impl Target {
    pub fn of(name: &str, names: &Names<'_>) -> Result<Self> {
        let step = || format!("cannot make the branch `{name}`");
        if !names.is_valid(name).context(Code::ApplyFailed, step)? {
            return Err(Error::usage(
                format!("`{name}` can't be the name of a branch"),
                "choose another",
            ));
        }
        let tip = names
            .repository
            .tip_of(name)
            .context(Code::ApplyFailed, step)?;
        let mut target = Self {
            name: name.into(),
            tip,
            is_checked_out: false,
        };
        if target.tip.is_none() {
            // Before the first commit, the current branch doesn't exist yet.
            let current = names.repository.branch().context(Code::ApplyFailed, step)?;
            target.is_checked_out = current.as_deref() == Some(name);
            return Ok(target);
        }
        if !names.may_add_to(name).context(Code::ApplyFailed, step)? {
            let cause = format!("the branch `{name}` already exists, and this work didn't make it");
            return Err(Error::new(Code::ApplyConflict, cause).fix("choose another name"));
        }
        if names
            .is_checked_out(name)
            .context(Code::ApplyFailed, step)?
        {
            target.is_checked_out = names
                .repository
                .branch()
                .context(Code::ApplyFailed, step)?
                .as_deref()
                == Some(name);
            if !target.is_checked_out {
                let cause = format!(
                    "the branch `{name}` is checked out in another worktree, or is being rebased"
                );
                return Err(Error::new(Code::ApplyConflict, cause).fix("switch to another branch where `git worktree list` shows it, or choose another name"));
            }
        }
        Ok(target)
    }

    /// The user's commit that takes the place of the one which the turn started on.
    pub fn onto(&self, work: &Work<'_>) -> Result<Option<String>> {
        let base = &work.origin.base;
        let Some(tip) = &self.tip else {
            return Ok(base.clone());
        };
        let name = &self.name;
        if let Some(base) = base
            && work
                .repository
                .is_ancestor(tip, base)
                .context(Code::ApplyFailed, || {
                    format!("cannot read the branch `{name}`")
                })?
        {
            return Ok(Some(base.clone()));
        }
        if work.is_rewritten {
            let cause =
                format!("the agent rewrote the history of `{name}`, which has new commits since");
            return Err(Error::new(Code::ApplyConflict, cause)
                .fix("put it on another branch, and join the two with git"));
        }
        Ok(Some(tip.clone()))
    }
}
