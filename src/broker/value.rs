//! Reads and edits loose JSON. A value of the wrong type reads as an empty one.

use serde_json::Value;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .or(value.as_f64().map(|float| float as u64))
        .unwrap_or(0)
}

/// The objects in the list under `key`. Unlike indexing, this adds no key and never panics.
pub fn objects_mut<'a>(
    value: &'a mut Value,
    key: &str,
) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value
        .get_mut(key)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(|item| item.is_object())
}

pub fn remove(value: &mut Value, key: &str) -> Option<Value> {
    value
        .as_object_mut()?
        .shift_remove(key)
        .filter(|removed| !removed.is_null())
}

/// A copy with only these fields, which are separated by spaces.
pub fn only(body: &Value, fields: &str) -> Value {
    fields
        .split_whitespace()
        .filter_map(|key| Some((key, body.get(key)?.clone())))
        .collect()
}
