//! Behaviour specific to RabbitMQ 4.3, checked against the test broker's 4.3 model.

use rabbitkit_conformance::*;
use rabbitkit_core::Async;

#[test]
fn classic_route_with_a_consumer_timeout_starts() {
    let mut harness = InMemoryHarness::<Async>::with_rabbitmq_4_3();
    let handled = Recorder::new();
    harness.start(
        Router::new()
            .route(Queue::classic("q").consumer_timeout(secs(60)), handled.create_number_handler()),
    );
    harness.publish_numbers("q", 0..1);
    assert_eq!(handled.entries(), [0]);
}

#[test]
fn consumer_timeout_is_reported_and_dead_letters_the_message() {
    let mut harness = InMemoryHarness::<Async>::with_rabbitmq_4_3();
    let queue = Queue::quorum("q").consumer_timeout(secs(10)).delivery_limit(3);
    harness.start(Router::new().route(queue, |io: HandlerIo| {
        finish_after(async move {
            io.sleep(secs(30)).await;
            Ok(())
        })
    }));
    harness.publish_numbers("q", 0..1);
    harness.advance_time(secs(11));
    let error = harness.status().snapshot().consumers[0].last_error.clone().unwrap();
    assert!(error.contains("consumer timeout"), "{error}");
    harness.advance_time(secs(600));
    assert_eq!((harness.get_depth("q"), harness.get_depth("q.dlq")), (0, 1));
}

#[test]
fn stop_requeues_unstarted_deliveries_without_incrementing_the_delivery_count() {
    let mut harness = InMemoryHarness::<Async>::with_rabbitmq_4_3();
    let started = Recorder::new();
    let gate = Gate::default();
    harness.start(Router::new().route(
        Queue::quorum("q").prefetch(10).delivery_limit(0),
        create_gated_handler(&started, &gate),
    ));
    harness.publish_numbers("q", 0..10);
    harness.handle().stop();
    gate.open();
    harness.stop().unwrap();
    assert_eq!((harness.get_depth("q"), harness.get_depth("q.dlq")), (9, 0));
}
