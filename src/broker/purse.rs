//! What counts against `budget_usd`. A turn shares it with the turns that it calls, and a batch with all of its own.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::policy::Money;
use crate::state::files;

const VERSION: u32 = 1;

#[derive(Clone, Default)]
pub struct Purse(Arc<Mutex<Amounts>>);

#[derive(Default)]
struct Amounts {
    spent: Money,
    reserved: Money,
    file: Option<PathBuf>,
}

/// With what was reserved, which counts in full if the runner dies.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    nano_usd: Money,
}

impl Amounts {
    fn store(&self, more: Money) -> Result<()> {
        let stored =
            Stored { version: VERSION, nano_usd: self.spent.saturating_add(self.reserved).saturating_add(more) };
        self.file.as_ref().map_or(Ok(()), |file| files::write_json(file, &stored))
    }
}

impl Purse {
    /// One that outlasts this process.
    pub fn kept_in(file: PathBuf) -> Result<Self> {
        let spent = files::read_json::<Stored>(&file, VERSION)?.map_or(0, |stored| stored.nano_usd);
        Ok(Self(Arc::new(Mutex::new(Amounts { spent, reserved: 0, file: Some(file) }))))
    }

    fn open(&self) -> MutexGuard<'_, Amounts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Spent, and reserved.
    pub fn totals(&self) -> (Money, Money) {
        let amounts = self.open();
        (amounts.spent, amounts.reserved)
    }

    pub(super) fn reserve(&self, amount: Money) -> Result<()> {
        let mut amounts = self.open();
        amounts.store(amount).map(|()| amounts.reserved += amount)
    }

    pub(super) fn settle(&self, reserved: Money, spent: Money) {
        let mut amounts = self.open();
        (amounts.spent, amounts.reserved) = (amounts.spent.saturating_add(spent), amounts.reserved - reserved);
        // If this fails, the file still has the reservation.
        let _ = amounts.store(0);
    }
}
