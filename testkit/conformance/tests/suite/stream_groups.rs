//! Stream offsets and consumer groups.

use rabbitkit_conformance::*;
use rabbitkit_core::{Acker, Async, ConsumerState, StallCause, StallImpact, StreamStart};
use rabbitkit_sync::driver::Method;
use rabbitkit_testkit::TestBroker;
use std::ops::Range;

const OFFSET_QUEUE: &str = "s.offsets.billing";

fn create_group() -> Queue {
    Queue::stream("s").consumer_group("billing")
}

/// Stops the service, and appends `numbers` to the stream while no route reads it.
fn fill_stream<H: TestHarness>(harness: &mut H, numbers: Range<u32>) {
    harness.start(Router::new().declare(Queue::stream("s")));
    harness.publish_numbers("s", numbers);
}

/// Starts a route on `queue`, and returns the numbers that it handles.
fn start_route<H: TestHarness>(harness: &mut H, queue: Queue) -> Recorder<u32> {
    let handled = Recorder::new();
    harness.start(Router::new().route(queue, handled.create_number_handler()));
    handled
}

#[track_caller]
fn assert_handled<H: TestHarness>(harness: &mut H, handled: &Recorder<u32>, expected: Range<u32>) {
    let last = expected.end - 1;
    harness.wait_until("the last message is handled", |_| handled.entries().contains(&last));
    assert_eq!(handled.entries(), Vec::from_iter(expected));
}

fn wait_until_settled<H: TestHarness>(harness: &mut H) {
    harness.wait_until("nothing is in flight", |harness| {
        harness.status().snapshot().consumers[0].in_flight == 0
    });
}

fn clean_restarts_neither_skip_nor_repeat<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..301);
    let handled = Recorder::new();
    for minimum_count in [22, 150, 301] {
        let recorder = handled.clone();
        harness.start(Router::new().route(
            create_group(),
            move |Json(number): Json<u32>, io: HandlerIo| {
                recorder.push(number);
                finish_after(async move {
                    io.sleep(millis(1)).await;
                    Ok(())
                })
            },
        ));
        harness.wait_for_entries(&handled, minimum_count);
        harness.stop().unwrap();
    }
    assert_eq!(handled.entries(), Vec::from_iter(0..301));

    fill_stream(&mut harness, 301..305);
    let handled = start_route(&mut harness, create_group());
    assert_handled(&mut harness, &handled, 301..305);
}

fn groups_are_independent_and_start_at_applies_only_to_a_new_group<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..5);
    let create_audit_group =
        || Queue::stream("s").consumer_group("audit").start_at(StreamStart::Offset(3));
    let billed = Recorder::new();
    let audited = Recorder::new();
    harness.start(Router::new().route(create_group(), billed.create_number_handler()));
    assert_handled(&mut harness, &billed, 0..5);
    harness.start(Router::new().route(create_audit_group(), audited.create_number_handler()));
    assert_handled(&mut harness, &audited, 3..5);
    harness.publish_numbers("s", 5..8);
    assert_handled(&mut harness, &audited, 3..8);

    fill_stream(&mut harness, 8..10);
    harness.start(Router::new().route(create_group(), billed.create_number_handler()));
    assert_handled(&mut harness, &billed, 0..10);
    harness.start(Router::new().route(create_audit_group(), audited.create_number_handler()));
    assert_handled(&mut harness, &audited, 3..10);
}

fn start_at_next_does_not_skip_over_a_restart_before_the_first_delivery<H: TestHarness>(
    mut harness: H,
) {
    fill_stream(&mut harness, 0..3);
    // The stored time has a resolution of one second.
    harness.advance_time(millis(1100));
    let create_group_at_next = || create_group().start_at(StreamStart::Next);
    let handled = start_route(&mut harness, create_group_at_next());
    fill_stream(&mut harness, 3..6);
    assert_eq!(handled.count(), 0);
    let handled = start_route(&mut harness, create_group_at_next());
    assert_handled(&mut harness, &handled, 3..6);

    harness.advance_time(millis(1100));
    let handled = start_route(&mut harness, create_group_at_next().consumer_group("audit"));
    harness.publish_numbers("s", 6..9);
    assert_handled(&mut harness, &handled, 6..9);
}

