//! Selects and encodes the headers that a signature covers.

use crate::{
    FieldValue, Headers, InvalidMessage, ShortStr,
    message::{normalize_name, table},
};
use std::{collections::BTreeSet, fmt};

/// A set of normalized header names. It includes every spelling of each name, because the `Header`
/// extractor would read any of them.
#[derive(Clone, Default)]
pub(super) struct SignedHeaders(BTreeSet<Vec<u8>>);

impl SignedHeaders {
    pub fn extend(&mut self, names: impl IntoIterator<Item: AsRef<str>>) {
        let names = names.into_iter();
        self.0.extend(names.map(|name| normalize_name(name.as_ref().as_bytes()).collect()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, name: &ShortStr) -> bool {
        !self.is_empty() && self.0.contains(&Vec::from_iter(normalize_name(name.as_bytes())))
    }

    /// Returns the input of the MAC: the names as a long string, then the matching entries of
    /// `headers` as a field table. It is stored data, so it must not change.
    pub fn encode_values(&self, headers: &Headers) -> Result<Vec<u8>, InvalidMessage> {
        let entries = headers.iter().filter(|(name, _)| self.contains(name));
        let entries: Headers =
            entries.map(|(name, value)| (name.clone(), canonicalize(value))).collect();
        let mut encoded = Vec::new();
        table::put_long_string(self.to_string().as_bytes(), &mut encoded);
        table::encode(&entries, &mut encoded)?;
        Ok(encoded)
    }
}

/// Removes the distinctions that a stream or a shovel may not preserve: the width of an integer,
/// and whether bytes are a string.
fn canonicalize(value: &FieldValue) -> FieldValue {
    match (value.as_i64(), value.as_bytes()) {
        (Some(number), _) => number.into(),
        (_, Some(bytes)) => FieldValue::string(bytes),
        _ => value.clone(),
    }
}

/// Writes the names in ascending order, separated by spaces.
impl fmt::Display for SignedHeaders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.iter().map(|name| String::from_utf8_lossy(name)).collect();
        f.write_str(&names.join(" "))
    }
}
