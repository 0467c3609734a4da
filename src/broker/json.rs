//! Reads a request strictly. With a key given twice, we and the provider might each see another
//! value.

use std::cell::Cell;
use std::collections::HashSet;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::Refusal;
use crate::json::{MAX_VALUES, TOO_MANY_VALUES};

pub fn parse_object(bytes: &[u8]) -> Result<Value, Refusal> {
    let mut input = serde_json::Deserializer::from_slice(bytes);
    Strict(&Cell::new(0))
        .deserialize(&mut input)
        .map_err(Refusal::malformed)?;
    let body: Value = serde_json::from_slice(bytes).map_err(Refusal::malformed)?;
    if !body.is_object() {
        return Err(Refusal::malformed("it is not a JSON object"));
    }
    Ok(body)
}

/// Refuses a key that is given twice, and counts the values that it has seen.
#[derive(Clone, Copy)]
struct Strict<'a>(&'a Cell<u32>);

impl<'de> DeserializeSeed<'de> for Strict<'_> {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        if self.0.replace(self.0.get() + 1) > MAX_VALUES {
            return Err(D::Error::custom(TOO_MANY_VALUES));
        }
        input.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Strict<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("JSON")
    }

    accept!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let mut keys = HashSet::new();
        while let Some(key) = object.next_key::<String>()? {
            if !keys.insert(key) {
                return Err(A::Error::custom("a key is given twice"));
            }
            object.next_value_seed(self)?;
        }
        Ok(())
    }
}
