//! The JSON Lines format of `dlq export` and `dlq import`.

mod field;

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use rabbitkit_sync::{Bytes, DeliveryMode, Message, Properties, ShortStr};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::{
    fmt,
    io::{self, Write},
};

/// A message in the format that `dlq export` writes and `dlq import` reads. It represents any body
/// and any header losslessly.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object, as `dlq export` writes")]
pub struct Record {
    exchange: String,
    routing_key: String,
    #[serde(deserialize_with = "field::deserialize_unique_map")]
    properties: Map<String, Value>,
    #[serde(deserialize_with = "field::deserialize_unique_map")]
    headers: Map<String, Value>,
    /// The wire form of `properties` and `headers`, if JSON cannot represent them. It overrides both.
    #[serde(skip_serializing_if = "Option::is_none")]
    properties_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

/// Omits the headers and the body, which may contain secrets.
impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("exchange", &self.exchange)
            .field("routing_key", &self.routing_key)
            .finish_non_exhaustive()
    }
}

impl Record {
    /// Creates the record of `message`, without the broker's delivery count.
    pub fn of(message: &Message) -> Self {
        let mut properties = message.properties().clone();
        properties.remove_delivery_counts();
        let mut is_lossless = true;
        let headers = field::table_to_json(&properties.headers, &mut is_lossless);
        let mut json_properties = Map::new();
        for (name, text) in list_string_properties(&mut properties) {
            is_lossless &= text.as_ref().is_none_or(|text| text.to_str().is_some());
            json_properties
                .extend(text.as_ref().map(|text| (name.into(), text.to_string().into())));
        }
        let numbers = [
            ("delivery_mode", properties.delivery_mode.map(|mode| mode as u64)),
            ("priority", properties.priority.map(u64::from)),
            ("timestamp", properties.timestamp),
        ];
        json_properties
            .extend(numbers.into_iter().filter_map(|(name, n)| Some((name.into(), n?.into()))));
        let record = Self {
            exchange: message.exchange().into(),
            routing_key: message.routing_key().into(),
            properties: json_properties,
            headers,
            properties_base64: (!is_lossless).then(|| BASE64.encode(message.encoded_properties())),
            ..Self::default()
        };
        record.with_body(message.body())
    }

    /// Replaces the body, for example with the decompressed one.
    #[must_use]
    pub fn with_body(mut self, body: &[u8]) -> Self {
        self.body = str::from_utf8(body).ok().map(String::from);
        self.body_base64 = self.body.is_none().then(|| BASE64.encode(body));
        self
    }

    /// Returns the properties other than the headers.
    pub fn properties(&self) -> &Map<String, Value> {
        &self.properties
    }

    /// Returns the headers.
    pub fn headers(&self) -> &Map<String, Value> {
        &self.headers
    }

    pub(crate) fn write_line(&self, writer: &mut impl Write) -> io::Result<()> {
        crate::write_json_line(writer, self)
    }

    pub(crate) fn parse(line: &str) -> Result<(Properties, Bytes), String> {
        // Serde would also fill the fields from an array.
        if !line.trim_start().starts_with('{') {
            return Err("not a record: each line must be one whole JSON object".into());
        }
        let record: Self = serde_json::from_str(line).map_err(|error| {
            format!(
                "not a record: {}",
                error.to_string().replace(" at line 1 column ", " at column ")
            )
        })?;
        let body = match (record.body, record.body_base64) {
            (Some(text), None) => text.into(),
            (None, Some(encoded)) => {
                field::decode_base64(&encoded).ok_or("`body_base64` is not base64")?
            }
            _ => return Err("a record needs either `body` or `body_base64`".into()),
        };
        if let Some(encoded) = record.properties_base64 {
            let wire = field::decode_base64(&encoded).ok_or("`properties_base64` is not base64")?;
            return Ok((Properties::decode(&wire), body));
        }
        let mut properties = Properties::default();
        for (name, value) in &record.properties {
            set_property(&mut properties, name, value)
                .ok_or_else(|| format!("property {name:?} is unknown, or its value is invalid"))?;
        }
        for (name, value) in record.headers {
            let value = field::from_json(value).ok_or_else(|| {
                format!("header {name:?} is neither a plain value nor a typed one such as {{\"i32\": 7}}")
            })?;
            properties.headers.insert(name, value);
        }
        Ok((properties, body))
    }
}

