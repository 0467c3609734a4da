//! The state directory, which several runs share, and the host's variables.
//! `docs/reference/state.md` lists what is in it.
//!
//! It trusts what is there to be the user's own, since no turn can reach it. It doesn't trust a
//! file to be whole, or in a format that it knows. Start reading at [`State`], and at `files.rs`,
//! which writes a file whole or not at all. Keys are in `credentials.rs`.

pub mod agents;
pub mod audit;

pub mod config;
pub mod credentials;
pub mod files;
mod keychain;
pub mod lease;
pub mod ledger;
pub mod pins;
pub mod policies;
pub mod runs;
pub mod secret_files;
pub mod sessions;
pub mod trees;
pub mod triggers;
pub mod trusted;
mod variables;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;
pub use variables::{has_secrets, secret_variable, switched_on, variable};

#[derive(Clone, Debug)]
pub struct State {
    root: PathBuf,
    owner: String,
}

/// The time, as the Python SDK writes it.
pub fn now() -> String {
    jiff::Timestamp::now()
        .strftime("%Y-%m-%dT%H:%M:%S.%6f+00:00")
        .to_string()
}

impl State {
    pub fn from_environment() -> Result<Self> {
        let chosen = std::env::var_os("AGENTNODE_CONFIG").filter(|path| !path.is_empty());
        match chosen.map(PathBuf::from) {
            // The Python SDK also takes the path of its config file.
            Some(file)
                if file.extension().is_some_and(|ending| ending == "json") && !file.is_dir() =>
            {
                Self::open(&Path::new(".").join(file).with_file_name(""))
            }
            Some(dir) => Self::open(&dir),
            None => {
                let home = std::env::home_dir().ok_or_else(|| {
                    Error::new(Code::StateFailed, "there is no home directory")
                        .fix("set AGENTNODE_CONFIG to a directory")
                })?;
                let state = Self::open(&home.join(".agentnode"))?;
                // The Python SDK leaves it readable by all.
                let _ = fs::set_permissions(&state.root, fs::Permissions::from_mode(0o700));
                Ok(state)
            }
        }
    }

    pub fn open(dir: &Path) -> Result<Self> {
        Self::create(dir)
            .context(Code::StateFailed, || {
                format!("cannot use the state directory `{}`", dir.display())
            })
            .map_err(|error| error.fix("set AGENTNODE_CONFIG to a directory that you can write to"))
    }

    fn create(dir: &Path) -> std::io::Result<Self> {
        files::create_private_dir(dir)?;
        let root = dir.canonicalize()?;
        Ok(Self {
            owner: owner_of(&root)?,
            root,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The value of the `agentnode.owner` label.
    pub fn owner(&self) -> &str {
        &self.owner
    }

    /// A directory inside the state directory, made if need be.
    pub fn dir(&self, relative: impl AsRef<Path>) -> Result<PathBuf> {
        let dir = self.root.join(relative);
        files::create_private_dir(&dir).context(Code::StateFailed, || {
            format!("cannot create `{}`", dir.display())
        })?;
        Ok(dir)
    }

    pub fn receipt_path(&self, turn: &Name) -> PathBuf {
        self.receipts_dir().join(format!("{turn}.json"))
    }

    pub fn receipts_dir(&self) -> PathBuf {
        self.root.join("receipts")
    }

    /// A private directory that lasts as long as the lease of this name. It is made if need be.
    pub fn scratch_dir(&self, lease: &Name) -> Result<PathBuf> {
        self.dir(self.scratch_path(lease))
    }

    /// For one command. `gc` removes it if that is killed.
    pub fn temporary_dir(&self) -> Result<tempfile::TempDir> {
        tempfile::tempdir_in(self.dir("scratch")?)
            .context(Code::StateFailed, || "cannot make a temporary directory")
    }

    pub fn scratch_path(&self, lease: &Name) -> PathBuf {
        self.root.join("scratch").join(lease.as_str())
    }

    /// For work that may wait for a lock or a disk.
    pub async fn on_own_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let state = self.clone();
        crate::blocking::run(move || work(&state)).await
    }

    /// As `lock`, for one that is held while the engine works.
    pub async fn wait_for_lock(&self, name: &str) -> Result<fs::File> {
        let name = name.to_owned();
        self.on_own_thread(move |state| state.lock(&name)).await
    }

    /// Waits for a lock that other runs respect. It is held until the file is dropped.
    pub fn lock(&self, name: &str) -> Result<fs::File> {
        self.with_lock_file(name, |file| {
            file.lock()?;
            Ok(file)
        })
    }

    /// As `lock`, for one that several runs may hold at once.
    pub fn share_lock(&self, name: &str) -> Result<fs::File> {
        self.with_lock_file(name, |file| file.lock_shared().map(|()| file))
    }

    /// `None` if another run holds it.
    pub fn try_lock(&self, name: &str) -> Result<Option<fs::File>> {
        self.with_lock_file(name, |file| match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(_) => Ok(None),
        })
    }

    fn with_lock_file<T>(
        &self,
        name: &str,
        take: impl FnOnce(fs::File) -> std::io::Result<T>,
    ) -> Result<T> {
        let path = self.dir("locks")?.join(name);
        let file = files::private_options()
            .read(true)
            .write(true)
            .create(true)
            .open(&path);
        file.and_then(take).context(Code::StateFailed, || {
            format!("cannot lock `{}`", path.display())
        })
    }
}

fn owner_of(root: &Path) -> std::io::Result<String> {
    let path = root.join("owner");
    if !path.exists() {
        // Losing this race is fine: the winner's file is read.
        if let Err(error) = files::create_atomically(&path, Name::random().as_str().as_bytes())
            && !path.exists()
        {
            return Err(error);
        }
    }
    // With the place mixed in, a copy of the directory can't clean up the original's containers.
    let mut hash = Sha256::new();
    hash.update(fs::read(&path)?);
    hash.update(root.as_os_str().as_encoded_bytes());
    hash.update(fs::metadata(&path)?.ino().to_be_bytes());
    Ok(hex::encode(&hash.finalize()[..8]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_keeps_its_owner_and_a_copy_gets_another() {
        let scratch = tempfile::tempdir().unwrap();
        let first = scratch.path().join("a");
        let copy = scratch.path().join("b");
        let owner = State::open(&first).unwrap().owner;
        assert_eq!(State::open(&first).unwrap().owner, owner);
        assert_eq!(fs::metadata(&first).unwrap().mode() & 0o777, 0o700);
        fs::create_dir(&copy).unwrap();
        fs::copy(first.join("owner"), copy.join("owner")).unwrap();
        assert_ne!(State::open(&copy).unwrap().owner, owner);
    }
}
