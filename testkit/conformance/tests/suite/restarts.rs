//! Clean restarts and pauses, which must not lose, dead-letter, repeat or reorder a message.

use rabbitkit_conformance::*;
use std::time::Duration;

test_all_drivers!(
    restarts_do_not_exhaust_the_delivery_limit_of_an_existing_queue,
    restarts_do_not_exhaust_the_delivery_limit_of_a_single_active_queue,
    restarts_preserve_per_key_order,
    restarts_preserve_the_order_of_a_sequential_route,
    restarts_during_an_in_place_retry_preserve_order,
);

const KEY_COUNT: u32 = 7;

/// Returns a router whose handler sleeps for `handler_time`, then records the message's number.
fn build_router<M: HandlerMode>(
    queue: Queue,
    handled: &Recorder<u32>,
    handler_time: Duration,
) -> Router<M> {
    let handled = handled.clone();
    Router::new().route(queue, move |Json::<u32>(number), io: HandlerIo| {
        let handled = handled.clone();
        finish_after(async move {
            io.sleep(handler_time).await;
            handled.push(number);
            Ok(())
        })
    })
}

/// Restarts more often than the default delivery limit, with a handler that is slow enough for
/// most of a prefetch window to stay unstarted.
fn restart_25_times(harness: &mut impl TestHarness, declared: Queue, consumed: Queue) {
    let handled = Recorder::new();
    harness.start(Router::new().declare(declared));
    harness.publish_numbers("q", 0..100);
    for _ in 0..25 {
        let expected_count = (handled.count() + 1).min(100);
        harness.start(build_router(consumed.clone(), &handled, millis(40)));
        harness.wait_for_entries(&handled, expected_count);
        harness.stop().unwrap();
    }
    harness.start(build_router(consumed, &handled, Duration::ZERO));
    harness.wait_until("every message has left the queue", |harness| {
        handled.count() + harness.get_depth("q.dlq") >= 100
    });
    assert_eq!(handled.entries(), Vec::from_iter(0..100));
}

fn restarts_do_not_exhaust_the_delivery_limit_of_an_existing_queue<H: TestHarness>(mut harness: H) {
    restart_25_times(&mut harness, Queue::quorum("q").discard_failures(), Queue::existing("q"));
}

fn restarts_do_not_exhaust_the_delivery_limit_of_a_single_active_queue<H: TestHarness>(
    mut harness: H,
) {
    let queue = Queue::quorum("q").single_active_consumer();
    restart_25_times(&mut harness, queue.clone(), queue);
}

/// Handles `count` messages across 15 restarts, and returns their numbers in handling order.
fn handle_backlog_with_restarts(
    harness: &mut impl TestHarness,
    queue: Queue,
    count: u32,
) -> Vec<u32> {
    let handled = Recorder::new();
    harness.start(Router::new().declare(queue.clone()));
    for number in 0..count {
        harness.send(Outgoing::new("", "q", Json(number)).header("key", number % KEY_COUNT));
    }
    for round in 0..15 {
        let expected_count = (handled.count() + [30, 2, 5][round % 3]).min(count as usize);
        harness.start(build_router(queue.clone(), &handled, millis(2)));
        harness.wait_for_entries(&handled, expected_count);
        harness.stop().unwrap();
    }
    harness.start(build_router(queue, &handled, Duration::ZERO));
    harness.wait_for_entries(&handled, count as usize)
}

fn restarts_preserve_per_key_order<H: TestHarness>(mut harness: H) {
    let queue = Queue::quorum("q").concurrency(4).order_by(OrderBy::Header("key".into()));
    let handled = handle_backlog_with_restarts(&mut harness, queue, 700);
    for key in 0..KEY_COUNT {
        let numbers =
            Vec::from_iter(handled.iter().copied().filter(|number| number % KEY_COUNT == key));
        assert_eq!(numbers, Vec::from_iter((key..700).step_by(KEY_COUNT as usize)));
    }
}

fn restarts_preserve_the_order_of_a_sequential_route<H: TestHarness>(mut harness: H) {
    assert_eq!(
        handle_backlog_with_restarts(&mut harness, Queue::quorum("q"), 300),
        Vec::from_iter(0..300)
    );
}

fn restarts_during_an_in_place_retry_preserve_order<H: TestHarness>(mut harness: H) {
    let queue = Queue::quorum("q").retry(Retry::after_secs([600]).in_place());
    let handled = Recorder::new();
    harness.start(Router::new().declare(queue.clone()));
    harness.publish_numbers("q", 0..300);
    for _ in 0..3 {
        let failures = Recorder::new();
        let recorder = handled.clone();
        let failure_recorder = failures.clone();
        harness.start(Router::new().route(queue.clone(), move |Json::<u32>(number)| {
            if number == 100 {
                failure_recorder.push(());
                return finish_now(Err(Failure::transient("the database is down")));
            }
            recorder.push(number);
            finish_now(Ok(()))
        }));
        harness.wait_for_entries(&failures, 1);
        harness.stop().unwrap();
    }
    harness.start(Router::new().route(queue, handled.create_number_handler()));
    assert_eq!(harness.wait_for_entries(&handled, 300), Vec::from_iter(0..300));
}
