//! The arithmetic of a cap: whether a call fits, and with how much output.

use crate::policy::Money;

/// The least that providers accept as an output limit.
const LEAST_OUTPUT: u64 = 16;
/// Rather than be cut to less than this, a call waits for those in flight, which mostly leave
/// change.
const WORTH_WAITING_FOR: u64 = 8192;

/// The most that a call can cost, by its output limit.
pub struct WorstCase {
    pub input: Money,
    /// For each token of the output limit.
    pub per_output: Money,
    pub output: u64,
    pub can_lower: bool,
}

impl WorstCase {
    pub fn cost(&self, output: u64) -> Money {
        self.input
            .saturating_add(self.per_output.saturating_mul(output))
    }

    /// The output that `left` pays for, if that is any use.
    fn output_for(&self, left: Money) -> Option<u64> {
        let output = left
            .checked_sub(self.input)?
            .checked_div(self.per_output)
            .map_or(self.output, |most| most.min(self.output));
        let least = if self.can_lower {
            LEAST_OUTPUT.min(self.output)
        } else {
            self.output
        };
        (output >= least).then_some(output)
    }
}

pub struct Cap {
    pub name: &'static str,
    pub amount: Money,
    pub spent: Money,
    pub reserved: Money,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Fit {
    Output(u64),
    Wait,
    /// This cap can't pay for it, whatever comes back.
    Never(&'static str),
}

pub fn fit(worst_case: &WorstCase, caps: &[Cap]) -> Fit {
    let mut output = worst_case.output;
    let mut must_wait = false;
    for cap in caps {
        let unspent = cap.amount.saturating_sub(cap.spent);
        let Some(at_best) = worst_case.output_for(unspent) else {
            return Fit::Never(cap.name);
        };
        // Even if it must wait for this cap, a later one may refuse it.
        match worst_case.output_for(unspent.saturating_sub(cap.reserved)) {
            Some(now) if now >= at_best.min(WORTH_WAITING_FOR) => output = output.min(now),
            _ => must_wait = true,
        }
    }
    if must_wait {
        Fit::Wait
    } else {
        Fit::Output(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_lowered_then_kept_waiting_then_refused() {
        let worst_case = WorstCase {
            input: 1000,
            per_output: 1,
            output: 50_000,
            can_lower: true,
        };
        let under = |spent, reserved| {
            fit(
                &worst_case,
                &[Cap {
                    name: "cap",
                    amount: 100_000,
                    spent,
                    reserved,
                }],
            )
        };
        assert_eq!(
            [under(0, 0), under(0, 79_000), under(98_900, 0)],
            [50_000, 20_000, 100].map(Fit::Output)
        );
        assert_eq!(
            [under(0, 95_000), under(98_900, 1), under(98_990, 0)],
            [Fit::Wait, Fit::Wait, Fit::Never("cap")]
        );
    }
}
