//! Tests the handshake, heartbeats, closes and consumer tags.

use super::fixture::*;
use crate::{
    Config, ConnectionError, Headers,
    message::table,
    protocol::{Event, LARGE_BODY_THRESHOLD, ServerInfo, ServerProduct, ServerVersion},
    wire::{
        FilterOptions,
        frame::{self, NO_PROPERTIES},
        method_id::*,
    },
};
use std::{collections::VecDeque, time::Duration};

fn encode_start(product: &str, version: &str) -> Vec<u8> {
    let mut properties = Vec::new();
    let headers = Headers::new().with("product", product).with("version", version);
    table::encode(&headers, &mut properties).unwrap();
    encode_method(0, CONNECTION_START, &[&[0, 9], &properties, b"\0\0\0\x05PLAIN\0\0\0\x05en_US"])
}

#[track_caller]
fn get_disconnect_cause(fixture: &mut FilterFixture) -> ConnectionError {
    match &fixture.drain_events()[..] {
        [Event::Disconnected { cause, .. }, ..] => cause.clone(),
        events => panic!("unexpected {events:?}"),
    }
}

#[test]
fn start_ok_has_the_real_credentials() {
    let mut fixture = FilterFixture::new(FilterOptions::default());
    let arguments = b"\0\0\0\0\x05PLAIN\0\0\0\x0c\0guest\0guest\x05en_US";
    fixture.send(&encode_method(0, CONNECTION_START_OK, &[arguments])).unwrap();
    assert!(fixture.socket.written.ends_with(b"\x05PLAIN\0\0\0\x0b\0app\0s3cret\x05en_US\xce"));
}

#[test]
fn non_amqp_peer_is_reported() {
    let mut fixture = FilterFixture::with_config(&Config::default(), FilterOptions::default());
    assert!(fixture.receive(b"HTTP/1.1 400 Bad Request\r\n").is_empty());
    let expected = ConnectionError::Network(frame::create_malformed_error().to_string());
    assert_eq!(get_disconnect_cause(&mut fixture), expected);
}

#[test]
fn non_rabbitmq_server_is_rejected_before_login_unless_allowed() {
    let start = encode_start("LavinMQ", "2.4.1");
    let mut fixture = FilterFixture::with_config(&Config::default(), FilterOptions::default());
    assert!(fixture.receive(&start).is_empty());
    let expected = ConnectionError::UnsupportedServer { product: "LavinMQ".into() };
    assert_eq!(get_disconnect_cause(&mut fixture), expected);

    let allowing_configs = [
        Config::default().allow_non_rabbitmq(true),
        Config::from_url("amqp://host?allow_non_rabbitmq=true").unwrap(),
        Config::from_vars([("AMQP_URL", "amqp://host"), ("RABBITKIT_ALLOW_NON_RABBITMQ", "TRUE")])
            .unwrap(),
        #[cfg(feature = "json")]
        serde_json::from_str(r#"{"url": "amqp://host", "allow_non_rabbitmq": true}"#).unwrap(),
    ];
    for config in allowing_configs {
        let mut fixture = FilterFixture::with_config(&config, FilterOptions::default());
        assert!(!fixture.receive(&start).is_empty());
        fixture.receive(&encode_tune(8192));
        let mut events = VecDeque::new();
        fixture.handle.report_connected(&mut events);
        let version = ServerVersion::new(2, 4, 1);
        let expected = ServerInfo { product: ServerProduct::Other, version, frame_max: 8192 };
        assert!(matches!(events[0], Event::Connected { server, .. } if server == expected));
    }
    let error = Config::from_url("amqp://host?allow_non_rabbitmq=maybe").unwrap_err();
    assert!(error.to_string().contains("true or false"), "{error}");
}

#[test]
fn library_gets_a_heartbeat_when_no_inbound_bytes_are_forwarded() {
    let returned = [
        encode_method(1, BASIC_RETURN, &[b"\x01\x38\0\0\0"]),
        encode_content(1, NO_PROPERTIES, b"x"),
    ];
    let blocked = encode_method(0, CONNECTION_BLOCKED, &[b"\x03low"]);
    let discarded = encode_delivery(1, 1, NO_PROPERTIES, 4 * LARGE_BODY_THRESHOLD);
    let (discarded_start, discarded_rest) = discarded.split_at(LARGE_BODY_THRESHOLD);

    let mut fixture = FilterFixture::new(FilterOptions::default());
    fixture.handle.limit_bytes(fixture.channel, 0, 0);
    fixture.receive(discarded_start);
    for bytes in [discarded_rest, &returned.concat(), &blocked, &blocked[..5]] {
        fixture.clock.0 += Duration::from_secs(1);
        assert_eq!(fixture.receive(bytes), HEARTBEAT_FRAME);
    }
    assert!(fixture.receive(&blocked[5..]).is_empty(), "heartbeats are rate-limited");
    fixture.clock.0 += Duration::from_secs(1);
    assert!(fixture.receive(&[]).is_empty(), "a silent socket produces no heartbeat");
}

#[test]
fn confirms_are_forwarded_to_the_library() {
    let mut fixture = FilterFixture::new(FilterOptions::default());
    for id in [BASIC_ACK, BASIC_NACK] {
        let confirm = encode_method(1, id, &[&1_u64.to_be_bytes(), &[0]]);
        assert_eq!(fixture.receive(&confirm), confirm);
    }
}

#[test]
fn connection_close_from_the_broker_gets_close_ok() {
    let mut fixture = FilterFixture::new(FilterOptions::default());
    fixture.receive(&encode_method(0, CONNECTION_CLOSE, &[b"\x01\x40\x06forced\0\0\0\0"]));
    assert_eq!(fixture.socket.written, encode_method(0, CONNECTION_CLOSE_OK, &[]));
    let cause = get_disconnect_cause(&mut fixture);
    assert_eq!(cause.to_string(), "the broker closed the connection: forced (320)");
}

#[test]
fn consumer_tags_sort_in_subscription_order() {
    let mut fixture = FilterFixture::new(FilterOptions::default());
    let encode_consume = |tag: &[u8]| {
        encode_method(1, BASIC_CONSUME, &[b"\0\0\x01q", &encode_short_string(tag), &[0; 5]])
    };
    for consumer_number in 1..=20 {
        fixture.socket.written.clear();
        fixture.send(&encode_consume(b"")).unwrap();
        let expected_tag = format!("rabbitkit-{consumer_number:016x}");
        assert_eq!(fixture.socket.written, encode_consume(expected_tag.as_bytes()));
    }
}
