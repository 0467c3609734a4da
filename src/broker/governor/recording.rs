//! Hands the work on the ledger to the worker, so that no call waits for a disk unless a cap needs
//! it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::accounts::Charge;
use super::{Governor, TurnState};
use crate::broker::Refusal;

/// A longer wait for the ledger is reported.
const SLOW_LEDGER: Duration = Duration::from_secs(10);
/// Calls that no cap waits on reach the ledger this much later, and together.
const RECORDED_WITHIN: Duration = Duration::from_millis(200);

impl Governor {
    pub(super) async fn on_worker<T: Send + 'static>(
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

    pub(super) fn queue_for_ledger(self: &Arc<Self>, turn: &mut TurnState, charge: Charge) {
        turn.unrecorded.push(charge);
        if turn.unrecorded.len() > 1 {
            return;
        }
        let governor = Arc::clone(self);
        if !self.policy.has_cap()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move {
                tokio::time::sleep(RECORDED_WITHIN).await;
                governor.start_recording();
            });
        } else {
            governor.start_recording();
        }
    }

    fn start_recording(self: &Arc<Self>) {
        let governor = Arc::clone(self);
        self.worker.push(move || governor.record_charges());
    }

    /// This blocks.
    pub(super) fn record_charges(&self) {
        let charges = {
            let mut turn = self.turn_state();
            turn.is_recording = !turn.unrecorded.is_empty();
            std::mem::take(&mut turn.unrecorded)
        };
        if charges.is_empty() {
            return;
        }
        let warnings = self.accounts.record(&charges);
        let mut turn = self.turn_state();
        turn.is_recording = false;
        turn.warnings.extend(warnings);
    }

    pub(super) fn ledger_failed(&self, error: &crate::error::Error) -> Refusal {
        self.warn(&error.message);
        ledger_unusable()
    }
}

fn ledger_unusable() -> Refusal {
    Refusal::forbidden("the spend ledger can't be used, so no call under a cap is sent")
}
