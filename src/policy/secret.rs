//! Secrets that a turn may use without holding them. No error here quotes its input.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::network::{Host, Pattern};
use super::value::{FromText, Text, VariableName};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `hosts`, and `from` if need be; never the secret itself"
)]
pub struct Secret {
    /// The value comes from here: `env:NAME` is a variable of yours, and `store:NAME` is an entry
    /// of the key store. The default is your variable of the secret's name, or else the key store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Text<Source>>,
    /// The secret is sent only to these hosts, and the key is required. A host without a port means
    /// every allowed port.
    pub hosts: Vec<Text<SecretHost>>,
}

impl Secret {
    /// Each option is `NAME=HOST[,HOST]`. The hosts of a name that is given twice add up.
    pub fn parse_options(options: &[String]) -> Result<Option<BTreeMap<Text<VariableName>, Self>>> {
        let mut secrets = BTreeMap::new();
        for option in options {
            let (name, hosts) = option.split_once('=').ok_or_else(|| {
                Error::usage(
                    "a secret needs its hosts",
                    "write `--secret NAME=HOST[,HOST]`",
                )
            })?;
            let secret = secrets.entry(Text::parse(name)?).or_insert(Self {
                from: None,
                hosts: Vec::new(),
            });
            secret.hosts.extend(
                hosts
                    .split(',')
                    .map(Text::parse)
                    .collect::<Result<Vec<_>>>()?,
            );
        }
        Ok(Some(secrets).filter(|secrets| !secrets.is_empty()))
    }

    pub fn is_for(&self, host: &Host, port: u16) -> bool {
        self.hosts
            .iter()
            .any(|pattern| pattern.0.0.grants(host, port))
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.hosts.iter().map(|pattern| &pattern.0.0)
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        self.from == other.from
            && other
                .patterns()
                .all(|theirs| self.patterns().any(|ours| ours.covers(theirs)))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct SecretHost(Pattern);

impl FromText for SecretHost {
    fn from_text(text: &str) -> Result<Self> {
        // A token given in a host's place would pass for a name, and be written into the receipt.
        let looks_like_a_name = text.contains('.') || text.trim().starts_with("localhost");
        match Pattern::parse(text).and_then(Pattern::narrow) {
            Ok(pattern) if looks_like_a_name => Ok(Self(pattern)),
            _ => Err(Error::usage(
                "a secret's host is not a valid name with a dot in it, or covers a public suffix",
                "give host names, as in `api.github.com` or `*.example.com`; the value comes from a variable or the key store",
            )),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Env(String),
    Store(String),
}

impl FromText for Source {
    fn from_text(text: &str) -> Result<Self> {
        let source = text.split_once(':').and_then(|(kind, name)| {
            match kind.trim().to_ascii_lowercase().as_str() {
                "env" => VariableName::from_text(name)
                    .ok()
                    .map(|name| Self::Env(name.0)),
                "store" => super::Name::parse(name.trim())
                    .ok()
                    .map(|name| Self::Store(name.as_str().to_ascii_lowercase())),
                _ => None,
            }
        });
        source.ok_or_else(|| {
            Error::usage(
                "`from` must say where the secret is kept",
                "write `env:NAME` or `store:NAME`; never the secret itself",
            )
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Env(name) => write!(formatter, "env:{name}"),
            Self::Store(name) => write!(formatter, "store:{name}"),
        }
    }
}

super::serialize_as_text!(Source);
