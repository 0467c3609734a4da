//! Which of the user's branches a turn's work may make or move.
//!
//! A branch's log says which work made it, so git forgets that when the branch is deleted.

use std::io;

use crate::workspace::git::{answer, git, line};
use crate::workspace::moved_ref;
use crate::workspace::repository::{Origin, Repository};

pub const LOG_MESSAGE: &str = "agentnode apply";

pub struct Names<'a> {
    pub repository: &'a Repository,
    pub origin: &'a Origin,
    /// The turn, the session or the batch.
    pub work: &'a str,
}

impl Names<'_> {
    pub fn log_message(&self) -> String {
        format!("{LOG_MESSAGE}: {}", self.work)
    }

    pub fn is_valid(&self, name: &str) -> io::Result<bool> {
        let mut check = git(&self.repository.dir);
        check.args(["check-ref-format", &format!("refs/heads/{name}")]);
        Ok(!name.starts_with('-')
            && !["HEAD", "@"].contains(&name)
            && !name.contains('\0')
            && answer(&mut check)?.is_some())
    }

    /// Whether this work made the branch, or started on one that earlier work made.
    pub fn may_add_to(&self, name: &str) -> io::Result<bool> {
        let mut log = git(&self.repository.dir);
        log.args([
            "log",
            "--walk-reflogs",
            "--no-show-signature",
            "--format=%gs",
        ]);
        let log = line(log.args([&format!("refs/heads/{name}"), "--"]))?;
        let is_started_on = self.origin.branch.as_deref() == Some(name);
        Ok(log.lines().any(|entry| {
            entry == self.log_message() || (is_started_on && entry.starts_with(LOG_MESSAGE))
        }))
    }

    /// In any worktree.
    pub fn is_checked_out(&self, name: &str) -> io::Result<bool> {
        moved_ref::is_checked_out(&self.repository.dir, &format!("refs/heads/{name}"))
    }

    /// Whether the agent may give a branch this name. It must not pass for something that the user
    /// has: `git switch release` would take it in place of `origin/release`.
    pub fn is_free(&self, name: &str, also_taken: &[&str]) -> io::Result<bool> {
        let looks_like_an_id = name.len() >= 7 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !self.is_valid(name)? || looks_like_an_id {
            return Ok(false);
        }
        let root = &self.repository.dir;
        let refs = line(git(root).args(["for-each-ref", "--format=%(refname)"]))?.to_lowercase();
        let remotes = line(git(root).arg("remote"))?.to_lowercase();
        let mut taken = vec![
            "refs", "heads", "tags", "remotes", "stash", "main", "master", "head",
        ];
        taken.extend(remotes.lines().chain(also_taken.iter().copied()));
        for reference in refs.lines() {
            if let Some(rest) = reference.strip_prefix("refs/remotes/") {
                taken.extend(rest.split('/').next());
            }
            // All that follows `refs/heads/`, `refs/tags/` or `refs/remotes/REMOTE/`.
            let parts = if reference.starts_with("refs/remotes/") {
                4
            } else {
                3
            };
            taken.extend(reference.splitn(parts, '/').last());
        }
        let name = name.to_lowercase();
        let is_beneath = |inner: &str, outer: &str| {
            inner
                .strip_prefix(outer)
                .is_some_and(|rest| rest.starts_with('/'))
        };
        let collides =
            |other: &str| other == name || is_beneath(other, &name) || is_beneath(&name, other);
        Ok(!name.ends_with("_head") && !taken.into_iter().any(collides))
    }
}
