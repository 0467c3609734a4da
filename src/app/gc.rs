//! `gc`: removes what nothing will use again. Unapplied changes go only when the user says so.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::detached::Detached;
use super::{images, review, setup};
use crate::engine::Engine;
#[cfg(target_os = "linux")]
use crate::engine::Native;
use crate::error::{Code, Result};
use crate::sandbox::{Runner, rescue_note, spares};
use crate::state::lease::Lease;
use crate::state::sessions::{self, Record};
use crate::state::trees::Tree;
use crate::state::{State, pins};
use crate::turn::is_of_session;
use crate::workspace::{self, Pending, undo_stack};
use crate::{record, warnings};

/// A younger tree or temporary file may belong to a command that is under way.
const STALE_AFTER: Duration = Duration::from_secs(3600);

pub struct Gc {
    /// What was used more recently stays.
    pub unused_for: Duration,
    /// Of all the records of steps together.
    pub max_record_bytes: u64,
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
        let engines = engines_to_clear(runner).await?;
        let mut list = List {
            items: Vec::new(),
            is_dry_run: self.is_dry_run,
        };
        for engine in &engines {
            self.spares(state, engine, &mut list).await?;
        }
        let pending = Pending::all(state)?;
        let in_use = self
            .sessions(runner, &engines[0], &pending, &mut list)
            .await?;
        self.changes(state, &pending, &in_use, &mut list)?;
        self.passed_over(state, &mut list)?;
        self.records(state, &in_use, &mut list);
        self.undo_records(state, &mut list);
        self.logs_and_setups(state, &mut list);
        self.environments(runner, &mut list).await?;
        #[cfg(feature = "packages")]
        trees(state, &mut list);
        self.leases(state, &mut list);
        for engine in &engines {
            containers(state, engine, &mut list).await?;
            // After the containers, which may have held some.
            volumes(state, engine, &mut list).await?;
            #[cfg(target_os = "linux")]
            if let Engine::Native(native) = engine {
                self.copies(native, &mut list).await;
                images(state, native, &mut list).await?;
            }
            if !self.is_dry_run {
                engine.remove_support(self.unused_for.is_zero()).await?;
            }
        }
        if !self.is_dry_run {
            remove_temporary_files(state.root());
        }
        Ok(list.items)
    }

    #[cfg(target_os = "linux")]
    async fn copies(&self, native: &Native, list: &mut List) {
        for (name, used) in native.copies() {
            if self.is_old(used)
                && list.goes("copy", format!("{name:.16}"), None)
                && !native.remove_copy(&name).await
            {
                list.last_stayed();
            }
        }
    }

    async fn spares(&self, state: &State, engine: &Engine, list: &mut List) -> Result<()> {
        if engine.capabilities().keeps_spares {
            for (name, _) in spares::ready(state, Some(engine)) {
                list.goes("spare", name.to_string(), None);
            }
        }
        spares::remove(state, engine, |_| !self.is_dry_run).await?;
        Ok(())
    }

    /// Returns those that are running, or were used lately.
    async fn sessions(
        &self,
        runner: &Runner,
        engine: &Engine,
        pending: &[Pending],
        list: &mut List,
    ) -> Result<Vec<Record>> {
        let state = &runner.state;
        let mut in_use = Vec::new();
        for listed in Record::all(state)? {
            let lock = listed.lock(state);
            // It may have been used between the listing and the lock.
            let record = match listed.reload(state)? {
                Some(record) if lock.is_ok() && self.is_old(record.used_at) => record,
                _ => {
                    in_use.push(listed);
                    continue;
                }
            };
            let has_changes = record.is_unfinished
                || pending
                    .iter()
                    .any(|pending| is_of_session(pending, &record));
            let its_engine = runner.for_session(&record).connect().await;
            let is_elsewhere = match &its_engine {
                Ok(engine) => crate::turn::check_not_elsewhere(engine, &record)
                    .await
                    .is_err(),
                Err(_) => true,
            };
            let kept = if self.drops_unapplied {
                None
            } else if has_changes {
                Some(UNAPPLIED)
            } else {
                is_elsewhere.then_some(ELSEWHERE)
            };
            if list.goes("session", record.name.to_string(), kept) {
                super::sessions::remove(state, its_engine.as_ref().unwrap_or(engine), &record)
                    .await?;
            }
        }
        Ok(in_use)
    }

    fn changes(
        &self,
        state: &State,
        all: &[Pending],
        sessions_in_use: &[Record],
        list: &mut List,
    ) -> Result<()> {
        for pending in all {
            let is_in_use = sessions_in_use
                .iter()
                .any(|record| is_of_session(pending, record));
            if is_in_use || !self.is_old(pending.created_at()) {
                continue;
            }
            let kept = (!self.drops_unapplied).then_some("they are unapplied");
            if list.goes("changes", pending.turn.to_string(), kept) {
                let dropped = workspace::discard(pending);
                review::record(state, "discard", pending, &dropped)?;
                dropped?;
            }
        }
        Ok(())
    }

    fn passed_over(&self, state: &State, list: &mut List) -> Result<()> {
        for changes in Pending::all_passed_over(state)? {
            if self.is_old(changes.created_at())
                && list.goes("attempt", changes.turn.to_string(), None)
            {
                workspace::discard(&changes)?;
            }
        }
        Ok(())
    }

    /// The old ones go, but for those of a session in use; and then the oldest, until the rest fit.
    fn records(&self, state: &State, sessions_in_use: &[Record], list: &mut List) {
        let mut all = record::all(state);
        all.retain(|stored| !Lease::exists(state, &stored.turn));
        let mut kept = Vec::new();
        let mut going = Vec::new();
        for stored in all {
            let opened = record::Record::open(state, &stored.turn).ok().flatten();
            let session = opened.and_then(|record| record.header.session_id);
            let is_in_use = sessions_in_use
                .iter()
                .any(|used| Some(&used.id) == session.as_ref());
            if self.is_old(stored.written_at) && !is_in_use {
                going.push(stored);
            } else {
                kept.push(stored);
            }
        }
        let mut bytes: u64 = kept.iter().map(|stored| stored.bytes).sum();
        for stored in kept {
            if bytes > self.max_record_bytes {
                bytes -= stored.bytes;
                going.push(stored);
            }
        }
        for stored in going {
            if list.goes("record", stored.turn.to_string(), None)
                && record::remove(state, &stored.turn).is_err()
            {
                list.last_stayed();
            }
        }
    }

    fn undo_records(&self, state: &State, list: &mut List) {
        for entry in undo_stack::Entry::all(state) {
            if !entry.has_expired() && !self.is_old(entry.made_at) {
                continue;
            }
            if list.goes("undo", entry.turn.to_string(), None) && entry.remove().is_err() {
                list.last_stayed();
            }
        }
    }

    fn logs_and_setups(&self, state: &State, list: &mut List) {
        for turn in Detached::all(state) {
            if turn.is_running() || !self.is_old(turn.started_at) {
                continue;
            }
            if list.goes("log", turn.id.to_string(), None) && !turn.delete() {
                list.last_stayed();
            }
        }
        for (dir, used) in setup::cached(state) {
            if !self.is_old(used) {
                continue;
            }
            let name = dir.file_name().unwrap_or_default().to_string_lossy().into();
            if list.goes("setup", name, None) && std::fs::remove_dir_all(dir).is_err() {
                list.last_stayed();
            }
        }
    }

    /// One that is needed again is built again.
    async fn environments(&self, runner: &Runner, list: &mut List) -> Result<()> {
        let sessions = Record::readable(&runner.state);
        for (name, pinned) in pins::load(&runner.state)? {
            let is_a_sessions = sessions
                .iter()
                .any(|record| record.built_image.as_ref() == Some(&pinned.image));
            if pinned.used_at.is_some_and(|used| self.is_old(used))
                && !is_a_sessions
                && list.goes("environment", name.to_string(), None)
            {
                images::unpin(runner, &name).await?;
            }
        }
        Ok(())
    }

    /// Once its lease is gone, what a turn left is a stray, and goes with the next turn on that
    /// engine.
    fn leases(&self, state: &State, list: &mut List) {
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
    }
}

