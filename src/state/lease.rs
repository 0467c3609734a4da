//! Tells a live turn from one whose runner died.
//!
//! A runner holds a lock on `live/<turn>` from before it makes anything until it has cleaned up.
//! The kernel frees the lock however the runner ends, so a file that can be locked is an orphan's.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use super::{State, files};
use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;

const DIR: &str = "live";
const PARKED: &str = "spares";
const ENGINE_NOTE: &str = "engine";
/// The engine finishes a request even if its sender has died. This is time enough for one.
const REQUEST_LANDS_WITHIN: Duration = Duration::from_millis(1500);

pub struct Lease {
    pub turn: Name,
    state: State,
    file: File,
    /// Whether this process has asked an engine for something that may still be there.
    is_on_engine: AtomicBool,
}

fn path(state: &State, turn: &Name) -> PathBuf {
    state.root().join(DIR).join(turn.as_str())
}

/// `None` if the file exists. It is locked before it has its name, so that it is never seen
/// unlocked.
fn create_locked(dir: &Path, path: &Path, note: &[u8]) -> io::Result<Option<File>> {
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.as_file().lock()?;
    file.write_all(note)?;
    match file.persist_noclobber(path) {
        Ok(file) => Ok(Some(file)),
        Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
        Err(failure) => Err(failure.error),
    }
}

impl Lease {
    fn holding(state: &State, turn: Name, file: File) -> Self {
        Self {
            turn,
            state: state.clone(),
            file,
            is_on_engine: AtomicBool::new(false),
        }
    }

    /// For work that is no turn.
    pub fn take_unnamed(state: &State, note: &[u8]) -> Result<Self> {
        Self::take(state, &Name::random(), note)?
            .ok_or_else(|| Error::new(Code::StateFailed, "a random name was taken"))
    }

