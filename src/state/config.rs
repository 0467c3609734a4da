//! `config.json`, shared with the Python SDK. Keys that we don't know are kept.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{State, files};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::policy::{Prices, ProviderSettings, Providers};
use crate::text;

const VERDICTS: &[&str] = &["allow", "prompt", "deny"];
const BOOLEAN: &[&str] = &["true", "false"];
/// Each key that takes one of a few words, its default, and those words.
const CHOICES: [(&str, &str, &[&str]); 19] = [
    ("auto_upgrade_policy", "safe", &["safe", "off"]),
    ("install_confirmation", "auto", &["auto", "prompt"]),
    (
        "trust.minimum_trust_level",
        "verified",
        &["verified", "trusted", "curated"],
    ),
    ("permissions.network", "prompt", VERDICTS),
    ("permissions.filesystem", "prompt", VERDICTS),
    (
        "permissions.code_execution",
        "sandboxed",
        &["sandboxed", "prompt", "deny"],
    ),
    ("credentials.require_before_auto_install", "true", BOOLEAN),
    (
        "risk_policies.external_write_capable",
        "log",
        &["allow", "log", "prompt", "deny"],
    ),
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
    (
        "sandbox.host_trust_policy",
        "curated_only",
        &["default", "curated_only", "none"],
    ),
];
const DEFAULT_PROVIDER: &str = "llm.default_provider";
const PROVIDER_FIELDS: [&str; 5] = [
    "base_url",
    "api_key_env",
    "requires_key",
    "default_model",
    "extra_fields",
];
const PRICE_FIELDS: [&str; 5] = ["input", "output", "cache_read", "cache_write", "max_output"];

/// The part of the file that the broker reads.
#[derive(Clone, Default)]
pub struct Llm {
    pub providers: Providers,
    pub prices: Prices,
    pub default_provider: String,
}

/// Where and how pods are made.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub storage_class: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<serde_json::Map<String, Value>>,
    /// A pod asks for all of its disk, for a cluster that lowers each limit to its request.
    pub reserve_disk: bool,
    /// For a node, or for room in the quota.
    pub wait_seconds: Option<std::num::NonZeroU16>,
}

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
    let defaults = CHOICES.iter().map(|(key, default, _)| (*key, *default));
    for (key, default) in defaults.chain([("version", "1"), (DEFAULT_PROVIDER, "openai")]) {
        let slot = slot(&mut config, &split(key))
            .ok_or_else(|| format!("{key} is not inside an object"))?;
        if slot.is_null() || slot.is_string() {
            *slot = word(&slot.as_str().unwrap_or(default).trim().to_lowercase());
        }
    }
    Ok(config)
}

