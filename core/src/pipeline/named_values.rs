//! A serde deserializer over named values: headers, or the named words of a routing key.

use crate::{FieldValue, message::names_match};
use serde::{
    Deserializer,
    de::{
        self, DeserializeOwned, Expected, IntoDeserializer, Unexpected, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use std::fmt::Display;

/// A deserialization error. It never includes the value, because a header may contain a secret.
#[derive(Debug, thiserror::Error)]
pub(super) enum DecodeError {
    #[error("`{0}` is missing")]
    Missing(&'static str),
    #[error("{0}")]
    Invalid(String),
    /// Carries the result of [`Shape::of`] out of the deserializer.
    #[error("shape probe finished")]
    Shape(Shape),
}

impl de::Error for DecodeError {
    fn custom<T: Display>(text: T) -> Self {
        Self::Invalid(text.to_string())
    }

    fn invalid_type(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::Invalid(format!("expected {expected}"))
    }

    fn invalid_value(actual: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(actual, expected)
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self::Invalid(format!("expected one of {}", expected.join(", ")))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::Missing(field)
    }

    fn duplicate_field(field: &'static str) -> Self {
        Self::Invalid(format!("`{field}` occurs twice, with different spellings"))
    }
}

/// The values that a type's `Deserialize` implementation requests.
#[derive(Debug)]
pub(super) enum Shape {
    /// The values with these names.
    Names(Vec<&'static str>),
    /// This number of values, by position.
    Count(usize),
    /// All values, for a map or a sequence.
    All,
}

impl Shape {
    pub fn of<T: DeserializeOwned>() -> Self {
        match T::deserialize(ShapeProbe) {
            Err(DecodeError::Shape(shape)) => shape,
            _ => Self::All,
        }
    }
}

/// A deserializer that fails with the [`Shape`] that was requested from it.
struct ShapeProbe;

macro_rules! impl_shape_methods {
    ($($method:ident($($argument:tt: $type:ty),*) => $shape:expr;)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* _: V) -> Result<V::Value, DecodeError> {
            Err(DecodeError::Shape($shape))
        }
    )*};
}

impl<'de> Deserializer<'de> for ShapeProbe {
    type Error = DecodeError;

    impl_shape_methods! {
        deserialize_any() => Shape::Count(1);
        deserialize_map() => Shape::All;
        deserialize_seq() => Shape::All;
        deserialize_tuple(len: usize) => Shape::Count(len);
        deserialize_tuple_struct(_: &'static str, len: usize) => Shape::Count(len);
        deserialize_newtype_struct(name: &'static str) => Shape::Names(vec![name]);
        deserialize_struct(_: &'static str, fields: &'static [&'static str]) => Shape::Names(fields.into());
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct enum identifier ignored_any
    }
}

/// A deserializer for one value. It parses a string when a number or a `bool` is expected, and
/// formats an integer when a string is expected.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Text(&'a str),
    Field(&'a FieldValue),
}

impl<'a> Value<'a> {
    fn as_str(self) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Field(field) => field.as_str(),
        }
    }
}

macro_rules! impl_parse_methods {
    ($($method:ident => $visit:ident,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
            match self.as_str().and_then(|text| text.trim().parse().ok()) {
                Some(parsed) => visitor.$visit(parsed),
                None => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Value<'_> {
    type Error = DecodeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        let field = match self {
            Self::Text(text) => return visitor.visit_str(text),
            Self::Field(field) => field,
        };
        match field {
            FieldValue::Bool(flag) => visitor.visit_bool(*flag),
            FieldValue::F32(number) => visitor.visit_f32(*number),
            FieldValue::F64(number) => visitor.visit_f64(*number),
            FieldValue::Decimal { scale, value } => {
                visitor.visit_f64(f64::from(*value) / 10_f64.powi((*scale).into()))
            }
            FieldValue::String(text) => visitor.visit_str(text),
            FieldValue::BinaryString(bytes) | FieldValue::Bytes(bytes) => {
                visitor.visit_bytes(bytes)
            }
            FieldValue::Timestamp(seconds) => visitor.visit_u64(*seconds),
            FieldValue::Array(items) => {
                SeqDeserializer::new(items.iter().map(Value::Field)).deserialize_any(visitor)
            }
            FieldValue::Table(table) => {
                NamedValues(&list_header_entries(table)).deserialize_map(visitor)
            }
            field => match field.as_i64() {
                Some(number) => visitor.visit_i64(number),
                None => visitor.visit_unit(),
            },
        }
    }

    impl_parse_methods! {
        deserialize_i8 => visit_i8, deserialize_i16 => visit_i16, deserialize_i32 => visit_i32,
        deserialize_i64 => visit_i64, deserialize_i128 => visit_i128, deserialize_u8 => visit_u8,
        deserialize_u16 => visit_u16, deserialize_u32 => visit_u32, deserialize_u64 => visit_u64,
        deserialize_u128 => visit_u128, deserialize_f32 => visit_f32, deserialize_f64 => visit_f64,
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.as_str().and_then(|text| text.trim().to_ascii_lowercase().parse().ok()) {
            Some(flag) => visitor.visit_bool(flag),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        if let Self::Field(field) = self
            && let Some(number) = field.as_i64()
        {
            return visitor.visit_string(number.to_string());
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self {
            Self::Field(FieldValue::Bytes(bytes) | FieldValue::BinaryString(bytes)) => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self {
            Self::Field(FieldValue::Void) => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let Some(text) = self.as_str() else { return self.deserialize_any(visitor) };
        let find_normalized_match = || variants.iter().find(|variant| names_match(variant, text));
        let variant =
            variants.iter().find(|variant| **variant == text).or_else(find_normalized_match);
        visitor.visit_enum(variant.map_or(text, |variant| variant).into_deserializer())
    }

    forward_to_deserialize_any! {
        char str bytes byte_buf unit unit_struct tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, DecodeError> for Value<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Returns the headers whose names are valid UTF-8.
pub(super) fn list_header_entries(table: &crate::Headers) -> Vec<(&str, Value<'_>)> {
    table.iter().filter_map(|(name, value)| Some((name.to_str()?, Value::Field(value)))).collect()
}

/// A deserializer for a list of `(name, value)` entries.
#[derive(Clone, Copy)]
pub(super) struct NamedValues<'a>(pub &'a [(&'a str, Value<'a>)]);

impl<'a> NamedValues<'a> {
    /// Returns the entries that match one of `fields`, renamed to that field. An exact match takes
    /// precedence over [`names_match`].
    fn select_fields(
        self,
        fields: &[&'static str],
    ) -> impl Iterator<Item = (&'static str, Value<'a>)> {
        self.0.iter().filter_map(move |(name, value)| {
            let has_no_exact_match =
                |field: &str| self.0.iter().all(|(entry_name, _)| *entry_name != field);
            let find_normalized_match = || {
                fields.iter().find(|field| names_match(field, name) && has_no_exact_match(field))
            };
            let field =
                fields.iter().find(|field| *field == name).or_else(find_normalized_match)?;
            Some((*field, *value))
        })
    }

    fn get_single_value(self) -> Result<Value<'a>, DecodeError> {
        match self.0 {
            [(_, value)] => Ok(*value),
            entries => {
                Err(DecodeError::Invalid(format!("expected 1 value, found {}", entries.len())))
            }
        }
    }
}

/// Prefixes the message of an `Invalid` error with the field `name`.
fn add_field_context(name: &str, error: DecodeError) -> DecodeError {
    match error {
        DecodeError::Invalid(text) if !name.is_empty() => {
            DecodeError::Invalid(format!("`{name}`: {text}"))
        }
        error => error,
    }
}

macro_rules! forward_to_single_value {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
            self.get_single_value()?.$method(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for NamedValues<'_> {
    type Error = DecodeError;

    forward_to_single_value! {
        deserialize_any deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32
        deserialize_i64 deserialize_i128 deserialize_u8 deserialize_u16 deserialize_u32
        deserialize_u64 deserialize_u128 deserialize_f32 deserialize_f64 deserialize_string
        deserialize_option
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.get_single_value()?.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let mut current_field = "";
        let selected = self.select_fields(fields).inspect(|(field, _)| current_field = field);
        visitor
            .visit_map(MapDeserializer::new(selected))
            .map_err(|error| add_field_context(current_field, error))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let names = [name];
        let mut selected = self.select_fields(&names);
        match (selected.next(), selected.next()) {
            (Some((_, value)), None) => {
                visitor.visit_newtype_struct(value).map_err(|error| add_field_context(name, error))
            }
            (Some(_), Some(_)) => Err(de::Error::duplicate_field(name)),
            (None, _) => Err(DecodeError::Missing(name)),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_map(MapDeserializer::new(self.0.iter().copied()))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        SeqDeserializer::new(self.0.iter().map(|(_, value)| *value)).deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        self.deserialize_seq(visitor)
    }

    forward_to_deserialize_any!(char str bytes byte_buf unit unit_struct identifier ignored_any);
}
