//! The reasons for which a connection or a request is refused.

use serde::Serialize;

use super::{HTTPS, Host, Pattern};

/// Written into receipts, so a name never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Denial {
    NotAllowed,
    NotApproved,
    Denied,
    Ceiling,
    Provider,
    Engine,
    InvalidName,
    TooManyNames,
    PrivateAddress,
    ForbiddenAddress,
    NameMismatch,
    NotHttp,
    NoRuleMatches,
    Push,
    #[serde(rename = "websocket")]
    WebSocket,
}

impl Denial {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::NotAllowed => "it is not allowed",
            Self::NotApproved => "it needs a yes, and got none",
            Self::Denied => "the policy denies it",
            Self::Ceiling => "your ceiling, policy.toml in the state directory, forbids it",
            Self::Provider => "a model provider is reached only through the broker",
            Self::Engine => "that port is the container engine's",
            Self::InvalidName => "it is not a valid host name",
            Self::TooManyNames => "the wildcard has served all the names that one turn gets",
            Self::PrivateAddress => "it resolves to a private or loopback address",
            Self::ForbiddenAddress => "it resolves to an address that no turn may reach",
            Self::NameMismatch => "the TLS handshake or the request named another host",
            Self::NotHttp => {
                "a host with rules or secrets takes only plain HTTP requests, over TLS or not"
            }
            Self::NoRuleMatches => "no rule for the host matches the request",
            Self::Push => "the host's rules don't allow that push",
            Self::WebSocket => "no rule that matches the request has `websocket = true`",
        }
    }

    /// The option that would allow it, if one would.
    pub fn remedy(self, host: &str, port: Option<u16>) -> Option<String> {
        let endpoint = Pattern::exact(Host::parse(host).ok()?, port.unwrap_or(HTTPS));
        match self {
            Self::NotAllowed | Self::NotApproved | Self::TooManyNames => {
                Some(format!("--allow {}", endpoint.as_grant()))
            }
            Self::PrivateAddress => Some(format!("--resolve {host}=ADDRESS")),
            _ => None,
        }
    }
}
