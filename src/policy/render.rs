//! Writes policies back as TOML.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::network::Grant;
use super::{Layer, Policy};

/// A file that grants what `policy` does.
pub fn to_toml(policy: &Policy) -> String {
    write_toml(whole_layer(policy))
}

/// What a session keeps: without what is chosen for each turn, unless `asked` set it.
pub fn to_lasting_toml(policy: &Policy, asked: &Layer) -> String {
    let mut layer = whole_layer(policy);
    if asked.limits.timeout.is_none() {
        layer["limits"]["timeout"] = Value::Null;
    }
    // Then it is the ceiling's, which may be lower by the next turn.
    if asked.workspace.history.is_none() {
        layer["workspace"]["history"] = Value::Null;
    }
    layer["breakers"] = json!(asked.breakers);
    layer["workspace"]["outputs"] = Value::Null;
    // The hosts alone would not point a package manager at its mirror.
    if let Some(allow) = layer["network"]["allow"].as_array_mut() {
        for grant in asked.network.allow.iter().flatten() {
            if let Grant::Preset(name) = &grant.0 {
                allow.push(format!("@{name}").into());
            }
        }
    }
    write_toml(layer)
}

/// What a session's later turn may change. Each is a key, or a table of them.
const CHANGEABLE: [&str; 13] = [
    "record",
    "network.allow",
    "network.ask",
    "network.deny",
    "network.resolve",
    "network.publish",
    "model.models",
    "model.budget_usd",
    "limits.timeout",
    "limits.memory",
    "limits.cpus",
    "limits.pids",
    "limits.disk",
];

/// A key at which two policies differ.
pub struct Difference {
    pub key: String,
    pub before: Value,
    pub after: Value,
}

impl Difference {
    pub fn is_changeable(&self) -> bool {
        let is_under = |known: &str| {
            self.key
                .strip_prefix(known)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        CHANGEABLE.into_iter().any(is_under)
    }
}

/// In what a session keeps of them.
pub fn lasting_differences(before: &Policy, after: &Policy) -> Vec<Difference> {
    differences(&lasting_grants(before), &lasting_grants(after), "")
}

fn lasting_grants(policy: &Policy) -> Value {
    let lasting = to_lasting_toml(policy, &Layer::default()).parse::<toml::Table>();
    let mut layer = json!(lasting.unwrap_or_default());
    layer["workspace"]["history"] = json!(policy.copying.history.unwrap_or_default());
    layer["limits"]["timeout"] = whole_layer(policy)["limits"]["timeout"].take();
    // Where the command starts grants nothing.
    layer["workspace"]["workdir"] = Value::Null;
    layer
}

fn differences(before: &Value, after: &Value, path: &str) -> Vec<Difference> {
    let keys: BTreeSet<_> = [before, after]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|table| table.keys())
        .collect();
    if keys.is_empty() && before != after {
        return vec![Difference {
            key: path.trim_start_matches('.').into(),
            before: before.clone(),
            after: after.clone(),
        }];
    }
    keys.into_iter()
        .flat_map(|key| differences(&before[key], &after[key], &format!("{path}.{key}")))
        .collect()
}

/// A trigger's file. `head` has its prompt, and when it runs.
pub fn trigger_toml(head: Value, policy: &Policy, asked: &Layer) -> String {
    let policy: toml::Table = to_lasting_toml(policy, asked).parse().unwrap_or_default();
    let policy =
        toml::to_string_pretty(&toml::Table::from_iter([("policy".into(), policy.into())]));
    format!(
        "version = 1\n{}\n{}",
        write_toml(head),
        policy.unwrap_or_default()
    )
}

fn whole_layer(policy: &Policy) -> Value {
    let mut layer = as_layer(&json!(policy));
    for (name, value) in policy.limits.as_written() {
        layer["limits"][name] = value.into();
    }
    if let Some(setup) = &policy.setup {
        layer["setup"] = setup.as_written();
    }
    if let Some(environment) = &policy.environment {
        layer["environment"] = environment.as_written();
    }
    for (name, service) in &policy.services {
        layer["services"][name] = service.as_written();
    }
    layer
}

/// The same file, with these added to its `allow`.
pub fn with_more_allowed(source: &str, grants: &[Value]) -> String {
    let mut layer = json!(source.parse::<toml::Table>().unwrap_or_default());
    let mut allow = layer["network"]["allow"]
        .as_array()
        .cloned()
        .unwrap_or_default();
    allow.extend_from_slice(grants);
    layer["network"]["allow"] = allow.into();
    write_toml(layer)
}

/// A receipt has no command and no value, so this has no setup, environment, service or variable.
pub fn toml_of_grants(grants: &Value) -> String {
    let mut layer = as_layer(grants);
    layer["env"] = Value::Null;
    layer["workspace"]["outputs"] = Value::Null;
    write_toml(layer)
}

/// Rearranges a receipt's `grants` into the keys of a policy file.
pub(super) fn as_layer(grants: &Value) -> Value {
    let network = &grants["network"];
    let dir = &grants["workspace"];
    let mut model =
        serde_json::Map::from_iter([("providers".to_owned(), grants["providers"].clone())]);
    model.extend(
        grants["model"]
            .as_object()
            .cloned()
            .into_iter()
            .flatten()
            .filter(|(key, _)| key != "ceiling"),
    );
    let shared = grants["share"].as_array().into_iter().flatten();
    let share: Value = shared
        .filter_map(|part| Some((part.as_str()?, "host")))
        .collect();
    json!({
        "version": 1,
        "agent": grants["agent"],
        "image": grants["image"],
        "runtime": grants["runtime"],
        "env": grants["env"],
        "record": grants["record"],
        "workspace": {
            "dir": dir,
            "enabled": (dir.is_null() && !grants["agent"].is_null()).then_some(false),
            "read_only": grants["read_only"].as_bool().filter(|read_only| *read_only),
            "include": grants["include"],
            "exclude": grants["exclude"],
            "files": grants["files"],
            "outputs": grants["outputs"],
            "refs": grants["refs"],
            "history": grants["history"],
            "workdir": grants["workdir"],
        },
        "share": share,
        "limits": {"waive": grants["waive"]},
        "model": model,
        "breakers": grants["breakers"],
        "network": {"allow": network["allow"], "ask": network["ask"], "deny": network["deny"], "resolve": network["resolve"], "publish": network["publish"], "rule": network["rules"]},
        "secrets": grants["secrets"],
        "connectors": grants["connectors"],
        "hand_offs": grants["hand_offs"],
    })
}

pub fn write_toml(mut layer: Value) -> String {
    // In a rule or a secret an empty list means something, so only the outer levels are pruned.
    let agent_lost_provider = !layer["agent"].is_null() && layer["model"]["providers"] == json!([]);
    let empty_filters: Vec<_> = ["models", "tools"]
        .into_iter()
        .filter(|key| layer["model"][key] == json!([]))
        .collect();
    let build_reaches_nothing = layer["environment"]["allow"] == json!([]);
    prune(&mut layer, 2);
    if build_reaches_nothing {
        layer["environment"]["allow"] = json!([]);
    }
    for key in empty_filters
        .into_iter()
        .chain(agent_lost_provider.then_some("providers"))
    {
        layer["model"][key] = json!([]);
    }
    toml::to_string_pretty(&layer).unwrap_or_default()
}

fn prune(value: &mut Value, depth: u8) {
    if let (Value::Object(table), 1..) = (value, depth) {
        for inner in table.values_mut() {
            prune(inner, depth - 1);
        }
        table.retain(|_, inner| !(inner.is_null() || *inner == json!([]) || *inner == json!({})));
    }
}
