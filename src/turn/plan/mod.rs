//! Turns a request into all that the turn needs, or into a refusal, before anything is started.
//!
//! The command's variables and home files are chosen in `draft.rs`.

pub(super) mod briefing;
mod denials;
mod draft;
mod joining;
mod keys;
mod shared_settings;
mod sharing;

use std::ffi::OsStr;
use std::sync::Arc;

use tokio::sync::broadcast;

use super::request::{Contents, Grants, Handling, Lasting, Main, ModelAccess, Request};
use super::session::{Conversation, Session};
use crate::approvals::Asker;
use crate::broker::{Broker, Governor, Upstream};
use crate::egress::{Egress, Surroundings};
use crate::error::Result;
use crate::events::Events;
use crate::net::mask::Mask;
use crate::policy::{Granted, Name, Provider, Providers, Setup};
use crate::sandbox::background::Removal;
use crate::sandbox::{Command, Services};
use crate::state::trees::Tree;
use crate::state::{State, config, switched_on, variable};
use crate::wire::message::HOME;
use crate::workspace::{Delivery, Pending};
use draft::Draft;
pub use joining::{Joining, start_in};
use keys::Keys;

/// All that a turn gets from the host's variables unasked.
const INHERITED: [&str; 3] = ["TERM", "LANG", "LC_ALL"];
const MAX_HEADLINE: usize = 200;

pub struct Plan {
    pub policy: Granted,
    pub command: Command,
    /// A prompt that is too long to be an argument.
    pub stdin: Option<Vec<u8>>,
    /// The start of the prompt, which pending changes keep. No receipt or log may have it.
    pub headline: Option<String>,
    pub contents: Arc<Contents>,
    /// A built package, or an agent that is brought in.
    pub tree: Option<Tree>,
    /// An earlier turn's changes, which this one starts with.
    pub on_top_of: Option<Arc<Pending>>,
    pub is_trial: bool,
    /// What its pending changes keep of its grants.
    pub lasting: Option<Lasting>,
    /// `None` unless its steps are recorded.
    pub(super) to_record: Option<ToRecord>,
    /// Finds the keys and secrets that its record and its progress must not have.
    pub(super) mask: Mask,
    /// Whether it runs an agent that has no prompt yet.
    pub awaits_prompts: bool,
    /// Whether it was given the certificates that the host trusts.
    pub has_trust: bool,
    pub providers: Arc<Providers>,
    /// Each is a line for the user. It quotes the agent only if that gave a valid host name.
    pub news: broadcast::Sender<String>,
    pub services: Services,
    pub brokers: Vec<Arc<Broker>>,
    pub governor: Arc<Governor>,
    pub egress: Arc<Egress>,
    pub models: ModelAccess,
    /// What points package managers at their indexes, which a hand-off needs too.
    pub for_presets: Surroundings,
    pub session: Option<Arc<Session>>,
    /// `None` without an agent.
    pub conversation: Option<Conversation>,
    pub handling: Handling,
    pub removal: Removal,
    pub events: Events,
    pub notices: Vec<String>,
}

/// What it holds for the record of its steps.
pub(super) struct ToRecord {
    pub prompt: Option<String>,
    pub grants: Option<Lasting>,
    /// Where the agent keeps its conversation, beneath its home directory.
    pub conversation: Vec<String>,
}

