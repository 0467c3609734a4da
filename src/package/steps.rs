//! The steps of a sequential agent: their conditions, and how they get their arguments.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::names::parse_target;
use crate::json::Json;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Step {
    pub name: Option<String>,
    /// `slug` or `slug:tool`.
    pub tool: String,
    #[serde(default)]
    input_mapping: Map<String, Value>,
    when: Option<String>,
}

/// What `$input.KEY` and `$steps.NAME` refer to.
pub struct Scope<'a> {
    pub input: &'a Json,
    pub results: Json,
}

impl Scope<'_> {
    fn find(&self, reference: &str) -> Option<&Json> {
        match reference.split_once('.')? {
            ("$input", key) => self.input.find(key),
            ("$steps", name) => self.results.find(name),
            _ => None,
        }
    }
}

enum Test {
    IsNull(bool),
    Equals(Value, bool),
}

fn condition(text: &str) -> Option<(&str, Test)> {
    let (reference, rest) = text.trim().split_once(' ')?;
    let test = match rest.trim() {
        "is null" => Test::IsNull(true),
        "is not null" => Test::IsNull(false),
        comparison => {
            let (operator, word) = comparison
                .split_once(' ')
                .filter(|(operator, _)| ["==", "!="].contains(operator))?;
            let word = word.trim();
            let quoted = word
                .strip_prefix('\'')
                .and_then(|word| word.strip_suffix('\''));
            Test::Equals(
                serde_json::from_str(word).unwrap_or(quoted.unwrap_or(word).into()),
                operator == "==",
            )
        }
    };
    Some((reference, test))
}

impl Step {
    pub(super) fn check(&self) -> Result<(), String> {
        let mapped = self.input_mapping.values().filter_map(Value::as_str);
        let mut references: Vec<_> = mapped.filter(|text| text.starts_with('$')).collect();
        if let Some(when) = &self.when {
            let Some((reference, _)) = condition(when) else {
                return Err(format!(
                    "the condition `{when}` must be `$REF == VALUE`, `!=`, `is null` or `is not null`"
                ));
            };
            references.push(reference);
        }
        for reference in references {
            if !reference.starts_with("$input.") && !reference.starts_with("$steps.") {
                return Err(format!(
                    "`{reference}` must be `$input.KEY` or `$steps.NAME`"
                ));
            }
        }
        parse_target(&self.tool)?;
        Ok(())
    }

    pub fn is_due(&self, scope: &Scope<'_>) -> bool {
        let Some((reference, test)) = self.when.as_deref().and_then(condition) else {
            return self.when.is_none();
        };
        let found = scope.find(reference).map(Json::to_value);
        match test {
            Test::IsNull(wanted) => found.is_none_or(|found| found.is_null()) == wanted,
            Test::Equals(value, wanted) => found.is_some_and(|found| {
                (found == value || (found.is_number() && found.as_f64() == value.as_f64()))
                    == wanted
            }),
        }
    }

    pub fn arguments(&self, scope: &Scope<'_>) -> Result<Json, String> {
        let mut arguments = Vec::new();
        for (name, value) in &self.input_mapping {
            let argument = match value.as_str() {
                Some(reference) if reference.starts_with('$') => scope
                    .find(reference)
                    .ok_or(format!("{reference} has no value"))?
                    .clone(),
                _ => value.into(),
            };
            arguments.push((name.clone(), argument));
        }
        Ok(Json::Object(arguments))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_compare_and_an_absent_value_is_null_and_unequal_to_nothing() {
        let input = Json::parse(r#"{"n": 2, "s": "a b", "z": null}"#).unwrap();
        let scope = Scope {
            input: &input,
            results: Json::object([]),
        };
        for (when, is_due) in [
            ("$input.n == 2.0", true),
            ("$input.s == 'a b'", true),
            ("$input.s != a b", false),
            ("$input.z is not null", false),
            ("$steps.x is null", true),
            ("$steps.x != 1", false),
        ] {
            let step = Step {
                name: None,
                tool: "otter".into(),
                input_mapping: Map::new(),
                when: Some(when.into()),
            };
            assert_eq!(
                (step.check(), step.is_due(&scope)),
                (Ok(()), is_due),
                "{when}"
            );
        }
    }
}
