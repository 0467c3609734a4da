//! What model calls have cost, and what calls under way may yet cost: a file for each UTC month.
//!
//! A reservation is on disk before its call is sent. If its runner dies, it is charged in full.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::lease::Lease;
use super::{State, files};
use crate::error::{Code, Error, Result};
use crate::policy::{Money, Name, Usage};

const DIR: &str = "spend";
const VERSION: u32 = 1;
const MAX_FILE: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// `YYYY-MM-DD`
    pub day: String,
    pub provider: String,
    pub model: String,
    pub agent: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    pub calls: u64,
    #[serde(flatten)]
    pub usage: Usage,
    pub nano_usd: Money,
    /// Calls whose usage was never reported, and whose cost is therefore a bound or an estimate.
    pub unmetered_calls: u64,
    /// Calls that add nothing to the cost, since their model has no price.
    pub unpriced_calls: u64,
}

impl Spent {
    pub fn add(&mut self, other: &Self) {
        self.usage.add(&other.usage);
        self.nano_usd = self.nano_usd.saturating_add(other.nano_usd);
        self.calls = self.calls.saturating_add(other.calls);
        self.unmetered_calls = self.unmetered_calls.saturating_add(other.unmetered_calls);
        self.unpriced_calls = self.unpriced_calls.saturating_add(other.unpriced_calls);
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Reservation {
    pub id: Name,
    pub turn: Name,
    pub account: Account,
    pub nano_usd: Money,
}

#[derive(Serialize, Deserialize)]
pub struct Month {
    version: u32,
    pub spent: Vec<(Account, Spent)>,
    pub reserved: Vec<Reservation>,
}

/// Held while a month is changed. All runs share it.
pub struct Lock {
    _file: std::fs::File,
}

/// Waits for as long as another run holds it.
pub fn lock(state: &State) -> Result<Lock> {
    Ok(Lock {
        _file: state.lock(DIR)?,
    })
}

pub fn today() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%d").to_string()
}

fn path(state: &State, day: &str) -> PathBuf {
    state
        .root()
        .join(DIR)
        .join(format!("{}.json", day.get(..7).unwrap_or(day)))
}

impl Month {
    /// The month that `day` is in, with dead runners' reservations charged.
    pub fn read(state: &State, day: &str) -> Result<Self> {
        let path = path(state, day);
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::new(
                Code::LedgerInvalid,
                format!("the spend ledger can't be read: {cause}"),
            )
            .fix(format!(
                "restore `{}`, or move it away to count this month from zero",
                path.display()
            ))
        };
        let text = files::read_text_within(&path, MAX_FILE).map_err(|error| damaged(&error))?;
        let Some(text) = text else {
            return Ok(Self {
                version: VERSION,
                spent: Vec::new(),
                reserved: Vec::new(),
            });
        };
        let mut month: Self =
            files::parse_versioned(&text, &path, VERSION).map_err(|error| damaged(&error))?;
        let dead: Vec<_> = month
            .reserved
            .extract_if(.., |reservation| !Lease::is_held(state, &reservation.turn))
            .collect();
        for Reservation {
            account, nano_usd, ..
        } in dead
        {
            month.charge(
                &account,
                &Spent {
                    calls: 1,
                    nano_usd,
                    unmetered_calls: 1,
                    ..Spent::default()
                },
            );
        }
        Ok(month)
    }

    /// The lock must have been held since the month was read.
    pub fn write(&self, state: &State, day: &str, _held: &Lock) -> Result<()> {
        state.dir(DIR)?;
        files::write_json(&path(state, day), self)
    }

    pub fn charge(&mut self, account: &Account, spent: &Spent) {
        match self.spent.iter_mut().find(|(known, _)| known == account) {
            Some((_, total)) => total.add(spent),
            None => self.spent.push((account.clone(), spent.clone())),
        }
    }

    /// What is spent, and what is reserved, on the days that start with `prefix`.
    pub fn totals(&self, prefix: &str) -> (Money, Money) {
        let spent = self
            .spent
            .iter()
            .filter(|(account, _)| account.day.starts_with(prefix))
            .map(|(_, spent)| spent.nano_usd);
        let reserved = self
            .reserved
            .iter()
            .filter(|held| held.account.day.starts_with(prefix))
            .map(|held| held.nano_usd);
        (
            spent.fold(0, Money::saturating_add),
            reserved.fold(0, Money::saturating_add),
        )
    }
}
