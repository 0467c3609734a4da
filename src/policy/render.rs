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

/// The keys, of those that are settled when a session is made, at which two policies differ.
pub fn lasting_differences(one: &Policy, other: &Policy) -> Vec<String> {
    differences(&fixed_grants(one), &fixed_grants(other), "")
}

fn fixed_grants(policy: &Policy) -> Value {
    let lasting = to_lasting_toml(policy, &Layer::default()).parse::<toml::Table>();
    let mut layer = json!(lasting.unwrap_or_default());
    layer["workspace"]["history"] = json!(policy.copying.history.unwrap_or_default());
    // Where the command starts grants nothing.
    layer["workspace"]["workdir"] = Value::Null;
    layer
}

fn differences(one: &Value, other: &Value, path: &str) -> Vec<String> {
    let keys: BTreeSet<_> = [one, other]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|table| table.keys())
        .collect();
    if keys.is_empty() && one != other {
        return vec![path.trim_start_matches('.').into()];
    }
    keys.into_iter()
        .flat_map(|key| differences(&one[key], &other[key], &format!("{path}.{key}")))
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
        layer["setup"] = json!({"run": setup.run, "files": setup.files, "allow": setup.allow, "path": setup.path});
    }
    layer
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
        "network": {"allow": network["allow"], "ask": network["ask"], "deny": network["deny"], "resolve": network["resolve"], "rule": network["rules"]},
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
    prune(&mut layer, 2);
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
