//! The single values of a policy, which read the same in an option and in a file.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{ImageChoice, Name, limits};
use crate::error::{Error, Result};

pub trait FromText: Sized {
    /// Whether a file may give it as a number.
    const NUMERIC: bool = false;

    fn from_text(text: &str) -> Result<Self>;
}

/// Reads a `FromText` value from a file, so that its error gets the value's place.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Text<T>(pub T);

impl<T: FromText> Text<T> {
    pub fn parse(text: impl AsRef<str>) -> Result<Self> {
        T::from_text(text.as_ref()).map(Self)
    }
}

/// Serde carries one string, so the fix goes after this mark.
pub(super) const FIX_MARK: char = '\u{1f}';

pub(super) fn with_fix(error: &Error) -> String {
    format!(
        "{error}{FIX_MARK}{}",
        error.fix.as_deref().unwrap_or_default()
    )
}

impl<'de, T: FromText> Deserialize<'de> for Text<T> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<T: FromText> Visitor<T> {
            fn number<E: serde::de::Error>(self, number: impl ToString) -> Result<Text<T>, E> {
                if !T::NUMERIC {
                    return Err(E::invalid_type(
                        serde::de::Unexpected::Other("number"),
                        &self,
                    ));
                }
                serde::de::Visitor::visit_str(self, &number.to_string())
            }
        }

        impl<T: FromText> serde::de::Visitor<'_> for Visitor<T> {
            type Value = Text<T>;

            fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str("a string")
            }

            fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<Text<T>, E> {
                Text::parse(text).map_err(|error| E::custom(with_fix(&error)))
            }

            fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<Text<T>, E> {
                self.number(number)
            }

            fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<Text<T>, E> {
                self.number(number)
            }
        }

        input.deserialize_any(Visitor(PhantomData))
    }
}

impl<T: FromText> JsonSchema for Text<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        if T::NUMERIC {
            schemars::json_schema!({"type": ["string", "number"]})
        } else {
            schemars::json_schema!({"type": "string"})
        }
    }
}

macro_rules! limit {
    ($($name:ident($value:ty) = $parse:path;)*) => {$(
        #[derive(Clone, Debug)]
        pub struct $name(pub $value);

        impl FromText for $name {
            const NUMERIC: bool = true;

            fn from_text(text: &str) -> Result<Self> {
                $parse(text).map(Self)
            }
        }
    )*};
}

limit! {
    Timeout(Option<u64>) = limits::parse_timeout;
    Memory(u64) = limits::parse_memory;
    Cpus(f64) = limits::parse_cpus;
    Pids(u32) = limits::parse_pids;
    Disk(u64) = limits::parse_disk;
}

impl FromText for ImageChoice {
    fn from_text(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

#[derive(Clone, Debug)]
pub struct ProviderName(pub String, pub NamedBy);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamedBy {
    User,
    /// By the user, in a layer beneath the last one that names providers.
    LowerLayer,
    /// It is granted only because the agent needs one, so a cloud may take its place.
    Agent,
}

impl FromText for ProviderName {
    fn from_text(text: &str) -> Result<Self> {
        // The user may have providers of their own, so whether it exists is found out later.
        Name::parse(&text.trim().to_ascii_lowercase())
            .map(|name| Self(name.to_string(), NamedBy::User))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct VariableName(pub String);

impl FromText for VariableName {
    fn from_text(text: &str) -> Result<Self> {
        let name = text.trim();
        if name.is_empty()
            || !name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || "_.".contains(letter))
        {
            // Not quoted: it may be a value that lost its name.
            return Err(Error::usage(
                "that is not a variable's name",
                "use letters, digits and `_`",
            ));
        }
        Ok(Self(name.into()))
    }
}

/// Without a value, the host's is passed.
#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    pub value: Option<OsString>,
}

impl Variable {
    pub(super) fn as_written(&self) -> String {
        match &self.value {
            Some(value) => format!("{}={}", self.name, value.to_string_lossy()),
            None => self.name.clone(),
        }
    }

    pub fn parse(text: &OsStr) -> Result<Self> {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let name = match VariableName::from_text(&name) {
            Ok(name) if !text.as_bytes().contains(&0) => name,
            _ => {
                return Err(Error::usage(
                    "a variable to pass has no valid name",
                    "write `NAME` or `NAME=VALUE`",
                ));
            }
        };
        Ok(Self {
            name: name.0,
            value: parts.next().map(|value| OsStr::from_bytes(value).into()),
        })
    }
}

impl FromText for Variable {
    fn from_text(text: &str) -> Result<Self> {
        Self::parse(text.as_ref())
    }
}

/// Stacks two lists of grants. They add up, and an empty one above takes those below away.
pub(super) fn add<C, T>(below: Option<C>, above: Option<C>) -> Option<C>
where
    C: IntoIterator<Item = T> + Extend<T>,
    for<'a> &'a C: IntoIterator,
{
    match (below, above) {
        (Some(mut below), Some(above)) if (&above).into_iter().next().is_some() => {
            below.extend(above);
            Some(below)
        }
        (below, above) => above.or(below),
    }
}
