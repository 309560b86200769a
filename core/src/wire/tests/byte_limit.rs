//! Tests `Command::LimitBytes` through the frame filter.

use super::fixture::*;
use crate::{
    protocol::{Event, LARGE_BODY_THRESHOLD, SettleMethod},
    seeded,
    wire::{FilterOptions, frame::NO_PROPERTIES, method_id::*},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};
use std::collections::{BTreeMap, VecDeque};

const LARGE: usize = LARGE_BODY_THRESHOLD + 1;

/// Returns the tag, the body size and whether it was discarded, for each delivery in `bytes`.
fn receive_summaries(fixture: &mut FilterFixture, bytes: &[u8]) -> Vec<(u64, usize, bool)> {
    let summarize = |event| match event {
        Event::Delivered { tag, message, .. } => (tag, message.body().len(), false),
        Event::Discarded { tag, body_size, .. } => (tag, body_size, true),
        event => panic!("unexpected {event:?}"),
    };
    fixture.receive_deliveries(bytes).into_iter().map(summarize).collect()
}

#[test]
fn oversized_header_frame_is_delivered_intact_and_counts_toward_the_limit() {
    let properties = vec![0; 5 << 20];
    let mut fixture = FilterFixture::new(create_options(true));
    fixture.handle.limit_bytes(fixture.channel, 1 << 20, 1);
    let events = fixture.receive_deliveries(&encode_delivery(1, 1, &properties, 3));
    let [Event::Delivered { message, .. }] = &events[..] else { panic!("{events:?}") };
    assert!(message.encoded_properties()[..] == properties[..]);
    assert_eq!(message.body().len(), 3);
    let frames = [encode_delivery(1, 2, &properties, 3), encode_delivery(1, 3, NO_PROPERTIES, 3)];
    assert_eq!(
        receive_summaries(&mut fixture, &frames.concat()),
        [(2, properties.len() + 3, true), (3, 3, false)]
    );
}

#[test]
fn auto_ack_consumer_is_exempt() {
    let mut fixture = FilterFixture::new(FilterOptions::default());
    fixture.send(&encode_method(1, BASIC_CONSUME, &[b"\0\0\x01q\0\x02\0\0\0\0"])).unwrap();
    fixture.handle.limit_bytes(fixture.channel, 0, 0);
    let delivery = encode_delivery(1, 1, NO_PROPERTIES, LARGE);
    assert_eq!(receive_summaries(&mut fixture, &delivery), [(1, LARGE, false)]);
}

#[test]
fn reopened_channel_number_inherits_neither_limit_nor_usage() {
    let encode_large_delivery = |tag| encode_delivery(1, tag, NO_PROPERTIES, LARGE);
    let mut fixture = FilterFixture::new(FilterOptions::default());
    fixture.handle.limit_bytes(fixture.channel, LARGE, 0);
    fixture.receive(&[1, 2].map(encode_large_delivery).concat());
    fixture.send(&encode_method(1, CHANNEL_OPEN, &[&[0]])).unwrap();
    let channel = fixture.channel.advance();
    fixture.handle.register_channel(1, channel, &mut VecDeque::new());
    assert_eq!(receive_summaries(&mut fixture, &encode_large_delivery(1)), [(1, LARGE, false)]);
    fixture.handle.limit_bytes(channel, LARGE, 0);
    assert_eq!(receive_summaries(&mut fixture, &encode_large_delivery(2)), [(2, LARGE, false)]);
}

#[derive(Clone, Debug)]
enum Operation {
    Deliver { body_sizes: Vec<usize> },
    Settle { index: Index, method: SettleMethod },
    Limit { max_bytes: usize, min_messages: usize },
}

fn any_operation() -> impl Strategy<Value = Operation> {
    use SettleMethod::*;
    let body_size = prop_oneof![4 => 0..99_usize, 4 => LARGE - 2..3 * LARGE, 1 => Just(140_000)];
    let method = select(&[Ack, AckMultiple, Reject, RejectRequeue, NackRequeue]);
    prop_oneof![
        3 => vec(body_size, 1..4).prop_map(|body_sizes| Operation::Deliver { body_sizes }),
        3 => (any::<Index>(), method).prop_map(|(index, method)| Operation::Settle { index, method }),
        2 => (0..8 * LARGE, 0..3_usize)
            .prop_map(|(max_bytes, min_messages)| Operation::Limit { max_bytes, min_messages }),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn exactly_the_large_bodies_past_the_limit_are_discarded_in_tag_order(
        operations in vec(any_operation(), 1..16),
        merge_deliveries in any::<bool>(),
        max_read_size in 500..200_000_usize,
    ) {
        let mut fixture = FilterFixture::new(create_options(merge_deliveries));
        fixture.socket.chunk_sizes = [max_read_size].into();
        let mut limit = None;
        let mut is_exceeded = false;
        let mut unsettled_sizes = BTreeMap::new();
        let mut last_tag = 0;
        for operation in operations {
            match operation {
                Operation::Limit { max_bytes, min_messages } => {
                    fixture.handle.limit_bytes(fixture.channel, max_bytes, min_messages);
                    limit = Some((max_bytes, min_messages));
                    is_exceeded = false;
                }
                Operation::Settle { index, method } => {
                    let tag = index.index(last_tag as usize + 1) as u64 + 1;
                    fixture.send(&fixture.prepare_settlement(tag, method)).unwrap();
                    let first_tag = if method == SettleMethod::AckMultiple { 0 } else { tag };
                    unsettled_sizes.retain(|unsettled, _| !(first_tag..=tag).contains(unsettled));
                }
                Operation::Deliver { body_sizes } => {
                    let mut bytes = Vec::new();
                    let mut expected = Vec::new();
                    for size in body_sizes {
                        last_tag += 1;
                        if let Some((max_bytes, min_messages)) = limit && size >= LARGE {
                            is_exceeded |= unsettled_sizes.len() >= min_messages
                                && unsettled_sizes.values().sum::<usize>() + size > max_bytes;
                            if !is_exceeded {
                                unsettled_sizes.insert(last_tag, size);
                            }
                        }
                        expected.push((last_tag, size, is_exceeded && size >= LARGE));
                        bytes.extend(encode_delivery(1, last_tag, NO_PROPERTIES, size));
                    }
                    prop_assert_eq!(receive_summaries(&mut fixture, &bytes), expected);
                }
            }
        }
    }
}
