//! What a turn may ask of a model, and what it may spend.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::value::{FromText, ProviderName, Text};
use crate::error::{Error, Result};

/// The `[model]` table. Once layers are stacked, it is the turn's effective one too.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct ModelLayer {
    /// The providers that may be called, through the broker.
    #[serde(skip_serializing)]
    pub providers: Option<Vec<Text<ProviderName>>>,
    /// The models that may be named. `*` is any text. Absent means any.
    pub models: Option<Vec<Text<NameGlob>>>,
    /// The tools that the model may be offered and may call. Absent means any.
    pub tools: Option<Vec<Text<NameGlob>>>,
    /// The tools that the provider may run itself, such as `web_search`.
    pub hosted_tools: Option<Vec<Text<NameGlob>>>,
    /// Whether the provider may fetch images and documents by URL.
    pub url_inputs: Option<bool>,
    /// Whether a request may use or leave files and conversations in the account.
    pub account_state: Option<bool>,
    /// The cap for one turn.
    pub budget_usd: Option<Text<Dollars>>,
    /// The cap for all turns of a UTC day.
    pub daily_budget_usd: Option<Text<Dollars>>,
    /// The cap for all turns of a UTC month.
    pub monthly_budget_usd: Option<Text<Dollars>>,
    /// `true` warns at a cap, and goes on.
    pub warn_only: Option<bool>,
    /// The most model calls in one turn.
    pub max_calls: Option<u64>,
    /// Calls past this rate wait.
    pub tokens_per_minute: Option<std::num::NonZeroU64>,
    /// The ceiling's lists, which a name must pass too.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    ceiling: Option<Box<ModelLayer>>,
}

type Globs = Option<Vec<Text<NameGlob>>>;

fn passes(globs: &Globs, names: &[&str]) -> bool {
    globs.as_ref().is_none_or(|globs| {
        globs
            .iter()
            .any(|glob| names.iter().any(|name| glob.0.matches(name)))
    })
}

impl ModelLayer {
    pub(super) fn stack(self, above: Self) -> Self {
        Self {
            providers: super::layer::add(self.providers, above.providers),
            models: above.models.or(self.models),
            tools: above.tools.or(self.tools),
            hosted_tools: super::layer::add(self.hosted_tools, above.hosted_tools),
            url_inputs: above.url_inputs.or(self.url_inputs),
            account_state: above.account_state.or(self.account_state),
            budget_usd: above.budget_usd.or(self.budget_usd),
            daily_budget_usd: above.daily_budget_usd.or(self.daily_budget_usd),
            monthly_budget_usd: above.monthly_budget_usd.or(self.monthly_budget_usd),
            warn_only: above.warn_only.or(self.warn_only),
            max_calls: above.max_calls.or(self.max_calls),
            tokens_per_minute: above.tokens_per_minute.or(self.tokens_per_minute),
            ceiling: None,
        }
    }

    pub(super) fn hold_under(&mut self, most: &Self) {
        fn lower<T: Ord + Clone>(own: &mut Option<T>, most: &Option<T>) {
            *own = [own.clone(), most.clone()].into_iter().flatten().min();
        }
        // A cap of the ceiling's only warns if the ceiling says so; and then caps of the turn's still hold.
        if most.has_cap() {
            self.warn_only = Some(
                most.warn_only == Some(true) && (self.warn_only == Some(true) || !self.has_cap()),
            );
        }
        if most.warn_only != Some(true) || self.warn_only == Some(true) {
            lower(&mut self.budget_usd, &most.budget_usd);
            lower(&mut self.daily_budget_usd, &most.daily_budget_usd);
            lower(&mut self.monthly_budget_usd, &most.monthly_budget_usd);
        }
        lower(&mut self.max_calls, &most.max_calls);
        lower(&mut self.tokens_per_minute, &most.tokens_per_minute);
        for (own, most) in [
            (&mut self.url_inputs, most.url_inputs),
            (&mut self.account_state, most.account_state),
            (&mut self.warn_only, most.warn_only),
        ] {
            *own = own.filter(|_| most != Some(false));
        }
        self.ceiling = Some(Box::new(most.clone()));
    }

    fn all_pass(&self, list: fn(&Self) -> &Globs, names: &[&str]) -> bool {
        passes(list(self), names)
            && self
                .ceiling
                .as_ref()
                .is_none_or(|ceiling| passes(list(ceiling), names))
    }

    pub fn allows_model(&self, model: &str) -> bool {
        self.all_pass(|it| &it.models, &[model])
    }

    /// A tool in a namespace may be listed with it or without.
    pub fn allows_tool(&self, namespace: Option<&str>, name: &str) -> bool {
        self.all_pass(
            |it| &it.tools,
            &[
                name,
                &namespace.map_or(name.into(), |namespace| format!("{namespace}.{name}")),
            ],
        )
    }

    pub fn lists_tools(&self) -> bool {
        self.tools.is_some()
            || self
                .ceiling
                .as_ref()
                .is_some_and(|ceiling| ceiling.tools.is_some())
    }

