//! Tests that messages and events survive any split of the byte streams.

use super::fixture::*;
use crate::{
    AmqpError, ConnectionError, Properties,
    message::{FRAME_MAX, Publication},
    protocol::{Event, Generation},
    seeded,
    wire::{frame::NO_PROPERTIES, handle::ControlEvent, method_id::*, *},
};
use proptest::{collection::vec, prelude::*, sample::Index};
use std::{
    collections::VecDeque,
    io::ErrorKind,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Wake,
    time::Duration,
};

/// The sizes of the socket's transfers and of the library's buffers, each used in a cycle.
#[derive(Clone, Debug)]
struct ChunkSizes {
    socket: Vec<usize>,
    library: Vec<usize>,
}

fn any_chunk_sizes() -> impl Strategy<Value = ChunkSizes> {
    let size = || prop_oneof![1..12_usize, 12..300_usize, 300..400_000_usize];
    // The last size of each cycle bounds the test's duration.
    let socket = (vec(prop_oneof![Just(0), size()], 0..8), vec(100..400_000_usize, 1));
    let library = (vec(size(), 0..8), vec(100..400_000_usize, 1));
    (socket, library).prop_map(|(socket, library)| ChunkSizes {
        socket: [socket.0, socket.1].concat(),
        library: [library.0, library.1].concat(),
    })
}

