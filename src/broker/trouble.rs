//! Tells the user at once when a provider can't be used, since an agent may retry for minutes in
//! silence.

use std::sync::atomic::Ordering;

use hyper::StatusCode;

use super::Broker;
use super::endpoint::Endpoint;
use super::gate::plain_name;
use super::governor::Reservation;
use crate::policy::Dialect;

/// Fewer than this are usual for any provider.
const FAILURES_REPORTED: u64 = 3;

impl Broker {
    /// Looks at a call that has ended. The provider's own words may quote a prompt, so they are
    /// never repeated.
    pub(super) fn report_trouble(&self, endpoint: &Endpoint, reservation: &Reservation) {
        let name = &self.upstream.provider.name;
        let words = reservation.seen.error.as_deref().unwrap_or_default();
        let is_google = endpoint.dialect == Dialect::Gemini;
        let failure = match reservation.status {
            // A 401 has been reported already. Google answers a wrong key with 400.
            Some(StatusCode::BAD_REQUEST) if is_google && words.contains("API key") => {
                return self.governor.warn(&endpoint.key_rejected());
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
            Some(status) if self.upstream.is_cloud() && lacks_model(status, words) => {
                let model = plain_name(reservation.model());
                return self.governor.warn(&format!(
                    "{name} answered {} for the model {}; check that your login may use it there, or give your \
                     own id for it: agentnode config set llm.providers.{name}.model_ids.{model} ID",
                    status.as_u16(),
                    plain_name(&endpoint.model_id(reservation.model()))
                ));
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

/// A cloud serves only the models that the account has switched on or deployed.
fn lacks_model(status: StatusCode, words: &str) -> bool {
    let has = |clues: &[&str]| clues.iter().any(|clue| words.contains(clue));
    match status {
        StatusCode::NOT_FOUND => true,
        // AWS answers so to a bad credential too, which has been reported already.
        StatusCode::FORBIDDEN => !has(&["security token", "signature"]),
        StatusCode::BAD_REQUEST => has(&["model identifier", "inference profile"]),
        _ => false,
    }
}

/// OpenAI says so with a 429, and Anthropic with a 400.
fn is_out_of_credit(words: &str) -> bool {
    words.contains("exceeded your current quota") || words.contains("credit balance is too low")
}