fn is_stale(written: SystemTime) -> bool {
    written.elapsed().is_ok_and(|age| age > STALE_AFTER)
}

#[cfg(feature = "packages")]
fn trees(state: &State, list: &mut List) {
    for (tree, built) in Tree::all(state) {
        if !is_stale(built) || crate::package::Installed::any_uses(state, &tree) {
            continue;
        }
        if list.goes("tree", tree.sha256.clone(), None) && !tree.delete(state) {
            list.last_stayed();
        }
    }
}

async fn containers(state: &State, engine: &Engine, list: &mut List) -> Result<()> {
    for turn in &engine.turns_present().await? {
        if !Lease::exists(state, turn) && list.goes("container", turn.to_string(), None) {
            engine.clean_up(turn).await?;
        }
    }
    Ok(())
}

async fn volumes(state: &State, engine: &Engine, list: &mut List) -> Result<()> {
    // Listed before the records are read, so that a new session's are either recorded or in use.
    let volumes = engine.lasting_volumes().await?;
    let mut cached = setup::underlay_ids(state);
    cached.extend(Tree::all(state).into_iter().map(|(tree, _)| tree.sha256));
    let records = Record::all(state)?;
    // A damaged record may be mended, and doesn't say which volumes are its own.
    let has_damaged = sessions::keys(state)
        .iter()
        .any(|key| sessions::is_damaged(state, key));
    for (volume, owner) in &volumes {
        let is_owned = cached.contains(owner) || records.iter().any(|record| record.owns(owner));
        if is_owned || (has_damaged && volume.starts_with("agentnode-session-")) {
            continue;
        }
        if list.goes("volume", volume.clone(), None)
            && !engine.remove_volume_if_unused(volume).await
        {
            list.last_stayed();
        }
    }
    Ok(())
}