/// A value that isn't understood refuses every package, rather than fall to a default.
pub fn for_packages<T: DeserializeOwned>(state: &State) -> Result<T> {
    let config = load(state)?;
    if let Some((typed, meant)) = CHOICES
        .iter()
        .find_map(|(key, ..)| misspelling(&config, key))
    {
        return Err(invalid(state, format!("there is no setting `{typed}`"))
            .fix(format!("did you mean `{meant}`?")));
    }
    for (key, _, words) in CHOICES {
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

/// A key that is a slip away from a part of `known`, and that part. Other keys may be a later SDK's.
fn misspelling(config: &Value, known: &str) -> Option<(String, String)> {
    let parts = split(known);
    (0..parts.len()).find_map(|depth| {
        let table = parts[..depth]
            .iter()
            .fold(config, |value, part| &value[part])
            .as_object()?;
        let is_near = |key: &&String| {
            *key != parts[depth]
                && strsim::damerau_levenshtein(&key.trim().to_lowercase(), parts[depth]) <= 1
        };
        Some((
            [&parts[..depth], &[table.keys().find(is_near)?.as_str()]]
                .concat()
                .join("."),
            parts[..=depth].join("."),
        ))
    })
}

pub fn llm(state: &State) -> Result<Llm> {
    parse_llm(&load(state)?).map_err(|cause| invalid(state, cause))
}

pub fn engine(state: &State) -> Result<Option<String>> {
    Option::deserialize(&load(state)?["engine"])
        .map_err(|cause| invalid(state, format!("engine: {cause}")))
}

pub fn kubernetes(state: &State) -> Result<Kubernetes> {
    parse_kubernetes(&load(state)?).map_err(|cause| invalid(state, cause))
}

fn parse_kubernetes(config: &Value) -> Result<Kubernetes, String> {
    let settings = serde_path_to_error::deserialize::<_, Option<_>>(&config["kubernetes"]);
    settings
        .map(Option::unwrap_or_default)
        .map_err(|cause| format!("kubernetes.{cause}"))
}

fn parse_llm(config: &Value) -> Result<Llm, String> {
    let providers =
        Option::<BTreeMap<String, ProviderSettings>>::deserialize(&config["llm"]["providers"]);
    let providers = providers
        .map_err(|_| "llm.providers has a value of the wrong type")?
        .unwrap_or_default();
    let prices = Option::<Prices>::deserialize(&config["llm"]["prices"])
        .map_err(|cause| format!("llm.prices: {cause}"))?
        .unwrap_or_default();
    let default_provider = config["llm"]["default_provider"]
        .as_str()
        .unwrap_or_default()
        .into();
    match prices.0.iter().find(|(_, price)| !price.is_valid()) {
        Some((model, _)) => Err(format!("a price of {model} is negative")),
        None => Ok(Llm {
            providers: Providers::with(&providers),
            prices,
            default_provider,
        }),
    }
}

/// A model's name may have dots, so the parts of its key are found from both ends.
pub fn split(key: &str) -> Vec<&str> {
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

fn slot<'a>(config: &'a mut Value, parts: &[&str]) -> Option<&'a mut Value> {
    parts.iter().try_fold(config, |value, part| {
        (value.is_null() || value.is_object()).then(|| &mut value[*part])
    })
}

fn word(text: &str) -> Value {
    text.parse::<bool>()
        .map_or_else(|_| text.into(), Value::Bool)
}

pub fn set(state: &State, key: &str, typed: &str) -> Result<()> {
    let (parts, typed) = (split(key), typed.trim());
    let refuse = |cause: String, fix: String| Error::new(Code::ConfigInvalid, cause).fix(fix);
    let one_of = |words: &[&str]| match typed.to_lowercase() {
        lower if words.contains(&lower.as_str()) => Ok(word(&lower)),
        _ => Err(refuse(
            format!("{key} can't be `{typed}`"),
            format!("use one of: {}", words.join(", ")),
        )),
    };
    let price_fix = || {
        r#"give USD per million tokens, as in: config set llm.prices.MODEL '{"input": 3, "output": 15}'"#.to_owned()
    };
    let value = match (
        CHOICES.iter().find(|(known, ..)| *known == key),
        parts.as_slice(),
    ) {
        (Some((_, _, words)), _) => one_of(words)?,
        _ if key == DEFAULT_PROVIDER => one_of(
            &llm(state)?
                .providers
                .iter()
                .map(|provider| provider.name.as_str())
                .collect::<Vec<_>>(),
        )?,
        (_, ["llm", "providers", _, "requires_key"]) => one_of(BOOLEAN)?,
        (_, ["llm", "providers", _, field]) if PROVIDER_FIELDS.contains(field) => typed.into(),
        (_, ["registry", "url" | "public_key"] | ["engine"]) => typed.into(),
        (_, ["kubernetes", "context" | "namespace" | "storage_class"]) => typed.into(),
        (
            _,
            [
                "kubernetes",
                "node_selector" | "tolerations" | "reserve_disk" | "wait_seconds",
            ],
        ) => serde_json::from_str(typed).map_err(|cause| {
            refuse(
                format!("`{typed}` is not JSON: {cause}"),
                "write it as in a pod's spec".into(),
            )
        })?,
        (_, ["llm", "prices", ..]) => serde_json::from_str(typed)
            .map_err(|_| refuse(format!("`{typed}` is not a price"), price_fix()))?,
        _ => {
            let known = CHOICES.iter().map(|(key, ..)| *key).chain([
                DEFAULT_PROVIDER,
                "llm.providers.NAME.base_url",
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
            ]);
            return Err(refuse(
                format!("`{key}` is not a key that can be set"),
                text::suggest(key, known),
            ));
        }
    };
    put(state, &parts, value).map_err(|error| {
        if key.starts_with("llm.prices") {
            error.fix(price_fix())
        } else {
            error
        }
    })
}

/// A null removes the key.
pub fn put(state: &State, parts: &[&str], value: Value) -> Result<()> {
    let _lock = state.lock("config")?;
    let mut config = load(state)?;
    let (last, above) = parts.split_last().unwrap_or((&"", &[]));
    let misplaced = || {
        invalid(
            state,
            format!("{} is not inside an object", parts.join(".")),
        )
    };
    let is_removal = value.is_null();
    *slot(&mut config, parts).ok_or_else(misplaced)? = value;
    if let Some(table) = slot(&mut config, above)
        .and_then(Value::as_object_mut)
        .filter(|_| is_removal)
    {
        table.shift_remove(*last);
    }
    parse_llm(&config)
        .and(parse_kubernetes(&config))
        .map_err(|cause| Error::new(Code::ConfigInvalid, cause))?;
    config["updated_at"] = super::now().into();
    if config["created_at"].is_null() {
        config["created_at"] = config["updated_at"].clone();
    }
    files::write_json(&path(state), &config)
}
