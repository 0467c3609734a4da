//! What a turn is asked to do, and the checks that hold whoever asks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::session::Session;
use crate::approvals::Asking;
use crate::broker::SharedBudget;
use crate::egress::Surroundings;
use crate::error::{Error, Result};
use crate::policy::{Agent, Granted};
use crate::sandbox::background::Removal;
use crate::sandbox::{Runner, Service};
use crate::state::trees::Tree;
use crate::wire::bundle::Collection;
use crate::workspace::Delivery;
use crate::{receipt, text};

/// About a million tokens.
pub const MAX_PROMPT: usize = 4 << 20;

pub struct Request {
    pub grants: Grants,
    /// Only for an agent.
    pub prompt: Option<OsString>,
    /// The command; or, for an agent, more arguments.
    pub words: Vec<OsString>,
    pub handling: Handling,
    pub contents: Contents,
    pub models: ModelAccess,
    pub mcp_server: Option<McpServer>,
    /// Shared with the turn that called for this one, if any.
    pub asking: Asking,
    pub removal: Removal,
}

/// A policy that has passed the ceiling, and the values that it only names.
pub struct Grants {
    pub policy: Granted,
    pub agent: Option<Agent>,
    /// Values for the policy's `env`. The rest are read from the host.
    pub env_values: BTreeMap<String, OsString>,
    /// Settings that point package managers at the indexes that were granted.
    pub for_presets: Surroundings,
    /// What the user should hear before the turn.
    pub notices: Vec<String>,
    pub session: Option<Arc<Session>>,
}

/// What becomes of the changes, besides being pending.
#[derive(Clone, Default)]
pub struct Handling {
    pub apply: bool,
    pub applies_sensitive: bool,
    pub patch: Option<PathBuf>,
}

/// What agentnode itself puts into the container, and takes out of it, as for a package.
#[derive(Default)]
pub struct Contents {
    pub env: Vec<(String, String)>,
    /// Directories to put first in `PATH`, each with its colon.
    pub path_prefix: String,
    pub home_files: Vec<(String, Vec<u8>)>,
    pub tree: Option<Tree>,
    pub deliveries: Vec<Delivery>,
    /// Made if the command succeeds.
    pub collections: Vec<Collection>,
}

#[derive(Clone, Default)]
pub struct ModelAccess {
    /// By provider. With any, they are the only keys used.
    pub keys: BTreeMap<String, secrecy::SecretString>,
    pub budget: SharedBudget,
    /// The host calls the model for the command, which can't reach the broker itself.
    pub is_host_only: bool,
}

/// The server of the turn's connectors, which an agent is pointed at.
pub struct McpServer {
    pub address: SocketAddrV4,
    pub service: Arc<dyn Service>,
}

impl Grants {
    pub fn new(policy: Granted) -> Self {
        Self {
            policy,
            agent: None,
            env_values: BTreeMap::new(),
            for_presets: Surroundings::default(),
            notices: Vec::new(),
            session: None,
        }
    }

    /// The runner of this turn, and of those that work for it.
    pub fn runner(&self, runner: &Runner) -> Runner {
        let runner = runner.within(&self.policy.boundary);
        match &self.session {
            Some(session) => runner.preferring(session.record().engine.as_ref()),
            None => runner,
        }
    }
}

impl Request {
    pub fn new(grants: Grants) -> Self {
        Self {
            grants,
            prompt: None,
            words: Vec::new(),
            handling: Handling::default(),
            contents: Contents::default(),
            models: ModelAccess::default(),
            mcp_server: None,
            asking: Asking::default(),
            removal: Removal::Awaited,
        }
    }

    pub fn for_command(
        grants: Grants,
        words: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        Self {
            words: words.into_iter().map(Into::into).collect(),
            ..Self::new(grants)
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if let Some(prompt) = &self.prompt {
            check_prompt(prompt.as_bytes())?;
        }
        if let Some(patch) = &self.handling.patch {
            receipt::check_copy_path(patch)?;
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
