//! Turns a request into all that the turn needs, or into a refusal, before anything is started.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use crate::broker::{Broker, Upstream};
use crate::error::{Error, Result};
use crate::policy::{Agent, ImageChoice, Name, Policy, Provider};
use crate::state::variable;
use crate::wire::message::{HOME, WORKSPACE};

/// All that a turn gets from the host's variables unasked.
const INHERITED: [&str; 3] = ["TERM", "LANG", "LC_ALL"];
const GIT_IDENTITY: &str = "[user]\n\tname = agentnode\n\temail = agentnode@localhost\n";
/// A shorter key, such as a local server's `x`, turns up in harmless values.
const SHORTEST_RECOGNISED_KEY: usize = 8;

pub struct Request {
    pub policy: Policy,
    pub command: Command,
    /// Values for the policy's `env`. The rest are read from the host.
    pub env_values: BTreeMap<String, OsString>,
    pub apply: bool,
}

pub enum Command {
    Plain(Vec<OsString>),
    Agent { agent: Box<Agent>, prompt: Option<OsString>, arguments: Vec<OsString> },
}

pub struct Plan {
    pub policy: Policy,
    pub image: ImageChoice,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, OsString>,
    pub home_files: Vec<(String, String)>,
    pub brokers: Vec<Arc<Broker>>,
    pub apply: bool,
}

impl Plan {
    pub fn new(request: Request) -> Result<Self> {
        let Request { policy, command, mut env_values, apply } = request;
        let mut env = BTreeMap::new();
        let fixed = [("HOME", HOME), ("USER", "agent"), ("LOGNAME", "agent"), ("PWD", WORKSPACE)];
        env.extend(fixed.map(|(name, value)| (name.to_owned(), OsString::from(value))));
        env.extend(INHERITED.iter().filter_map(|name| Some((name.to_string(), variable(name)?.into()))));

        let mut home_files = vec![(".gitconfig".to_owned(), GIT_IDENTITY.to_owned())];
        let argv = match command {
            Command::Plain(argv) => argv,
            Command::Agent { agent, prompt, arguments } => {
                env.extend(agent.env.iter().map(|(name, value)| (name.clone(), value.into())));
                home_files.extend(agent.home_files(Provider::named(&agent.provider)?));
                agent.command_line(prompt, arguments)
            }
        };
        for name in &policy.env {
            env.insert(name.clone(), passed_variable(name, env_values.remove(name))?);
        }
        let mut brokers = Vec::new();
        for name in &policy.providers {
            let provider = Provider::named(name)?;
            brokers.push(Broker::new(Upstream::from_environment(provider)?));
            for (name, value) in provider.placeholders() {
                if policy.env.contains(&name) {
                    let fix = format!("set {} on the host instead, where the broker reads it", provider.base_url_env);
                    return Err(Error::usage(format!("`--env {name}` would lead past the broker, to nowhere"), fix));
                }
                env.insert(name, value.into());
            }
        }
        let image =
            policy.image.clone().map_or_else(|| Name::parse(super::images::DEFAULT).map(ImageChoice::Named), Ok)?;
        Ok(Self { policy, image, argv, env, home_files, brokers, apply })
    }
}

fn passed_variable(name: &str, given: Option<OsString>) -> Result<OsString> {
    let value = given.or_else(|| std::env::var_os(name));
    for provider in Provider::all() {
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
