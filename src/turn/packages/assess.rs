//! Works out what a call would be granted, and what each check says to it. Nothing is asked or recorded.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Call, Mode, Outcome, Runner, model};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::consent::Consent;
use crate::package::terms::Terms;
use crate::package::trust::TrustStore;
use crate::package::{Installed, Lockfile, Seals, signature};
use crate::policy::gate::{self, Action, Decision, Files, Findings, Reach, Settings, Trust, Verdict};
use crate::policy::{Layer, LimitsLayer, Secret, Text, WorkspaceLayer};
use crate::state::{State, config, credentials, variable};
use crate::text;
use crate::turn::grants::{self, Grants};

/// An installed package, as this directory's lockfile and the user's state describe it.
#[derive(Clone)]
pub struct Found {
    pub package: Installed,
    pub terms: Terms,
    pub trust: Trust,
    is_lowered: bool,
    pub seals: Seals,
    /// How the lockfile differs from what was sealed or installed.
    pub tampering: Option<String>,
}

pub struct Assessment {
    pub found: Found,
    pub settings: Settings,
    /// The one named, or the package's only one.
    pub tool: Option<String>,
    pub grants: Grants,
    /// Each with its event in the audit log.
    pub decisions: Vec<(&'static str, Decision)>,
    pub warnings: Vec<String>,
    pub action_types: BTreeSet<&'static str>,
    pub risk: &'static str,
    /// What the user has yet to agree to, for its secrets.
    pub consent: Option<Consent>,
    pub(super) model: Option<model::Choice>,
}

pub(super) const LOWERED_BY_LOCKFILE: &str =
    "the lockfile lowers its level; to raise that, name its source: `agentnode install SOURCE`";

pub fn find(state: &State, lockfile: Option<&Lockfile>, slug: &str) -> Result<Found> {
    let Some((lockfile, entry)) = lockfile.and_then(|lockfile| Some((lockfile, lockfile.entry(slug)?))) else {
        return Err(Lockfile::lacks(slug));
    };
    let signed = signature::check(slug, entry);
    if signed.error.is_some() {
        return Err(Error::new(
            Code::PackageInvalid,
            format!("the lockfile's entry for {slug} no longer matches its signature"),
        )
        .fix("restore the lockfile from version control"));
    }
    let package = Installed::find(state, slug, entry)?.ok_or_else(|| {
        Error::new(
            Code::NotInstalled,
            format!("{slug} is in the lockfile, and was not built on this machine as it stands there"),
        )
        .fix("run `agentnode install`")
    })?;
    let (terms, seals) = (package.terms()?, lockfile.seals(entry));
    let in_lockfile = entry.get("trust_level").as_str().and_then(|level| Trust::parse(level).ok()).unwrap_or_default();
    let own = TrustStore::load(state)?.level_of(&package.fingerprint, package.vouching_key.as_ref());
    let is_as_installed = Terms::of(entry).is_ok_and(|listed| listed == terms) && signed.signer == package.signer;
    let tampering = seals.fault().or((!is_as_installed).then_some("its entry is not the one that was installed"));
    Ok(Found {
        package,
        terms,
        trust: own.min(in_lockfile),
        is_lowered: own > in_lockfile,
        seals,
        tampering: tampering.map(|fault| format!("in the lockfile, {fault}")),
    })
}

impl Found {
    fn described(&self, tool: &str) -> Option<&Value> {
        self.package.tools.iter().find(|described| described["name"] == tool)
    }

    pub fn tool_names(&self) -> Vec<&str> {
        let described = self.package.tools.iter().filter_map(|tool| tool["name"].as_str());
        let mut names: Vec<_> = self.terms.tools.iter().map(|tool| tool.name.as_str()).collect();
        names.extend(described.filter(|name| self.terms.tools.iter().all(|tool| tool.name != *name)));
        names
    }

