//! Compression and signing.

use crate::extractors::{assert_each_contains, wait_for_dead_letter_errors};
use rabbitkit_conformance::*;
use rabbitkit_core::{Blocking, Transform};
use rabbitkit_testkit::TestBroker;

test_all_drivers!(
    signed_and_compressed_message_survives_retries_and_replay,
    altering_any_signed_field_fails_verification,
    forged_origin_headers_do_not_move_a_signed_message_to_another_queue,
    retry_verifies_on_an_existing_queue,
    dead_letter_verifies_after_key_rotation,
    delayed_message_verifies_at_its_destination,
    decompression_bomb_and_truncated_body_are_dead_lettered_unchanged,
    error_reply_to_an_unverified_request_is_unsigned,
);

test_live_drivers!(broker_publisher_applies_router_transforms);

pub fn create_signing(key: u8) -> Signing {
    Signing::new([key; 32]).unwrap()
}

pub fn create_shop_exchange() -> Exchange {
    Exchange::topic("shop")
}

pub fn create_long_text() -> String {
    "all work and no play ".repeat(200)
}

/// Returns `message`, which must target `shop`, as a standalone publisher with `transform` sends
/// it.
pub fn apply_transform(transform: impl Transform, message: Outgoing) -> Outgoing {
    let router =
        Router::<Blocking>::new().declare(Queue::classic("wire").bind(create_shop_exchange(), "#"));
    let broker = TestBroker::start(router);
    let publisher: rabbitkit_sync::Publisher = broker.publisher();
    publisher.transform(transform).send(message).unwrap();
    let sent = broker.messages("wire").remove(0);
    Outgoing::forward("shop", sent.routing_key(), &sent).message_id(sent.message_id().unwrap())
}

fn create_order() -> Outgoing {
    Outgoing::new("shop", "order", create_long_text())
}

fn create_orders_queue() -> Queue {
    Queue::classic("q")
        .bind(create_shop_exchange(), "order")
        .retry(Retry::after([millis(20), millis(20)]))
}

/// Returns a handler that records each body, and fails its first `failure_count` invocations.
fn create_failing_handler(
    received: &Recorder<String>,
    failure_count: usize,
) -> impl Fn(String) -> HandlerFuture + use<> {
    let received = received.clone();
    move |text| {
        finish_now(if received.push(text) > failure_count {
            Ok(())
        } else {
            Err(Failure::transient("unavailable"))
        })
    }
}

/// Returns a message with the properties of `message` and the given exchange, key and body.
fn copy_properties(message: &Outgoing, exchange: &str, key: &str, body: &str) -> Outgoing {
    let mut altered = Outgoing::new(exchange, key, body);
    altered.properties_mut().clone_from(message.properties());
    altered
}

fn signed_and_compressed_message_survives_retries_and_replay<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let router = Router::new().route(create_orders_queue(), create_failing_handler(&received, 4));
    harness.start(router.transform(Compression::gzip()).transform(create_signing(1)));
    harness.send(apply_transform(
        create_signing(1),
        apply_transform(Compression::zstd(), create_order()),
    ));
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    assert_eq!(letter.message.content_encoding(), Some("zstd"));
    harness.send(letter.replay_to("q"));
    assert_eq!(harness.wait_for_entries(&received, 5), vec![create_long_text(); 5]);
}