impl Plan {
    pub(super) fn new(
        state: &State,
        turn: &Name,
        request: Request,
        events: Events,
    ) -> Result<Self> {
        let Request {
            grants,
            prompt,
            words,
            main,
            extra_env,
            cwd,
            mut on_top_of,
            is_trial,
            conversation: mut earlier_conversation,
            relays,
            handling,
            contents,
            models,
            mcp_server,
            asking,
            removal,
        } = request;
        let lasting = grants.lasting();
        let has_model = !grants.policy.providers.is_empty();
        let is_recorded = has_model && grants.policy.record.unwrap_or(!switched_on("CI"));
        let to_record = is_recorded.then(|| ToRecord {
            prompt: prompt
                .as_ref()
                .map(|prompt| prompt.to_string_lossy().into()),
            grants: grants.as_written(),
            conversation: Vec::from_iter(
                grants
                    .agent
                    .iter()
                    .flat_map(|agent| agent.conversation.clone()),
            ),
        });
        let Grants {
            policy,
            agent,
            env_values,
            for_presets,
            session,
            ..
        } = grants;
        let chatter = agent
            .iter()
            .flat_map(|agent| agent.chatter.clone())
            .collect();
        let (events, news) = denials::announce(events, chatter);
        let asker = Asker::new(state, turn, &policy, &events, asking);
        let (egress, for_egress) = Egress::new(state, &policy, asker, &events)?;
        let config::Llm {
            providers, prices, ..
        } = config::llm(state)?;
        let providers = providers.for_turn(&policy.providers);
        let keys = Keys::new(state, &providers, &models.keys);
        keys.refuse_in_words(words.iter().chain(&prompt))?;

        let mut draft = Draft::new(state, turn, &policy, &providers, contents);
        let granted = draft.granted_providers()?;
        draft.add_surroundings(for_presets.clone());
        draft.add_surroundings(for_egress);
        // These may well be allowed a host later, when their variables can no longer change.
        let is_worked_in = agent.is_some() || main == Main::Nothing;
        let has_trust = is_worked_in || !egress.reaches_nothing();
        if has_trust {
            draft.add_surroundings(egress.trust());
        }
        if is_worked_in {
            draft.contents.home_files.push(briefing::as_file(&policy));
        }
        let mut services = Services::new(&egress);
        for (name, relay) in relays {
            services.add_named(&name, relay.port, relay);
        }
        let mcp_url = mcp_server.map(|server| draft.add_mcp_server(server, &mut services));

        if let Some(rewound) = session
            .as_deref()
            .map(Session::rewound)
            .transpose()?
            .flatten()
        {
            on_top_of = rewound.pending;
            earlier_conversation = rewound.conversation;
            draft.contents.home_removals = rewound.home_removals;
        }

        let headline = prompt.as_deref().and_then(headline);
        let awaits_prompts = agent.is_some() && prompt.is_none() && main == Main::Usual;
        let mut argv = words;
        let mut stdin = None;
        let mut conversation = None;
        let mut agents_server = None;
        if let Some(agent) = agent {
            let own = providers.named(&agent.provider)?;
            agents_server = draft.server_of(own)?.map(|server| (server, own.dialect));
            let record = session.as_ref().map(|session| session.record().clone());
            let is_first_turn = record.as_ref().is_none_or(|record| record.turns == 0);
            let continues = record.is_some_and(|record| record.has_conversation)
                || earlier_conversation.is_some();
            draft.notices.extend(agent.untested_notice());
            let agent = draft.add_agent(agent, mcp_url.as_deref(), is_first_turn)?;
            if main == Main::Usual {
                let line = agent.command_line(prompt, argv, continues)?;
                argv = line.words;
                stdin = line.stdin;
                conversation = Some(if continues {
                    Conversation::Continued
                } else {
                    Conversation::New
                });
            }
        }
        if let Some(bundle) = earlier_conversation {
            draft.contents.deliveries.push(Delivery {
                bundle,
                dir: HOME.into(),
                is_built: false,
            });
        }
        draft.add_named_files()?;
        draft.add_named_variables(env_values, &keys, &egress)?;

        let governor = Governor::new(state, turn, &policy, prices, models.budget.clone(), &events)?;
        let mut brokers = Vec::new();
        for provider in &granted {
            let mut upstream = upstream(state, provider, &models)?;
            if let Some((server, dialect)) = agents_server
                && server.name == provider.name
            {
                upstream.require(dialect)?;
            }
            brokers.push(Broker::new(upstream, &governor));
        }
        let mut mask = Mask::default();
        if has_model {
            let variables = draft
                .env
                .iter()
                .filter(|(name, _)| policy.env.contains(*name));
            let own = [keys.mask(variables), egress.mask()];
            mask = Mask::joined(brokers.iter().map(|broker| broker.mask()).chain(own));
        }
        if !models.is_host_only {
            draft.add_placeholders(&granted)?;
            for broker in &brokers {
                services.add(broker.address(), broker.clone());
            }
        }

        let Draft {
            env,
            contents,
            notices,
            ..
        } = draft;
        let path_prefix = policy
            .setup
            .as_ref()
            .map_or(contents.path_prefix.clone(), path_prefix);
        let workdir = policy.copying.start_dir();
        let mut command = Command {
            argv,
            env,
            inherited: inherited_variables(),
            path_prefix,
            workdir,
        };
        start_in(&mut command, cwd.as_deref());
        let mut plan = Self {
            policy,
            command,
            stdin,
            headline: headline.or(on_top_of
                .as_ref()
                .and_then(|pending| pending.prompt().map(String::from))),
            tree: contents.tree.clone(),
            on_top_of: on_top_of.map(Arc::new),
            is_trial,
            lasting,
            to_record,
            mask,
            awaits_prompts,
            has_trust,
            providers: Arc::new(providers),
            news,
            contents: Arc::new(contents),
            services,
            brokers,
            governor,
            egress,
            models,
            for_presets,
            session,
            conversation,
            handling,
            removal,
            events,
            notices,
        };
        if !extra_env.is_empty() {
            Joining::to(state, &plan).check(&[], &extra_env)?;
            plan.command.env.extend(extra_env);
        }
        Ok(plan)
    }

    pub fn is_idle(&self) -> bool {
        self.command.argv.is_empty()
    }
}

/// The directories that a setup step puts first in `PATH`, each with its colon.
pub fn path_prefix(setup: &Setup) -> String {
    setup
        .path
        .iter()
        .map(|dir| format!("{}:", dir.0.0))
        .collect()
}

/// The first line that isn't blank.
fn headline(prompt: &OsStr) -> Option<String> {
    let prompt = prompt.to_string_lossy();
    let line = prompt.trim_start().lines().next()?.trim_end();
    Some(line.chars().take(MAX_HEADLINE).collect())
}

pub fn inherited_variables() -> Vec<(String, String)> {
    INHERITED
        .iter()
        .filter_map(|name| Some((name.to_string(), variable(name)?)))
        .collect()
}

fn upstream(state: &State, provider: &Provider, models: &ModelAccess) -> Result<Upstream> {
    if models.keys.is_empty() {
        Upstream::load(state, provider)
    } else {
        Upstream::given(provider, models.keys.get(&provider.name))
    }
}
