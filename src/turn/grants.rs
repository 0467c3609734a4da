//! Settles what a turn is granted: the named policy, then the options, under the user's ceiling.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use super::images;
use crate::egress::Surroundings;
use crate::egress::presets::{self, Answer};
use crate::error::Result;
use crate::policy::network::{Denial, Host, Pattern};
use crate::policy::{Agent, Breakers, ImageChoice, Layer, Limits, Policy, Preset, Providers};
use crate::state::{State, agents, config, policies, variable};
use crate::{engine, net, workspace};

/// Docker's ports, which are kept out of reach even when this turn's engine is on a socket.
const USUAL_ENGINE_PORTS: [u16; 2] = [2375, 2376];

#[derive(Default)]
pub struct Grants {
    pub policy: Policy,
    pub agent: Option<Agent>,
    /// Values for the policy's `env`. The rest are read from the host.
    pub env_values: BTreeMap<String, OsString>,
    /// Settings that point package managers at the indexes that were granted.
    pub for_presets: Surroundings,
    /// What the user should hear before the turn.
    pub notices: Vec<String>,
    pub session: Option<std::sync::Arc<super::sessions::Session>>,
}

impl Grants {
    /// For the turn, and for those that work for it.
    pub(super) fn applied_to(&self, state: &State) -> State {
        let state = state.within(&self.policy.boundary);
        self.session.as_ref().map_or(state.clone(), |session| session.record().on_its_engine(&state))
    }
}

impl From<Policy> for Grants {
    fn from(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }
}

/// With a person there to end it, a turn has no breakers, and no time limit unless one is set.
pub async fn settle(state: &State, named: Option<&str>, mut options: Layer, attended: bool) -> Result<Grants> {
    agents::resolve(state, &mut options)?;
    let layer = named.map(|name| policies::load(state, name)).transpose()?.unwrap_or_default().stack(options);
    settle_layer(state, layer, attended, None).await
}

/// For a step of the turn that has this policy, which a ceiling takes to be the same agent's.
pub(super) async fn settle_for(state: &State, layer: Layer, of_turn: &Policy) -> Result<Grants> {
    settle_layer(state, layer, false, of_turn.agent.clone()).await
}

pub(super) async fn settle_layer(
    state: &State,
    layer: Layer,
    attended: bool,
    for_agent: Option<String>,
) -> Result<Grants> {
    let providers = config::llm(state)?.providers;
    let usual = Limits { timeout_ms: Limits::default().timeout_ms.filter(|_| !attended), ..Limits::default() };
    let mut ceiling = policies::ceiling(state)?;
    let mut grants = Grants { agent: layer.agent.clone().map(|agent| agent.0), ..Grants::default() };
    let variables = layer.env.iter().flatten().map(|variable| (variable.0.name.clone(), variable.0.value.clone()));
    grants.env_values =
        variables.collect::<BTreeMap<_, _>>().into_iter().filter_map(|(name, value)| Some((name, value?))).collect();

    // With nothing allowed, the ceiling's own presets can't matter.
    let bounding = ceiling
        .iter()
        .filter(|_| layer.network.allow.is_some() || layer.network.ask.is_some())
        .flat_map(Layer::presets);
    let names: BTreeSet<_> = layer.presets().chain(bounding).map(String::from).collect();
    let mut answers = BTreeMap::new();
    let (image, state) = (layer.chosen_image(), &state.within(&layer.boundary()));
    let asked = futures::future::join_all(names.iter().map(|name| ask(state, name, image.as_ref(), false))).await;
    for (name, asked) in names.into_iter().zip(asked) {
        let (answer, is_new) = asked?;
        grants.notices.extend((is_new || answer.hosts.is_empty()).then(|| describe(&name, &answer)));
        answers.insert(name, answer);
    }
    let preset_hosts = |name: &str| answers.get(name).map(Answer::patterns).unwrap_or_default();
    let policy = &mut grants.policy;
    *policy = layer.settle(usual, &preset_hosts);
    policy.agent = policy.agent.take().or(for_agent);
    policy.boundary.inherit(&state.boundary);
    super::transfers::settle(&mut policy.copying, state)?;
    policy.workspace =
        policy.workspace.as_ref().map(|dir| workspace::check_directory(dir, state.root())).transpose()?;
    for (name, answer) in answers.iter().filter(|(name, _)| layer.presets().any(|own| own == *name)) {
        policy.network.mirrors.extend(answer.mirrors.iter().filter_map(|name| Host::parse(name).ok()));
        point_at_index(&mut grants.for_presets, &Preset::all()[name], answer);
    }
    if !policy.providers.is_empty() {
        policy.breakers = if attended { Breakers::default() } else { policy.breakers.or_usual() };
    }
    check_against(state, policy, &providers)?;
    if let Some(ceiling) = &mut ceiling {
        ceiling.workspace.dir = ceiling.workspace.dir.take().map(|dir| dir.canonicalize().unwrap_or(dir));
        grants.notices.extend(policy.hold_under(ceiling, &preset_hosts)?);
    }
    grants.notices.extend(unused(policy));
    Ok(grants)
}

