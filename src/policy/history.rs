//! How much of a repository's history goes into the copy: which refs, and how many commits.

use std::fmt;

use super::model::matches_glob;
use super::value::FromText;
use crate::error::{Error, Result};

const MAX_REF: usize = 255;

/// Ordered by how much it brings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum History {
    /// At least 1.
    Commits(u32),
    All,
}

impl Default for History {
    fn default() -> Self {
        Self::Commits(50)
    }
}

impl FromText for History {
    const NUMERIC: bool = true;

    fn from_text(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        match text.trim().parse() {
            Ok(commits @ 1..) => Ok(Self::Commits(commits)),
            _ => Err(Error::usage(
                format!("`{text}` is not a length of history"),
                format!("write a number of commits from 1 to {}, or `all`", u32::MAX),
            )),
        }
    }
}

impl fmt::Display for History {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Commits(commits) => commits.fmt(formatter),
            Self::All => formatter.write_str("all"),
        }
    }
}

impl serde::Serialize for History {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Commits(commits) => out.serialize_u32(*commits),
            Self::All => out.collect_str(self),
        }
    }
}

/// The name of a branch or a tag. In a ceiling, `*` stands for any text.
#[derive(Clone, Debug)]
pub struct RefName(pub String);

impl RefName {
    pub(super) fn covers(&self, name: &str) -> bool {
        matches_glob(&self.0, name)
    }
}

impl FromText for RefName {
    fn from_text(text: &str) -> Result<Self> {
        let name = text.trim();
        // Git would read these as an option or an expression, which could match a ceiling's glob
        // and mean some other commit.
        let is_expression = name.starts_with('-')
            || name.contains("..")
            || name.contains("@{")
            || name.contains(|letter: char| letter.is_control() || " ~^:?[\\".contains(letter));
        if !name.is_empty() && name.len() <= MAX_REF && !is_expression {
            return Ok(Self(name.into()));
        }
        let cause = if name.is_empty() {
            "a ref can't be empty".into()
        } else {
            format!("`{text}` is not the name of a ref")
        };
        Err(Error::usage(
            cause,
            format!("name a branch or a tag in up to {MAX_REF} bytes, such as `origin/release`"),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::tests::policy;
    use crate::policy::{Ceiling, Granted, parse, to_toml};

    fn under(ceiling: &str, asked: &str) -> Result<Granted> {
        let ceiling = Ceiling::new(Some(parse(ceiling, "ceiling").unwrap()));
        let asked = policy(&["workspace.dir = '/work'", asked]);
        Ok(ceiling.check(asked, &|_| Vec::new())?.granted)
    }

    #[test]
    fn a_ref_cannot_be_an_option_or_an_expression() {
        for bad in ["", " ", "--all", "a..b", "a@{u}", "a^{/x}", "a:b", "a\nb"] {
            assert!(RefName::from_text(bad).is_err(), "{bad}");
        }
        assert!(RefName::from_text("origin/caf\u{e9}-1.2").is_ok());
    }

    #[test]
    fn refs_add_up_history_is_replaced_and_a_printed_policy_keeps_both() {
        let below = "workspace = {dir = '.', refs = ['a', 'b'], history = 'all', workdir = 'x'}";
        let both = policy(&[below, "workspace = {refs = ['b', 'c'], history = 7}"]);
        assert_eq!(both.copying.refs, ["a", "b", "c"]);
        assert_eq!(both.copying.history, Some(History::Commits(7)));
        assert_eq!(policy(&[&to_toml(&both)]).sha256(), both.sha256());
        let emptied = policy(&[below, "workspace = {refs = [], enabled = false}"]);
        assert!(emptied.copying.refs.is_empty() && emptied.copying.workdir.is_none());
    }

    #[test]
    fn a_ceiling_and_a_narrowing_bound_refs_and_history() {
        let ceiling = "workspace = {refs = ['release/*'], history = 10}";
        let within = under(ceiling, "workspace.refs = ['release/1']").unwrap();
        assert_eq!(within.copying.history, Some(History::Commits(10)));
        for beyond in [
            "refs = ['main']",
            "refs = ['*']",
            "history = 11",
            "history = 'all'",
        ] {
            assert!(
                under(ceiling, &format!("workspace.{beyond}")).is_err(),
                "{beyond}"
            );
        }
        for bound in ["workspace.refs = []", "workspace.history = 9"] {
            assert!(
                within.narrow(&parse(bound, "bound").unwrap()).is_err(),
                "{bound}"
            );
        }
        assert_eq!(
            under("workspace.history = 99", "").unwrap().copying.history,
            None
        );
    }
}
