//! One policy as it was written, in a file or as options, and how policies are stacked.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::copying::{Copying, FileIn, FileOut, PathPattern, Setup, Share};
use super::limits::Limits;
use super::network::{Denied, Grant, Host, Network, Pattern, PinnedAddress, Rule};
use super::value::{Cpus, Disk, Memory, Pids, ProviderName, Text, Timeout, Variable, VariableName};
use super::{
    Agent, Boundary, Breakers, EngineLimit, HandOffs, ImageChoice, Level, ModelLayer, Name, Policy,
    Secret,
};

/// An agentnode policy. A key that is absent is inherited.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "agentnode policy")]
pub struct Layer {
    /// The format's version.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// Shown by `policy list`.
    pub description: Option<String>,
    /// The policy to start from: a name, or a path from this file's directory.
    pub extends: Option<String>,
    /// A built-in agent, or one of your own. It brings its provider, its image and the current directory.
    pub agent: Option<Text<Agent>>,
    /// A pin's name, `repo@sha256:…` or `sha256:…`.
    pub image: Option<Text<ImageChoice>>,
    /// An OCI runtime of the engine, such as `runsc`; on Kubernetes, a RuntimeClass.
    pub runtime: Option<Text<Name>>,
    /// Variables to pass: `NAME` or `NAME=VALUE`.
    pub env: Option<Vec<Text<Variable>>>,
    pub workspace: WorkspaceLayer,
    pub setup: Option<Setup>,
    pub share: Share,
    pub limits: LimitsLayer,
    pub model: ModelLayer,
    pub breakers: Breakers,
    pub network: NetworkLayer,
    /// By the name of the variable that holds the placeholder.
    #[schemars(with = "Option<BTreeMap<String, Secret>>")]
    pub secrets: Option<BTreeMap<Text<VariableName>, Secret>>,
    /// Installed packages to share with the turn, each at `read`, `ask`, `write` or `admin`.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub connectors: Option<BTreeMap<String, Text<Level>>>,
    pub hand_offs: Option<HandOffs>,
    pub packages: PackagesLayer,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct PackagesLayer {
    /// Installed packages whose tools the turn may call: connectors at `write`.
    allow: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WorkspaceLayer {
    /// The directory to copy in. A relative one starts from the current directory.
    pub dir: Option<PathBuf>,
    /// `false` copies nothing in.
    pub enabled: Option<bool>,
    /// `true` lets no change come back.
    pub read_only: Option<bool>,
    /// Copy these in even if they are ignored, or look like secrets.
    pub include: Option<Vec<Text<PathPattern>>>,
    /// Never copy these in, or back. It beats `include`.
    pub exclude: Vec<Text<PathPattern>>,
    /// `SRC:DEST`: more of your files to copy in.
    pub files: Option<Vec<Text<FileIn>>>,
    /// `SRC:DEST`: the turn's files to copy out.
    pub outputs: Option<Vec<Text<FileOut>>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct LimitsLayer {
    /// Such as `90s`, `30m` or `none`.
    pub timeout: Option<Text<Timeout>>,
    /// Such as `2g`.
    pub memory: Option<Text<Memory>>,
    pub cpus: Option<Text<Cpus>>,
    /// Processes and threads.
    pub pids: Option<Text<Pids>>,
    /// Such as `10g`.
    pub disk: Option<Text<Disk>>,
    /// Run without these where the engine can't enforce them: `memory`, `swap`, `cpus`, `pids`.
    pub waive: Option<Vec<Text<EngineLimit>>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct NetworkLayer {
    /// `HOST[:PORT]`, `*.HOST[:PORT]`, `localhost:PORT` or `@preset`. No port means 443.
    pub allow: Option<Vec<Text<Grant>>>,
    /// As `allow`, but each connection waits for your yes. `@public` is any unlisted host.
    pub ask: Option<Vec<Text<Grant>>>,
    /// Beats `allow`. No port means every port.
    pub deny: Vec<Text<Denied>>,
    /// The address to dial for an allowed name, even a private one.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub resolve: Option<BTreeMap<Text<Host>, Text<PinnedAddress>>>,
    /// A host that has rules takes only the HTTP requests that match one.
    pub rule: Vec<Rule>,
}

impl Layer {
    /// Puts `above` on this layer. Grants and denials add up, and `[]` takes the inherited grants
    /// away. Limits are replaced, and so are the rules of each host that `above` has rules for.
    pub fn stack(mut self, above: Self) -> Self {
        let of_agent = above
            .agent
            .as_ref()
            .map(|agent| vec![Text(ProviderName(agent.0.provider.clone()))]);
        self.model.providers = add(self.model.providers, of_agent);
        self.network.rule.retain(|rule| {
            above
                .network
                .rule
                .iter()
                .all(|newer| newer.host != rule.host)
        });
        let (limits, network) = (above.limits, above.network);
        Self {
            version: above.version,
            description: above.description,
            extends: None,
            agent: above.agent.or(self.agent),
            image: above.image.or(self.image),
            runtime: above.runtime.or(self.runtime),
            env: add(self.env, above.env),
            workspace: WorkspaceLayer {
                enabled: above
                    .workspace
                    .enabled
                    .or(above.workspace.dir.as_ref().map(|_| true))
                    .or(self.workspace.enabled),
                dir: above.workspace.dir.or(self.workspace.dir),
                read_only: above.workspace.read_only.or(self.workspace.read_only),
                include: add(self.workspace.include, above.workspace.include),
                exclude: [self.workspace.exclude, above.workspace.exclude].concat(),
                files: add(self.workspace.files, above.workspace.files),
                outputs: add(self.workspace.outputs, above.workspace.outputs),
            },
            setup: above.setup.or(self.setup),
            share: self.share.stack(above.share),
            limits: LimitsLayer {
                timeout: limits.timeout.or(self.limits.timeout),
                memory: limits.memory.or(self.limits.memory),
                cpus: limits.cpus.or(self.limits.cpus),
                pids: limits.pids.or(self.limits.pids),
                disk: limits.disk.or(self.limits.disk),
                waive: add(self.limits.waive, limits.waive),
            },
            model: self.model.stack(above.model),
            breakers: self.breakers.stack(above.breakers),
            network: NetworkLayer {
                allow: add(self.network.allow, network.allow),
                ask: add(self.network.ask, network.ask),
                deny: [self.network.deny, network.deny].concat(),
                resolve: add(self.network.resolve, network.resolve),
                rule: [self.network.rule, network.rule].concat(),
            },
            secrets: add(self.secrets, above.secrets),
            packages: PackagesLayer::default(),
            connectors: add(self.connectors, above.connectors),
            hand_offs: match (self.hand_offs, above.hand_offs) {
                (Some(below), Some(above)) => Some(HandOffs {
                    ask: below.ask || above.ask,
                    risky_words: above.risky_words.or(below.risky_words),
                    ..above
                }),
                (below, above) => above.or(below),
            },
        }
    }

    /// Straight after parsing, so that nothing else has two keys to look at.
    pub(super) fn fold_packages(&mut self) {
        if let Some(slugs) = self.packages.allow.take() {
            let connectors = self.connectors.get_or_insert_default();
            slugs.iter().for_each(|slug| {
                _ = connectors
                    .entry(slug.trim().into())
                    .or_insert(Text(Level::Write))
            });
        }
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
        let of_agent = || self.agent.as_ref().and_then(|agent| agent.0.image.clone());
        self.image.clone().or_else(of_agent).map(|image| image.0)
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

    /// The policy of a finished stack. `usual` has the limits that nothing replaced.
    pub fn resolve(&self, usual: Limits, preset_hosts: &dyn Fn(&str) -> Vec<Pattern>) -> Policy {
        let copies = self.workspace.enabled.unwrap_or(self.agent.is_some());
        let limits = &self.limits;
        let secrets = self.secrets.iter().flatten();
        Policy {
            agent: self.agent.as_ref().map(|agent| agent.0.name.clone()),
            image: self.chosen_image(),
            providers: self
                .model
                .providers
                .iter()
                .flatten()
                .map(|provider| provider.0.0.clone())
                .collect(),
            env: self
                .env
                .iter()
                .flatten()
                .map(|variable| variable.0.name.clone())
                .collect(),
            workspace: copies.then(|| self.workspace.dir.clone().unwrap_or(".".into())),
            read_only: self.workspace.read_only.unwrap_or(false),
            copying: Copying {
                include: last_of_each(self.workspace.include.as_deref().unwrap_or_default()),
                exclude: last_of_each(&self.workspace.exclude),
                files: self
                    .workspace
                    .files
                    .iter()
                    .flatten()
                    .map(|file| file.0.clone())
                    .collect(),
                outputs: self
                    .workspace
                    .outputs
                    .iter()
                    .flatten()
                    .map(|file| file.0.clone())
                    .collect(),
                share: self.share.parts(true),
            },
            setup: self
                .setup
                .clone()
                .filter(|setup| !setup.run.trim().is_empty())
                .map(|it| Setup {
                    run: it.run.replace("\r\n", "\n"),
                    ..it
                }),
            limits: Limits {
                timeout_ms: limits
                    .timeout
                    .as_ref()
                    .map_or(usual.timeout_ms, |it| it.0.0),
                memory_bytes: limits
                    .memory
                    .as_ref()
                    .map_or(usual.memory_bytes, |it| it.0.0),
                cpus: limits.cpus.as_ref().map_or(usual.cpus, |it| it.0.0),
                pids: limits.pids.as_ref().map_or(usual.pids, |it| it.0.0),
                disk_bytes: limits.disk.as_ref().map_or(usual.disk_bytes, |it| it.0.0),
            },
            boundary: self.boundary(),
            model: self.model.clone(),
            breakers: self.breakers,
            network: self.network.settle(preset_hosts),
            secrets: secrets
                .map(|(name, secret)| (name.0.0.clone(), secret.clone()))
                .collect(),
            connectors: self
                .connectors
                .iter()
                .flatten()
                .map(|(slug, level)| (slug.clone(), level.0))
                .collect(),
            hand_offs: self.hand_offs.clone().filter(|it| !it.agents.is_empty()),
            packages: Default::default(),
        }
    }
}

impl NetworkLayer {
    pub(super) fn settle(&self, preset_hosts: &dyn Fn(&str) -> Vec<Pattern>) -> Network {
        let expand = |grant: &Grant| match grant {
            Grant::Preset(name) => preset_hosts(name),
            Grant::Hosts(patterns) => patterns.clone(),
        };
        let mut network = Network::default();
        network.allow = self
            .allow
            .iter()
            .flatten()
            .flat_map(|grant| expand(&grant.0))
            .collect();
        network.ask = self
            .ask
            .iter()
            .flatten()
            .flat_map(|grant| expand(&grant.0))
            .collect();
        let denied = self.deny.iter().flat_map(|Text(Denied(denied))| {
            let every_port = matches!(denied, Grant::Preset(_));
            expand(denied).into_iter().map(move |pattern| Pattern {
                port: pattern.port.filter(|_| !every_port),
                ..pattern
            })
        });
        network.deny = denied.collect();
        network.resolve = self
            .resolve
            .iter()
            .flatten()
            .map(|(host, address)| (host.0.clone(), address.0))
            .collect();
        network.rules = self.rule.clone();
        network
    }
}

/// Of the patterns that match, the last decides.
fn last_of_each(patterns: &[Text<PathPattern>]) -> Vec<String> {
    let last = patterns
        .iter()
        .enumerate()
        .filter(|(place, pattern)| !patterns[place + 1..].contains(pattern));
    last.map(|(_, pattern)| pattern.0.0.clone()).collect()
}

pub(super) fn add<C, T>(below: Option<C>, above: Option<C>) -> Option<C>
where
    C: IntoIterator<Item = T> + Extend<T>,
    for<'a> &'a C: IntoIterator,
{
    match (below, above) {
        (Some(mut below), Some(above)) if (&above).into_iter().next().is_some() => {
            below.extend(above);
            Some(below)
        }
        (below, above) => above.or(below),
    }
}
