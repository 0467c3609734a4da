//! One turn's accounts, across all its providers: caps, rates, breakers, and the totals for its
//! receipt.
//!
//! It trusts the policy, the ledger, and the usage that a provider reports. Start reading at
//! `admit.rs`, which gives a `Reservation`; dropping that charges the call. Whatever touches the
//! disk is in `accounts.rs`, and runs on the thread of `worker.rs`.

mod accounts;
mod admit;
mod record;
mod recording;
mod reservation;
mod steps;
mod turn_state;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use hyper::StatusCode;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::breakers::{Trip, Watch};
use super::{Refusal, SharedBudget};
use crate::error::Result;
use crate::events::Events;
use crate::policy::{ModelLayer, Name, Policy, Prices};
use crate::state::State;
use crate::state::ledger::{self, Month};
use accounts::Accounts;
pub use record::Record;
pub(super) use reservation::{PlannedCall, Reservation};
pub use steps::{Begun, CallNews, Ended, Hold, StepListener};
pub use turn_state::Stop;
use turn_state::TurnState;
use worker::Worker;

/// At the end of a turn, replies still under way get this long to report their usage.
const LAST_REPLIES_WITHIN: Duration = Duration::from_secs(2);
/// And then the ledger gets this long to take them.
const LAST_RECORDS_WITHIN: Duration = Duration::from_secs(60);

const MAX_NOTES: usize = 50;

pub struct Governor {
    pub(super) policy: ModelLayer,
    pub(super) prices: Prices,
    pub(super) calls: TaskTracker,
    pub(super) turn_over: CancellationToken,
    stopped: CancellationToken,
    agent: Option<String>,
    turn_state: Mutex<TurnState>,
    accounts: Accounts,
    worker: Worker,
    /// Calls are admitted one at a time.
    admitting: Arc<tokio::sync::Mutex<()>>,
    events: Events,
    step_listener: OnceLock<StepListener>,
}

impl Governor {
    /// Under a cap this reads the ledger, without its lock.
    pub fn new(
        state: &State,
        turn: &Name,
        policy: &Policy,
        prices: Prices,
        shared_budget: SharedBudget,
        events: &Events,
    ) -> Result<Arc<Self>> {
        if policy.model.enforces_cap() && !policy.providers.is_empty() {
            Month::read(state, &ledger::today())?;
        }
        Ok(Arc::new(Self {
            policy: policy.model.clone(),
            prices,
            events: events.clone(),
            calls: TaskTracker::new(),
            turn_over: CancellationToken::new(),
            stopped: CancellationToken::new(),
            agent: policy.agent.clone(),
            turn_state: Mutex::new(TurnState {
                watch: Watch::new(policy.breakers),
                ..TurnState::default()
            }),
            accounts: Accounts {
                state: state.clone(),
                turn: turn.clone(),
                caps: policy.model.caps(),
                shared_budget,
            },
            worker: Worker::default(),
            admitting: Arc::default(),
            step_listener: OnceLock::new(),
        }))
    }

    pub fn tell_of_steps(&self, listener: StepListener) {
        let _ = self.step_listener.set(listener);
    }

    pub(super) fn turn_state(&self) -> MutexGuard<'_, TurnState> {
        self.turn_state
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns when the turn must be ended. No reply makes every agent give up.
    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }

    pub fn stop(&self) -> Option<Stop> {
        self.turn_state().stop
    }

    /// Charges what is still under way, and returns the totals.
    pub async fn close(self: &Arc<Self>) -> Record {
        self.calls.close();
        let _ = timeout(LAST_REPLIES_WITHIN, self.calls.wait()).await;
        self.turn_over.cancel();
        self.calls.wait().await;
        if self.turn_state().owes_the_ledger() {
            let recorded = timeout(LAST_RECORDS_WITHIN, self.on_worker(Self::record_charges)).await;
            if !matches!(recorded, Ok(Ok(()))) {
                let cause = "the spend ledger stayed locked, so the last calls are missing from it, or count in full";
                self.turn_state().warnings.insert(cause.into());
            }
        }
        let turn = self.turn_state();
        Record {
            stopped_by: turn.stop.map(Stop::key),
            withheld: turn.withheld.clone(),
            warnings: turn.warnings.clone(),
            at_clouds: turn.at_clouds.clone(),
            explanation: turn.explanation.clone(),
            ..Record::of(&turn.spent, self.policy.enforces_cap())
        }
    }

    /// The names are the agent's words.
    pub(super) fn note_withheld(&self, names: impl IntoIterator<Item = String>) {
        let mut turn = self.turn_state();
        let room = MAX_NOTES.saturating_sub(turn.withheld.len());
        for name in names.into_iter().take(room) {
            let escaped = name.chars().take(80).flat_map(char::escape_default);
            turn.withheld.insert(escaped.collect());
        }
    }

    /// The model's id may be the agent's word.
    pub(super) fn note_cloud_call(&self, provider: &str, url: &url::Url, id: &str) {
        let mut turn = self.turn_state();
        if turn.at_clouds.len() < MAX_NOTES {
            turn.at_clouds.insert(record::CloudCall {
                provider: provider.into(),
                host: url.host_str().unwrap_or_default().into(),
                model: id
                    .chars()
                    .take(200)
                    .flat_map(char::escape_default)
                    .collect(),
            });
        }
    }

    /// Tells the user now, once, and again at the end. It goes into the receipt too.
    pub(super) fn warn(&self, message: &str) {
        let message = crate::text::escape(message);
        let mut turn = self.turn_state();
        if turn.warnings.len() < MAX_NOTES && turn.warnings.insert(message.clone()) {
            drop(turn);
            self.events.warn(&message);
        }
    }

    fn end_turn(&self, turn: &mut TurnState, stop: Stop) -> Refusal {
        self.stopped.cancel();
        let message = format!(
            "the turn reached its limit, {}",
            turn.stop.get_or_insert(stop).key()
        );
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    fn trip(&self, turn: &mut TurnState, trip: &Trip) -> Refusal {
        if turn.stop.is_none() {
            turn.explanation = Some(trip.to_string());
        }
        self.end_turn(turn, Stop::Breaker(trip.breaker))
    }

    /// Whether these further tool calls may reach the agent.
    pub(super) fn count_tool_calls(&self, count: u64) -> bool {
        let mut turn = self.turn_state();
        let Some(trip) = turn.watch.on_tool_calls(count) else {
            return true;
        };
        self.trip(&mut turn, &trip);
        false
    }
}
