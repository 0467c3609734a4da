//! `gc`: removes what nothing will use again. Unapplied changes go only when the user says so.

use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::detached::Detached;
use super::{review, setup};
use crate::error::Result;
use crate::package::Installed;
use crate::sandbox::{Runner, rescue_note, spares};
use crate::state::lease::Lease;
use crate::state::sessions::{self, Record};
use crate::state::trees::Tree;
use crate::workspace::{self, Pending};

/// A younger tree may belong to an install that is under way.
const BUILD_SETTLES_WITHIN: Duration = Duration::from_secs(3600);

pub struct Gc {
    /// What was used more recently stays.
    pub unused_for: Duration,
    pub drops_unapplied: bool,
    pub is_dry_run: bool,
}

#[derive(Serialize)]
pub struct Item {
    pub kind: &'static str,
    pub name: String,
    /// Why it stays. `None` if it goes.
    pub kept: Option<&'static str>,
}

const UNAPPLIED: &str = "it has unapplied changes";
const ELSEWHERE: &str = "its files are on another engine";
const NOT_REMOVED: &str = "it could not be removed";

impl Item {
    /// Whether `--unapplied` would remove it.
    pub fn is_kept_for_its_work(&self) -> bool {
        self.kept.is_some_and(|why| why != NOT_REMOVED)
    }
}

struct List {
    items: Vec<Item>,
    is_dry_run: bool,
}

impl List {
    /// Adds it, and returns whether to remove it now.
    fn goes(&mut self, kind: &'static str, name: String, kept: Option<&'static str>) -> bool {
        self.items.push(Item { kind, name, kept });
        kept.is_none() && !self.is_dry_run
    }

    fn last_stayed(&mut self) {
        if let Some(item) = self.items.last_mut() {
            item.kept = Some(NOT_REMOVED);
        }
    }
}

impl Gc {
    fn is_old(&self, used: impl Into<SystemTime>) -> bool {
        used.into()
            .elapsed()
            .is_ok_and(|age| age >= self.unused_for)
    }

    pub async fn run(&self, runner: &Runner) -> Result<Vec<Item>> {
        let state = &runner.state;
        let engine = runner.connect().await?;
        let mut list = List {
            items: Vec::new(),
            is_dry_run: self.is_dry_run,
        };
        for (name, _) in spares::ready(state)
            .into_iter()
            .filter(|_| engine.capabilities().keeps_spares)
        {
            list.goes("spare", name.to_string(), None);
        }
        spares::remove(state, &engine, |_| !self.is_dry_run).await?;
        let (all_pending, mut busy) = (Pending::all(state)?, Vec::new());
        for record in Record::all(state)? {
            let lock = sessions::lock(state, &record.name);
            let Some(record) = Record::load(state, &record.name)?
                .filter(|it| lock.is_ok() && self.is_old(it.used_at))
            else {
                busy.push(record.name);
                continue;
            };
            let has_changes = record.is_unfinished
                || all_pending
                    .iter()
                    .any(|pending| pending.session() == Some(&record.name));
            let its_engine = runner.preferring(record.engine.as_ref()).connect().await;
            let is_elsewhere = match &its_engine {
                Ok(engine) => crate::turn::check_not_elsewhere(engine, &record)
                    .await
                    .is_err(),
                Err(_) => true,
            };
            let kept = has_changes
                .then_some(UNAPPLIED)
                .or(is_elsewhere.then_some(ELSEWHERE));
            if list.goes(
                "session",
                record.name.to_string(),
                kept.filter(|_| !self.drops_unapplied),
            ) {
                super::sessions::remove(state, its_engine.as_ref().unwrap_or(&engine), &record)
                    .await?;
            }
        }
        for pending in all_pending.iter().filter(|it| {
            self.is_old(it.created_at()) && it.session().is_none_or(|name| !busy.contains(name))
        }) {
            if list.goes(
                "changes",
                pending.turn.to_string(),
                (!self.drops_unapplied).then_some("they are unapplied"),
            ) {
                let dropped = workspace::discard(pending);
                review::record(state, "discard", pending, &dropped).and(dropped)?;
            }
        }
        for turn in Detached::all(state)
            .iter()
            .filter(|turn| !turn.is_running() && self.is_old(turn.started_at))
        {
            if list.goes("log", turn.id.to_string(), None) && !turn.delete() {
                list.last_stayed();
            }
        }
        for (dir, _) in setup::cached(state)
            .into_iter()
            .filter(|(_, used)| self.is_old(*used))
        {
            let name = dir.file_name().unwrap_or_default().to_string_lossy().into();
            if list.goes("setup", name, None) && std::fs::remove_dir_all(dir).is_err() {
                list.last_stayed();
            }
        }
        let is_settled =
            |built: SystemTime| built.elapsed().is_ok_and(|age| age > BUILD_SETTLES_WITHIN);
        for (tree, _) in Tree::all(state)
            .iter()
            .filter(|(tree, built)| is_settled(*built) && !Installed::any_uses(state, tree))
        {
            if list.goes("tree", tree.sha256.clone(), None) && !tree.delete(state) {
                list.last_stayed();
            }
        }
        // Once its lease is gone, what it left is a stray, and goes with the next turn on that engine.
        for lease in Lease::abandoned(state) {
            let Some(engine) = lease.noted_engine() else {
                continue;
            };
            if lease.since_touched() < self.unused_for {
                continue;
            }
            let has_changes = rescue_note::exists(state, &lease.turn) && !self.drops_unapplied;
            if list.goes(
                "lease",
                format!("{} on {engine}", lease.turn),
                has_changes.then_some(UNAPPLIED),
            ) {
                lease.release();
            }
        }
        for turn in engine
            .turns_present()
            .await?
            .iter()
            .filter(|turn| !Lease::exists(state, turn))
        {
            if list.goes("container", turn.to_string(), None) {
                engine.clean_up(turn).await?;
            }
        }
        // After the containers, which may have held some.
        // Listed before the records are read, so that a new session's volumes are either recorded or in use.
        let volumes = engine.lasting_volumes().await?;
        let trees = Tree::all(state).into_iter().map(|(tree, _)| tree.sha256);
        let owners: Vec<_> = Record::all(state)?
            .iter()
            .map(|record| record.id.to_string())
            .chain(trees)
            .collect();
        // A damaged record may be mended, and doesn't say which volumes are its own.
        let has_damaged = sessions::names(state)
            .iter()
            .any(|name| sessions::is_damaged(state, name));
        let may_be_its = |volume: &str| has_damaged && volume.starts_with("agentnode-session-");
        for (volume, _) in volumes
            .iter()
            .filter(|(volume, owner)| !owners.contains(owner) && !may_be_its(volume))
        {
            if list.goes("volume", volume.clone(), None)
                && !engine.remove_volume_if_unused(volume).await
            {
                list.last_stayed();
            }
        }
        if !self.is_dry_run {
            // What a killed command was writing. Nothing takes an hour over one.
            let written_in = ["", "live", "receipts", "spend"]
                .into_iter()
                .flat_map(|dir| state.root().join(dir).read_dir());
            let staged = written_in
                .flatten()
                .flatten()
                .filter(|file| file.file_name().as_encoded_bytes().starts_with(b".tmp"));
            let stale = staged.filter(|file| {
                file.metadata()
                    .and_then(|it| it.modified())
                    .is_ok_and(is_settled)
            });
            stale.for_each(|file| _ = std::fs::remove_file(file.path()));
            engine.remove_support(self.unused_for.is_zero()).await?;
        }
        Ok(list.items)
    }
}
