//! Makes a branch of a turn's commits and changes, and leaves the user's files alone.
//!
//! The branch changes only what `diff` showed.

mod landing;
mod line_endings;
mod quarantine;
mod script;

use std::io;
use std::path::Path;

use super::changes::Change;
use super::git::{answer, git};
use super::pending::Pending;
use super::repository::{Origin, Repository};
use super::review::{Review, listed, refuse_sensitive};
use crate::error::{Code, Context, Error, Result};
use crate::text;
use landing::Landings;
use script::Script;

const LINK: &str = "120000";

pub struct Branch {
    pub commits: usize,
    /// The paths that were left out of the commits.
    pub unreviewed: Vec<String>,
    /// The files of which the commits hold versions that `diff` didn't show.
    pub with_unseen_versions: Vec<String>,
}

pub fn apply_as_branch(
    pending: &Pending,
    name: &str,
    allows_sensitive: bool,
    scratch: &Path,
) -> Result<Branch> {
    let _lock = pending.lock()?;
    let review = Review::of(pending)?;
    let root = pending.directory();
    let step = || format!("cannot make the branch `{name}`");
    let repository = Repository::around(root).context(Code::ApplyFailed, step)?;
    let Some((repository, origin)) = repository.zip(pending.origin()) else {
        return Err(Error::new(
            Code::ApplyFailed,
            format!("`{}` is not in a git repository", root.display()),
        )
        .fix("leave `--branch` out"));
    };
    let reference = format!("refs/heads/{name}");
    let holds =
        |question: &[&str]| answer(git(root).args(question)).context(Code::ApplyFailed, step);
    if name.starts_with('-') || holds(&["check-ref-format", &reference])?.is_none() {
        return Err(Error::usage(
            format!("`{name}` can't be the name of a branch"),
            "choose another",
        ));
    }
    if holds(&["rev-parse", "--verify", "--quiet", &reference])?.is_some() {
        return Err(Error::new(
            Code::ApplyConflict,
            format!("the branch `{name}` already exists"),
        )
        .fix("choose another name"));
    }
    review.check(&review.chosen)?;
    let again = format!("agentnode apply {} --branch {name}", pending.turn);
    let with_sensitive = format!("run `{again} --apply-sensitive`");
    if !allows_sensitive {
        review.refuse_in_doubt()?;
        refuse_sensitive(&review.sensitive_paths(), &with_sensitive)?;
    }
    let landings = land(&review, &repository, origin, scratch).context(Code::ApplyFailed, step)?;
    if !landings.entangled.is_empty() {
        let is_entangled =
            |change: &&Change| landings.entangled.binary_search(&&change.path).is_ok();
        review.refuse_outside_checkout(review.chosen.iter().filter(is_entangled))?;
        let files = text::count(landings.entangled.len(), "file");
        let cause = format!(
            "no branch was made: in {files}, the turn's change rests on work that isn't committed"
        );
        return Err(Error::new(Code::ApplyConflict, cause)
            .details(listed(&landings.entangled))
            .fix(format!(
                "commit your own work on them, and run `{again}` again; or leave `--branch` out"
            )));
    }
    let script = Script::write(&review, &landings, &repository, origin, scratch)
        .context(Code::ApplyFailed, step);
    let plain = format!("`agentnode apply {}`", pending.turn);
    let script = script.map_err(|error| {
        error.fix(format!(
            "{plain} still applies the files, without the commits"
        ))
    })?;
    if !allows_sensitive {
        refuse_sensitive(
            &script.sensitive.iter().collect::<Vec<_>>(),
            &with_sensitive,
        )?;
    }
    let unreviewed = script.unreviewed.iter().map(ToString::to_string).collect();
    let with_unseen_versions = script
        .with_unseen_versions
        .iter()
        .map(ToString::to_string)
        .collect();
    let commits = script.import(&reference).context(Code::ApplyFailed, step)?;
    if commits == 0 {
        let cause = "no branch was made: git would commit nothing of these changes, as when only line endings differ";
        return Err(Error::new(Code::ApplyFailed, cause)
            .fix(format!("they are still pending; {plain} writes them")));
    }
    pending.remove()?;
    Ok(Branch {
        commits,
        unreviewed,
        with_unseen_versions,
    })
}

/// On the commit that the turn started from; or on the current one, if that has the work which the changes rest on.
fn land<'a>(
    review: &'a Review<'a>,
    repository: &Repository,
    origin: &Origin,
    scratch: &'a Path,
) -> io::Result<Landings<'a>> {
    let landings = Landings::on(origin.base.clone(), review, scratch)?;
    if landings.entangled.is_empty() {
        return Ok(landings);
    }
    let head = repository.head()?;
    if head == origin.base {
        Ok(landings)
    } else {
        Landings::on(head, review, scratch)
    }
}
