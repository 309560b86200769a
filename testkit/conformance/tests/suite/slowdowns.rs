//! Routes whose handler slows down or blocks after the adaptive prefetch has grown.

use rabbitkit_conformance::*;
use std::{collections::BTreeSet, time::Duration};

test_all_drivers!(
    slowdown_requeues_excess_prefetch_once,
    slowdown_requeues_excess_prefetch_of_a_concurrent_route,
    slowdown_requeues_excess_prefetch_of_an_existing_queue,
    slowdown_requeues_excess_prefetch_of_a_single_active_queue,
    slowdown_does_not_delete_an_existing_auto_delete_queue,
    slowdown_requeues_excess_prefetch_of_an_ordered_concurrent_route,
    high_priority_message_overtakes_a_slow_quorum_backlog,
    open_circuit_breaker_requeues_excess_prefetch,
    connection_resets_after_a_slowdown_dead_letter_nothing,
    slow_handler_has_a_prefetch_of_one,
    blocked_key_does_not_block_other_keys,
    high_priority_message_overtakes_prefetched_messages,
    prefetched_request_is_not_handled_after_its_timeout,
);

const FAST_COUNT: u32 = 2000;
const SLOW_COUNT: u32 = 300;
const HIGH_PRIORITY_NUMBER: u32 = 9999;

/// The number and the delivery count of each message, when its handler starts.
type StartRecorder = Recorder<(u32, i64)>;

/// Returns a router whose handler sleeps for `slow_time` on numbers from `FAST_COUNT`, until
/// `recovery` has an entry.
fn build_router<M: HandlerMode>(
    queue: Queue,
    started: &StartRecorder,
    slow_time: Duration,
    recovery: &Recorder<()>,
) -> Router<M> {
    let started = started.clone();
    let recovery = recovery.clone();
    Router::new().route(queue, move |Json::<u32>(number), message: Message, io: HandlerIo| {
        let counts =
            ["x-acquired-count", "x-delivery-count"].map(|name| message.header(name)?.as_i64());
        started.push((number, counts.into_iter().flatten().max().unwrap_or(0)));
        let is_slow = number >= FAST_COUNT && recovery.count() == 0;
        finish_after(async move {
            if is_slow {
                io.sleep(slow_time).await;
            }
            Ok(())
        })
    })
}

fn get_in_flight_count(harness: &impl TestHarness) -> usize {
    harness.status().snapshot().consumers[0].in_flight
}

/// Starts `router` on a backlog of fast messages, and asserts that the prefetch grows to 32 or
/// more.
fn warm_up<H: TestHarness>(
    harness: &mut H,
    declared: Queue,
    router: Router<H::Mode>,
    started: &StartRecorder,
) {
    harness.start(Router::new().declare(declared));
    harness.publish_numbers("q", 0..FAST_COUNT);
    harness.start(router);
    harness.wait_for_entries(started, FAST_COUNT as usize);
    let prefetch = harness.status().snapshot().consumers[0].prefetch;
    assert!(prefetch >= 32, "the prefetch is {prefetch}");
}

/// Returns the slow messages in the order in which they were started.
fn slow_down_and_recover<H: TestHarness>(
    harness: &mut H,
    declared: Queue,
    consumed: Queue,
) -> Vec<u32> {
    let started = Recorder::new();
    let recovery = Recorder::new();
    warm_up(harness, declared, build_router(consumed, &started, secs(1), &recovery), &started);
    harness.publish_numbers("q", FAST_COUNT..FAST_COUNT + SLOW_COUNT);
    harness.wait_until("the excess prefetched messages are requeued", |harness| {
        let unstarted_count = (FAST_COUNT + SLOW_COUNT) as usize - started.count();
        harness.get_depth("q") + 8 >= unstarted_count && get_in_flight_count(harness) <= 8
    });
    assert!(started.count() < FAST_COUNT as usize + 40, "{} were started", started.count());
    assert!(harness.status().is_ready());
    recovery.push(());
    let started = harness.wait_for_entries(&started, (FAST_COUNT + SLOW_COUNT) as usize);
    // On RabbitMQ 3, a single active consumer also reopens its channel to raise the prefetch again,
    // which requeues its prefetched messages a second time.
    let max_repeated_count = if harness.get_major_version() < 4 { 4 } else { 0 };
    let repeated = Vec::from_iter(started.iter().filter(|(_, delivery_count)| *delivery_count > 1));
    assert!(repeated.len() <= max_repeated_count, "{repeated:?}");
    assert_eq!((harness.get_depth("q"), harness.get_depth("q.dlq")), (0, 0));
    harness.stop().unwrap();
    started[FAST_COUNT as usize..].iter().map(|(number, _)| *number).collect()
}