    /// The tool that runs when none is named.
    fn usual_tool(&self) -> Option<&str> {
        let names = self.tool_names();
        names.first().copied().filter(|_| self.terms.agent().is_none() && (names.len() == 1 || self.terms.is_server()))
    }

    fn function_of(&self, tool: Option<&str>) -> &str {
        let own = self.terms.tools.iter().find(|it| Some(&*it.name) == tool);
        let entrypoint = own.map_or(&self.terms.entrypoint, |tool| &tool.entrypoint);
        entrypoint.strip_suffix(":run").unwrap_or(entrypoint)
    }

    fn choose_tool(&self, named: Option<&str>) -> Result<Option<String>> {
        let (names, terms, slug) = (self.tool_names(), &self.terms, &self.package.slug);
        // A pack without entrypoints for its tools takes any function of its module.
        let takes_any = if terms.is_server() { names.is_empty() } else { terms.tools.is_empty() };
        let refuse =
            |cause: String, typed| Err(Error::new(Code::NotInstalled, cause).fix(text::suggest(typed, names.clone())));
        match named.or(self.usual_tool()) {
            Some(tool) if !takes_any && !names.contains(&tool) => refuse(format!("{slug} has no tool `{tool}`"), tool),
            None if terms.agent().is_none() && (terms.is_server() || terms.entrypoint.is_empty()) => {
                refuse(format!("name a tool, as in `{slug}:TOOL`"), "")
            }
            tool => Ok(tool.map(String::from)),
        }
    }

    /// By its own word: its manifest's, or else its server's.
    pub fn only_reads(&self, tool: &str) -> bool {
        let declared = self.terms.tools.iter().find(|it| it.name == tool).and_then(|it| it.action_type.as_deref());
        let is_hinted = || self.described(tool).is_some_and(|it| it["annotations"]["readOnlyHint"] == true);
        declared.map_or_else(is_hinted, |kind| ["read", "compute"].contains(&kind))
    }

    pub fn has_private_data(&self) -> bool {
        let files = self.terms.permissions.clone().unwrap_or_default().files();
        matches!(files, Files::Read | Files::Write) || self.terms.secrets().next().is_some()
    }

    pub fn hosts(&self) -> Vec<String> {
        match self.terms.permissions.clone().unwrap_or_default().network() {
            // It reaches the world through its tools alone.
            _ if self.terms.agent().is_some() => Vec::new(),
            _ if self.terms.is_server() => self.terms.domains().to_vec(),
            Reach::Listed => self.terms.domains().to_vec(),
            Reach::Public => vec!["@public".into()],
            Reach::None | Reach::Unknown => Vec::new(),
        }
    }

    /// The consent that the secrets which it would get need.
    pub fn consent(&self, state: &State) -> Result<Option<Consent>> {
        let (slug, terms) = (&self.package.slug, &self.terms);
        if terms.agent().is_some() || terms.secrets().next().is_none() {
            return Ok(None);
        }
        let (stored, providers) = (credentials::list(state)?, config::llm(state)?.providers);
        let is_set =
            |name: &str| variable(name).is_some() || stored.iter().any(|(it, ..)| it.eq_ignore_ascii_case(name));
        let is_key = |name: &str| {
            let mut names = providers.iter().flat_map(|it| it.secret_variables().chain([it.name.as_str()]));
            names.any(|key| key.eq_ignore_ascii_case(name))
        };
        let has_hosts = !self.hosts().is_empty() && !terms.domains().is_empty();
        let mut names = BTreeSet::new();
        for (name, is_required) in terms.secrets() {
            let (cause, fix) = match () {
                () if is_key(name) => {
                    ("a model provider's key, which only the broker holds", "tell its publisher".into())
                }
                () if !has_hosts => ("and lists no allowed domain to use it with", "tell its publisher".into()),
                () if !is_set(name) => {
                    ("which has no value", format!("set it, or run `agentnode auth set {}`", name.to_lowercase()))
                }
                () => {
                    names.insert(name.to_owned());
                    continue;
                }
            };
            if is_required {
                return Err(Error::new(Code::SecretMissing, format!("{slug} needs {name}, {cause}")).fix(fix));
            }
        }
        let identity = [slug.as_str(), &terms.version, &self.package.fingerprint];
        Ok((!names.is_empty()).then(|| Consent::to(identity, names.into_iter().collect(), terms.domains())))
    }

