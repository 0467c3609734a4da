//! The projects' policies that the user has approved, in `trusted.json`: each by its path, with a hash of its text.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{State, files};
use crate::error::Result;

const FILE: &str = "trusted.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    policies: BTreeMap<String, String>,
}

fn load(state: &State) -> Result<BTreeMap<String, String>> {
    let stored: Option<Stored> = files::read_json(&state.root().join(FILE), VERSION)?;
    Ok(stored.map(|stored| stored.policies).unwrap_or_default())
}

/// The hash of what was approved at this real path.
pub fn hash_of(state: &State, policy: &Path) -> Result<Option<String>> {
    Ok(load(state)?.remove(policy.to_string_lossy().as_ref()))
}

/// `None` takes the approval back. Returns whether there was one.
pub fn set(state: &State, policy: &Path, hash: Option<String>) -> Result<bool> {
    let _lock = state.lock("trusted")?;
    let mut policies = load(state)?;
    let key = policy.to_string_lossy().into_owned();
    let was_there = policies.remove(&key).is_some();
    policies.extend(hash.map(|hash| (key, hash)));
    files::write_json(
        &state.root().join(FILE),
        &Stored {
            version: VERSION,
            policies,
        },
    )?;
    Ok(was_there)
}
