//! A bound on requests a second.

use std::sync::Mutex;

use hyper::StatusCode;
use tokio::time::Instant;

use super::lock;
use super::reply::{Answer, Fault};

/// A burst may use this many seconds' worth.
const BURST_SECONDS: f64 = 2.0;

pub struct Rate {
    per_second: f64,
    /// How many requests may still come, as of then.
    left: Mutex<(f64, Instant)>,
}

impl Rate {
    pub fn new(per_second: u32) -> Self {
        let per_second = f64::from(per_second);
        Self {
            per_second,
            left: Mutex::new((per_second * BURST_SECONDS, Instant::now())),
        }
    }

    pub fn admit(&self) -> Answer<()> {
        let (left, counted) = &mut *lock(&self.left);
        let now = Instant::now();
        let gained = (now - *counted).as_secs_f64() * self.per_second;
        *left = (*left + gained).min(self.per_second * BURST_SECONDS);
        *counted = now;
        if *left < 1.0 {
            let cause = format!(
                "there are more than {} requests a second; slow down, or raise the server's `--max-rate`",
                self.per_second
            );
            return Err(Fault::new(StatusCode::TOO_MANY_REQUESTS, cause));
        }
        *left -= 1.0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_and_then_the_rate_holds() {
        let rate = Rate::new(10);
        let admitted = || (0..100).filter(|_| rate.admit().is_ok()).count();
        assert_eq!(admitted(), 20);
        tokio::time::advance(Duration::from_millis(500)).await;
        assert_eq!(admitted(), 5);
        tokio::time::advance(Duration::from_secs(3600)).await;
        assert_eq!(admitted(), 20);
    }
}
