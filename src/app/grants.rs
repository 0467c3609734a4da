//! Works out what a turn is granted: the named policy, then the options, under the user's ceiling.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::presets;
use crate::egress::Surroundings;
use crate::egress::presets::Answer;
use crate::error::{Code, Error, Result};
use crate::policy::network::{Denial, Host, Pattern};
use crate::policy::{
    Breakers, Ceiling, Copying, FileIn, FileOut, Layer, Limits, Policy, Providers,
    leave_agent_to_cloud,
};
use crate::sandbox::Runner;
use crate::state::{State, agents, config, policies, variable};
use crate::turn::Grants;
use crate::{broker, engine, net, workspace};

/// Docker's ports, which are kept out of reach even when this turn's engine is on a socket.
const USUAL_ENGINE_PORTS: [u16; 2] = [2375, 2376];

/// Changes a policy after it has been read, and before the ceiling sees it.
pub type Adjustment<'a> = &'a dyn Fn(&mut Policy);

/// With a person there to end it, a turn has no breakers, and no time limit unless one is set.
pub async fn resolve(
    runner: &Runner,
    named: Option<&str>,
    options: Layer,
    attended: bool,
) -> Result<Grants> {
    let layer = stack(&runner.state, named, options)?;
    resolve_layer(runner, layer, attended, &|_| {}).await
}

/// The options on top of the named policy.
pub fn stack(state: &State, named: Option<&str>, mut options: Layer) -> Result<Layer> {
    agents::resolve(state, &mut options)?;
    let below = match named {
        Some(name) => policies::load(state, name)?,
        None => Layer::default(),
    };
    Ok(below.stack(options))
}

/// With the project's own policy beneath it, if there is one.
pub fn on_top_of(project: Option<Layer>, asked: Layer) -> Layer {
    match project {
        Some(project) => project.stack(asked),
        None => asked,
    }
}

pub async fn resolve_layer(
    runner: &Runner,
    mut layer: Layer,
    attended: bool,
    adjust: Adjustment<'_>,
) -> Result<Grants> {
    let mut ceiling = policies::ceiling(&runner.state)?;
    let agent = layer.agent.clone().map(|agent| agent.0);
    if let Some(agent) = &agent {
        agent.expand_aliases(&mut layer.model);
        ceiling.expand_aliases_of(agent);
    }
    let runner = &runner.within(&layer.boundary());
    let asked = Asked {
        runner,
        layer: &layer,
        ceiling: &ceiling,
        attended,
        adjust,
    };

    // Finding a preset's hosts may start a container, so all else is held against the ceiling first.
    let mut grants = asked.check(&BTreeMap::new())?;
    let mut names: BTreeSet<_> = layer.presets().collect();
    // With nothing allowed, the ceiling's own presets can't matter.
    if layer.network.allow.is_some() || layer.network.ask.is_some() {
        names.extend(ceiling.file().into_iter().flat_map(Layer::presets));
    }
    if !names.is_empty() {
        let found = presets::find_all(runner, names, &grants.policy).await?;
        grants = asked.check(&found.answers)?;
        grants.notices.splice(..0, found.notices);
    }
    grants.agent = agent;
    for variable in layer.env.iter().flatten() {
        match &variable.0.value {
            Some(value) => grants
                .env_values
                .insert(variable.0.name.clone(), value.clone()),
            None => grants.env_values.remove(&variable.0.name),
        };
    }
    grants.asked = Some(layer);
    Ok(grants)
}

/// The least that the ceiling allows, for asking about a preset outside any turn.
pub async fn least(runner: &Runner) -> Result<Grants> {
    let ceiling = policies::ceiling(&runner.state)?
        .file()
        .cloned()
        .unwrap_or_default();
    let agent = ceiling.agent.map(|agent| agent.0.name);
    let layer = Layer {
        image: ceiling.image,
        ..Layer::default()
    };
    resolve_layer(runner, layer, false, &|policy| policy.agent = agent.clone()).await
}

