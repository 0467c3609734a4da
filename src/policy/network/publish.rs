//! A port of the turn that the host's loopback leads to.

use std::fmt;

use crate::error::{Error, Result};
use crate::policy::FromText;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Publish {
    pub port: u16,
    /// `None` is the same number if that is free, and otherwise any.
    pub host_port: Option<u16>,
}

impl Publish {
    /// As an entry of the ceiling.
    pub(super) fn covers(&self, asked: &Self) -> bool {
        self.port == asked.port && (self.host_port.is_none() || self.host_port == asked.host_port)
    }
}

impl FromText for Publish {
    const NUMERIC: bool = true;

    fn from_text(text: &str) -> Result<Self> {
        let number = |part: &str| part.trim().parse::<u16>().ok().filter(|port| *port > 0);
        let parsed = match text.split_once(':') {
            Some((host_port, port)) => number(port).zip(number(host_port).map(Some)),
            None => number(text).map(|port| (port, None)),
        };
        match parsed {
            Some((port, host_port)) => Ok(Self { port, host_port }),
            None => Err(Error::usage(
                format!("`{text}` is not a port to publish"),
                "write PORT or HOSTPORT:PORT, each from 1 to 65535; it is always TCP, on 127.0.0.1",
            )),
        }
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host_port {
            Some(host_port) => write!(formatter, "{host_port}:{}", self.port),
            None => write!(formatter, "{}", self.port),
        }
    }
}

crate::policy::serialize_as_text!(Publish);