    pub fn allows_hosted(&self, kind: &str) -> bool {
        self.hosted_tools.is_some() && self.all_pass(|it| &it.hosted_tools, &[kind])
    }

    pub fn has_cap(&self) -> bool {
        self.caps().iter().any(Option::is_some)
    }

    pub fn enforces_cap(&self) -> bool {
        self.has_cap() && self.warn_only != Some(true)
    }

    /// For the turn, the day and the month.
    pub fn caps(&self) -> [Option<super::Money>; 3] {
        [
            &self.budget_usd,
            &self.daily_budget_usd,
            &self.monthly_budget_usd,
        ]
        .map(|cap| cap.as_ref().map(|cap| cap.0.0))
    }

    /// The model for an agent: its usual one if that is allowed, else one that the list names, else
    /// the latest known one that it matches.
    pub fn choose_model(&self, usual: &str, provider: &str) -> String {
        let lists = self
            .models
            .iter()
            .chain(self.ceiling.iter().flat_map(|ceiling| &ceiling.models));
        let named = lists
            .flatten()
            .map(|glob| glob.0.0.as_str())
            .filter(|name| !name.contains('*'));
        let known = super::Prices::models_of(provider)
            .rev()
            .map(|model| model.as_str());
        [usual]
            .into_iter()
            .chain(named)
            .chain(known)
            .find(|model| self.allows_model(model))
            .unwrap_or(usual)
            .into()
    }
}

/// A name in which `*` is any text.
#[derive(Clone, Debug, Serialize)]
pub struct NameGlob(String);

impl NameGlob {
    fn matches(&self, name: &str) -> bool {
        let mut parts = self.0.split('*');
        let Some(mut rest) = name.strip_prefix(parts.next().unwrap_or_default()) else {
            return false;
        };
        let Some(last) = parts.next_back() else {
            return rest.is_empty();
        };
        parts.all(|part| {
            rest.split_once(part)
                .map(|(_, after)| rest = after)
                .is_some()
        }) && rest.ends_with(last)
    }
}

impl FromText for NameGlob {
    fn from_text(text: &str) -> Result<Self> {
        let name = text.trim();
        if name.is_empty()
            || !name
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || "*._:/@+-".contains(it))
        {
            return Err(Error::usage(
                format!("`{text}` is not the name of a model or a tool"),
                "list names one by one; `*` is the only wildcard",
            ));
        }
        Ok(Self(name.into()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Dollars(super::Money);

impl FromText for Dollars {
    const NUMERIC: bool = true;

    fn from_text(text: &str) -> Result<Self> {
        let usd = text
            .trim()
            .trim_start_matches('$')
            .parse()
            .ok()
            .filter(|usd| (0.0..=1e9).contains(usd));
        usd.map(|usd| Self(super::money(usd))).ok_or_else(|| {
            Error::usage(
                format!("`{text}` is not an amount"),
                "write US dollars with a point, such as `2.50`",
            )
        })
    }
}

impl Serialize for Dollars {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_f64(super::usd(self.0))
    }
}

/// Each ends an unattended turn that has gone wrong. 0 switches one off.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Breakers {
    /// The most tool calls.
    pub tool_calls: Option<u64>,
    /// The same failing call, this many times running.
    pub repeated_failures: Option<u64>,
    /// This many repeats of a call and its result, with nothing new in between.
    pub stale_results: Option<u64>,
    /// The most tokens in a minute, cache reads apart.
    pub tokens_per_minute: Option<u64>,
    /// This many refusals by the model running.
    pub refusals: Option<u64>,
    /// The most model rounds.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_any_text_and_nothing_else_is_special() {
        for (glob, name, matches) in [
            ("a", "a", true),
            ("a", "ab", false),
            ("a*", "a/b", true),
            ("*a*b", "xayb", true),
            ("a*a", "a", false),
            ("a.b", "axb", false),
        ] {
            assert_eq!(
                NameGlob(glob.into()).matches(name),
                matches,
                "{glob} {name}"
            );
        }
    }

    #[test]
    fn the_ceiling_bounds_lists_and_caps_and_cannot_be_made_to_only_warn() {
        let parse = |source| toml::from_str::<ModelLayer>(source).unwrap();
        let mut own = parse(
            "models = ['*']\nhosted_tools = ['*']\nurl_inputs = true\nbudget_usd = 9\nwarn_only = true",
        );
        own.hold_under(&parse(
            "models = ['claude-haiku-*']\ntools = []\nhosted_tools = []\nurl_inputs = false\nbudget_usd = 1",
        ));
        assert_eq!(
            own.choose_model("claude-opus-5-5", "anthropic"),
            "claude-haiku-5-5"
        );
        assert!(
            own.lists_tools()
                && !own.allows_tool(None, "Read")
                && !own.allows_hosted("mcp")
                && own.url_inputs.is_none()
        );
        assert!(own.enforces_cap() && own.caps()[0] == Some(1_000_000_000));
    }
}
