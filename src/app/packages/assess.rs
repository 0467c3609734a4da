//! Works out what a call would be granted, and what each check says to it. Nothing is asked or recorded.

use std::collections::BTreeSet;

use serde_json::Value;

use super::found::{Found, LOWERED_BY_LOCKFILE, find};
use super::{Call, Dispatcher, Mode, Outcome, model, unseen};
use crate::app::grants;
use crate::error::{Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::package::consent::Consent;
use crate::package::gate::{
    self, Action, Decision, Files, Findings, Reach, Settings, Trust, Verdict,
};
use crate::policy::{LimitsLayer, Policy, Secret, Text, WorkspaceLayer};
use crate::turn::Grants;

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

impl Assessment {
    /// The decision that settles it.
    pub fn worst(&self) -> Decision {
        let decisions = self.decisions.iter().rev().map(|(_, decision)| decision);
        decisions
            .max_by_key(|decision| decision.action)
            .cloned()
            .unwrap_or_else(all_passed)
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

impl Dispatcher {
    pub async fn assess(&self, call: &Call) -> Result<Assessment, Box<Outcome>> {
        let settings = Settings::load(&self.runner.state).map_err(refused("config_error"))?;
        let lockfile = Lockfile::read(&Lockfile::path()).map_err(refused("lockfile_error"))?;
        let found = find(&self.runner.state, lockfile.as_ref(), &call.slug)
            .map_err(refused("integrity_denied"))?;
        let tool = found
            .choose_tool(call.tool.as_deref())
            .map_err(refused("not_executable"))?;
        let consent = found
            .consent(&self.runner.state)
            .map_err(refused("config_error"))?;
        let model = found
            .terms
            .agent()
            .map(|agent| model::choose(&self.runner.state, &self.options, agent, &settings));
        let model = model
            .transpose()
            .map_err(refused("config_error"))?
            .flatten();
        let grants = self
            .grants(call, &found, consent.as_ref(), model.as_ref())
            .await
            .map_err(refused("config_error"))?;
        let is_given = consent
            .as_ref()
            .map(|consent| consent.is_given(&self.runner.state))
            .transpose()
            .map_err(refused("config_error"))?;
        let consent = consent.filter(|_| is_given == Some(false));
        let (decisions, warnings, action_types) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut assessment = Assessment {
            found,
            settings,
            tool,
            grants,
            decisions,
            warnings,
            action_types,
            risk: "",
            consent,
            model,
        };
        assessment.decide(call);
        self.warn_of_unseen_paths(call, &mut assessment)
            .await
            .map_err(refused("config_error"))?;
        Ok(assessment)
    }

    async fn warn_of_unseen_paths(&self, call: &Call, assessment: &mut Assessment) -> Result<()> {
        // An agent package leaves files to its tools. A connector's caller has no file of the host's in mind.
        if call.mode != Mode::Sandbox || call.is_shared || assessment.found.terms.agent().is_some()
        {
            return Ok(());
        }
        let arguments = unseen::arguments_of(&call.input);
        let policy = assessment.grants.policy.clone();
        let warnings = self
            .runner
            .state
            .on_own_thread(move |_| Ok(unseen::warnings(&arguments, &policy)))
            .await?;
        if call.callers.is_empty() {
            assessment.warnings.extend(warnings);
        } else {
            // An agent is shown a call's warnings, and must not learn which files the host has.
            assessment.grants.notices.extend(
                warnings
                    .iter()
                    .map(|it| format!("warning: {}: {it}", call.slug)),
            );
        }
        Ok(())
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
            None if found.terms.is_server()
                && self.pool.is_some()
                && !has_files
                && consent.is_none() =>
            {
                None
            }
            None => Some(
                super::tool::SECONDS
                    + if found.terms.is_server() {
                        super::mcp::SECONDS_TO_START
                    } else {
                        0
                    },
            ),
        };
        let mut own = Found::sealed(&found.package, seconds)?;
        let hosts = found
            .hosts()
            .iter()
            .map(Text::parse)
            .collect::<Result<Vec<_>>>()?;
        own.network.allow = Some(hosts).filter(|hosts| !hosts.is_empty());
        let names = consent.iter().flat_map(|consent| &consent.env_key_names);
        let secrets: Vec<_> = names
            .map(|name| format!("{name}={}", found.terms.domains().join(",")))
            .collect();
        own.secrets = Secret::parse_options(&secrets)?;

        let mut options = self.options.clone();
        options.model.providers = model
            .map(|model| Text::parse(&model.provider.name).map(|it| vec![it]))
            .transpose()?;
        if !call.callers.is_empty() {
            options.limits = LimitsLayer::default();
            options.workspace.outputs = None;
        }
        if has_files && call.mode == Mode::Sandbox {
            own.workspace = WorkspaceLayer {
                enabled: Some(true),
                read_only: Some(files == Files::Read),
                ..Default::default()
            };
        } else {
            // What the user names is granted, whatever the package declares.
            let WorkspaceLayer { files, outputs, .. } = options.workspace;
            options.workspace = WorkspaceLayer {
                files,
                outputs,
                ..Default::default()
            };
        }
        let with_packages = |policy: &mut Policy| {
            if let Some(agent) = found.terms.agent()
                && agent.steps().is_none()
            {
                policy.packages = agent.tool_access.allowed_packages.iter().cloned().collect();
            }
        };
        let layer = own.stack(options);
        let mut grants =
            grants::resolve_layer(&self.runner, layer, self.person.is_there(), &with_packages)
                .await?;
        let is_for_tools =
            found.terms.agent().is_some() || !call.callers.is_empty() || call.is_shared;
        let wants_changes = call.handling.apply || call.handling.patch.is_some();
        let lacking = match files {
            Files::Read => wants_changes.then_some("only reading, so no file that it writes comes back"),
            Files::Write => None,
            _ => (wants_changes || self.options.workspace.dir.is_some()).then_some(
                "no workspace, so it gets none; name its files with `--file SRC:DEST` and `--output SRC:DEST`",
            ),
        };
        grants.notices.extend(
            lacking
                .filter(|_| !is_for_tools)
                .map(|what| format!("warning: {} declares {what}", call.slug)),
        );
        Ok(grants)
    }
}

impl Assessment {
    fn decide(&mut self, call: &Call) {
        let (found, settings, policy) = (&self.found, &self.settings, &self.grants.policy);
        let (terms, has_network) = (&found.terms, !policy.network.allow.is_empty());
        // Files that the user names for this call need no second yes.
        let is_granted_nothing =
            call.mode == Mode::Sandbox && !has_network && policy.workspace.is_none();
        let mut decisions = Vec::new();

        decisions.extend(found.tampering.iter().map(|fault| {
            // The SDK wants a sound entry for a server in either mode.
            let is_denied = settings.strict || (terms.is_server() && !found.seals.has_sound_entry());
            let fix =
                "review the lockfile, and restore it from version control; `agentnode lock verify` lists what changed";
            ("lock_integrity_check", Decision::new((!is_denied).into(), "lock_integrity", fault).fix(fix))
        }));
        decisions.extend(
            place_of(call, found, settings).map(|decision| ("sandbox_policy_check", decision)),
        );

        let mut permissions = terms.permissions.clone();
        if terms.is_server() && has_network {
            permissions.get_or_insert_default().reach_at_least_listed();
        }
        // An agent gets no network of its own to send a secret over, and its model's key is one of those.
        let mut environment = settings.clone();
        environment.has_secrets &= terms.agent().is_none();
        let mut objections = gate::check_run(found.trust, permissions.as_ref(), &environment);
        let on_trust = objections
            .iter_mut()
            .filter(|it| found.is_lowered && it.source == "trust_level");
        on_trust.for_each(|decision| decision.fix = Some(LOWERED_BY_LOCKFILE.into()));
        objections.extend(self.consent.iter().map(asking_for));
        let passed = objections.is_empty().then(all_passed);
        decisions.extend(
            objections
                .into_iter()
                .chain(passed)
                .map(|decision| ("run_tool", decision)),
        );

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
            pre_approved: terms
                .agent()
                .map(|agent| agent.pre_approved_actions.as_slice()),
            is_granted_nothing,
        };
        let tool = self.tool.as_deref().filter(|_| terms.agent().is_none());
        let named = action(tool);
        // One function may have several names, so the most harmless must not speak for it.
        let target = found.function_of(tool);
        let mut others: Vec<_> = found
            .tool_names()
            .into_iter()
            .filter(|name| found.function_of(Some(name)) == target)
            .map(Some)
            .collect();
        others.retain(|_| !terms.is_server() && terms.agent().is_none());
        if others.is_empty()
            && tool.is_some_and(|tool| !terms.is_server() && !found.tool_names().contains(&tool))
        {
            others.push(None);
        }
        let is_declared = tool.is_some_and(|tool| found.tool_names().contains(&tool));
        let guarded = others
            .into_iter()
            .filter(|_| !is_declared)
            .map(|name| action(name).check(settings))
            .chain([named.check(settings)])
            .max_by_key(|decision| decision.action);
        decisions.extend(
            named
                .check_risk_policy(settings)
                .into_iter()
                .chain(guarded)
                .map(|it| ("guard_check", it)),
        );

        let declares_network =
            terms.agent().is_some() && named.permissions.network() != Reach::None;
        let findings = Findings::of(&call.input, has_network || declares_network);
        let on_input = if terms.is_server() {
            let schema = tool
                .and_then(|tool| found.described(tool))
                .map_or(&Value::Null, |tool| &tool["inputSchema"]);
            gate::check_arguments_for_server(&call.input, &findings, schema, is_granted_nothing)
                .into_iter()
                .collect()
        } else {
            findings.objections()
        };
        decisions.extend(on_input.into_iter().map(|decision| ("run_tool", decision)));
        let is_covered = |it: &Decision| {
            it.action == Verdict::Prompt
                && ["permission.", "guard.action_policy."]
                    .iter()
                    .any(|start| it.source.starts_with(start))
        };
        for (_, decision) in decisions
            .iter_mut()
            .filter(|(_, it)| call.is_shared && !settings.strict && is_covered(it))
        {
            *decision = Decision::new(
                Verdict::Allow,
                "connector",
                format!("it is shared, and {}", decision.reason),
            );
        }
        (self.action_types, self.risk) = (named.types(), named.risk(settings));
        (self.decisions, self.warnings) = (decisions, findings.warnings());
    }
}

/// `None` for an ordinary run in a container.
fn place_of(call: &Call, found: &Found, settings: &Settings) -> Option<Decision> {
    let deny = |reason: &str, fix: &str| {
        Some(Decision::new(Verdict::Deny, "sandbox_policy", reason).fix(fix))
    };
    let is_agent = found.terms.agent().is_some();
    if call.mode == Mode::Sandbox {
        return match is_agent && !settings.agent_sandbox.enabled {
            true => deny(
                "agent packages are switched off",
                "see `agent_sandbox.enabled` and AGENTNODE_AGENT_SANDBOX",
            ),
            false => None,
        };
    }
    match settings.sandbox.host_trust_policy.least_trust() {
        _ if is_agent || found.terms.is_server() => {
            deny("only a toolpack can run on the host", "leave `--mode` out")
        }
        _ if found.trust < Trust::Trusted => deny(
            "only a trusted or curated package can run on the host",
            "leave `--mode` out",
        ),
        Some(least) if found.trust >= least => Some(Decision::new(
            Verdict::Allow,
            "sandbox_policy",
            "it runs on the host, on request",
        )),
        _ => deny(
            "`sandbox.host_trust_policy` keeps it off the host",
            "leave `--mode` out, or run `agentnode config set sandbox.host_trust_policy default`",
        ),
    }
}

fn asking_for(consent: &Consent) -> Decision {
    let reason = format!(
        "it would use {} with {}",
        consent.env_key_names.join(", "),
        consent.allowed_domains.join(", ")
    );
    Decision::new(Verdict::Prompt, "consent", reason).fix(format!(
        "to agree to that, run `agentnode mcp grant {}`",
        consent.slug
    ))
}