fn altering_any_signed_field_fails_verification<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = create_orders_queue()
        .bind(create_shop_exchange(), "refund")
        .bind(Exchange::topic("other"), "#");
    harness.start(
        Router::new()
            .route(queue, create_failing_handler(&received, 0))
            .transform(create_signing(1)),
    );
    let signed = apply_transform(create_signing(1), Outgoing::new("shop", "order", "5"));
    let mut encoded = signed.clone();
    encoded.properties_mut().content_encoding = Some("utf-7".into());
    let mut stripped = signed.clone().message_id("another");
    stripped.properties_mut().headers.remove("x-rabbitkit-sign-identity");
    let altered = [
        copy_properties(&signed, "shop", "order", "6"),
        copy_properties(&signed, "shop", "refund", "5"),
        copy_properties(&signed, "other", "order", "5"),
        signed.clone().message_id("another"),
        signed.clone().message_type("Refund"),
        signed.clone().correlation_id("another"),
        signed.clone().content_type("text/csv"),
        signed.clone().reply_to("mine"),
        signed.clone().header("x-rabbitkit-sign-timestamp", "1.0"),
        encoded,
        apply_transform(create_signing(2), create_order()),
    ];
    for message in altered.into_iter().chain([stripped, create_order(), signed]) {
        harness.send(message);
    }
    assert_eq!(harness.wait_for_entries(&received, 1), ["5"]);
    let substrings =
        [&["no accepted key"; 11][..], &["omits the message id", "not signed"]].concat();
    assert_each_contains(&wait_for_dead_letter_errors(&mut harness, "q", 13), &substrings);
}

fn forged_origin_headers_do_not_move_a_signed_message_to_another_queue<H: TestHarness>(
    mut harness: H,
) {
    let received = Recorder::new();
    let router = Router::new()
        .route(create_orders_queue(), || finish_now(Err(Failure::permanent("invalid"))))
        .route(
            Queue::classic("refunds").bind(create_shop_exchange(), "refund"),
            create_failing_handler(&received, 0),
        );
    harness.start(router.transform(create_signing(1)));
    harness.send(apply_transform(create_signing(1), create_order()));
    // The message has genuine retry headers, and a valid `x-rabbitkit-sign-receipt` for `q`.
    let moved = harness.wait_for_dead_letters("q", 1)[0].replay_to("refunds");
    harness.send(moved.clone());
    harness.send(moved.header("x-rabbitkit-original-routing-key", "refund"));
    let rejected = harness.wait_for_dead_letters("refunds", 2);
    let errors: Vec<_> = rejected.iter().map(|letter| letter.error.clone().unwrap()).collect();
    assert_each_contains(&errors, &["another queue", "no accepted key"]);

    // Dead-lettering the rejected message did not add a valid receipt for `refunds`.
    let settled = Recorder::new();
    let router =
        Router::new().route(Queue::existing("refunds"), create_failing_handler(&received, 0));
    harness.start(router.transform(create_signing(1)).observe(settled.create_observer()));
    harness.send(rejected[0].replay_to("refunds"));
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::DeadLetter]);
    assert_eq!(received.count(), 0);
}

fn retry_verifies_on_an_existing_queue<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(Router::new().declare(create_orders_queue()));
    let queue = Queue::existing("q").retry(Retry::after([millis(20); 2]));
    harness.start(
        Router::new()
            .route(queue, create_failing_handler(&received, 2))
            .transform(create_signing(1)),
    );
    harness.send(apply_transform(create_signing(1), create_order()));
    assert_eq!(harness.wait_for_entries(&received, 3).len(), 3);
}

fn dead_letter_verifies_after_key_rotation<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let create_router = |keys| {
        Router::new()
            .route(Queue::existing("q").retry(Retry::none()), create_failing_handler(&received, 0))
            .transform(keys)
    };
    harness.start(Router::new().declare(create_orders_queue()));
    harness.start(create_router(create_signing(1)));
    harness.send(apply_transform(create_signing(2), create_order()));
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    harness.start(create_router(create_signing(2).also_accept([1; 32]).unwrap()));
    harness.send(letter.replay_to("q"));
    harness.send(apply_transform(create_signing(1), create_order()));
    assert_eq!(harness.wait_for_entries(&received, 2).len(), 2);
}

