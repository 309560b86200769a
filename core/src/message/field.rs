//! AMQP field values and field tables.

use super::ShortStr;
use bytes::Bytes;
use std::collections::{BTreeMap, btree_map};

/// The value of a header or a queue argument. Covers every field type that RabbitMQ supports.
///
/// Clients encode integers with different widths, so read an integer with
/// [`as_i64`](Self::as_i64) instead of matching on a variant.
#[doc(alias = "AMQPValue")]
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FieldValue {
    /// Wire type `t`.
    Bool(bool),
    /// Wire type `b`.
    I8(i8),
    /// Wire type `B`.
    U8(u8),
    /// Wire type `s`.
    I16(i16),
    /// Wire type `u`.
    U16(u16),
    /// Wire type `I`.
    I32(i32),
    /// Wire type `i`.
    U32(u32),
    /// Wire type `l`.
    I64(i64),
    /// Wire type `f`. Only finite values can be published.
    F32(f32),
    /// Wire type `d`. Only finite values can be published.
    F64(f64),
    /// Wire type `D`: `value` divided by ten to the power of `scale`.
    Decimal {
        /// The number of decimal places.
        scale: u8,
        /// The unscaled value.
        value: u32,
    },
    /// Wire type `S`, with valid UTF-8 content.
    String(String),
    /// Wire type `S`, with content that is not valid UTF-8.
    BinaryString(Bytes),
    /// Wire type `x`.
    Bytes(Bytes),
    /// Wire type `T`: by convention, seconds since the Unix epoch.
    Timestamp(u64),
    /// Wire type `A`.
    Array(Vec<FieldValue>),
    /// Wire type `F`.
    Table(Headers),
    /// Wire type `V`.
    Void,
    /// A received table or array nested deeper than [`Headers::MAX_DEPTH`].
    Deep(DeepValue),
}

/// A value that is nested too deeply to decode. It is republished byte for byte.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeepValue(pub(super) Bytes);

impl DeepValue {
    /// Returns the encoded value, starting with its type byte.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl FieldValue {
    /// Returns the value of an integer of any width.
    pub fn as_i64(&self) -> Option<i64> {
        Some(match *self {
            Self::I8(n) => n.into(),
            Self::U8(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I64(n) => n,
            _ => return None,
        })
    }

    /// Returns the content of a string or byte array, if it is valid UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// Returns the content of a string or byte array.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::String(text) => Some(text.as_bytes()),
            Self::BinaryString(bytes) | Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Creates a string field: [`String`](Self::String) if `bytes` is valid UTF-8, otherwise
    /// [`BinaryString`](Self::BinaryString).
    pub fn string(bytes: &[u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => text.into(),
            Err(_) => Self::BinaryString(Bytes::copy_from_slice(bytes)),
        }
    }
}

macro_rules! impl_from_for_field_value {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for FieldValue {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

impl_from_for_field_value!(bool => Bool, i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32,
    i64 => I64, f32 => F32, f64 => F64, &str => String, String => String, Bytes => Bytes,
    Vec<u8> => Bytes, Vec<FieldValue> => Array, Headers => Table);

/// An AMQP field table: the headers of a message, or the arguments of a queue or binding.
///
/// Names are case-sensitive, as in RabbitMQ.
#[doc(alias("FieldTable", "arguments"))]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Headers(pub(super) BTreeMap<ShortStr, FieldValue>);

impl Headers {
    /// The maximum nesting depth of tables and arrays in a header that you build.
    pub const MAX_DEPTH: usize = 32;

    /// Creates an empty table.
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Returns this table with `name` set to `value`.
    #[must_use]
    pub fn with(mut self, name: impl Into<ShortStr>, value: impl Into<FieldValue>) -> Self {
        self.insert(name, value);
        self
    }

    /// Sets `name` to `value` and returns the previous value.
    pub fn insert(
        &mut self,
        name: impl Into<ShortStr>,
        value: impl Into<FieldValue>,
    ) -> Option<FieldValue> {
        self.0.insert(name.into(), value.into())
    }

    /// Returns the value of `name`.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&FieldValue> {
        self.0.get(name.as_ref())
    }

    /// Removes `name` and returns its value.
    pub fn remove(&mut self, name: impl AsRef<[u8]>) -> Option<FieldValue> {
        self.0.remove(name.as_ref())
    }

    /// Retains only the entries for which `keep` returns `true`.
    pub fn retain(&mut self, mut keep: impl FnMut(&ShortStr, &FieldValue) -> bool) {
        self.0.retain(|name, value| keep(name, value));
    }

    /// Iterates over the entries, ordered by name.
    pub fn iter(&self) -> btree_map::Iter<'_, ShortStr, FieldValue> {
        self.0.iter()
    }

    /// Returns the number of entries.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns whether the table has no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<K: Into<ShortStr>, V: Into<FieldValue>> Extend<(K, V)> for Headers {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        self.0.extend(entries.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

impl<K: Into<ShortStr>, V: Into<FieldValue>> FromIterator<(K, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut headers = Self::new();
        headers.extend(entries);
        headers
    }
}

impl IntoIterator for Headers {
    type Item = (ShortStr, FieldValue);
    type IntoIter = btree_map::IntoIter<ShortStr, FieldValue>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Headers {
    type Item = (&'a ShortStr, &'a FieldValue);
    type IntoIter = btree_map::Iter<'a, ShortStr, FieldValue>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
