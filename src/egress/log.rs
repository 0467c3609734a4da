//! What a turn reached and what it was kept from, for its receipt.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::events::{Event, Events, name_of};
use crate::policy::network::{Denial, Host, Permit};

/// Denied names are the agent's words, so only so many are kept, and only so much of each.
const MAX_ENTRIES: usize = 100;
const MAX_NAME: usize = 253;

#[derive(Default)]
pub struct Log {
    events: Events,
    allowed: BTreeMap<(Host, u16), u64>,
    denied: BTreeMap<Denied, u64>,
    denied_unlisted: u64,
    failed: BTreeMap<(Host, u16), String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub allowed: Vec<Allowed>,
    pub denied: Vec<Denied>,
    /// Denials past the cap on `denied`.
    pub denied_unlisted: u64,
    /// Allowed, and not reached.
    pub failed: Vec<Failed>,
    /// For the record of its steps.
    #[serde(skip)]
    pub times_denied: BTreeMap<Denied, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allowed {
    pub host: Host,
    pub port: u16,
    pub connections: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Denied {
    pub host: String,
    /// `None` if the name itself was refused, before any port was known.
    pub port: Option<u16>,
    pub reason: Denial,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failed {
    pub host: Host,
    pub port: u16,
    pub error: String,
}

impl Log {
    pub fn new(events: Events) -> Self {
        Self {
            events,
            ..Self::default()
        }
    }

    pub fn allowed(&mut self, permit: &Permit) {
        tracing::debug!(host = %permit.host(), port = permit.port(), "connection allowed");
        *self
            .allowed
            .entry((permit.host().clone(), permit.port()))
            .or_default() += 1;
    }

    /// `name` is printable ASCII.
    pub fn denied(&mut self, name: &str, port: Option<u16>, reason: Denial) {
        let denied = Denied {
            host: name.chars().take(MAX_NAME).collect(),
            port,
            reason,
        };
        if self.denied.len() < MAX_ENTRIES || self.denied.contains_key(&denied) {
            tracing::debug!(?denied, "connection denied");
            let host = denied.host.clone();
            let times = self.denied.entry(denied).or_default();
            *times += 1;
            if *times == 1 {
                self.events.emit(|| Event::Denial {
                    host,
                    port,
                    reason: name_of(reason),
                });
            }
        } else {
            self.denied_unlisted += 1;
        }
    }

    pub fn failed(&mut self, host: &Host, port: u16, error: &std::io::Error) {
        if self.failed.len() < MAX_ENTRIES {
            self.failed.insert(
                (host.clone(), port),
                error.to_string().chars().take(MAX_NAME).collect(),
            );
        }
    }

    pub fn record(&self) -> Record {
        Record {
            allowed: self
                .allowed
                .clone()
                .into_iter()
                .map(|((host, port), connections)| Allowed {
                    host,
                    port,
                    connections,
                })
                .collect(),
            denied: self.denied.keys().cloned().collect(),
            times_denied: self.denied.clone(),
            denied_unlisted: self.denied_unlisted,
            failed: self
                .failed
                .clone()
                .into_iter()
                .map(|((host, port), error)| Failed { host, port, error })
                .collect(),
        }
    }
}