fn delayed_message_verifies_at_its_destination<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let exchange = create_shop_exchange().delay_steps([millis(50)]);
    let delayed_message = Outgoing::delayed(&exchange, "later", "hello", millis(50));
    let router = Router::new()
        .route(Queue::classic("q").bind(exchange.clone(), "order"), move || {
            finish_with_value(delayed_message.clone())
        })
        .route(
            Queue::classic("later").bind(exchange, "later"),
            create_failing_handler(&received, 0),
        );
    harness.start(router.transform(create_signing(1)));
    harness.send(apply_transform(create_signing(1), create_order()));
    assert_eq!(harness.wait_for_entries(&received, 1), ["hello"]);
}

fn decompression_bomb_and_truncated_body_are_dead_lettered_unchanged<H: TestHarness>(
    mut harness: H,
) {
    const MAX_INFLATED_SIZE: usize = 300 << 10;
    let sizes = Recorder::new();
    let router =
        Router::new().route(create_orders_queue(), sizes.create_handler(|body: Bytes| body.len()));
    harness.start(router.transform(Compression::gzip().max_inflated(MAX_INFLATED_SIZE)));
    for (codec, name) in [(Compression::gzip(), " GZIP"), (Compression::zstd(), "zstd:UTF-8")] {
        let create_zeros =
            |size| apply_transform(codec, Outgoing::new("shop", "order", vec![0; size]));
        let mut at_limit = create_zeros(MAX_INFLATED_SIZE);
        at_limit.properties_mut().content_encoding = Some(name.into());
        let compressed_body = at_limit.clone().encode_and_validate(usize::MAX, || 0).unwrap().body;
        let mut truncated =
            Outgoing::new("shop", "order", compressed_body.slice(..compressed_body.len() - 3));
        truncated.properties_mut().clone_from(at_limit.properties());
        for message in [at_limit, create_zeros(MAX_INFLATED_SIZE + 1), truncated] {
            harness.send(message);
        }
    }
    let letters = harness.wait_for_dead_letters("q", 4);
    assert!(letters.iter().all(|letter| letter.message.body().len() < 1000));
    let errors: Vec<_> = letters.into_iter().map(|letter| letter.error.unwrap()).collect();
    assert_each_contains(
        &errors,
        &["exceeds the limit", "invalid gzip", "exceeds the limit", "invalid zstd"],
    );
    assert_eq!(sizes.entries(), [MAX_INFLATED_SIZE; 2]);
}

fn error_reply_to_an_unverified_request_is_unsigned<H: TestHarness>(mut harness: H) {
    let router = Router::new()
        .route(create_orders_queue(), || finish_now(Ok(())))
        .declare(Queue::classic("payments"));
    harness.start(router.transform(create_signing(1)));
    harness.send(create_order().reply_to("payments").header("x-rabbitkit-reply-errors", true));
    harness.wait_for_depth("payments", 1);
    assert_eq!(harness.get_messages("payments")[0].header("x-rabbitkit-signature"), None);
}

#[test]
fn stored_message_is_decompressed_up_to_the_limit() {
    let read = |message: Outgoing| {
        let mut broker =
            TestBroker::start(Router::<Blocking>::new().declare(create_orders_queue()));
        broker.publish_all([message]);
        broker.messages("q")[0].decompressed_body().map_err(|failure| failure.to_string())
    };
    for message in [create_order(), apply_transform(Compression::gzip(), create_order())] {
        assert_eq!(read(message).unwrap(), create_long_text());
    }
    let mut mislabelled = create_order();
    mislabelled.properties_mut().content_encoding = Some("zstd".into());
    assert!(read(mislabelled).unwrap_err().starts_with("invalid zstd data"));
    let oversized = Outgoing::new("shop", "order", vec![0; (64 << 20) + 1]);
    let bomb = apply_transform(Compression::zstd().level(1).max_inflated(usize::MAX), oversized);
    assert!(read(bomb).unwrap_err().contains("exceeds the limit of 67108864 bytes"));
}

