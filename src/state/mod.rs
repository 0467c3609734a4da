//! The state directory, which several runs share. `docs/reference/state.md` lists what is in it.

pub mod agents;
pub mod audit;
mod audit_chain;
pub mod config;
pub mod credentials;
pub mod files;
pub mod lease;
pub mod ledger;
pub mod pins;
pub mod policies;
pub mod runs;
pub mod secret_files;
pub mod sessions;
pub mod trees;
pub mod triggers;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::{Code, Context, Error, Result};
use crate::policy::Name;

#[derive(Clone, Debug)]
pub struct State {
    root: PathBuf,
    owner: String,
}

/// A variable of the host. Empty means unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// A variable that is set to anything but a spelling of "no".
pub fn switched_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| !["0", "false", "no", "off"].contains(&value.to_lowercase().as_str()))
}

/// Whether the host's variables look as if they hold secrets, as the Python SDK judges that.
pub fn has_secrets() -> bool {
    const PREFIXES: [&str; 8] = [
        "AWS_",
        "OPENAI_",
        "STRIPE_",
        "GCP_",
        "AZURE_",
        "ANTHROPIC_",
        "DATABASE_URL",
        "SECRET",
    ];
    std::env::vars_os().any(|(name, _)| {
        PREFIXES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    })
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
            Some(file) if file.extension().is_some_and(|it| it == "json") && !file.is_dir() => {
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
        let open = || {
            files::create_private_dir(dir)?;
            let root = dir.canonicalize()?;
            Ok::<_, std::io::Error>(Self {
                owner: owner_of(&root)?,
                root,
            })
        };
        open()
            .context(Code::StateFailed, || {
                format!("cannot use the state directory `{}`", dir.display())
            })
            .map_err(|error| error.fix("set AGENTNODE_CONFIG to a directory that you can write to"))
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
        self.root.join("receipts").join(format!("{turn}.json"))
    }

    /// A private directory that lasts as long as the lease of this name. It is made if need be.
    pub fn scratch_dir(&self, lease: &Name) -> Result<PathBuf> {
        self.dir(self.scratch_path(lease))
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
        self.with_lock_file(name, |file| file.lock().map(|()| file))
    }

    /// `None` if another run holds it.
    pub fn try_lock(&self, name: &str) -> Result<Option<fs::File>> {
        self.with_lock_file(name, |file| Ok(file.try_lock().ok().map(|()| file)))
    }

    fn with_lock_file<T>(
        &self,
        name: &str,
        take: impl FnOnce(fs::File) -> std::io::Result<T>,
    ) -> Result<T> {
        let path = self.dir("locks")?.join(name);
        let file = files::private_options()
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
        let (first, copy) = (scratch.path().join("a"), scratch.path().join("b"));
        let owner = State::open(&first).unwrap().owner;
        assert_eq!(State::open(&first).unwrap().owner, owner);
        assert_eq!(fs::metadata(&first).unwrap().mode() & 0o777, 0o700);
        fs::create_dir(&copy).unwrap();
        fs::copy(first.join("owner"), copy.join("owner")).unwrap();
        assert_ne!(State::open(&copy).unwrap().owner, owner);
    }
}
