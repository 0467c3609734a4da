//! Names that users give to turns and pins.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MAX_LENGTH: usize = 64;

/// Safe as a file name, a label and a word in a shell.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn parse(text: &str) -> Result<Self> {
        let valid = text.len() <= MAX_LENGTH
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text
                .chars()
                .all(|next| next.is_ascii_alphanumeric() || "._-".contains(next));
        if valid {
            return Ok(Self(text.to_owned()));
        }
        let rule = format!(
            "use up to {MAX_LENGTH} letters, digits, `.`, `_` and `-`, starting with a letter or digit"
        );
        let cause = if text.is_empty() {
            "a name can't be empty".into()
        } else {
            format!("`{text}` is not a valid name")
        };
        Err(Error::usage(cause, rule))
    }

    /// Twelve random hex digits.
    pub fn random() -> Self {
        use std::hash::{BuildHasher, RandomState};
        // Unique is enough: a name is no secret.
        let bits = RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
        Self(format!("{:012x}", bits >> 16))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_be_a_path_or_an_option() {
        for bad in [
            "",
            ".",
            "..",
            "../x",
            "a/b",
            "-f",
            "a b",
            "é",
            &"x".repeat(65),
        ] {
            assert!(Name::parse(bad).is_err(), "{bad}");
        }
        assert!(Name::parse("Build_7.1-a").is_ok());
        assert!(Name::parse(Name::random().as_str()).is_ok());
    }
}