#[test]
fn batch_receives_verified_decompressed_and_deduplicated_bodies() {
    let (received, recorder) = Recorder::pair();
    let store = move |texts: Vec<String>| _ = recorder.push(texts);
    let batching = rabbitkit_core::Batching::new(4, millis(50));
    let router = Router::<Blocking>::new().route_batch(create_orders_queue(), batching, store);
    let router = router.transform(Compression::gzip()).transform(create_signing(1));
    let mut broker = TestBroker::start(router.layer(Dedup::new(MemoryStore::new())));
    let create_signed_order = |id| {
        apply_transform(
            create_signing(1),
            apply_transform(Compression::gzip(), create_order().message_id(id)),
        )
    };
    broker.publish_all([
        create_signed_order("a"),
        create_signed_order("a"),
        create_order(),
        create_signed_order("b"),
    ]);
    broker.advance_until_idle();
    assert_eq!(received.entries(), [[create_long_text(), create_long_text()]]);
    assert_eq!((broker.settlements("q").len(), broker.dead_letters("q").len()), (4, 1));
}

fn broker_publisher_applies_router_transforms<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let large = create_long_text().repeat(300);
    let router = Router::new().route(create_orders_queue(), create_failing_handler(&received, 3));
    // Either order works, because decoding applies the transforms in reverse.
    harness.start(router.transform(create_signing(1)).transform(Compression::zstd()));
    D::send(&harness.publisher(), Outgoing::new("shop", "order", large.as_str())).unwrap();
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    assert!(letter.message.body().len() < 10_000);
    D::send(&harness.publisher(), letter.replay_to("q")).unwrap();
    assert!(harness.wait_for_entries(&received, 4).iter().all(|text| *text == large));
}

#[test]
fn test_broker_publisher_applies_router_transforms() {
    let received = Recorder::new();
    let router = Router::<Blocking>::new()
        .route(create_orders_queue(), create_failing_handler(&received, 0));
    let mut broker =
        TestBroker::start(router.transform(Compression::gzip()).transform(create_signing(1)));
    broker.tap("shop");
    broker.publisher::<rabbitkit_sync::Publisher>().send(create_order()).unwrap();
    broker.run();
    assert_eq!(broker.tapped("shop")[0].content_encoding(), Some("gzip"));
    assert_eq!(received.entries(), [create_long_text()]);
}

#[test]
fn signature_expires_only_with_max_age_and_retries_are_exempt() {
    use Settlement::{Ack, DeadLetter, Retry as Retried};
    let create_slow_retry = || Retry::after_secs([1000]);
    let create_expiring_signing = || create_signing(1).max_age(secs(60));
    for (keys, retry, backlog_secs, expected) in [
        (create_signing(1), create_slow_retry(), 90 * 86_400, &[Retried, Ack][..]),
        (create_expiring_signing(), create_slow_retry(), 59, &[Retried, Ack]),
        (create_expiring_signing(), create_slow_retry().in_place(), 59, &[Retried, Ack]),
        (create_expiring_signing(), create_slow_retry(), 61, &[DeadLetter]),
    ] {
        let mut broker =
            TestBroker::start(Router::<Blocking>::new().declare(create_orders_queue()));
        broker.publish_all([apply_transform(create_signing(1), create_order())]);
        broker.advance(secs(backlog_secs));
        let router = Router::<Blocking>::new()
            .route(create_orders_queue().retry(retry), create_failing_handler(&Recorder::new(), 1));
        broker.restart(router.transform(keys)).unwrap();
        broker.advance_until_idle();
        assert_eq!(broker.settlements("q"), expected);
        // A forged retry count does not bypass `max_age`.
        for letter in broker.dead_letters("q") {
            broker.publish_all([letter.replay_to("q").header("x-rabbitkit-retry-count", 1)]);
            assert_eq!(broker.settlements("q"), [DeadLetter; 2]);
        }
    }
}

#[test]
fn short_key_is_rejected_and_debug_omits_keys() {
    assert_eq!(Signing::new("hunter2").unwrap_err().len, 7);
    assert_eq!(format!("{:?}", create_signing(1)), "Signing { max_age: None, .. }");
}
