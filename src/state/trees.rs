//! Built trees: each a bundle named by its hash, and a note of the engine's volume that holds a
//! copy.

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{State, files};
use crate::error::{Code, Context, Error, Result};

const DIR: &str = "trees";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    pub sha256: String,
    /// Files and links.
    pub files: u64,
}

#[derive(Serialize, Deserialize)]
pub struct TreeVolume {
    version: u32,
    pub volume: String,
    /// What the guest saw there when the volume was new. Any change to it gives another.
    pub stamp: Option<u64>,
}

impl TreeVolume {
    pub fn in_volume(volume: String) -> Self {
        Self {
            version: VERSION,
            volume,
            stamp: None,
        }
    }
}

impl Tree {
    fn dir(&self, state: &State) -> PathBuf {
        state.root().join(DIR).join(
            self.sha256
                .replace(|digit: char| !digit.is_ascii_hexdigit(), "_"),
        )
    }

    fn bundle(&self, state: &State) -> PathBuf {
        self.dir(state).join("tree.tar")
    }

    pub fn is_stored(&self, state: &State) -> bool {
        self.bundle(state).exists()
    }

    /// The bundle, if it still has its hash.
    pub fn open_verified(&self, state: &State) -> Result<File> {
        let path = self.bundle(state);
        if let Ok(mut file) = File::open(&path)
            && files::sha256_of(&mut file).is_ok_and(|sha256| sha256 == self.sha256)
            && file.rewind().is_ok()
        {
            return Ok(file);
        }
        let cause = format!(
            "the built package `{}` is missing or has changed",
            path.display()
        );
        Err(Error::new(Code::PackageInvalid, cause).fix("run `agentnode install`"))
    }

    /// As `open_verified`, off the thread that serves turns.
    pub async fn verified(&self, state: &State) -> Result<File> {
        let state = state.clone();
        let tree = self.clone();
        tokio::task::spawn_blocking(move || tree.open_verified(&state))
            .await
            .context(Code::StateFailed, || "an internal task failed")?
    }

    pub fn store(&self, state: &State, bundle: tempfile::NamedTempFile) -> Result<()> {
        state.dir(self.dir(state))?;
        let step = || "cannot store the built package";
        bundle
            .as_file()
            .sync_data()
            .context(Code::StateFailed, step)?;
        bundle
            .persist(self.bundle(state))
            .map_err(std::io::Error::from)
            .context(Code::StateFailed, step)?;
        Ok(())
    }

    /// `place` tells engines and guests apart. A note that can't be read is made again.
    pub fn copy_at(&self, state: &State, place: &str) -> Option<TreeVolume> {
        files::read_json(&self.dir(state).join(format!("{place}.json")), VERSION)
            .ok()
            .flatten()
    }

    pub fn note_copy(&self, state: &State, place: &str, copy: &TreeVolume) -> Result<()> {
        files::write_json(&self.dir(state).join(format!("{place}.json")), copy)
    }

    /// Each tree by its hash alone, and when it was last written.
    pub fn all(state: &State) -> Vec<(Self, std::time::SystemTime)> {
        let trees = files::names_in(&state.root().join(DIR))
            .into_iter()
            .map(|name| Self {
                sha256: name.to_string(),
                files: 0,
            });
        trees
            .filter_map(|tree| Some((tree.dir(state).metadata().ok()?.modified().ok()?, tree)))
            .map(|(time, tree)| (tree, time))
            .collect()
    }

    /// Whether it is gone.
    pub fn delete(&self, state: &State) -> bool {
        std::fs::remove_dir_all(self.dir(state)).is_ok()
    }
}