fn pause_and_reconnect_resume_at_the_next_message<H: TestHarness>(mut harness: H) {
    let handled = start_route(&mut harness, create_group());
    harness.publish_numbers("s", 0..10);
    assert_handled(&mut harness, &handled, 0..10);
    harness.handle().pause();
    harness.wait_for_depth(OFFSET_QUEUE, 1);
    harness.publish_numbers("s", 10..20);
    assert_eq!(handled.count(), 10);
    harness.handle().resume();
    assert_handled(&mut harness, &handled, 0..20);
    wait_until_settled(&mut harness);
    harness.cut_connections();
    harness.publish_numbers("s", 20..30);
    assert_handled(&mut harness, &handled, 0..30);
}

fn recreated_stream_is_read_from_its_first_message<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..10);
    let handled = start_route(&mut harness, create_group());
    assert_handled(&mut harness, &handled, 0..10);
    // One new stream is shorter than the stored offset, and the other is longer.
    for numbers in [100..103, 200..220] {
        harness.stop().unwrap();
        harness.delete_queue("s");
        fill_stream(&mut harness, numbers.clone());
        let handled = start_route(&mut harness, create_group());
        assert_handled(&mut harness, &handled, numbers);
    }
}

fn deleted_offset_queue_is_restored_by_the_active_instance<H: TestHarness>(mut harness: H) {
    let handled = start_route(&mut harness, create_group());
    harness.publish_numbers("s", 0..5);
    assert_handled(&mut harness, &handled, 0..5);
    harness.delete_queue(OFFSET_QUEUE);
    harness.wait_until("the queue deletion is reported", |harness| {
        harness.status().snapshot().consumers[0].last_error.is_some()
    });
    harness.publish_numbers("s", 5..10);
    assert_handled(&mut harness, &handled, 0..10);

    fill_stream(&mut harness, 10..12);
    let handled = start_route(&mut harness, create_group());
    assert_handled(&mut harness, &handled, 10..12);
}

fn unreadable_record_does_not_cause_a_skip<D: Driver>(mut harness: LiveHarness<D>) {
    start_route(&mut harness, create_group());
    fill_stream(&mut harness, 0..5);
    harness.wait_for_depth(OFFSET_QUEUE, 1);
    harness.admin().invoke_method(Method::PurgeQueue(OFFSET_QUEUE.into())).unwrap();
    harness.publish("", OFFSET_QUEUE, "v9 commit 1 offset:4 -");
    let create_group_at_next = || create_group().start_at(StreamStart::Next);
    let handled = start_route(&mut harness, create_group_at_next());
    assert_handled(&mut harness, &handled, 0..5);

    fill_stream(&mut harness, 5..8);
    harness.publish("", OFFSET_QUEUE, "not a record");
    let handled = start_route(&mut harness, create_group_at_next());
    assert_handled(&mut harness, &handled, 5..8);
}

fn stream_route_without_a_position_fails_at_start<H: TestHarness>(mut harness: H) {
    let router = Router::new().route(Queue::stream("s"), || finish_now(Ok(())));
    let text = harness.try_start(router).unwrap_err().to_string();
    assert!(text.contains("consumer_group") && text.contains("start_at"), "{text}");
}

fn existing_stream_can_have_a_consumer_group<H: TestHarness>(mut harness: H) {
    for numbers in [0..5, 5..10] {
        fill_stream(&mut harness, numbers.clone());
        let handled = start_route(&mut harness, Queue::existing("s").consumer_group("billing"));
        assert_handled(&mut harness, &handled, numbers);
    }
}

fn consumer_group_on_another_queue_type_fails_at_start<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(Queue::quorum("q")));
    let router =
        Router::new().route(Queue::existing("q").consumer_group("g"), || finish_now(Ok(())));
    let text = harness.try_start(router).unwrap_err().to_string();
    assert!(text.contains("x-stream-offset"), "{text}");
}

fn existing_stream_without_a_group_does_not_skip_over_a_reconnect<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..3);
    // Before its first delivery a route resumes at a time, with a resolution of one second.
    harness.advance_time(millis(1100));
    let handled = start_route(&mut harness, Queue::existing("s"));
    for end in [10, 20] {
        harness.cut_connections();
        harness.publish_numbers("s", 3 + handled.count() as u32..end);
        assert_handled(&mut harness, &handled, 3..end);
        wait_until_settled(&mut harness);
    }
}

fn existing_stream_does_not_receive_retries<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..0);
    let (attempts, recorder) = Recorder::pair();
    let queue = Queue::existing("s").retry(Retry::after([millis(50)]));
    harness.start(Router::new().route(queue, move |Json(number): Json<u32>| {
        finish_now(if recorder.push(number) == 1 {
            Err(Failure::transient("unavailable"))
        } else {
            Ok(())
        })
    }));
    harness.publish_numbers("s", 0..1);
    assert_eq!(harness.wait_for_entries(&attempts, 2), [0, 0]);
    fill_stream(&mut harness, 1..2);
    let handled = start_route(&mut harness, Queue::stream("s").start_at(StreamStart::First));
    assert_handled(&mut harness, &handled, 0..2);
}

