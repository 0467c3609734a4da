//! Answers questions about policies: which there are, what one allows, and what a turn needed.

use serde::Serialize;
use serde_json::Value;

use super::receipts;
use crate::error::{Error, Result};
use crate::policy::network::{self, Denial, HTTPS, Host, Names, Pattern};
use crate::policy::{self, Policy};
use crate::state::{State, agents, files, policies};

#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    pub built_in: bool,
    pub description: Option<String>,
    /// Why it can't be loaded.
    pub error: Option<String>,
}

/// The built-in policies, and then the user's.
pub fn list(state: &State) -> Vec<Listed> {
    let describe = |name: String, built_in| {
        let (description, error) = match policies::load(state, &name) {
            Ok(layer) => (layer.description, None),
            Err(error) => (None, Some(error.message)),
        };
        Listed {
            name,
            built_in,
            description,
            error,
        }
    };
    let built_in = policy::built_in_names().map(|name| describe(name.into(), true));
    let own = policies::profile_names(state).into_iter();
    built_in
        .chain(own.map(|name| describe(name, false)))
        .collect()
}

/// A connection, and perhaps a request on it.
pub struct Target {
    host: Host,
    port: u16,
    request: Option<network::Request>,
}

impl Target {
    pub fn parse(text: &str, method: &str) -> Result<Self> {
        let unclear = || {
            Error::usage(
                "there is no one host and port in that",
                "write `HOST[:PORT]`, or a URL that starts with http:// or https://",
            )
        };
        let Some((_, rest)) = text.split_once("://") else {
            return match Pattern::parse(text)? {
                Pattern {
                    names: Names::Exact(host),
                    port,
                } => Ok(Self {
                    host,
                    port: port.unwrap_or(HTTPS),
                    request: None,
                }),
                _ => Err(unclear()),
            };
        };
        let url = url::Url::parse(text).map_err(|_| unclear())?;
        // As typed: the URL parser would resolve dot segments that a program may well send as they
        // are.
        let path = rest
            .split(['?', '#'])
            .next()
            .and_then(|rest| rest.find('/').map(|start| &rest[start..]))
            .unwrap_or("/");
        let method = method.trim().to_ascii_uppercase();
        let mut request = network::Request::new(&method, path, url.query().unwrap_or_default());
        request.opens_websocket = matches!(url.scheme(), "ws" | "wss");
        Ok(Self {
            host: Host::parse(url.host_str().ok_or_else(unclear)?)?,
            port: url.port_or_known_default().ok_or_else(unclear)?,
            request: Some(request),
        })
    }
}

#[derive(Serialize)]
pub struct Explanation {
    pub host: Host,
    pub port: u16,
    pub allowed: bool,
    /// It is allowed only if the user says yes.
    pub asks: bool,
    pub granted_by: Option<String>,
    pub reason: Option<Denial>,
    pub fix: Option<String>,
    pub notes: Vec<String>,
}

pub fn explain(policy: &Policy, target: Target) -> Explanation {
    let verdict = grant_for(policy, &target);
    let would_ask = policy.network.needs_approval(&target.host, target.port);
    let reason = verdict.as_ref().err().copied();
    let (granted_by, notes) = verdict.ok().unzip();
    Explanation {
        allowed: reason.is_none() && !would_ask,
        asks: reason.is_none() && would_ask,
        granted_by,
        reason,
        fix: reason.and_then(|denial| denial.remedy(target.host.as_str(), Some(target.port))),
        notes: notes.unwrap_or_default(),
        host: target.host,
        port: target.port,
    }
}

/// The grant that lets `target` through, and the conditions that come with it.
fn grant_for(policy: &Policy, target: &Target) -> Result<(String, Vec<String>), Denial> {
    let network = policy.network.if_approved();
    let permit = network.connect(&target.host, target.port)?;
    let mut notes = vec![match network.declared_addresses(&permit).first() {
        Some(address) => format!("it is dialled at {address}"),
        None if network.mirrors.contains(&target.host) => {
            "as your package mirror, it may be at a private address".into()
        }
        None => "it must resolve to a public address".into(),
    }];
    if let Some(request) = &target.request {
        if network.request(&permit, request)?.apply() {
            notes.push("a push is held to its rule's branches, and may delete none".into());
        }
    } else if network.has_rules(&permit) {
        notes.push("only requests that match its rules pass; give a URL to try one".into());
    }
    for (name, secret) in &policy.secrets {
        if secret.is_for(&target.host, target.port) {
            notes.push(format!("the secret {name} is attached, over HTTPS alone"));
        }
    }
    Ok((permit.granted_by().as_grant(), notes))
}

/// The text of the smallest policy for the hosts in a turn's receipt.
pub fn learn(state: &State, turn: &str) -> Result<String> {
    let (text, path) = receipts::read(state, turn)?;
    let receipt: Value = files::parse_versioned(&text, &path, 1)?;
    if !receipt["egress"].is_object() {
        return Err(files::damaged(&path, "it is no receipt"));
    }
    // The agent's file may be gone since, and then nothing is left out.
    let agent = receipt["grants"]["agent"]
        .as_str()
        .and_then(|name| agents::named(state, name).ok());
    let chatter = agent.map(|agent| agent.chatter).unwrap_or_default();
    Ok(policy::learn(&receipt, &chatter))
}
