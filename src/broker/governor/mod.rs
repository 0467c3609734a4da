//! One turn's accounts, across all its providers: caps, rates, breakers, and the totals for its receipt.

mod ticket;

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hyper::StatusCode;
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::breakers::Watch;
use super::budget::{self, Ask, Cap, Fit};
use super::estimate::{Estimator, Parts};
use super::format::{Seen, ToolResult};
use super::{Purse, Refusal};
use crate::error::Result;
use crate::events::Events;
use crate::policy::{ModelLayer, Money, Name, Policy, Price, Prices, usd};
use crate::state::State;
use crate::state::ledger::{self, Account, Month, Reservation, Spent};
pub(super) use ticket::Ticket;

const CAP_NAMES: [&str; 3] = ["budget_usd", "daily_budget_usd", "monthly_budget_usd"];
const MINUTE: Duration = Duration::from_secs(60);
/// Other processes' calls end without a word to us.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// At the end of a turn, replies still under way get this long to report their usage.
const LAST_REPLIES_WITHIN: Duration = Duration::from_secs(2);
const MAX_NOTES: usize = 50;

pub struct Governor {
    pub(super) policy: ModelLayer,
    pub(super) prices: Prices,
    pub(super) calls: TaskTracker,
    pub(super) turn_over: CancellationToken,
    stopped: CancellationToken,
    state: State,
    turn: Name,
    agent: Option<String>,
    books: Mutex<Books>,
    purse: Purse,
    recording: Mutex<()>,
    events: Events,
}

#[derive(Default)]
pub(super) struct Books {
    pub estimator: Estimator,
    watch: Watch,
    spent: Spent,
    admitted: u64,
    in_flight: u64,
    tokens_in_flight: u64,
    last_minute: VecDeque<(Instant, u64)>,
    /// Calls that no cap waits on. They reach the ledger a moment later, and together.
    unrecorded: Vec<(Account, Spent)>,
    stop: Option<Stop>,
    withheld: BTreeSet<String>,
    warnings: BTreeSet<String>,
}

/// The policy's key that ended the turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Cap(&'static str),
    Breaker(&'static str),
}

/// The `model` of a receipt. What is unknown is `None`, never 0.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Record {
    pub calls: Option<u64>,
    pub input_tokens: Option<u64>,
    pub cache_read_tokens: Option<u64>,
    pub cache_write_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
    pub unmetered_calls: u64,
    pub stopped_by: Option<String>,
    pub withheld: BTreeSet<String>,
    pub warnings: BTreeSet<String>,
}

impl Record {
    pub fn of(spent: &Spent, bounded: bool) -> Self {
        let tokens = |count| (spent.calls == 0 || spent.unmetered_calls < spent.calls).then_some(count);
        Self {
            calls: Some(spent.calls),
            input_tokens: tokens(spent.usage.input_tokens),
            cache_read_tokens: tokens(spent.usage.cache_read_tokens),
            cache_write_tokens: tokens(spent.usage.cache_write_tokens),
            output_tokens: tokens(spent.usage.output_tokens),
            cost_usd: (spent.unpriced_calls == 0 && (bounded || spent.unmetered_calls == 0))
                .then(|| usd(spent.nano_usd)),
            unmetered_calls: spent.unmetered_calls,
            ..Self::default()
        }
    }
}

pub(super) struct Application {
    pub provider: String,
    pub model: String,
    pub price: Option<Price>,
    pub ask: Ask,
    pub parts: Parts,
    /// For the rate alone, where a guess will do.
    pub likely_tokens: u64,
}

