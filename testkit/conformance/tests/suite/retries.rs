//! Retries, dead letters and delays.

use rabbitkit_conformance::*;
use rabbitkit_core::{DeadLetter, DeathCause, DeathReason, FailureKind, FieldValue};
use rabbitkit_testkit::live::Permissions;
use std::{fmt, io};

test_all_drivers!(
    retry_delivers_the_original_message_only_to_the_failed_queue,
    dead_letter_records_failure_details_without_secrets,
    requested_delay_is_rounded_up_to_a_step,
    republish_to_a_deleted_queue_succeeds_after_redeclaration,
    forged_and_invalid_retry_headers_are_ignored,
    headers_near_the_frame_limit_are_dead_lettered_intact,
    expired_message_reaches_the_dead_letter_queue,
    replayed_dead_letter_resets_attempts_and_keeps_its_origin,
    delayed_publish_waits_for_its_step_and_keeps_its_routing_key,
    in_place_retry_preserves_order,
    discard_failures_declares_no_dead_letter_queue,
    existing_queue_without_a_dlx_still_dead_letters,
);

test_live_drivers!(
    retry_of_another_users_message_is_accepted,
    original_stays_unacked_until_the_republish_is_confirmed,
    full_dead_letter_queue_delays_but_loses_no_messages,
);

pub const NEVER_SUCCEED: u32 = u32::MAX;

fn create_short_retry() -> Retry {
    Retry::after([millis(50), millis(100)])
}

/// Returns a handler that records each attempt and message, and fails before attempt `succeed_at`.
pub fn create_flaky_handler(
    recorder: &Recorder<(u32, Message)>,
    succeed_at: u32,
) -> impl Fn(Attempt, Message) -> HandlerFuture + use<> {
    let recorder = recorder.clone();
    move |Attempt(attempt), message| {
        recorder.push((attempt, message));
        finish_now(if attempt < succeed_at {
            Err(Failure::transient("unavailable"))
        } else {
            Ok(())
        })
    }
}

fn get_attempts(recorder: &Recorder<(u32, Message)>) -> Vec<u32> {
    recorder.entries().into_iter().map(|(attempt, _)| attempt).collect()
}

fn retry_delivers_the_original_message_only_to_the_failed_queue<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let create_bound_queue =
        |name| Queue::quorum(name).bind(Exchange::topic("shop"), "orders.*.created");
    let route =
        create_bound_queue("q").retry(Retry::after([millis(50), millis(50), millis(100)]).jitter());
    harness.start(
        Router::new()
            .route(route, create_flaky_handler(&received, 4))
            .declare(create_bound_queue("other")),
    );
    let cc_keys = FieldValue::Array(vec!["other".into()]);
    let message = Outgoing::new("shop", "orders.eu.created", "body").header("CC", cc_keys);
    harness.send(
        message.header("tenant", 7).correlation_id(&b"\xff\x00id"[..]).expires_after(secs(90)),
    );
    let received = harness.wait_for_entries(&received, 4);
    for (expected, (attempt, message)) in (1..).zip(&received) {
        assert_eq!(*attempt, expected);
        assert_eq!((message.exchange(), message.routing_key()), ("shop", "orders.eu.created"));
        let [actual, first] = [message, &received[0].1].map(|message| {
            let mut properties = message.properties().clone();
            properties.headers.retain(|name, _| !name.as_bytes().starts_with(b"x-"));
            (properties, message.body())
        });
        assert_eq!(actual, first);
    }
    harness.stop().unwrap();
    assert_eq!(
        [harness.get_depth("other"), harness.get_depth("q"), harness.get_depth("q.dlq")],
        [1, 0, 0]
    );
}

#[derive(Debug)]
struct ChargeFailed(u32, io::Error);

impl fmt::Display for ChargeFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "charge {} failed", self.0)
    }
}

impl std::error::Error for ChargeFailed {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.1)
    }
}

