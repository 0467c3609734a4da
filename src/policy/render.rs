//! Writes policies back as TOML: the effective one, and the smallest that a turn would have needed.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::network::{Grant, Host, Pattern};
use super::{Layer, Limits, Policy};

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
    (layer["breakers"], layer["workspace"]["outputs"]) = (json!(asked.breakers), Value::Null);
    // The hosts alone would not point a package manager at its mirror.
    let presets = asked.network.allow.iter().flatten().filter_map(|grant| {
        if let Grant::Preset(name) = &grant.0 {
            Some(name)
        } else {
            None
        }
    });
    layer["network"]["allow"]
        .as_array_mut()
        .into_iter()
        .for_each(|allow| allow.extend(presets.clone().map(|name| format!("@{name}").into())));
    write_toml(layer)
}

/// The keys, of those that a session keeps, at which two policies differ.
pub fn lasting_differences(one: &Policy, other: &Policy) -> Vec<String> {
    let [one, other] = [one, other]
        .map(|policy| to_lasting_toml(policy, &Layer::default()).parse::<toml::Table>());
    differences(
        &json!(one.unwrap_or_default()),
        &json!(other.unwrap_or_default()),
        "",
    )
}

fn differences(one: &Value, other: &Value, path: &str) -> Vec<String> {
    let keys: BTreeSet<_> = [one, other]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|it| it.keys())
        .collect();
    if keys.is_empty() {
        return (one != other)
            .then(|| path.trim_start_matches('.').into())
            .into_iter()
            .collect();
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
    policy
        .limits
        .as_written()
        .into_iter()
        .for_each(|(name, value)| layer["limits"][name] = value.into());
    if let Some(setup) = &policy.setup {
        layer["setup"] = json!({"run": setup.run, "files": setup.files, "allow": setup.allow, "path": setup.path});
    }
    layer
}

/// Rearranges a receipt's `grants` into the keys of a policy file.
fn as_layer(grants: &Value) -> Value {
    let (network, dir) = (&grants["network"], &grants["workspace"]);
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
        },
        "share": grants["share"].as_array().into_iter().flatten().filter_map(|part| Some((part.as_str()?, "host"))).collect::<Value>(),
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
        table.values_mut().for_each(|inner| prune(inner, depth - 1));
        table.retain(|_, inner| !(inner.is_null() || *inner == json!([]) || *inner == json!({})));
    }
}

/// A draft that allows the hosts which the turn reached or was blocked from, and no others.
pub fn learn(receipt: &Value, chatter: &[String]) -> String {
    let endpoints = |list: &str, wanted: fn(&Value) -> bool| -> BTreeSet<(Host, u16)> {
        let entries = receipt["egress"][list]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|entry| wanted(entry));
        let port = |entry: &Value| {
            entry["port"]
                .as_u64()
                .and_then(|port| port.try_into().ok())
                .unwrap_or(443)
        };
        entries
            .filter_map(|entry| Some((Host::parse(entry["host"].as_str()?).ok()?, port(entry))))
            .collect()
    };
    let mut blocked = endpoints("denied", |entry| entry["reason"] == "not_allowed");
    blocked.retain(|(host, _)| !chatter.iter().any(|name| name == host.as_str()));
    let used: BTreeSet<_> = [endpoints("allowed", |_| true), blocked.clone()]
        .into_iter()
        .flatten()
        .collect();
    let written = |(host, port): &(Host, u16)| Pattern::exact(host.clone(), *port).as_grant();
    let is_used = |pattern: &Value| {
        let pattern = pattern.as_str().and_then(|text| Pattern::parse(text).ok());
        pattern.is_some_and(|pattern| used.iter().any(|(host, port)| pattern.matches(host, *port)))
    };

    let mut layer = as_layer(&receipt["grants"]);
    layer["network"]["allow"] = used.iter().map(written).collect();
    (layer["network"]["ask"], layer["network"]["deny"]) = (Value::Null, Value::Null);
    layer["network"]["rule"]
        .as_array_mut()
        .into_iter()
        .for_each(|rules| rules.retain(|rule| is_used(&rule["host"])));
    layer["network"]["resolve"]
        .as_object_mut()
        .into_iter()
        .for_each(|pins| pins.retain(|host, _| is_used(&json!(host))));
    layer["secrets"]
        .as_object_mut()
        .into_iter()
        .for_each(|secrets| {
            secrets.retain(|_, secret| {
                secret["hosts"].as_array_mut().is_some_and(|hosts| {
                    hosts.retain(is_used);
                    !hosts.is_empty()
                })
            });
        });
    if receipt["model"]["calls"] == 0 && layer["agent"].is_null() {
        (layer["model"], layer["breakers"]) = (Value::Null, Value::Null);
    }
    if layer["workspace"]["dir"].is_string() {
        layer["workspace"]["dir"] = ".".into();
    }
    let limits =
        serde_json::from_value::<Limits>(receipt["grants"]["limits"].clone()).unwrap_or_default();
    let unusual = limits
        .as_written()
        .into_iter()
        .filter(|limit| !Limits::default().as_written().contains(limit) && limit.1 != "none");
    unusual.for_each(|(name, value)| layer["limits"][name] = value.into());

    let warnings: String = blocked
        .iter()
        .map(|host| {
            format!(
                "# {} was blocked. The agent chose that name: check it.\n",
                written(host)
            )
        })
        .collect();
    warnings + &write_toml(layer)
}