impl Governor {
    pub fn new(
        state: &State,
        turn: &Name,
        policy: &Policy,
        prices: Prices,
        purse: Purse,
        events: &Events,
    ) -> Result<Arc<Self>> {
        if policy.model.enforces_cap() && !policy.providers.is_empty() {
            Month::read(state, &ledger::today())?;
        }
        Ok(Arc::new(Self {
            policy: policy.model.clone(),
            prices,
            purse,
            events: events.clone(),
            recording: Mutex::new(()),
            calls: TaskTracker::new(),
            turn_over: CancellationToken::new(),
            stopped: CancellationToken::new(),
            state: state.clone(),
            turn: turn.clone(),
            agent: policy.agent.clone(),
            books: Mutex::new(Books { watch: Watch::new(policy.breakers), ..Books::default() }),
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
    pub async fn close(&self) -> Record {
        self.calls.close();
        let _ = tokio::time::timeout(LAST_REPLIES_WITHIN, self.calls.wait()).await;
        self.turn_over.cancel();
        self.calls.wait().await;
        self.record_the_rest();
        let books = self.books();
        let (withheld, warnings) = (books.withheld.clone(), books.warnings.clone());
        Record {
            stopped_by: books.stop.map(Stop::key),
            withheld,
            warnings,
            ..Record::of(&books.spent, self.policy.enforces_cap())
        }
    }

    fn record_the_rest(&self) {
        let _one_at_a_time = self.recording.lock();
        let unrecorded = std::mem::take(&mut self.books().unrecorded);
        for calls in unrecorded.chunk_by(|one, other| one.0.day == other.0.day) {
            let charge =
                |month: &mut Month| Some(calls.iter().map(|(account, spent)| month.charge(account, spent)).count());
            if let Err(error) = Month::update(&self.state, &calls[0].0.day, charge) {
                self.books().warnings.insert(format!("a call was not recorded: {error}"));
            }
        }
    }

    /// The names are the agent's words.
    pub(super) fn note_withheld(&self, names: impl IntoIterator<Item = String>) {
        let mut books = self.books();
        let room = MAX_NOTES.saturating_sub(books.withheld.len());
        books.withheld.extend(
            names.into_iter().take(room).map(|name| name.chars().take(80).flat_map(char::escape_default).collect()),
        );
    }

    fn end_turn(&self, books: &mut Books, stop: Stop) -> Refusal {
        self.stopped.cancel();
        let message = format!("the turn reached its limit, {}", books.stop.get_or_insert(stop).key());
        Refusal { status: StatusCode::TOO_MANY_REQUESTS, message }
    }

    /// Whether these further tool calls may reach the agent.
    pub(super) fn count_tool_calls(&self, count: u64) -> bool {
        let mut books = self.books();
        books.watch.on_tool_calls(count).map(|breaker| self.end_turn(&mut books, Stop::Breaker(breaker))).is_none()
    }

    /// Waits until the call fits the rate and the caps, and reserves its worst case.
    pub(super) async fn admit(
        self: &Arc<Self>,
        application: Application,
        results: &[ToolResult],
    ) -> Result<Ticket, Refusal> {
        let tripped = self.books().watch.on_request(results);
        loop {
            let (provider, model) = (application.provider.clone(), application.model.chars().take(100).collect());
            let account = Account { day: ledger::today(), provider, model, agent: self.agent.clone() };
            if let Some((reservation, output_limit)) = self.try_admit(&application, &account, tripped)? {
                let governor = Arc::clone(self);
                return Ok(Ticket {
                    governor,
                    application,
                    account,
                    reservation,
                    output_limit,
                    hides_usage: false,
                    seen: Seen::default(),
                    reply_bytes: 0,
                    is_free: false,
                });
            }
            tokio::time::sleep(LOOK_AGAIN_AFTER).await;
        }
    }

    /// `None` means wait.
    fn try_admit(
        &self,
        application: &Application,
        account: &Account,
        tripped: Option<&'static str>,
    ) -> Result<Option<Admission>, Refusal> {
        let books = &mut *self.books();
        let out_of_calls =
            self.policy.max_calls.is_some_and(|most| books.admitted >= most).then_some(Stop::Cap("max_calls"));
        let mut stop = books.stop.or(tripped.map(Stop::Breaker)).or(out_of_calls);
        let used = books.tokens_this_minute().saturating_add(books.tokens_in_flight);
        let too_fast = self
            .policy
            .tokens_per_minute
            .is_some_and(|rate| used > 0 && used.saturating_add(application.likely_tokens) > rate.get());
        let mut admission = (None, None);
        if stop.is_none() && too_fast {
            return Ok(None);
        } else if stop.is_none() && self.policy.enforces_cap() {
            let id = Name::random();
            match self.reserve(&application.ask, account, &id) {
                Ok(Fit::Output(output)) => admission = (Some((id, application.ask.cost(output))), Some(output)),
                Ok(Fit::Wait) => return Ok(None),
                Ok(Fit::Never(cap)) => {
                    stop = Some(Stop::Cap(cap));
                    if books.in_flight == 0 {
                        let worst = usd(application.ask.input);
                        books.warnings.insert(format!("the next call's input could have cost ${worst:.4}, which model.{cap} doesn't leave room for"));
                    }
                }
                Err(error) => {
                    books.warnings.insert(error.message);
                    return Err(Refusal::forbidden("the spend ledger can't be used, so no call under a cap is sent"));
                }
            }
        }
        match stop {
            // What was already paid for is let finish.
            Some(Stop::Cap(_)) if books.in_flight > 0 => return Ok(None),
            Some(stop) => return Err(self.end_turn(books, stop)),
            None => {}
        }
        (books.admitted, books.in_flight) = (books.admitted + 1, books.in_flight + 1);
        books.tokens_in_flight += application.likely_tokens;
        Ok(Some(admission))
    }

    fn caps(&self, month: &Month, day: &str) -> Vec<Cap> {
        let totals = [self.purse.totals(), month.totals(day), month.totals("")];
        let caps = CAP_NAMES.into_iter().zip(self.policy.caps()).zip(totals);
        caps.filter_map(|((name, amount), (spent, reserved))| Some(Cap { name, amount: amount?, spent, reserved }))
            .collect()
    }

    fn reserve(&self, ask: &Ask, account: &Account, id: &Name) -> Result<Fit> {
        let mut fit = Fit::Wait;
        Month::update(&self.state, &account.day, |month| {
            fit = budget::fit(ask, &self.caps(month, &account.day));
            let Fit::Output(output) = fit else { return None };
            month.reserved.push(Reservation {
                id: id.clone(),
                turn: self.turn.clone(),
                account: account.clone(),
                nano_usd: ask.cost(output),
            });
            Some(())
        })?;
        if let Fit::Output(output) = fit {
            self.purse.reserve(ask.cost(output))?;
        }
        Ok(fit)
    }
}

/// The reservation, and the output limit.
type Admission = (Option<(Name, Money)>, Option<u64>);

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
        while self.last_minute.pop_front_if(|(at, _)| at.elapsed() >= MINUTE).is_some() {}
        self.last_minute.iter().map(|(_, tokens)| *tokens).fold(0, u64::saturating_add)
    }
}
