//! Allowed connections. The guest asks about each name and hands over each connection; the host
//! decides, resolves and dials.

mod authority;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod git;
mod http;
mod log;
mod names;
mod opening;
pub mod presets;
mod pump;
mod route;
mod secrets;
mod trust;

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Semaphore;

use crate::approvals::Asker;
use crate::error::Result;
use crate::events::Events;
use crate::net::dial::Proxies;
use crate::policy::Policy;
use crate::policy::network::{Denial, HTTP, HTTPS, Host, Network, Permit};
use crate::state::State;
use crate::wire::link::Stream;
use authority::Authority;
use log::Log;
pub use log::Record;
use names::Names;
use opening::{Opening, Replayed};
use secrets::Secrets;

/// Serves one turn.
pub struct Egress {
    /// With the hosts that are asked about, and without.
    network: Network,
    unasked: Network,
    pub asker: Asker,
    secrets: Secrets,
    /// Only if a host has rules or secrets.
    authority: Option<Authority>,
    proxies: Proxies,
    names: Mutex<Names>,
    log: Mutex<Log>,
    large_buffers: Semaphore,
}

/// Why a connection went no further.
enum Stop {
    Denied(Denial),
    Unreachable(io::Error),
    /// The program itself hung up, or broke the protocol.
    Abandoned,
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

/// What a turn's container needs for its egress.
#[derive(Clone, Default)]
pub struct Surroundings {
    pub env: Vec<(String, String)>,
    pub home_files: Vec<(String, Vec<u8>)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Egress {
    pub fn new(
        state: &State,
        policy: &Policy,
        asker: Asker,
        events: &Events,
    ) -> Result<(Arc<Self>, Surroundings)> {
        let (network, secrets) = (
            policy.network.if_approved(),
            Secrets::load(state, &policy.secrets)?,
        );
        let inspected: Vec<_> = network
            .hosts_with_rules()
            .chain(policy.secrets.values().flat_map(|secret| secret.patterns()))
            .collect();
        let authority = (!inspected.is_empty() && !network.allow.is_empty())
            .then(|| Authority::new(&inspected))
            .transpose()?;
        let mut surroundings = if network.allow.is_empty() {
            Surroundings::default()
        } else {
            trust::surroundings(authority.as_ref())
        };
        surroundings.env.extend(secrets.placeholders());
        let egress = Self {
            network,
            unasked: policy.network.clone(),
            asker,
            secrets,
            authority,
            proxies: Proxies::from_environment(),
            names: Mutex::default(),
            log: Mutex::new(Log::new(events.clone())),
            large_buffers: Semaphore::new(pump::LARGE_BUFFERS),
        };
        Ok((Arc::new(egress), surroundings))
    }

    /// The name of a secret whose value is in `bytes`.
    pub fn secret_within(&self, bytes: &[u8]) -> Option<&str> {
        self.secrets.found_in(bytes)
    }

    /// Where the guest listens from the start, since nothing asks DNS about `localhost`.
    pub fn local_listeners(&self) -> impl Iterator<Item = SocketAddrV4> + use<> {
        let permits = self.network.look_up(&Host::localhost()).unwrap_or_default();
        permits
            .into_iter()
            .map(|permit| SocketAddrV4::new(Ipv4Addr::LOCALHOST, permit.port()))
    }

    /// The address that the guest answers with, and the ports to listen on there. No query leaves
    /// the machine for this.
    pub fn look_up(&self, name: &[u8]) -> Option<(Ipv4Addr, Vec<u16>)> {
        let Some(host) = str::from_utf8(name)
            .ok()
            .and_then(|name| Host::parse(name).ok())
        else {
            lock(&self.log).denied(&name.escape_ascii().to_string(), None, Denial::InvalidName);
            return None;
        };
        let assigned = lock(&self.names).assign(&host, &self.network);
        assigned
            .inspect_err(|denial| lock(&self.log).denied(host.as_str(), None, *denial))
            .ok()
    }

    pub async fn serve(self: Arc<Self>, address: SocketAddrV4, client: Stream) {
        let Some(host) = lock(&self.names).host_at(*address.ip()) else {
            return;
        };
        let carried = match self.network.connect(&host, address.port()) {
            Ok(permit) if self.is_approved(&permit).await => self.carry(permit, client).await,
            Ok(_) => Err(Denial::NotApproved.into()),
            Err(denial) => Err(denial.into()),
        };
        carried.unwrap_or_else(|stop| self.note(&host, address.port(), &stop));
    }

    async fn is_approved(&self, permit: &Permit) -> bool {
        let (host, port) = (permit.host(), permit.port());
        !self.unasked.needs_approval(host, port)
            || self.asker.allows(&format!("reach {host}:{port}")).await
    }

    pub fn record(&self) -> Record {
        lock(&self.log).record()
    }

    fn note(&self, host: &Host, port: u16, stop: &Stop) {
        match stop {
            Stop::Denied(denial) => lock(&self.log).denied(host.as_str(), Some(port), *denial),
            Stop::Unreachable(error) => lock(&self.log).failed(host, port, error),
            Stop::Abandoned => {}
        }
    }

    async fn carry(self: &Arc<Self>, permit: Permit, mut client: Stream) -> Result<(), Stop> {
        let (has_rules, has_secrets) = (
            self.network.has_rules(&permit),
            self.secrets.any_for(&permit),
        );
        let (mut first_bytes, mut server) = (Vec::new(), None);
        let opening = if has_rules || [HTTP, HTTPS].contains(&permit.port()) {
            tokio::time::timeout(
                opening::PATIENCE,
                opening::read(&mut client, &mut first_bytes),
            )
            .await
            .ok()
        } else {
            // In SSH and its like the server speaks first, so waiting for the client would stall them.
            let server = server.insert(self.dial(&permit).await?);
            tokio::select! {
                opening = opening::read(&mut client, &mut first_bytes) => Some(opening),
                _ = server.readable() => None,
            }
        };
        let opening = opening.transpose()?;
        opening
            .as_ref()
            .map_or(Ok(()), |opening| opening.check_name(permit.host()))?;

        let client = Replayed::new(first_bytes, client);
        match opening {
            Some(Opening::Tls { .. }) if has_rules || has_secrets => {
                let authority = self.authority.as_ref().ok_or(Denial::NotHttp)?;
                let client = authority
                    .accept(permit.host(), client)
                    .await
                    .map_err(Stop::Unreachable)?;
                http::serve(self, permit, true, client, server).await
            }
            Some(Opening::Plain) if has_rules || permit.port() == HTTP => {
                http::serve(self, permit, false, client, server).await
            }
            None if has_rules => Err(Denial::NotHttp.into()),
            _ => {
                let server = match server {
                    Some(server) => server,
                    None => self.dial(&permit).await?,
                };
                // If the client has yet to speak, its first bytes are checked on their way.
                let unchecked_for = opening.is_none().then(|| permit.host());
                pump::tunnel(client, server, unchecked_for, &self.large_buffers).await
            }
        }
    }
}
