//! A turn's totals, as its receipt has them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::policy::usd;
use crate::state::ledger::Spent;

/// The `model` of a receipt. What is unknown is `None`, never 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub calls: Option<u64>,
    pub input_tokens: Option<u64>,
    pub cache_read_tokens: Option<u64>,
    pub cache_write_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cost_usd: Option<f64>,
    pub unmetered_calls: u64,
    pub stopped_by: Option<String>,
    pub withheld: BTreeSet<String>,
    pub warnings: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub at_clouds: BTreeSet<CloudCall>,
    /// Why a breaker tripped. It quotes tool calls, so it is shown and never stored.
    #[serde(skip)]
    pub explanation: Option<String>,
}

/// Where calls to a cloud went, which tells in what part of the world they were served.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CloudCall {
    pub provider: String,
    pub host: String,
    pub model: String,
}

impl Record {
    pub fn of(spent: &Spent, bounded: bool) -> Self {
        let tokens =
            |count| (spent.calls == 0 || spent.unmetered_calls < spent.calls).then_some(count);
        Self {
            calls: Some(spent.calls),
            input_tokens: tokens(spent.usage.input_tokens),
            cache_read_tokens: tokens(spent.usage.cache_read_tokens),
            cache_write_tokens: tokens(spent.usage.cache_write_tokens),
            output_tokens: tokens(spent.usage.output_tokens),
            cost_usd: (spent.unpriced_calls == 0 && (bounded || spent.unmetered_calls == 0))
                .then(|| usd(spent.nano_usd)),
            unmetered_calls: spent.unmetered_calls,
            ..Self::default()
        }
    }
}
