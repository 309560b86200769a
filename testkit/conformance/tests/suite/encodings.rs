//! Declared charsets and content encodings.

use crate::extractors::{assert_each_contains, wait_for_dead_letter_errors};
use rabbitkit_conformance::*;
use rabbitkit_core::{Blocking, FromBody};
use rabbitkit_testkit::TestBroker;

test_all_drivers!(
    declared_encodings_are_decoded_with_and_without_the_compression_transform,
    unsupported_or_invalid_encoding_is_dead_lettered_with_its_name,
);

/// The JSON string that every fixture decodes to.
const TEXT: &str = "\"é\"";
// Written by Python's `gzip` and `zlib` modules.
const GZIP: &[u8] = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x53\x3a\xbc\x52\x09\x00\xf4\xd6\x33\x12\x04\x00\x00\x00";
const GZIP_LATIN1: &[u8] =
    b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x53\x7a\xa9\x04\x00\xdd\x42\x54\x9e\x03\x00\x00\x00";
const ZLIB: &[u8] = b"\x78\x9c\x53\x3a\xbc\x52\x09\x00\x04\x49\x01\xb1";

fn build_message(body: &[u8], content_type: &str, content_encoding: &str) -> Outgoing {
    let mut message = Outgoing::new("", "q", body).content_type(content_type);
    if !content_encoding.is_empty() {
        message.properties_mut().content_encoding = Some(content_encoding.into());
    }
    message
}

fn declared_encodings_are_decoded_with_and_without_the_compression_transform<H: TestHarness>(
    mut harness: H,
) {
    let json = "application/json";
    let messages = [
        build_message(GZIP, json, "gzip, UTF-8"),
        build_message(GZIP, json, "gzip, identity"),
        build_message(GZIP_LATIN1, json, "gzip:ISO-8859-1"),
        build_message(ZLIB, json, "deflate"),
        build_message(ZLIB, json, "utf-8").header("compression", "application/x-gzip"),
        build_message(TEXT.as_bytes(), json, "binary").header("compression", "none"),
        build_message(b"\"\0\xe9\0\"\0", "application/json; charset=utf-16le", ""),
        build_message(b"\xff\xfe\"\0\xe9\0\"\0", "application/json; charset=utf-16le", ""),
        build_message(b"\xfe\xff\0\"\0\xe9\0\"", json, "UTF-16"),
        build_message(b"\"\xe9\"", "application/json;Charset=\"ISO-8859-1\"", ""),
        build_message(b"\0\x53\x77\xa1\x04\"\xc3\xa9\"", json, "").message_type("amqp-1.0"),
    ];
    for has_transform in [false, true] {
        let (received, recorder) = Recorder::pair();
        let handler = move |text: String, Json::<String>(value), decoded: Decoded<Json<String>>| {
            recorder.push([text, value, decoded.0]);
            finish_now(Ok(()))
        };
        let settled = Recorder::new();
        let router =
            Router::new().route(Queue::classic("q"), handler).observe(settled.create_observer());
        harness.start(if has_transform { router.transform(Compression::zstd()) } else { router });
        for message in &messages {
            harness.send(message.clone());
        }
        assert_eq!(
            harness.wait_for_entries(&settled, messages.len()),
            vec![Settlement::Ack; messages.len()]
        );
        assert_eq!(received.entries(), vec![[TEXT, "é", "é"]; messages.len()]);
    }
}

fn unsupported_or_invalid_encoding_is_dead_lettered_with_its_name<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let router = Router::new().route(Queue::classic("q"), |_: String| finish_now(Ok(())));
    harness.start(router.observe(settled.create_observer()));
    let text = "text/plain";
    let (messages, expected_errors): (Vec<_>, Vec<_>) = [
        (build_message(b"x", text, "br"), "content encoding \"br\" is not supported"),
        (build_message(GZIP, text, "br, gzip"), "\"br\""),
        (build_message(b"x", text, "").header("compression", "application/x-bz2"), "x-bz2"),
        (build_message(b"x", "text/plain; charset=utf-32", ""), "charset \"utf-32\" is not"),
        (build_message(b"x\0y", "text/plain; charset=utf-16le", ""), "not valid UTF-16LE"),
        (build_message(b"x\0", "text/plain; charset=utf-16", ""), "requires a byte-order mark"),
        (build_message(GZIP, text, "deflate"), "invalid deflate data"),
        (build_message(&ZLIB[..ZLIB.len() - 5], text, "deflate"), "invalid deflate data"),
        (build_message(GZIP, text, "gzip,gzip,gzip,gzip,gzip"), "5 content encodings"),
        (build_message(GZIP, text, ""), "not UTF-8"),
        (build_message(b"\0\x53\x77\x54\x07", text, "").message_type("amqp-1.0"), "amqp-1.0"),
    ]
    .into_iter()
    .unzip();
    let message_count = messages.len();
    for message in messages {
        harness.send(message);
    }
    assert_eq!(
        harness.wait_for_entries(&settled, message_count),
        vec![Settlement::DeadLetter; message_count]
    );
    assert_each_contains(
        &wait_for_dead_letter_errors(&mut harness, "q", message_count),
        &expected_errors,
    );
}

struct Csv;

impl FromBody for Csv {
    type Value = Vec<u8>;

    fn accepts(media_type: &str) -> bool {
        media_type == "text/csv"
    }

    fn from_body(_: Option<&str>, body: &[u8]) -> Result<Vec<u8>, Failure> {
        Ok(body.to_vec())
    }
}

#[test]
fn custom_serializer_receives_utf8_without_a_byte_order_mark() {
    let received = Recorder::new();
    let handler = received.create_handler(|Decoded::<Csv>(text)| text);
    let mut broker =
        TestBroker::start(Router::<Blocking>::new().route(Queue::classic("q"), handler));
    broker.publish_all([
        build_message(b"\xef\xbb\xbfa", "text/csv", ""),
        build_message(b"\xff\xfea\0", "text/csv; charset=utf-16le", ""),
    ]);
    assert_eq!(received.entries(), [b"a", b"a"]);
}

#[test]
fn rpc_reply_is_decoded_with_its_declared_encoding() {
    let reply_in_latin1 = |request: Message| {
        let mut reply = Outgoing::reply(&request, GZIP_LATIN1).unwrap();
        reply.properties_mut().content_encoding = Some("gzip, ISO-8859-1".into());
        reply
    };
    let broker =
        TestBroker::start(Router::<Blocking>::new().route(Queue::classic("q"), reply_in_latin1));
    let publisher: rabbitkit_sync::Publisher = broker.publisher();
    for publisher in [publisher.transform(Compression::gzip()), publisher] {
        let reply = publisher.call::<Json<String>>(Outgoing::new("", "q", ""), secs(5));
        assert_eq!(reply.as_deref(), Ok("é"));
    }
}
