//! `config.json`, shared with the Python SDK. Keys that we don't know are kept.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{State, files};
use crate::error::{Code, Error, Result};
use crate::policy::{Prices, ProviderSettings, Providers};
use crate::text;

const VERDICTS: &[&str] = &["allow", "prompt", "deny"];
const BOOLEAN: &[&str] = &["true", "false"];
/// Each key that takes one of a few words, its default, and those words.
const CHOICES: [(&str, &str, &[&str]); 19] = [
    ("auto_upgrade_policy", "safe", &["safe", "off"]),
    ("install_confirmation", "auto", &["auto", "prompt"]),
    ("trust.minimum_trust_level", "verified", &["verified", "trusted", "curated"]),
    ("permissions.network", "prompt", VERDICTS),
    ("permissions.filesystem", "prompt", VERDICTS),
    ("permissions.code_execution", "sandboxed", &["sandboxed", "prompt", "deny"]),
    ("credentials.require_before_auto_install", "true", BOOLEAN),
    ("risk_policies.external_write_capable", "log", &["allow", "log", "prompt", "deny"]),
    ("guard.delete", "prompt", VERDICTS),
    ("guard.write_external", "prompt", VERDICTS),
    ("guard.execute", "prompt", VERDICTS),
    ("guard.credential_use", "prompt", VERDICTS),
    ("guard.network_egress", "allow", VERDICTS),
    ("guard.write_local", "allow", VERDICTS),
    ("guard.read", "allow", VERDICTS),
    ("guard.compute", "allow", VERDICTS),
    ("guard.unknown", "prompt", VERDICTS),
    ("agent_sandbox.enabled", "true", BOOLEAN),
    ("sandbox.host_trust_policy", "curated_only", &["default", "curated_only", "none"]),
];
const DEFAULT_PROVIDER: &str = "llm.default_provider";
const PROVIDER_FIELDS: [&str; 4] = ["base_url", "api_key_env", "requires_key", "default_model"];
const PRICE_FIELDS: [&str; 5] = ["input", "output", "cache_read", "cache_write", "max_output"];

/// The part of the file that the broker reads.
#[derive(Clone, Default)]
pub struct Llm {
    pub providers: Providers,
    pub prices: Prices,
}

fn path(state: &State) -> PathBuf {
    state.root().join("config.json")
}

fn invalid(state: &State, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::ConfigInvalid, format!("`{}` is not valid: {cause}", path(state).display()))
        .fix("correct it, or move it away")
}

/// With the defaults filled in.
pub fn load(state: &State) -> Result<Value> {
    let text = files::read_text(&path(state))?.unwrap_or("{}".into());
    let mut config = Value::Object(serde_json::from_str(&text).map_err(|cause| invalid(state, cause))?);
    if ![json!(null), json!("1"), json!(1)].contains(&config["version"]) {
        return Err(invalid(state, "it is in a later format").fix("upgrade agentnode"));
    }
    let defaults = CHOICES
        .iter()
        .map(|(key, default, _)| (*key, *default))
        .chain([("version", "1"), (DEFAULT_PROVIDER, "openai")]);
    for (key, default) in defaults {
        let slot =
            slot(&mut config, &split(key)).ok_or_else(|| invalid(state, format!("{key} is not inside an object")))?;
        if slot.is_null() {
            *slot = word(default);
        }
    }
    Ok(config)
}

pub fn llm(state: &State) -> Result<Llm> {
    parse_llm(&load(state)?).map_err(|cause| invalid(state, cause))
}

fn parse_llm(config: &Value) -> Result<Llm, String> {
    let providers = Option::<BTreeMap<String, ProviderSettings>>::deserialize(&config["llm"]["providers"]);
    let providers = providers.map_err(|_| "llm.providers has a value of the wrong type")?.unwrap_or_default();
    let prices = Option::<Prices>::deserialize(&config["llm"]["prices"])
        .map_err(|cause| format!("llm.prices: {cause}"))?
        .unwrap_or_default();
    match prices.0.iter().find(|(_, price)| !price.is_valid()) {
        Some((model, _)) => Err(format!("a price of {model} is negative")),
        None => Ok(Llm { providers: Providers::with(&providers), prices }),
    }
}

/// A model's name may have dots, so the parts of its key are found from both ends.
pub fn split(key: &str) -> Vec<&str> {
    let Some(rest) = key.strip_prefix("llm.prices.") else { return key.split('.').collect() };
    match rest.rsplit_once('.').filter(|(_, field)| PRICE_FIELDS.contains(field)) {
        Some((model, field)) => vec!["llm", "prices", model, field],
        None => vec!["llm", "prices", rest],
    }
}

fn slot<'a>(config: &'a mut Value, parts: &[&str]) -> Option<&'a mut Value> {
    parts.iter().try_fold(config, |value, part| (value.is_null() || value.is_object()).then(|| &mut value[*part]))
}

fn word(text: &str) -> Value {
    text.parse::<bool>().map_or_else(|_| text.into(), Value::Bool)
}

pub fn set(state: &State, key: &str, typed: &str) -> Result<()> {
    let _lock = state.lock("config")?;
    let (mut config, parts, typed) = (load(state)?, split(key), typed.trim());
    let refuse = |cause: String, fix: String| Error::new(Code::ConfigInvalid, cause).fix(fix);
    let one_of = |words: &[&str]| match typed.to_lowercase() {
        lower if words.contains(&lower.as_str()) => Ok(word(&lower)),
        _ => Err(refuse(format!("{key} can't be `{typed}`"), format!("use one of: {}", words.join(", ")))),
    };
    let price_fix =
        || r#"give USD per million tokens, as in: config set llm.prices.MODEL '{"input": 3, "output": 15}'"#.to_owned();
    let value = match (CHOICES.iter().find(|(known, ..)| *known == key), parts.as_slice()) {
        (Some((_, _, words)), _) => one_of(words)?,
        _ if key == DEFAULT_PROVIDER => {
            one_of(&llm(state)?.providers.iter().map(|provider| provider.name.as_str()).collect::<Vec<_>>())?
        }
        (_, ["llm", "providers", _, "requires_key"]) => one_of(BOOLEAN)?,
        (_, ["llm", "providers", _, field]) if PROVIDER_FIELDS.contains(field) => typed.into(),
        (_, ["llm", "prices", ..]) => {
            serde_json::from_str(typed).map_err(|_| refuse(format!("`{typed}` is not a price"), price_fix()))?
        }
        _ => {
            let known = CHOICES.iter().map(|(key, ..)| *key).chain([
                DEFAULT_PROVIDER,
                "llm.providers.NAME.base_url",
                "llm.prices.MODEL",
            ]);
            return Err(refuse(format!("`{key}` is not a key that can be set"), text::suggest(key, known)));
        }
    };
    *slot(&mut config, &parts).ok_or_else(|| invalid(state, format!("{key} is not inside an object")))? = value;
    parse_llm(&config).map_err(|cause| refuse(cause, price_fix()))?;
    config["updated_at"] = super::now().into();
    if config["created_at"].is_null() {
        config["created_at"] = config["updated_at"].clone();
    }
    files::write_json(&path(state), &config)
}
