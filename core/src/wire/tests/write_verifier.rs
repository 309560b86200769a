//! Tests the frame filter under a mock library that defers, drops, repeats and reorders writes.

use super::fixture::*;
use crate::{
    message::Publication,
    protocol::{Event, SettleMethod},
    seeded,
    wire::{FilterOptions, method_id::*, write_verifier::CHECK_INTERVAL},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};
use std::{collections::VecDeque, io::ErrorKind};

fn create_fixture() -> FilterFixture {
    FilterFixture::new(FilterOptions::default())
}

/// Returns a message that differs from the others only in its content, not in its route or size.
fn create_message(number: u8) -> Publication {
    Publication {
        exchange: "shop".into(),
        routing_key: "order".into(),
        properties: vec![0x08, 0, number].into(),
        body: vec![number].into(),
        mandatory: true,
    }
}

fn encode_channel_close() -> Vec<u8> {
    encode_method(1, CHANNEL_CLOSE, &[b"\0\xc8\0\0\0\0\0"])
}

/// Asserts that writing `bytes` fails the connection, with `expected` in the cause.
#[track_caller]
fn assert_rejected(fixture: &mut FilterFixture, bytes: &[u8], expected: &str) {
    fixture.socket.written.clear();
    assert!(fixture.send(bytes).is_err());
    assert!(fixture.send(HEARTBEAT_FRAME).is_err(), "the failure must be permanent");
    assert!(fixture.socket.written.is_empty());
    let events = fixture.drain_events();
    let [Event::Disconnected { cause, .. }] = &events[..] else { panic!("{events:?}") };
    assert!(cause.to_string().contains(expected), "{cause}");
}

#[test]
fn dropped_publish_fails_the_connection_before_the_next_is_sent() {
    let mut fixture = create_fixture();
    let publishes = prepare_publishes(1, &fixture.expected_writes, &[1, 2, 3].map(create_message));
    fixture.send(&publishes[0]).unwrap();
    let expected = "wrote publish 3 (1 bytes) on channel 1; expected publish 2 (1 bytes)";
    assert_rejected(&mut fixture, &publishes[2], expected);
}

#[test]
fn altered_publish_is_rejected() {
    let alterations: [fn(&mut Publication); _] = [
        |message| message.exchange = "other".into(),
        |message| message.routing_key = "other".into(),
        |message| message.mandatory = false,
        |message| message.body.clear(),
    ];
    for alter in alterations {
        let mut fixture = create_fixture();
        let mut message = create_message(1);
        fixture.expected_writes.expect_publishes(&[message.clone()]);
        alter(&mut message);
        let bytes = prepare_publishes(1, &Default::default(), &[message]).concat();
        assert_rejected(&mut fixture, &bytes, "expected publish 1");
    }
}

#[test]
fn dropped_reject_is_not_covered_by_a_multiple_ack() {
    let mut fixture = create_fixture();
    fixture.prepare_settlement(1, SettleMethod::RejectRequeue);
    let ack = fixture.prepare_settlement(2, SettleMethod::AckMultiple);
    let expected = "wrote AckMultiple of delivery tag 2 on channel 1; \
                    expected RejectRequeue of delivery tag 1";
    assert_rejected(&mut fixture, &ack, expected);
}

#[test]
fn dropped_ack_is_detected_at_channel_close() {
    let mut fixture = create_fixture();
    fixture.prepare_settlement(1, SettleMethod::Ack);
    assert_rejected(&mut fixture, &encode_channel_close(), "expected Ack of delivery tag 1");
}

#[test]
fn dropped_last_ack_is_detected_after_the_write_timeout() {
    let mut fixture = create_fixture();
    fixture.prepare_settlement(1, SettleMethod::Ack);
    for _ in 0..2 {
        fixture.clock.0 += CHECK_INTERVAL;
        fixture.send(HEARTBEAT_FRAME).unwrap();
    }
    fixture.clock.0 += CHECK_INTERVAL;
    assert_rejected(&mut fixture, HEARTBEAT_FRAME, "wrote nothing for 30s on channel 1");
}

#[test]
fn suspended_process_keeps_its_connection() {
    let mut fixture = create_fixture();
    let publishes = prepare_publishes(1, &fixture.expected_writes, &[1, 2].map(create_message));
    for bytes in [HEARTBEAT_FRAME, HEARTBEAT_FRAME, &publishes[0], &publishes[1]] {
        fixture.clock.0 += 10 * CHECK_INTERVAL;
        fixture.send(bytes).unwrap();
    }
}

