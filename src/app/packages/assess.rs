//! Works out what a call would be granted, and what each check says to it. Nothing is asked or
//! recorded.

use std::collections::BTreeSet;

use super::decisions::{Case, all_passed};
use super::found::{Found, find};
use super::limits::{SECONDS_FOR_CALL, SECONDS_TO_START, bare_layer};
use super::{Call, Dispatcher, Mode, Outcome, model, unseen};
use crate::app::grants;
use crate::error::{Error, Result};
use crate::json::Json;
use crate::package::Lockfile;
use crate::package::consent::Consent;
use crate::package::gate::{Decision, Files, Settings, Verdict};
use crate::policy::{Layer, LimitsLayer, Policy, Secret, Text, WorkspaceLayer};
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
    /// The decision that counts.
    pub fn worst(&self) -> Decision {
        let decisions = self.decisions.iter().rev().map(|(_, decision)| decision);
        decisions
            .max_by_key(|decision| decision.action)
            .cloned()
            .unwrap_or_else(all_passed)
    }

    pub fn objections(&self) -> impl Iterator<Item = &Decision> {
        let decisions = self.decisions.iter().map(|(_, decision)| decision);
        decisions.filter(|decision| decision.action != Verdict::Allow)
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
        self.assess_found(call, found, tool, settings)
            .await
            .map_err(refused("config_error"))
    }

    async fn assess_found(
        &self,
        call: &Call,
        found: Found,
        tool: Option<String>,
        settings: Settings,
    ) -> Result<Assessment> {
        let state = &self.runner.state;
        let consent = found.consent(state)?;
        let model = match found.metadata.agent() {
            Some(agent) => model::choose(state, &self.options, agent, &settings)?,
            None => None,
        };
        let grants = self
            .grants(call, &found, consent.as_ref(), model.as_ref())
            .await?;
        let consent = match consent {
            Some(consent) if !consent.is_given(state)? => Some(consent),
            _ => None,
        };
        let case = Case {
            call,
            found: &found,
            tool: tool.as_deref(),
            settings: &settings,
            policy: &grants.policy,
            consent: consent.as_ref(),
        };
        let checked = case.check();
        let mut assessment = Assessment {
            found,
            settings,
            tool,
            grants,
            decisions: checked.decisions,
            warnings: checked.warnings,
            action_types: checked.action_types,
            risk: checked.risk,
            consent,
            model,
        };
        self.warn_of_unseen_paths(call, &mut assessment).await?;
        Ok(assessment)
    }

    async fn warn_of_unseen_paths(&self, call: &Call, assessment: &mut Assessment) -> Result<()> {
        // An agent package leaves files to its tools. A connector's caller has no file of the
        // host's in mind.
        if call.mode != Mode::Sandbox
            || call.is_shared
            || assessment.found.metadata.agent().is_some()
        {
            return Ok(());
        }
        let arguments = unseen::arguments_of(&call.input);
        let policy = assessment.grants.policy.clone();
        let is_from_python = call.is_from_python;
        let warnings = self
            .runner
            .state
            .on_own_thread(move |_| Ok(unseen::warnings(&arguments, &policy, is_from_python)))
            .await?;
        if call.callers.is_empty() {
            assessment.warnings.extend(warnings);
        } else {
            // An agent is shown a call's warnings, and must not learn which files the host has.
            assessment.grants.notices.extend(
                warnings
                    .iter()
                    .map(|warning| format!("warning: {}: {warning}", call.slug)),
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
        let files = found
            .metadata
            .permissions
            .clone()
            .unwrap_or_default()
            .files();
        let has_files = matches!(files, Files::Read | Files::Write);
        // A server in a pool stays up, and each of its calls is timed by itself.
        let is_pooled = self.pool.is_some() && !has_files && consent.is_none();
        let seconds = match found.metadata.agent() {
            Some(agent) => Some(agent.limits.max_runtime_seconds),
            None if call.mode == Mode::Direct => None,
            None if !found.metadata.is_server() => Some(SECONDS_FOR_CALL),
            None if is_pooled => None,
            None => Some(SECONDS_TO_START + SECONDS_FOR_CALL),
        };
        let mut own = declared_layer(found, consent, seconds)?;

        let mut options = self.options.clone();
        options.model.providers = match model {
            Some(model) => Some(vec![Text::parse(&model.provider.name)?]),
            None => None,
        };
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
            if let Some(agent) = found.metadata.agent()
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
            found.metadata.agent().is_some() || !call.callers.is_empty() || call.is_shared;
        if !is_for_tools && let Some(what) = self.lacking_files(call, files) {
            grants
                .notices
                .push(format!("warning: {} declares {what}", call.slug));
        }
        Ok(grants)
    }

    /// What the package declares, if that is less than the user's options count on.
    fn lacking_files(&self, call: &Call, declared: Files) -> Option<&'static str> {
        let wants_changes = call.handling.apply || call.handling.patch.is_some();
        match declared {
            Files::Read if wants_changes => {
                Some("only reading, so no file that it writes comes back")
            }
            Files::None | Files::Unknown
                if wants_changes || self.options.workspace.dir.is_some() =>
            {
                Some(
                    "no workspace, so it gets none; name its files with `--file SRC:DEST` and `--output SRC:DEST`",
                )
            }
            _ => None,
        }
    }
}

/// The package's limits, the hosts that it declares, and the secrets that it would use with them.
fn declared_layer(found: &Found, consent: Option<&Consent>, seconds: Option<u64>) -> Result<Layer> {
    let mut layer = bare_layer(&found.package, seconds)?;
    for host in found.hosts() {
        layer
            .network
            .allow
            .get_or_insert_default()
            .push(Text::parse(host)?);
    }
    if let Some(consent) = consent {
        let domains = found.metadata.domains().join(",");
        let secrets: Vec<_> = consent
            .env_key_names
            .iter()
            .map(|name| format!("{name}={domains}"))
            .collect();
        layer.secrets = Secret::parse_options(&secrets)?;
    }
    Ok(layer)
}
