//! What a turn is granted, and the built-in data about agents and providers. No I/O.

mod agent;
mod image;
mod limits;
mod name;
mod provider;

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;
use sha2::{Digest, Sha256};

pub use agent::Agent;
pub use image::{ImageChoice, Pin, PullTarget, shipped_pin};
pub use limits::{Limits, parse_cpus, parse_disk, parse_memory, parse_pids, parse_timeout};
pub use name::Name;
pub use provider::{Dialect, PLACEHOLDER_KEY, Provider};

/// The effective policy of one turn. It holds names and never values, so it may be recorded.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Policy {
    pub agent: Option<String>,
    pub image: Option<ImageChoice>,
    pub providers: BTreeSet<String>,
    pub env: BTreeSet<String>,
    #[serde(serialize_with = "lossy_path")]
    pub workspace: Option<PathBuf>,
    pub limits: Limits,
}

impl Policy {
    pub fn sha256(&self) -> String {
        hex::encode(Sha256::digest(serde_json::to_vec(self).unwrap_or_default()))
    }
}

fn lossy_path<S: serde::Serializer>(path: &Option<PathBuf>, out: S) -> Result<S::Ok, S::Error> {
    path.as_ref().map(|path| path.to_string_lossy()).serialize(out)
}