fn requeued_stream_message_is_delivered_again<H: TestHarness>(mut harness: H) {
    fill_stream(&mut harness, 0..3);
    let (attempts, recorder) = Recorder::pair();
    let queue = Queue::existing("s").ack(AckPolicy::Manual);
    harness.start(Router::new().route(
        queue,
        move |Json(number): Json<u32>, acker: Acker<H::Mode>| {
            let is_first_attempt = recorder.push(number) == 1;
            finish_after(async move {
                let settlement =
                    if is_first_attempt { H::Mode::requeue(acker) } else { H::Mode::ack(acker) };
                settlement.await.map_err(Failure::transient)
            })
        },
    ));
    harness.publish_numbers("s", 3..4);
    assert_eq!(harness.wait_for_entries(&attempts, 2), [3, 3]);
}

test_all_drivers!(
    clean_restarts_neither_skip_nor_repeat,
    groups_are_independent_and_start_at_applies_only_to_a_new_group,
    start_at_next_does_not_skip_over_a_restart_before_the_first_delivery,
    pause_and_reconnect_resume_at_the_next_message,
    recreated_stream_is_read_from_its_first_message,
    deleted_offset_queue_is_restored_by_the_active_instance,
    stream_route_without_a_position_fails_at_start,
    existing_stream_can_have_a_consumer_group,
    consumer_group_on_another_queue_type_fails_at_start,
    existing_stream_without_a_group_does_not_skip_over_a_reconnect,
    existing_stream_does_not_receive_retries,
    requeued_stream_message_is_delivered_again,
);

/// Starts a second instance that bypasses the harness's proxy.
fn start_standby<D: Driver>(
    harness: &LiveHarness<D>,
    handled: &Recorder<u32>,
) -> RunningBroker<D::Publisher> {
    let config = Config::from_url(&harness.namespace.url()).unwrap();
    let router = Router::new().route(create_group(), handled.create_number_handler());
    let standby = D::start(config, secs(25), router).unwrap();
    assert_eq!(standby.handle.status().snapshot().consumers[0].state, ConsumerState::Subscribed);
    standby
}

fn standby_takes_over_after_a_stop<D: Driver>(mut harness: LiveHarness<D>) {
    let handled = start_route(&mut harness, create_group());
    let standby_handled = Recorder::new();
    let standby = start_standby(&harness, &standby_handled);
    harness.publish_numbers("s", 0..50);
    assert_handled(&mut harness, &handled, 0..50);
    harness.stop().unwrap();
    harness.publish_numbers("s", 50..100);
    assert_handled(&mut harness, &standby_handled, 50..100);
    standby.handle.stop();
    (standby.join)().unwrap();
}

fn standby_resumes_at_the_first_unsettled_message_after_a_disconnect<D: Driver>(
    mut harness: LiveHarness<D>,
) {
    let gate = Gate::default();
    let started = Recorder::new();
    harness.start(
        Router::new()
            .route(create_group().concurrency(4), create_handler_gated_at_five(&started, &gate)),
    );
    harness.publish_numbers("s", 0..20);
    harness.wait_for_entries(&started, 20);
    let standby_handled = Recorder::new();
    let standby = start_standby(&harness, &standby_handled);
    assert_eq!(standby_handled.count(), 0);
    harness.cut_connections();
    let first = harness.wait_for_entries(&standby_handled, 1)[0];
    assert!(first <= 5, "the standby began at {first}");
    gate.open();
    harness.publish_numbers("s", 20..30);
    assert_handled(&mut harness, &standby_handled, first..30);
    harness.wait_until_ready();
    assert_eq!(started.count(), 20);
    standby.handle.stop();
    (standby.join)().unwrap();
}

test_live_drivers!(
    unreadable_record_does_not_cause_a_skip,
    standby_takes_over_after_a_stop,
    standby_resumes_at_the_first_unsettled_message_after_a_disconnect,
);

/// Returns a handler that records each number, and waits for `gate` if the number is 5.
fn create_handler_gated_at_five(
    started: &Recorder<u32>,
    gate: &Gate,
) -> impl Fn(Json<u32>) -> HandlerFuture + use<> {
    let blocking_handler = create_gated_handler(started, gate);
    let instant_handler = started.create_number_handler();
    move |number| if number.0 == 5 { blocking_handler(number) } else { instant_handler(number) }
}

