//! What tokens cost: `policies/prices.toml`, and the user's overrides.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{Provider, split_date};

/// In billionths of a dollar, so that sums are exact.
pub type Money = u64;

pub fn money(usd: f64) -> Money {
    (usd * 1e9).round() as Money
}

pub fn usd(money: Money) -> f64 {
    money as f64 / 1e9
}

/// `input` excludes cached tokens, and `output` includes reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
    /// The part of the cache writes that is kept for an hour or more.
    #[serde(skip)]
    pub long_cache_write_tokens: u64,
}

impl Usage {
    pub fn all_input(&self) -> u64 {
        self.input_tokens
            .saturating_add(self.cache_read_tokens)
            .saturating_add(self.cache_write_tokens)
    }

    /// What counts against a rate. An agent reads its whole history from the cache in every round.
    pub fn fresh(&self) -> u64 {
        self.input_tokens
            .saturating_add(self.cache_write_tokens)
            .saturating_add(self.output_tokens)
    }

    pub fn add(&mut self, other: &Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.cache_read_tokens = self
            .cache_read_tokens
            .saturating_add(other.cache_read_tokens);
        self.cache_write_tokens = self
            .cache_write_tokens
            .saturating_add(other.cache_write_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.long_cache_write_tokens = self
            .long_cache_write_tokens
            .saturating_add(other.long_cache_write_tokens);
    }
}

/// For a tier that the table has no factor for. One that isn't listed here either costs the usual
/// price.
const TIER_FACTORS: [(&str, f64); 3] = [("priority", 2.0), ("fast", 2.0), ("ultrafast", 6.0)];
const REGIONAL_FACTOR: f64 = 1.1;

/// How a call was served, which scales its price.
#[derive(Clone, Debug, Default)]
pub struct Service {
    /// In the provider's word, such as `priority`.
    pub tier: String,
    pub is_regional: bool,
}

impl Service {
    /// Whether this value of `inference_geo` names one.
    pub fn is_region(geo: &str) -> bool {
        !matches!(geo, "" | "global" | "not_available")
    }
}

/// In USD per million tokens. A cache price that is missing is the input's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    cache_write_long: Option<f64>,
    pub max_input: Option<u64>,
    pub max_output: Option<u64>,
    long: Option<Box<Price>>,
    #[serde(default)]
    above: u64,
    /// What each service tier multiplies the prices by.
    #[serde(default)]
    tiers: BTreeMap<String, f64>,
}

impl Price {
    pub fn is_valid(&self) -> bool {
        let rates = [
            Some(self.input),
            Some(self.output),
            self.cache_read,
            self.cache_write,
            self.cache_write_long,
        ];
        rates
            .into_iter()
            .flatten()
            .chain(self.tiers.values().copied())
            .all(|rate| (0.0..=1e9).contains(&rate))
            && self.long.as_deref().is_none_or(Self::is_valid)
    }

    pub fn for_service(&self, service: &Service) -> Self {
        self.times(self.factor(service))
    }

    /// To reserve by: a discount is not counted on.
    pub fn at_least_for(&self, service: &Service) -> Self {
        let usual_tier = Service {
            tier: String::new(),
            ..service.clone()
        };
        self.times(self.factor(service).max(self.factor(&usual_tier)))
    }

    fn factor(&self, service: &Service) -> f64 {
        let usual = TIER_FACTORS
            .iter()
            .find(|(tier, _)| *tier == service.tier)
            .map_or(1.0, |(_, factor)| *factor);
        let tier = self.tiers.get(&service.tier).copied().unwrap_or(usual);
        if service.is_regional {
            tier * REGIONAL_FACTOR
        } else {
            tier
        }
    }

    fn times(&self, factor: f64) -> Self {
        Self {
            input: self.input * factor,
            output: self.output * factor,
            cache_read: self.cache_read.map(|rate| rate * factor),
            cache_write: self.cache_write.map(|rate| rate * factor),
            cache_write_long: self.cache_write_long.map(|rate| rate * factor),
            long: self.long.as_ref().map(|long| Box::new(long.times(factor))),
            ..self.clone()
        }
    }

    fn at(&self, input_tokens: u64) -> &Self {
        self.long
            .as_deref()
            .filter(|long| input_tokens > long.above)
            .unwrap_or(self)
    }

