//! What becomes of pending changes: they are shown, applied, made a branch, or discarded;
//! and that can be undone.
//!
//! The changes are an agent's, and so hostile. A file that this machine would run or obey by itself
//! is written only if the user has said so. Start reading at [`apply`].

mod batch_result;
mod find;
mod undo;

use super::collect::{self, Wreck};
use super::steps::Purpose;
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::record::Record;
use crate::sandbox::Runner;
use crate::state::{State, audit};
use crate::turn::join::Client;
use crate::turn::session_of;
use crate::warnings::warn;
use crate::workspace::undo_stack::{Action, Effects, Recording};
use crate::workspace::{self, BranchRequest, Branches, Counts, Pending, Review};
pub use find::{Selection, ShownCommits, only_one_here};
pub use undo::{Undoer, undo};

#[derive(Default)]
pub struct ApplyOptions {
    /// Makes this branch, or adds to it.
    pub branch: Option<String>,
    pub is_squashed: bool,
    pub message: Option<String>,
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

/// A program, which is asked nothing and told nothing.
pub struct Unattended;

impl Reviewer for Unattended {
    fn skipping_sensitive(&self, _: &Review<'_>) {}

    async fn choose(&self, _: &mut Review<'_>) -> Result<()> {
        Ok(())
    }

    fn before_writing(&self) {}

    fn done(&self, _: &Pending, _: Done<'_>) {}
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
        branches: Option<Branches>,
    },
    Branched {
        name: &'a str,
        branches: Branches,
        /// The session that made the changes, if it goes on from there.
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
    let scratch = state.temporary_dir()?;
    let patch = selection.patch(state).filter(|_| selection.part.is_none());
    if patch.is_none()
        && selection.part.is_none()
        && let Some(turn) = selection.running_turn(state)?
    {
        return apply_so_far(&turn, selection, options, reviewer).await;
    }
    let purpose = match options.branch {
        Some(_) => Purpose::Branch,
        None => Purpose::Files,
    };
    let mut found = None;
    if let (Some(patch), Some(_)) = (patch, &options.branch) {
        found = Some(batch_result::of(state, patch)?);
    }
    let with_commits = found.as_mut().and_then(|found| found.pending.take());
    let pending = match (with_commits, patch) {
        (Some(pending), _) => pending,
        (None, Some(patch)) => {
            let failure = format!("nothing of `{}` was applied", patch.display());
            match selection.read_patch(patch, &failure, &scratch)? {
                Some(pending) => pending,
                None => return Ok(Outcome::Clean),
            }
        }
        (None, None) => match selection.part {
            Some(part) => match selection.read_part(state, part, purpose, &scratch)? {
                Some(pending) => pending,
                None => return Ok(Outcome::Clean),
            },
            None => selection.find(state)?,
        },
    };
    let Some(name) = &options.branch else {
        return apply_to_files(state, &pending, selection, options, reviewer).await;
    };
    let request = BranchRequest {
        name: Some(name),
        is_squashed: options.is_squashed,
        message: options.message.as_deref(),
        allows_sensitive: options.applies_sensitive,
        batch: found.as_ref().map(|found| &found.result),
    };
    recorded(state, "apply", &pending, reviewer, || {
        let branches = workspace::applying::apply_as_branch(state, &pending, &request)?;
        let goes_on = tell_session(state, &pending, Some(name), &branches);
        Ok(Done::Branched {
            name,
            branches,
            session: pending.session().filter(|_| goes_on),
        })
    })?;
    Ok(Outcome::Clean)
}

async fn apply_so_far(
    turn: &Client,
    selection: &Selection,
    options: &ApplyOptions,
    reviewer: &impl Reviewer,
) -> Result<Outcome> {
    if options.branch.is_some() {
        let cause = format!(
            "turn {} is still running, and may yet change its commits",
            turn.turn
        );
        return Err(Error::new(Code::SessionBusy, cause).fix(format!(
            "end it with `agentnode stop {}`, or apply without `--branch`",
            turn.turn
        )));
    }
    let Some((pending, lent)) = selection.changes_of(turn, true)? else {
        return Ok(Outcome::Clean);
    };
    let outcome = apply_to_files(&turn.state, &pending, selection, options, reviewer).await?;
    // The files are in place, so the apply has succeeded.
    if let Err(error) = lent.note_applied() {
        warn(format!(
            "the turn's changes may list what was applied again: {error}"
        ));
    }
    Ok(outcome)
}

/// Has the session that made the changes go on from these branches. Returns whether it does.
fn tell_session(
    state: &State,
    pending: &Pending,
    current: Option<&str>,
    branches: &Branches,
) -> bool {
    let Some(mut session) = session_of(state, pending) else {
        return false;
    };
    if let Some(current) = current {
        session.branch = Some(current.into());
    }
    session.other_branches.extend(branches.other_names());
    let saved = session.save(state);
    if let Err(error) = &saved {
        warn(format!(
            "the session `{}` will get your files again: {error}",
            session.name
        ));
    }
    saved.is_ok()
}

async fn apply_to_files(
    state: &State,
    pending: &Pending,
    selection: &Selection,
    options: &ApplyOptions,
    reviewer: &impl Reviewer,
) -> Result<Outcome> {
    let mut review = selection.review(pending)?;
    if review.count() == 0 && pending.other_branches().is_empty() && pending.has_commits() {
        let cause = format!("{} made commits, and changed no file", origin_of(pending));
        return Err(Error::new(Code::ApplyFailed, cause)
            .fix("keep them with `--branch NAME`, or discard them"));
    }
    if let Some(drift) = workspace::branch_drift(pending) {
        warn(drift);
    }
    if pending.began_in_operation() && pending.head().is_some() {
        warn(
            "the agent went on with your merge or rebase, but this changes only your files; for its commits, `agentnode undo` and add `--branch NAME`",
        );
    }
    // Without its record, a file that an earlier `--step` wrote counts as the user's own edit.
    if !pending.is_patch()
        && let Ok(Some(record)) = Record::read(state, &pending.turn)
        && let Ok(timeline) = record.timeline()
    {
        let _ = timeline.follow_applied_steps(&mut review);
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
        let (applied, branches) =
            workspace::applying::apply(state, &review, options.applies_sensitive)?;
        if let Some(branches) = &branches {
            tell_session(state, pending, None, branches);
        }
        if !applied.marked.is_empty() {
            outcome = Outcome::Conflicts;
        }
        Ok(Done::Applied {
            counts: applied.counts,
            merged: applied.merged.iter().map(ToString::to_string).collect(),
            marked: applied.marked.iter().map(ToString::to_string).collect(),
            left: review.count_left(),
            partial: review.count_partial(),
            branches,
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