#[test]
fn writes_are_not_awaited_between_the_brokers_close_and_its_response() {
    let mut fixture = create_fixture();
    fixture.prepare_settlement(1, SettleMethod::Ack);
    fixture.receive(&encode_channel_close());
    for _ in 0..4 {
        fixture.clock.0 += 10 * CHECK_INTERVAL;
        fixture.send(HEARTBEAT_FRAME).unwrap();
    }
    fixture.send(&encode_channel_close()).unwrap();
}

#[test]
fn write_timeout_does_not_run_while_the_socket_is_full() {
    let mut fixture = create_fixture();
    let ack = fixture.prepare_settlement(1, SettleMethod::Ack);
    fixture.socket.chunk_sizes = [0].into();
    fixture.clock.0 += CHECK_INTERVAL;
    assert_eq!(fixture.send(HEARTBEAT_FRAME).unwrap_err().kind(), ErrorKind::WouldBlock);
    fixture.clock.0 += 10 * CHECK_INTERVAL;
    fixture.socket.chunk_sizes = [usize::MAX].into();
    for bytes in [HEARTBEAT_FRAME, HEARTBEAT_FRAME, &ack] {
        fixture.send(bytes).unwrap();
    }
    fixture.clock.0 += 10 * CHECK_INTERVAL;
    fixture.send(HEARTBEAT_FRAME).unwrap();
}

#[test]
fn writes_may_be_dropped_when_the_broker_closes_the_channel() {
    let mut fixture = create_fixture();
    let stale = prepare_publishes(1, &fixture.expected_writes, &[1, 2].map(create_message));
    fixture.send(&encode_method(1, CHANNEL_CLOSE_OK, &[])).unwrap();
    for _ in 0..4 {
        fixture.clock.0 += CHECK_INTERVAL;
        fixture.send(HEARTBEAT_FRAME).unwrap();
    }
    let channel = fixture.channel.advance();
    let expected_writes = fixture.handle.register_channel(1, channel, &mut VecDeque::new());
    fixture.send(&prepare_publishes(1, &expected_writes, &[create_message(3)]).concat()).unwrap();
    assert_rejected(&mut fixture, &stale[1], "expected no publish or settlement");
}

/// What the mock library does to its queue of writes.
#[derive(Clone, Debug)]
enum Fault {
    Drop(Index),
    Repeat(Index),
    /// Moves a write to the end of the queue.
    Defer(Index),
    Swap(Index, Index),
}

fn any_fault() -> impl Strategy<Value = Fault> {
    prop_oneof![
        any::<Index>().prop_map(Fault::Drop),
        any::<Index>().prop_map(Fault::Repeat),
        any::<Index>().prop_map(Fault::Defer),
        any::<(Index, Index)>().prop_map(|(first, second)| Fault::Swap(first, second)),
    ]
}

/// Generates a settlement, or `None` for a publish.
fn any_write() -> impl Strategy<Value = Option<SettleMethod>> {
    use SettleMethod::*;
    proptest::option::of(select(&[Ack, AckMultiple, Reject, RejectRequeue, NackRequeue]))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn broker_receives_only_a_prefix_of_the_transports_writes(
        writes in vec(any_write(), 4..12),
        faults in vec(any_fault(), 0..3),
    ) {
        let mut fixture = create_fixture();
        let mut correct_queue = Vec::new();
        let mut expected = Vec::new();
        for (write, number) in writes.into_iter().zip(1..) {
            if let Some(method) = write {
                correct_queue.push(fixture.prepare_settlement(number.into(), method));
                expected.push(encode_settlement(number.into(), method));
            } else {
                let message = create_message(number);
                expected.push(encode_publish(1, &message, &message.properties));
                correct_queue.extend(prepare_publishes(1, &fixture.expected_writes, &[message]));
            }
        }
        let mut queue = correct_queue.clone();
        for fault in faults {
            let len = queue.len();
            match fault {
                Fault::Drop(index) => drop(queue.remove(index.index(len))),
                Fault::Repeat(index) => queue.insert(index.index(len), index.get(&queue).clone()),
                Fault::Defer(index) => queue[index.index(len)..].rotate_left(1),
                Fault::Swap(first, second) => queue.swap(first.index(len), second.index(len)),
            }
        }
        for frames in [&mut queue, &mut correct_queue, &mut expected] {
            frames.push(encode_channel_close());
        }

        // The mock library ignores errors, and writes on.
        for bytes in &queue {
            let _ = fixture.send(bytes);
        }
        let correct_count = queue.iter().zip(&correct_queue).take_while(|(a, b)| a == b).count();
        prop_assert_eq!(&fixture.socket.written, &expected[..correct_count].concat());
        let is_disconnected = matches!(fixture.drain_events()[..], [Event::Disconnected { .. }]);
        prop_assert_eq!(is_disconnected, queue != correct_queue);
    }
}
