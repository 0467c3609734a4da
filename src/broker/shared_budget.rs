//! What counts against `budget_usd`. A turn shares it with the turns that it calls, and a batch
//! with all of its own.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::policy::Money;
use crate::state::files;

const VERSION: u32 = 1;

#[derive(Clone, Default)]
pub struct SharedBudget {
    /// Never held while the file is written.
    amounts: Arc<Mutex<Amounts>>,
    /// Held while it is written.
    file: Option<Arc<Mutex<PathBuf>>>,
}

#[derive(Default)]
struct Amounts {
    spent: Money,
    reserved: Money,
}

/// With what was reserved, which counts in full if the runner dies.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    nano_usd: Money,
}

impl SharedBudget {
    /// One that outlasts this process.
    pub fn kept_in(file: PathBuf) -> Result<Self> {
        let spent = files::read_json::<Stored>(&file, VERSION)?.map_or(0, |stored| stored.nano_usd);
        Ok(Self {
            amounts: Arc::new(Mutex::new(Amounts { spent, reserved: 0 })),
            file: Some(Arc::new(Mutex::new(file))),
        })
    }

    fn amounts(&self) -> MutexGuard<'_, Amounts> {
        self.amounts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Spent, and reserved.
    pub fn totals(&self) -> (Money, Money) {
        let amounts = self.amounts();
        (amounts.spent, amounts.reserved)
    }

    pub(super) fn reserve(&self, amount: Money) {
        self.amounts().reserved += amount;
    }

    pub(super) fn replace_reservation(&self, reserved: Money, spent: Money) {
        let mut amounts = self.amounts();
        amounts.spent = amounts.spent.saturating_add(spent);
        amounts.reserved -= reserved;
    }

    /// Brings the file up to date. This blocks.
    pub(super) fn store(&self) -> Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let file = file.lock().unwrap_or_else(PoisonError::into_inner);
        let (spent, reserved) = self.totals();
        files::write_json(
            &file,
            &Stored {
                version: VERSION,
                nano_usd: spent.saturating_add(reserved),
            },
        )
    }
}
