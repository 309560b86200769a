//! The rate limit and the circuit breaker.

use rabbitkit_conformance::*;
use rabbitkit_core::Async;
use rabbitkit_testkit::TestBroker;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

test_all_drivers!(
    rate_limit_is_shared_by_the_workers_of_a_route,
    open_breaker_delays_messages_until_a_trial_succeeds,
    stop_requeues_throttled_messages_without_using_a_retry,
);

fn rate_limit_is_shared_by_the_workers_of_a_route<H: TestHarness>(mut harness: H) {
    let start_times = Recorder::new();
    let get_time = |io: HandlerIo| io.0.runtime().now();
    let limited = Router::new()
        .route(Queue::classic("q").concurrency(4), start_times.create_handler(get_time));
    let router = Router::new().route(Queue::classic("clock"), start_times.create_handler(get_time));
    harness.start(router.merge(limited.layer(RateLimit::per_second(20).burst(2))));
    harness.publish("", "clock", "");
    let before = harness.wait_for_entries(&start_times, 1)[0];
    harness.publish_numbers("q", 0..8);
    assert!(
        harness.wait_for_entries(&start_times, 9).into_iter().max().unwrap() - before
            >= millis(6 * 50)
    );
}

fn open_breaker_delays_messages_until_a_trial_succeeds<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let is_available = Arc::new(AtomicBool::new(false));
    let breaker = Arc::new(CircuitBreaker::new(2, millis(100)));
    let handler = |State(is_available): State<Arc<AtomicBool>>| {
        finish_now(if is_available.load(SeqCst) { Ok(()) } else { Err(Failure::transient("down")) })
    };
    let queue = Queue::classic("q").concurrency(3).retry(Retry::after([millis(20); 500]));
    let router =
        Router::new().route(queue, handler).state(is_available.clone()).layer(breaker.clone());
    harness.start(router.observe(settled.create_observer()));
    harness.publish_numbers("q", 0..10);
    harness.wait_for_entries(&settled, 6);
    assert!(breaker.is_open());
    is_available.store(true, SeqCst);
    let count_acks = || {
        settled.entries().into_iter().filter(|settlement| *settlement == Settlement::Ack).count()
    };
    harness.wait_until("all messages are handled", |_| count_acks() == 10);
    assert!(!breaker.is_open() && !settled.entries().contains(&Settlement::Requeue));
}

fn stop_requeues_throttled_messages_without_using_a_retry<H: TestHarness>(mut harness: H) {
    let settled = Recorder::new();
    let attempts = Recorder::new();
    let queue = || Queue::classic("q").concurrency(2);
    let router =
        Router::new().route(queue(), || finish_now(Ok(()))).observe(settled.create_observer());
    let dedup = Arc::new(Dedup::new(MemoryStore::new()));
    harness.start(router.layer((dedup.clone(), RateLimit::new(1, secs(100)))));
    harness.publish_numbers("q", 0..4);
    harness.wait_for_entries(&settled, 1);
    harness.advance_time(millis(100));
    harness.stop().unwrap();
    let router = Router::new().route(queue(), attempts.create_handler(|Attempt(attempt)| attempt));
    harness.start(router.layer(dedup));
    assert_eq!(harness.wait_for_entries(&attempts, 3), [1; 3]);
}

fn start_failing_route(failure: Failure, concurrency: usize) -> TestBroker {
    let queue = Queue::quorum("q").concurrency(concurrency).retry(Retry::none());
    let router = Router::<Async>::new().route(queue, move || finish_now(Err(failure.clone())));
    let mut broker = TestBroker::start(router.layer(CircuitBreaker::new(2, secs(60))));
    broker.publish_all((0..40).map(|_| Outgoing::new("", "q", "")));
    broker
}

#[test]
fn open_breaker_allows_one_trial_per_cooldown() {
    let mut broker = start_failing_route(Failure::transient("down"), 3);
    broker.advance(secs(630));
    assert_eq!(broker.settlements("q"), [Settlement::DeadLetter; 2 + 10]);
}

#[test]
fn permanent_failures_do_not_open_a_breaker() {
    assert_eq!(start_failing_route(Failure::permanent("bad"), 1).settlements("q").len(), 40);
}

#[test]
fn open_breaker_limits_how_long_a_message_waits() {
    let mut broker = start_failing_route(Failure::transient("down"), 40);
    broker.advance(secs(241));
    assert_eq!(broker.settlements("q").len(), 40);
}

#[test]
fn failed_batch_counts_as_one_failure() {
    let breaker = Arc::new(CircuitBreaker::new(2, secs(60)));
    let handler = async |_: Vec<Message>| -> Outcome { Err(Failure::transient("down")) };
    let queue = Queue::quorum("q").retry(Retry::none());
    let router = Router::<Async>::new().route_batch(queue, Batching::new(4, secs(1)), handler);
    let mut broker = TestBroker::start(router.layer(breaker.clone()));
    for (failure_count, is_open) in [(4, false), (8, true)] {
        broker.publish_all(vec![Outgoing::new("", "q", ""); 4]);
        assert_eq!((broker.failures("q").len(), breaker.is_open()), (failure_count, is_open));
    }
}

#[test]
fn skipped_duplicate_does_not_affect_breaker_state() {
    let breaker = Arc::new(CircuitBreaker::new(2, secs(60)));
    let handler = async |text: String| -> Outcome { Ok(text.parse::<u8>().map(drop)?) };
    let router = Router::<Async>::new().route(Queue::quorum("q").retry(Retry::none()), handler);
    let mut broker =
        TestBroker::start(router.layer((breaker.clone(), Dedup::new(MemoryStore::new()))));
    let message = |text| Outgoing::new("", "q", text).message_id(text);
    broker.publish_all(["1", "bad", "1", "worse"].map(message));
    assert!(breaker.is_open());
    broker.publish_all([message("1")]);
    broker.advance(secs(61));
    assert_eq!((broker.settlements("q").len(), breaker.is_open()), (5, true));
    // The half-open trial is still pending, so the next message does not wait for another cooldown.
    broker.publish_all([message("2")]);
    assert!(!breaker.is_open());
}

#[test]
fn reconnect_releases_reserved_rate_limit_permits() {
    let router = Router::<Async>::new().route(Queue::quorum("q").concurrency(4), async || {});
    let mut broker = TestBroker::start(router.layer(RateLimit::new(1, secs(10))));
    broker.publish_all(vec![Outgoing::new("", "q", ""); 4]);
    broker.cut_connections();
    for (seconds, handled_count) in [(9, 1), (2, 2), (20, 4)] {
        broker.advance(secs(seconds));
        assert_eq!(broker.settlements("q"), vec![Settlement::Ack; handled_count]);
    }
}
