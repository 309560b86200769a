//! Converts header values to and from JSON. Strings, booleans, null, arrays and 64-bit integers map
//! directly. Any other type is an object whose single key is the type tag.

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use rabbitkit_sync::{Bytes, FieldValue as V, Headers};
use serde::de::{Deserializer, Error, MapAccess, Visitor};
use serde_json::{Map, Value, from_value, json};
use std::fmt;

/// Parsers that read JSON numbers as floats round larger integers, so those are written as strings.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

/// Clears `is_lossless` if the result would not parse back to the same table.
pub(super) fn table_to_json(table: &Headers, is_lossless: &mut bool) -> Map<String, Value> {
    let entries = table.iter().map(|(name, value)| {
        *is_lossless &= name.to_str().is_some();
        (name.to_string(), to_json(value, is_lossless))
    });
    entries.collect()
}

fn to_json(value: &V, is_lossless: &mut bool) -> Value {
    match value {
        V::Void => Value::Null,
        V::Bool(flag) => json!(flag),
        V::String(text) => json!(text),
        V::I64(n) if n.unsigned_abs() < MAX_EXACT_INTEGER => json!(n),
        V::I64(n) => json!({ "i64": n.to_string() }),
        V::I8(n) => json!({ "i8": n }),
        V::U8(n) => json!({ "u8": n }),
        V::I16(n) => json!({ "i16": n }),
        V::U16(n) => json!({ "u16": n }),
        V::I32(n) => json!({ "i32": n }),
        V::U32(n) => json!({ "u32": n }),
        V::F32(x) if x.is_finite() => json!({ "f32": f64::from(*x) }),
        V::F64(x) if x.is_finite() => json!({ "f64": x }),
        V::Decimal { scale, value } => json!({ "decimal": [value, scale] }),
        V::Timestamp(seconds) if *seconds < MAX_EXACT_INTEGER => json!({ "timestamp": seconds }),
        V::Timestamp(seconds) => json!({ "timestamp": seconds.to_string() }),
        V::BinaryString(bytes) => json!({ "string_base64": BASE64.encode(bytes) }),
        V::Bytes(bytes) => json!({ "bytes_base64": BASE64.encode(bytes) }),
        V::Array(items) => items.iter().map(|item| to_json(item, is_lossless)).collect(),
        V::Table(table) => json!({ "table": table_to_json(table, is_lossless) }),
        _ => {
            *is_lossless = false;
            Value::Null
        }
    }
}

pub(super) fn from_json(value: Value) -> Option<V> {
    Some(match value {
        Value::Null => V::Void,
        Value::Bool(flag) => V::Bool(flag),
        Value::String(text) => V::String(text),
        Value::Number(n) => V::I64(n.as_i64()?),
        Value::Array(items) => V::Array(items.into_iter().map(from_json).collect::<Option<_>>()?),
        Value::Object(tagged) if tagged.len() == 1 => {
            let (type_tag, value) = tagged.into_iter().next()?;
            parse_tagged_value(&type_tag, value)?
        }
        Value::Object(_) => return None,
    })
}

fn parse_tagged_value(type_tag: &str, value: Value) -> Option<V> {
    Some(match (type_tag, value) {
        ("i8", n) => V::I8(from_value(n).ok()?),
        ("u8", n) => V::U8(from_value(n).ok()?),
        ("i16", n) => V::I16(from_value(n).ok()?),
        ("u16", n) => V::U16(from_value(n).ok()?),
        ("i32", n) => V::I32(from_value(n).ok()?),
        ("u32", n) => V::U32(from_value(n).ok()?),
        ("i64", Value::String(digits)) => V::I64(digits.parse().ok()?),
        ("i64", n) => V::I64(n.as_i64()?),
        ("f32", x) => V::F32(x.as_f64()? as f32),
        ("f64", x) => V::F64(x.as_f64()?),
        ("decimal", pair) => {
            from_value(pair).ok().map(|(value, scale)| V::Decimal { scale, value })?
        }
        ("timestamp", Value::String(digits)) => V::Timestamp(digits.parse().ok()?),
        ("timestamp", seconds) => V::Timestamp(seconds.as_u64()?),
        ("string_base64", Value::String(text)) => V::string(&decode_base64(&text)?),
        ("bytes_base64", Value::String(text)) => V::Bytes(decode_base64(&text)?),
        ("table", Value::Object(table)) => {
            let entries = table.into_iter().map(|(name, value)| Some((name, from_json(value)?)));
            V::Table(entries.collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

pub(super) fn decode_base64(text: &str) -> Option<Bytes> {
    BASE64.decode(text.trim()).ok().map(Bytes::from)
}

/// Deserializes an object, and rejects duplicate keys. Serde would silently keep the last value.
pub(super) fn deserialize_unique_map<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Map<String, Value>, D::Error> {
    struct UniqueMapVisitor;

    impl<'de> Visitor<'de> for UniqueMapVisitor {
        type Value = Map<String, Value>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut map = Map::new();
            while let Some((name, value)) = entries.next_entry::<String, Value>()? {
                if map.insert(name.clone(), value).is_some() {
                    return Err(A::Error::custom(format_args!("duplicate key {name:?}")));
                }
            }
            Ok(map)
        }
    }

    input.deserialize_map(UniqueMapVisitor)
}