/// The chosen one comes first. There is at least one.
async fn engines_to_clear(runner: &Runner) -> Result<Vec<Engine>> {
    let Some(native) = Engine::native_if_used(&runner.state) else {
        return Ok(vec![runner.connect().await?]);
    };
    match runner.connect().await {
        Ok(chosen) if chosen.address() == native.address() => Ok(vec![native]),
        Ok(chosen) => Ok(vec![chosen, native]),
        Err(error) if error.code == Code::EngineUnavailable => {
            warnings::warn(format!("{error}; only the native engine is cleared up"));
            Ok(vec![native])
        }
        Err(error) => Err(error),
    }
}

/// Those of the native engine that nothing names: no pin, no session, and no turn whose changes still wait.
#[cfg(target_os = "linux")]
async fn images(state: &State, native: &Native, list: &mut List) -> Result<()> {
    let Some(_no_new_image) = pins::lock_images_for_gc(state)? else {
        return Ok(());
    };
    let mut named = vec![crate::sandbox::image::pin_of(state, None)?.to_string()];
    named.extend(
        pins::load(state)?
            .values()
            .map(|pinned| pinned.image.to_string()),
    );
    for record in Record::readable(state) {
        named.extend(record.built_image.map(String::from));
        named.push(record.policy);
    }
    for note in rescue_note::stranded(state) {
        named.push(note.spec.image().to_string());
    }
    let store = native.store();
    let all = store.all();
    let is_named = |pin: &crate::policy::Pin| named.iter().any(|text| text.contains(pin.digest()));
    for (pin, image) in all
        .iter()
        .filter(|(pin, image)| *pin == image.id && store.holds(image))
    {
        let is_used = all
            .iter()
            .any(|(other, same)| same.id == image.id && is_named(other));
        if !is_used
            && list.goes("image", pin.to_string(), None)
            && !native.remove_image(pin, false).await
        {
            list.last_stayed();
        }
    }
    if !list.is_dry_run {
        store.remove_unfinished();
    }
    Ok(())
}

/// Removes what killed commands were writing in the state directory.
fn remove_temporary_files(root: &Path) {
    for dir in ["", "live", "receipts", "spend"] {
        for file in stale_temporaries(&root.join(dir)) {
            let _ = std::fs::remove_file(file);
        }
    }
    // `apply`, `discard` and `diff` each work in directories of their own.
    for parent in ["scratch", undo_stack::DIR] {
        for dir in stale_temporaries(&root.join(parent)) {
            let _ = std::fs::remove_dir_all(dir);
        }
    }
}

fn stale_temporaries(dir: &Path) -> Vec<PathBuf> {
    let mut stale = Vec::new();
    for entry in dir.read_dir().into_iter().flatten().flatten() {
        let written = entry.metadata().and_then(|metadata| metadata.modified());
        if entry.file_name().as_encoded_bytes().starts_with(b".tmp") && written.is_ok_and(is_stale)
        {
            stale.push(entry.path());
        }
    }
    stale
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn only_the_old_temporary_directories_of_scratch_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let scratch = root.path().join("scratch");
        for (name, minutes) in [(".tmpOld", 61), (".tmpNew", 59), ("of-a-lease", 61)] {
            let dir = scratch.join(name);
            fs::create_dir_all(dir.join("inner")).unwrap();
            let written = SystemTime::now() - Duration::from_secs(60 * minutes);
            File::open(dir).unwrap().set_modified(written).unwrap();
        }
        remove_temporary_files(root.path());
        assert!(!scratch.join(".tmpOld").exists());
        assert!(scratch.join(".tmpNew/inner").exists());
        assert!(scratch.join("of-a-lease/inner").exists());
    }
}