/// Checks what can be checked without asking any package manager, or looking for any directory.
pub fn check_file(runner: &Runner, named: &str) -> Result<()> {
    let mut policy =
        policies::load(&runner.state, named)?.resolve(Limits::default(), &|_| Vec::new());
    reserve_hosts(runner, &mut policy)
}

struct Asked<'a> {
    runner: &'a Runner,
    layer: &'a Layer,
    ceiling: &'a Ceiling,
    attended: bool,
    adjust: Adjustment<'a>,
}

impl Asked<'_> {
    /// Fails if it is beyond the ceiling. A preset that has no answer grants nothing.
    fn check(&self, answers: &BTreeMap<&str, Answer>) -> Result<Grants> {
        let state = &self.runner.state;
        let mut usual = Limits::default();
        if self.attended {
            usual.timeout_ms = None;
        }
        let preset_hosts = |name: &str| answers.get(name).map(Answer::patterns).unwrap_or_default();
        let mut policy = self.layer.resolve(usual, &preset_hosts);
        policy.boundary.inherit(&self.runner.boundary);
        make_paths_whole(&mut policy.copying, state)?;
        if let Some(dir) = &policy.workspace {
            policy.workspace = Some(workspace::check_directory(dir, state.root())?);
        }
        if let Some(dir) = &policy.copying.workdir {
            policy.copying.workdir = real_workdir(dir, policy.workspace.as_deref())?;
        }
        let mut for_presets = Surroundings::default();
        for (name, answer) in answers {
            if self.layer.presets().any(|own| own == *name) {
                policy.network.mirrors.extend(
                    answer
                        .mirrors
                        .iter()
                        .filter_map(|name| Host::parse(name).ok()),
                );
                presets::point_at_index(&mut for_presets, name, answer);
            }
        }
        if !policy.providers.is_empty() {
            let providers = config::llm(state)?.providers;
            leave_agent_to_cloud(&providers, self.layer, &mut policy.providers)?;
            policy.breakers = if self.attended {
                Breakers::default()
            } else {
                policy.breakers.or_usual()
            };
        }
        (self.adjust)(&mut policy);
        reserve_hosts(self.runner, &mut policy)?;

        let checked = self.ceiling.check(policy, &preset_hosts)?;
        let mut notices = checked.notices;
        notices.extend(without_effect(&checked.granted));
        Ok(Grants {
            for_presets,
            notices,
            ..Grants::new(checked.granted)
        })
    }
}

/// So that the host's paths mean the same from any directory. The state directory can't be copied.
fn make_paths_whole(copying: &mut Copying, state: &State) -> Result<()> {
    let refuse = |path: &str, why: &str| {
        Error::new(
            Code::WorkspaceInvalid,
            format!("`{path}` can't be copied: {why}"),
        )
        .fix("check the path")
    };
    let mut files = BTreeSet::new();
    for file in &copying.files {
        let real = whole(&file.on_host)
            .canonicalize()
            .map_err(|cause| refuse(&file.on_host, &cause.to_string()))?;
        if real.starts_with(state.root()) || state.root().starts_with(&real) {
            return Err(refuse(&file.on_host, "agentnode's own state is there"));
        }
        files.insert(FileIn {
            on_host: real.to_string_lossy().into(),
            ..file.clone()
        });
    }
    copying.files = files;
    let as_whole = |output: &FileOut| FileOut {
        on_host: whole(&output.on_host).to_string_lossy().into(),
        ..output.clone()
    };
    copying.outputs = copying.outputs.iter().map(as_whole).collect();
    Ok(())
}

