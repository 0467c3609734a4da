//! Turns a request into all that the turn needs, or into a refusal, before anything is started.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::sync::Arc;

use super::grants::Grants;
use crate::broker::{Broker, Governor, Purse, Upstream};
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::policy::{Dialect, ImageChoice, Name, Policy, Provider, Providers};
use crate::state::trees::Tree;
use crate::state::{State, config, variable};
use crate::wire::message::{HOME, WORKSPACE};
use crate::workspace::bundle::Collection;

/// All that a turn gets from the host's variables unasked.
const INHERITED: [&str; 3] = ["TERM", "LANG", "LC_ALL"];
const GIT_IDENTITY: &str = "[user]\n\tname = agentnode\n\temail = agentnode@localhost\n";
/// A shorter key, such as a local server's `x`, turns up in harmless values.
const SHORTEST_RECOGNISED_KEY: usize = 8;

#[derive(Default)]
pub struct Request {
    pub grants: Grants,
    /// Only for an agent.
    pub prompt: Option<OsString>,
    /// The command; or, for an agent, more arguments.
    pub words: Vec<OsString>,
    pub apply: bool,
    pub extras: Extras,
}

/// What our own kinds of turn need besides their grants.
#[derive(Default)]
pub struct Extras {
    pub env: Vec<(String, String)>,
    pub home_files: Vec<(String, Vec<u8>)>,
    pub tree: Option<Tree>,
    /// Bundles, each with the directory that it goes into.
    pub deliveries: Vec<(File, String)>,
    pub collections: Vec<Collection>,
    /// The host calls the model for the command, which can't reach the broker itself.
    pub brokers_stay_on_host: bool,
    pub purse: Purse,
}

pub struct Plan {
    pub policy: Policy,
    pub image: ImageChoice,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, OsString>,
    pub home_files: Vec<(String, Vec<u8>)>,
    pub brokers: Vec<Arc<Broker>>,
    pub governor: Arc<Governor>,
    pub egress: Arc<Egress>,
    pub apply: bool,
    pub extras: Arc<Extras>,
}

impl Plan {
    pub fn new(state: &State, turn: &Name, request: Request) -> Result<Self> {
        let Request {
            grants: Grants { policy, agent, mut env_values, for_presets, .. },
            prompt,
            words,
            apply,
            mut extras,
        } = request;
        let mut env = BTreeMap::new();
        let fixed = [("HOME", HOME), ("USER", "agent"), ("LOGNAME", "agent"), ("PWD", WORKSPACE)];
        env.extend(fixed.map(|(name, value)| (name.to_owned(), OsString::from(value))));
        env.extend(INHERITED.iter().filter_map(|name| Some((name.to_string(), variable(name)?.into()))));
        let mut home_files = vec![(".gitconfig".to_owned(), GIT_IDENTITY.into())];

        home_files.append(&mut extras.home_files);
        env.extend(extras.env.drain(..).map(|(name, value)| (name, value.into())));

        let (egress, for_egress) = Egress::new(state, &policy)?;
        for surroundings in [for_presets, for_egress] {
            env.extend(surroundings.env.into_iter().map(|(name, value)| (name, value.into())));
            home_files.extend(surroundings.home_files);
        }
        let config::Llm { providers, prices, .. } = config::llm(state)?;
        let granted = policy.providers.iter().map(|name| providers.named(name)).collect::<Result<Vec<_>>>()?;
        // Without OpenAI itself, its SDKs and agents are pointed at a provider that speaks its API.
        let (openai, speaks_openai) =
            (providers.named("openai")?, |provider: &&Provider| provider.dialect == Dialect::OpenAi);
        let for_openai = granted
            .iter()
            .copied()
            .filter(speaks_openai)
            .min_by_key(|provider| provider.name != openai.name)
            .unwrap_or(openai);
        let mut argv = words;
        if let Some(agent) = agent {
            let provider = if agent.provider == openai.name { for_openai } else { providers.named(&agent.provider)? };
            let model = policy.model.choose_model(&agent.model, &provider.name);
            let agent = agent.set_up_for(provider, &model);
            env.extend(agent.env.iter().map(|(name, value)| (name.clone(), value.into())));
            home_files.extend(agent.files.iter().map(|(path, text)| (path.clone(), text.clone().into())));
            argv = agent.command_line(prompt, argv);
        }
        for name in &policy.env {
            let value = passed_variable(&providers, name, env_values.remove(name))?;
            if let Some(secret) =
                egress.secret_within(value.as_encoded_bytes()).or(policy.secrets.contains_key(name).then_some(name))
            {
                let cause = format!("passing the variable {name} would put the secret {secret} into the container");
                return Err(Error::usage(cause, format!("leave it out: the turn gets a placeholder in ${secret}")));
            }
            env.insert(name.clone(), value);
        }
        let governor = Governor::new(state, turn, &policy, prices, extras.purse.clone())?;
        let brokers = granted
            .iter()
            .map(|provider| Ok(Broker::new(Upstream::load(state, provider)?, &governor)))
            .collect::<Result<_>>()?;
        let granted = if extras.brokers_stay_on_host { Vec::new() } else { granted };
        let placeholders = granted.iter().flat_map(|provider| provider.placeholders(provider));
        for (name, value) in placeholders
            .chain(openai.placeholders(for_openai).into_iter().filter(|_| granted.iter().any(speaks_openai)))
        {
            if policy.env.contains(&name) || policy.secrets.contains_key(&name) {
                return Err(Error::usage(
                    format!("{name} is the broker's to set in the container"),
                    "leave it out: the broker reads it on the host",
                ));
            }
            env.insert(name, value.into());
        }
        let image = super::images::or_default(policy.image.as_ref())?;
        Ok(Self { policy, image, argv, env, home_files, brokers, governor, egress, apply, extras: Arc::new(extras) })
    }

    /// Those that the guest listens for.
    pub fn served_brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers.iter().filter(|_| !self.extras.brokers_stay_on_host)
    }
}

fn passed_variable(providers: &Providers, name: &str, given: Option<OsString>) -> Result<OsString> {
    let value = given.or_else(|| std::env::var_os(name));
    for provider in providers.iter() {
        let is_key = |secret: &str| {
            secret.eq_ignore_ascii_case(name) || value.as_deref().is_some_and(|value| holds(value, secret))
        };
        if let Some(secret) = provider.secret_variables().find(|secret| is_key(secret)) {
            let fix =
                format!("use `--provider {}`: the command gets a placeholder, and the key stays here", provider.name);
            return Err(Error::usage(
                format!("`--env {name}` would put a provider's key ({secret}) into the container"),
                fix,
            ));
        }
    }
    value.ok_or_else(|| {
        Error::usage(
            format!("`--env {name}` names a variable that is not set"),
            format!("set it, or write `--env {name}=VALUE`"),
        )
    })
}

fn holds(value: &OsStr, secret_variable: &str) -> bool {
    variable(secret_variable).is_some_and(|key| {
        key.len() >= SHORTEST_RECOGNISED_KEY && memchr::memmem::find(value.as_encoded_bytes(), key.as_bytes()).is_some()
    })
}
