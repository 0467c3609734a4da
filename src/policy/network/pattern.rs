//! Patterns of hosts and ports, and what each one matches.

use std::fmt;

use super::host::{HTTPS, Host, address_refused};
use crate::error::{Error, Result};
use crate::policy::FromText;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Names {
    Exact(Host),
    /// Every name beneath this one, at any depth, and not the name itself.
    Under(Host),
    Public,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub names: Names,
    /// `None` is every port.
    pub port: Option<u16>,
}

impl Pattern {
    pub fn exact(host: Host, port: u16) -> Self {
        Self {
            names: Names::Exact(host),
            port: Some(port),
        }
    }

    /// `[*.]HOST[:PORT]`
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.contains(['/', '@', '?']) {
            return Err(url_refused(text));
        }
        if let Ok(address) = text.parse() {
            return Err(address_refused(address, None));
        }
        let (name, port) = split_port(text)?;
        if let Ok(address) = name.trim_matches(['[', ']']).parse() {
            return Err(address_refused(address, port));
        }
        let names = match name.strip_prefix("*.").filter(|base| !base.contains('*')) {
            Some(base) => Names::Under(Host::parse(base)?),
            None if name.contains('*') || name.starts_with('.') => {
                return Err(misplaced_wildcard(name));
            }
            None => Names::Exact(Host::parse(name)?),
        };
        Ok(Self { names, port })
    }

    /// Refuses a wildcard that covers names which anyone can register.
    pub fn narrow(self) -> Result<Self> {
        match &self.names {
            Names::Under(base) if base.is_public_suffix() => Err(Error::usage(
                format!("`*.{base}` covers a public suffix, where anyone can have a name"),
                format!("name the owner too, as in `NAME.{base}` or `*.NAME.{base}`"),
            )),
            _ => Ok(self),
        }
    }

    /// For denials and rules, where matching too much is the safe side.
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.matches_name(host)
    }

    pub(super) fn matches_name(&self, host: &Host) -> bool {
        match &self.names {
            Names::Exact(name) => name == host,
            Names::Under(base) => host.is_under(base),
            Names::Public => !host.is_localhost(),
        }
    }

    /// As `matches`, but a wildcard stops at any public suffix beneath it.
    pub fn grants(&self, host: &Host, port: u16) -> bool {
        self.matches(host, port)
            && !matches!(&self.names, Names::Under(base) if !host.belongs_to(base))
    }

    /// Whether it grants all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let names = match (&self.names, &other.names) {
            (ours, theirs) if ours == theirs => true,
            (Names::Under(base), Names::Exact(name) | Names::Under(name)) => name.belongs_to(base),
            (Names::Public, Names::Exact(name) | Names::Under(name)) => !name.is_localhost(),
            _ => false,
        };
        names && (self.port.is_none() || self.port == other.port)
    }

    /// Whether some host and port could match both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let any_port = |pattern: &Self| Self {
            port: None,
            ..pattern.clone()
        };
        let ours = any_port(self);
        let theirs = any_port(other);
        self.port.zip(other.port).is_none_or(|(a, b)| a == b)
            && (ours.covers(&theirs) || theirs.covers(&ours))
    }

    /// The shortest spelling for `allow`.
    pub fn as_grant(&self) -> String {
        let implied = self.port == Some(HTTPS)
            && self.names != Names::Public
            && self.names != Names::Exact(Host::localhost());
        let port = if implied { None } else { self.port };
        Self {
            port,
            ..self.clone()
        }
        .to_string()
    }
}

pub(super) fn split_port(text: &str) -> Result<(&str, Option<u16>)> {
    let Some((name, port)) = text
        .rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'))
    else {
        return Ok((text, None));
    };
    match port.parse() {
        Ok(number @ 1..) if port.bytes().all(|digit| digit.is_ascii_digit()) => {
            Ok((name, Some(number)))
        }
        _ => Err(Error::usage(
            "a port must be one number from 1 to 65535",
            "list the host once for each port, as in `example.com:8443`",
        )),
    }
}

fn misplaced_wildcard(name: &str) -> Error {
    let base = name
        .rsplit('*')
        .next()
        .and_then(|rest| Host::parse(rest.split_once('.')?.1).ok());
    let wider = base.and_then(|base| {
        Pattern {
            names: Names::Under(base),
            port: None,
        }
        .narrow()
        .ok()
    });
    let fix = wider.map_or(
        "write `*.example.com`, or `@public` for any public host".into(),
        |wider| format!("write `{wider}`, or list the names"),
    );
    Error::usage("a wildcard is a whole first label, before a name", fix)
}

impl FromText for Pattern {
    fn from_text(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.names {
            Names::Exact(host) => write!(formatter, "{host}")?,
            Names::Under(base) => write!(formatter, "*.{base}")?,
            Names::Public => formatter.write_str("@public")?,
        }
        if let Some(port) = self.port {
            write!(formatter, ":{port}")?;
        }
        Ok(())
    }
}

/// Only the URL's host and port are quoted, since the rest may hold a token.
fn url_refused(text: &str) -> Error {
    let spelling = endpoint_of(text).map_or("HOST[:PORT]".into(), |endpoint| endpoint.as_grant());
    Error::usage(
        "a host was expected, not a URL",
        format!("write `{spelling}`; paths go in a [[network.rule]]"),
    )
}

fn endpoint_of(text: &str) -> Option<Pattern> {
    let scheme = if text.contains("://") { "" } else { "https://" };
    let url = url::Url::parse(&format!("{scheme}{text}")).ok()?;
    let host = Host::parse(url.host_str()?).ok()?;
    Some(Pattern::exact(host, url.port_or_known_default()?))
}

crate::policy::serialize_as_text!(Pattern);
