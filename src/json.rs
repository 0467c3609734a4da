//! JSON as Python reads and writes it, since the SDK's hashes are over Python's output.
//!
//! That is not RFC 8785: integers are exact at any size, and floats have their own spelling.

use std::collections::HashSet;
use std::fmt::Write;

use serde_json::Value;

const MAX_DEPTH: usize = 128;
/// Each value takes far more room in memory than in the text.
pub const MAX_VALUES: u32 = 500_000;
pub const TOO_MANY_VALUES: &str = "it has more than 500,000 values";

#[derive(Clone, Debug, PartialEq)]
pub enum Json {
    Null,
    Bool(bool),
    /// In its canonical spelling.
    Number(String),
    Text(String),
    List(Vec<Json>),
    /// In the file's order, with no key twice.
    Object(Vec<(String, Json)>),
}

impl Json {
    /// The error gives the cause and its line.
    pub fn parse(source: &str) -> Result<Self, String> {
        let mut parser = Parser {
            rest: source,
            values: 0,
        };
        let cause = match parser.value(0) {
            Ok(value) if parser.rest.trim_ascii().is_empty() => return Ok(value),
            Ok(_) => "text after the end".into(),
            Err(cause) => cause,
        };
        let before = &source[..source.len() - parser.rest.len()];
        let cause = common_mistake(before.trim_end(), parser.rest.trim_start()).unwrap_or(&cause);
        let line = before.matches('\n').count() + 1;
        Err(format!("{cause}, at line {line}"))
    }

    pub fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Object(
            fields
                .into_iter()
                .map(|(key, value)| (key.into(), value))
                .collect(),
        )
    }

    pub fn fields(&self) -> &[(String, Self)] {
        if let Self::Object(fields) = self {
            fields
        } else {
            &[]
        }
    }

    /// `None` if the key is absent, which differs from its being null.
    pub fn find(&self, key: &str) -> Option<&Self> {
        self.fields()
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value)
    }

    pub fn get(&self, key: &str) -> &Self {
        self.find(key).unwrap_or(&Self::Null)
    }

    pub fn set(&mut self, key: &str, value: Self) {
        let Self::Object(fields) = self else { return };
        match fields.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value,
            None => fields.push((key.into(), value)),
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Self> {
        let Self::Object(fields) = self else {
            return None;
        };
        Some(
            fields
                .remove(fields.iter().position(|(name, _)| name == key)?)
                .1,
        )
    }

    pub fn of(value: &impl serde::Serialize) -> Self {
        (&serde_json::json!(value)).into()
    }

    /// An integer past 64 bits becomes a float.
    pub fn to_value(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => (*value).into(),
            Self::Number(digits) => serde_json::from_str(digits).unwrap_or_default(),
            Self::Text(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::to_value).collect(),
            Self::Object(fields) => fields
                .iter()
                .map(|(key, value)| (key, value.to_value()))
                .collect(),
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self {
            Some(text)
        } else {
            None
        }
    }

    pub fn as_u64(&self) -> Option<u64> {
        if let Self::Number(digits) = self {
            digits.parse().ok()
        } else {
            None
        }
    }

    /// Compact, with keys sorted and non-ASCII text as it is. This is what is hashed and signed.
    pub fn canonical(&self) -> String {
        self.written(Style {
            depth: None,
            is_sorted: true,
            is_ascii: false,
        })
    }

    /// Compact and in ASCII, with the keys in their order.
    pub fn line(&self) -> String {
        self.written(Style {
            depth: None,
            is_sorted: false,
            is_ascii: true,
        })
    }

    pub fn readable(&self) -> String {
        self.written(Style {
            depth: None,
            is_sorted: false,
            is_ascii: false,
        })
    }

    /// Indented and in ASCII, as the SDK stores it.
    pub fn pretty(&self) -> String {
        self.written(Style {
            depth: Some(0),
            is_sorted: false,
            is_ascii: true,
        }) + "\n"
    }

    fn written(&self, style: Style) -> String {
        let inner = Style {
            depth: style.depth.map(|depth| depth + 1),
            ..style
        };
        match self {
            Self::Null => "null".into(),
            Self::Bool(value) => value.to_string(),
            Self::Number(digits) => digits.clone(),
            Self::Text(text) => quoted(text, style.is_ascii),
            Self::List(items) => style.enclose(
                '[',
                items.iter().map(|item| item.written(inner)).collect(),
                ']',
            ),
            Self::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if style.is_sorted {
                    fields.sort_by_key(|(key, _)| key);
                }
                let colon = if style.depth.is_some() { ": " } else { ":" };
                style.enclose(
                    '{',
                    fields
                        .iter()
                        .map(|(key, value)| {
                            quoted(key, style.is_ascii) + colon + &value.written(inner)
                        })
                        .collect(),
                    '}',
                )
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Style {
    /// `None` is compact.
    depth: Option<usize>,
    is_sorted: bool,
    is_ascii: bool,
}

impl Style {
    fn enclose(self, open: char, items: Vec<String>, close: char) -> String {
        match self.depth {
            Some(depth) if !items.is_empty() => {
                let indent = "  ".repeat(depth);
                let items = items.join(&format!(",\n{indent}  "));
                format!("{open}\n{indent}  {items}\n{indent}{close}")
            }
            _ => format!("{open}{}{close}", items.join(",")),
        }
    }
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(*value),
            Value::Number(number) => match number.as_f64() {
                Some(float) if number.is_f64() => Self::Number(spelled(float)),
                _ => Self::Number(number.to_string()),
            },
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(fields) => Self::object(
                fields
                    .iter()
                    .map(|(key, value)| (key.as_str(), value.into())),
            ),
        }
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<u64> for Json {
    fn from(number: u64) -> Self {
        Self::Number(number.to_string())
    }
}

fn quoted(text: &str, ascii_only: bool) -> String {
    // serde_json escapes the same characters as Python, in the same way.
    let mut out = String::new();
    for character in serde_json::Value::from(text).to_string().chars() {
        if ascii_only && character > '~' {
            for unit in character.encode_utf16(&mut [0; 2]) {
                let _ = write!(out, "\\u{unit:04x}");
            }
        } else {
            out.push(character);
        }
    }
    out
}

/// Python's `repr`: the shortest digits, with an exponent only outside 1e-4 to 1e16.
fn spelled(float: f64) -> String {
    let scientific = format!("{float:e}");
    match scientific
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) if !(-4..16).contains(&exponent) => {
            format!("{digits}e{exponent:+03}")
        }
        _ if float.fract() == 0.0 => format!("{float}.0"),
        _ => float.to_string(),
    }
}

/// What people write that JSON doesn't allow, given the text on each side of the fault.
fn common_mistake(before: &str, rest: &str) -> Option<&'static str> {
    Some(match rest.chars().next() {
        None if before.is_empty() => "it is empty",
        Some(']' | '}') if before.ends_with(',') => "there is a comma too many",
        Some('/' | '#') => "JSON has no comments",
        Some('`') => "it is inside a Markdown fence",
        Some('“' | '”' | '‘' | '\'') => {
            "JSON needs plain double quotes, not single or curly quotes"
        }
        _ => return None,
    })
}