    pub fn cost(&self, usage: &Usage) -> Money {
        let price = self.at(usage.all_input());
        let write = price.cache_write.unwrap_or(price.input);
        let long_writes = usage.long_cache_write_tokens.min(usage.cache_write_tokens);
        let parts = [
            (usage.input_tokens, price.input),
            (
                usage.cache_read_tokens,
                price.cache_read.unwrap_or(price.input),
            ),
            (usage.cache_write_tokens - long_writes, write),
            (long_writes, price.cache_write_long.unwrap_or(write)),
            (usage.output_tokens, price.output),
        ];
        money(
            parts
                .iter()
                .map(|(tokens, rate)| *tokens as f64 * rate)
                .sum::<f64>()
                / 1e6,
        )
    }

    /// The most that so much input can cost, and then each token of output.
    pub fn worst_case(&self, input_tokens: u64, long_cache: bool) -> (Money, Money) {
        let price = self.at(input_tokens);
        let rates = [
            price.cache_read,
            price.cache_write,
            if long_cache {
                price.cache_write_long
            } else {
                None
            },
        ];
        let dearest = rates.into_iter().flatten().fold(price.input, f64::max);
        (
            (input_tokens as f64 * dearest * 1e3).ceil() as Money,
            (price.output * 1e3).ceil() as Money,
        )
    }
}

static BUILT_IN: LazyLock<BTreeMap<String, BTreeMap<String, Price>>> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/prices.toml")).expect("built in, and tested")
});

/// The user's overrides, by model, in front of the table.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Prices(pub BTreeMap<String, Price>);

impl Prices {
    pub fn of(&self, provider: &Provider, model: &str) -> Option<Price> {
        self.marked_up(provider, model, 1.0)
    }

    /// `factor` is what a cloud usually adds to the maker's price. The user's own prices are final.
    pub fn marked_up(&self, provider: &Provider, model: &str, factor: f64) -> Option<Price> {
        let name = provider.makers_name(model);
        if let Some(own) = self.0.get(model).or(self.0.get(&name)) {
            return Some(own.clone());
        }
        match listed(provider, &name) {
            Some(price) => Some(price.times(provider.price_factor.unwrap_or(factor))),
            None => provider.local.then(Price::default),
        }
    }

    /// Those that an agent can run on. Sorted, so that later versions of a model come later.
    pub fn models_of(provider: &str) -> impl DoubleEndedIterator<Item = &'static String> {
        let all = BUILT_IN.get(provider).into_iter().flat_map(BTreeMap::keys);
        all.filter(|model| !model.contains("embed"))
    }
}

fn listed(provider: &Provider, model: &str) -> Option<&'static Price> {
    let in_table = |table: &str, model: &str| BUILT_IN.get(table)?.get(model);
    if provider.cloud.is_none() {
        return in_table(&provider.name, model.trim_start_matches("models/"));
    }
    let undated = split_date(model).map_or(model, |(name, _)| name);
    provider
        .dialects()
        .find_map(|dialect| in_table(dialect.maker(), model).or(in_table(dialect.maker(), undated)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_models_of_each_agent_and_provider_have_a_price() {
        let providers = crate::policy::Providers::default();
        let is_priced = |provider, model| {
            Prices::default()
                .of(providers.named(provider).unwrap(), model)
                .is_some()
        };
        for provider in providers.iter() {
            assert!(
                is_priced(&provider.name, &provider.default_model),
                "{}",
                provider.default_model
            );
        }
        let files =
            std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/policies/agents")).unwrap();
        let agents: Vec<toml::Table> = files
            .map(|file| {
                std::fs::read_to_string(file.unwrap().path())
                    .unwrap()
                    .parse()
                    .unwrap()
            })
            .collect();
        assert!(agents.len() >= 3);
        for agent in &agents {
            assert!(
                is_priced(
                    agent["provider"].as_str().unwrap(),
                    agent["model"].as_str().unwrap()
                ),
                "{agent}"
            );
        }
        // What the pinned Claude Code and Codex choose when they are left to it.
        for model in ["claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5"] {
            assert!(is_priced("anthropic", model), "{model}");
        }
        assert!(is_priced("openai", "gpt-6.3-astra"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(40))]

        #[test]
        fn no_split_of_the_input_costs_more_than_the_worst_case(parts in [0..200_000u64, 0..200_000, 0..200_000, 0..9000], slack in 0..90_000u64) {
            let [input_tokens, cache_read_tokens, cache_write_tokens, output_tokens] = parts;
            let usage = Usage { input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, long_cache_write_tokens: cache_write_tokens };
            for (model, price) in BUILT_IN.values().flatten() {
                let (input, each) = price.worst_case(usage.all_input() + slack, true);
                prop_assert!(price.is_valid() && price.cost(&usage) <= input + each * output_tokens, "{}", model);
            }
        }
    }
}
