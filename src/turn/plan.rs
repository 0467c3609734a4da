//! Turns a request into all that the turn needs, or into a refusal, before anything is started.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use super::connectors::{Connectors, Lineage, desk};
use super::grants::Grants;
use super::sessions::Session;
use super::{sharing, sweep, transfers};
use crate::broker::{Broker, Governor, Purse, Upstream};
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::{Dialect, ImageChoice, Name, Part, Policy, Provider, Providers};
use crate::state::asker::Asker;
use crate::state::trees::Tree;
use crate::state::{State, config, variable};
use crate::wire::bundle::Collection;
use crate::wire::message::{HOME, WORKSPACE};
use crate::workspace::Delivery;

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

pub struct Plan {
    pub policy: Policy,
    pub image: ImageChoice,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, OsString>,
    pub home_files: Vec<(String, Vec<u8>)>,
    pub brokers: Vec<Arc<Broker>>,
    pub governor: Arc<Governor>,
    pub egress: Arc<Egress>,
    pub handling: Handling,
    pub session: Option<Arc<Session>>,
    pub extras: Arc<Extras>,
    pub events: Events,
    pub connectors: Option<Connectors>,
}

impl Plan {
    pub fn new(
        state: &State,
        turn: &Name,
        request: Request,
        events: &Events,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let Request {
            grants: Grants { policy, agent, mut env_values, for_presets, session, .. },
            prompt,
            words,
            is_shim,
            handling,
            mut extras,
        } = request;
        handling.patch.as_deref().map(super::receipt::check_copy_path).transpose()?;
        policy.setup.iter().for_each(|setup| extras.path_prefix = super::setup::path_prefix(setup));
        let earlier = session.as_ref().map(|session| session.record().clone());
        let mut env = BTreeMap::new();
        let fixed = [("HOME", HOME), ("USER", "agent"), ("LOGNAME", "agent"), ("PWD", WORKSPACE)];
        env.extend(fixed.map(|(name, value)| (name.to_owned(), OsString::from(value))));
        env.extend(INHERITED.iter().filter_map(|name| Some((name.to_string(), variable(name)?.into()))));
        let mut home_files = vec![(".gitconfig".to_owned(), GIT_IDENTITY.into())];

        home_files.append(&mut extras.home_files);
        env.extend(extras.env.drain(..).map(|(name, value)| (name, value.into())));

        let asker = Asker::new(state, turn, &policy, events, extras.lineage.asking.clone());
        let (egress, for_egress) = Egress::new(state, &policy, asker, events)?;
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
        let (connectors, mcp_url) = (Connectors::of(state, &policy)?, format!("http://{}/mcp", desk::ADDRESS));
        env.extend(connectors.as_ref().map(|_| ("AGENTNODE_MCP_URL".into(), mcp_url.clone().into())));
        let mut argv = words;
        if let Some(agent) = agent {
            let provider = if agent.provider == openai.name { for_openai } else { providers.named(&agent.provider)? };
            let model = policy.model.choose_model(&agent.model, &provider.name);
            let mut agent = if is_shim { agent.for_shim() } else { agent }.set_up_for(provider, &model);
            connectors.iter().for_each(|_| agent.connect_to(&mcp_url));
            let mut parts = policy.copying.share.clone();
            // The session's own have grown since.
            parts.retain(|part| *part != Part::Transcripts || earlier.as_ref().is_none_or(|record| record.turns == 0));
            if !parts.is_empty() {
                let scratch = sweep::scratch_dir(state, turn)?;
                extras.deliveries.extend(sharing::share(
                    &mut agent,
                    &parts,
                    policy.workspace.as_deref(),
                    &scratch,
                    notices,
                )?);
            }
            env.extend(agent.env.iter().map(|(name, value)| (name.clone(), value.into())));
            home_files.extend(agent.files.iter().map(|(path, text)| (path.clone(), text.clone().into())));
            argv = agent.command_line(prompt, argv, earlier.is_some_and(|record| record.has_conversation));
        }
        if !policy.copying.files.is_empty() {
            let files: Vec<_> = policy.copying.files.iter().cloned().collect();
            extras.deliveries.push(transfers::pack(
                &files,
                &sweep::scratch_dir(state, turn)?,
                policy.limits.disk_bytes,
            )?);
            // A file that the user names comes before one of ours.
            home_files.retain(|(path, _)| files.iter().all(|file| file.inside != format!("{HOME}/{path}")));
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
        let governor = Governor::new(state, turn, &policy, prices, extras.purse.clone(), events)?;
        let upstream = |provider: &Provider| {
            if extras.keys.is_empty() {
                Upstream::load(state, provider)
            } else {
                Upstream::given(provider, extras.keys.get(&provider.name))
            }
        };
        let brokers =
            granted.iter().map(|provider| Ok(Broker::new(upstream(provider)?, &governor))).collect::<Result<_>>()?;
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
        Ok(Self {
            policy,
            image,
            argv,
            env,
            home_files,
            brokers,
            governor,
            egress,
            handling,
            session,
            extras: Arc::new(extras),
            events: events.clone(),
            connectors,
        })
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
