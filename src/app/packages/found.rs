//! Looks up an installed package, and says what it has and asks for.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::error::{Code, Error, Result};
use crate::package::consent::Consent;
use crate::package::gate::{Files, Reach, Trust};
use crate::package::metadata::Metadata;
use crate::package::trust::TrustStore;
use crate::package::{Installed, Lockfile, Seals, signature};
use crate::state::{State, config, credentials, variable};
use crate::text;

/// An installed package, as this directory's lockfile and the user's state describe it.
#[derive(Clone)]
pub struct Found {
    pub package: Installed,
    pub metadata: Metadata,
    pub trust: Trust,
    pub(super) is_lowered: bool,
    pub seals: Seals,
    /// How the lockfile differs from what was sealed or installed.
    pub tampering: Option<String>,
}

pub(super) const LOWERED_BY_LOCKFILE: &str =
    "the lockfile lowers its level; to raise that, name its source: `agentnode install SOURCE`";

pub fn find(state: &State, lockfile: Option<&Lockfile>, slug: &str) -> Result<Found> {
    let lockfile = lockfile.ok_or_else(|| Lockfile::lacks(slug))?;
    let entry = lockfile.entry(slug).ok_or_else(|| Lockfile::lacks(slug))?;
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
            format!(
                "{slug} is in the lockfile, and was not built on this machine as it stands there"
            ),
        )
        .fix("run `agentnode install`")
    })?;
    let metadata = package.metadata()?;
    let seals = lockfile.seals(entry);
    let in_lockfile = entry
        .get("trust_level")
        .as_str()
        .and_then(|level| Trust::parse(level).ok())
        .unwrap_or_default();
    let own =
        TrustStore::load(state)?.level_of(&package.fingerprint, package.vouching_key.as_ref());
    let is_as_installed = Metadata::of(entry).is_ok_and(|listed| listed == metadata)
        && signed.signer == package.signer;
    let tampering = seals
        .fault()
        .or((!is_as_installed).then_some("its entry is not the one that was installed"));
    Ok(Found {
        package,
        metadata,
        trust: own.min(in_lockfile),
        is_lowered: own > in_lockfile,
        seals,
        tampering: tampering.map(|fault| format!("in the lockfile, {fault}")),
    })
}

impl Found {
    pub(super) fn described(&self, tool: &str) -> Option<&Value> {
        self.package
            .tools
            .iter()
            .find(|described| described["name"] == tool)
    }

    pub fn tool_names(&self) -> Vec<&str> {
        let described = self
            .package
            .tools
            .iter()
            .filter_map(|tool| tool["name"].as_str());
        let mut names: Vec<_> = self
            .metadata
            .tools
            .iter()
            .map(|tool| tool.name.as_str())
            .collect();
        names.extend(
            described.filter(|name| self.metadata.tools.iter().all(|tool| tool.name != *name)),
        );
        names
    }

    /// The tool that runs when none is named.
    fn usual_tool(&self) -> Option<&str> {
        let names = self.tool_names();
        if self.metadata.agent().is_none() && (names.len() == 1 || self.metadata.is_server()) {
            names.first().copied()
        } else {
            None
        }
    }

    pub(super) fn function_of(&self, tool: Option<&str>) -> &str {
        let own = self
            .metadata
            .tools
            .iter()
            .find(|declared| Some(&*declared.name) == tool);
        let entrypoint = own.map_or(&self.metadata.entrypoint, |tool| &tool.entrypoint);
        entrypoint.strip_suffix(":run").unwrap_or(entrypoint)
    }

