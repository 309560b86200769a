//! Unwraps the Python values that kombu encodes as `{"__type__": .., "__value__": ..}`.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value};
use uuid::Uuid;

/// Replaces each wrapped value in `value` with the JSON that the corresponding Rust types read:
/// a string for a date, time, decimal or UUID, and an array for bytes. Other wrappers are kept.
pub(super) fn unwrap_typed_values(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(unwrap_typed_values),
        Value::Object(object) => match parse_wrapper(object) {
            Some(unwrapped) => *value = unwrapped,
            None => object.values_mut().for_each(unwrap_typed_values),
        },
        _ => {}
    }
}

fn parse_wrapper(object: &Map<String, Value>) -> Option<Value> {
    let content = object.get("__value__").filter(|_| object.len() == 2)?;
    Some(match object.get("__type__")?.as_str()? {
        "datetime" | "date" | "time" | "decimal" => content.clone(),
        "uuid" => Uuid::try_parse(content.get("hex")?.as_str()?).ok()?.to_string().into(),
        // kombu writes `bytes` if they are valid UTF-8, and `base64` otherwise.
        "bytes" => content.as_str()?.as_bytes().into(),
        "base64" => STANDARD.decode(content.as_str()?).ok()?.into(),
        _ => return None,
    })
}