fn dead_letter_records_failure_details_without_secrets<H: TestHarness>(mut harness: H) {
    let queue =
        Queue::classic("q").bind(Exchange::direct("shop"), "pay").retry(create_short_retry());
    harness.start(Router::new().route(queue, |Attempt(attempt)| {
        let cause = io::Error::other("cannot reach postgres://app:hunter2@db/x?token=abc123");
        finish_now(Err(ChargeFailed(attempt, cause).into()))
    }));
    harness.send(Outgoing::new("shop", "pay", "body").expires_after(secs(90)));
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    let error = "charge 3 failed: cannot reach postgres://app:***@db/x?token=***";
    assert_eq!(letter.error.as_deref(), Some(error));
    assert!(letter.error_type.unwrap().ends_with("ChargeFailed"));
    assert_eq!((letter.cause, letter.attempts), (DeathCause::Failed(FailureKind::Transient), 3));
    let origin = [letter.queue, letter.exchange, letter.routing_key].map(Option::unwrap);
    assert_eq!(origin, ["q", "shop", "pay"]);
    let elapsed = letter.last_failed_at.unwrap().duration_since(letter.first_failed_at.unwrap());
    assert!(elapsed.unwrap() >= millis(145));
    assert_eq!(letter.message.properties().expiration, None);
    assert_eq!(letter.message.body(), "body");
    assert_eq!(letter.message.header("x-rabbitkit-retry-count").unwrap().as_i64(), Some(2));
}

fn requested_delay_is_rounded_up_to_a_step<H: TestHarness>(mut harness: H) {
    let queue = Queue::quorum("q").retry(Retry::after_secs([100, 600, 3600]));
    harness.start(Router::new().route(queue, |Json::<u64>(delay_secs)| {
        finish_now(Err(Failure::transient("busy").retry_after(secs(delay_secs))))
    }));
    for delay_secs in [101, 600, 601, 99_999] {
        harness.publish("", "q", Json(delay_secs));
    }
    harness.wait_for_depth("q.retry.600s", 2);
    harness.wait_for_depth("q.retry.3600s", 2);
    assert_eq!(harness.get_depth("q.retry.100s"), 0);
}

fn republish_to_a_deleted_queue_succeeds_after_redeclaration<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::after([millis(50)])).delivery_limit(0);
    harness.start(Router::new().route(queue, create_flaky_handler(&received, NEVER_SUCCEED)));
    harness.delete_queue("q.retry.50ms");
    harness.delete_queue("q.dlq");
    harness.publish("", "q", "x");
    harness.wait_for_entries(&received, 2);
    assert_eq!(
        harness.wait_for_dead_letters("q", 1)[0].cause,
        DeathCause::Failed(FailureKind::Transient)
    );
    assert_eq!(get_attempts(&received), [1, 2]);
}

fn forged_and_invalid_retry_headers_are_ignored<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = Queue::quorum("q").bind(Exchange::fanout("shop"), "").retry(create_short_retry());
    harness.start(Router::new().route(queue, create_flaky_handler(&received, NEVER_SUCCEED)));
    let count_header = "x-rabbitkit-retry-count";
    let cases = [
        (Outgoing::new("shop", "key", "x").header(count_header, 2), 1),
        (
            Outgoing::new("", "q", "x")
                .header(count_header, 2)
                .header("x-rabbitkit-original-queue", "p"),
            1,
        ),
        (Outgoing::new("", "q", "x").header(count_header, -5), 1),
        (
            Outgoing::new("", "q", "x")
                .header(count_header, "many")
                .header("x-rabbitkit-first-failed-at", 1),
            1,
        ),
        (Outgoing::new("", "q", "x").header(count_header, " 1 "), 2),
        (Outgoing::new("", "q", "x").header(count_header, 2_u8), 3),
    ];
    for (case_number, (message, first)) in (1..).zip(cases) {
        harness.send(message.header("x-rabbitkit-original-routing-key", "k".repeat(300)));
        harness.wait_for_depth("q.dlq", case_number);
        assert_eq!(get_attempts(&received), Vec::from_iter(first..=3), "case {case_number}");
        assert!(received.take().iter().all(|(_, message)| message.routing_key().len() <= 3));
    }
    harness.send(Outgoing::new("", "q", "x").header(count_header, i64::MAX));
    harness.wait_for_depth("q.dlq", 7);
    assert_eq!(received.count(), 1);
}

