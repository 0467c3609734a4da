//! Decides where a turn may connect. Enforcement and `policy explain` both ask here.

mod address;
mod host;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Serialize;

pub use address::{Class, PinnedAddress, classify};
pub use host::{Denied, Grant, HTTP, HTTPS, Host, Names, Pattern};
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

/// Written into receipts, so a name never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Denial {
    NotAllowed,
    NotApproved,
    Denied,
    Ceiling,
    Provider,
    Engine,
    InvalidName,
    TooManyNames,
    PrivateAddress,
    ForbiddenAddress,
    NameMismatch,
    NotHttp,
    NoRuleMatches,
    Push,
}

impl Denial {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NotAllowed => "it is not allowed",
            Self::NotApproved => "it needs a yes, and got none",
            Self::Denied => "the policy denies it",
            Self::Ceiling => "your ceiling, policy.toml in the state directory, forbids it",
            Self::Provider => "a model provider is reached only through the broker",
            Self::Engine => "that port is the container engine's",
            Self::InvalidName => "it is not a valid host name",
            Self::TooManyNames => "the wildcard has served all the names that one turn gets",
            Self::PrivateAddress => "it resolves to a private or loopback address",
            Self::ForbiddenAddress => "it resolves to an address that no turn may reach",
            Self::NameMismatch => "the TLS handshake or the request named another host",
            Self::NotHttp => {
                "a host with rules or secrets takes only plain HTTP requests, over TLS or not"
            }
            Self::NoRuleMatches => "no rule for the host matches the request",
            Self::Push => "the host's rules don't allow that push",
        }
    }

    /// The option that would allow it, if one would.
    pub fn remedy(self, host: &str, port: Option<u16>) -> Option<String> {
        let endpoint = Pattern::exact(Host::parse(host).ok()?, port.unwrap_or(HTTPS));
        match self {
            Self::NotAllowed | Self::NotApproved | Self::TooManyNames => {
                Some(format!("--allow {}", endpoint.as_grant()))
            }
            Self::PrivateAddress => Some(format!("--resolve {host}=ADDRESS")),
            _ => None,
        }
    }
}

/// Only `Network::connect` makes one.
#[derive(Clone, Debug)]
pub struct Permit {
    host: Host,
    port: u16,
    granted_by: Pattern,
}

impl Permit {
    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The narrowest entry that allows it.
    pub fn granted_by(&self) -> &Pattern {
        &self.granted_by
    }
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

    pub fn connect(&self, host: &Host, port: u16) -> Result<Permit, Denial> {
        let on_loopback = self
            .resolve
            .get(host)
            .is_some_and(|address| address.0.is_loopback());
        self.check_reserved(host, port)?;
        if on_loopback {
            self.check_reserved(&Host::localhost(), port)?;
        }
        let denies = |pattern: &Pattern| {
            pattern.matches(host, port)
                || (on_loopback && pattern.matches(&Host::localhost(), port))
        };
        if self.deny.iter().any(denies) {
            return Err(Denial::Denied);
        }
        for bound in self.bounds() {
            let is_within = bound
                .allow
                .as_ref()
                .is_none_or(|allow| allow.iter().any(|it| it.grants(host, port)));
            if !is_within || bound.deny.iter().any(denies) {
                return Err(Denial::Ceiling);
            }
        }
        // Sorted with exact names first.
        let granted_by = self
            .allow
            .iter()
            .find(|pattern| pattern.grants(host, port))
            .ok_or(Denial::NotAllowed)?;
        Ok(Permit {
            host: host.clone(),
            port,
            granted_by: granted_by.clone(),
        })
    }

    fn check_reserved(&self, host: &Host, port: u16) -> Result<(), Denial> {
        self.reserved
            .iter()
            .find(|(pattern, _)| pattern.matches(host, port))
            .map_or(Ok(()), |(_, denial)| Err(*denial))
    }

    /// The ports on which a name is allowed. A name with none does not resolve.
    pub fn look_up(&self, host: &Host) -> Result<Vec<Permit>, Denial> {
        let ports: BTreeSet<_> = self
            .allow
            .iter()
            .filter(|pattern| pattern.matches_name(host))
            .filter_map(|pattern| pattern.port)
            .collect();
        let permits: Vec<_> = ports
            .iter()
            .filter_map(|port| self.connect(host, *port).ok())
            .collect();
        if permits.is_empty() {
            return Err(self
                .connect(host, ports.first().copied().unwrap_or(HTTPS))
                .err()
                .unwrap_or(Denial::NotAllowed));
        }
        Ok(permits)
    }

    /// The addresses that the user declared for it. With none, DNS is asked.
    pub fn declared_addresses(&self, permit: &Permit) -> Vec<IpAddr> {
        match self.resolve.get(&permit.host) {
            Some(address) => vec![address.0],
            None if permit.host.is_localhost() => {
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            None => Vec::new(),
        }
    }

    /// Checks an address that DNS gave.
    pub fn check_answer(&self, permit: &Permit, address: IpAddr) -> Result<(), Denial> {
        match classify(address) {
            Class::Public => Ok(()),
            Class::Private if self.mirrors.contains(&permit.host) => Ok(()),
            Class::Private | Class::Loopback => Err(Denial::PrivateAddress),
            Class::Forbidden => Err(Denial::ForbiddenAddress),
        }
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
        self.rules_for(permit)
            .try_for_each(|rules| limits.require(&rules, request))
            .map(|()| limits)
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
                .filter(|rule| rule.host.0.matches(&permit.host, permit.port))
                .collect()
        })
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
        self.allow.retain(|asked| {
            let within = |test: fn(&Pattern, &Pattern) -> bool| {
                !bounds_allow || most.allow.iter().any(|bound| test(bound, asked))
            };
            let kept =
                within(Pattern::overlaps) && !most.deny.iter().any(|denied| denied.covers(asked));
            if !kept || !within(Pattern::covers) {
                notices.push(format!(
                    "your ceiling {} {}",
                    if kept {
                        "allows only part of"
                    } else {
                        "doesn't allow"
                    },
                    asked.as_grant()
                ));
            }
            kept
        });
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
