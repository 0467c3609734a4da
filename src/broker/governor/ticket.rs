//! Settles one call: what it cost, and what the books and the ledger learn of that.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Application, Governor, Record, Stop};
use crate::broker::format::Seen;
use crate::events::Event;
use crate::policy::{Money, Name, Usage, usd};
use crate::state::ledger::{Account, Month, Spent};

const RECORDED_WITHIN: Duration = Duration::from_millis(200);
const MAX_MODEL_NAME: usize = 200;

/// A call that may be sent. Dropping it settles it, on every way out.
pub(in crate::broker) struct Ticket {
    pub(super) governor: Arc<Governor>,
    pub(super) application: Application,
    pub(super) account: Account,
    pub(super) reservation: Option<(Name, Money)>,
    /// The output limit to send, if a cap sets one.
    pub output_limit: Option<u64>,
    pub hides_usage: bool,
    pub seen: Seen,
    pub reply_bytes: u64,
    /// The provider never got it, or turned it down.
    pub is_free: bool,
}

impl Ticket {
    /// `None` if the provider reported none, or was cut off before its last word.
    fn usage(&self) -> Option<Usage> {
        Some(self.seen.usage).filter(|usage| self.seen.usage_is_final && *usage != Usage::default())
    }

    fn spent(&self) -> Spent {
        let Application { price, ask, .. } = &self.application;
        let call = Spent { calls: 1, ..Spent::default() };
        match self.usage() {
            None if self.is_free => call,
            Some(usage) => Spent {
                usage,
                nano_usd: price.as_ref().map_or(0, |price| price.cost(&usage)),
                unpriced_calls: price.is_none().into(),
                ..call
            },
            None => {
                let nano_usd =
                    self.reservation.as_ref().map_or(ask.cost(self.reply_bytes.min(ask.output)), |(_, amount)| *amount);
                Spent { nano_usd, unmetered_calls: 1, unpriced_calls: price.is_none().into(), ..call }
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (governor, spent, usage) = (Arc::clone(&self.governor), self.spent(), self.usage());
        let books = &mut *governor.books();
        books.in_flight -= 1;
        books.tokens_in_flight -= self.application.likely_tokens;
        governor.purse.settle(self.reservation.as_ref().map_or(0, |(_, amount)| *amount), spent.nano_usd);
        books.spent.add(&spent);
        governor.events.emit(|| {
            let Record { output_tokens, cost_usd, .. } = Record::of(&spent, self.reservation.is_some());
            let model = self.application.model.chars().take(MAX_MODEL_NAME).collect();
            Event::ModelCall { provider: self.application.provider.clone(), model, output_tokens, cost_usd }
        });
        if let Some(usage) = usage {
            books.estimator.learn(
                &self.application.model,
                std::mem::take(&mut self.application.parts),
                usage.all_input(),
            );
        }
        if !self.is_free {
            books
                .last_minute
                .push_back((Instant::now(), usage.map_or(self.application.likely_tokens, |usage| usage.fresh())));
            let tokens = books.tokens_this_minute();
            books
                .watch
                .on_reply(self.seen.refused, tokens)
                .map(|breaker| governor.end_turn(books, Stop::Breaker(breaker)));
        }
        if self.is_free && self.reservation.is_none() {
            return;
        }
        if !governor.policy.has_cap() {
            books.unrecorded.push((self.account.clone(), spent));
            if let (1, Ok(runtime)) = (books.unrecorded.len(), tokio::runtime::Handle::try_current()) {
                let governor = Arc::clone(&governor);
                runtime.spawn(async move {
                    tokio::time::sleep(RECORDED_WITHIN).await;
                    tokio::task::spawn_blocking(move || governor.record_the_rest());
                });
            }
            return;
        }
        let settled = Month::update(&governor.state, &self.account.day, |month| {
            month.reserved.retain(|held| self.reservation.as_ref().is_none_or(|(id, _)| held.id != *id));
            if !self.is_free {
                month.charge(&self.account, &spent);
            }
            Some(governor.caps(month, &self.account.day))
        });
        match settled {
            Ok(caps) => {
                let passed = caps.into_iter().flatten().filter(|cap| cap.spent > cap.amount);
                books
                    .warnings
                    .extend(passed.map(|cap| format!("spend is past model.{}, ${}", cap.name, usd(cap.amount))));
            }
            Err(error) => drop(books.warnings.insert(format!("a call was not recorded: {error}"))),
        }
    }
}
