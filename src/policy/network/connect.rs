//! The policy's verdict on a host and port, and on the address that the host resolves to.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Class, Denial, HTTPS, Host, Network, Pattern, classify};

impl Network {
    /// Every denial is looked at before any grant, and what nothing grants is refused.
    pub fn connect(&self, host: &Host, port: u16) -> Result<Permit, Denial> {
        // A name that the user resolves to loopback is held to what `localhost` is held to.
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
        let grants = |pattern: &Pattern| pattern.grants(host, port);
        if self.deny.iter().any(denies) {
            return Err(Denial::Denied);
        }
        for bound in self.bounds() {
            if let Some(allow) = &bound.allow
                && !allow.iter().any(grants)
            {
                return Err(Denial::Ceiling);
            }
            if bound.deny.iter().any(denies) {
                return Err(Denial::Ceiling);
            }
        }
        // Sorted with exact names first.
        match self.allow.iter().find(|pattern| grants(pattern)) {
            Some(pattern) => Ok(Permit {
                host: host.clone(),
                port,
                granted_by: pattern.clone(),
            }),
            None => Err(Denial::NotAllowed),
        }
    }

    fn check_reserved(&self, host: &Host, port: u16) -> Result<(), Denial> {
        for (pattern, denial) in &self.reserved {
            if pattern.matches(host, port) {
                return Err(*denial);
            }
        }
        Ok(())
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
            // Asked again, for the reason.
            self.connect(host, ports.first().copied().unwrap_or(HTTPS))?;
            return Err(Denial::NotAllowed);
        }
        Ok(permits)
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
