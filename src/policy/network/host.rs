//! The one canonical form of a host, for rules and requests alike, and patterns of hosts.

use std::fmt;
use std::net::IpAddr;

use crate::error::{Error, Result};
use crate::policy::{FromText, Preset};
use crate::text;

pub const HTTPS: u16 = 443;
pub const HTTP: u16 = 80;
const LOCALHOST: &str = "localhost";

/// A DNS name in lower-case ASCII, with no final dot. Never an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Host(String);

impl TryFrom<String> for Host {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::parse(&name)
    }
}

impl Host {
    pub fn parse(text: &str) -> Result<Self> {
        // Only what a name could hold is quoted, so never a URL's login or query.
        let malformed = || {
            let shown = if text.len() < 300 && !text.contains(['@', '?', '/', '=', ':', '#']) {
                format!("`{text}`")
            } else {
                "that".into()
            };
            Error::usage(
                format!("{shown} is not a valid host name"),
                "write one such as `api.example.com`",
            )
        };
        // The URL parser would decode these, and drop tabs and line breaks.
        if text.contains(|it: char| it == '%' || it.is_control()) {
            return Err(malformed());
        }
        let name = match url::Host::parse(text).map_err(|_| malformed())? {
            url::Host::Domain(name) => name,
            url::Host::Ipv4(address) => return Err(address_refused(address.into(), None)),
            url::Host::Ipv6(address) => return Err(address_refused(address.into(), None)),
        };
        let name = name.strip_suffix('.').unwrap_or(&name);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        if name.len() <= 253 && name.split('.').all(is_label) {
            Ok(Self(name.into()))
        } else {
            Err(malformed())
        }
    }

    pub fn localhost() -> Self {
        Self(LOCALHOST.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_localhost(&self) -> bool {
        self.0 == LOCALHOST
    }

    /// Whether it ends in a top-level domain of the public DNS.
    pub fn looks_public(&self) -> bool {
        self.0.contains('.')
            && psl::suffix(self.0.as_bytes()).is_some_and(|suffix| suffix.is_known())
    }

    fn is_under(&self, base: &Self) -> bool {
        self.0
            .strip_suffix(&base.0)
            .is_some_and(|labels| labels.ends_with('.'))
    }

    /// Whether whoever owns `base` owns this name, with no public suffix between them.
    fn belongs_to(&self, base: &Self) -> bool {
        self.is_under(base)
            && psl::suffix_str(&self.0).is_some_and(|suffix| suffix.len() < base.0.len())
    }
}

fn address_refused(address: IpAddr, port: Option<u16>) -> Error {
    let port = port.map_or(String::new(), |port| format!(":{port}"));
    let fix = if address.to_canonical().is_loopback() {
        format!(
            "write `localhost{}`",
            if port.is_empty() { ":PORT" } else { &port }
        )
    } else {
        format!(
            "give it a name: `--allow server.internal{port} --resolve server.internal={address}`"
        )
    };
    Error::usage(
        format!("{address} is an address, and a turn reaches only names"),
        fix,
    )
}

impl FromText for Host {
    fn from_text(text: &str) -> Result<Self> {
        Self::parse(text.trim())
    }
}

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
            let url = url::Url::parse(&if text.contains("://") {
                text.into()
            } else {
                format!("https://{text}")
            })
            .ok();
            let endpoint = url.and_then(|url| {
                Some(Self::exact(
                    Host::parse(url.host_str()?).ok()?,
                    url.port_or_known_default()?,
                ))
            });
            let spelling = endpoint.map_or("HOST[:PORT]".into(), |endpoint| endpoint.as_grant());
            return Err(Error::usage(
                "a host was expected, not a URL",
                format!("write `{spelling}`; paths go in a [[network.rule]]"),
            ));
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
            Names::Under(base) if !Host(format!("x.{base}")).belongs_to(base) => Err(Error::usage(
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
        let (ours, theirs) = (any_port(self), any_port(other));
        self.port.zip(other.port).is_none_or(|(a, b)| a == b)
            && (ours.covers(&theirs) || theirs.covers(&ours))
    }

    /// The shortest spelling for `allow`.
    pub fn as_grant(&self) -> String {
        let implied = self.port == Some(HTTPS)
            && self.names != Names::Public
            && self.names != Names::Exact(Host::localhost());
        Self {
            port: self.port.filter(|_| !implied),
            ..self.clone()
        }
        .to_string()
    }
}

fn split_port(text: &str) -> Result<(&str, Option<u16>)> {
    let Some((name, port)) = text
        .rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'))
    else {
        return Ok((text, None));
    };
    let number = port
        .parse()
        .ok()
        .filter(|number| *number > 0 && port.bytes().all(|digit| digit.is_ascii_digit()));
    let number = number.ok_or_else(|| {
        Error::usage(
            "a port must be one number from 1 to 65535",
            "list the host once for each port, as in `example.com:8443`",
        )
    })?;
    Ok((name, Some(number)))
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
        let is_preset = text.trim().starts_with('@');
        if is_preset {
            Grant::from_text(text)
        } else {
            Pattern::parse(text).map(|pattern| Grant::Hosts(vec![pattern]))
        }
        .map(Self)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.names {
            Names::Exact(host) => write!(formatter, "{host}")?,
            Names::Under(base) => write!(formatter, "*.{base}")?,
            Names::Public => formatter.write_str("@public")?,
        }
        self.port
            .map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

crate::policy::serialize_as_text!(Host, Pattern);
