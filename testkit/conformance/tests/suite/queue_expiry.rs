//! Derived queues under an `expires` policy.

use crate::retries::create_flaky_handler;
use rabbitkit_conformance::*;
use rabbitkit_core::{DeadLetter, DeathCause, DeathReason};
use rabbitkit_sync::driver::Method;
use rabbitkit_testkit::live::Permissions;
use serde_json::json;
use std::{
    thread,
    time::{Duration, Instant},
};

/// Exceeds `expires` plus the broker's 5 s check interval, and exceeds four renewal intervals.
const DELAY: Duration = secs(40);

/// Each scenario takes `DELAY` of wall time, so they run concurrently.
#[test]
#[ignore = "needs RabbitMQ"]
fn derived_queues_outlive_an_expires_policy() {
    thread::scope(|scope| {
        scope.spawn(delayed_messages_arrive_after_their_delay::<SyncDriver>);
        scope.spawn(delayed_messages_arrive_after_their_delay::<AsyncDriver>);
        scope.spawn(dead_letters_survive_a_pause::<SyncDriver>);
        scope.spawn(dead_letters_survive_a_pause::<AsyncDriver>);
        scope.spawn(dead_letters_survive_a_blocked_inline_handler);
        scope.spawn(deleted_queue_is_redeclared::<AsyncDriver>);
        scope.spawn(missing_read_permission_does_not_stop_the_service::<SyncDriver>);
    });
}

fn create_harness<D: Driver>() -> LiveHarness<D> {
    let harness = LiveHarness::<D>::default();
    harness.namespace.set_policy(
        "expiry",
        "^orders\\.",
        json!({"expires": 20_000, "delivery-limit": 2}),
    );
    harness
}

fn get_bodies(messages: &[Message]) -> Vec<String> {
    messages.iter().map(|message| String::from_utf8_lossy(message.body()).into_owned()).collect()
}

fn delayed_messages_arrive_after_their_delay<D: Driver>() {
    let mut harness = create_harness::<D>();
    let attempts = Recorder::new();
    let arrivals = Recorder::new();
    let exchange = Exchange::topic("orders").delay_steps([DELAY]);
    let build_router = || {
        let orders = Queue::quorum("orders").retry(Retry::after([DELAY]));
        let reminders = Queue::quorum("reminders").bind(exchange.clone(), "reminder");
        Router::new()
            .route(orders, create_flaky_handler(&attempts, 2))
            .route(reminders, arrivals.create_handler(|_: Message| Instant::now()))
    };
    harness.start(build_router());
    let second_instance = D::start(harness.config(), secs(5), build_router()).unwrap();
    let published_at = Instant::now();
    harness.publish_numbers("orders", 0..3);
    harness.send(Outgoing::delayed(&exchange, "reminder", "due", DELAY));
    harness.advance_time((DELAY - secs(2)).saturating_sub(published_at.elapsed()));
    let attempt_count = attempts.count();
    assert!(attempt_count <= 3 || published_at.elapsed() >= DELAY, "a retry arrived early");

    assert_eq!(harness.wait_for_entries(&attempts, 6).len(), 6);
    assert!(harness.wait_for_entries(&arrivals, 1)[0] >= published_at + DELAY - millis(2));
    assert_eq!(harness.admin().get_queue_counts("orders.dlq").map(|(depth, _)| depth), Some(0));
    second_instance.handle.stop();
    (second_instance.join)().unwrap();
    harness.stop().unwrap();
}

fn dead_letters_survive_a_pause<D: Driver>() {
    let mut harness = create_harness::<D>();
    let queue = Queue::quorum("orders").message_ttl(millis(1));
    harness.start(Router::new().route(queue, Recorder::new().create_number_handler()));
    harness.handle().pause();
    harness.wait_until("the consumer is cancelled", |harness| {
        harness.admin().get_queue_counts("orders") == Some((0, 0))
    });
    harness.publish_numbers("orders", 0..3);
    harness.wait_for_depth("orders.dlq", 3);
    harness.advance_time(DELAY);
    harness.stop().unwrap();

    harness.wait_for_depth("orders.dlq", 3);
    let messages = harness.get_messages("orders.dlq");
    assert_eq!(get_bodies(&messages), ["0", "1", "2"]);
    for letter in messages.into_iter().map(DeadLetter::read) {
        assert_eq!(letter.cause, DeathCause::Broker(DeathReason::Expired));
        assert_eq!(letter.queue.as_deref(), Some("orders"));
    }
}

fn dead_letters_survive_a_blocked_inline_handler() {
    let mut harness = create_harness::<SyncDriver>();
    let finished = Recorder::new();
    let handler = finished.create_handler(|_: Message| thread::sleep(DELAY));
    harness.start(Router::new().route(Queue::quorum("orders"), handler));
    harness.publish_numbers("orders.dlq", 0..25);
    harness.publish_numbers("orders", 0..1);
    harness.wait_for_entries(&finished, 1);
    harness.stop().unwrap();

    harness.wait_for_depth("orders.dlq", 25);
    let bodies = get_bodies(&harness.get_messages("orders.dlq"));
    let mut numbers: Vec<u32> = bodies.iter().map(|body| body.parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..25));
}

fn deleted_queue_is_redeclared<D: Driver>() {
    let mut harness = create_harness::<D>();
    harness.start(
        Router::new().route(Queue::quorum("orders"), Recorder::new().create_number_handler()),
    );
    harness.admin().invoke_method(Method::DeleteQueue("orders.dlq".into())).unwrap();
    harness.wait_until("the queue exists again", |harness| {
        harness.advance_time(millis(200));
        harness.admin().get_queue_counts("orders.dlq").is_some()
    });
}

fn missing_read_permission_does_not_stop_the_service<D: Driver>() {
    let mut harness = LiveHarness::<D>::default();
    let received = Recorder::new();
    let build_router =
        || Router::new().route(Queue::quorum("orders"), received.create_number_handler());
    let permissions = Permissions { read: r"^orders($|\.retry)", ..Permissions::ALL };
    let user = harness.namespace.create_user("password", permissions);
    let service = D::start(Config::from_url(&user.url).unwrap(), secs(5), build_router()).unwrap();
    harness.advance_time(secs(20));
    harness.publish_numbers("orders", 0..1);
    rabbitkit_testkit::live::wait_until("the message is handled", || received.count() == 1);
    assert!(service.handle.status().is_ready());
    service.handle.stop();
    (service.join)().unwrap();
}