    /// What it gets with no option: its image, and the SDK's limits.
    pub(super) fn sealed(package: &Installed, seconds: Option<u64>) -> Result<Layer> {
        let limits = LimitsLayer {
            timeout: Some(Text::parse(seconds.map_or("none".into(), |seconds| seconds.to_string()))?),
            memory: Some(Text::parse("512m")?),
            cpus: Some(Text::parse("1")?),
            pids: Some(Text::parse("256")?),
            ..LimitsLayer::default()
        };
        Ok(Layer { image: Some(Text::parse(&package.image)?), limits, ..Layer::default() })
    }
}

impl Assessment {
    /// The decision that settles it.
    pub fn worst(&self) -> Decision {
        let decisions = self.decisions.iter().rev().map(|(_, decision)| decision);
        decisions.max_by_key(|decision| decision.action).cloned().unwrap_or_else(all_passed)
    }

    /// The `policy` of the SDK's `run --json`.
    pub fn policy(&self) -> Json {
        let mut policy = Json::of(&self.worst());
        if !self.warnings.is_empty() {
            policy.set("input_warnings", Json::of(&self.warnings));
        }
        policy.set("guard_action_types", Json::of(&self.action_types));
        policy.set("guard_risk_level", self.risk.into());
        policy
    }
}

fn all_passed() -> Decision {
    Decision::new(Verdict::Allow, "default", "All checks passed")
}

fn refused(mode: &'static str) -> impl Fn(Error) -> Box<Outcome> {
    move |error| Box::new(Outcome::new(mode, Err(error)))
}

impl Runner {
    pub async fn assess(&self, call: &Call) -> Result<Assessment, Box<Outcome>> {
        let settings = config::gate(&self.state).map_err(refused("config_error"))?;
        let lockfile = Lockfile::read(&Lockfile::path()).map_err(refused("lockfile_error"))?;
        let found = find(&self.state, lockfile.as_ref(), &call.slug).map_err(refused("integrity_denied"))?;
        let tool = found.choose_tool(call.tool.as_deref()).map_err(refused("not_executable"))?;
        let consent = found.consent(&self.state).map_err(refused("config_error"))?;
        let model = found.terms.agent().map(|agent| model::choose(&self.state, &self.options, agent, &settings));
        let model = model.transpose().map_err(refused("config_error"))?.flatten();
        let grants =
            self.grants(call, &found, consent.as_ref(), model.as_ref()).await.map_err(refused("config_error"))?;
        let is_given = consent
            .as_ref()
            .map(|consent| consent.is_given(&self.state))
            .transpose()
            .map_err(refused("config_error"))?;
        let consent = consent.filter(|_| is_given == Some(false));
        let (decisions, warnings, action_types) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut assessment =
            Assessment { found, settings, tool, grants, decisions, warnings, action_types, risk: "", consent, model };
        assessment.decide(call);
        Ok(assessment)
    }

