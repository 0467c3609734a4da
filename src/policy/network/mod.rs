//! Decides where a turn may connect. Enforcement and `policy explain` both ask here.
//!
//! It trusts the policy. A host, an address and a request are the turn's words, or DNS's. Start
//! reading at `Network::connect` in `connect.rs`, the only maker of a [`Permit`]. `address.rs` says
//! which addresses are private, and `rule.rs` which HTTP requests may pass.

mod address;
mod connect;
mod denial;
mod grant;
mod host;
mod pattern;
mod publish;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

pub use address::{Class, PinnedAddress, classify};
pub use connect::Permit;
pub use denial::Denial;
pub use grant::{Denied, Grant};
pub use host::{HTTP, HTTPS, Host};
pub use pattern::{Names, Pattern};
pub use publish::Publish;
pub use rule::{PushLimits, Request, Rule};

use crate::error::{Code, Error, Result};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Network {
    pub allow: BTreeSet<Pattern>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ask: BTreeSet<Pattern>,
    pub deny: BTreeSet<Pattern>,
    pub resolve: BTreeMap<Host, PinnedAddress>,
    pub rules: Vec<Rule>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub publish: BTreeSet<Publish>,
    /// The user's own package mirrors, which may be at private addresses.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub mirrors: BTreeSet<Host>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ceiling: Option<Bound>,
    /// Bounds that were added after the ceiling's. None replaces another.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    narrowed: Vec<Bound>,
    #[serde(skip)]
    reserved: Vec<(Pattern, Denial)>,
}

#[derive(Clone, Copy)]
pub(super) enum BoundKind {
    Ceiling,
    Narrowing,
}

/// A connection must pass these as well as the turn's own lists.
#[derive(Clone, Debug, Serialize)]
struct Bound {
    allow: Option<BTreeSet<Pattern>>,
    deny: BTreeSet<Pattern>,
    rules: Vec<Rule>,
}

impl Network {
    /// What the turn could reach if every question got a yes.
    pub fn if_approved(&self) -> Self {
        Self {
            allow: &self.allow | &self.ask,
            ..self.clone()
        }
    }

    pub fn needs_approval(&self, host: &Host, port: u16) -> bool {
        !self.allow.iter().any(|pattern| pattern.grants(host, port))
    }

    pub fn has_rules(&self, permit: &Permit) -> bool {
        self.rules_for(permit).any(|rules| !rules.is_empty())
    }

    pub fn hosts_with_rules(&self) -> impl Iterator<Item = &Pattern> {
        self.rules
            .iter()
            .chain(self.bounds().flat_map(|bound| &bound.rules))
            .map(|rule| &rule.host.0)
    }

    pub fn request(&self, permit: &Permit, request: &Request) -> Result<PushLimits, Denial> {
        let mut limits = PushLimits::default();
        for rules in self.rules_for(permit) {
            limits.require(&rules, request)?;
        }
        Ok(limits)
    }

    /// For a request that the host itself makes for the turn, to a place that the user has named.
    /// It needs no grant, but denials, bounds and rules hold.
    #[cfg(feature = "packages")]
    pub fn check_on_behalf(&self, host: &Host, port: u16, request: &Request) -> Result<(), Denial> {
        let mut network = self.clone();
        network.allow.insert(Pattern::exact(host.clone(), port));
        let permit = network.connect(host, port)?;
        network.request(&permit, request).map(drop)
    }

    fn bounds(&self) -> impl Iterator<Item = &Bound> {
        self.ceiling.iter().chain(&self.narrowed)
    }

    /// The turn's own, then each bound's.
    fn rules_for(&self, permit: &Permit) -> impl Iterator<Item = Vec<&Rule>> {
        let sets = [&self.rules]
            .into_iter()
            .chain(self.bounds().map(|bound| &bound.rules));
        sets.map(|rules| {
            rules
                .iter()
                .filter(|rule| rule.host.0.matches(permit.host(), permit.port()))
                .collect()
        })
    }

    /// Whether a provider or the engine has this port of the host's loopback.
    pub fn is_reserved(&self, port: u16) -> bool {
        self.reserved
            .iter()
            .any(|(place, _)| place.matches(&Host::localhost(), port))
    }

    /// The first port to publish that `most` lacks.
    pub(super) fn published_beyond(&self, most: &Self) -> Option<&Publish> {
        self.publish
            .iter()
            .find(|asked| !most.publish.iter().any(|bound| bound.covers(asked)))
    }

    /// Allows more hosts. One that is denied or reserved is an error.
    pub(super) fn widen(&mut self, hosts: &[Pattern]) -> Result<()> {
        for asked in hosts {
            if self.deny.iter().any(|denied| denied.covers(asked)) {
                let cause = format!("the turn's policy denies {}", asked.as_grant());
                return Err(
                    Error::new(Code::PolicyInvalid, cause).fix("start a turn without that denial")
                );
            }
            self.allow.insert(asked.clone());
        }
        self.reserve(self.reserved.clone())
    }

    /// Keeps these from every turn, even under a wildcard. To name one in `allow` is an error.
    pub fn reserve(&mut self, reserved: Vec<(Pattern, Denial)>) -> Result<()> {
        self.reserved = reserved;
        for pattern in &self.allow {
            if let (Names::Exact(host), Some(port)) = (&pattern.names, pattern.port)
                && let Err(denial @ (Denial::Provider | Denial::Engine)) = self.connect(host, port)
            {
                let fix = if denial == Denial::Provider {
                    "use `--provider NAME` instead"
                } else {
                    "leave it out: it would give the turn this whole machine"
                };
                return Err(Error::new(
                    Code::PolicyInvalid,
                    format!("{pattern} can't be allowed: {}", denial.explanation()),
                )
                .fix(fix));
            }
        }
        Ok(())
    }

    /// Returns what the user should be told was cut.
    pub(super) fn hold_under(
        &mut self,
        most: Self,
        bounds_allow: bool,
        kind: BoundKind,
    ) -> Vec<String> {
        let mut notices = Vec::new();
        for asked in std::mem::take(&mut self.allow) {
            let overlaps = !bounds_allow || most.allow.iter().any(|bound| bound.overlaps(&asked));
            if !overlaps || most.deny.iter().any(|denied| denied.covers(&asked)) {
                notices.push(format!("your ceiling doesn't allow {}", asked.as_grant()));
                continue;
            }
            if bounds_allow && !most.allow.iter().any(|bound| bound.covers(&asked)) {
                notices.push(format!(
                    "your ceiling allows only part of {}",
                    asked.as_grant()
                ));
            }
            self.allow.insert(asked);
        }
        let bound = Bound {
            allow: bounds_allow.then_some(most.allow),
            deny: most.deny,
            rules: most.rules,
        };
        match kind {
            BoundKind::Ceiling => self.ceiling = Some(bound),
            BoundKind::Narrowing
                if bound.allow.is_none() && bound.deny.is_empty() && bound.rules.is_empty() => {}
            BoundKind::Narrowing => self.narrowed.push(bound),
        }
        notices
    }
}
