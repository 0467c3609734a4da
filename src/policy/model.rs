//! What a turn may ask of a model, and what it may spend.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::value::{FromText, NamedBy, ProviderName, Text, add};
use crate::error::{Error, Result};

/// The `[model]` table. Once layers are stacked, it is the turn's effective one too.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct ModelLayer {
    /// The turn may call these providers, through the broker. The default is the agent's provider,
    /// or none without an agent.
    #[serde(skip_serializing)]
    pub providers: Option<Vec<Text<ProviderName>>>,
    /// A request may name only these models, and `*` stands for any text. By default it may name
    /// any.
    pub models: Option<Vec<Text<NameGlob>>>,
    /// The model may be offered, and may call, only these tools; `*` stands for any text. By
    /// default any is allowed, and an empty list allows none.
    pub tools: Option<Vec<Text<NameGlob>>>,
    /// The provider may run these tools itself: `web_search`, `web_fetch`, `code_execution`, `mcp`,
    /// or its own name for one. By default it may run none.
    pub hosted_tools: Option<Vec<Text<NameGlob>>>,
    /// If `true`, the provider may fetch images and documents by URL. The default is `false`.
    pub url_inputs: Option<bool>,
    /// If `true`, a request may use or leave files and conversations in your account with the
    /// provider. The default is `false`.
    pub account_state: Option<bool>,
    /// One turn may spend at most this many US dollars. By default there is no cap.
    pub budget_usd: Option<Text<Dollars>>,
    /// All turns of a UTC day may spend at most this many US dollars together. By default there is
    /// no cap.
    pub daily_budget_usd: Option<Text<Dollars>>,
    /// All turns of a UTC month may spend at most this many US dollars together. By default there
    /// is no cap.
    pub monthly_budget_usd: Option<Text<Dollars>>,
    /// If `true`, a turn that passes a cap on spend gets a warning and goes on. The default is
    /// `false`.
    pub warn_only: Option<bool>,
    /// The turn may make at most this many model calls. By default there is no limit.
    pub max_calls: Option<u64>,
    /// A call waits if it would take the turn past this many tokens in a minute, which must be at
    /// least 1. By default there is no limit.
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
    pub(super) fn stack(mut self, above: Self) -> Self {
        if !above.last_named_providers().is_empty() {
            for Text(name) in self.providers.iter_mut().flatten() {
                if name.1 == NamedBy::User {
                    name.1 = NamedBy::LowerLayer;
                }
            }
        }
        Self {
            providers: add(self.providers, above.providers),
            models: above.models.or(self.models),
            tools: above.tools.or(self.tools),
            hosted_tools: add(self.hosted_tools, above.hosted_tools),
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
        // A cap of the ceiling's only warns if the ceiling says so; and then caps of the turn's
        // still hold.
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
        if most.url_inputs == Some(false) {
            self.url_inputs = None;
        }
        if most.account_state == Some(false) {
            self.account_state = None;
        }
        if most.warn_only == Some(false) {
            self.warn_only = None;
        }
        self.ceiling = Some(Box::new(most.clone()));
    }

    /// By the user, and not by an agent's file.
    pub(super) fn named_providers(&self) -> BTreeSet<String> {
        self.providers_where(|by| by != NamedBy::Agent)
    }

    /// Those of the topmost layer that names any.
    pub(super) fn last_named_providers(&self) -> BTreeSet<String> {
        self.providers_where(|by| by == NamedBy::User)
    }

    fn providers_where(&self, counts: fn(NamedBy) -> bool) -> BTreeSet<String> {
        let names = self.providers.iter().flatten();
        names
            .filter(|Text(name)| counts(name.1))
            .map(|Text(name)| name.0.clone())
            .collect()
    }

    fn all_pass(&self, list: fn(&Self) -> &Globs, names: &[&str]) -> bool {
        passes(list(self), names)
            && self
                .ceiling
                .as_ref()
                .is_none_or(|ceiling| passes(list(ceiling), names))
    }

    pub fn allows_model(&self, model: &str) -> bool {
        self.all_pass(|layer| &layer.models, &[model])
    }

    /// `id` is what a cloud is sent for it.
    pub fn allows_model_as(&self, model: &str, id: &str) -> bool {
        self.all_pass(|layer| &layer.models, &[model, id])
    }

    /// These rules, with the maker's name for each model that a list allows by its id at a cloud.
    pub fn with_makers_names(&self, maker: &str, id_of: &dyn Fn(&str) -> String) -> Self {
        let mut rules = self.clone();
        if let Some(ceiling) = &mut rules.ceiling {
            **ceiling = ceiling.with_makers_names(maker, id_of);
        }
        for model in super::Prices::models_of(maker).rev() {
            if !passes(&self.models, &[model]) && passes(&self.models, &[&id_of(model)]) {
                let name = Text(NameGlob(model.clone()));
                rules.models.get_or_insert_default().push(name);
            }
        }
        rules
    }

    /// A tool in a namespace may be listed with it or without.
    pub fn allows_tool(&self, namespace: Option<&str>, name: &str) -> bool {
        match namespace {
            Some(namespace) => self.all_pass(
                |layer| &layer.tools,
                &[name, &format!("{namespace}.{name}")],
            ),
            None => self.all_pass(|layer| &layer.tools, &[name]),
        }
    }

    pub fn lists_tools(&self) -> bool {
        self.tools.is_some()
            || self
                .ceiling
                .as_ref()
                .is_some_and(|ceiling| ceiling.tools.is_some())
    }

    pub fn allows_hosted(&self, kind: &str) -> bool {
        self.hosted_tools.is_some() && self.all_pass(|layer| &layer.hosted_tools, &[kind])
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
        matches_glob(&self.0, name)
    }
}

/// `*` stands for any text, and nothing else is special.
pub(super) fn matches_glob(glob: &str, name: &str) -> bool {
    let mut parts = glob.split('*');
    let Some(mut rest) = name.strip_prefix(parts.next().unwrap_or_default()) else {
        return false;
    };
    let Some(last) = parts.next_back() else {
        return rest.is_empty();
    };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            return false;
        };
        rest = after;
    }
    rest.ends_with(last)
}

impl FromText for NameGlob {
    fn from_text(text: &str) -> Result<Self> {
        let name = text.trim();
        if name.is_empty()
            || !name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "*._:/@+-".contains(letter))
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
