//! Charges one call: what it cost, and what the turn and the ledger learn of that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hyper::StatusCode;
use serde_json::Value;
use tokio::time::Instant;

use super::accounts::Charge;
use super::steps::{Ended, Step};
use super::{Governor, Record, TurnState};
use crate::broker::budget::WorstCase;
use crate::broker::estimate::{BYTES_PER_TOKEN, Parts};
use crate::broker::format::{Format, Said, Seen};
use crate::events::Event;
use crate::policy::{Money, Name, Price, Usage};
use crate::state::ledger::{self, Account, Spent};

const MAX_MODEL_NAME: usize = 200;
const MAX_MODEL_NAME_IN_LEDGER: usize = 100;
/// A model that reasons writes tokens that its reply never shows.
const UNSEEN_TOKENS_PER_SECOND: u64 = 50;

/// What is known of a call before it is sent.
pub(in crate::broker) struct PlannedCall {
    pub provider: String,
    pub model: String,
    /// Only such a call tells anything about the next.
    pub is_conversation: bool,
    pub price: Option<Price>,
    pub worst_case: WorstCase,
    pub parts: Parts,
    /// A guess: for the rate, and for a call that breaks off before the provider has counted.
    pub likely_input: Usage,
}

/// A call that may be sent, once it is admitted. Dropping it charges it, on every way out.
pub(in crate::broker) struct Reservation {
    governor: Arc<Governor>,
    pub(super) call: PlannedCall,
    pub(super) account: Account,
    pub(super) is_admitted: bool,
    /// Its entry in the ledger, under a cap.
    pub(super) reserved: Option<(Name, Money)>,
    /// The output limit to send, if a cap sets one.
    pub output_limit: Option<u64>,
    pub hides_usage: bool,
    pub started: Instant,
    /// Set once a connection has taken the request.
    pub is_sent: Arc<AtomicBool>,
    pub status: Option<StatusCode>,
    /// The provider's side broke off. An agent that hangs up doesn't set this, or it could lower
    /// its own bill.
    pub is_cut: bool,
    pub seen: Seen,
    pub reply_bytes: u64,
    pub step: Option<Step>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    /// The provider never got it, or answered with an error status.
    Free,
    /// The provider reported what it used.
    Metered,
    /// The provider reported an error before the model wrote anything.
    Failed,
    /// The provider broke off while the model may have been at work.
    BrokenOff,
    /// Nothing tells what it used.
    Unmetered,
}

impl Reservation {
    pub(super) fn new(governor: &Arc<Governor>, call: PlannedCall) -> Self {
        let account = Account {
            day: ledger::today(),
            provider: call.provider.clone(),
            model: call.model.chars().take(MAX_MODEL_NAME_IN_LEDGER).collect(),
            agent: governor.agent.clone(),
        };
        Self {
            governor: Arc::clone(governor),
            call,
            account,
            is_admitted: false,
            reserved: None,
            output_limit: None,
            hides_usage: false,
            started: Instant::now(),
            is_sent: Arc::default(),
            status: None,
            is_cut: false,
            seen: Seen::default(),
            reply_bytes: 0,
            step: None,
        }
    }

    pub fn begin_step(&mut self, format: &dyn Format, body: &Value) {
        if let Some(listener) = self.governor.step_listener.get() {
            let model = format!("{:.MAX_MODEL_NAME$}", self.call.model);
            self.step = Some(listener.begin(&self.call.provider, &model, format, body));
            self.seen.said = Some(Said::default());
        }
    }

    fn end_step(&mut self, spent: &Spent, outcome: Outcome) {
        let Some((listener, step)) = self.governor.step_listener.get().zip(self.step.take()) else {
            return;
        };
        let failure = match (outcome, self.status) {
            (Outcome::Free, Some(status)) => Some(format!("the provider answered {status}")),
            (Outcome::Free, None) => Some("the provider was not reached".into()),
            (Outcome::BrokenOff, _) => Some("the reply broke off".into()),
            _ => None,
        };
        listener.end(Ended {
            number: step.number,
            said: self.seen.said.take().unwrap_or_default(),
            spent: Record::of(spent, self.reserved.is_some()),
            error: self.seen.error.clone().or(failure),
        });
    }

    pub fn model(&self) -> &str {
        &self.call.model
    }

    pub fn is_rejected(&self) -> bool {
        self.status.is_some_and(|status| !status.is_success())
    }

