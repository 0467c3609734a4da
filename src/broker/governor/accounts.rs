//! A turn's reservations and charges on the disk: the ledger, and a batch's file. All of it blocks.

use tokio_util::sync::CancellationToken;

use crate::broker::SharedBudget;
use crate::broker::budget::{self, Cap, Fit, WorstCase};
use crate::error::Result;
use crate::policy::{Money, Name, usd};
use crate::state::State;
use crate::state::ledger::{self, Account, Month, Reservation, Spent};

const CAP_NAMES: [&str; 3] = ["budget_usd", "daily_budget_usd", "monthly_budget_usd"];

pub(super) struct Accounts {
    pub state: State,
    pub turn: Name,
    /// For the turn, the day and the month.
    pub caps: [Option<Money>; 3],
    pub shared_budget: SharedBudget,
}

/// A call that has ended, and that the ledger has yet to learn of.
pub(super) struct Charge {
    pub account: Account,
    pub reservation: Option<Name>,
    /// `None` if it was never sent, or was turned down.
    pub spent: Option<Spent>,
}

impl Accounts {
    fn caps(&self, month: &Month, day: &str) -> Vec<Cap> {
        let totals = [
            self.shared_budget.totals(),
            month.totals(day),
            month.totals(""),
        ];
        let caps = CAP_NAMES.into_iter().zip(self.caps).zip(totals);
        caps.filter_map(|((name, amount), (spent, reserved))| {
            Some(Cap {
                name,
                amount: amount?,
                spent,
                reserved,
            })
        })
        .collect()
    }

    /// What the tightest cap has left.
    pub fn left(&self) -> Result<Money> {
        let day = ledger::today();
        let caps = self.caps(&Month::read(&self.state, &day)?, &day);
        Ok(caps
            .iter()
            .map(|cap| cap.amount.saturating_sub(cap.spent))
            .min()
            .unwrap_or(Money::MAX))
    }

    /// If the call fits, reserves its worst case as `id`. After an error, nothing is reserved.
    pub fn reserve(
        &self,
        worst_case: &WorstCase,
        account: &Account,
        id: &Name,
        turn_over: &CancellationToken,
    ) -> Result<Fit> {
        // Turns that share a budget share this lock too.
        let lock = ledger::lock(&self.state)?;
        if turn_over.is_cancelled() {
            return Ok(Fit::Wait);
        }
        let mut month = Month::read(&self.state, &account.day)?;
        let fit = budget::fit(worst_case, &self.caps(&month, &account.day));
        let Fit::Output(output) = fit else {
            return Ok(fit);
        };

        let nano_usd = worst_case.cost(output);
        month.reserved.push(Reservation {
            id: id.clone(),
            turn: self.turn.clone(),
            account: account.clone(),
            nano_usd,
        });
        self.shared_budget.reserve(nano_usd);
        if let Err(error) = self.store_reservation(&month, &account.day, &lock) {
            self.shared_budget.replace_reservation(nano_usd, 0);
            // If this fails too, the first error is the one to report.
            let _ = self.shared_budget.store();
            return Err(error);
        }
        Ok(fit)
    }

    fn store_reservation(&self, month: &Month, day: &str, lock: &ledger::Lock) -> Result<()> {
        self.shared_budget.store()?;
        month.write(&self.state, day, lock)
    }

    /// Returns the warnings for the user.
    pub fn record(&self, charges: &[Charge]) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Err(error) = self.shared_budget.store() {
            warnings.push(format!("a call was not recorded: {error}"));
        }
        for calls in charges.chunk_by(|one, other| one.account.day == other.account.day) {
            match self.record_day(&calls[0].account.day, calls) {
                Ok(caps) => {
                    for cap in caps.iter().filter(|cap| cap.spent > cap.amount) {
                        warnings.push(format!(
                            "spend is past model.{}, ${}",
                            cap.name,
                            usd(cap.amount)
                        ));
                    }
                }
                Err(error) => warnings.push(format!("a call was not recorded: {error}")),
            }
        }
        warnings
    }

    fn record_day(&self, day: &str, calls: &[Charge]) -> Result<Vec<Cap>> {
        let lock = ledger::lock(&self.state)?;
        let mut month = Month::read(&self.state, day)?;
        for call in calls {
            month
                .reserved
                .retain(|held| Some(&held.id) != call.reservation.as_ref());
            if let Some(spent) = &call.spent {
                month.charge(&call.account, spent);
            }
        }
        month.write(&self.state, day, &lock)?;
        Ok(self.caps(&month, day))
    }
}
