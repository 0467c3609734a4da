//! A turn's part in the copy of its workspace that its engine keeps between turns.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::plan::Plan;
use crate::engine::Engine;
use crate::error::{Code, Context, Result};
use crate::sandbox::{Handle, sent};
use crate::state::lease::Lease;
use crate::state::{State, files};
use crate::workspace::{Earlier, Kept, Snapshot};

/// Part of the key, so a copy whose record has another format is never claimed.
const VERSION: u32 = 1;
/// A copy is dropped once it holds this much more than twice the user's files. The next turn would have to
/// delete what this one left.
const SLACK: u64 = 1 << 30;

#[derive(Clone)]
pub struct KeptCopy {
    key: String,
    scratch: PathBuf,
    setup: String,
    /// Whether an earlier turn had this workspace.
    pub was_claimed: bool,
    /// In bytes: what it may hold at the turn's end. Until it is noted, nothing is kept.
    worth_keeping: Option<u64>,
}

impl KeptCopy {
    /// `None` for a turn whose workspace is not to be kept. `setup` is the key of its setup step.
    pub async fn claim(
        state: &State,
        engine: &Engine,
        lease: &Lease,
        plan: &Plan,
        setup: Option<&String>,
    ) -> Result<Option<Self>> {
        let is_plain =
            plan.session.is_none() && plan.contents.kept_as.is_none() && plan.on_top_of.is_none();
        let Some(dir) = plan
            .policy
            .workspace
            .as_ref()
            .filter(|_| is_plain && engine.capabilities().keeps_copies)
        else {
            return Ok(None);
        };
        let copying = &plan.policy.copying;
        let choice = (
            &copying.include,
            &copying.exclude,
            &copying.refs,
            copying.history,
        );
        let described = format!(
            "{VERSION} {} {dir:?} {choice:?} {}",
            env!("CARGO_PKG_VERSION"),
            plan.policy.limits.disk_bytes
        );
        let mut copy = Self {
            key: hex::encode(&Sha256::digest(described)[..8]),
            scratch: state.scratch_dir(&lease.turn)?,
            setup: setup.cloned().unwrap_or_default(),
            was_claimed: false,
            worth_keeping: None,
        };
        // From here on, the turn may have something there.
        lease.note_engine(&engine.address())?;
        copy.was_claimed = engine
            .claim_copy(&copy.key, &lease.turn, &copy.record())
            .await;
        if !copy.was_claimed {
            lease.note_removal();
        }
        Ok(Some(copy))
    }

    fn record(&self) -> PathBuf {
        self.scratch.join("record")
    }

    /// What its workspace was sent before its last command. A record that can't be read stands for nothing.
    pub fn earlier(&self) -> Result<Earlier> {
        if let Some(earlier) = self.recorded() {
            return Ok(earlier);
        }
        let record = self.record();
        let _ = fs::remove_dir_all(&record);
        files::create_private_dir(&record).context(Code::StateFailed, || {
            format!("cannot create `{}`", record.display())
        })?;
        let mut earlier = sent::empty(&self.scratch)?;
        earlier.kept = Some(Kept::new(&record, &self.setup));
        Ok(earlier)
    }

    fn recorded(&self) -> Option<Earlier> {
        let record = self.record();
        let kept = Kept::load(&record, &self.setup).ok()?;
        let mut earlier = sent::load(&record).ok()?;
        fs::rename(record.join(sent::SPOOL), self.scratch.join(sent::SPOOL)).ok()?;
        fs::remove_file(record.join(sent::CONTENTS)).ok()?;
        earlier.kept = Some(kept);
        Some(earlier)
    }

    /// Before the command starts, as nothing that is learnt afterwards can be trusted. `stored_in` has the
    /// snapshot already, if it is given.
    pub fn note(&mut self, snapshot: &mut Snapshot, stored_in: Option<&Path>) {
        let (files, spool) = snapshot.sizes();
        let most = 2 * files + SLACK;
        let noted = self.write_record(snapshot, stored_in);
        self.worth_keeping = (noted.is_ok() && spool <= most).then_some(most);
    }

    fn write_record(&self, snapshot: &mut Snapshot, stored_in: Option<&Path>) -> io::Result<()> {
        snapshot
            .kept
            .take()
            .ok_or(io::ErrorKind::NotFound)?
            .save()?;
        if stored_in.is_none() {
            sent::save(&self.scratch, snapshot, sent::Outlasts::TheRunner)
                .map_err(io::Error::other)?;
        }
        // The turn may later replace its own list, and add to the spool. Neither changes what these stand for.
        for name in [sent::SPOOL, sent::CONTENTS] {
            fs::hard_link(
                stored_in.unwrap_or(&self.scratch).join(name),
                self.record().join(name),
            )?;
        }
        Ok(())
    }

    /// Only once no process of a command is left, and its changes are safe. Returns whether it was worth it.
    pub fn keep(self, engine: &Engine, sandbox: &Handle) -> bool {
        let is_worth_it = self
            .worth_keeping
            .is_some_and(|most| sandbox.disk_used() <= most);
        if is_worth_it {
            engine.keep_copy(&self.key, &sandbox.container, &self.record());
        }
        is_worth_it
    }
}
