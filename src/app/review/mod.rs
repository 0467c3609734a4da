//! What becomes of pending changes: they are shown, applied, made a branch, or discarded;
//! and that can be undone.
//!
//! The changes are an agent's, and so hostile. A file that this machine would run or obey by itself
//! is written only if the user has said so. Start reading at [`apply`].

mod find;
mod undo;

use std::path::Path;

use super::collect::{self, Wreck};
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::sandbox::Runner;
use crate::state::{State, audit};
use crate::turn::session_of;
use crate::warnings::warn;
use crate::workspace::undo_stack::{Action, Effects, Recording};
use crate::workspace::{self, Branch, Counts, MovedRef, Pending, Review};
pub use find::{Selection, only_one_here};
pub use undo::{Undoer, undo};

pub struct ApplyOptions {
    /// Makes this branch, and leaves the user's files alone.
    pub branch: Option<String>,
    pub is_interactive: bool,
    pub marks_conflicts: bool,
    pub applies_sensitive: bool,
    pub skips_sensitive: bool,
}

/// The front end's part in `apply` and `discard`.
pub trait Reviewer {
    /// The sensitive files of `review` are about to be left pending.
    fn skipping_sensitive(&self, review: &Review<'_>);
    /// Narrows `review` to the changes that the user wants.
    async fn choose(&self, review: &mut Review<'_>) -> Result<()>;
    /// What follows is short, and should not be interrupted.
    fn before_writing(&self);
    /// It is called before the audit log is written, which may still fail.
    fn done(&self, pending: &Pending, done: Done<'_>);
}

pub enum Done<'a> {
    Applied {
        counts: Counts,
        /// The files that the user had edited too.
        merged: Vec<String>,
        /// Those that now have conflict markers.
        marked: Vec<String>,
        /// How many files are still pending, and how many of those were applied in part.
        left: usize,
        partial: usize,
    },
    Branched {
        name: &'a str,
        branch: Branch,
        /// The session that made the changes, if it goes on.
        session: Option<&'a Name>,
    },
    Discarded(Counts),
}

/// How an apply ended, if it wrote anything or had nothing to write.
pub enum Outcome {
    Clean,
    /// Some files have conflict markers, for the user to resolve.
    Conflicts,
}

pub async fn apply(
    state: &State,
    selection: &Selection,
    options: &ApplyOptions,
    reviewer: &impl Reviewer,
) -> Result<Outcome> {
    let scratch = find::scratch_dir(state)?;
    let pending = match selection.patch(state) {
        Some(patch) if options.branch.is_some() => return Err(no_branch_from(patch)),
        Some(patch) => {
            let failure = format!("nothing of `{}` was applied", patch.display());
            match selection.read_patch(patch, &failure, &scratch)? {
                Some(pending) => pending,
                None => return Ok(Outcome::Clean),
            }
        }
        None => selection.find(state)?,
    };
    let Some(name) = &options.branch else {
        return apply_to_files(state, &pending, selection, options, reviewer).await;
    };
    recorded(state, "apply", &pending, reviewer, || {
        let recording = Recording::start(state, &pending);
        let branch =
            workspace::apply_as_branch(&pending, name, options.applies_sensitive, scratch.path())?;
        match MovedRef::of_new_branch(pending.directory(), name) {
            Ok(moved) => recording.finish(Action::Apply, Effects::of_refs(vec![moved])),
            Err(error) => recording.give_up(&error),
        }
        let session = match session_of(state, &pending) {
            Some(_) => pending.session(),
            None => None,
        };
        Ok(Done::Branched {
            name,
            branch,
            session,
        })
    })?;
    Ok(Outcome::Clean)
}

fn no_branch_from(patch: &Path) -> Error {
    let fix = format!(
        "make the branch with git, and run `agentnode apply {}` on it",
        patch.display()
    );
    Error::new(
        Code::ApplyFailed,
        "`--branch` takes a turn or a session, not a patch",
    )
    .fix(fix)
}

async fn apply_to_files(
    state: &State,
    pending: &Pending,
    selection: &Selection,
    options: &ApplyOptions,
    reviewer: &impl Reviewer,
) -> Result<Outcome> {
    let mut review = selection.review(pending)?;
    if review.count() == 0 && pending.has_commits() {
        let cause = format!("{} made commits, and changed no file", origin_of(pending));
        return Err(Error::new(Code::ApplyFailed, cause)
            .fix("keep them with `--branch NAME`, or discard them"));
    }
    if let Some(drift) = workspace::branch_drift(pending) {
        warn(drift);
    }
    review.marks_conflicts = options.marks_conflicts;
    // Half of a rename would delete a file, and put nothing in its place.
    if options.skips_sensitive || options.is_interactive {
        review.find_renames(state);
    }
    if options.skips_sensitive || (options.is_interactive && !options.applies_sensitive) {
        if review.doubt().is_none() {
            reviewer.skipping_sensitive(&review);
        }
        review.skip_sensitive()?;
    }
    if options.is_interactive {
        reviewer.choose(&mut review).await?;
    }
    let mut outcome = Outcome::Clean;
    recorded(state, "apply", pending, reviewer, || {
        if !options.applies_sensitive {
            review.refuse_sensitive()?;
        }
        let applied = workspace::applying::apply(state, &review)?;
        if !applied.marked.is_empty() {
            outcome = Outcome::Conflicts;
        }
        Ok(Done::Applied {
            counts: applied.counts,
            merged: applied.merged.iter().map(ToString::to_string).collect(),
            marked: applied.marked.iter().map(ToString::to_string).collect(),
            left: review.count_left(),
            partial: review.count_partial(),
        })
    })?;
    Ok(outcome)
}

/// The turn or the patch, as a message names it.
pub fn origin_of(pending: &Pending) -> String {
    if pending.is_patch() {
        pending.as_typed()
    } else {
        format!("turn {}", pending.turn)
    }
}

/// Returns what was removed instead, if the selection has no changes that can be read.
pub async fn discard(
    runner: &Runner,
    selection: &Selection,
    reviewer: &impl Reviewer,
) -> Result<Option<(Name, Wreck)>> {
    if let Some(typed) = &selection.name
        && selection.paths.is_empty()
        && let Ok(name) = Name::parse(typed.trim())
        && let Some(wreck) = collect::discard_wreck(runner, &name).await?
    {
        return Ok(Some((name, wreck)));
    }
    let pending = selection.find(&runner.state)?;
    recorded(&runner.state, "discard", &pending, reviewer, || {
        let recording = Recording::start(&runner.state, &pending);
        let counts = if selection.paths.is_empty() {
            workspace::discard(&pending)?;
            pending.counts()
        } else {
            selection.review(&pending)?.discard()?
        };
        recording.finish(Action::Discard, Effects::default());
        Ok(Done::Discarded(counts))
    })?;
    Ok(None)
}

/// Does `action`, and writes to the audit log how that went.
fn recorded<'a>(
    state: &State,
    event: &'static str,
    pending: &Pending,
    reviewer: &impl Reviewer,
    action: impl FnOnce() -> Result<Done<'a>>,
) -> Result<()> {
    // A running turn would bring the same changes back when it ends.
    let _idle = match session_of(state, pending) {
        Some(session) => Some(session.lock(state)?),
        None => None,
    };
    reviewer.before_writing();
    match action() {
        Ok(done) => {
            reviewer.done(pending, done);
            record(state, event, pending, &Ok(()))
        }
        Err(error) => {
            // The action's own error matters more than a failure to record it.
            let _ = record(state, event, pending, &Err(error.clone()));
            Err(error)
        }
    }
}

/// Records a later `apply` or `discard`. The receipt stays as it was when the turn ended.
pub(super) fn record(
    state: &State,
    event: &'static str,
    pending: &Pending,
    result: &Result<()>,
) -> Result<()> {
    let reason = match result {
        Ok(()) => "done".into(),
        Err(error) => error.code.name(),
    };
    let record = audit::Record {
        event,
        subject: audit::Subject::Turn(&pending.turn),
        action: result.is_ok().into(),
        reason,
        details: serde_json::json!({"changes": pending.counts()}),
    };
    audit::append(state, &record)
}
