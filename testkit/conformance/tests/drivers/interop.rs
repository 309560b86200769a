//! Messages to and from pika, including those that the client libraries cannot parse.

use crate::pika::{
    self, encode_header_properties, encode_long_string, encode_short_string, encode_table_entry,
};
use rabbitkit_conformance::*;
use rabbitkit_core::{DeliveryMode, FieldValue, Headers, Properties, driver::FRAME_MAX};
use rabbitkit_testkit::live::json;

test_live_drivers!(
    pika_properties_and_header_types_round_trip,
    field_types_unsupported_by_pika_round_trip,
    unparsable_properties_survive_retry_and_dead_lettering,
    headers_exceeding_frame_max_are_handled_and_dead_lettered_intact,
);

/// Publishes a message to `q` with pika, and returns it as the handler received it.
fn receive_from_pika<D: Driver>(
    harness: &mut LiveHarness<D>,
    command: &str,
    input: &str,
) -> Message {
    let received = Recorder::new();
    let router = Router::new()
        .route(Queue::classic("q"), received.create_handler(|message: Message| message));
    harness.start(router.declare(Queue::classic("back")));
    pika::run_peer(&harness.namespace, command, input);
    harness.wait_for_entries(&received, 1).remove(0)
}

fn contains_subslice(bytes: &[u8], needle: &[u8]) -> bool {
    bytes.windows(needle.len()).any(|window| window == needle)
}

fn pika_properties_and_header_types_round_trip<D: Driver>(mut harness: LiveHarness<D>) {
    let received = receive_from_pika(&mut harness, "send", "");
    let mut message = Outgoing::new("", "back", "body")
        .content_type("text/plain")
        .priority(3)
        .correlation_id("correlation")
        .expires_after(secs(600))
        .message_id("id")
        .message_type("kind")
        .header("array", vec![1.into(), "two".into(), FieldValue::Array(vec![FieldValue::Void])])
        .header("bool", true)
        .header("bytes", vec![0_u8, 0xff])
        .header("decimal", FieldValue::Decimal { scale: 2, value: 314 })
        .header("int", -7)
        .header("long", 1_i64 << 40)
        .header("string", "héllo")
        .header("table", Headers::new().with("inner", Headers::new().with("k", "v")))
        .header("time", FieldValue::Timestamp(1_700_000_000))
        .header("void", FieldValue::Void);
    let properties = message.properties_mut();
    properties.content_encoding = Some("identity".into());
    properties.delivery_mode = Some(DeliveryMode::Persistent);
    properties.reply_to = Some("replies".into());
    properties.timestamp = Some(1_700_000_000);
    // RabbitMQ has validated `user_id` against the connection's user.
    properties.user_id = Some(received.properties().user_id.clone().unwrap());
    properties.app_id = Some("app".into());
    assert_eq!((received.properties(), &received.body()[..]), (&*properties, &b"body"[..]));

    D::send(&harness.publisher(), message).unwrap();
    pika::run_peer(&harness.namespace, "receive", "");
}

fn field_types_unsupported_by_pika_round_trip<D: Driver>(mut harness: LiveHarness<D>) {
    let longest_name = "z".repeat(255);
    let fields: [(&str, u8, &[u8], FieldValue); 9] = [
        ("a", b'b', &[0xfe], (-2_i8).into()),
        ("b", b'B', &[0xfe], 254_u8.into()),
        ("c", b's', &[0xff, 0xfd], (-3_i16).into()),
        ("d", b'u', &[0xff, 0xfd], 65_533_u16.into()),
        ("e", b'i', &[0xff; 4], u32::MAX.into()),
        ("f", b'f', &[0x3f, 0xc0, 0, 0], 1.5_f32.into()),
        ("g", b'd', &[0xc0, 0x02, 0, 0, 0, 0, 0, 0], (-2.25_f64).into()),
        ("h", b'S', &[0, 0, 0, 1, 0xff], FieldValue::BinaryString(vec![0xff].into())),
        (&longest_name, b'l', &[0x80, 0, 0, 0, 0, 0, 0, 0], i64::MIN.into()),
    ];
    let entries = fields
        .iter()
        .flat_map(|(name, kind, encoded, _)| encode_table_entry(name.as_bytes(), *kind, encoded));
    // The property flags for `headers`, `message_id` and `cluster_id`.
    let encoded = [
        vec![0x20, 0x84],
        encode_long_string(&Vec::from_iter(entries)),
        encode_short_string(b"id"),
        encode_short_string(b"c"),
    ]
    .concat();
    let mut properties = Properties::default();
    properties.headers = fields.into_iter().map(|(name, .., value)| (name, value)).collect();
    properties.message_id = Some("id".into());
    properties.cluster_id = Some("c".into());

    let received = receive_from_pika(
        &mut harness,
        "send_encoded",
        &pika::encode_input_line("", b"q", &encoded, ""),
    );
    assert_eq!(received.properties(), &properties);

    let mut message = Outgoing::new("", "back", "");
    *message.properties_mut() = properties;
    D::send(&harness.publisher(), message).unwrap();
    assert_eq!(
        pika::run_peer(&harness.namespace, "receive_encoded", ""),
        pika::encode_hex(&encoded)
    );
}

struct UnparsableMessage {
    name: &'static str,
    routing_key: &'static [u8],
    properties: Vec<u8>,
    /// Byte sequences that the encoded properties must contain after each retry and dead-lettering.
    expected_fragments: Vec<Vec<u8>>,
}

