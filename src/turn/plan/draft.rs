//! Chooses the command's variables and home files. `keys.rs` keeps keys out of them.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::keys::{Keys, refuse_secret};
use super::{briefing, sharing};
use crate::broker::cloud_model_ids;
use crate::egress::{Egress, Surroundings};
use crate::error::{Error, Result};
use crate::policy::{Agent, Dialect, Granted, Name, Part, Provider, Providers};
use crate::sandbox::Services;
use crate::state::State;
use crate::turn::request::{Contents, McpServer};
use crate::turn::transfers;
use crate::wire::message::HOME;

const FIXED: [(&str, &str); 3] = [("HOME", HOME), ("USER", "agent"), ("LOGNAME", "agent")];
const GIT_IDENTITY: &str = "[user]\n\tname = agentnode\n\temail = agentnode@localhost\n";

/// The parts of a plan that are built up step by step. A later variable replaces an earlier one.
pub(super) struct Draft<'a> {
    state: &'a State,
    turn: &'a Name,
    policy: &'a Granted,
    providers: &'a Providers,
    pub env: BTreeMap<String, OsString>,
    pub contents: Contents,
    pub notices: Vec<String>,
}

impl<'a> Draft<'a> {
    pub fn new(
        state: &'a State,
        turn: &'a Name,
        policy: &'a Granted,
        providers: &'a Providers,
        mut contents: Contents,
    ) -> Self {
        let mut env = BTreeMap::new();
        for (name, value) in FIXED {
            env.insert(name.into(), value.into());
        }
        env.insert("PWD".into(), policy.copying.start_dir().into());
        for (name, value) in contents.env.drain(..) {
            env.insert(name, value.into());
        }
        contents
            .home_files
            .insert(0, (".gitconfig".into(), GIT_IDENTITY.into()));
        Self {
            state,
            turn,
            policy,
            providers,
            env,
            contents,
            notices: Vec::new(),
        }
    }

    pub fn granted_providers(&self) -> Result<Vec<&'a Provider>> {
        self.policy
            .providers
            .iter()
            .map(|name| self.providers.named(name))
            .collect()
    }

    /// The granted provider that serves this one's SDKs and agents: itself, or else a cloud, or
    /// else for OpenAI one that speaks its API.
    pub fn server_of(&self, maker: &Provider) -> Result<Option<&'a Provider>> {
        let granted = self.granted_providers()?;
        let itself = granted.iter().find(|provider| provider.name == maker.name);
        let cloud = self
            .providers
            .cloud_for(&maker.name, &self.policy.providers);
        let compatible = granted
            .iter()
            .find(|provider| maker.name == "openai" && provider.dialect == Dialect::OpenAi);
        Ok(itself.copied().or(cloud).or(compatible.copied()))
    }

    /// The provider whose address and models this one's SDKs and agents get, if any serves them.
    fn as_served(&self, maker: &Provider) -> Result<Option<Provider>> {
        Ok(self.server_of(maker)?.map(|server| match server.cloud {
            Some(_) if maker.cloud.is_none() => maker.at_cloud(server),
            _ => server.clone(),
        }))
    }

    pub fn add_surroundings(&mut self, surroundings: Surroundings) {
        for (name, value) in surroundings.env {
            self.env.insert(name, value.into());
        }
        self.contents.home_files.extend(surroundings.home_files);
    }

    /// Returns its URL.
    pub fn add_mcp_server(&mut self, server: McpServer, services: &mut Services) -> String {
        let url = format!("http://{}/mcp", server.address);
        self.env
            .insert("AGENTNODE_MCP_URL".into(), url.clone().into());
        services.add(server.address, server.service);
        url
    }

    /// Returns the agent with its templates filled in.
    pub fn add_agent(
        &mut self,
        agent: Agent,
        mcp_url: Option<&str>,
        is_first_turn: bool,
    ) -> Result<Agent> {
        let own = self.providers.named(&agent.provider)?;
        let served = self.as_served(own)?;
        let mut rules = self.policy.model.clone();
        if let Some(server) = self.server_of(own)?
            && let Some(id_of) = cloud_model_ids(server, own.dialect)
        {
            rules = rules.with_makers_names(&own.name, &id_of);
        }
        let mut agent = agent.set_up_for(served.as_ref().unwrap_or(own), &rules);
        agent.start_in(&self.policy.copying.start_dir());
        agent.brief(&briefing::text(self.policy));
        if let Some(url) = mcp_url {
            agent.connect_to(url);
        }
        let mut parts = self.policy.copying.share.clone();
        if !is_first_turn {
            // The session's own have grown since.
            parts.remove(&Part::Transcripts);
        }
        if !parts.is_empty() {
            let scratch = self.state.scratch_dir(self.turn)?;
            let shared =
                sharing::share(&mut agent, &parts, self.policy, &scratch, &mut self.notices)?;
            self.contents.deliveries.extend(shared);
        }
        for (name, value) in &agent.env {
            self.env.insert(name.clone(), value.into());
        }
        for (path, text) in &agent.files {
            self.contents
                .home_files
                .push((path.clone(), text.clone().into()));
        }
        Ok(agent)
    }

    /// Those of `--file`.
    pub fn add_named_files(&mut self) -> Result<()> {
        let files: Vec<_> = self.policy.copying.files.iter().cloned().collect();
        if files.is_empty() {
            return Ok(());
        }
        let scratch = self.state.scratch_dir(self.turn)?;
        let packed = transfers::pack(&files, &scratch, self.policy.limits.disk_bytes)?;
        self.contents.deliveries.push(packed);
        // A file that the user names comes before one of ours.
        let is_named = |path: &str| {
            files
                .iter()
                .any(|file| file.inside == format!("{HOME}/{path}"))
        };
        self.contents.home_files.retain(|(path, _)| !is_named(path));
        Ok(())
    }

    /// Those of `--env`. One that holds a key or a secret refuses the turn.
    pub fn add_named_variables(
        &mut self,
        mut given: BTreeMap<String, OsString>,
        keys: &Keys<'_>,
        egress: &Egress,
    ) -> Result<()> {
        for name in &self.policy.env {
            let value = keys.passed_variable(name, given.remove(name))?;
            let mut secret = egress.secret_within(value.as_encoded_bytes());
            if self.policy.secrets.contains_key(name) {
                secret = secret.or(Some(name));
            }
            if let Some(secret) = secret {
                return Err(refuse_secret(name, secret));
            }
            self.env.insert(name.clone(), value);
        }
        Ok(())
    }

    /// Gives each provider's SDK the broker's URL, and a key that is none.
    pub fn add_placeholders(&mut self, granted: &[&Provider]) -> Result<()> {
        let mut placeholders = Vec::new();
        for provider in self.providers.iter() {
            if let Some(served) = self.as_served(provider)? {
                placeholders.extend(provider.placeholders(&served));
            }
        }
        for (name, value) in granted.iter().flat_map(|provider| &provider.env) {
            self.env.entry(name.clone()).or_insert(value.into());
        }
        for (name, value) in placeholders {
            if self.policy.env.contains(&name) || self.policy.secrets.contains_key(&name) {
                return Err(Error::usage(
                    format!("{name} is the broker's to set in the container"),
                    "leave it out: the broker reads it on the host",
                ));
            }
            self.env.insert(name, value.into());
        }
        Ok(())
    }
}
