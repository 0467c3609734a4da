//! The table of what answers when the command connects to a port.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::broker::Broker;
use crate::egress::Egress;
use crate::wire::link::Stream;

/// Far from the addresses that egress gives out.
const FIRST_NAMED: Ipv4Addr = Ipv4Addr::new(127, 96, 0, 1);

/// Something on the host that a command can connect to. What the connection carries is hostile.
pub trait Service: Send + Sync {
    fn serve(self: Arc<Self>, address: SocketAddrV4, connection: Stream) -> BoxFuture<'static, ()>;
}

impl Service for Broker {
    fn serve(self: Arc<Self>, _: SocketAddrV4, connection: Stream) -> BoxFuture<'static, ()> {
        Broker::serve(self, connection).boxed()
    }
}

impl Service for Egress {
    fn serve(self: Arc<Self>, address: SocketAddrV4, connection: Stream) -> BoxFuture<'static, ()> {
        Egress::serve(self, address, connection).boxed()
    }
}

pub struct Services {
    /// The guest listens on each of these from the start.
    fixed: BTreeMap<SocketAddrV4, Arc<dyn Service>>,
    /// The names of the policy's services.
    names: BTreeMap<String, Ipv4Addr>,
    /// It gives each allowed name an address, and refuses a connection to any other.
    egress: Arc<Egress>,
}

impl Services {
    pub fn new(egress: &Arc<Egress>) -> Self {
        let mut services = Self {
            fixed: BTreeMap::new(),
            names: BTreeMap::new(),
            egress: Arc::clone(egress),
        };
        for address in egress.local_listeners() {
            services.add(address, egress.clone());
        }
        services
    }

    pub fn add(&mut self, address: SocketAddrV4, service: Arc<dyn Service>) {
        self.fixed.insert(address, service);
    }

    /// Gives it an address of its own, which its name leads to.
    pub fn add_named(&mut self, name: &str, port: u16, service: Arc<dyn Service>) {
        let address = Ipv4Addr::from_bits(FIRST_NAMED.to_bits() + self.names.len() as u32);
        self.names.insert(name.into(), address);
        self.add(SocketAddrV4::new(address, port), service);
    }

    /// Whether the guest itself answers on this port of the container's loopback.
    pub fn has_local_port(&self, port: u16) -> bool {
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        self.fixed.contains_key(&address) || self.egress.local_listeners().any(|own| own == address)
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddrV4> {
        self.fixed.keys().copied().collect()
    }

    /// The address and the ports of a name, if it is allowed.
    pub(super) fn look_up(&self, name: &[u8]) -> Option<(Ipv4Addr, Vec<u16>)> {
        match str::from_utf8(name)
            .ok()
            .and_then(|name| self.names.get(name))
        {
            Some(address) => Some((*address, Vec::new())),
            None => self.egress.look_up(name),
        }
    }

    /// `address` is the guest's word, so it may be anything.
    pub(super) fn serve(
        &self,
        address: SocketAddrV4,
        connection: Stream,
    ) -> BoxFuture<'static, ()> {
        let service = match self.fixed.get(&address) {
            Some(service) => Arc::clone(service),
            None => self.egress.clone(),
        };
        service.serve(address, connection)
    }
}
