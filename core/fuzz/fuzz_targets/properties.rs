//! Fuzzes the property and field table codec. The input is a content header's property flags and
//! property list.

#![no_main]

use rabbitkit_core::{Bytes, InvalidMessage, Message, Properties, ShortStr};

/// The header in which decoding preserves a table from its first malformed entry on.
const UNREADABLE_HEADER: &str = "x-rabbitkit-unreadable-headers";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let message = Message::from_wire(b"", b"", Bytes::copy_from_slice(input), Bytes::new());
    assert_round_trip(message.properties());
    assert_peeked_properties_match(&message);
    assert_peeked_headers_match(&message);
});

/// Asserts that re-encoding loses nothing, and that a second round trip yields the same bytes.
fn assert_round_trip(decoded: &Properties) {
    let encoded = match decoded.encode() {
        Ok(encoded) => encoded,
        // RabbitMQ cannot parse NaN or an infinity, so encoding rejects them.
        Err(InvalidMessage::NotFinite { .. }) => return,
        Err(error) => panic!("cannot encode decoded properties: {error}"),
    };
    let redecoded = Properties::decode(&encoded);
    assert_eq!(&redecoded, decoded);
    assert_eq!(redecoded.encode(), Ok(encoded));
}

fn assert_peeked_properties_match(message: &Message) {
    let decoded = message.properties();
    for (peeked, expected) in [
        (message.message_id(), &decoded.message_id),
        (message.content_type(), &decoded.content_type),
        (message.content_encoding(), &decoded.content_encoding),
    ] {
        assert_eq!(peeked, expected.as_ref().and_then(ShortStr::to_str));
    }
}

/// Asserts that `Message::header`, which scans the encoded table, agrees with the decoded table.
fn assert_peeked_headers_match(message: &Message) {
    let headers = message.headers();
    for (name, expected) in headers {
        if name.as_bytes() != UNREADABLE_HEADER.as_bytes() {
            // `Debug` output is compared, because NaN is not equal to itself.
            assert_eq!(format!("{:?}", message.header(name)), format!("{:?}", Some(expected)));
        }
    }
    // Decoding stops at a malformed array, whereas the scan skips it and finds later entries.
    let is_table_well_formed = headers.get(UNREADABLE_HEADER).is_none();
    for name in ["", "a", "b"] {
        let is_peeked = message.header(name).is_some();
        assert!(!is_table_well_formed || is_peeked == headers.get(name).is_some(), "{name:?}");
    }
}
