//! Which names the server answers to, and which pages may call it.
//!
//! A browser on this machine goes wherever a page sends it. A name of the page's own that leads here shows in
//! `Host`, and a call from another site shows in `Origin`.

use std::net::IpAddr;

use hyper::http::uri::Authority;

use super::Settings;
use crate::error::{Error, Result};

const LOCALHOST: &str = "localhost";

pub struct Names {
    /// As clients are told it, with any port.
    pub domain: String,
    domain_name: String,
    more_hosts: Vec<String>,
    origins: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Place {
    Server,
    /// `PORT-ID.DOMAIN`
    Port {
        sandbox: String,
        port: u16,
    },
}

fn name_in(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok()?;
    if authority.as_str().contains('@') {
        return None;
    }
    let name = authority.host().trim_matches(['[', ']']);
    Some(name.trim_end_matches('.').to_ascii_lowercase())
}

fn origin_of(text: &str) -> Option<String> {
    let origin = url::Url::parse(text).ok()?.origin();
    origin.is_tuple().then(|| origin.ascii_serialization())
}

impl Names {
    pub fn of(settings: &Settings, port: u16) -> Result<Self> {
        let domain = match &settings.domain {
            Some(domain) => domain.trim().to_ascii_lowercase(),
            None => format!("{LOCALHOST}:{port}"),
        };
        Self::new(domain, &settings.more_hosts, &settings.origins)
    }

    fn new(domain: String, more_hosts: &[String], origins: &[String]) -> Result<Self> {
        let name = |typed: &String| {
            name_in(typed.trim())
                .filter(|name| !name.contains('*'))
                .ok_or_else(|| {
                    let cause = format!("`{typed}` is not a host's name");
                    Error::usage(cause, "write it as in `sandboxes.example.com`")
                })
        };
        let origin = |typed: &String| {
            origin_of(typed).ok_or_else(|| {
                let cause = format!("`{typed}` is not an origin");
                Error::usage(cause, "write it as in `https://app.example.com`")
            })
        };
        Ok(Self {
            domain_name: name(&domain)?,
            domain,
            more_hosts: more_hosts.iter().map(name).collect::<Result<_>>()?,
            origins: origins.iter().map(origin).collect::<Result<_>>()?,
        })
    }

    /// `None` if the name isn't ours.
    pub fn place_of(&self, host: &str) -> Option<Place> {
        let name = name_in(host)?;
        // No page can make an address its own name.
        if name.parse::<IpAddr>().is_ok()
            || [LOCALHOST, &self.domain_name].contains(&name.as_str())
            || self.more_hosts.contains(&name)
        {
            return Some(Place::Server);
        }
        let label = name.strip_suffix(&self.domain_name)?.strip_suffix('.')?;
        if ["api", "sandbox"].contains(&label) {
            return Some(Place::Server);
        }
        let (port, sandbox) = label.split_once('-').filter(|_| !label.contains('.'))?;
        Some(Place::Port {
            sandbox: sandbox.into(),
            port: port.parse().ok()?,
        })
    }

    /// A sandbox's own pages may call its ports, and so may those that the operator names.
    pub fn may_call(&self, origin: &str, sandbox: &str) -> bool {
        if origin_of(origin).is_some_and(|origin| self.origins.contains(&origin)) {
            return true;
        }
        let place = origin
            .split_once("://")
            .and_then(|(_, host)| self.place_of(host));
        matches!(place, Some(Place::Port { sandbox: own, .. }) if own == sandbox)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> Names {
        let more = ["Server".to_owned()];
        let origins = ["https://App.test/".to_owned()];
        Names::new("boxes.test:8443".into(), &more, &origins).unwrap()
    }

    #[test]
    fn only_our_own_names_are_answered() {
        for ours in [
            "127.0.0.1:80",
            "[::1]:9",
            "10.1.2.3",
            "LOCALHOST:1",
            "boxes.test.",
            "api.boxes.test",
            "server:49980",
        ] {
            assert_eq!(names().place_of(ours), Some(Place::Server), "{ours}");
        }
        let port = Place::Port {
            sandbox: "ab12".into(),
            port: 8000,
        };
        assert_eq!(names().place_of("8000-AB12.boxes.test:8443"), Some(port));
        for other in [
            "",
            "evil.test",
            "evilboxes.test",
            "localhost.evil.test",
            "127.0.0.1.evil.test",
            "evil.test@localhost",
            "8000-ab12.x.boxes.test",
            "99999-ab12.boxes.test",
            "8000-ab12.localhost",
        ] {
            assert_eq!(names().place_of(other), None, "{other}");
        }
    }

    #[test]
    fn a_port_is_called_by_its_own_sandbox_or_a_named_page() {
        for origin in ["http://3000-ab12.boxes.test:8443", "https://app.test"] {
            assert!(names().may_call(origin, "ab12"), "{origin}");
        }
        for origin in [
            "null",
            "http://app.test",
            "http://localhost:3000",
            "http://3000-cd34.boxes.test:8443",
        ] {
            assert!(!names().may_call(origin, "ab12"), "{origin}");
        }
    }
}