#[test]
fn crash_resumes_at_the_first_unsettled_message() {
    for concurrency in [1, 4] {
        let mut harness = InMemoryHarness::<Async>::default();
        let gate = Gate::default();
        let started = Recorder::new();
        let queue = create_group().concurrency(concurrency);
        harness.start(Router::new().route(queue, create_handler_gated_at_five(&started, &gate)));
        harness.publish_numbers("s", 0..20);
        harness.advance_time(secs(3));
        assert_eq!(started.count(), if concurrency == 1 { 6 } else { 20 });
        harness.broker().crash();
        let handled = start_route(&mut harness, create_group());
        assert_handled(&mut harness, &handled, 5..20);
    }
}

#[test]
fn random_crashes_and_disconnects_skip_no_messages() {
    for seed in 0..20 {
        let handled = Recorder::new();
        let create_router = || {
            let recorder = handled.clone();
            let handler = move |Json(number): Json<u32>, io: HandlerIo| {
                let recorder = recorder.clone();
                finish_after(async move {
                    io.sleep(millis(u64::from(number % 7) * 40)).await;
                    recorder.push(number);
                    Ok(())
                })
            };
            Router::<Async>::new().route(create_group().concurrency(4), handler)
        };
        let mut broker = TestBroker::start(create_router());
        broker.publish_all((0..200_u32).map(|number| Outgoing::new("", "s", Json(number))));
        for round in 0..8 {
            broker.advance(millis((seed * 131 + round * 577) % 1500));
            if (seed + round) % 3 == 0 {
                broker.cut_connections();
            } else {
                broker.crash();
                broker.restart(create_router()).unwrap();
            }
        }
        broker.advance_until_idle();
        let mut numbers = handled.entries();
        numbers.sort_unstable();
        numbers.dedup();
        assert_eq!(numbers, Vec::from_iter(0..200), "seed {seed}");
    }
}

#[test]
fn group_needs_no_virtual_time_and_becomes_idle() {
    let handled = Recorder::new();
    let create_router =
        || Router::<Async>::new().route(create_group(), handled.create_number_handler());
    let mut broker = TestBroker::start(create_router());
    for number in 0..3 {
        broker.publish("", "s", Json(number));
        assert_eq!(handled.take(), [number]);
        broker.restart(create_router()).unwrap();
    }
    assert_eq!(broker.elapsed(), secs(0));
    broker.advance_until_idle();
    broker.advance(secs(7200));
    broker.advance_until_idle();
    broker.publish("", "s", Json(3));
    assert_eq!(handled.take(), [3]);
    broker.stop().unwrap();
    assert_eq!(broker.depth(OFFSET_QUEUE), 1);
}

#[test]
fn retained_record_is_refreshed_within_the_consumer_timeout() {
    let router = Router::<Async>::new().route(create_group(), || finish_now(Ok(())));
    let mut broker = TestBroker::builder().consumer_timeout(secs(60)).start(router);
    for _ in 0..300 {
        broker.advance(secs(1));
        // `resume` polls the engine, as a real driver does every second.
        broker.handle().resume();
    }
    assert_eq!(broker.status().snapshot().consumers[0].last_error, None);
}

#[test]
fn failing_commits_are_reported_and_retried() {
    let mut harness = InMemoryHarness::<Async>::default();
    let gate = Gate::default();
    let started = Recorder::new();
    harness
        .start(Router::new().route(create_group(), create_handler_gated_at_five(&started, &gate)));
    harness.publish_numbers("s", 0..10);
    harness.advance_time(secs(2));
    harness.broker().block_publishing();
    gate.open();
    harness.advance_time(secs(5));
    assert_eq!(started.count(), 10);
    let stalls = harness.status().snapshot().consumers[0].stalls.clone();
    assert_eq!(stalls[0].cause, StallCause::StreamOffsetNotStored);
    assert_eq!(stalls[0].impact, StallImpact::Degrading);
    assert!(stalls[0].detail.contains(OFFSET_QUEUE), "{stalls:?}");

    harness.broker().nack_next_publish_to(OFFSET_QUEUE);
    harness.broker().unblock_publishing();
    harness.broker().advance_until_idle();
    assert!(harness.status().snapshot().consumers[0].stalls.is_empty());
    harness.broker().crash();
    let handled = start_route(&mut harness, create_group());
    harness.publish_numbers("s", 10..11);
    assert_handled(&mut harness, &handled, 10..11);
}
