//! One turn's accounts, across all its providers: caps, rates, breakers, and the totals for its receipt.
//!
//! Start at `Governor::admit`, which gives a `Reservation`; dropping that settles the call. The books are in memory, and
//! their lock is never held for long. Whatever touches the disk is in `accounts`, and runs on the `worker`.

mod accounts;
mod record;
mod reservation;
mod worker;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::StatusCode;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::breakers::{Trip, Watch};
use super::budget::Fit;
use super::estimate::Estimator;
use super::format::Round;
use super::{Refusal, SharedBudget};
use crate::error::Result;
use crate::events::Events;
use crate::policy::{ModelLayer, Money, Name, Policy, Prices, Service, usd};
use crate::state::State;
use crate::state::ledger::{self, Month, Spent};
use accounts::{Accounts, Settlement};
pub use record::Record;
pub(super) use reservation::{Application, Reservation};
use worker::Worker;

const MINUTE: Duration = Duration::from_secs(60);
/// Other processes' calls end without a word to us.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// At the end of a turn, replies still under way get this long to report their usage.
const LAST_REPLIES_WITHIN: Duration = Duration::from_secs(2);
/// And then the ledger gets this long to take them.
const LAST_RECORDS_WITHIN: Duration = Duration::from_secs(60);
/// A longer wait for the ledger is reported.
const SLOW_LEDGER: Duration = Duration::from_secs(10);
/// Calls that no cap waits on reach the ledger this much later, and together.
const RECORDED_WITHIN: Duration = Duration::from_millis(200);
const MAX_NOTES: usize = 50;

pub struct Governor {
    pub(super) policy: ModelLayer,
    pub(super) prices: Prices,
    pub(super) calls: TaskTracker,
    pub(super) turn_over: CancellationToken,
    stopped: CancellationToken,
    agent: Option<String>,
    books: Mutex<Books>,
    accounts: Accounts,
    worker: Worker,
    /// Calls are admitted one at a time.
    admitting: Arc<tokio::sync::Mutex<()>>,
    events: Events,
}

#[derive(Default)]
pub(super) struct Books {
    pub estimator: Estimator,
    pub spent: Spent,
    /// By provider, as its last reply named it. An account's own settings can make that a dearer one.
    pub services: HashMap<String, Service>,
    watch: Watch,
    admitted: u64,
    in_flight: u64,
    tokens_in_flight: u64,
    last_minute: VecDeque<(Instant, u64)>,
    unrecorded: Vec<Settlement>,
    is_recording: bool,
    stop: Option<Stop>,
    explanation: Option<String>,
    withheld: BTreeSet<String>,
    warnings: BTreeSet<String>,
}

/// The policy's key that ended the turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Cap(&'static str),
    Breaker(&'static str),
}

