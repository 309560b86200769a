//! Stream filter values.

use rabbitkit_conformance::*;
use rabbitkit_core::{Blocking, StreamFilter, StreamStart};
use rabbitkit_testkit::TestBroker;
use std::ops::Range;

test_all_drivers!(
    route_handles_exactly_the_matching_messages,
    filtered_group_resumes_without_skipping_or_repeating,
    filtered_group_detects_a_recreated_stream,
);
test_live_drivers!(messages_of_one_chunk_are_filtered_by_the_client);

/// Returns a message whose filter value depends on `number`: none, `de`, `fr` or `us`.
fn create_message(number: u32) -> Outgoing {
    let message = Outgoing::new("", "s", Json(number));
    match [None, Some("de"), Some("fr"), Some("us")][number as usize % 4] {
        Some(value) => message.filter_value(value),
        None => message,
    }
}

/// Stops the service, and appends `numbers` to the stream while no route reads it.
fn fill_stream<H: TestHarness>(harness: &mut H, numbers: Range<u32>) {
    harness.start(Router::new().declare(Queue::stream("s")));
    for number in numbers {
        harness.send(create_message(number));
    }
}

fn create_group() -> Queue {
    Queue::stream("s").consumer_group("g").filter(StreamFilter::values(["de"]))
}

/// Starts a route on `queue`, and asserts that it handles `expected` first.
#[track_caller]
fn assert_route_handles<H: TestHarness>(
    harness: &mut H,
    queue: Queue,
    expected: &[u32],
) -> Recorder<u32> {
    let handled = Recorder::new();
    harness.start(Router::new().route(queue, handled.create_number_handler()));
    assert_eq!(harness.wait_for_entries(&handled, expected.len()), expected);
    handled
}

fn route_handles_exactly_the_matching_messages<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..19);
    let europe = StreamFilter::values(["de", "fr"]);
    let french = StreamFilter::values(["fr"]);
    let cases: [(_, _, &[u32]); 3] = [
        (StreamStart::First, europe, &[1, 2, 5, 6, 9, 10, 13, 14, 17, 18]),
        (StreamStart::Offset(7), french.clone(), &[10, 14, 18]),
        (StreamStart::Offset(0), french.match_unfiltered(), &[0, 2, 4, 6, 8, 10, 12, 14, 16, 18]),
    ];
    for (start, filter, expected) in cases {
        let queue = Queue::stream("s").start_at(start).filter(filter);
        assert_route_handles(&mut harness, queue, expected);
    }
}

/// The first match is not the stream's first message, which must not look like a recreated stream.
fn filtered_group_resumes_without_skipping_or_repeating<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..8);
    assert_route_handles(&mut harness, create_group(), &[1, 5]);
    fill_stream(&mut harness, 8..20);
    let handled = assert_route_handles(&mut harness, create_group(), &[9, 13, 17]);
    harness.wait_until("nothing is in flight", |harness| {
        harness.status().snapshot().consumers[0].in_flight == 0
    });
    harness.cut_connections();
    for number in 20..22 {
        harness.send(create_message(number));
    }
    assert_eq!(harness.wait_for_entries(&handled, 4), [9, 13, 17, 21]);
}

fn filtered_group_detects_a_recreated_stream<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..6);
    assert_route_handles(&mut harness, create_group(), &[1, 5]);
    harness.stop().unwrap();
    harness.delete_queue("s");
    fill_stream(&mut harness, 100..110);
    assert_route_handles(&mut harness, create_group(), &[101, 105, 109]);
}

fn messages_of_one_chunk_are_filtered_by_the_client<D: Driver>(mut harness: LiveHarness<D>) {
    harness.declare(Router::new().declare(Queue::stream("s")));
    let publisher = rabbitkit_sync::Publisher::connect(harness.config()).unwrap();
    assert!(publisher.publish_all((0..1002).map(create_message)).iter().all(Result::is_ok));
    assert_route_handles(&mut harness, create_group(), &Vec::from_iter((1..1002).step_by(4)));
}

#[test]
fn skipped_messages_are_not_settlements_and_advance_the_stored_offset() {
    let mut harness = InMemoryHarness::<Blocking>::default();
    fill_stream(&mut harness, 0..16);
    assert_route_handles(&mut harness, create_group(), &[1, 5, 9, 13]);
    harness.stop().unwrap();
    assert_eq!(harness.broker().settlements("s"), [Settlement::Ack; 4]);
    // The model delivers offset 15 as a false positive.
    let records = harness.get_messages("s.offsets.g");
    let record = String::from_utf8_lossy(records[0].body());
    assert!(record.contains(" offset:16 "), "{record}");
}

#[test]
fn filtered_group_loses_nothing_under_chaos() {
    for seed in 0..40 {
        let handled = Recorder::new();
        let router =
            Router::<Blocking>::new().route(create_group(), handled.create_number_handler());
        let mut broker = TestBroker::builder().chaos(seed).start(router);
        broker.publish_all((0..200).map(create_message));
        broker.advance_until_idle();
        let mut numbers = handled.entries();
        numbers.sort_unstable();
        numbers.dedup();
        assert_eq!(numbers, Vec::from_iter((1..200).step_by(4)));
    }
}

#[test]
fn invalid_filter_is_refused_at_start() {
    let filter = || StreamFilter::values(["de"]);
    let stream = || Queue::stream("s").start_at(StreamStart::First);
    let long_values = (0..1000).map(|number| format!("value-{number}"));
    for (queue, expected) in [
        (Queue::quorum("s").filter(filter()), "`filter` applies only to a stream"),
        (Queue::classic("s").filter(filter()), "`filter` applies only to a stream"),
        (Queue::existing("s").filter(filter()), "needs a start position"),
        (Queue::existing("s").start_at(StreamStart::First).filter(filter()), "x-stream-"),
        (stream().filter(StreamFilter::values([""; 0])), "at least one value"),
        (stream().filter(StreamFilter::values(["de", ""])), "no value may be empty"),
        (stream().filter(StreamFilter::values(long_values)), "limit 7000"),
    ] {
        let router = Router::<Blocking>::new().route(queue, || ());
        let builder = TestBroker::builder().existing(Queue::quorum("s"));
        let error = builder.try_start(router).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
