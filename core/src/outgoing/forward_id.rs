//! The message ids of forwarded messages.
//!
//! An id is a name-based UUID, so every attempt to handle one input derives the same id for the
//! same output, and different outputs never share an id. Deduplication stores hold these ids, so
//! the derivation must not change.

use crate::{FieldValue, Properties, ShortStr};
use uuid::Uuid;

const NAMESPACE: Uuid = Uuid::from_u128(0x6f1c_52a4_8d37_4b0e_9a65_c3e8_71d2_40bf);

/// Returns the UUID (version 5) of `parent_id` and `fields`.
pub(crate) fn derive_id(parent_id: &ShortStr, fields: &[&[u8]]) -> ShortStr {
    let mut name = Vec::new();
    for field in [parent_id.as_bytes()].iter().chain(fields) {
        name.extend((field.len() as u64).to_be_bytes());
        name.extend_from_slice(field);
    }
    Uuid::new_v5(&NAMESPACE, &name).to_string().into()
}

/// Derives an id from `id` that also covers the caller's changes from `initial` to `current`.
///
/// Unchanged headers are excluded, because a retry or a duplicate of the input can differ in them.
pub(super) fn derive_modified_id(
    id: &ShortStr,
    initial: &Properties,
    current: &Properties,
) -> ShortStr {
    let mut changes = current.clone();
    changes.headers.retain(|name, value| initial.headers.get(name) != Some(value));
    for (name, _) in &initial.headers {
        if current.headers.get(name).is_none() {
            changes.headers.insert(name.clone(), FieldValue::Void);
        }
    }
    // Properties that cannot be encoded fail the publish, so their id is never used.
    derive_id(id, &[&changes.encode().unwrap_or_default()])
}