fn ledger_unusable() -> Refusal {
    Refusal::forbidden("the spend ledger can't be used, so no call under a cap is sent")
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
            books: Mutex::new(Books {
                watch: Watch::new(policy.breakers),
                ..Books::default()
            }),
            accounts: Accounts {
                state: state.clone(),
                turn: turn.clone(),
                caps: policy.model.caps(),
                shared_budget,
            },
            worker: Worker::default(),
            admitting: Arc::default(),
        }))
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns when the turn must be ended. No reply makes every agent give up.
    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }

    pub fn stop(&self) -> Option<Stop> {
        self.books().stop
    }

    /// Settles what is still under way, and returns the totals.
    pub async fn close(self: &Arc<Self>) -> Record {
        self.calls.close();
        let _ = timeout(LAST_REPLIES_WITHIN, self.calls.wait()).await;
        self.turn_over.cancel();
        self.calls.wait().await;
        if self.books().owes_the_ledger() {
            let recorded = timeout(
                LAST_RECORDS_WITHIN,
                self.on_worker(Self::record_settlements),
            )
            .await;
            if !matches!(recorded, Ok(Ok(()))) {
                let cause = "the spend ledger stayed locked, so the last calls are missing from it, or count in full";
                self.books().warnings.insert(cause.into());
            }
        }
        let books = self.books();
        Record {
            stopped_by: books.stop.map(Stop::key),
            withheld: books.withheld.clone(),
            warnings: books.warnings.clone(),
            explanation: books.explanation.clone(),
            ..Record::of(&books.spent, self.policy.enforces_cap())
        }
    }

    async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let (sender, mut result) = oneshot::channel();
        let governor = Arc::clone(self);
        self.worker.push(move || drop(sender.send(job(&governor))));
        let result = match timeout(SLOW_LEDGER, &mut result).await {
            Ok(result) => result,
            Err(_) => {
                self.warn("waiting for the spend ledger: another process holds `locks/spend` in the state directory");
                result.await
            }
        };
        result.map_err(|_| ledger_unusable())
    }

    fn queue_for_ledger(self: &Arc<Self>, books: &mut Books, settlement: Settlement) {
        books.unrecorded.push(settlement);
        if books.unrecorded.len() > 1 {
            return;
        }
        let governor = Arc::clone(self);
        let record = move || {
            Arc::clone(&governor)
                .worker
                .push(move || governor.record_settlements())
        };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if !self.policy.has_cap() => {
                runtime.spawn(async {
                    tokio::time::sleep(RECORDED_WITHIN).await;
                    record();
                });
            }
            _ => record(),
        }
    }

    /// This blocks.
    fn record_settlements(&self) {
        let settlements = {
            let mut books = self.books();
            books.is_recording = !books.unrecorded.is_empty();
            std::mem::take(&mut books.unrecorded)
        };
        if settlements.is_empty() {
            return;
        }
        let warnings = self.accounts.record(&settlements);
        let mut books = self.books();
        books.is_recording = false;
        books.warnings.extend(warnings);
    }

    /// The names are the agent's words.
    pub(super) fn note_withheld(&self, names: impl IntoIterator<Item = String>) {
        let mut books = self.books();
        let room = MAX_NOTES.saturating_sub(books.withheld.len());
        books
            .withheld
            .extend(names.into_iter().take(room).map(|name| {
                name.chars()
                    .take(80)
                    .flat_map(char::escape_default)
                    .collect()
            }));
    }

    /// Tells the user now, once, and again at the end. It goes into the receipt too.
    pub(super) fn warn(&self, message: &str) {
        let message = crate::text::escape(message);
        let is_new = {
            let mut books = self.books();
            books.warnings.len() < MAX_NOTES && books.warnings.insert(message.clone())
        };
        if is_new {
            self.events.warn(&message);
        }
    }

    fn end_turn(&self, books: &mut Books, stop: Stop) -> Refusal {
        self.stopped.cancel();
        let message = format!(
            "the turn reached its limit, {}",
            books.stop.get_or_insert(stop).key()
        );
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    fn trip(&self, books: &mut Books, trip: &Trip) -> Refusal {
        if books.stop.is_none() {
            books.explanation = Some(trip.to_string());
        }
        self.end_turn(books, Stop::Breaker(trip.breaker))
    }

    /// Whether these further tool calls may reach the agent.
    pub(super) fn count_tool_calls(&self, count: u64) -> bool {
        let mut books = self.books();
        let Some(trip) = books.watch.on_tool_calls(count) else {
            return true;
        };
        self.trip(&mut books, &trip);
        false
    }

    /// What the tightest cap has left.
    pub(super) async fn money_left(self: &Arc<Self>) -> Result<Money, Refusal> {
        let admitting = Arc::clone(&self.admitting).lock_owned().await;
        let read = move |governor: &Self| {
            let _admitting = admitting;
            governor
                .accounts
                .left()
                .map_err(|error| governor.ledger_failed(&error))
        };
        self.on_worker(read).await?
    }

    fn ledger_failed(&self, error: &crate::error::Error) -> Refusal {
        self.warn(&error.message);
        ledger_unusable()
    }

    /// Waits until the call fits the rate and the caps, and reserves its worst case.
    pub(super) async fn admit(
        self: &Arc<Self>,
        application: Application,
        round: &Round,
    ) -> Result<Reservation, Refusal> {
        {
            let mut books = self.books();
            if let Some(trip) = books.watch.on_request(round) {
                return Err(self.trip(&mut books, &trip));
            }
        }
        let mut reservation = Reservation::new(self, application);
        loop {
            let admitting = Arc::clone(&self.admitting).lock_owned().await;
            // The reservation goes along, so that it is settled even if the agent hangs up meanwhile.
            let attempt = move |governor: &Self| {
                let _admitting = admitting;
                governor.try_admit(&mut reservation).map(|()| reservation)
            };
            reservation = if self.policy.enforces_cap() {
                self.on_worker(attempt).await??
            } else {
                attempt(self)?
            };
            if reservation.is_admitted {
                return Ok(reservation);
            }
            tokio::time::sleep(LOOK_AGAIN_AFTER).await;
        }
    }

    /// Leaves the reservation as it is if the call must wait. Under a cap this blocks.
    fn try_admit(&self, reservation: &mut Reservation) -> Result<(), Refusal> {
        let likely_tokens = reservation.application.likely_input.fresh();
        {
            let mut books = self.books();
            let is_out_of_calls = self
                .policy
                .max_calls
                .is_some_and(|most| books.admitted >= most);
            if let Some(stop) = books
                .stop
                .or(is_out_of_calls.then_some(Stop::Cap("max_calls")))
            {
                return self.stop_when_idle(&mut books, stop);
            }
            let used = books
                .tokens_this_minute()
                .saturating_add(books.tokens_in_flight);
            let with_this_call = used.saturating_add(likely_tokens);
            if used > 0
                && self
                    .policy
                    .tokens_per_minute
                    .is_some_and(|rate| with_this_call > rate.get())
            {
                return Ok(());
            }
        }
        reservation.account.day = ledger::today();
        if self.policy.enforces_cap() {
            let id = Name::random();
            let ask = &reservation.application.ask;
            let fit = self
                .accounts
                .reserve(ask, &reservation.account, &id, &self.turn_over);
            match fit.map_err(|error| self.ledger_failed(&error))? {
                Fit::Wait => return Ok(()),
                Fit::Never(cap) => {
                    let mut books = self.books();
                    if books.in_flight == 0 {
                        let worst = usd(ask.input);
                        books.warnings.insert(format!(
                            "the next call's input could have cost ${worst:.4}, which model.{cap} doesn't leave room for"
                        ));
                    }
                    return self.stop_when_idle(&mut books, Stop::Cap(cap));
                }
                Fit::Output(output) => {
                    reservation.reservation = Some((id, ask.cost(output)));
                    reservation.output_limit = Some(output);
                }
            }
        }
        let mut books = self.books();
        books.admitted += 1;
        books.in_flight += 1;
        books.tokens_in_flight += likely_tokens;
        reservation.is_admitted = true;
        Ok(())
    }

    /// At a cap, what was already paid for is let finish.
    fn stop_when_idle(&self, books: &mut Books, stop: Stop) -> Result<(), Refusal> {
        if matches!(stop, Stop::Cap(_)) && books.in_flight > 0 {
            return Ok(());
        }
        Err(self.end_turn(books, stop))
    }
}

impl Stop {
    fn key(self) -> String {
        match self {
            Self::Cap(key) => format!("model.{key}"),
            Self::Breaker(key) => format!("breakers.{key}"),
        }
    }
}

impl Books {
    fn tokens_this_minute(&mut self) -> u64 {
        while self
            .last_minute
            .pop_front_if(|(at, _)| at.elapsed() >= MINUTE)
            .is_some()
        {}
        self.last_minute
            .iter()
            .map(|(_, tokens)| *tokens)
            .fold(0, u64::saturating_add)
    }

    fn owes_the_ledger(&self) -> bool {
        self.in_flight > 0 || self.is_recording || !self.unrecorded.is_empty()
    }
}