    /// `None` if the name is taken. `note` is left for whoever finds the lease abandoned.
    pub fn take(state: &State, turn: &Name, note: &[u8]) -> Result<Option<Self>> {
        let dir = state.dir(DIR)?;
        let path = dir.join(turn.as_str());
        let file = create_locked(&dir, &path, note).context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })?;
        Ok(file.map(|file| Self::holding(state, turn.clone(), file)))
    }

    /// Takes over the leases whose runners died.
    pub fn abandoned(state: &State) -> Vec<Self> {
        let dir = state.root().join(DIR);
        let mut leases = Vec::new();
        for turn in files::names_in(&dir) {
            // Its runner may have released it between the open and the lock, and then it has no
            // link.
            if let Ok(file) = File::open(dir.join(turn.as_str()))
                && file.try_lock().is_ok()
                && file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
            {
                leases.push(Self::holding(state, turn, file));
            }
        }
        leases
    }

    /// The notes of the turns whose runners are alive.
    pub fn live_notes(state: &State) -> Vec<Vec<u8>> {
        let dir = state.root().join(DIR);
        let live = files::names_in(&dir)
            .into_iter()
            .filter(|turn| Self::is_held(state, turn));
        live.filter_map(|turn| fs::read(dir.join(turn.as_str())).ok())
            .collect()
    }

    /// Without those that are parked.
    pub fn count(state: &State) -> usize {
        files::names_in(&state.root().join(DIR)).len()
    }

    /// Live, abandoned or parked.
    pub fn exists(state: &State, turn: &Name) -> bool {
        // It may be moved, either way, between two looks.
        [DIR, PARKED, DIR]
            .iter()
            .any(|dir| state.root().join(dir).join(turn.as_str()).exists())
    }

    /// Puts it where nobody holds it and no sweep takes it.
    pub fn park(mut self, state: &State, note: &[u8]) -> Result<()> {
        let parked = state.dir(PARKED)?.join(self.turn.as_str());
        let step = || format!("cannot write `{}`", parked.display());
        self.file.write_all(note).context(Code::StateFailed, step)?;
        fs::rename(path(state, &self.turn), &parked).context(Code::StateFailed, step)
    }

    /// Each with its note.
    pub fn parked(state: &State) -> Vec<(Name, Vec<u8>)> {
        let dir = state.root().join(PARKED);
        let mut parked = Vec::new();
        for name in files::names_in(&dir) {
            if let Ok(note) = fs::read(dir.join(name.as_str())) {
                parked.push((name, note));
            }
        }
        parked
    }

    /// Of all who try, one gets it, since only one can move it.
    pub fn unpark(state: &State, name: &Name) -> Option<Self> {
        let [parked, path] = [PARKED, DIR].map(|dir| state.root().join(dir).join(name.as_str()));
        let file = File::open(&parked).ok()?;
        file.try_lock().ok()?;
        fs::rename(parked, &path).ok()?;
        Some(Self::holding(state, name.clone(), file))
    }

    /// For another process, which then holds the lease too.
    pub fn shared(&self) -> io::Result<File> {
        self.file.try_clone()
    }

    pub fn inherited(state: &State, turn: Name, file: File) -> Self {
        Self::holding(state, turn, file)
    }

    /// Whether the turn's runner, or someone clearing up after it, is alive.
    pub fn is_held(state: &State, turn: &Name) -> bool {
        File::open(path(state, turn)).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    pub fn note(&self) -> Vec<u8> {
        let mut note = Vec::new();
        let _ = (&self.file).read_to_end(&mut note);
        note
    }

    /// Once it has been acted on. This needs no room on the disk, and is no `touch`.
    pub fn clear_note(&self) {
        let touched = self
            .file
            .metadata()
            .and_then(|metadata| metadata.modified());
        let emptied = File::options()
            .write(true)
            .truncate(true)
            .open(path(&self.state, &self.turn));
        if let Ok(file) = emptied
            && let Ok(touched) = touched
        {
            let _ = file.set_modified(touched);
        }
    }

    /// Marks that a request which makes something is about to go to the engine.
    pub fn touch(&self) {
        let _ = self.file.set_modified(SystemTime::now());
    }

    pub fn since_touched(&self) -> Duration {
        let touched = self
            .file
            .metadata()
            .and_then(|metadata| metadata.modified());
        touched
            .ok()
            .and_then(|touched| touched.elapsed().ok())
            .unwrap_or_default()
    }

    /// Waits for what its holder last asked of the engine to be made, so that it can be removed.
    pub async fn let_requests_land(&self) {
        tokio::time::sleep(REQUEST_LANDS_WITHIN.saturating_sub(self.since_touched())).await;
    }

    /// Tells a later sweep which engine to look on. From now until `note_removal`, the lease can't
    /// be released.
    pub fn note_engine(&self, address: &str) -> Result<()> {
        let path = self.state.scratch_dir(&self.turn)?.join(ENGINE_NOTE);
        fs::write(&path, address).context(Code::StateFailed, || {
            format!("cannot write `{}`", path.display())
        })?;
        self.is_on_engine.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub fn noted_engine(&self) -> Option<String> {
        let noted = fs::read_to_string(self.state.scratch_path(&self.turn).join(ENGINE_NOTE));
        noted.ok().filter(|address| !address.is_empty())
    }

    pub fn is_on_engine(&self) -> bool {
        self.is_on_engine.load(Ordering::Relaxed)
    }

    /// Once the engine has confirmed that nothing with this lease's label is left.
    pub fn note_removal(&self) {
        self.is_on_engine.store(false, Ordering::Relaxed);
    }

    /// Says that nothing is left to clean up, unless the engine may still hold something. A lease
    /// that is dropped without that is abandoned, and the next command clears up.
    pub fn release(&self) {
        if !self.is_on_engine() {
            let _ = fs::remove_dir_all(self.state.scratch_path(&self.turn));
            let _ = fs::remove_file(path(&self.state, &self.turn));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_that_nobody_holds_is_abandoned() {
        let scratch = tempfile::tempdir().unwrap();
        let state = State::open(scratch.path()).unwrap();
        let turn = Name::random();
        let lease = Lease::take(&state, &turn, b"note").unwrap().unwrap();
        assert!(Lease::take(&state, &turn, b"").unwrap().is_none());
        assert!(Lease::abandoned(&state).is_empty());

        lease.file.unlock().unwrap();
        let found = Lease::abandoned(&state).pop().unwrap();
        assert_eq!(found.note(), b"note");
        found.release();
        assert!(!Lease::exists(&state, &turn));
    }
}
