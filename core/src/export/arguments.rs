//! Converts AMQP arguments to and from the JSON of the management API and definitions files.

use super::ExportError;
use crate::{FieldValue, Headers};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Map, Value};

/// Converts the arguments of a queue, an exchange or a binding to RabbitMQ's JSON representation.
#[doc(hidden)]
pub fn arguments_to_json(arguments: &Headers) -> Result<Map<String, Value>, ExportError> {
    let entries = arguments.iter().map(|(name, value)| {
        let entry = || Some((name.to_str()?.to_owned(), to_json(value)?));
        entry().ok_or_else(|| ExportError::Argument(name.to_string()))
    });
    entries.collect()
}

fn to_json(value: &FieldValue) -> Option<Value> {
    Some(match value {
        FieldValue::Void => Value::Null,
        FieldValue::Bool(flag) => (*flag).into(),
        FieldValue::F32(x) => f64::from(*x).into(),
        FieldValue::F64(x) => (*x).into(),
        FieldValue::String(text) => text.as_str().into(),
        FieldValue::Array(items) => items.iter().map(to_json).collect::<Option<_>>()?,
        FieldValue::Table(table) => arguments_to_json(table).ok()?.into(),
        other => other.as_i64()?.into(),
    })
}

/// Accepts an object, or `[]`, which is how Erlang writes an empty table.
pub(super) fn deserialize_arguments<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Map<String, Value>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Object(arguments) => Ok(arguments),
        Value::Array(items) if items.is_empty() => Ok(Map::new()),
        _ => Err(D::Error::custom("`arguments` must be an object or []")),
    }
}

pub(super) fn arguments_from_json(arguments: Map<String, Value>) -> Headers {
    arguments.into_iter().map(|(name, value)| (name, from_json(value))).collect()
}

fn from_json(value: Value) -> FieldValue {
    match value {
        Value::Null => FieldValue::Void,
        Value::Bool(flag) => flag.into(),
        Value::Number(n) => {
            n.as_i64().map(Into::into).or(n.as_f64().map(Into::into)).unwrap_or(FieldValue::Void)
        }
        Value::String(text) => text.into(),
        Value::Array(items) => FieldValue::Array(items.into_iter().map(from_json).collect()),
        Value::Object(table) => arguments_from_json(table).into(),
    }
}
