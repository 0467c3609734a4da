//! Settles what a turn is granted: the named policy, then the options, under the user's ceiling.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use super::images;
use crate::egress::Surroundings;
use crate::egress::presets::{self, Answer};
use crate::error::Result;
use crate::policy::network::{Denial, Host, Pattern};
use crate::policy::{Agent, Breakers, Layer, Limits, Policy, Preset, Providers};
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
        self.session.as_ref().map_or(state.clone(), |session| {
            session.record().on_its_engine(&state)
        })
    }
}

impl From<Policy> for Grants {
    fn from(policy: Policy) -> Self {
        Self {
            policy,
            ..Self::default()
        }
    }
}

/// With a person there to end it, a turn has no breakers, and no time limit unless one is set.
pub async fn settle(
    state: &State,
    named: Option<&str>,
    mut options: Layer,
    attended: bool,
) -> Result<Grants> {
    agents::resolve(state, &mut options)?;
    let layer = named
        .map(|name| policies::load(state, name))
        .transpose()?
        .unwrap_or_default()
        .stack(options);
    settle_layer(state, layer, attended, None).await
}

/// For a step of the turn that has this policy, which a ceiling takes to be the same agent's.
pub(super) async fn settle_for(state: &State, layer: Layer, of_turn: &Policy) -> Result<Grants> {
    settle_layer(state, layer, false, of_turn.agent.clone()).await
}

pub(super) async fn settle_layer(
    state: &State,
    mut layer: Layer,
    attended: bool,
    for_agent: Option<String>,
) -> Result<Grants> {
    let mut ceiling = policies::ceiling(state)?;
    let agent = layer.agent.clone().map(|agent| agent.0);
    if let Some(agent) = &agent {
        agent.expand_aliases(&mut layer.model);
    }
    if let Some(ceiling) = &mut ceiling {
        ceiling.workspace.dir = ceiling
            .workspace
            .dir
            .take()
            .map(|dir| dir.canonicalize().unwrap_or(dir));
        if let Some(agent) = &agent {
            agent.expand_aliases(&mut ceiling.model);
        }
    }
    let state = &state.within(&layer.boundary());
    let asked = Asked {
        state,
        layer: &layer,
        ceiling: ceiling.as_ref(),
        attended,
        for_agent,
    };

    // Finding a preset's hosts may start a container, so all else is held against the ceiling first.
    let mut grants = asked.with_presets(&BTreeMap::new())?;
    let mut names: BTreeSet<_> = layer.presets().collect();
    // With nothing allowed, the ceiling's own presets can't matter.
    if layer.network.allow.is_some() || layer.network.ask.is_some() {
        names.extend(ceiling.iter().flat_map(Layer::presets));
    }
    if !names.is_empty() {
        let found = futures::future::join_all(
            names
                .iter()
                .map(|name| ask(state, name, &grants.policy, false)),
        )
        .await;
        let mut answers = BTreeMap::new();
        let mut notices = Vec::new();
        for (name, found) in names.into_iter().zip(found) {
            let (answer, is_new) = found?;
            if state.is_dry_run && answer.index.is_none() && answer.hosts.is_empty() {
                notices.push(format!(
                    "@{name} is not known yet: a real run asks the image's package manager"
                ));
            } else if is_new || answer.hosts.is_empty() {
                notices.push(describe(name, &answer));
            }
            answers.insert(name, answer);
        }
        grants = asked.with_presets(&answers)?;
        grants.notices.splice(..0, notices);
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
    Ok(grants)
}

struct Asked<'a> {
    state: &'a State,
    layer: &'a Layer,
    ceiling: Option<&'a Layer>,
    attended: bool,
    for_agent: Option<String>,
}

impl Asked<'_> {
    /// Fails if it is beyond the ceiling.
    fn with_presets(&self, answers: &BTreeMap<&str, Answer>) -> Result<Grants> {
        let Self {
            state,
            layer,
            attended,
            ..
        } = *self;
        let usual = Limits {
            timeout_ms: Limits::default().timeout_ms.filter(|_| !attended),
            ..Limits::default()
        };
        let preset_hosts = |name: &str| answers.get(name).map(Answer::patterns).unwrap_or_default();
        let mut grants = Grants::from(layer.settle(usual, &preset_hosts));
        let policy = &mut grants.policy;
        policy.agent = policy.agent.take().or(self.for_agent.clone());
        policy.boundary.inherit(&state.boundary);
        super::transfers::settle(&mut policy.copying, state)?;
        if let Some(dir) = &policy.workspace {
            policy.workspace = Some(workspace::check_directory(dir, state.root())?);
        }
        for (name, answer) in answers
            .iter()
            .filter(|(name, _)| layer.presets().any(|own| own == **name))
        {
            policy.network.mirrors.extend(
                answer
                    .mirrors
                    .iter()
                    .filter_map(|name| Host::parse(name).ok()),
            );
            point_at_index(&mut grants.for_presets, &Preset::all()[*name], answer);
        }
        if !policy.providers.is_empty() {
            policy.breakers = if attended {
                Breakers::default()
            } else {
                policy.breakers.or_usual()
            };
        }
        check_against(state, policy, &config::llm(state)?.providers)?;
        if let Some(ceiling) = self.ceiling {
            grants
                .notices
                .extend(policy.hold_under(ceiling, &preset_hosts)?);
        }
        grants.notices.extend(unused(policy));
        Ok(grants)
    }
}

/// Checks what can be checked without asking any package manager, or looking for any directory.
pub fn check(state: &State, named: &str) -> Result<()> {
    let mut policy = policies::load(state, named)?.settle(Limits::default(), &|_| Vec::new());
    check_against(state, &mut policy, &config::llm(state)?.providers)
}

