//! Tests the encoding and decoding of properties and field tables.

use super::*;
use crate::seeded;
use bytes::Bytes;
use proptest::{collection::vec, option, prelude::*, sample::Index};

fn arbitrary_bytes(len: std::ops::Range<usize>) -> impl Strategy<Value = Bytes> {
    vec(any::<u8>(), len).prop_map(Bytes::from)
}

fn arbitrary_short_str() -> impl Strategy<Value = ShortStr> {
    prop_oneof![9 => arbitrary_bytes(0..4), 1 => arbitrary_bytes(255..256)].prop_map(ShortStr::from)
}

fn arbitrary_value() -> impl Strategy<Value = FieldValue> {
    let finite32 = any::<u32>().prop_map(f32::from_bits).prop_filter("finite", |x| x.is_finite());
    let finite64 = any::<u64>().prop_map(f64::from_bits).prop_filter("finite", |x| x.is_finite());
    let leaf = prop_oneof![
        any::<bool>().prop_map_into(),
        any::<i8>().prop_map_into(),
        any::<u8>().prop_map_into(),
        any::<i16>().prop_map_into(),
        any::<u16>().prop_map_into(),
        any::<i32>().prop_map_into(),
        any::<u32>().prop_map_into(),
        any::<i64>().prop_map_into(),
        finite32.prop_map_into(),
        finite64.prop_map_into(),
        any::<(u8, u32)>().prop_map(|(scale, value)| FieldValue::Decimal { scale, value }),
        any::<u64>().prop_map(FieldValue::Timestamp),
        arbitrary_bytes(0..4).prop_map(|bytes| FieldValue::string(&bytes)),
        arbitrary_bytes(0..4).prop_map_into(),
        Just(FieldValue::Void),
    ];
    leaf.prop_recursive(4, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map_into(),
            vec((arbitrary_short_str(), inner), 0..4)
                .prop_map(|entries| Headers::from_iter(entries).into()),
        ]
    })
}

prop_compose! {
    fn properties()(
        texts in prop::array::uniform10(option::of(arbitrary_short_str())),
        headers in vec((arbitrary_short_str(), arbitrary_value()), 0..5),
        delivery_mode in option::of(prop_oneof![Just(DeliveryMode::Transient), Just(DeliveryMode::Persistent)]),
        (priority, timestamp) in any::<(Option<u8>, Option<u64>)>(),
    ) -> Properties {
        let [content_type, content_encoding, correlation_id, reply_to, expiration, rest @ ..] = texts;
        let [message_id, message_type, user_id, app_id, cluster_id] = rest;
        Properties {
            content_type, content_encoding, headers: Headers::from_iter(headers), delivery_mode,
            priority, correlation_id, reply_to, expiration, message_id, timestamp, message_type,
            user_id, app_id, cluster_id,
        }
    }
}

fn create_message(properties: Bytes) -> Message {
    Message::from_wire(b"", b"", properties, Bytes::new())
}

/// Returns an encoded table, without its length, whose only entry is `leaf` inside `depth` arrays.
fn build_nested_table(depth: usize, leaf: &[u8]) -> Vec<u8> {
    let mut table = b"\x01n".to_vec();
    for inner_depth in (0..depth).rev() {
        table.push(b'A');
        table.extend(((5 * inner_depth + leaf.len()) as u32).to_be_bytes());
    }
    [&table, leaf].concat()
}

fn encode_table(headers: &Headers) -> Result<Vec<u8>, InvalidMessage> {
    let mut out = Vec::new();
    table::encode(headers, &mut out).map(|()| out.split_off(4))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn properties_round_trip_when_decoded_or_peeked(sent in properties()) {
        let message = create_message(sent.encode().unwrap());
        prop_assert_eq!(message.properties(), &sent);
        prop_assert_eq!(message.message_id(), sent.message_id.as_ref().and_then(ShortStr::to_str));
        let indexes = [PropertyIndex::ContentType, PropertyIndex::ContentEncoding, PropertyIndex::MessageType];
        let expected = [&sent.content_type, &sent.content_encoding, &sent.message_type]
            .map(|property| property.as_ref().map(ShortStr::as_bytes));
        prop_assert_eq!(peek_properties(message.encoded_properties(), indexes), expected);
        for (name, value) in &sent.headers {
            prop_assert_eq!(message.header(name), Some(value.clone()));
        }
        let lengths = sent.headers.iter().map(|(name, value)| table::compute_entry_size(name, value));
        prop_assert_eq!(lengths.sum::<usize>(), encode_table(&sent.headers).unwrap().len());
    }

    #[test]
    fn corrupted_properties_decode_and_reencode(
        sent in properties(),
        corruptions in vec(any::<(Index, u8)>(), 0..4),
        end in option::of(any::<Index>()),
        random_bytes in arbitrary_bytes(0..40),
    ) {
        let mut corrupted = sent.encode().unwrap().to_vec();
        for (index, byte) in corruptions {
            *index.get_mut(&mut corrupted) = byte;
        }
        corrupted.truncate(end.map_or(usize::MAX, |end| end.index(corrupted.len())));
        for wire in [corrupted.into(), random_bytes] {
            let message = create_message(wire);
            prop_assert_eq!(message.header("no such header"), None);
            match message.properties().encode() {
                Ok(reencoded) => prop_assert_eq!(&Properties::decode(&reencoded), message.properties()),
                Err(error) => prop_assert!(matches!(error, InvalidMessage::NotFinite { .. }), "{}", error),
            }
        }
    }
}

#[test]
fn received_table_of_any_depth_reencodes_identically() {
    for depth in (0..2 * Headers::MAX_DEPTH).chain([1_000_000]) {
        let table = build_nested_table(depth, b"V");
        assert!(encode_table(&table::decode(&table)).unwrap() == table, "depth {depth}");
    }
}

#[test]
fn table_over_max_depth_returns_error_with_header_name() {
    let build = |depth| {
        let value = (1..depth).fold(FieldValue::Void, |inner, _| vec![inner].into());
        encode_table(&Headers::new().with("n", value))
    };
    assert!(build(Headers::MAX_DEPTH).is_ok());
    assert_eq!(build(Headers::MAX_DEPTH + 1), Err(InvalidMessage::TooDeep { header: "n".into() }));
}

#[test]
fn bytes_after_unreadable_entry_are_preserved() {
    let unreadable = [&build_nested_table(3, b"?")[..], b"\x01zV"].concat();
    let headers = table::decode(&[b"\x01at\x01", &unreadable[..]].concat());
    let expected =
        Headers::new().with("a", true).with("x-rabbitkit-unreadable-headers", unreadable);
    assert_eq!(headers, expected);
}

/// The tables are large enough that a quadratic algorithm would not finish.
#[test]
fn very_wide_tables_decode_and_encode_in_linear_time() {
    const WIDTH: u32 = 100_000;
    let entry = |number: u32| [&[4][..], &number.to_be_bytes(), b"V"].concat();
    let table = Vec::from_iter((0..WIDTH).flat_map(entry));
    assert!(encode_table(&table::decode(&table)).unwrap() == table);
    assert_eq!(table::find(&table, &(WIDTH - 1).to_be_bytes()), Some(FieldValue::Void));
    let array = build_nested_table(Headers::MAX_DEPTH - 1, &[b'V'; 1_000_000]);
    assert!(encode_table(&table::decode(&array)).unwrap() == array);
}