fn list_string_properties(
    properties: &mut Properties,
) -> [(&'static str, &mut Option<ShortStr>); 10] {
    [
        ("content_type", &mut properties.content_type),
        ("content_encoding", &mut properties.content_encoding),
        ("correlation_id", &mut properties.correlation_id),
        ("reply_to", &mut properties.reply_to),
        ("expiration", &mut properties.expiration),
        ("message_id", &mut properties.message_id),
        ("type", &mut properties.message_type),
        ("user_id", &mut properties.user_id),
        ("app_id", &mut properties.app_id),
        ("cluster_id", &mut properties.cluster_id),
    ]
}

fn set_property(properties: &mut Properties, name: &str, value: &Value) -> Option<()> {
    match (name, value.as_u64()) {
        ("delivery_mode", Some(1)) => properties.delivery_mode = Some(DeliveryMode::Transient),
        ("delivery_mode", Some(2)) => properties.delivery_mode = Some(DeliveryMode::Persistent),
        ("priority", Some(priority)) => properties.priority = Some(priority.try_into().ok()?),
        ("timestamp", Some(seconds)) => properties.timestamp = Some(seconds),
        _ => {
            let (_, slot) = list_string_properties(properties)
                .into_iter()
                .find(|(known_name, _)| *known_name == name)?;
            *slot = Some(value.as_str()?.into());
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use rabbitkit_sync::{FieldValue as V, Headers};

    fn arbitrary_bytes() -> impl Strategy<Value = Vec<u8>> {
        prop_oneof![8 => ".{0,8}".prop_map(String::into_bytes), 1 => vec(any::<u8>(), 0..8)]
    }

    fn arbitrary_table(value: impl Strategy<Value = V>) -> impl Strategy<Value = Headers> {
        vec((arbitrary_bytes(), value), 0..4)
            .prop_map(|entries| entries.into_iter().map(|(k, v)| (Bytes::from(k), v)).collect())
    }

    fn arbitrary_value() -> impl Strategy<Value = V> {
        let leaf = prop_oneof![
            any::<u64>().prop_flat_map(|n| prop::sample::select(vec![
                V::Void,
                V::Bool(n % 2 == 0),
                V::I8(n as i8),
                V::U8(n as u8),
                V::I16(n as i16),
                V::U16(n as u16),
                V::I32(n as i32),
                V::U32(n as u32),
                V::I64(n as i64),
                V::I64(n as i16 as i64),
                V::Timestamp(n),
                V::Decimal { scale: n as u8, value: (n >> 8) as u32 },
            ])),
            any::<f32>().prop_filter("finite", |x| x.is_finite()).prop_map(V::F32),
            any::<f64>().prop_filter("finite", |x| x.is_finite()).prop_map(V::F64),
            arbitrary_bytes().prop_map(|text| V::string(&text)),
            arbitrary_bytes().prop_map(V::from),
        ];
        leaf.prop_recursive(3, 12, 3, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..3).prop_map(V::Array),
                arbitrary_table(inner).prop_map(V::Table)
            ]
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 1000, ..Config::default() })]

        #[test]
        fn record_round_trip_is_lossless(headers in arbitrary_table(arbitrary_value()), id in arbitrary_bytes(), body in arbitrary_bytes()) {
            let mut properties = Properties::default();
            properties.headers = headers;
            properties.correlation_id = Some(id[..].into());
            let wire = properties.encode().unwrap();
            let mut line = Vec::new();
            let message = Message::from_wire(b"", b"", wire.clone(), body.clone().into());
            Record::of(&message).write_line(&mut line).unwrap();
            let (parsed_properties, parsed_body) = Record::parse(str::from_utf8(&line).unwrap()).unwrap();
            prop_assert_eq!((parsed_properties.encode().unwrap(), parsed_body.to_vec()), (wire, body));
        }
    }
}