fn list_slow_numbers() -> Vec<u32> {
    Vec::from_iter(FAST_COUNT..FAST_COUNT + SLOW_COUNT)
}

fn slowdown_requeues_excess_prefetch_once<H: TestHarness>(mut harness: H) {
    assert_eq!(
        slow_down_and_recover(&mut harness, Queue::quorum("q"), Queue::quorum("q")),
        list_slow_numbers()
    );
}

fn slowdown_requeues_excess_prefetch_of_a_concurrent_route<H: TestHarness>(mut harness: H) {
    let mut numbers =
        slow_down_and_recover(&mut harness, Queue::quorum("q"), Queue::quorum("q").concurrency(4));
    numbers.sort();
    assert_eq!(numbers, list_slow_numbers());
}

fn slowdown_requeues_excess_prefetch_of_an_existing_queue<H: TestHarness>(mut harness: H) {
    // Without a delivery limit, a quorum queue puts a rejected message at its tail.
    let unlimited = Queue::quorum("q").argument("x-delivery-limit", -1);
    let quorum = if harness.get_major_version() >= 4 { unlimited } else { Queue::quorum("q") };
    assert_eq!(
        slow_down_and_recover(&mut harness, quorum, Queue::existing("q")),
        list_slow_numbers()
    );
}

fn slowdown_does_not_delete_an_existing_auto_delete_queue<H: TestHarness>(mut harness: H) {
    let declared = Queue::classic("q").auto_delete();
    assert_eq!(
        slow_down_and_recover(&mut harness, declared, Queue::existing("q")),
        list_slow_numbers()
    );
}

fn slowdown_requeues_excess_prefetch_of_a_single_active_queue<H: TestHarness>(mut harness: H) {
    // RabbitMQ 3 has no consumer priorities, so there the route relies on the consumer timeout.
    let queue = Queue::quorum("q").single_active_consumer().consumer_timeout(secs(20));
    assert_eq!(slow_down_and_recover(&mut harness, queue.clone(), queue), list_slow_numbers());
}

fn slowdown_requeues_excess_prefetch_of_an_ordered_concurrent_route<H: TestHarness>(
    mut harness: H,
) {
    let queue = Queue::quorum("q").concurrency(4).order_by(OrderBy::Header("key".into()));
    let mut numbers = slow_down_and_recover(&mut harness, queue.clone(), queue);
    numbers.sort();
    assert_eq!(numbers, list_slow_numbers());
}

fn high_priority_message_overtakes_a_slow_quorum_backlog<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    warm_up(
        &mut harness,
        Queue::quorum("q"),
        build_router(Queue::quorum("q"), &started, millis(400), &Recorder::new()),
        &started,
    );
    for number in FAST_COUNT..FAST_COUNT + 30 {
        harness.send(Outgoing::new("", "q", Json(number)).priority(1));
    }
    harness.wait_for_entries(&started, FAST_COUNT as usize + 9);
    harness.send(Outgoing::new("", "q", Json(HIGH_PRIORITY_NUMBER)).priority(9));
    let started_count = started.count();
    let numbers = harness.wait_for_entries(&started, started_count + 2);
    let is_next =
        numbers[..started_count + 2].iter().any(|(number, _)| *number == HIGH_PRIORITY_NUMBER);
    // A quorum queue has no priorities before RabbitMQ 4.
    assert_eq!(is_next, harness.get_major_version() >= 4);
}

fn open_circuit_breaker_requeues_excess_prefetch<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let recorder = started.clone();
    let queue = Queue::quorum("q").retry(Retry::after_secs([600]));
    let router = Router::new().route(queue.clone(), move |Json::<u32>(number)| {
        recorder.push((number, 0));
        finish_now(if number < FAST_COUNT {
            Ok(())
        } else {
            Err(Failure::transient("the bank is down"))
        })
    });
    warm_up(&mut harness, queue, router.layer(CircuitBreaker::new(1, secs(200))), &started);
    harness.publish_numbers("q", FAST_COUNT..FAST_COUNT + SLOW_COUNT);
    // One message has failed, and one waits for the half-open trial.
    harness.wait_for_depth("q", SLOW_COUNT as usize - 2);
}

