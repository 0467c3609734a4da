//! Changes one key of `config.json`.

use serde_json::Value;

use super::choices::{BOOLEAN, CHOICES};
use super::sections::{llm, parse_kubernetes, parse_llm};
use super::{DEFAULT_PROVIDER, invalid, load, path, slot, split, word};
use crate::error::{Code, Error, Result};
use crate::state::{State, files, now};
use crate::text;

const PROVIDER_FIELDS: [&str; 5] = [
    "base_url",
    "api_key_env",
    "requires_key",
    "default_model",
    "extra_fields",
];
/// The keys to suggest, besides the choices.
const OTHER_KEYS: [&str; 16] = [
    DEFAULT_PROVIDER,
    "llm.providers.NAME.base_url",
    "llm.providers.NAME.model_ids.MODEL",
    "llm.providers.NAME.price_factor",
    "llm.providers.NAME.machine_identity",
    "llm.prices.MODEL",
    "registry.url",
    "registry.public_key",
    "engine",
    "kubernetes.context",
    "kubernetes.namespace",
    "kubernetes.storage_class",
    "kubernetes.node_selector",
    "kubernetes.tolerations",
    "kubernetes.reserve_disk",
    "kubernetes.wait_seconds",
];
const PRICE_FIX: &str = r#"give USD per million tokens, as in: config set llm.prices.MODEL '{"input": 3, "output": 15}'"#;

pub fn set(state: &State, key: &str, typed: &str) -> Result<()> {
    let value = parse_value(state, key, typed.trim())?;
    match put(state, &split(key), value) {
        Err(error) if key.starts_with("llm.prices") => Err(error.fix(PRICE_FIX)),
        stored => stored,
    }
}

fn parse_value(state: &State, key: &str, typed: &str) -> Result<Value> {
    if let Some(choice) = CHOICES.iter().find(|choice| choice.key == key) {
        return one_of(key, typed, choice.words);
    }
    if key == DEFAULT_PROVIDER {
        let providers = llm(state)?.providers;
        let names: Vec<_> = providers
            .iter()
            .map(|provider| provider.name.as_str())
            .collect();
        return one_of(key, typed, &names);
    }
    let parts = split(key);
    if let [
        "llm",
        "providers",
        name,
        "machine_identity" | "model_ids" | "price_factor",
        ..,
    ] = parts[..]
    {
        llm(state)?.providers.named(name)?;
    }
    match parts.as_slice() {
        ["llm", "providers", _, "requires_key" | "machine_identity"] => one_of(key, typed, BOOLEAN),
        ["llm", "providers", _, "model_ids", _] => Ok(typed.into()),
        ["llm", "providers", _, "price_factor"] => match serde_json::from_str(typed) {
            Ok(factor @ Value::Number(_)) => Ok(factor),
            _ => Err(refusal(format!("`{typed}` is not a number")).fix("write one such as 1.1")),
        },
        ["llm", "providers", _, field] if PROVIDER_FIELDS.contains(field) => Ok(typed.into()),
        ["registry", "url" | "public_key"] | ["engine"] => Ok(typed.into()),
        ["kubernetes", "context" | "namespace" | "storage_class"] => Ok(typed.into()),
        [
            "kubernetes",
            "node_selector" | "tolerations" | "reserve_disk" | "wait_seconds",
        ] => serde_json::from_str(typed).map_err(|cause| {
            refusal(format!("`{typed}` is not JSON: {cause}")).fix("write it as in a pod's spec")
        }),
        ["llm", "prices", ..] => serde_json::from_str(typed)
            .map_err(|_| refusal(format!("`{typed}` is not a price")).fix(PRICE_FIX)),
        _ => {
            let known = CHOICES.iter().map(|choice| choice.key).chain(OTHER_KEYS);
            Err(refusal(format!("`{key}` is not a key that can be set"))
                .fix(text::suggest(key, known)))
        }
    }
}

fn one_of(key: &str, typed: &str, words: &[&str]) -> Result<Value> {
    let lower = typed.to_lowercase();
    if !words.contains(&lower.as_str()) {
        let fix = format!("use one of: {}", words.join(", "));
        return Err(refusal(format!("{key} can't be `{typed}`")).fix(fix));
    }
    Ok(word(&lower))
}

fn refusal(cause: String) -> Error {
    Error::new(Code::ConfigInvalid, cause)
}

/// A null removes the key.
pub fn put(state: &State, parts: &[&str], value: Value) -> Result<()> {
    let _lock = state.lock("config")?;
    let mut config = load(state)?;
    let (last, above) = parts.split_last().unwrap_or((&"", &[]));
    let is_removal = value.is_null();
    let Some(place) = slot(&mut config, parts) else {
        let cause = format!("{} is not inside an object", parts.join("."));
        return Err(invalid(state, cause));
    };
    *place = value;
    if is_removal && let Some(Value::Object(table)) = slot(&mut config, above) {
        table.shift_remove(*last);
    }
    parse_llm(&config).map_err(refusal)?;
    parse_kubernetes(&config).map_err(refusal)?;
    config["updated_at"] = now().into();
    if config["created_at"].is_null() {
        config["created_at"] = config["updated_at"].clone();
    }
    files::write_json(&path(state), &config)
}
