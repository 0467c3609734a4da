//! Gives each allowed name an address of its own on the container's loopback.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddrV4};

use crate::policy::network::{self, Denial, HTTP, HTTPS, Host, Network};

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 64, 0, 1);
/// A name is a channel for data, so a wildcard serves only so many.
const NAMES_PER_WILDCARD: usize = 64;
const PUBLIC_NAMES: usize = 1024;
/// The first names also get listeners on likely ports that they don't have, so that a connection
/// there is reported. The kernel would refuse it without a word.
const NAMES_WITH_DECOYS: usize = 32;
const MAX_DECOYS: usize = 16;
const SSH: u16 = 22;

#[derive(Default)]
pub struct Names {
    /// In the order of their addresses.
    hosts: Vec<Host>,
    positions: HashMap<Host, usize>,
    served: BTreeMap<network::Names, usize>,
}

impl Names {
    /// Returns the name's address, and the ports on which the guest must start to listen there.
    pub fn assign(
        &mut self,
        host: &Host,
        network: &Network,
    ) -> Result<(Ipv4Addr, Vec<u16>), Denial> {
        if let Some(position) = self.positions.get(host) {
            return Ok((address_at(*position), Vec::new()));
        }
        let permits = network.look_up(host)?;
        let narrowest = permits
            .iter()
            .map(|permit| &permit.granted_by().names)
            .min()
            .ok_or(Denial::NotAllowed)?;
        let served = self.served.entry(narrowest.clone()).or_default();
        let most = match narrowest {
            network::Names::Public => PUBLIC_NAMES,
            _ => NAMES_PER_WILDCARD,
        };
        if *served >= most {
            return Err(Denial::TooManyNames);
        }
        *served += 1;

        let mut ports: BTreeSet<_> = permits.iter().map(|permit| permit.port()).collect();
        if self.hosts.len() < NAMES_WITH_DECOYS {
            let named = network
                .allow
                .iter()
                .chain(&network.deny)
                .filter_map(|pattern| pattern.port);
            ports.extend(
                [SSH, HTTP, HTTPS]
                    .into_iter()
                    .chain(named.collect::<BTreeSet<_>>())
                    .take(MAX_DECOYS),
            );
        }
        self.positions.insert(host.clone(), self.hosts.len());
        self.hosts.push(host.clone());
        Ok((
            address_at(self.hosts.len() - 1),
            ports.into_iter().collect(),
        ))
    }

    /// For the names that have an address already.
    pub fn listeners(&self, network: &Network) -> Vec<SocketAddrV4> {
        let mut listeners = Vec::new();
        for (position, host) in self.hosts.iter().enumerate() {
            for permit in network.look_up(host).unwrap_or_default() {
                listeners.push(SocketAddrV4::new(address_at(position), permit.port()));
            }
        }
        listeners
    }

    pub fn host_at(&self, address: Ipv4Addr) -> Option<Host> {
        if address == Ipv4Addr::LOCALHOST {
            return Some(Host::localhost());
        }
        self.hosts
            .get(address.to_bits().checked_sub(FIRST_ADDRESS.to_bits())? as usize)
            .cloned()
    }
}

fn address_at(position: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + position as u32)
}
