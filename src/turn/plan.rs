//! Turns a request into all that the turn needs, or into a refusal, before anything is started.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use super::connectors::{Connectors, desk};
use super::grants::Grants;
use super::keys::Keys;
use super::request::{Extras, Handling, Request};
use super::sessions::{Conversation, Session};
use super::{sharing, sweep, transfers};
use crate::broker::{Broker, Governor, Upstream};
use crate::egress::{Egress, Surroundings};
use crate::error::{Error, Result};
use crate::events::Events;
use crate::policy::{Dialect, ImageChoice, Name, Part, Policy, Provider};
use crate::state::asker::Asker;
use crate::state::{State, config, variable};
use crate::wire::message::{HOME, WORKSPACE};

/// All that a turn gets from the host's variables unasked.
const INHERITED: [&str; 3] = ["TERM", "LANG", "LC_ALL"];
const GIT_IDENTITY: &str = "[user]\n\tname = agentnode\n\temail = agentnode@localhost\n";

pub struct Plan {
    pub policy: Policy,
    pub image: ImageChoice,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, OsString>,
    pub inherited: Vec<(String, String)>,
    pub home_files: Vec<(String, Vec<u8>)>,
    pub brokers: Vec<Arc<Broker>>,
    pub governor: Arc<Governor>,
    pub egress: Arc<Egress>,
    pub handling: Handling,
    pub session: Option<Arc<Session>>,
    /// `None` without an agent.
    pub conversation: Option<Conversation>,
    pub extras: Arc<Extras>,
    pub events: Events,
    pub connectors: Option<Connectors>,
    /// What points package managers at their indexes, which a hand-off needs too.
    pub for_presets: Surroundings,
    /// A prompt that is too long to be an argument.
    pub stdin: Option<Vec<u8>>,
}

impl Plan {
    pub fn new(
        state: &State,
        turn: &Name,
        request: Request,
        events: &Events,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        request.check()?;
        let Request {
            grants:
                Grants {
                    policy,
                    agent,
                    mut env_values,
                    for_presets,
                    session,
                    ..
                },
            prompt,
            words,
            is_shim,
            handling,
            mut extras,
        } = request;
        policy
            .setup
            .iter()
            .for_each(|setup| extras.path_prefix = super::setup::path_prefix(setup));
        let earlier = session.as_ref().map(|session| session.record().clone());
        let mut env = BTreeMap::new();
        let fixed = [
            ("HOME", HOME),
            ("USER", "agent"),
            ("LOGNAME", "agent"),
            ("PWD", WORKSPACE),
        ];
        env.extend(fixed.map(|(name, value)| (name.to_owned(), OsString::from(value))));
        let inherited = INHERITED
            .iter()
            .filter_map(|name| Some((name.to_string(), variable(name)?)))
            .collect();
        let mut home_files = vec![(".gitconfig".to_owned(), GIT_IDENTITY.into())];

        home_files.append(&mut extras.home_files);
        env.extend(
            extras
                .env
                .drain(..)
                .map(|(name, value)| (name, value.into())),
        );

        let asker = Asker::new(state, turn, &policy, events, extras.lineage.asking.clone());
        let (egress, for_egress) = Egress::new(state, &policy, asker, events)?;
        for surroundings in [for_presets.clone(), for_egress] {
            env.extend(
                surroundings
                    .env
                    .into_iter()
                    .map(|(name, value)| (name, value.into())),
            );
            home_files.extend(surroundings.home_files);
        }
        let config::Llm {
            providers, prices, ..
        } = config::llm(state)?;
        let keys = Keys::new(state, &providers, &extras.keys);
        keys.refuse_in_words(words.iter().chain(&prompt))?;
        let granted = policy
            .providers
            .iter()
            .map(|name| providers.named(name))
            .collect::<Result<Vec<_>>>()?;
        // Without OpenAI itself, its SDKs and agents are pointed at a provider that speaks its API.
        let (openai, speaks_openai) = (providers.named("openai")?, |provider: &&Provider| {
            provider.dialect == Dialect::OpenAi
        });
        let for_openai = granted
            .iter()
            .copied()
            .filter(speaks_openai)
            .min_by_key(|provider| provider.name != openai.name)
            .unwrap_or(openai);
        let (connectors, mcp_url) = (
            Connectors::of(state, &policy)?,
            format!("http://{}/mcp", desk::ADDRESS),
        );
        env.extend(
            connectors
                .as_ref()
                .map(|_| ("AGENTNODE_MCP_URL".into(), mcp_url.clone().into())),
        );
        let mut argv = words;
        let mut stdin = None;
        let mut conversation = None;
        if let Some(agent) = agent {
            let provider = if agent.provider == openai.name {
                for_openai
            } else {
                providers.named(&agent.provider)?
            };
            let mut agent =
                if is_shim { agent.for_shim() } else { agent }.set_up_for(provider, &policy.model);
            connectors.iter().for_each(|_| agent.connect_to(&mcp_url));
            let mut parts = policy.copying.share.clone();
            // The session's own have grown since.
            parts.retain(|part| {
                *part != Part::Transcripts
                    || earlier.as_ref().is_none_or(|record| record.turns == 0)
            });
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
            env.extend(
                agent
                    .env
                    .iter()
                    .map(|(name, value)| (name.clone(), value.into())),
            );
            home_files.extend(
                agent
                    .files
                    .iter()
                    .map(|(path, text)| (path.clone(), text.clone().into())),
            );
            let continues = earlier.is_some_and(|record| record.has_conversation);
            conversation = Some(if continues {
                Conversation::Continued
            } else {
                Conversation::New
            });
            let line = agent.command_line(prompt, argv, continues)?;
            argv = line.words;
            stdin = line.stdin;
        }
        if !policy.copying.files.is_empty() {
            let files: Vec<_> = policy.copying.files.iter().cloned().collect();
            extras.deliveries.push(transfers::pack(
                &files,
                &sweep::scratch_dir(state, turn)?,
                policy.limits.disk_bytes,
            )?);
            // A file that the user names comes before one of ours.
            home_files.retain(|(path, _)| {
                files
                    .iter()
                    .all(|file| file.inside != format!("{HOME}/{path}"))
            });
        }
        for name in &policy.env {
            let value = keys.passed_variable(name, env_values.remove(name))?;
            if let Some(secret) = egress
                .secret_within(value.as_encoded_bytes())
                .or(policy.secrets.contains_key(name).then_some(name))
            {
                let cause = format!(
                    "passing the variable {name} would put the secret {secret} into the container"
                );
                return Err(Error::usage(
                    cause,
                    format!("leave it out: the turn gets a placeholder in ${secret}"),
                ));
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
        let brokers = granted
            .iter()
            .map(|provider| Ok(Broker::new(upstream(provider)?, &governor)))
            .collect::<Result<_>>()?;
        let granted = if extras.brokers_stay_on_host {
            Vec::new()
        } else {
            granted
        };
        let placeholders = granted
            .iter()
            .flat_map(|provider| provider.placeholders(provider));
        for (name, value) in placeholders.chain(
            openai
                .placeholders(for_openai)
                .into_iter()
                .filter(|_| granted.iter().any(speaks_openai)),
        ) {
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
            inherited,
            home_files,
            brokers,
            governor,
            egress,
            handling,
            session,
            conversation,
            extras: Arc::new(extras),
            events: events.clone(),
            connectors,
            for_presets,
            stdin,
        })
    }

    /// Those that the guest listens for.
    pub fn served_brokers(&self) -> impl Iterator<Item = &Arc<Broker>> {
        self.brokers
            .iter()
            .filter(|_| !self.extras.brokers_stay_on_host)
    }
}