fn headers_near_the_frame_limit_are_dead_lettered_intact<H: TestHarness>(mut harness: H) {
    let fail = || finish_now(Err(Failure::transient("x".repeat(100_000))));
    harness.start(Router::new().declare(Queue::classic("existing").discard_failures()));
    let declared_queue = Queue::quorum("q").retry(create_short_retry());
    harness.start(
        Router::new()
            .route(declared_queue, fail)
            .route(Queue::existing("existing").retry(create_short_retry()), fail),
    );
    let create_large_message = |queue, size| {
        Outgoing::new("", queue, "body").header("big", "h".repeat(size)).header("small", 1)
    };
    let get_large_header_size = |letter: &DeadLetter| {
        letter.message.header("big").map(|value| value.as_str().unwrap().len())
    };
    for size in [127_000, 130_000, 130_900] {
        harness.send(create_large_message("q", size));
    }
    let mut sizes: Vec<_> =
        harness.wait_for_dead_letters("q", 3).iter().filter_map(get_large_header_size).collect();
    sizes.sort();
    assert_eq!(sizes, [127_000, 130_000, 130_900]);

    // Without a dead-letter exchange to fall back on, the largest header is dropped and listed in
    // `x-rabbitkit-dropped-headers`.
    harness.send(create_large_message("existing", 130_900));
    let letter = harness.wait_for_dead_letters("existing", 1).remove(0);
    let dropped = letter.message.header("x-rabbitkit-dropped-headers");
    assert_eq!(
        (get_large_header_size(&letter), dropped),
        (None, Some(FieldValue::Array(vec!["big".into()])))
    );
    assert_eq!(
        (letter.message.header("small"), &letter.message.body()[..]),
        (Some(1.into()), &b"body"[..])
    );
    assert_eq!(harness.status().snapshot().publishing.unwrap().reconnects, 0);
}

fn expired_message_reaches_the_dead_letter_queue<H: TestHarness>(mut harness: H) {
    let queue = Queue::quorum("q").bind(Exchange::topic("shop"), "#").message_ttl(millis(50));
    harness.start(Router::new().declare(queue));
    harness.publish("shop", "a.b", "x");
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    assert_eq!(letter.cause, DeathCause::Broker(DeathReason::Expired));
    assert_eq!(
        [letter.queue, letter.exchange, letter.routing_key].map(Option::unwrap),
        ["q", "shop", "a.b"]
    );
}

fn replayed_dead_letter_resets_attempts_and_keeps_its_origin<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let create_bound_queue = |name| Queue::quorum(name).bind(Exchange::fanout("shop"), "");
    harness.start(
        Router::new()
            .route(
                create_bound_queue("q").retry(create_short_retry()),
                create_flaky_handler(&received, NEVER_SUCCEED),
            )
            .declare(create_bound_queue("other")),
    );
    harness.publish("shop", "key", "x");
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    harness.send(letter.replay_to("q"));
    let replayed = harness.wait_for_entries(&received, 6).remove(3).1;
    assert_eq!(get_attempts(&received), [1, 2, 3, 1, 2, 3]);
    assert_eq!(
        (replayed.exchange(), replayed.routing_key(), harness.get_depth("other")),
        ("shop", "key", 1)
    );
}

fn delayed_publish_waits_for_its_step_and_keeps_its_routing_key<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let shop = Exchange::topic("shop").delay_steps([millis(300), secs(3600)]);
    let queue = Queue::quorum("q").bind(shop.clone(), "order.*");
    harness.start(Router::new().route(queue, received.create_handler(|RoutingKey(key)| key)));
    harness.send(Outgoing::delayed(&shop, "order.late", "x", millis(301)));
    harness.send(Outgoing::delayed(&shop, "order.soon", "x", millis(1)));
    assert_eq!(harness.wait_for_entries(&received, 1), ["order.soon"]);
    assert_eq!(harness.get_depth("shop.delay.3600s"), 1);
    let error = harness.try_send(Outgoing::delayed(&shop, "order.x", "x", secs(3601))).unwrap_err();
    assert!(error.to_string().contains("at most 3600s"), "{error}");
}

