//! Ways to name an image. Only those that can't change beneath the user may be run.

use std::collections::BTreeMap;
use std::fmt;

use oci_spec::distribution::Reference;
use serde::{Deserialize, Serialize};

use super::Name;
use crate::error::{Code, Error, Result};

/// `repository@sha256:…`, or `sha256:…` for an image ID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pin {
    repository: Option<String>,
    digest: String,
}

impl Pin {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let (repository, digest) = match text.split_once('@') {
            Some((name, digest)) => (Some(split_tag(name)?.0), digest),
            None if text.starts_with("sha256:") => (None, text),
            None => {
                let cause = format!("`{text}` is a tag, which can be moved to another image");
                let fix = format!(
                    "pin it with `agentnode sandbox pull {text} --as NAME`, then use `--image NAME`"
                );
                split_tag(text)?;
                return Err(Error::new(Code::ImageNotPinned, cause).fix(fix));
            }
        };
        let hex = digest.strip_prefix("sha256:").unwrap_or_default();
        if hex.len() != 64 || !hex.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(Error::new(Code::ImageNotPinned, format!("`{text}` has no whole SHA-256 digest"))
                .fix("give `sha256:` and all 64 hex digits; `docker images --digests --no-trunc` shows them"));
        }
        Ok(Self {
            repository,
            digest: digest.to_ascii_lowercase(),
        })
    }

    /// `None` for an image ID, which no registry can serve.
    pub fn pull_target(&self) -> Option<PullTarget> {
        let repository = self.repository.clone()?;
        Some(PullTarget {
            repository,
            version: self.digest.clone(),
        })
    }

    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub fn short_digest(&self) -> &str {
        &self.digest["sha256:".len()..][..12]
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(repository) = &self.repository {
            write!(formatter, "{repository}@")?;
        }
        formatter.write_str(&self.digest)
    }
}

impl TryFrom<String> for Pin {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl From<Pin> for String {
    fn from(pin: Pin) -> Self {
        pin.to_string()
    }
}

/// The repository as it was typed, and the tag.
fn split_tag(text: &str) -> Result<(String, Option<String>)> {
    if let Err(cause) = text.parse::<Reference>() {
        let message = format!("`{text}` is not an image reference: {cause}");
        return Err(Error::usage(
            message,
            "write it in lower case, as `registry/repository:tag`",
        ));
    }
    Ok(
        match text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((repository, tag)) => (repository.to_owned(), Some(tag.to_owned())),
            None => (text.to_owned(), None),
        },
    )
}

/// A repository with a tag or a digest.
#[derive(Clone, Debug)]
pub struct PullTarget {
    pub repository: String,
    pub version: String,
}

impl PullTarget {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.contains('@') || text.starts_with("sha256:") {
            return Pin::parse(text)?.pull_target().ok_or_else(|| {
                Error::usage(
                    "an image ID can't be pulled",
                    format!("use it as it is: `--image {text}`"),
                )
            });
        }
        let (repository, tag) = split_tag(text)?;
        Ok(Self {
            repository,
            version: tag.unwrap_or("latest".into()),
        })
    }

    pub fn registry(&self) -> String {
        let reference = self.repository.parse::<Reference>();
        reference
            .map(|reference| reference.registry().to_owned())
            .unwrap_or_default()
    }
}

impl fmt::Display for PullTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.version.contains(':') { '@' } else { ':' };
        write!(formatter, "{}{separator}{}", self.repository, self.version)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum ImageChoice {
    Named(Name),
    Pinned(Pin),
}

impl ImageChoice {
    pub fn parse(text: &str) -> Result<Self> {
        if text.contains([':', '/', '@']) {
            Pin::parse(text).map(Self::Pinned)
        } else {
            Name::parse(text.trim()).map(Self::Named)
        }
    }
}

pub fn shipped_pin(name: &str) -> Option<Pin> {
    let pins = toml::from_str::<BTreeMap<String, Pin>>(include_str!("../../images/pins.toml"));
    pins.ok()?.remove(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEX: &str = "6c77561965dc9e98ed9cd0437c4de9aa9171cd3753ae9f11672450ce3125c80f";

    #[test]
    fn a_digest_or_an_id_is_a_pin_and_a_tag_beside_it_is_dropped() {
        for (typed, pin) in [
            (format!("sha256:{HEX}"), format!("sha256:{HEX}")),
            (
                format!(" a/b@sha256:{} ", HEX.to_uppercase()),
                format!("a/b@sha256:{HEX}"),
            ),
            (
                format!("host:5000/b:v1@sha256:{HEX}"),
                format!("host:5000/b@sha256:{HEX}"),
            ),
        ] {
            assert_eq!(Pin::parse(&typed).unwrap().to_string(), pin);
        }
    }

    #[test]
    fn what_could_move_is_refused() {
        for typed in [
            "python:3.13",
            "a/b",
            "sha256:6c7756",
            "a@md5:00",
            "a@",
            &format!("../x@sha256:{HEX}"),
        ] {
            assert!(ImageChoice::parse(typed).is_err(), "{typed}");
        }
    }

    #[test]
    fn a_port_is_not_taken_for_a_tag() {
        let target = PullTarget::parse("localhost:5000/tools").unwrap();
        assert_eq!(target.to_string(), "localhost:5000/tools:latest");
        assert_eq!(target.registry(), "localhost:5000");
    }

    #[test]
    fn the_shipped_default_is_agentnodes_digest() {
        let expected = format!("ghcr.io/agentnode-ai/sandbox@sha256:{HEX}");
        assert_eq!(shipped_pin("default").unwrap().to_string(), expected);
        assert!(shipped_pin("rust").is_some());
    }
}