fn connection_resets_after_a_slowdown_dead_letter_nothing<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let recovery = Recorder::new();
    let queue = Queue::quorum("q").delivery_limit(4);
    warm_up(
        &mut harness,
        queue.clone(),
        build_router(queue, &started, millis(100), &recovery),
        &started,
    );
    harness.publish_numbers("q", FAST_COUNT..FAST_COUNT + SLOW_COUNT);
    for reset_count in 1..=5 {
        harness.wait_for_entries(&started, started.count() + 1);
        harness.cut_connections();
        harness.wait_until("the service has reconnected", |harness| {
            let snapshot = harness.status().snapshot();
            snapshot.is_ready() && snapshot.consuming.unwrap().reconnects >= reset_count
        });
    }
    recovery.push(());
    harness.wait_until("every message has left the queue", |harness| {
        let numbers = BTreeSet::from_iter(started.entries().into_iter().map(|(number, _)| number));
        numbers.len() + harness.get_depth("q.dlq") >= (FAST_COUNT + SLOW_COUNT) as usize
    });
    assert_eq!(harness.get_depth("q.dlq"), 0);
}

/// The time that a prefetched message waits counts toward the consumer timeout.
fn slow_handler_has_a_prefetch_of_one<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    harness.start(build_router(Queue::quorum("q"), &started, millis(400), &Recorder::new()));
    harness.publish_numbers("q", FAST_COUNT..FAST_COUNT + 10);
    harness.wait_for_entries(&started, 3);
    let ready_count = harness.get_depth("q");
    assert!(ready_count + started.count() >= 9, "{ready_count} are ready");
    assert_eq!(harness.status().snapshot().consumers[0].prefetch, 1);
}

fn blocked_key_does_not_block_other_keys<H: TestHarness>(mut harness: H) {
    let handled = Recorder::new();
    let gate = Gate::default();
    let gated_handler = create_gated_handler(&handled, &gate);
    let instant_handler = handled.create_number_handler();
    let queue = Queue::quorum("q").concurrency(8).order_by(OrderBy::Header("key".into()));
    let handler = move |number: Json<u32>| {
        if number.0 < 100 { gated_handler(number) } else { instant_handler(number) }
    };
    harness.start(Router::new().route(queue, handler));
    for number in 0..300 {
        harness.send(Outgoing::new("", "q", Json(number)).header("key", number.max(99)));
    }
    let mut numbers = harness.wait_for_entries(&handled, 201);
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter([0].into_iter().chain(100..300)));
    gate.open();
    assert_eq!(harness.wait_for_entries(&handled, 300)[201..], Vec::from_iter(1..100));
}

fn high_priority_message_overtakes_prefetched_messages<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let queue = Queue::classic("q").max_priority(9);
    warm_up(
        &mut harness,
        queue.clone(),
        build_router(queue, &started, millis(400), &Recorder::new()),
        &started,
    );
    harness.publish_numbers("q", FAST_COUNT..FAST_COUNT + 30);
    harness.send(Outgoing::new("", "q", Json(HIGH_PRIORITY_NUMBER)).priority(9));
    let started_count = started.count().max(FAST_COUNT as usize + 1);
    let numbers = harness.wait_for_entries(&started, started_count + 2);
    assert!(numbers[..started_count + 2].iter().any(|(number, _)| *number == HIGH_PRIORITY_NUMBER));
}

fn prefetched_request_is_not_handled_after_its_timeout<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let gate = Gate::default();
    let recorder = started.clone();
    let handler_gate = gate.clone();
    harness.start(Router::new().route(
        Queue::quorum("q").prefetch(10),
        move |Json::<u32>(number)| {
            recorder.push(number);
            let handler_gate = handler_gate.clone();
            finish_after(async move {
                handler_gate.wait_until_open().await;
                Ok(())
            })
        },
    ));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&started, 1);
    let build_request = |number: u32, timeout| {
        Outgoing::new("", "q", Json(number)).reply_to("replies").expires_after(timeout)
    };
    harness.send(build_request(1, secs(1)));
    harness.send(build_request(2, secs(600)));
    harness.wait_for_depth("q", 0);
    harness.advance_time(millis(1500));
    gate.open();
    assert_eq!(harness.wait_for_entries(&started, 2), [0, 2]);
    assert_eq!(harness.wait_for_dead_letters("q", 1).len(), 1);
}