fn check_against(state: &State, policy: &mut Policy, providers: &Providers) -> Result<()> {
    policy
        .providers
        .iter()
        .try_for_each(|name| providers.named(name).map(drop))?;
    policy.network.reserve(reserved(state, providers))
}

/// A preset's hosts, and whether they were found just now. `of_turn` has passed the ceiling, and gives the image.
pub async fn ask(
    state: &State,
    name: &str,
    of_turn: &Policy,
    afresh: bool,
) -> Result<(Answer, bool)> {
    let preset = &Preset::all()[name];
    let image_name = images::pin_of(state, of_turn.image.as_ref())
        .map(|pin| pin.to_string())
        .unwrap_or("none".into());
    if let Some(answer) = presets::remembered(state, name, preset, &image_name)?
        .filter(|_| !afresh || preset.ask.is_empty())
    {
        return Ok((answer, false));
    }
    if state.is_dry_run {
        // Under another name, so that no real run takes this for the image's answer.
        return Ok((
            presets::discover(
                state,
                (name, preset),
                "not asked",
                async |_: &[String]| None,
            )
            .await?,
            true,
        ));
    }
    let in_image = async |command: &[String]| {
        let Policy {
            image,
            limits,
            boundary,
            ..
        } = of_turn.clone();
        let mut grants = Grants::from(Policy {
            image,
            limits,
            boundary,
            ..Policy::default()
        });
        grants.policy.env.insert("COLUMNS".into());
        grants.env_values.insert("COLUMNS".into(), "2000".into());
        let command: Vec<_> = command.iter().map(String::as_str).collect();
        images::run_for_output(state, grants, &command)
            .await
            .ok()
            .map(|(_, output)| output)
    };
    Ok((
        presets::discover(state, (name, preset), &image_name, in_image).await?,
        true,
    ))
}

/// The least that the ceiling allows, for asking about a preset outside any turn.
pub async fn least(state: &State) -> Result<Policy> {
    let ceiling = policies::ceiling(state)?.unwrap_or_default();
    let layer = Layer {
        image: ceiling.image,
        ..Layer::default()
    };
    Ok(
        settle_layer(state, layer, false, ceiling.agent.map(|agent| agent.0.name))
            .await?
            .policy,
    )
}

pub fn describe(name: &str, answer: &Answer) -> String {
    let hosts: Vec<_> = answer.patterns().iter().map(Pattern::as_grant).collect();
    match (&answer.index, hosts.is_empty()) {
        (_, false) => format!("@{name} is {}", hosts.join(", ")),
        (Some(_), true) => {
            format!(
                "@{name} is no host: its index is at an address that only `--allow` and `--resolve` can open"
            )
        }
        (None, true) => format!(
            "@{name} is no host: neither this machine nor the image has its package manager"
        ),
    }
}

fn point_at_index(surroundings: &mut Surroundings, preset: &Preset, answer: &Answer) {
    let Some(index) = answer.index.as_deref().filter(|_| !answer.hosts.is_empty()) else {
        return;
    };
    let fill = |(name, value): (&String, &String)| (name.clone(), value.replace("{index}", index));
    surroundings
        .env
        .extend(preset.env.iter().map(fill).chain(answer.env.clone()));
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
        let host = if net::is_loopback(&url) {
            Host::localhost()
        } else {
            Host::parse(url.host_str()?).ok()?
        };
        Some(Pattern::exact(host, url.port_or_known_default()?))
    };
    let upstreams = providers.iter().flat_map(|provider| {
        let urls = [
            Some(provider.base_url.clone()),
            variable(&provider.base_url_env),
            Some(provider.brokered_url()),
        ];
        urls.into_iter().flatten().filter_map(|url| place(&url))
    });
    let engine = engine::network_addresses(state)
        .into_iter()
        .filter_map(|url| place(&url));
    let engines = USUAL_ENGINE_PORTS
        .map(|port| Pattern::exact(Host::localhost(), port))
        .into_iter()
        .chain(engine);
    upstreams
        .map(|place| (place, Denial::Provider))
        .chain(engines.map(|place| (place, Denial::Engine)))
        .collect()
}

/// Secrets, rules and addresses never grant a host, which is easy to forget.
fn unused(policy: &Policy) -> Vec<String> {
    let network = &policy.network.if_approved();
    let is_allowed = |pattern: &Pattern| {
        network
            .allow
            .iter()
            .any(|allowed| allowed.overlaps(pattern))
    };
    let secrets = policy
        .secrets
        .iter()
        .filter(|(_, secret)| !secret.patterns().any(is_allowed));
    let secrets = secrets.map(|(name, _)| {
        format!("no host of the secret {name} is allowed; add `--allow` for them")
    });
    let rules = network
        .rules
        .iter()
        .map(|rule| &rule.host.0)
        .filter(|host| !is_allowed(host));
    let secrets =
        secrets.chain(rules.map(|host| format!("the rule for {host} applies to no allowed host")));
    let unshared = (policy.agent.is_none() && !policy.copying.share.is_empty())
        .then(|| "nothing is shared without an agent".into());
    let pinned = network.resolve.keys().filter(|host| {
        network
            .look_up(host)
            .is_err_and(|denial| denial == Denial::NotAllowed)
    });
    secrets
        .chain(unshared)
        .chain(
            pinned.map(|host| {
                format!("{host} has an address, and is not allowed; add `--allow {host}`")
            }),
        )
        .collect()
}
