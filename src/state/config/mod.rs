//! `config.json`, shared with the Python SDK. Keys that we don't know are kept.
//!
//! The file is the user's, and is trusted once it parses. Start reading at [`load`]. `choices.rs`
//! has the defaults, `sections.rs` and `packages.rs` read parts of the file, and `edit.rs` changes
//! it.

mod choices;
mod edit;
mod packages;
#[cfg(feature = "packages")]
mod remote;
mod sections;

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{State, files};
use crate::error::{Error, Result};
use crate::json::Json;
use choices::CHOICES;
pub use edit::{put, set};
pub use packages::for_packages;
#[cfg(feature = "packages")]
pub use remote::{RemoteServer, put_remote_server, remote_servers};
#[cfg(feature = "kubernetes")]
pub use sections::Kubernetes;
pub use sections::{Llm, engine, kubernetes, llm};

const DEFAULT_PROVIDER: &str = "llm.default_provider";

const PRICE_FIELDS: [&str; 5] = ["input", "output", "cache_read", "cache_write", "max_output"];

fn path(state: &State) -> PathBuf {
    state.root().join("config.json")
}

fn invalid(state: &State, cause: impl std::fmt::Display) -> Error {
    files::damaged(&path(state), cause)
}

/// With the defaults filled in.
pub fn load(state: &State) -> Result<Value> {
    let text = files::read_text(&path(state))?.unwrap_or("{}".into());
    let config = Json::parse(&text)
        .map_err(|cause| invalid(state, cause))?
        .to_value();
    if config
        .get("version")
        .is_some_and(|version| ![json!(null), json!("1"), json!(1)].contains(version))
    {
        return Err(files::too_new(&path(state)));
    }
    with_defaults(config).map_err(|cause| invalid(state, cause))
}

pub fn with_defaults(mut config: Value) -> Result<Value, String> {
    let defaults = CHOICES.iter().map(|choice| (choice.key, choice.default));
    for (key, default) in defaults.chain([("version", "1"), (DEFAULT_PROVIDER, "openai")]) {
        let slot = slot(&mut config, &split(key))
            .ok_or_else(|| format!("{key} is not inside an object"))?;
        if slot.is_null() || slot.is_string() {
            *slot = word(&slot.as_str().unwrap_or(default).trim().to_lowercase());
        }
    }
    Ok(config)
}

/// A model's name may have dots, so the parts of its key are found from both ends.
pub fn split(key: &str) -> Vec<&str> {
    if key.starts_with("llm.providers.") && key.contains(".model_ids.") {
        return key.splitn(5, '.').collect();
    }
    let Some(rest) = key.strip_prefix("llm.prices.") else {
        return key.split('.').collect();
    };
    match rest
        .rsplit_once('.')
        .filter(|(_, field)| PRICE_FIELDS.contains(field))
    {
        Some((model, field)) => vec!["llm", "prices", model, field],
        None => vec!["llm", "prices", rest],
    }
}

/// The place of a key, made if need be. `None` if something on the way is not an object.
fn slot<'a>(config: &'a mut Value, parts: &[&str]) -> Option<&'a mut Value> {
    let mut value = config;
    for part in parts {
        if !value.is_null() && !value.is_object() {
            return None;
        }
        value = &mut value[*part];
    }
    Some(value)
}

fn word(text: &str) -> Value {
    text.parse::<bool>()
        .map_or_else(|_| text.into(), Value::Bool)
}
