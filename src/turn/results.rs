//! What comes out of a turn: its changes, its outputs, its patch, and `--apply`.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::Path;
use std::sync::Arc;

use super::plan::Plan;
use super::report::Report;
use super::session::Session;
use super::transfers;
use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Name, Policy, with_more_allowed};
use crate::sandbox::Sandbox;
use crate::state::{State, files};
use crate::workspace::{self, Counts, Destination, Pending, Review, Selection, Snapshot, Style};

const MAX_CHANGES: u64 = 2 << 30;

pub struct Results<'a> {
    pub state: &'a State,
    pub plan: &'a Plan,
    pub report: &'a mut Report,
    /// As `--engine` named it.
    pub engine: Option<&'a String>,
}

/// Where a turn's changes are stored. Temporary files go with `lease`.
pub fn destination(
    state: &State,
    turn: &Name,
    lease: &Name,
    session: Option<&Session>,
    prompt: Option<String>,
    policy: &Policy,
) -> Result<Destination> {
    let record = session.map(|session| session.record().clone());
    Ok(Destination {
        place: Pending::place_for(state, turn),
        scratch: state.scratch_dir(lease)?,
        session: record.as_ref().map(|record| record.name.clone()),
        session_id: record.map(|record| record.id),
        agent: policy.agent.clone(),
        prompt,
        max_bytes: policy.limits.disk_bytes.min(MAX_CHANGES),
    })
}

