//! Tells the user at once when a provider can't be used, since an agent may retry for minutes in
//! silence.

use std::sync::atomic::Ordering;

use hyper::StatusCode;

use super::Broker;
use super::governor::Reservation;
use crate::policy::Dialect;

/// Fewer than this are usual for any provider.
const FAILURES_REPORTED: u64 = 3;

impl Broker {
    /// Looks at a call that has ended. The provider's own words may quote a prompt, so they are
    /// never repeated.
    pub(super) fn report_trouble(&self, reservation: &Reservation) {
        let name = &self.upstream.provider.name;
        let words = reservation.seen.error.as_deref().unwrap_or_default();
        let is_google = self.upstream.provider.dialect == Dialect::Gemini;
        let failure = match reservation.status {
            // A 401 has been reported already. Google answers a wrong key with 400.
            Some(StatusCode::BAD_REQUEST) if is_google && words.contains("API key") => {
                return self.governor.warn(&self.upstream.key_rejected());
            }
            Some(status)
                if status == StatusCode::PAYMENT_REQUIRED
                    || (reservation.is_rejected() && is_out_of_credit(words)) =>
            {
                return self.governor.warn(&format!(
                    "{name} says that the account is out of credit; check its billing"
                ));
            }
            Some(status) if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                format!("status {}", status.as_u16())
            }
            _ if reservation.is_rejected() => return,
            _ if reservation.seen.error.is_some() => "an error inside its reply".into(),
            _ if reservation.is_cut => "a cut connection".into(),
            _ => return self.failures_running.store(0, Ordering::Relaxed),
        };
        if self.failures_running.fetch_add(1, Ordering::Relaxed) + 1 == FAILURES_REPORTED {
            self.governor.warn(&format!(
                "{name} failed {FAILURES_REPORTED} calls running, the last with {failure}"
            ));
        }
    }
}

/// OpenAI says so with a 429, and Anthropic with a 400.
fn is_out_of_credit(words: &str) -> bool {
    words.contains("exceeded your current quota") || words.contains("credit balance is too low")
}
