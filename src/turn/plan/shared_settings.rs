//! The user's own settings of an agent, without the keys that aren't shared or may hold a token.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value};

use crate::policy::{Part, SettingsFile};
use crate::state::files;

const MAX_SETTINGS: u64 = 64 << 20;
/// Where an MCP server's entry holds its tokens.
const SERVER_SECRETS: [&str; 6] = [
    "env",
    "headers",
    "http_headers",
    "bearer_token",
    "oauth",
    "auth",
];
const TOKEN_WORDS: [&str; 5] = ["token", "key", "secret", "password", "authorization"];

type Table = Map<String, Value>;

/// The file's text, with the agent's `own` settings on top. `None` if there is nothing to share. The
/// error never quotes the file.
pub fn merged(
    home: &Path,
    file: &SettingsFile,
    parts: &BTreeSet<Part>,
    own: Option<&String>,
    notices: &mut Vec<String>,
) -> Result<Option<String>, String> {
    if parts.is_disjoint(&[Part::Settings, Part::Hooks, Part::Mcp].into()) {
        return Ok(None);
    }
    let text = files::read_text_within(&home.join(&file.path), MAX_SETTINGS)
        .map_err(|error| error.message)?;
    let Some(text) = text else { return Ok(None) };
    let is_toml = file.path.ends_with(".toml");
    let Some(mut settings) = parse(&text, is_toml) else {
        return Err(format!(
            "it is not valid {}",
            if is_toml { "TOML" } else { "JSON" }
        ));
    };
    settings.retain(|key, _| file.part_of(key).is_some_and(|part| parts.contains(&part)));
    for (key, value) in &mut settings {
        if file.part_of(key) == Some(Part::Mcp)
            && let Value::Object(servers) = value
        {
            remove_tokens(servers, notices);
        }
    }
    if settings.is_empty() {
        return Ok(None);
    }
    let mut own = own.and_then(|own| parse(own, is_toml)).unwrap_or_default();
    for key in &file.joined {
        if let (Some(Value::String(users)), Some(Value::String(ours))) =
            (settings.get(key), own.get_mut(key))
        {
            *ours = format!("{users}\n\n{ours}");
        }
    }
    overlay(&mut settings, own);
    if is_toml {
        Ok(toml::to_string(&settings).ok())
    } else {
        Ok(serde_json::to_string_pretty(&settings).ok())
    }
}

fn parse(text: &str, is_toml: bool) -> Option<Table> {
    if is_toml {
        toml::from_str(text).ok()
    } else {
        serde_json::from_str(text).ok()
    }
}

fn remove_tokens(servers: &mut Table, notices: &mut Vec<String>) {
    for (name, mut server) in std::mem::take(servers) {
        if has_token_in_words(&server) {
            notices.push(format!(
                "the MCP server {name} is not shared, as its URL or arguments may hold a token"
            ));
            continue;
        }
        for key in SERVER_SECRETS {
            if let Value::Object(entry) = &mut server
                && let Some(removed) = entry.shift_remove(key)
                && removed != Value::Object(Table::new())
            {
                notices.push(format!(
                    "the MCP server {name} is shared without its `{key}`, which may hold a token"
                ));
            }
        }
        servers.insert(name, server);
    }
}

fn has_token_in_words(server: &Value) -> bool {
    let arguments = server["args"].as_array().into_iter().flatten();
    arguments
        .chain([&server["url"]])
        .filter_map(Value::as_str)
        .any(may_hold_token)
}

fn may_hold_token(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    let after_scheme = word.split_once("://").map_or("", |(_, rest)| rest);
    let has_login = after_scheme
        .split('/')
        .next()
        .is_some_and(|authority| authority.contains('@'));
    let is_setting =
        word.starts_with('-') || (word.contains(['=', ':']) && after_scheme.is_empty());
    let names_token = TOKEN_WORDS.iter().any(|part| word.contains(part));
    after_scheme.contains('?') || has_login || (is_setting && names_token)
}

fn overlay(below: &mut Table, above: Table) {
    for (key, value) in above {
        match (below.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(table)) => overlay(inner, table),
            (_, value) => {
                below.insert(key, value);
            }
        }
    }
}
