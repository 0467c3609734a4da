//! What a turn is asked to do, and the checks that hold whoever asks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::session::Session;
use crate::approvals::Asking;
use crate::broker::SharedBudget;
use crate::egress::Surroundings;
use crate::engine::Underlay;
use crate::error::{Error, Result};
use crate::policy::{Agent, Granted, Layer, Name, Pin, to_lasting_toml};
use crate::receipt::Widened;
use crate::sandbox::background::Removal;
use crate::sandbox::relay::Relay;
use crate::sandbox::{Runner, Service, image};
use crate::state::trees::Tree;
use crate::wire::bundle::Collection;
use crate::workspace::{Delivery, Pending};
use crate::{receipt, text};

/// About a million tokens.
pub const MAX_PROMPT: usize = 4 << 20;

pub struct Request {
    pub grants: Grants,
    /// Only for an agent.
    pub prompt: Option<OsString>,
    /// The command; or, for an agent, more arguments.
    pub words: Vec<OsString>,
    pub main: Main,
    /// Variables for its command that are no grant of the policy's, as those of `exec` and of a service are.
    pub extra_env: BTreeMap<String, OsString>,
    /// Where its command starts, if not where the policy says.
    pub cwd: Option<String>,
    /// An earlier turn's changes, to start with.
    pub on_top_of: Option<Pending>,
    /// It only tries those, as `exec` does, so it leaves none pending unless it adds to them.
    pub is_trial: bool,
    /// An earlier turn's conversation to go on with, as a bundle for the home directory.
    pub conversation: Option<std::fs::File>,
    /// What leads to each of its services, by name.
    pub relays: Vec<(String, Arc<Relay>)>,
    pub handling: Handling,
    pub contents: Contents,
    pub models: ModelAccess,
    pub mcp_server: Option<McpServer>,
    /// Shared with the turn that called for this one, if any.
    pub asking: Asking,
    pub removal: Removal,
}

/// What a turn's main command is.
#[derive(Clone, Copy, PartialEq)]
pub enum Main {
    /// The agent if it has one, and otherwise its words.
    Usual,
    /// Its words, with all that its agent would have.
    Command,
    /// It waits for commands to join it.
    Nothing,
}

/// A turn's grants, as its pending changes keep them for a command that is run on those.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lasting {
    version: u32,
    /// As a policy file.
    pub policy: String,
    pub env_values: BTreeMap<String, String>,
    /// As `--engine` named it.
    pub engine: Option<String>,
}

impl Lasting {
    pub const VERSION: u32 = 1;

    pub fn of(policy: String) -> Self {
        Self {
            version: Self::VERSION,
            policy,
            env_values: BTreeMap::new(),
            engine: None,
        }
    }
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
    /// The policy as it was written, before defaults and presets were filled in.
    pub asked: Option<Layer>,
    /// What differs from its session's last turn.
    pub widened: Vec<Widened>,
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
    /// The id under which the engine keeps its directories, as for a service of a session.
    pub kept_as: Option<Name>,
    /// For the trial of one.
    pub underlay: Option<Underlay>,
    /// Beneath the home directory. They are removed before anything is put in.
    pub home_removals: Vec<String>,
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
            asked: None,
            widened: Vec::new(),
        }
    }

    /// `None` if no changes come back, or if a session keeps the grants.
    pub(super) fn lasting(&self) -> Option<Lasting> {
        self.as_written()
            .filter(|_| self.policy.workspace.is_some() && self.session.is_none())
    }

    /// `None` for those that agentnode made itself.
    pub(super) fn as_written(&self) -> Option<Lasting> {
        let asked = self.asked.as_ref()?;
        let as_text =
            |(name, value): (&String, &OsString)| (name.clone(), value.to_string_lossy().into());
        Some(Lasting {
            env_values: self.env_values.iter().map(as_text).collect(),
            ..Lasting::of(to_lasting_toml(&self.policy, asked))
        })
    }

    /// The runner of this turn, and of those that work for it.
    pub fn runner(&self, runner: &Runner) -> Runner {
        let image = image::pin_of(&runner.state, self.policy.image.as_ref());
        self.runner_with(runner, Vec::from_iter(image.ok()))
    }

    /// As `runner`, for a turn whose container is made from these images.
    pub fn runner_with(&self, runner: &Runner, mut images: Vec<Pin>) -> Runner {
        let runner = runner.within(&self.policy.boundary);
        let Some(session) = &self.session else {
            return runner.for_images(&images);
        };
        let record = session.record().clone();
        let runner = runner.for_session(&record);
        if record.turns > 0 {
            return runner;
        }
        // A session keeps its services' files on its own engine.
        for service in self.policy.services.values() {
            images.extend(image::pin_of(&runner.state, Some(&service.image.0)).ok());
        }
        runner.for_images(&images)
    }
}

impl Request {
    pub fn new(grants: Grants) -> Self {
        Self {
            grants,
            prompt: None,
            words: Vec::new(),
            main: Main::Usual,
            extra_env: BTreeMap::new(),
            cwd: None,
            on_top_of: None,
            is_trial: false,
            conversation: None,
            relays: Vec::new(),
            handling: Handling::default(),
            contents: Contents::default(),
            models: ModelAccess::default(),
            mcp_server: None,
            asking: Asking::default(),
            removal: Removal::Awaited,
        }
    }

    /// A turn whose files another turn will use stays on the engine that its `runner` has.
    pub fn runner(&self, runner: &Runner) -> Runner {
        let policy = &self.grants.policy;
        if self.contents.kept_as.is_some() || self.contents.underlay.is_some() || policy.is_build {
            return runner.within(&policy.boundary);
        }
        self.grants.runner(runner)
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

    pub fn check(&self) -> Result<()> {
        if let Some(prompt) = &self.prompt {
            check_prompt(prompt.as_bytes())?;
        }
        if self.main != Main::Nothing && self.words.is_empty() && self.grants.agent.is_none() {
            return Err(Error::usage("there is nothing to run", "give a command"));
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