fn in_place_retry_preserves_order<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(Router::new().route(
        Queue::quorum("q").retry(create_short_retry().in_place()),
        create_flaky_handler(&received, 3),
    ));
    harness.publish_numbers("q", 0..2);
    let bodies: Vec<_> = harness
        .wait_for_entries(&received, 6)
        .into_iter()
        .map(|(_, message)| message.body().clone())
        .collect();
    assert_eq!(bodies, ["0", "0", "0", "1", "1", "1"]);
    assert_eq!(get_attempts(&received), [1, 2, 3, 1, 2, 3]);
    assert!(harness.try_send(Outgoing::new("", "q.retry.50ms", "x")).is_err());
}

fn discard_failures_declares_no_dead_letter_queue<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::none()).discard_failures();
    harness.start(
        Router::new()
            .route(queue, create_flaky_handler(&Recorder::new(), NEVER_SUCCEED))
            .observe(settled.create_observer()),
    );
    harness.publish("", "q", "x");
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Discard]);
    assert!(harness.try_send(Outgoing::new("", "q.dlq", "x")).is_err());
}

fn existing_queue_without_a_dlx_still_dead_letters<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::classic("q").discard_failures()));
    harness.start(Router::new().route(
        Queue::existing("q").retry(create_short_retry()),
        create_flaky_handler(&Recorder::new(), NEVER_SUCCEED),
    ));
    harness.publish("", "q", "x");
    assert_eq!(harness.wait_for_dead_letters("q", 1)[0].attempts, 3);
}

fn retry_of_another_users_message_is_accepted<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    harness.start(
        Router::new().route(
            Queue::quorum("q").retry(create_short_retry()),
            create_flaky_handler(&received, 2),
        ),
    );
    let sender = harness.namespace.create_user("secret", Permissions::ALL);
    let mut message = Outgoing::new("", "q", "x");
    message.properties_mut().user_id = Some(sender.name.as_str().into());
    D::send(&D::connect(Config::from_url(&sender.url).unwrap()).unwrap(), message).unwrap();
    let retried = harness.wait_for_entries(&received, 2).remove(1).1;
    assert_eq!(retried.properties().user_id, Some(sender.name.as_str().into()));
}

fn original_stays_unacked_until_the_republish_is_confirmed<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let first_connection = harness.proxy.connection(1);
    let second_connection = harness.proxy.connection(2);
    let fail_once = create_flaky_handler(&received, 2);
    harness.start(Router::new().route(
        Queue::quorum("q").retry(create_short_retry()),
        move |attempt: Attempt, message: Message| {
            if attempt.0 == 1 && !message.redelivered() {
                first_connection.silence();
                second_connection.silence();
            }
            fail_once(attempt, message)
        },
    ));
    harness.publish("", "q", "x");
    harness.wait_for_entries(&received, 1);
    harness.wait_until("the republish is unconfirmed", |harness| {
        harness.status().snapshot().publishing.unwrap().unconfirmed == 1
    });
    harness.cut_connections();
    harness.wait_until("the message is retried", |_| get_attempts(&received).contains(&2));
    assert_eq!(get_attempts(&received)[..2], [1, 1]);
}

fn full_dead_letter_queue_delays_but_loses_no_messages<D: Driver>(mut harness: LiveHarness<D>) {
    // The dead-letter queue already exists with different arguments, and is used unchanged.
    harness
        .declare(Router::new().declare(Queue::classic("q.dlq").max_length(1).discard_failures()));
    let received = Recorder::new();
    harness.start(Router::new().route(
        Queue::quorum("q").retry(Retry::none()),
        create_flaky_handler(&received, NEVER_SUCCEED),
    ));
    harness.publish_numbers("q", 0..3);
    let mut letters = Vec::new();
    harness.wait_until("all 3 dead letters are stored", |harness| {
        letters
            .extend(harness.get_messages("q.dlq").into_iter().map(|letter| letter.body().clone()));
        letters.len() == 3
    });
    letters.sort();
    assert_eq!((letters, received.count()), (vec!["0".into(), "1".into(), "2".into()], 3));
}
