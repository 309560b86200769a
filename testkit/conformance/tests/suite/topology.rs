//! Topology declaration, verification and conflicts.

use rabbitkit_conformance::*;
use rabbitkit_core::{StreamStart, TopologyError, TopologyMode};

test_all_drivers!(
    every_exchange_type_routes_messages,
    conflict_error_names_the_queue_argument_values_and_remedy,
    changed_retry_delays_cause_no_conflict,
    missing_existing_queue_fails_at_start,
    stream_starts_at_its_offset_and_resumes_after_a_disconnect,
);

test_live_drivers!(verify_and_leave_alone_modes_declare_nothing);

fn every_exchange_type_routes_messages<H: TestHarness>(mut harness: H) {
    let alternate = Exchange::fanout("alternate");
    let headers = Exchange::headers("headers");
    let direct = Exchange::direct("direct").alternate(alternate.clone());
    let inner = Exchange::fanout("inner").internal().bind(Exchange::topic("topic"), "a.#.z");
    let header_match = HeaderMatch::all().equals("size", 3).present("x-tag");
    harness.start(
        Router::new()
            .declare(Queue::classic("direct").bind(direct, "key"))
            .declare(Queue::classic("alternate").bind(alternate, ""))
            .declare(Queue::classic("chained").bind(inner, ""))
            .declare(Queue::classic("named").bind(Exchange::topic("amq.topic"), "a.{region}"))
            .declare(Queue::classic("headers").bind_headers(headers, header_match).max_priority(3)),
    );
    harness.publish("direct", "key", "x");
    harness.publish("direct", "other", "x");
    harness.publish("topic", "a.b.c.z", "x");
    harness.publish("amq.topic", "a.eu", "x");
    harness.send(Outgoing::new("headers", "", "x").header("size", 3_i8).header("x-tag", "any"));
    assert!(harness.try_send(Outgoing::new("headers", "", "x").header("size", 3)).is_err());
    assert!(harness.try_send(Outgoing::new("topic", "a.b", "x")).is_err());
    for queue in ["direct", "alternate", "chained", "named", "headers"] {
        assert_eq!(harness.get_depth(queue), 1, "{queue}");
    }
}

fn conflict_error_names_the_queue_argument_values_and_remedy<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::quorum("q").message_ttl(secs(5))));
    let error = harness.try_start(Router::new().declare(Queue::quorum("q").message_ttl(secs(7))));
    let text = error.unwrap_err().to_string();
    let start = r#"queue "q" already exists with x-message-ttl = '5000', but this program declares '7000';"#;
    assert!(text.starts_with(start) && text.contains("existing(..)"), "{text}");
}

fn changed_retry_delays_cause_no_conflict<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let create_router = |delays: [u64; 1]| {
        let queue = Queue::quorum("q").retry(Retry::after(delays.map(millis)));
        Router::new().route(queue, crate::retries::create_flaky_handler(&received, 2))
    };
    harness.start(create_router([1500]));
    harness.publish("", "q", "x");
    harness.wait_for_entries(&received, 1);
    harness.start(create_router([20]));
    assert_eq!(harness.wait_for_entries(&received, 2)[1].0, 2);
}

fn missing_existing_queue_fails_at_start<H: TestHarness>(mut harness: H) {
    let error =
        harness.try_start(Router::new().route(Queue::existing("gone"), || finish_now(Ok(()))));
    let subject = r#"queue "gone""#.into();
    assert_eq!(error, Err(TopologyError::Missing { subject }.into()));
}

fn stream_starts_at_its_offset_and_resumes_after_a_disconnect<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::stream("s")));
    harness.publish_numbers("s", 0..5);
    let received = Recorder::new();
    harness.start(Router::new().route(
        Queue::stream("s").start_at(StreamStart::Offset(2)),
        received.create_number_handler(),
    ));
    harness.wait_for_entries(&received, 3);
    harness.wait_until("all deliveries are settled", |harness| {
        harness.status().snapshot().consumers[0].in_flight == 0
    });
    harness.cut_connections();
    harness.publish_numbers("s", 5..200);
    harness.publish("", "s", "not a number");
    assert_eq!(harness.wait_for_entries(&received, 198), Vec::from_iter(2..200));
    assert_eq!(harness.wait_for_dead_letters("s", 1)[0].error_type.as_deref(), Some("DecodeError"));
}

fn verify_and_leave_alone_modes_declare_nothing<D: Driver>(mut harness: LiveHarness<D>) {
    let received = Recorder::new();
    let create_router = || {
        Router::new().route(
            Queue::quorum("q").retry(Retry::after_secs([5])),
            received.create_number_handler(),
        )
    };
    harness.declare(Router::new().declare(Queue::quorum("q")));
    harness.configure(|config| config.topology(TopologyMode::Verify));
    let subject = r#"queue "q.retry.5s""#.into();
    assert_eq!(harness.try_start(create_router()), Err(TopologyError::Missing { subject }.into()));
    harness.configure(|config| config.topology(TopologyMode::LeaveAlone));
    harness.start(create_router());
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
    assert_eq!(harness.admin().get_queue_counts("q.retry.5s"), None);
    harness.declare(create_router());
    harness.configure(|config| config.topology(TopologyMode::Verify));
    harness.start(create_router());
}