/// Its path from the top of the workspace, through no link. `None` for the top itself.
fn real_workdir(typed: &str, workspace: Option<&Path>) -> Result<Option<String>> {
    let Some(workspace) = workspace else {
        return Err(Error::usage(
            "`--workdir` has no workspace to be in",
            "add `--workspace DIR`, or `dir` under the policy's [workspace]",
        ));
    };
    let refuse = |why: &str| {
        let cause = format!("`{typed}` can't be the working directory: {why}");
        Error::new(Code::WorkspaceInvalid, cause).fix(format!(
            "give `--workdir` a directory in {}, by its path from there",
            workspace.display()
        ))
    };
    let real = workspace
        .join(typed)
        .canonicalize()
        .map_err(|cause| refuse(&cause.to_string()))?;
    let Ok(inside) = real.strip_prefix(workspace) else {
        return Err(refuse("it is outside the workspace"));
    };
    if !real.is_dir() {
        return Err(refuse("it is not a directory"));
    }
    if inside.iter().any(|part| part.eq_ignore_ascii_case(".git")) {
        return Err(refuse("it is git's own"));
    }
    match inside.to_str() {
        Some("") => Ok(None),
        Some(path) if !path.contains(char::is_control) => Ok(Some(path.into())),
        _ => Err(refuse("its real name is not plain text")),
    }
}

fn whole(path: &str) -> PathBuf {
    let in_home = path
        .strip_prefix("~/")
        .and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    std::path::absolute(in_home.unwrap_or(path.into())).unwrap_or(path.into())
}

/// Providers are for the broker alone, and the engine for nobody, whatever the policy allows.
fn reserve_hosts(runner: &Runner, policy: &mut Policy) -> Result<()> {
    let providers = config::llm(&runner.state)?.providers;
    for name in &policy.providers {
        providers.named(name)?;
    }
    let mut reserved = Vec::new();
    for place in provider_places(&providers.for_turn(&policy.providers)) {
        reserved.push((place, Denial::Provider));
    }
    for port in USUAL_ENGINE_PORTS {
        reserved.push((Pattern::exact(Host::localhost(), port), Denial::Engine));
    }
    for url in engine::network_addresses(&runner.state, &runner.engine) {
        reserved.extend(place_of(&url).map(|place| (place, Denial::Engine)));
    }
    policy.network.reserve(reserved)
}

fn provider_places(providers: &Providers) -> Vec<Pattern> {
    let mut urls = Vec::new();
    for provider in providers.iter() {
        urls.push(provider.base_url.clone());
        urls.extend(variable(&provider.base_url_env));
        urls.extend(broker::cloud_urls(provider));
        urls.push(provider.brokered_url());
    }
    urls.iter().filter_map(|url| place_of(url)).collect()
}

fn place_of(url: &str) -> Option<Pattern> {
    let url = url::Url::parse(url).ok()?;
    let host = if net::is_loopback(&url) {
        Host::localhost()
    } else {
        Host::parse(url.host_str()?).ok()?
    };
    Some(Pattern::exact(host, url.port_or_known_default()?))
}

/// Secrets, rules and addresses never grant a host, which is easy to forget.
fn without_effect(policy: &Policy) -> Vec<String> {
    let network = &policy.network.if_approved();
    let is_allowed = |pattern: &Pattern| {
        network
            .allow
            .iter()
            .any(|allowed| allowed.overlaps(pattern))
    };
    let mut notices = Vec::new();
    for (name, secret) in &policy.secrets {
        if !secret.patterns().any(is_allowed) {
            notices.push(format!(
                "no host of the secret {name} is allowed; add `--allow` for them"
            ));
        }
    }
    for rule in &network.rules {
        if !is_allowed(&rule.host.0) {
            notices.push(format!(
                "the rule for {} applies to no allowed host",
                rule.host.0
            ));
        }
    }
    if policy.agent.is_none() && !policy.copying.share.is_empty() {
        notices.push("nothing is shared without an agent".into());
    }
    let copying = &policy.copying;
    if policy.workspace.is_none() && (!copying.refs.is_empty() || copying.history.is_some()) {
        notices.push("no ref or history is copied without a workspace".into());
    }
    for host in network.resolve.keys() {
        if network
            .look_up(host)
            .is_err_and(|denial| denial == Denial::NotAllowed)
        {
            notices.push(format!(
                "{host} has an address, and is not allowed; add `--allow {host}`"
            ));
        }
    }
    notices
}
