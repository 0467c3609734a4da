//! The one canonical form of a host, for rules and requests alike.

use std::fmt;
use std::net::IpAddr;

use crate::error::{Error, Result};
use crate::policy::FromText;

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
        if text.contains(|next: char| next == '%' || next.is_control()) {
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
                    .all(|next| next.is_ascii_alphanumeric() || b"-_".contains(&next))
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

    pub(super) fn is_under(&self, base: &Self) -> bool {
        self.0
            .strip_suffix(&base.0)
            .is_some_and(|labels| labels.ends_with('.'))
    }

    /// Whether anyone can have a name beneath it, as under `com` or `github.io`.
    pub(super) fn is_public_suffix(&self) -> bool {
        !Self(format!("x.{self}")).belongs_to(self)
    }

    /// Whether whoever owns `base` owns this name, with no public suffix between them.
    pub(super) fn belongs_to(&self, base: &Self) -> bool {
        self.is_under(base)
            && psl::suffix_str(&self.0).is_some_and(|suffix| suffix.len() < base.0.len())
    }
}

pub(super) fn address_refused(address: IpAddr, port: Option<u16>) -> Error {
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

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

crate::policy::serialize_as_text!(Host);
