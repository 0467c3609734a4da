//! The running counts of one turn.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::accounts::Charge;
use crate::broker::breakers::Watch;
use crate::broker::estimate::Estimator;
use crate::policy::Service;
use crate::state::ledger::Spent;

const MINUTE: Duration = Duration::from_secs(60);

/// What the governor knows of a turn. It is in memory, under a lock that is never held for long.
#[derive(Default)]
pub(in crate::broker) struct TurnState {
    pub estimator: Estimator,
    pub spent: Spent,
    /// By provider, as its last reply named it. An account's own settings can make that a dearer
    /// one.
    pub services: HashMap<String, Service>,
    pub(super) watch: Watch,
    pub(super) admitted: u64,
    pub(super) in_flight: u64,
    pub(super) tokens_in_flight: u64,
    pub(super) last_minute: VecDeque<(Instant, u64)>,
    pub(super) unrecorded: Vec<Charge>,
    pub(super) is_recording: bool,
    pub(super) stop: Option<Stop>,
    pub(super) explanation: Option<String>,
    pub(super) withheld: BTreeSet<String>,
    pub(super) warnings: BTreeSet<String>,
    pub(super) at_clouds: BTreeSet<super::record::CloudCall>,
}

/// The policy's key that ended the turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Cap(&'static str),
    Breaker(&'static str),
}

impl Stop {
    pub(super) fn key(self) -> String {
        match self {
            Self::Cap(key) => format!("model.{key}"),
            Self::Breaker(key) => format!("breakers.{key}"),
        }
    }
}

impl TurnState {
    pub(super) fn tokens_this_minute(&mut self) -> u64 {
        while let Some((at, _)) = self.last_minute.front()
            && at.elapsed() >= MINUTE
        {
            self.last_minute.pop_front();
        }
        self.last_minute
            .iter()
            .map(|(_, tokens)| *tokens)
            .fold(0, u64::saturating_add)
    }

    pub(super) fn owes_the_ledger(&self) -> bool {
        self.in_flight > 0 || self.is_recording || !self.unrecorded.is_empty()
    }
}