impl Results<'_> {
    /// Stores the changes as pending. Returns the snapshot, which a session keeps.
    pub async fn gather(&mut self, sandbox: &mut Sandbox, snapshot: Snapshot) -> Result<Snapshot> {
        let Some(selection) = Selection::of(&self.plan.policy, self.state)? else {
            return Ok(snapshot);
        };
        let receipt = &self.report.receipt;
        let destination = destination(
            self.state,
            &receipt.id,
            &receipt.id,
            self.plan.session.as_deref(),
            self.plan.headline.clone(),
            &self.plan.policy,
        )?;
        let (gathered, snapshot) = sandbox.gather(snapshot, selection, destination).await?;
        tracing::debug!("changes gathered");
        self.report.receipt.changes.counts = gathered.counts;
        self.report.gathered = gathered;
        if let Some(pending) = Pending::of_turn(self.state, &self.report.receipt.id)? {
            self.keep_grants_with(&pending);
            self.compare_with_earlier(&pending)?;
        }
        Ok(snapshot)
    }

    fn keep_grants_with(&self, pending: &Pending) {
        let Some(mut lasting) = self.plan.lasting.clone() else {
            return;
        };
        lasting.engine = self.engine.cloned();
        for widened in &self.report.receipt.widened {
            if let ("network.allow", Some(grants)) =
                (widened.key.as_str(), widened.value.as_array())
            {
                lasting.policy = with_more_allowed(&lasting.policy, grants);
            }
        }
        // Without it, as on a full disk, a command on these changes gets what their receipt lists.
        let _ = pending.save_note(&lasting);
    }

    /// Running the tests on a turn's changes must not leave a second copy of them.
    fn compare_with_earlier(&mut self, pending: &Pending) -> Result<()> {
        let Some(earlier) = &self.plan.on_top_of else {
            return Ok(());
        };
        if !pending.has_commits() && pending.has_same_files_as(earlier).unwrap_or(false) {
            self.report.receipt.changes.counts = Counts::default();
            return workspace::discard(pending);
        }
        let notice = format!(
            "this turn's changes have those of turn {} in them, which are still pending too",
            earlier.turn
        );
        self.report.notices.push(notice);
        Ok(())
    }

    /// Outputs come out however the command ended, since a report matters most after a failure.
    pub async fn copy_out(&mut self, sandbox: &mut Sandbox, status: u8) -> Result<()> {
        const STEP: &str = "cannot copy the results out";
        let policy = &self.plan.policy;
        if status == 0 && !self.plan.contents.collections.is_empty() {
            let contents = Arc::clone(&self.plan.contents);
            let collecting = sandbox.with_files(STEP, move |files| {
                for collection in &contents.collections {
                    collection.collect(&mut *files)?;
                }
                Ok(())
            });
            collecting.await?;
        }
        for output in &policy.copying.outputs {
            let output = output.clone();
            let scratch = self.state.scratch_dir(&self.report.receipt.id)?;
            let collection =
                transfers::collection_for(&output, &scratch, policy.limits.disk_bytes)?;
            let collecting = sandbox.with_files(STEP, move |files| {
                collection.collect(files)?;
                Ok(collection)
            });
            let collection = collecting.await?;
            let guarded = if self.plan.handling.applies_sensitive {
                None
            } else {
                policy.workspace.clone()
            };
            match blocking::run(move || {
                transfers::write_out(&output, &collection, guarded.as_deref())
            })
            .await
            {
                Ok(path) => self.report.outputs.push(path),
                // A command that failed may well not have made it.
                Err(error) if status != 0 => self.report.notices.push(error.message),
                Err(error) => self.report.add_error(error),
            }
        }
        Ok(())
    }

    pub async fn write_patch(&mut self) -> Result<()> {
        let Some(path) = self.plan.handling.patch.clone() else {
            return Ok(());
        };
        if !self.report.has_result() {
            return Ok(());
        }
        let state = self.state.clone();
        let turn = self.report.receipt.id.clone();
        if self.report.gathered.over_limit.count > 0 {
            return Err(Error::new(
                Code::OutputFailed,
                "no patch was written, since some changes were left out",
            )
            .fix(format!("`agentnode diff --binary {turn}` prints the rest")));
        }
        // A long diff must not hold up the heartbeats of a batch's other turns.
        self.report.receipt.changes.patch_sha256 =
            blocking::run(move || write_patch(&state, &turn, &path)).await?;
        Ok(())
    }

    /// Only the whole work of a command that succeeded is applied.
    pub async fn apply_if_asked(&mut self) -> Result<()> {
        let handling = &self.plan.handling;
        if !handling.apply {
            return Ok(());
        }
        if self.report.asked_to_stop {
            self.report
                .notices
                .push("nothing was applied, since the turn was interrupted".into());
            return Ok(());
        }
        if self.report.exit_status() != 0 {
            return Ok(());
        }
        let turn = &self.report.receipt.id;
        if self.report.gathered.over_limit.count > 0 {
            return Err(Error::new(
                Code::ApplyFailed,
                "nothing was applied, since some changes were left out",
            )
            .fix(format!("review the rest with `agentnode diff {turn}`")));
        }
        let Some(pending) = Pending::of_turn(self.state, turn)? else {
            return Ok(());
        };
        let state = self.state.clone();
        let applies_sensitive = handling.applies_sensitive;
        let applying = blocking::run(move || {
            let review = Review::of(&pending)?;
            if !applies_sensitive {
                review.refuse_sensitive()?;
            }
            let drift = workspace::branch_drift(&pending);
            Ok((
                workspace::applying::apply(&state, &review, applies_sensitive)?,
                drift,
            ))
        });
        let ((applied, branches), drift) = applying.await?;
        if let Some(branches) = branches {
            self.report.notices.extend(branches.notices());
            if let Some(session) = self.plan.session.clone() {
                blocking::run(move || session.note_branches(branches.other_names())).await?;
            }
        }
        self.report.notices.extend(drift);
        for path in applied.merged {
            self.report
                .notices
                .push(format!("merged with your own edit: {path}"));
        }
        self.report.receipt.changes.applied = true;
        Ok(())
    }
}

/// Returns its hash.
fn write_patch(state: &State, turn: &Name, path: &Path) -> Result<Option<String>> {
    let pending = Pending::of_turn(state, turn)?;
    let review = pending.as_ref().map(Review::of).transpose()?;
    let scratch = state.scratch_dir(turn)?;
    let mut hash = None;
    let write = |file: &mut File| {
        let mut patch = tempfile::tempfile_in(scratch)?;
        if let Some(review) = review {
            let style = Style::Exact { with_binary: true };
            review
                .write_diff(style, &mut BufWriter::new(&patch))
                .map_err(io::Error::other)?;
        }
        patch.rewind()?;
        let (_, sha256) = files::copy_hashing(&mut patch, file)?;
        hash = Some(sha256);
        Ok(())
    };
    files::write_for_user(path, write).context(Code::OutputFailed, || {
        format!("cannot write `{}`", path.display())
    })?;
    Ok(hash)
}
