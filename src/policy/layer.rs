//! One policy as it was written, in a file or as options.
//!
//! The doc comments of these keys are their reference, and their text in `policy schema`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::copying::{FileIn, FileOut, PathPattern, Workdir};
use super::history::{History, RefName};
use super::network::{Denied, Grant, Host, PinnedAddress, Publish, Rule};
use super::service::ServiceName;
use super::value::{Cpus, Disk, Memory, Pids, Text, Timeout, Variable, VariableName};
use super::{
    Agent, Boundary, Breakers, EngineLimit, Environment, HandOffs, ImageChoice, Level, ModelLayer,
    Name, Secret, ServiceTable, Setup, Share,
};

/// An agentnode policy. Every key is optional, and one that is absent is inherited.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "agentnode policy")]
pub struct Layer {
    /// This is the version of the policy format. The only one is 1, which is the default.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// This text describes the policy in `agentnode policy list`.
    pub description: Option<String>,
    /// The policy starts from this other one, given as a name or as a path from this file's
    /// directory. Policies may extend each other up to 16 deep.
    pub extends: Option<String>,
    /// The turn runs this agent, which is built in or one of your own. It adds its provider, and
    /// makes its image and the current directory the defaults.
    pub agent: Option<Text<Agent>>,
    /// The container starts from this image: the name of a pin, `repo@sha256:…` or `sha256:…`. The
    /// default is the agent's image, or else the pin `default`.
    pub image: Option<Text<ImageChoice>>,
    /// The container runs under this OCI runtime, such as `runsc`; on Kubernetes it is a
    /// RuntimeClass. The default is the engine's own.
    pub runtime: Option<Text<Name>>,
    /// These variables are passed into the container, each as `NAME` for your own value or as
    /// `NAME=VALUE`. By default none is.
    pub env: Option<Vec<Text<Variable>>>,
    /// If `false`, no record is kept of the turn's steps. The default is `true` for a turn with a
    /// model, unless `CI` is set.
    pub record: Option<bool>,
    /// This table says which files are copied into the turn and out of it.
    pub workspace: WorkspaceLayer,
    /// This table describes a step before the turn, such as installing dependencies. The step has
    /// no model, and its result is cached.
    pub setup: Option<Setup>,
    /// This table describes the project's own image, which is built when it is first needed. An
    /// empty one takes an inherited environment away.
    pub environment: Option<Environment>,
    /// Each table here is a service, up to 8, and is named for the host name at which the turn
    /// reaches it. By default there are none.
    #[schemars(with = "Option<BTreeMap<String, ServiceTable>>")]
    pub services: Option<BTreeMap<Text<ServiceName>, ServiceTable>>,
    /// This table says which parts of your own set-up of the agent are copied in.
    pub share: Share,
    /// This table bounds the time and the resources that the turn may use.
    pub limits: LimitsLayer,
    /// This table says what the turn may ask of a model, and what it may spend.
    pub model: ModelLayer,
    /// This table sets the circuit breakers, which end an unattended turn that has gone wrong. A
    /// value of 0 switches one off.
    pub breakers: Breakers,
    /// This table says which hosts the turn may reach. By default it reaches none.
    pub network: NetworkLayer,
    /// Each table here grants a secret, and is named for the variable that holds its placeholder in
    /// the container. By default there are none.
    #[schemars(with = "Option<BTreeMap<String, Secret>>")]
    pub secrets: Option<BTreeMap<Text<VariableName>, Secret>>,
    /// Each key names an installed package or a remote MCP server whose tools the turn may call, at
    /// the level `read`, `ask`, `write` or `admin`. By default there are none.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub connectors: Option<BTreeMap<String, Text<Level>>>,
    /// This table names the agents that the turn may hand a task to. Each gets no more than the
    /// turn has.
    pub hand_offs: Option<HandOffs>,
    /// This table is a shorter way to grant connectors.
    pub packages: PackagesLayer,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct PackagesLayer {
    /// The turn may call the tools of these installed packages, as connectors at the level `write`.
    /// By default there are none.
    allow: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WorkspaceLayer {
    /// This directory is copied in, and a relative path starts from the current directory. The
    /// default is the current directory.
    pub dir: Option<PathBuf>,
    /// If `false`, no workspace is copied in. The default is `true` when the policy has an `agent`
    /// or a `dir`, and otherwise `false`.
    pub enabled: Option<bool>,
    /// If `true`, no change to the workspace comes back. The default is `false`.
    pub read_only: Option<bool>,
    /// Files that match these `.gitignore` patterns are copied in even if they are ignored, or look
    /// like secrets. By default there are none.
    pub include: Option<Vec<Text<PathPattern>>>,
    /// Files that match these `.gitignore` patterns are never copied in or back, even if `include`
    /// matches them. By default there are none.
    pub exclude: Vec<Text<PathPattern>>,
    /// Each `SRC:DEST` copies one more of your files in, to a place in the workspace, `~/` or
    /// `/tmp`. By default there are none.
    pub files: Option<Vec<Text<FileIn>>>,
    /// Each `SRC:DEST` copies a file of the turn's out, from the workspace, `~/` or `/tmp`. By
    /// default there are none.
    pub outputs: Option<Vec<Text<FileOut>>>,
    /// These branches and tags are copied in too. By default there are none.
    pub refs: Option<Vec<Text<RefName>>>,
    /// The copy has this many commits of history, or `all`. The default is 50.
    pub history: Option<Text<History>>,
    /// The command starts in this directory of the workspace, all of which is still copied in. The
    /// default is its top.
    pub workdir: Option<Text<Workdir>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct LimitsLayer {
    /// The turn is ended after this long, such as `90s` or `1h30m`, up to `30d`; `none` sets no
    /// limit. The default is `30m`, or `none` on a terminal.
    pub timeout: Option<Text<Timeout>>,
    /// The turn may use this much memory, from `16m` to `4t`. The default is `2g`.
    pub memory: Option<Text<Memory>>,
    /// The turn may use this many CPUs, from 0.01 to 1024, and no more than the engine has. The
    /// default is 2.
    pub cpus: Option<Text<Cpus>>,
    /// The turn may have this many processes and threads, from 16 to 1000000. The default is 512.
    pub pids: Option<Text<Pids>>,
    /// The turn may use this much disk, from `1m` to `64t`. The default is `10g`.
    pub disk: Option<Text<Disk>>,
    /// The turn runs without these limits where the engine can't enforce them: `memory`, `swap`,
    /// `cpus` or `pids`. By default none is waived.
    pub waive: Option<Vec<Text<EngineLimit>>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct NetworkLayer {
    /// The turn may connect to these, each written as `HOST[:PORT]`, `*.HOST[:PORT]`,
    /// `localhost:PORT`, `@public` or a preset such as `@pip`. A host without a port means port
    /// 443, and by default nothing is allowed.
    pub allow: Option<Vec<Text<Grant>>>,
    /// These are written as in `allow`, but a connection to one waits for your approval. `@public`
    /// asks about any public host that is not listed.
    pub ask: Option<Vec<Text<Grant>>>,
    /// The turn may never connect to these, even if `allow` or `ask` has them. A host without a
    /// port means every port.
    pub deny: Vec<Text<Denied>>,
    /// Each key is an allowed name, and its value is the IP address to dial for it, which may be a
    /// private one. By default DNS is asked.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub resolve: Option<BTreeMap<Text<Host>, Text<PinnedAddress>>>,
    /// Each `[HOSTPORT:]PORT` leads from the host's 127.0.0.1 to that port in the turn. By default
    /// none is published.
    pub publish: Option<Vec<Text<Publish>>>,
    /// Each table here is a rule for HTTP requests. A host that has rules takes only the requests
    /// that match one.
    pub rule: Vec<Rule>,
}

impl Layer {
    /// Straight after parsing, so that nothing else has two keys to look at.
    pub(super) fn fold_packages(&mut self) {
        if let Some(slugs) = self.packages.allow.take() {
            let connectors = self.connectors.get_or_insert_default();
            for slug in slugs {
                connectors
                    .entry(slug.trim().into())
                    .or_insert(Text(Level::Write));
            }
        }
    }

    /// So that a command shares the agent's environment and its cached setup.
    pub fn in_agents_image(mut self) -> Self {
        let has_own_base = self
            .environment
            .as_ref()
            .is_some_and(Environment::has_own_base);
        if let Some(Text(agent)) = &self.agent
            && self.image.is_none()
            && !has_own_base
        {
            self.image = agent.image.clone();
        }
        self
    }

    /// For a command that runs in this policy, in place of its agent.
    pub fn without_agent(mut self) -> Self {
        if let Some(Text(agent)) = self.agent.take() {
            self.workspace.enabled.get_or_insert(true);
            if let Some(providers) = &mut self.model.providers
                && let Some(place) = providers
                    .iter()
                    .rposition(|name| name.0.0 == agent.provider)
            {
                providers.remove(place);
            }
            self.share = Share::default();
        }
        self
    }

    /// The presets that this layer names.
    pub fn presets(&self) -> impl Iterator<Item = &str> {
        let grants = self
            .network
            .allow
            .iter()
            .chain(&self.network.ask)
            .flatten()
            .map(|grant| &grant.0)
            .chain(self.network.deny.iter().map(|denied| &denied.0.0));
        grants.filter_map(|grant| match grant {
            Grant::Preset(name) => Some(name.as_str()),
            Grant::Hosts(_) => None,
        })
    }

    pub fn chosen_image(&self) -> Option<ImageChoice> {
        let image = match &self.image {
            Some(image) => image,
            None => self.agent.as_ref()?.0.image.as_ref()?,
        };
        Some(image.0.clone())
    }

    pub fn boundary(&self) -> Boundary {
        Boundary {
            runtime: self.runtime.clone().map(|name| name.0),
            waive: self
                .limits
                .waive
                .iter()
                .flatten()
                .map(|limit| limit.0)
                .collect(),
        }
    }
}
