//! What comes out of a turn: its changes, and its outputs.

use std::sync::Arc;

use super::plan::Plan;
use super::report::Report;
use super::session::Session;
use super::transfers;
use crate::blocking;
use crate::error::Result;
use crate::policy::{Name, Policy, with_more_allowed};
use crate::sandbox::Sandbox;
use crate::state::State;
use crate::workspace::{self, Counts, Destination, Pending, Selection, Snapshot};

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
        let Some(earlier) = self.plan.on_top_of.as_ref().filter(|_| self.plan.is_trial) else {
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
}
