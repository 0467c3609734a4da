//! The `[breakers]` table. The broker watches for what it names.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each ends an unattended turn that has gone wrong. 0 switches one off.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Breakers {
    /// The turn is ended after more tool calls than this. The default is 10000.
    pub tool_calls: Option<u64>,
    /// The turn is ended when the same call fails this many times running. The default is 10.
    pub repeated_failures: Option<u64>,
    /// The turn is ended when a call and its result recur this many times, with nothing new in
    /// between. The default is 30.
    pub stale_results: Option<u64>,
    /// The turn is ended when it uses more tokens than this in a minute, not counting cache reads.
    /// The default is 10000000.
    pub tokens_per_minute: Option<u64>,
    /// The turn is ended when the model refuses this many times running. The default is 5.
    pub refusals: Option<u64>,
    /// The turn is ended after more model calls than this, not counting those that the provider
    /// failed. The default is 5000.
    pub rounds: Option<u64>,
}

impl Breakers {
    const USUAL: Self = Self {
        tool_calls: Some(10_000),
        repeated_failures: Some(10),
        stale_results: Some(30),
        tokens_per_minute: Some(10_000_000),
        refusals: Some(5),
        rounds: Some(5000),
    };

    fn combine(self, other: Self, pick: fn(Option<u64>, Option<u64>) -> Option<u64>) -> Self {
        Self {
            tool_calls: pick(self.tool_calls, other.tool_calls),
            repeated_failures: pick(self.repeated_failures, other.repeated_failures),
            stale_results: pick(self.stale_results, other.stale_results),
            tokens_per_minute: pick(self.tokens_per_minute, other.tokens_per_minute),
            refusals: pick(self.refusals, other.refusals),
            rounds: pick(self.rounds, other.rounds),
        }
    }

    pub(super) fn stack(self, above: Self) -> Self {
        self.combine(above, |below, above| above.or(below))
    }

    pub fn or_usual(self) -> Self {
        Self::USUAL.stack(self)
    }

    pub(super) fn under(self, most: Self) -> Self {
        self.combine(most, |own, most| {
            [own, most]
                .into_iter()
                .flatten()
                .filter(|limit| *limit > 0)
                .min()
                .or(own)
        })
    }
}
