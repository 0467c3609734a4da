//! Waits that don't count the time for which this process was stopped, as by Ctrl-Z or a laptop's sleep.
//!
//! After a pause every plain timer is overdue at once, before anything that arrived meanwhile has been read.

use std::time::Duration;

use tokio::time::Instant;

/// A pause of any length counts as one step at most.
const STEP: Duration = Duration::from_secs(1);

pub struct TimedOut;

pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, TimedOut> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = sleep(limit) => Err(TimedOut),
    }
}

async fn sleep(mut left: Duration) {
    while !left.is_zero() {
        let step = left.min(STEP);
        tokio::time::sleep(step).await;
        left -= step;
    }
}

/// Measures pauses, for deadlines that are kept as instants.
pub struct PauseWatch {
    last_look: Instant,
}

impl PauseWatch {
    pub fn start() -> Self {
        Self {
            last_look: Instant::now(),
        }
    }

    /// When to look again, so that waiting is not taken for a pause.
    pub fn next_look(&self) -> Instant {
        self.last_look + STEP
    }

    /// How long it is since the last look.
    pub fn look(&mut self) -> Duration {
        std::mem::replace(&mut self.last_look, Instant::now()).elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_night_of_sleep_uses_up_one_step_and_waiting_uses_up_the_rest() {
        let waiting = tokio::spawn(timeout(60 * STEP, std::future::pending::<()>()));
        tokio::task::yield_now().await;
        tokio::time::advance(Duration::from_secs(12 * 3600)).await;
        let woke = Instant::now();
        assert!(waiting.await.unwrap().is_err());
        assert_eq!(woke.elapsed().as_secs(), 59);
    }
}
