//! Why no branch is made, and what the user can do about it.

use std::collections::BTreeSet;
use std::io;

use super::checks;
use super::plan::Plan;
use super::target::Target;
use super::work::Work;
use crate::error::{Code, Context, Error, Result};
use crate::text;
use crate::workspace::changes::Change;
use crate::workspace::path::RelPath;
use crate::workspace::repository::Repository;
use crate::workspace::review::{Review, listed, refuse_sensitive};

/// Each method fails if its reason holds.
#[derive(Clone, Copy)]
pub struct Refusals<'a> {
    pub review: &'a Review<'a>,
    /// `None` for the agent's other branches alone.
    pub name: Option<&'a str>,
    pub is_squashed: bool,
}

impl Refusals<'_> {
    pub fn failure(&self, cause: io::Error) -> Error {
        let Some(name) = self.name else {
            return Error::new(
                Code::ApplyFailed,
                format!("cannot make the agent's branches: {cause}"),
            );
        };
        let typed = self.review.pending.as_typed();
        Error::new(
            Code::ApplyFailed,
            format!("cannot make the branch `{name}`: {cause}"),
        )
        .fix(format!(
            "`agentnode apply {typed}` still applies the files, without the commits"
        ))
    }

    /// A commit here can't hold a file of a submodule.
    pub fn inner_repositories(&self) -> Result<()> {
        let root = self.review.pending.directory();
        let mut dirs: BTreeSet<_> = self
            .review
            .chosen
            .iter()
            .flat_map(|change| change.path.ancestors())
            .collect();
        dirs.retain(|dir| Repository::starts_at(&root.join(dir.as_path())));
        let Some(first) = dirs.first() else {
            return Ok(());
        };
        let cause = format!(
            "no branch was made: the turn changed files in `{first}`, which is a repository of its own"
        );
        Err(Error::new(Code::ApplyFailed, cause).fix(format!(
            "apply or discard those first, as with `agentnode apply {} -- {first}`, and run `{}` again",
            self.review.pending.as_typed(),
            self.again()
        )))
    }

    pub fn decrypted(&self, plan: &Plan<'_>) -> Result<()> {
        if plan.decrypted.is_empty() {
            return Ok(());
        }
        let files = text::count(plan.decrypted.len(), "file");
        let cause = format!(
            "no branch was made: {files} would be committed bare, with content that your git passes through a filter"
        );
        Err(Error::new(Code::ApplyConflict, cause).details(listed(&Vec::from_iter(&plan.decrypted))).fix(format!(
            "give them that filter in your `.gitattributes`, and run `{}` again; or leave `--branch` out",
            self.again()
        )))
    }

    /// The command that was refused.
    fn again(&self) -> String {
        let typed = self.review.pending.as_typed();
        let branch = self
            .name
            .map(|name| format!(" --branch {name}"))
            .unwrap_or_default();
        let squash = if self.is_squashed { " --squash" } else { "" };
        format!("agentnode apply {typed}{branch}{squash}")
    }

    pub fn sensitive(&self, paths: &[&RelPath]) -> Result<()> {
        let typed = self.review.pending.as_typed();
        let then = format!(
            "run `{} --apply-sensitive`; or drop them first, with `agentnode discard {typed} -- PATH...`",
            self.again()
        );
        refuse_sensitive(paths, &then)
    }

    pub fn unfinished(&self, work: &Work<'_>) -> Result<()> {
        if work.history.is_rebasing {
            let cause = "no branch was made: the turn ended in the middle of a rebase, so it would lack the later commits";
            return Err(Error::new(Code::ApplyConflict, cause)
                .fix("have a turn finish the rebase; or leave `--branch` out, and run `git rebase --continue` yourself"));
        }
        let paths =
            checks::unresolved(work).context(Code::ApplyFailed, || "cannot read the changes")?;
        if paths.is_empty() {
            return Ok(());
        }
        let cause = format!(
            "no branch was made: the turn left a conflict in {}",
            text::count(paths.len(), "file")
        );
        Err(Error::new(Code::ApplyConflict, cause)
            .details(listed(&paths))
            .fix("have another turn resolve it; or leave `--branch` out, and resolve it yourself"))
    }

    pub fn entangled(&self, plan: &Plan<'_>, target: Option<&Target>) -> Result<()> {
        if plan.entangled.is_empty() {
            return Ok(());
        }
        let review = self.review;
        let is_entangled = |change: &&Change| plan.entangled.contains(&change.path);
        review.refuse_outside_checkout(review.chosen.iter().filter(is_entangled))?;
        let files = text::count(plan.entangled.len(), "file");
        let error = if let Some(Target {
            name, tip: Some(_), ..
        }) = target
            && plan
                .entangled
                .iter()
                .any(|path| plan.versions.has_moved_on(path))
        {
            let cause = format!(
                "nothing was added: in {files}, the turn's change collides with a commit on `{name}`"
            );
            Error::new(Code::ApplyConflict, cause)
                .fix("put it on another branch, and merge the two with git")
        } else {
            let cause = format!(
                "no branch was made: in {files}, the turn's change rests on work that isn't committed"
            );
            let fix = format!(
                "commit your own work on them, and run `{}` again; or leave `--branch` out",
                self.again()
            );
            Error::new(Code::ApplyConflict, cause).fix(fix)
        };
        Err(error.details(listed(&Vec::from_iter(&plan.entangled))))
    }
}
