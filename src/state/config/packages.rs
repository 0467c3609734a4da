//! The settings that decide what a package may do, which are read strictly.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::choices::{CHOICES, Choice};
use super::{invalid, load, split, word};
use crate::error::Result;
use crate::state::State;

/// A value that isn't understood refuses every package, rather than fall to a default.
pub fn for_packages<T: DeserializeOwned>(state: &State) -> Result<T> {
    let config = load(state)?;
    for choice in CHOICES {
        if let Some((typed, meant)) = misspelling(&config, choice.key) {
            return Err(invalid(state, format!("there is no setting `{typed}`"))
                .fix(format!("did you mean `{meant}`?")));
        }
    }
    for Choice { key, words, .. } in CHOICES {
        let value = split(key)
            .into_iter()
            .fold(&config, |value, part| &value[part]);
        // The SDK obeys this level in the file, and won't set it.
        let is_lowest = key == "trust.minimum_trust_level" && value == "unverified";
        if !is_lowest && words.iter().all(|known| word(known) != *value) {
            return Err(invalid(
                state,
                format!("{key} must be one of: {}", words.join(", ")),
            ));
        }
    }
    serde_path_to_error::deserialize(config).map_err(|cause| invalid(state, cause))
}

/// A key that is a slip away from a part of `known`, and that part. Other keys may be a later
/// SDK's.
fn misspelling(config: &Value, known: &str) -> Option<(String, String)> {
    let mut table = config;
    let mut prefix = String::new();
    for part in split(known) {
        for key in table.as_object()?.keys() {
            if key != part && strsim::damerau_levenshtein(&key.trim().to_lowercase(), part) <= 1 {
                return Some((format!("{prefix}{key}"), format!("{prefix}{part}")));
            }
        }
        table = &table[part];
        prefix = format!("{prefix}{part}.");
    }
    None
}
