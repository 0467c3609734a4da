//! Policy files. An error gives the line, and never quotes it: a secret may have been pasted there.

use serde_json::Value;

use super::value::FIX_MARK;
use super::{Agent, Layer};
use crate::error::{Code, Error, Result};
use crate::text;

const VERSION: i64 = 1;
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/named_policies.rs"));

pub fn built_in_names() -> impl Iterator<Item = &'static str> {
    BUILT_IN
        .iter()
        .filter_map(|(file, _)| file.strip_suffix(".toml"))
}

pub fn built_in(name: &str) -> Option<&'static str> {
    BUILT_IN
        .iter()
        .find(|(file, _)| file.strip_suffix(".toml") == Some(name))
        .map(|(_, source)| *source)
}

pub fn schema() -> Value {
    let generator = schemars::generate::SchemaSettings::draft2020_12()
        .with(|settings| settings.inline_subschemas = true);
    generator
        .into_generator()
        .into_root_schema_for::<Layer>()
        .to_value()
}

/// `origin` names the file in errors.
pub fn parse(source: &str, origin: &str) -> Result<Layer> {
    let mut layer: Layer = parse_toml(source, origin)?;
    layer.fold_packages();
    let invalid = |error: Error| Error {
        code: Code::PolicyInvalid,
        message: format!("{origin}: {error}"),
        ..error
    };
    if let Some(environment) = &layer.environment {
        environment.check().map_err(invalid)?;
    }
    Ok(layer)
}

impl Agent {
    /// Reads an agent's file of the user's own.
    pub fn parse(name: &str, source: &str, origin: &str) -> Result<Self> {
        parse_toml::<Self>(source, origin)?.checked(name, origin)
    }
}

pub(super) fn parse_toml<T: serde::de::DeserializeOwned>(source: &str, origin: &str) -> Result<T> {
    // A later format may have keys that we don't know, and its version is the better explanation.
    let version = source
        .parse::<toml::Table>()
        .ok()
        .and_then(|table| table.get("version")?.as_integer());
    if let Some(version) = version
        && version != VERSION
    {
        return Err(Error::new(
            Code::PolicyInvalid,
            format!("{origin} is in policy format {version}, and this agentnode reads {VERSION}"),
        )
        .fix(format!("upgrade agentnode, or write `version = {VERSION}`")));
    }
    toml::from_str(source).map_err(|error| {
        let before = source
            .get(..error.span().map_or(0, |span| span.start))
            .unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let column = before
            .chars()
            .rev()
            .take_while(|letter| *letter != '\n')
            .count()
            + 1;
        let (cause, fix) = explain(
            error.message(),
            source.lines().nth(line - 1).unwrap_or_default(),
        );
        Error::new(
            Code::PolicyInvalid,
            format!("{origin}, line {line}, column {column}: {cause}"),
        )
        .fix(fix)
    })
}

fn explain(message: &str, line: &str) -> (String, String) {
    if let Some((cause, fix)) = message.rsplit_once(FIX_MARK) {
        return (cause.into(), fix.into());
    }
    if let Some((key, expected)) = message
        .strip_prefix("unknown field `")
        .and_then(|rest| rest.split_once("`, expected"))
    {
        let fix = match table_of(&schema(), &key.to_lowercase(), "") {
            Some(table) if !expected.contains(&format!("`{}`", key.to_lowercase())) => {
                format!("`{key}` belongs {table}")
            }
            _ => text::suggest(key, expected.split('`').skip(1).step_by(2)),
        };
        return (format!("unknown key `{key}`"), fix);
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return (format!("the key {key} is missing"), "add it".into());
    }
    if let Some((_, expected)) = message
        .strip_prefix("invalid ")
        .and_then(|rest| rest.rsplit_once(", expected "))
    {
        let expected = match expected {
            "a sequence" if line.trim_start().starts_with('[') => {
                "a list of tables, each headed with double brackets"
            }
            "a sequence" => "a list, as in [\"a\", \"b\"]",
            "a map" => "a table",
            "u32" => "a whole number, without quotes",
            other => other,
        };
        return (
            "this value has the wrong type".into(),
            format!("write {expected}"),
        );
    }
    let fix = if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones"
    } else if line.contains('\r') {
        "save it with LF or CRLF line endings"
    } else if line.contains('\u{a0}') {
        "replace the no-break spaces with plain ones"
    } else {
        "a policy is TOML, with text in quotes; `agentnode policy show coding` prints one"
    };
    (message.trim().replace('\n', "; "), fix.into())
}

/// Where in a policy `key` is valid.
fn table_of(schema: &Value, key: &str, path: &str) -> Option<String> {
    let properties = schema["properties"].as_object()?;
    if properties.contains_key(key) {
        return Some(if path.is_empty() {
            "at the top, before any table".into()
        } else {
            format!("under [{path}]")
        });
    }
    properties.iter().find_map(|(name, inner)| {
        let path = format!("{path}.{name}");
        let path = path.trim_start_matches('.');
        table_of(inner, key, path)
            .or_else(|| table_of(&inner["items"], key, &format!("[{path}]")))
            .or_else(|| table_of(&inner["additionalProperties"], key, &format!("{path}.NAME")))
    })
}
