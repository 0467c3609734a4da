//! The entries of `allow`, `ask` and `deny`, as the user writes them.

use super::host::{HTTP, HTTPS, Host};
use super::pattern::{Names, Pattern, split_port};
use crate::error::{Error, Result};
use crate::policy::{FromText, Preset};
use crate::text;

/// An entry of `allow`.
#[derive(Clone, Debug)]
pub enum Grant {
    Hosts(Vec<Pattern>),
    Preset(String),
}

fn preset(name: &str) -> Result<Grant> {
    let name = name.to_ascii_lowercase();
    if Preset::all().contains_key(&name) {
        return Ok(Grant::Preset(name));
    }
    let known: Vec<_> = Preset::all()
        .keys()
        .map(String::as_str)
        .chain(["public"])
        .map(|name| format!("@{name}"))
        .collect();
    Err(Error::usage(
        format!("there is no preset `@{name}`"),
        text::suggest(&format!("@{name}"), known.iter().map(String::as_str)),
    ))
}

impl FromText for Grant {
    fn from_text(text: &str) -> Result<Self> {
        if let Some(name) = text.trim().strip_prefix('@') {
            let (name, port) = if name.to_ascii_lowercase().starts_with("public") {
                split_port(name)?
            } else {
                (name, None)
            };
            if !name.eq_ignore_ascii_case("public") {
                return preset(name);
            }
            let ports = port.map_or(vec![HTTP, HTTPS], |port| vec![port]);
            return Ok(Self::Hosts(
                ports
                    .into_iter()
                    .map(|port| Pattern {
                        names: Names::Public,
                        port: Some(port),
                    })
                    .collect(),
            ));
        }
        let pattern = Pattern::parse(text)?.narrow()?;
        match &pattern.names {
            Names::Exact(host) if host.is_localhost() && pattern.port.is_none() => {
                Err(Error::usage(
                    "`localhost` needs a port",
                    "write `localhost:PORT`, which is that port on this machine",
                ))
            }
            Names::Exact(host) | Names::Under(host) if host.is_under(&Host::localhost()) => {
                Err(Error::usage(
                    format!("programs take `{host}` for the container itself"),
                    "write `localhost:PORT`",
                ))
            }
            _ => Ok(Self::Hosts(vec![Pattern {
                port: pattern.port.or(Some(HTTPS)),
                ..pattern
            }])),
        }
    }
}

/// An entry of `deny`.
#[derive(Clone, Debug)]
pub struct Denied(pub Grant);

impl FromText for Denied {
    fn from_text(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("@public") {
            return Ok(Self(Grant::Hosts(vec![Pattern {
                names: Names::Public,
                port: None,
            }])));
        }
        if text.trim().starts_with('@') {
            return Ok(Self(Grant::from_text(text)?));
        }
        Ok(Self(Grant::Hosts(vec![Pattern::parse(text)?])))
    }
}
