//! Quotes and variables, as a Dockerfile has them outside `RUN`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use crate::error::{Code, Error, Result};

pub type Variables = BTreeMap<String, String>;

/// A variable that doubles in each step would otherwise fill the memory.
const MAX_WORD: usize = 128 << 10;
const MAX_DEPTH: usize = 16;

fn invalid(cause: &str) -> Error {
    Error::new(Code::BuildFailed, cause).fix("correct the Dockerfile")
}

/// Splits at the spaces that are outside quotes. Each part keeps its quotes.
pub fn split(text: &str) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let mut braces = 0_usize;
    let parts = text.split(|letter: char| {
        match letter {
            _ if std::mem::take(&mut is_escaped) => {}
            '\\' if quote != Some('\'') => is_escaped = true,
            _ if quote == Some(letter) => quote = None,
            _ if quote.is_some() => {}
            '"' | '\'' => quote = Some(letter),
            '{' => braces += 1,
            '}' => braces = braces.saturating_sub(1),
            _ => return letter.is_whitespace() && braces == 0,
        }
        false
    });
    parts.filter(|part| !part.is_empty()).collect()
}

/// Takes the quotes away, and fills the variables in.
pub fn expand(text: &str, variables: &Variables) -> Result<String> {
    Expander {
        rest: text.chars().peekable(),
        variables,
        has_quotes: true,
    }
    .until(None, 0)
}

/// In a here-document, quotes are plain text.
pub fn expand_document(text: &str, variables: &Variables) -> Result<String> {
    Expander {
        rest: text.chars().peekable(),
        variables,
        has_quotes: false,
    }
    .until(None, 0)
}

/// What `ENV` sets, in either of its forms.
pub fn assignments(text: &str, variables: &Variables) -> Result<Vec<(String, String)>> {
    let parts = split(text);
    let pairs = match parts.first() {
        Some(name) if !name.contains('=') => {
            Some(vec![(*name, text.trim_start()[name.len()..].trim())])
        }
        _ => parts.iter().map(|part| part.split_once('=')).collect(),
    };
    let mut set = Vec::new();
    for (name, value) in pairs.ok_or_else(|| invalid("`ENV` has a word that is not NAME=VALUE"))? {
        let name = expand(name, variables)?;
        if name.is_empty()
            || !name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(letter))
        {
            return Err(invalid("`ENV` has a name that is not a variable's"));
        }
        set.push((name, expand(value, variables)?));
    }
    Ok(set)
}

struct Expander<'a> {
    rest: Peekable<Chars<'a>>,
    variables: &'a Variables,
    has_quotes: bool,
}

impl Expander<'_> {
    fn until(&mut self, end: Option<char>, depth: usize) -> Result<String> {
        let mut word = String::new();
        let is_quoted = end == Some('"') || !self.has_quotes;
        loop {
            if word.len() > MAX_WORD || depth > MAX_DEPTH {
                return Err(invalid(
                    "a value is longer than 128 KiB, or nested too deeply",
                ));
            }
            match self.rest.next() {
                next if next == end => return Ok(word),
                None => return Err(invalid("a quote or a `${` is never closed")),
                Some('\\') if is_quoted => word.push(
                    self.rest
                        .next_if(|next| "\"$\\".contains(*next))
                        .unwrap_or('\\'),
                ),
                Some('\\') => word.extend(self.rest.next()),
                Some('\'') if !is_quoted => {
                    word.extend(self.rest.by_ref().take_while(|letter| *letter != '\''))
                }
                Some('"') if !is_quoted => word += &self.until(Some('"'), depth + 1)?,
                Some('$') => word += &self.variable(depth + 1)?,
                Some(letter) => word.push(letter),
            }
        }
    }

    fn variable(&mut self, depth: usize) -> Result<String> {
        let has_braces = self.rest.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| {
            self.rest
                .next_if(|letter| letter.is_ascii_alphanumeric() || *letter == '_')
        })
        .collect();
        let value = self.variables.get(&name).cloned();
        if !has_braces {
            return Ok(if name.is_empty() {
                "$".into()
            } else {
                value.unwrap_or_default()
            });
        }
        let empty_is_unset = self.rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        match self.rest.next() {
            Some('}') => Ok(value.unwrap_or_default()),
            Some('-') => Ok(value.unwrap_or(self.until(Some('}'), depth)?)),
            Some('+') => Ok(value
                .and(Some(self.until(Some('}'), depth)?))
                .unwrap_or_default()),
            _ => Err(invalid(&format!(
                "`${{{name}…}}` has a form other than `:-` and `:+`"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables() -> Variables {
        [("A".into(), "1 2".into()), ("EMPTY".into(), String::new())].into()
    }

    #[test]
    fn quotes_and_variables_are_read_as_docker_reads_them() {
        for (text, word) in [
            ("$A/${A}x$B", "1 2/1 2x"),
            (r#"'$A'"$A \$A \n"\$A"#, r"$A1 2 $A \n$A"),
            (
                "${B:-d $A} ${A:+y}${B:+n} ${EMPTY:-e}${EMPTY-f}",
                "d 1 2 y e",
            ),
            ("cost$", "cost$"),
        ] {
            assert_eq!(expand(text, &variables()).unwrap(), word, "{text}");
        }
        for text in ["\"open", "${A", "${A%x}", &"${A:-".repeat(100)] {
            assert!(expand(text, &variables()).is_err(), "{text}");
        }
    }

    #[test]
    fn env_has_two_forms() {
        let set = |text| assignments(text, &variables()).unwrap();
        assert_eq!(
            set("X=\"a b\" Y=$A"),
            [("X".into(), "a b".into()), ("Y".into(), "1 2".into())]
        );
        assert_eq!(set("X a  b=$A"), [("X".into(), "a  b=1 2".into())]);
        assert!(assignments("X=1 stray", &variables()).is_err());
    }
}
