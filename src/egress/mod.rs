//! Allowed connections. The guest asks about each name and hands over each connection; the host
//! decides, resolves and dials.
//!
//! It trusts the policy and the user's answers. It trusts nothing that the guest, DNS or a server
//! says. Start reading at `Egress::check_connection` in `connection.rs`, which stops a connection
//! that the policy doesn't allow. One that passes can still be stopped:
//!
//! - in `route.rs`, if its name resolves to a private address;
//! - in `opening.rs`, if its TLS handshake names another host;
//! - in `http/check.rs`, if a request breaks the host's rules.
//!
//! `secrets.rs` puts a secret into a request.

mod authority;
mod connection;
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
use crate::net::mask::Mask;
use crate::policy::network::{Denial, Host, Network};
use crate::policy::{Granted, Policy};
use crate::state::State;

use authority::Authority;
use log::Log;
pub use log::Record;
use names::Names;

use secrets::Secrets;
#[cfg(feature = "packages")]
pub use secrets::mask_of;

/// Serves one turn.
pub struct Egress {
    reach: Mutex<Reach>,
    pub asker: Asker,
    secrets: Secrets,
    /// Only if a host has rules or secrets.
    authority: Option<Authority>,
    proxies: Proxies,
    names: Mutex<Names>,
    log: Mutex<Log>,
    large_buffers: Semaphore,
}

/// It is replaced when the turn is allowed more.
struct Reach {
    /// As if every question had got a yes.
    if_approved: Arc<Network>,
    /// What is allowed without a question.
    unasked: Network,
}

impl Reach {
    fn of(network: &Network) -> Self {
        Self {
            if_approved: Arc::new(network.if_approved()),
            unasked: network.clone(),
        }
    }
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
        let network = policy.network.if_approved();
        let secrets = Secrets::load(state, &policy.secrets)?;
        let inspected: Vec<_> = network
            .hosts_with_rules()
            .chain(policy.secrets.values().flat_map(|secret| secret.patterns()))
            .collect();
        let authority = if inspected.is_empty() {
            None
        } else {
            Some(Authority::new(&inspected)?)
        };
        let surroundings = Surroundings {
            env: Vec::from_iter(secrets.placeholders()),
            ..Surroundings::default()
        };
        let egress = Self {
            reach: Mutex::new(Reach::of(&policy.network)),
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

    fn network(&self) -> Arc<Network> {
        Arc::clone(&lock(&self.reach).if_approved)
    }

    pub fn reaches_nothing(&self) -> bool {
        self.network().allow.is_empty()
    }

    /// What makes programs in the container trust the servers that the host trusts.
    pub fn trust(&self) -> Surroundings {
        trust::surroundings(self.authority.as_ref())
    }

    /// Takes the turn's grants as they are now. Returns all the addresses that the guest must listen on for them.
    pub fn widen(&self, granted: &Granted) -> Vec<SocketAddrV4> {
        *lock(&self.reach) = Reach::of(&granted.network);
        let named = lock(&self.names).listeners(&self.network());
        self.local_listeners().chain(named).collect()
    }

    /// The name of a secret whose value is in `bytes`.
    pub fn secret_within(&self, bytes: &[u8]) -> Option<&str> {
        self.secrets.found_in(bytes)
    }

    /// Finds its secrets.
    pub fn mask(&self) -> Mask {
        self.secrets.mask()
    }

    /// Where the guest listens from the start, since nothing asks DNS about `localhost`.
    pub fn local_listeners(&self) -> impl Iterator<Item = SocketAddrV4> + use<> {
        let permits = self
            .network()
            .look_up(&Host::localhost())
            .unwrap_or_default();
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
        let assigned = lock(&self.names).assign(&host, &self.network());
        match assigned {
            Ok(answer) => Some(answer),
            Err(denial) => {
                lock(&self.log).denied(host.as_str(), None, denial);
                None
            }
        }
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
}
