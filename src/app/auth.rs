//! Stores, removes and tries the user's keys.

use crate::broker::Upstream;
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::state::State;
use crate::state::credentials::{self, Storage};

pub const MAX_KEY: u64 = 16 << 10;

/// What a provider made of its key.
pub enum Verdict {
    Valid,
    Rejected,
    /// It said neither, for this reason.
    Unknown(String),
}

/// The name that a key is stored under.
pub fn stored_name(typed: &str) -> Result<Name> {
    Name::parse(&typed.trim().to_ascii_lowercase())
}

pub fn store(state: &State, name: &Name, key: &str) -> Result<Storage> {
    if key.is_empty() || key.len() as u64 > MAX_KEY || key.contains(char::is_control) {
        return Err(Error::new(
            Code::KeyMissing,
            "the key is empty, or is not one line of up to 16 KiB",
        )
        .fix("give the key alone; nothing was stored"));
    }
    credentials::set(state, name.as_str(), &key.into())
}

pub fn remove(state: &State, typed: &str) -> Result<()> {
    if credentials::remove(state, stored_name(typed)?.as_str())? {
        return Ok(());
    }
    Err(
        Error::new(Code::KeyMissing, format!("nothing is stored as `{typed}`"))
            .fix("see `agentnode auth list`"),
    )
}

pub async fn try_key(upstream: &Upstream) -> Verdict {
    match upstream.try_key().await {
        Ok(status) if status.is_success() => Verdict::Valid,
        // Google answers a bad key with 400.
        Ok(status) if status.as_u16() == 400 && !upstream.is_cloud() => Verdict::Rejected,
        Ok(status) if matches!(status.as_u16(), 401 | 403) => Verdict::Rejected,
        Ok(status) => Verdict::Unknown(format!("it answered {status}")),
        Err(cause) => Verdict::Unknown(format!("it can't be reached: {cause}")),
    }
}
