//! What a front end asks for, and the checks that hold for all of them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::connectors::Lineage;
use super::grants::Grants;
use crate::broker::Purse;
use crate::error::{Error, Result};
use crate::state::trees::Tree;
use crate::text;
use crate::wire::bundle::Collection;
use crate::workspace::Delivery;

/// About a million tokens.
pub const MAX_PROMPT: usize = 4 << 20;

#[derive(Default)]
pub struct Request {
    pub grants: Grants,
    /// Only for an agent.
    pub prompt: Option<OsString>,
    /// The command; or, for an agent, more arguments.
    pub words: Vec<OsString>,
    pub is_shim: bool,
    pub handling: Handling,
    pub extras: Extras,
}

/// What becomes of the changes, besides being pending.
#[derive(Clone, Default)]
pub struct Handling {
    pub apply: bool,
    pub applies_sensitive: bool,
    pub patch: Option<std::path::PathBuf>,
}

/// What our own kinds of turn need besides their grants.
#[derive(Default)]
pub struct Extras {
    pub env: Vec<(String, String)>,
    pub home_files: Vec<(String, Vec<u8>)>,
    pub tree: Option<Tree>,
    /// Directories to put first in `PATH`, each with its colon.
    pub path_prefix: String,
    pub deliveries: Vec<Delivery>,
    /// Made if the command succeeds.
    pub collections: Vec<Collection>,
    /// The host calls the model for the command, which can't reach the broker itself.
    pub brokers_stay_on_host: bool,
    /// By provider. With any, they are the only keys used.
    pub keys: BTreeMap<String, String>,
    pub purse: Purse,
    pub lineage: Lineage,
    pub afterwards: Option<super::afterwards::Afterwards>,
}

pub fn prompt_too_long() -> Error {
    let cause = format!(
        "the prompt is longer than {}",
        text::size(MAX_PROMPT as u64)
    );
    Error::usage(
        cause,
        "put the long part in a file of the workspace, and name that",
    )
}

impl Request {
    pub(super) fn check(&self) -> Result<()> {
        if let Some(prompt) = &self.prompt {
            check_prompt(prompt.as_bytes())?;
        }
        if let Some(patch) = &self.handling.patch {
            super::receipt::check_copy_path(patch)?;
        }
        let option = match &self.handling {
            Handling { apply: true, .. } => "--apply",
            Handling { patch: Some(_), .. } => "--patch",
            _ => return Ok(()),
        };
        if self.grants.policy.workspace.is_none() {
            let cause = format!("`{option}` has no workspace to take changes from");
            return Err(Error::usage(
                cause,
                "add `--workspace DIR`, or `dir` under the policy's [workspace]",
            ));
        }
        if self.grants.policy.read_only {
            let fix = format!("leave `{option}` out, or choose another policy");
            return Err(Error::usage(
                "the policy makes the workspace read-only",
                fix,
            ));
        }
        Ok(())
    }
}

fn check_prompt(prompt: &[u8]) -> Result<()> {
    if prompt.trim_ascii().is_empty() {
        return Err(Error::usage(
            "the prompt is empty",
            "say what the agent should do",
        ));
    }
    if prompt.len() > MAX_PROMPT {
        return Err(prompt_too_long());
    }
    if prompt.contains(&0) {
        return Err(Error::usage(
            "the prompt has a NUL byte, so it is not text",
            "save it as UTF-8",
        ));
    }
    Ok(())
}
