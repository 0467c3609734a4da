//! The built-in engine: sealed containers with no daemon and no root, on Linux.
//!
//! It trusts the kernel and the state directory, and no image. Start reading at `spec.rs`, which describes
//! a container, and then at `jailer/`, the small program that makes one. `store/` has the images.

mod cleanup;
mod control_groups;
mod copies;
mod filter;
mod images;
mod launch;
mod lowering;
mod owner;
mod plan;
mod seccomp;
mod spec;
mod store;
mod support;
mod trial;
mod volumes;

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::guest::GUEST_HASH;
use super::info::{Product, Seccomp};
use super::{Image, Info};
use crate::error::{Code, Error, Result, causes};
use crate::policy::Pin;
use crate::state::State;
use control_groups::ControlGroups;
use owner::Owner;
use plan::TRASH;
use store::Store;

/// In the state directory. The others are in this one, and `docs/reference/state.md` describes them.
const DIR: &str = "native";
const CONTAINERS: &str = "containers";
const COPIES: &str = "copies";
const SUPPORT: &str = "support";
const VOLUMES: &str = "volumes";
const TRIAL_LOCK: &str = "trial";

#[derive(Clone)]
pub struct Native {
    pub(super) state: State,
    dir: PathBuf,
    owner: Owner,
    groups: Arc<OnceLock<ControlGroups>>,
}

impl Native {
    /// It makes nothing, and checks nothing.
    pub fn new(state: &State) -> Self {
        Self {
            dir: state.root().join(DIR),
            state: state.clone(),
            owner: Owner::of_containers(),
            groups: Arc::default(),
        }
    }

    fn groups(&self) -> &ControlGroups {
        self.groups.get_or_init(ControlGroups::find)
    }

    pub fn store(&self) -> Store {
        Store::new(&self.dir, self.owner)
    }

    /// Whether this state directory has anything of this engine's.
    pub fn was_used(&self) -> bool {
        self.dir.exists()
    }

    /// Starts a container, to see that this machine allows it.
    pub(super) async fn info(&self) -> Result<Info> {
        let groups = self.groups();
        let _only_one = self.state.lock(TRIAL_LOCK)?;
        self.try_out(groups)?;
        Ok(describe(groups))
    }

    /// As `info`, with no trial if one has passed since the machine started.
    pub(super) fn recent_info(&self) -> Result<Info> {
        let groups = self.groups();
        if !self.has_passed_trial(groups) {
            let _only_one = self.state.lock(TRIAL_LOCK)?;
            if !self.has_passed_trial(groups) {
                self.try_out(groups)?;
            }
        }
        Ok(describe(groups))
    }

    pub(super) async fn image(&self, pin: &Pin) -> Result<Option<Image>> {
        Ok(self.store().find(pin)?.map(|stored| stored.as_image(pin)))
    }

    /// Differs whenever the plan for the same container would.
    pub(super) fn fingerprint(&self) -> serde_json::Value {
        let groups = format!("{:?}", self.groups());
        serde_json::json!([DIR, GUEST_HASH, env!("CARGO_PKG_VERSION"), groups])
    }

    /// One of the engine's directories, made if need be.
    fn own_dir(&self, name: &str) -> Result<PathBuf> {
        self.state.dir(self.dir.join(name))
    }
}

fn describe(groups: &ControlGroups) -> Info {
    let processors = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
    Info {
        product: Product::Native,
        version: kernel_setting("osrelease"),
        architecture: std::env::consts::ARCH.into(),
        cpus: Some(processors),
        os: "linux".into(),
        is_rootless: true,
        missing_limits: groups.missing.clone(),
        fix_for_limits: Some(groups.fix()),
        runtimes: Some(BTreeSet::new()),
        seccomp: Seccomp::ByDefault,
    }
}

/// Empty if this kernel has no such setting.
fn kernel_setting(name: &str) -> String {
    let value = std::fs::read_to_string(format!("/proc/sys/kernel/{name}"));
    value.unwrap_or_default().trim().into()
}

fn failed(step: &str) -> impl Fn(io::Error) -> Error + '_ {
    move |cause| {
        let message = format!("the engine failed to {step}: {}", causes(&cause));
        Error::new(Code::EngineFailed, message).fix("run `agentnode sandbox doctor`")
    }
}

/// Locks a directory once no container has it. `None` if one still has it after `patience`.
async fn lock_once_free(dir: &Path, patience: Duration) -> io::Result<Option<File>> {
    let lock = File::open(dir)?;
    let started = Instant::now();
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(Some(lock)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if started.elapsed() >= patience => return Ok(None),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(started.elapsed() / 8).await,
        }
    }
}

/// In no order. A directory that is missing has none.
fn entries_in(dir: &Path) -> Vec<String> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}
