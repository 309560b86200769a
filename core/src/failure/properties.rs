//! Removes and restores the properties and headers that must not survive a republish unchanged.

use super::header_names as name;
use crate::{DeliveryMode, FieldValue, Properties, ShortStr};
use bytes::Bytes;

/// Removes the record of earlier failures, then applies [`prepare_for_republish`].
pub(crate) fn strip_broker_directives(properties: &mut Properties) {
    remove_failure_headers(properties);
    prepare_for_republish(properties);
}

/// Removes the headers in which rabbitkit and the broker record earlier failures.
pub(crate) fn remove_failure_headers(properties: &mut Properties) {
    properties.headers.retain(|header, _| {
        let header = header.as_bytes();
        let is_failure_header =
            name::FAILURE_HEADERS.iter().any(|known| known.as_bytes() == header);
        !(is_failure_header || name::is_death_header(header))
    });
}

/// Prepares the properties of a received message for republishing. Used for every retry, dead
/// letter, forward, replay and import.
///
/// Makes the message persistent, and removes everything that would make the broker expire it,
/// reject it or route it to more queues. `expiration`, `user_id` and `CC` move to
/// `x-rabbitkit-original-*` headers, from which a retry or a replay restores them. The failure
/// headers are kept.
pub(crate) fn prepare_for_republish(properties: &mut Properties) {
    properties.remove_delivery_counts();
    properties.delivery_mode = Some(DeliveryMode::Persistent);
    properties.headers.remove(name::STREAM_OFFSET);
    properties.headers.remove(name::DELAYED);
    properties.headers.remove("BCC");
    let to_field = |text: ShortStr| FieldValue::string(text.as_bytes());
    let original_values = [
        (name::ORIGINAL_EXPIRATION, properties.expiration.take().map(to_field)),
        (name::ORIGINAL_USER_ID, properties.user_id.take().map(to_field)),
        (name::ORIGINAL_CC, properties.headers.remove("CC")),
    ];
    properties
        .headers
        .extend(original_values.into_iter().filter_map(|(name, value)| Some((name, value?))));
}

/// Restores `expiration`, `user_id` and `CC` from the `x-rabbitkit-original-*` headers, and removes
/// the broker's dead-lettering headers.
pub(crate) fn restore_properties(properties: &mut Properties) {
    let headers = &mut properties.headers;
    headers.retain(|header, _| !name::is_death_header(header.as_bytes()));
    let mut take_header =
        |header| to_short_string_bytes(&headers.remove(header)?).map(ShortStr::from);
    properties.expiration = take_header(name::ORIGINAL_EXPIRATION).or(properties.expiration.take());
    properties.user_id = take_header(name::ORIGINAL_USER_ID).or(properties.user_id.take());
    if let Some(keys) = headers.remove(name::ORIGINAL_CC) {
        headers.insert("CC", keys);
    }
}

pub(crate) fn to_short_string_bytes(value: &FieldValue) -> Option<Bytes> {
    value.as_bytes().filter(|text| text.len() <= ShortStr::MAX_LEN).map(Bytes::copy_from_slice)
}

impl Properties {
    /// Removes the headers in which a quorum queue counts deliveries, such as `x-delivery-count`.
    /// The broker would pass them on unchanged in a republished message.
    pub fn remove_delivery_counts(&mut self) {
        for header in name::DELIVERY_COUNTS {
            self.headers.remove(header);
        }
    }
}