/// Checks what can be checked without asking any package manager, or looking for any directory.
pub fn check(state: &State, named: &str) -> Result<()> {
    let mut policy = policies::load(state, named)?.settle(Limits::default(), &|_| Vec::new());
    check_against(state, &mut policy, &config::llm(state)?.providers)
}

fn check_against(state: &State, policy: &mut Policy, providers: &Providers) -> Result<()> {
    policy.providers.iter().try_for_each(|name| providers.named(name).map(drop))?;
    policy.network.reserve(reserved(state, providers))
}

/// A preset's hosts, and whether they were found just now.
pub async fn ask(state: &State, name: &str, image: Option<&ImageChoice>, afresh: bool) -> Result<(Answer, bool)> {
    let preset = &Preset::all()[name];
    let image_name = images::pin_of(state, image).map(|pin| pin.to_string()).unwrap_or("none".into());
    if let Some(answer) =
        presets::remembered(state, name, preset, &image_name)?.filter(|_| !afresh || preset.ask.is_empty())
    {
        return Ok((answer, false));
    }
    let in_image = async |command: &[String]| {
        let mut grants =
            Grants::from(Policy { image: image.cloned(), env: ["COLUMNS".into()].into(), ..Policy::default() });
        grants.env_values.insert("COLUMNS".into(), "2000".into());
        let command: Vec<_> = command.iter().map(String::as_str).collect();
        images::run_for_output(state, grants, &command).await.ok().map(|(_, output)| output)
    };
    Ok((presets::discover(state, (name, preset), &image_name, in_image).await?, true))
}

pub fn describe(name: &str, answer: &Answer) -> String {
    let hosts: Vec<_> = answer.patterns().iter().map(Pattern::as_grant).collect();
    match (&answer.index, hosts.is_empty()) {
        (_, false) => format!("@{name} is {}", hosts.join(", ")),
        (Some(_), true) => {
            format!("@{name} is no host: its index is at an address that only `--allow` and `--resolve` can open")
        }
        (None, true) => format!("@{name} is no host: neither this machine nor the image has its package manager"),
    }
}

fn point_at_index(surroundings: &mut Surroundings, preset: &Preset, answer: &Answer) {
    let Some(index) = answer.index.as_deref().filter(|_| !answer.hosts.is_empty()) else { return };
    let fill = |(name, value): (&String, &String)| (name.clone(), value.replace("{index}", index));
    surroundings.env.extend(preset.env.iter().map(fill));
    surroundings.home_files.extend(
        preset
            .files
            .iter()
            .filter(|_| answer.needs_files)
            .map(fill)
            .map(|(path, content)| (path, content.into_bytes())),
    );
}

/// The places that only the broker, or nobody, may reach.
fn reserved(state: &State, providers: &Providers) -> Vec<(Pattern, Denial)> {
    let place = |text: &str| {
        let url = url::Url::parse(text).ok()?;
        let host = if net::is_loopback(&url) { Host::localhost() } else { Host::parse(url.host_str()?).ok()? };
        Some(Pattern::exact(host, url.port_or_known_default()?))
    };
    let upstreams = providers.iter().flat_map(|provider| {
        let urls = [Some(provider.base_url.clone()), variable(&provider.base_url_env), Some(provider.brokered_url())];
        urls.into_iter().flatten().filter_map(|url| place(&url))
    });
    let engine = engine::network_address(state).and_then(|url| place(&url));
    let engines = USUAL_ENGINE_PORTS.map(|port| Pattern::exact(Host::localhost(), port)).into_iter().chain(engine);
    upstreams.map(|place| (place, Denial::Provider)).chain(engines.map(|place| (place, Denial::Engine))).collect()
}

/// Secrets, rules and addresses never grant a host, which is easy to forget.
fn unused(policy: &Policy) -> Vec<String> {
    let network = &policy.network.if_approved();
    let is_allowed = |pattern: &Pattern| network.allow.iter().any(|allowed| allowed.overlaps(pattern));
    let secrets = policy.secrets.iter().filter(|(_, secret)| !secret.patterns().any(is_allowed));
    let secrets = secrets.map(|(name, _)| format!("no host of the secret {name} is allowed; add `--allow` for them"));
    let rules = network.rules.iter().map(|rule| &rule.host.0).filter(|host| !is_allowed(host));
    let secrets = secrets.chain(rules.map(|host| format!("the rule for {host} applies to no allowed host")));
    let unshared = (policy.agent.is_none() && !policy.copying.share.is_empty())
        .then(|| "nothing is shared without an agent".into());
    let pinned =
        network.resolve.keys().filter(|host| network.look_up(host).is_err_and(|denial| denial == Denial::NotAllowed));
    secrets
        .chain(unshared)
        .chain(pinned.map(|host| format!("{host} has an address, and is not allowed; add `--allow {host}`")))
        .collect()
}
