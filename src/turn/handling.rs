//! What becomes of a turn's changes once they are pending: `--patch`, and `--apply`.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::Path;
use std::sync::Arc;

use super::report::Report;
use super::request::Handling;
use super::session::Session;
use crate::blocking;
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
use crate::state::{State, files};
use crate::workspace::{self, Pending, Review, Style};

pub struct Handler<'a> {
    pub state: &'a State,
    pub handling: &'a Handling,
    pub session: Option<Arc<Session>>,
    pub report: &'a mut Report,
}

impl Handler<'_> {
    pub async fn write_patch(&mut self) -> Result<()> {
        let Some(path) = self.handling.patch.clone() else {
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
        let handling = self.handling;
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
            if let Some(session) = self.session.clone() {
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
