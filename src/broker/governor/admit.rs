//! Decides whether a call goes now, waits, or ends the turn.

use std::sync::Arc;
use std::time::Duration;

use super::{Governor, PlannedCall, Reservation, Stop, TurnState};
use crate::broker::Refusal;
use crate::broker::budget::Fit;
use crate::broker::format::Round;
use crate::policy::{Money, Name, usd};
use crate::state::ledger;

/// Other processes' calls end without a word to us.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// What a check says of a call that it doesn't refuse.
#[derive(PartialEq)]
enum Next {
    Go,
    Wait,
}

impl Governor {
    /// Waits until the call fits the rate and the caps, and reserves its worst case.
    pub(in crate::broker) async fn admit(
        self: &Arc<Self>,
        call: PlannedCall,
        round: &Round,
    ) -> Result<Reservation, Refusal> {
        self.check_breakers(round)?;
        let mut reservation = Reservation::new(self, call);
        loop {
            let admitting = Arc::clone(&self.admitting).lock_owned().await;
            // The reservation goes along, so that it is charged even if the agent hangs up
            // meanwhile.
            let attempt = move |governor: &Self| {
                let _admitting = admitting;
                governor.try_admit(&mut reservation)?;
                Ok::<_, Refusal>(reservation)
            };
            reservation = if self.policy.enforces_cap() {
                self.on_worker(attempt).await??
            } else {
                attempt(self)?
            };
            if reservation.is_admitted {
                return Ok(reservation);
            }
            tokio::time::sleep(LOOK_AGAIN_AFTER).await;
        }
    }

    fn check_breakers(&self, round: &Round) -> Result<(), Refusal> {
        let mut turn = self.turn_state();
        match turn.watch.on_request(round) {
            Some(trip) => Err(self.trip(&mut turn, &trip)),
            None => Ok(()),
        }
    }

    /// Leaves the reservation as it is if the call must wait. Under a cap this blocks.
    fn try_admit(&self, reservation: &mut Reservation) -> Result<(), Refusal> {
        let likely_tokens = reservation.call.likely_input.fresh();
        if self.check_calls_and_rate(likely_tokens)? == Next::Wait {
            return Ok(());
        }
        reservation.account.day = ledger::today();
        if self.policy.enforces_cap() && self.reserve_money(reservation)? == Next::Wait {
            return Ok(());
        }
        let mut turn = self.turn_state();
        turn.admitted += 1;
        turn.in_flight += 1;
        turn.tokens_in_flight += likely_tokens;
        reservation.is_admitted = true;
        Ok(())
    }

    fn check_calls_and_rate(&self, likely_tokens: u64) -> Result<Next, Refusal> {
        let mut turn = self.turn_state();
        if let Some(stop) = turn.stop {
            return self.stop_when_idle(&mut turn, stop);
        }
        if let Some(most) = self.policy.max_calls
            && turn.admitted >= most
        {
            return self.stop_when_idle(&mut turn, Stop::Cap("max_calls"));
        }
        let used = turn
            .tokens_this_minute()
            .saturating_add(turn.tokens_in_flight);
        if let Some(rate) = self.policy.tokens_per_minute
            && used > 0
            && used.saturating_add(likely_tokens) > rate.get()
        {
            return Ok(Next::Wait);
        }
        Ok(Next::Go)
    }

    fn reserve_money(&self, reservation: &mut Reservation) -> Result<Next, Refusal> {
        let id = Name::random();
        let worst_case = &reservation.call.worst_case;
        let fit = self
            .accounts
            .reserve(worst_case, &reservation.account, &id, &self.turn_over)
            .map_err(|error| self.ledger_failed(&error))?;
        match fit {
            Fit::Output(output) => {
                reservation.reserved = Some((id, worst_case.cost(output)));
                reservation.output_limit = Some(output);
                Ok(Next::Go)
            }
            Fit::Wait => Ok(Next::Wait),
            Fit::Never(cap) => {
                let mut turn = self.turn_state();
                if turn.in_flight == 0 {
                    let worst = usd(worst_case.input);
                    turn.warnings.insert(format!(
                        "the next call's input could have cost ${worst:.4}, which model.{cap} doesn't leave room for"
));
                }
                self.stop_when_idle(&mut turn, Stop::Cap(cap))
            }
        }
    }

    /// At a cap, what was already paid for is let finish.
    fn stop_when_idle(&self, turn: &mut TurnState, stop: Stop) -> Result<Next, Refusal> {
        if matches!(stop, Stop::Cap(_)) && turn.in_flight > 0 {
            return Ok(Next::Wait);
        }
        Err(self.end_turn(turn, stop))
    }

    /// What the tightest cap has left.
    pub(in crate::broker) async fn money_left(self: &Arc<Self>) -> Result<Money, Refusal> {
        let admitting = Arc::clone(&self.admitting).lock_owned().await;
        let read = move |governor: &Self| {
            let _admitting = admitting;
            governor
                .accounts
                .left()
                .map_err(|error| governor.ledger_failed(&error))
        };
        self.on_worker(read).await?
    }
}
