//! Any self-describing serde format as a source of settings.

use super::{
    Config,
    settings::{SettingValue, Settings},
};
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};
use std::fmt;

/// Deserializes a URL, or a table such as `{ url = "amqp://rabbit", publish_timeout = "5s" }` whose
/// keys are those of [`Config::from_env`] without the prefix. The error lists every invalid setting
/// and unknown key.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(SettingsVisitor)?.into_config("url").map_err(de::Error::custom)
    }
}

struct SettingsVisitor;

impl<'de> Visitor<'de> for SettingsVisitor {
    type Value = Settings;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an AMQP URL or a table of settings")
    }

    fn visit_str<E>(self, url: &str) -> Result<Settings, E> {
        let mut settings = Settings::default();
        settings.add("url", "url", SettingValue::Text(url.into()));
        Ok(settings)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Settings, A::Error> {
        let mut settings = Settings::default();
        while let Some((key, raw_value)) = table.next_entry::<String, Option<RawValue>>()? {
            settings.add(&key, &key, raw_value.map_or(SettingValue::Null, SettingValue::from));
        }
        Ok(settings)
    }
}

/// Accepts any value, so that a type error neither hides later errors nor quotes the value.
#[derive(Deserialize)]
#[serde(untagged)]
enum RawValue {
    Text(String),
    Bool(bool),
    Integer(u64),
    Float(f64),
    Unsupported(IgnoredAny),
}

impl From<RawValue> for SettingValue {
    fn from(raw_value: RawValue) -> Self {
        match raw_value {
            RawValue::Text(text) => Self::Text(text),
            RawValue::Bool(flag) => Self::Bool(flag),
            RawValue::Integer(number) => Self::Number(number.to_string()),
            RawValue::Float(number) => Self::Number(number.to_string()),
            RawValue::Unsupported(_) => Self::Invalid("must be text or a number"),
        }
    }
}