fn create_unparsable_messages() -> Vec<UnparsableMessage> {
    const BINARY: &[u8] = b"\xff\xfe\x80binary";
    let encode_nested_table = |depth: u32| {
        // Each level is a six-byte table entry with an empty name that contains the next level.
        let encode_level =
            |inner_depth: u32| [&[0, b'F'][..], &(6 * inner_depth).to_be_bytes()].concat();
        encode_table_entry(
            b"deep",
            b'F',
            &encode_long_string(&Vec::from_iter((0..depth).rev().flat_map(encode_level))),
        )
    };
    let text = encode_table_entry(b"text", b'S', &encode_long_string(BINARY));
    let trailing_entry = encode_table_entry(b"zlater", b't', &[1]);
    let header_case = |name, entry: Vec<u8>| UnparsableMessage {
        name,
        routing_key: b"key",
        properties: encode_header_properties(&[&entry[..], &trailing_entry].concat()),
        expected_fragments: vec![entry, trailing_entry.clone()],
    };
    let id_case = |name, id: &[u8]| {
        let expected_fragments = vec![
            [
                encode_short_string(id),
                encode_short_string(b"replies"),
                encode_short_string(id),
                vec![0, 0, 0, 0, 1, 2, 3, 4],
            ]
            .concat(),
        ];
        // The property flags for `correlation_id`, `reply_to`, `message_id` and `timestamp`.
        UnparsableMessage {
            name,
            routing_key: b"key",
            properties: [&[0x06, 0xc0], &expected_fragments[0][..]].concat(),
            expected_fragments,
        }
    };
    vec![
        header_case("binary string", text.clone()),
        header_case(
            "binary string in an array",
            encode_table_entry(b"array", b'A', &encode_long_string(&[&text[5..], b"V"].concat())),
        ),
        header_case("binary header name", encode_table_entry(BINARY, b'V', &[])),
        header_case("NUL in a header name", encode_table_entry(b"a\0b", b'V', &[])),
        header_case("70 deep", encode_nested_table(70)),
        header_case("1,000 deep", encode_nested_table(1000)),
        header_case("20,000 deep", encode_nested_table(20_000)),
        id_case("binary ids", BINARY),
        id_case("NUL in ids", b"a\0b"),
        UnparsableMessage {
            name: "binary content type",
            routing_key: b"key",
            properties: [
                vec![0xa0, 0],
                encode_short_string(BINARY),
                encode_long_string(&trailing_entry),
            ]
            .concat(),
            expected_fragments: vec![encode_short_string(BINARY), trailing_entry.clone()],
        },
        UnparsableMessage { routing_key: BINARY, ..header_case("binary routing key", text) },
    ]
}

/// Returns a handler that records each attempt and fails with a transient error.
fn create_failing_handler(
    received: &Recorder<(u32, Message)>,
) -> impl Fn(Attempt, Message) -> HandlerFuture + use<> {
    let received = received.clone();
    move |Attempt(attempt), message| {
        received.push((attempt, message));
        finish_now(Err(Failure::transient("no")))
    }
}

fn unparsable_properties_survive_retry_and_dead_lettering<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let cases = create_unparsable_messages();
    let queue = Queue::quorum("q").bind(Exchange::fanout("in"), "");
    harness.start(
        Router::new()
            .route(queue.retry(Retry::after([millis(50)])), create_failing_handler(&received)),
    );
    let lines = cases
        .iter()
        .map(|case| pika::encode_input_line("in", case.routing_key, &case.properties, case.name));
    pika::run_peer(&harness.namespace, "send_encoded", &String::from_iter(lines));
    let dead_letters = harness.wait_for_dead_letters("q", cases.len());
    let received = received.entries();

    for UnparsableMessage { name, routing_key, expected_fragments, .. } in cases {
        let is_intact = |message: &Message| {
            expected_fragments
                .iter()
                .all(|fragment| contains_subslice(message.encoded_properties(), fragment))
        };
        let attempts = received.iter().filter(|(_, message)| message.body() == name);
        let attempts: Vec<_> = attempts
            .map(|(attempt, message)| (*attempt, message.routing_key_bytes(), is_intact(message)))
            .collect();
        assert_eq!(attempts, [(1, routing_key, true), (2, routing_key, true)], "{name}");
        let dead_letter =
            dead_letters.iter().find(|dead_letter| dead_letter.message.body() == name).expect(name);
        let original_routing_key =
            dead_letter.message.header("x-rabbitkit-original-routing-key").unwrap();
        assert_eq!(
            (original_routing_key.as_bytes(), is_intact(&dead_letter.message)),
            (Some(routing_key), true),
            "{name}"
        );
    }
    assert_eq!(harness.proxy.accepted_count(), 2);
}

fn headers_exceeding_frame_max_are_handled_and_dead_lettered_intact<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    let received = Recorder::new();
    let padding = vec![b'x'; FRAME_MAX - 50];
    harness.start(Router::new().route(Queue::quorum("q"), create_failing_handler(&received)));
    let expiring =
        json!({"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"});
    let queue = json!({"durable": true, "arguments": expiring});
    harness.namespace.management().put(&["queues", harness.namespace.name(), "expiring"], queue);
    let properties = encode_header_properties(&encode_table_entry(
        b"filler",
        b'x',
        &encode_long_string(&padding),
    ));
    pika::run_peer(
        &harness.namespace,
        "send_encoded",
        &pika::encode_input_line("", b"expiring", &properties, "body"),
    );

    let dead_letter = harness.wait_for_dead_letters("q", 1).remove(0).message;
    let (_, handled) = received.entries().remove(0);
    assert!(handled.encoded_properties().len() > FRAME_MAX);
    for message in [handled, dead_letter] {
        assert!(
            message.header("filler") == Some(padding.clone().into()) && message.body() == "body"
        );
    }
    assert_eq!(harness.proxy.accepted_count(), 2);
}