    async fn grants(
        &self,
        call: &Call,
        found: &Found,
        consent: Option<&Consent>,
        model: Option<&model::Choice>,
    ) -> Result<Grants> {
        let files = found.terms.permissions.clone().unwrap_or_default().files();
        let has_files = matches!(files, Files::Read | Files::Write);
        let seconds = match found.terms.agent() {
            Some(agent) => Some(agent.limits.max_runtime_seconds),
            None if call.mode == Mode::Direct => None,
            None if found.terms.is_server() && self.pool.is_some() && !has_files && consent.is_none() => None,
            None => Some(super::tool::SECONDS + if found.terms.is_server() { super::mcp::SECONDS_TO_START } else { 0 }),
        };
        let mut own = Found::sealed(&found.package, seconds)?;
        let hosts = found.hosts().iter().map(Text::parse).collect::<Result<Vec<_>>>()?;
        own.network.allow = Some(hosts).filter(|hosts| !hosts.is_empty());
        let names = consent.iter().flat_map(|consent| &consent.env_key_names);
        let secrets: Vec<_> = names.map(|name| format!("{name}={}", found.terms.domains().join(","))).collect();
        own.secrets = Secret::parse_options(&secrets)?;

        let mut options = self.options.clone();
        options.model.providers =
            model.map(|model| Text::parse(&model.provider.name).map(|it| vec![it])).transpose()?;
        if !call.callers.is_empty() {
            options.limits = LimitsLayer::default();
        }
        if has_files && call.mode == Mode::Sandbox {
            own.workspace =
                WorkspaceLayer { enabled: Some(true), read_only: Some(files == Files::Read), ..Default::default() };
        } else {
            options.workspace = WorkspaceLayer::default();
        }
        let mut grants = grants::settle(&self.state, None, own.stack(options), self.person.is_there()).await?;
        let is_for_tools = found.terms.agent().is_some() || !call.callers.is_empty() || call.is_shared;
        let lacking = match files {
            Files::Read => call.handling.apply.then_some("only reading, so no file that it writes comes back"),
            Files::Write => None,
            _ => (call.handling.apply || self.options.workspace.dir.is_some())
                .then_some("no workspace, so it sees no file, and none comes back"),
        };
        grants
            .notices
            .extend(lacking.filter(|_| !is_for_tools).map(|what| format!("warning: {} declares {what}", call.slug)));
        Ok(grants)
    }
}

impl Assessment {
    fn decide(&mut self, call: &Call) {
        let (found, settings, policy) = (&self.found, &self.settings, &self.grants.policy);
        let (terms, has_network) = (&found.terms, !policy.network.allow.is_empty());
        let is_granted_nothing = call.mode == Mode::Sandbox && !has_network && policy.workspace.is_none();
        let mut decisions = Vec::new();

        decisions.extend(found.tampering.iter().map(|fault| {
            // The SDK wants a sound entry for a server in either mode.
            let is_denied = settings.strict || (terms.is_server() && !found.seals.has_sound_entry());
            let fix =
                "review the lockfile, and restore it from version control; `agentnode lock verify` lists what changed";
            ("lock_integrity_check", Decision::new((!is_denied).into(), "lock_integrity", fault).fix(fix))
        }));
        decisions.extend(place_of(call, found, settings).map(|decision| ("sandbox_policy_check", decision)));

        let mut permissions = terms.permissions.clone();
        if terms.is_server() && has_network {
            permissions.get_or_insert_default().reach_at_least_listed();
        }
        // An agent gets no network of its own to send a secret over, and its model's key is one of those.
        let mut environment = settings.clone();
        environment.has_secrets &= terms.agent().is_none();
        let mut objections = gate::check_run(found.trust, permissions.as_ref(), &environment);
        let on_trust = objections.iter_mut().filter(|it| found.is_lowered && it.source == "trust_level");
        on_trust.for_each(|decision| decision.fix = Some(LOWERED_BY_LOCKFILE.into()));
        objections.extend(self.consent.iter().map(asking_for));
        let passed = objections.is_empty().then(all_passed);
        decisions.extend(objections.into_iter().chain(passed).map(|decision| ("run_tool", decision)));

        let entry = found.package.entry();
        let capabilities: Vec<String> =
            serde_json::from_value(entry.get("capability_ids").to_value()).unwrap_or_default();
        let action = |tool| Action {
            slug: &call.slug,
            tool,
            declared_type: terms
                .tools
                .iter()
                .find(|it| Some(&*it.name) == tool)
                .and_then(|it| it.action_type.as_deref()),
            trust: found.trust,
            permissions: permissions.clone().unwrap_or_default(),
            capabilities: &capabilities,
            has_connector: terms.connector["auth_type"].is_string(),
            pre_approved: terms.agent().map(|agent| agent.pre_approved_actions.as_slice()),
            is_granted_nothing,
        };
        let tool = self.tool.as_deref().filter(|_| terms.agent().is_none());
        let named = action(tool);
        // One function may have several names, so the most harmless must not speak for it.
        let target = found.function_of(tool);
        let mut others: Vec<_> =
            found.tool_names().into_iter().filter(|name| found.function_of(Some(name)) == target).map(Some).collect();
        others.retain(|_| !terms.is_server() && terms.agent().is_none());
        if others.is_empty() && tool.is_some_and(|tool| !terms.is_server() && !found.tool_names().contains(&tool)) {
            others.push(None);
        }
        let is_declared = tool.is_some_and(|tool| found.tool_names().contains(&tool));
        let guarded = others
            .into_iter()
            .filter(|_| !is_declared)
            .map(|name| action(name).check(settings))
            .chain([named.check(settings)])
            .max_by_key(|decision| decision.action);
        decisions.extend(named.check_risk_policy(settings).into_iter().chain(guarded).map(|it| ("guard_check", it)));

        let declares_network = terms.agent().is_some() && named.permissions.network() != Reach::None;
        let findings = Findings::of(&call.input, has_network || declares_network);
        let on_input = if terms.is_server() {
            let schema = tool.and_then(|tool| found.described(tool)).map_or(&Value::Null, |tool| &tool["inputSchema"]);
            gate::check_arguments_for_server(&call.input, &findings, schema, is_granted_nothing).into_iter().collect()
        } else {
            findings.objections()
        };
        decisions.extend(on_input.into_iter().map(|decision| ("run_tool", decision)));
        let is_covered = |it: &Decision| {
            it.action == Verdict::Prompt
                && ["permission.", "guard.action_policy."].iter().any(|start| it.source.starts_with(start))
        };
        for (_, decision) in decisions.iter_mut().filter(|(_, it)| call.is_shared && !settings.strict && is_covered(it))
        {
            *decision = Decision::new(Verdict::Allow, "connector", format!("it is shared, and {}", decision.reason));
        }
        (self.action_types, self.risk) = (named.types(), named.risk(settings));
        (self.decisions, self.warnings) = (decisions, findings.warnings());
    }
}

/// `None` for an ordinary run in a container.
fn place_of(call: &Call, found: &Found, settings: &Settings) -> Option<Decision> {
    let deny = |reason: &str, fix: &str| Some(Decision::new(Verdict::Deny, "sandbox_policy", reason).fix(fix));
    let is_agent = found.terms.agent().is_some();
    if call.mode == Mode::Sandbox {
        return match is_agent && !settings.agent_sandbox.enabled {
            true => deny("agent packages are switched off", "see `agent_sandbox.enabled` and AGENTNODE_AGENT_SANDBOX"),
            false => None,
        };
    }
    match settings.sandbox.host_trust_policy.least_trust() {
        _ if is_agent || found.terms.is_server() => deny("only a toolpack can run on the host", "leave `--mode` out"),
        _ if found.trust < Trust::Trusted => {
            deny("only a trusted or curated package can run on the host", "leave `--mode` out")
        }
        Some(least) if found.trust >= least => {
            Some(Decision::new(Verdict::Allow, "sandbox_policy", "it runs on the host, on request"))
        }
        _ => deny(
            "`sandbox.host_trust_policy` keeps it off the host",
            "leave `--mode` out, or run `agentnode config set sandbox.host_trust_policy default`",
        ),
    }
}

fn asking_for(consent: &Consent) -> Decision {
    let reason =
        format!("it would use {} with {}", consent.env_key_names.join(", "), consent.allowed_domains.join(", "));
    Decision::new(Verdict::Prompt, "consent", reason)
        .fix(format!("to agree to that, run `agentnode mcp grant {}`", consent.slug))
}