struct Parser<'a> {
    rest: &'a str,
    values: u32,
}

impl Parser<'_> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        let Some(rest) = self.rest.strip_prefix(token) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn value(&mut self, depth: usize) -> Result<Json, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(TOO_MANY_VALUES.into());
        }
        if self.eat("[") {
            return self
                .items("]", |parser| parser.value(depth + 1))
                .map(Json::List);
        }
        if self.eat("{") {
            return self.object(depth);
        }
        if self.eat("null") {
            Ok(Json::Null)
        } else if self.eat("true") {
            Ok(Json::Bool(true))
        } else if self.eat("false") {
            Ok(Json::Bool(false))
        } else if self.rest.starts_with('"') {
            self.text().map(Json::Text)
        } else {
            self.number()
        }
    }

    fn object(&mut self, depth: usize) -> Result<Json, String> {
        let mut keys = HashSet::new();
        let fields = self.items("}", |parser| {
            let key = parser.text()?;
            if !keys.insert(key.clone()) {
                return Err(format!("the key `{key}` is given twice"));
            }
            if !parser.eat(":") {
                return Err("a `:` is missing".into());
            }
            Ok((key, parser.value(depth + 1)?))
        })?;
        Ok(Json::Object(fields))
    }

    fn items<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() && !self.eat(",") {
                return Err(format!("a `,` or `{close}` is missing"));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn text(&mut self) -> Result<String, String> {
        let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
        let text = strings
            .next()
            .and_then(Result::ok)
            .ok_or("a string in double quotes was expected")?;
        self.rest = &self.rest[strings.byte_offset()..];
        Ok(text)
    }

    fn number(&mut self) -> Result<Json, String> {
        let end = self
            .rest
            .find(|next: char| !next.is_ascii_digit() && !"+-.eE".contains(next))
            .unwrap_or(self.rest.len());
        let (literal, rest) = self.rest.split_at(end);
        serde_json::from_str::<serde::de::IgnoredAny>(literal)
            .map_err(|_| "a value was expected")?;
        self.rest = rest;
        if !literal.contains(['.', 'e', 'E']) {
            return Ok(Json::Number(
                if literal == "-0" { "0" } else { literal }.into(),
            ));
        }
        let float = literal.parse().ok().filter(|float: &f64| float.is_finite());
        float
            .map(|float| Json::Number(spelled(float)))
            .ok_or("a number is too large".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_text_are_spelled_as_python_spells_them() {
        let source = r#"{"b": [1.50E3, -0.0, -0, 1e16, 1e15, 0.0001, 1e-5, 2.5e-7, 1e100, 123456789012345678901234567890], "a": "é\u007f\u001f/😀"}"#;
        let numbers = "[1500.0,-0.0,0,1e+16,1000000000000000.0,0.0001,1e-05,2.5e-07,1e+100,123456789012345678901234567890]";
        let parsed = Json::parse(source).unwrap();
        assert_eq!(
            parsed.canonical(),
            format!("{{\"a\":\"é\u{7f}\\u001f/😀\",\"b\":{numbers}}}")
        );
        assert_eq!(
            parsed.get("a").pretty(),
            "\"\\u00e9\\u007f\\u001f/\\ud83d\\ude00\"\n"
        );
        assert_eq!(Json::parse(&parsed.pretty()).unwrap(), parsed);
    }

    #[test]
    fn what_is_not_plain_json_is_refused() {
        for source in [
            "",
            "{",
            "[1,]",
            r#"{"a":1,}"#,
            "[1 2]",
            "01",
            "1e999",
            "NaN",
            "{} x",
            r#"{"a":1,"\u0061":2}"#,
            &"[".repeat(9999),
        ] {
            assert!(Json::parse(source).is_err(), "{source}");
        }
    }
}
