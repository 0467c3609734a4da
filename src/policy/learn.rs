//! Drafts the smallest policy that a turn would have needed, from its receipt.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Limits;
use super::network::{HTTPS, Host, Pattern};
use super::render::{as_layer, write_toml};

type Endpoints = BTreeSet<(Host, u16)>;

/// A draft that allows the hosts which the turn reached or was blocked from, and no others.
pub fn learn(receipt: &Value, chatter: &[String]) -> String {
    let egress = &receipt["egress"];
    let mut blocked = endpoints(&egress["denied"], |entry| entry["reason"] == "not_allowed");
    blocked.retain(|(host, _)| !chatter.iter().any(|name| name == host.as_str()));
    let used = &endpoints(&egress["allowed"], |_| true) | &blocked;

    let mut layer = as_layer(&receipt["grants"]);
    keep_only(&used, &mut layer);
    if receipt["model"]["calls"] == 0 && layer["agent"].is_null() {
        layer["model"] = Value::Null;
        layer["breakers"] = Value::Null;
    }
    if layer["workspace"]["dir"].is_string() {
        layer["workspace"]["dir"] = ".".into();
    }
    let limits =
        serde_json::from_value::<Limits>(receipt["grants"]["limits"].clone()).unwrap_or_default();
    let defaults = Limits::default().as_written();
    for ((name, value), (_, default)) in limits.as_written().into_iter().zip(defaults) {
        if value != default && value != "none" {
            layer["limits"][name] = value.into();
        }
    }

    let mut draft = String::new();
    for endpoint in &blocked {
        let grant = as_grant(endpoint);
        draft += &format!("# {grant} was blocked. The agent chose that name: check it.\n");
    }
    draft + &write_toml(layer)
}

fn endpoints(list: &Value, is_wanted: fn(&Value) -> bool) -> Endpoints {
    let mut found = Endpoints::new();
    for entry in list.as_array().into_iter().flatten() {
        if is_wanted(entry)
            && let Some(name) = entry["host"].as_str()
            && let Ok(host) = Host::parse(name)
        {
            let port = entry["port"].as_u64().and_then(|port| port.try_into().ok());
            found.insert((host, port.unwrap_or(HTTPS)));
        }
    }
    found
}

fn as_grant((host, port): &(Host, u16)) -> String {
    Pattern::exact(host.clone(), *port).as_grant()
}

/// Allows just these, and drops the rules, addresses and secrets that are for other hosts.
fn keep_only(used: &Endpoints, layer: &mut Value) {
    let is_used = |pattern: &str| {
        Pattern::parse(pattern)
            .is_ok_and(|pattern| used.iter().any(|(host, port)| pattern.matches(host, *port)))
    };
    let network = &mut layer["network"];
    network["allow"] = used.iter().map(as_grant).collect();
    network["ask"] = Value::Null;
    network["deny"] = Value::Null;
    if let Some(rules) = network["rule"].as_array_mut() {
        rules.retain(|rule| rule["host"].as_str().is_some_and(is_used));
    }
    if let Some(addresses) = network["resolve"].as_object_mut() {
        addresses.retain(|host, _| is_used(host));
    }
    if let Some(secrets) = layer["secrets"].as_object_mut() {
        for secret in secrets.values_mut() {
            if let Some(hosts) = secret["hosts"].as_array_mut() {
                hosts.retain(|host| host.as_str().is_some_and(is_used));
            }
        }
        secrets.retain(|_, secret| {
            secret["hosts"]
                .as_array()
                .is_some_and(|hosts| !hosts.is_empty())
        });
    }
}