    fn outcome(&self) -> Outcome {
        let is_unsent = self.status.is_none() && !self.is_sent.load(Ordering::SeqCst);
        if self.seen.usage_is_final && self.seen.usage != Usage::default() {
            Outcome::Metered
        } else if is_unsent || self.is_rejected() {
            Outcome::Free
        } else if self.seen.error.is_some() && self.seen.output_bytes == 0 {
            Outcome::Failed
        } else if self.seen.error.is_some() || self.is_cut {
            Outcome::BrokenOff
        } else {
            Outcome::Unmetered
        }
    }

    /// What the provider had counted when it broke off, and an estimate of the rest.
    fn usage_so_far(&self) -> Usage {
        let reported = self.seen.usage;
        let input = if reported.all_input() > 0 {
            reported
        } else {
            self.call.likely_input
        };
        let unseen = self
            .started
            .elapsed()
            .as_secs()
            .saturating_mul(UNSEEN_TOKENS_PER_SECOND);
        let written = self
            .seen
            .output_bytes
            .div_ceil(BYTES_PER_TOKEN)
            .saturating_add(unseen);
        let limit = self.output_limit.unwrap_or(self.call.worst_case.output);
        Usage {
            output_tokens: written.min(limit).max(reported.output_tokens),
            ..input
        }
    }

    fn spent(&self, outcome: Outcome) -> Spent {
        let PlannedCall {
            price, worst_case, ..
        } = &self.call;
        let cost = |usage: &Usage| {
            price
                .as_ref()
                .map_or(0, |price| price.for_service(&self.seen.service).cost(usage))
        };
        let call = Spent {
            calls: 1,
            unpriced_calls: price.is_none().into(),
            ..Spent::default()
        };
        match outcome {
            Outcome::Free => Spent {
                calls: 1,
                ..Spent::default()
            },
            Outcome::Metered | Outcome::Failed => Spent {
                usage: self.seen.usage,
                nano_usd: cost(&self.seen.usage),
                ..call
            },
            Outcome::BrokenOff => Spent {
                usage: self.seen.usage,
                nano_usd: cost(&self.usage_so_far()),
                unmetered_calls: 1,
                ..call
            },
            Outcome::Unmetered => {
                let nano_usd = match &self.reserved {
                    Some((_, amount)) => *amount,
                    None => worst_case.cost(self.reply_bytes.min(worst_case.output)),
                };
                Spent {
                    nano_usd,
                    unmetered_calls: 1,
                    ..call
                }
            }
        }
    }

    fn event(&self, spent: &Spent) -> Event {
        let record = Record::of(spent, self.reserved.is_some());
        Event::ModelCall {
            provider: self.call.provider.clone(),
            model: self.call.model.chars().take(MAX_MODEL_NAME).collect(),
            output_tokens: record.output_tokens,
            cost_usd: record.cost_usd,
        }
    }

    fn tell_breakers(&self, turn: &mut TurnState, outcome: Outcome) {
        let tokens = match outcome {
            Outcome::Free | Outcome::Failed | Outcome::BrokenOff => {
                turn.watch.on_failed_call();
                return;
            }
            Outcome::Metered => self.seen.usage.fresh(),
            Outcome::Unmetered => self.call.likely_input.fresh(),
        };
        turn.last_minute.push_back((Instant::now(), tokens));
        let tokens_this_minute = turn.tokens_this_minute();
        if let Some(trip) = turn.watch.on_reply(self.seen.refused, tokens_this_minute) {
            self.governor.trip(turn, &trip);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.is_admitted {
            return;
        }
        let outcome = self.outcome();
        let spent = self.spent(outcome);
        self.end_step(&spent, outcome);
        let governor = Arc::clone(&self.governor);
        let turn = &mut *governor.turn_state();
        turn.in_flight -= 1;
        turn.tokens_in_flight -= self.call.likely_input.fresh();
        turn.spent.add(&spent);
        governor.accounts.shared_budget.replace_reservation(
            self.reserved.as_ref().map_or(0, |(_, amount)| *amount),
            spent.nano_usd,
        );
        governor.events.emit(|| self.event(&spent));
        if outcome == Outcome::Metered && self.call.is_conversation {
            let parts = std::mem::take(&mut self.call.parts);
            turn.estimator
                .learn(&self.call.model, parts, self.seen.usage.all_input());
            turn.services
                .insert(self.call.provider.clone(), self.seen.service.clone());
        }
        self.tell_breakers(turn, outcome);

        let reservation = self.reserved.take().map(|(id, _)| id);
        let spent = (outcome != Outcome::Free).then_some(spent);
        if reservation.is_some() || spent.is_some() {
            governor.queue_for_ledger(
                turn,
                Charge {
                    account: self.account.clone(),
                    reservation,
                    spent,
                },
            );
        }
    }
}