    pub(super) fn choose_tool(&self, named: Option<&str>) -> Result<Option<String>> {
        let names = self.tool_names();
        let metadata = &self.metadata;
        let slug = &self.package.slug;
        // A pack without entrypoints for its tools takes any function of its module.
        let takes_any = if metadata.is_server() {
            names.is_empty()
        } else {
            metadata.tools.is_empty()
        };
        let refuse = |cause: String, typed| {
            Err(Error::new(Code::NotInstalled, cause).fix(text::suggest(typed, names.clone())))
        };
        match named.or(self.usual_tool()) {
            Some(tool) if !takes_any && !names.contains(&tool) => {
                refuse(format!("{slug} has no tool `{tool}`"), tool)
            }
            None if metadata.agent().is_none()
                && (metadata.is_server() || metadata.entrypoint.is_empty()) =>
            {
                refuse(format!("name a tool, as in `{slug}:TOOL`"), "")
            }
            tool => Ok(tool.map(String::from)),
        }
    }

    /// By its own word: its manifest's, or else its server's.
    pub fn only_reads(&self, tool: &str) -> bool {
        let declared = self
            .metadata
            .tools
            .iter()
            .find(|declared| declared.name == tool)
            .and_then(|declared| declared.action_type.as_deref());
        let is_hinted = || {
            self.described(tool)
                .is_some_and(|described| described["annotations"]["readOnlyHint"] == true)
        };
        declared.map_or_else(is_hinted, |kind| ["read", "compute"].contains(&kind))
    }

    pub fn has_private_data(&self) -> bool {
        let files = self
            .metadata
            .permissions
            .clone()
            .unwrap_or_default()
            .files();
        matches!(files, Files::Read | Files::Write) || self.metadata.secrets().next().is_some()
    }

    pub fn hosts(&self) -> Vec<String> {
        match self
            .metadata
            .permissions
            .clone()
            .unwrap_or_default()
            .network()
        {
            // It reaches the world through its tools alone.
            _ if self.metadata.agent().is_some() => Vec::new(),
            _ if self.metadata.is_server() => self.metadata.domains().to_vec(),
            Reach::Listed => self.metadata.domains().to_vec(),
            Reach::Public => vec!["@public".into()],
            Reach::None | Reach::Unknown => Vec::new(),
        }
    }

    /// The consent that the secrets which it would get need.
    pub fn consent(&self, state: &State) -> Result<Option<Consent>> {
        let slug = &self.package.slug;
        let metadata = &self.metadata;
        if metadata.agent().is_some() || metadata.secrets().next().is_none() {
            return Ok(None);
        }
        let stored = credentials::list(state)?;
        let providers = config::llm(state)?.providers.for_turn(&BTreeSet::new());
        let is_set = |name: &str| {
            variable(name).is_some()
                || stored
                    .iter()
                    .any(|entry| entry.name.eq_ignore_ascii_case(name))
        };
        let is_key = |name: &str| {
            let mut names = providers
                .iter()
                .flat_map(|provider| provider.secret_variables().chain([provider.name.as_str()]));
            names.any(|key| key.eq_ignore_ascii_case(name))
        };
        let has_hosts = !self.hosts().is_empty() && !metadata.domains().is_empty();
        let mut names = BTreeSet::new();
        for (name, is_required) in metadata.secrets() {
            let (cause, fix) = if is_key(name) {
                (
                    "a model provider's key, which only the broker holds",
                    "tell its publisher".into(),
                )
            } else if !has_hosts {
                (
                    "and lists no allowed domain to use it with",
                    "tell its publisher".into(),
                )
            } else if !is_set(name) {
                (
                    "which has no value",
                    format!(
                        "set it, or run `agentnode auth set {}`",
                        name.to_lowercase()
                    ),
                )
            } else {
                names.insert(name.to_owned());
                continue;
            };
            if is_required {
                return Err(Error::new(
                    Code::SecretMissing,
                    format!("{slug} needs {name}, {cause}"),
                )
                .fix(fix));
            }
        }
        if names.is_empty() {
            return Ok(None);
        }
        let names = names.into_iter().collect();
        Ok(Some(Consent::to(
            slug,
            &metadata.version,
            &self.package.fingerprint,
            names,
            metadata.domains(),
        )))
    }
}