/// Returns the library's bytes and the control events for `bytes`, up to EOF or the first error.
fn receive_until_error(
    bytes: &[u8],
    merge_deliveries: bool,
    chunk_sizes: &ChunkSizes,
) -> (Vec<u8>, Vec<ControlEvent>) {
    let FilterFixture { mut filter, handle, mut socket, mut clock, .. } =
        FilterFixture::new(create_options(merge_deliveries));
    socket.incoming.extend(bytes);
    socket.chunk_sizes = chunk_sizes.socket.clone().into();
    socket.is_closed = true;
    let mut output = Vec::new();
    let mut buf = vec![0; 400_000];
    for size in chunk_sizes.library.iter().cycle() {
        match filter.read(&mut socket, &mut buf[..*size], &mut clock) {
            Ok(0) => panic!("EOF must be reported as an error"),
            Ok(count) => output.extend_from_slice(&buf[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => break,
        }
    }
    let mut events = VecDeque::new();
    handle.events.take_batch(None, &mut events);
    (output, events.into())
}

#[derive(Clone, Debug)]
struct MessageShape {
    routing_key: Vec<u8>,
    properties_size: usize,
    body_size: usize,
}

impl MessageShape {
    /// Returns bytes that are not valid properties, and contain the frame end marker.
    fn create_properties(&self) -> Vec<u8> {
        b"\xffprop\xce\0".repeat(self.properties_size / 7 + 1)[..self.properties_size].to_vec()
    }

    fn create_body(&self) -> Vec<u8> {
        b"\x01body\xce\0".repeat(self.body_size / 7 + 1)[..self.body_size].to_vec()
    }
}

fn any_shape(max_properties_size: usize) -> impl Strategy<Value = MessageShape> {
    let properties_size =
        prop_oneof![9 => 2..40_usize, 1 => max_properties_size - 2..=max_properties_size];
    let body_size = prop_oneof![
        2 => Just(0),
        7 => 1..300_usize,
        2 => 16_300..16_400_usize,
        1 => FRAME_MAX - 60..3 * FRAME_MAX,
    ];
    (vec(any::<u8>(), 0..6), properties_size, body_size).prop_map(
        |(routing_key, properties_size, body_size)| MessageShape {
            routing_key,
            properties_size,
            body_size,
        },
    )
}

fn any_publication() -> impl Strategy<Value = Publication> {
    let shape = any_shape(Publication::max_properties_size(FRAME_MAX));
    (shape, "a{0,1}", "[a-z]{0,3}", any::<bool>()).prop_map(
        |(shape, exchange, routing_key, mandatory)| Publication {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            properties: shape.create_properties().into(),
            body: shape.create_body().into(),
            mandatory,
        },
    )
}

#[derive(Clone, Debug)]
enum BrokerOutput {
    Deliver(MessageShape),
    Return(MessageShape),
    Confirm { tag: u64, multiple: bool, is_ack: bool },
    CloseChannel,
    Blocked,
    Heartbeat,
}

fn any_broker_output() -> impl Strategy<Value = (u16, BrokerOutput)> {
    use BrokerOutput::*;
    let confirm = |(tag, multiple, is_ack)| Confirm { tag, multiple, is_ack };
    let output = prop_oneof![
        3 => any_shape(FRAME_MAX + 2000).prop_map(Deliver),
        1 => any_shape(FRAME_MAX - 20).prop_map(Return),
        1 => any::<(u64, bool, bool)>().prop_map(confirm),
        1 => prop_oneof![Just(CloseChannel), Just(Blocked), Just(Heartbeat)],
    ];
    (1..4_u16, output)
}

impl BrokerOutput {
    /// Returns the frames on `channel`, and the control event that they must produce.
    fn encode(&self, channel: u16) -> (Vec<u8>, Option<ControlEvent>) {
        let encode_message = |id, arguments: &[u8], shape: &MessageShape| {
            let routing_key = encode_short_string(&shape.routing_key);
            let method = encode_method(channel, id, &[arguments, b"\x04shop", &routing_key]);
            let content = encode_content(channel, &shape.create_properties(), &shape.create_body());
            [method, content].concat()
        };
        match *self {
            Self::Deliver(ref shape) => {
                (encode_message(BASIC_DELIVER, b"\x01c\0\0\0\0\0\0\0\x01\0", shape), None)
            }
            Self::Return(ref shape) => {
                let routing_key = shape.routing_key.clone().into();
                let properties = shape.create_properties().into();
                let event = ControlEvent::Returned { channel, routing_key, properties };
                (encode_message(BASIC_RETURN, b"\x01\x38\x08NO_ROUTE", shape), Some(event))
            }
            Self::Confirm { tag, multiple, is_ack } => {
                let id = if is_ack { BASIC_ACK } else { BASIC_NACK };
                let bytes = encode_method(channel, id, &[&tag.to_be_bytes(), &[multiple.into()]]);
                (bytes, Some(ControlEvent::Confirmed { channel, tag, multiple, is_ack }))
            }
            // The reply text ends inside a UTF-8 sequence.
            Self::CloseChannel => {
                let cause = AmqpError { code: 404, text: "no \u{fffd}".into() };
                let bytes =
                    encode_method(channel, CHANNEL_CLOSE, &[b"\x01\x94\x04no \xc3\0\0\0\0"]);
                (bytes, Some(ControlEvent::ChannelClosed { channel, cause }))
            }
            Self::Blocked => {
                let bytes = encode_method(0, CONNECTION_BLOCKED, &[b"\x03low"]);
                (bytes, Some(ControlEvent::Blocked("low".into())))
            }
            Self::Heartbeat => (HEARTBEAT_FRAME.to_vec(), None),
        }
    }
}

#[test]
fn only_consecutive_deliveries_on_one_channel_are_merged() {
    let bytes = [1, 1, 1, 2, 1].map(|channel| encode_delivery(channel, 1, NO_PROPERTIES, 10));
    let count_records = |merge_deliveries| -> Vec<usize> {
        let output = FilterFixture::new(create_options(merge_deliveries)).receive(&bytes.concat());
        let envelopes = parse_messages(&output).into_iter().map(|(_, envelope)| envelope);
        envelopes.map(|bytes| decode_deliveries(Generation::default(), bytes).count()).collect()
    };
    assert_eq!(count_records(true), [3, 1, 1]);
    assert_eq!(count_records(false), [1; 5]);
}

#[test]
fn small_body_in_several_frames_is_reassembled() {
    let mut fixture = FilterFixture::new(FilterOptions::default());
    fixture.receive(&encode_tune(frame::MIN_FRAME_MAX));
    let body = b"0123456789".repeat(1000);
    let mut bytes = encode_method(1, BASIC_GET_OK, &[&9_u64.to_be_bytes(), b"\x01\0\x01q\0\0\0\0"]);
    frame::put_header(&mut bytes, 1, body.len() as u64, NO_PROPERTIES);
    for chunk in body.chunks(frame::MIN_FRAME_MAX - frame::OVERHEAD) {
        frame::put(&mut bytes, frame::BODY, 1, &[chunk]);
    }
    let (_, envelope) = parse_messages(&fixture.receive(&bytes)).remove(0);
    let (tag, message) = decode_get_ok(envelope).unwrap();
    assert_eq!((tag, message.redelivered(), message.routing_key()), (9, true, "q"));
    assert!(message.body()[..] == body[..]);
}

#[test]
fn rpc_request_is_preceded_by_its_arrival_time() {
    let options = FilterOptions { timestamp_requests: true, ..FilterOptions::default() };
    let mut fixture = FilterFixture::new(options);
    let properties = Properties { reply_to: Some("caller".into()), ..Properties::default() };
    let request = encode_delivery(1, 1, &properties.encode().unwrap(), 10);
    fixture.clock.0 += Duration::from_secs(5);
    let events =
        fixture.receive_deliveries(&[request, encode_delivery(1, 2, NO_PROPERTIES, 10)].concat());
    let [Event::RequestArrived { time, .. }, Event::Delivered { .. }, Event::Delivered { .. }] =
        events[..]
    else {
        panic!("{events:?}");
    };
    assert_eq!(time, fixture.clock.0);
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn transport_is_woken_after_the_library_has_read_a_delivery() {
    let options = FilterOptions { wake_after_deliveries: true, ..FilterOptions::default() };
    let FilterFixture { mut filter, mut handle, mut socket, mut clock, .. } =
        FilterFixture::new(options);
    let flag = Arc::new(WakeFlag::default());
    handle.drain_events(Some(&flag.clone().into()), &mut VecDeque::new());
    socket.incoming.extend(encode_delivery(1, 1, NO_PROPERTIES, 10));
    let mut buf = [0; 1000];
    filter.read(&mut socket, &mut buf, &mut clock).unwrap();
    assert!(!flag.0.load(SeqCst), "the library has not dispatched the delivery yet");
    filter.read(&mut socket, &mut buf, &mut clock).unwrap_err();
    assert!(flag.0.load(SeqCst));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn split_reads_yield_the_same_deliveries_and_events(
        script in vec(any_broker_output(), 0..8),
        merge_deliveries in any::<bool>(),
        chunk_sizes in any_chunk_sizes(),
    ) {
        let (frames, expected_events): (Vec<_>, Vec<_>) =
            script.iter().map(|(channel, output)| output.encode(*channel)).unzip();
        let (output, events) = receive_until_error(&frames.concat(), merge_deliveries, &chunk_sizes);

        let eof_text = "unexpected EOF: the broker closed the TCP connection";
        let eof = ControlEvent::Disconnected(ConnectionError::Network(eof_text.into()));
        prop_assert!(events.into_iter().eq(expected_events.into_iter().flatten().chain([eof])));

        let expected = script.iter().filter_map(|(_, output)| match output {
            BrokerOutput::Deliver(shape) => {
                Some((shape.routing_key.clone(), shape.create_properties(), shape.create_body()))
            }
            _ => None,
        });
        let messages = parse_messages(&output);
        prop_assert!(merge_deliveries || messages.len() == expected.clone().count());
        let deliveries = messages.into_iter().flat_map(|(properties, envelope)| {
            assert_eq!(properties, NO_PROPERTIES);
            decode_deliveries(Generation::default(), envelope)
        });
        let actual = deliveries.map(|event| {
            let Event::Delivered { tag: 1, message, .. } = event else { panic!("{event:?}") };
            assert_eq!(message.exchange(), "shop");
            let routing_key = message.routing_key_bytes().to_vec();
            (routing_key, message.encoded_properties().to_vec(), message.body().to_vec())
        });
        prop_assert!(actual.eq(expected));
    }

    #[test]
    fn split_writes_send_every_publish_without_a_flush(
        script in vec((1..4_u16, vec(any_publication(), 0..6)), 0..4),
        chunk_sizes in any_chunk_sizes(),
    ) {
        let FilterFixture { mut filter, mut handle, mut socket, mut clock, mut channel, .. } =
            FilterFixture::new(FilterOptions::default());
        let expected_writes = [1, 2, 3]
            .map(|number| handle.register_channel(number, channel.advance(), &mut VecDeque::new()));
        let mut bytes = Vec::new();
        let mut expected = Vec::new();
        for (number, messages) in &script {
            let expected_writes = &expected_writes[usize::from(*number) - 1];
            bytes.extend(prepare_publishes(*number, expected_writes, messages).concat());
            for message in messages {
                expected.extend(encode_publish(*number, message, &message.properties));
            }
        }

        socket.chunk_sizes = chunk_sizes.socket.into();
        let mut remaining = &bytes[..];
        let mut sizes = chunk_sizes.library.iter().cycle();
        while !remaining.is_empty() && let Some(size) = sizes.next() {
            match filter.write(&mut socket, &remaining[..remaining.len().min(*size)], &mut clock) {
                Ok(0) => panic!("a library treats a zero-length write as EOF"),
                Ok(count) => remaining = &remaining[count..],
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
        }
        prop_assert!(socket.written == expected);
    }

    #[test]
    fn corrupt_input_ends_with_a_reported_cause(
        script in vec(any_broker_output(), 1..4),
        corruptions in vec(any::<(Index, u8)>(), 1..4),
        merge_deliveries in any::<bool>(),
        chunk_sizes in any_chunk_sizes(),
    ) {
        let frames = Vec::from_iter(script.iter().map(|(channel, output)| output.encode(*channel).0));
        let mut bytes = frames.concat();
        let prefix_size = bytes.len().min(200);
        for (index, byte) in corruptions {
            bytes[index.index(prefix_size)] = byte;
        }
        let (_, events) = receive_until_error(&bytes, merge_deliveries, &chunk_sizes);
        prop_assert!(matches!(events.last(), Some(ControlEvent::Disconnected(_))));
    }
}
