//! Stalls that the status reports when a service cannot make progress.

use rabbitkit_conformance::*;
use rabbitkit_core::{Overflow, StallCause, StallImpact};

test_all_drivers!(full_dead_letter_queue_stalls_its_route_until_replaced);

fn get_stalls(harness: &impl TestHarness) -> Vec<(StallCause, StallImpact)> {
    harness.status().snapshot().stalls().map(|stall| (stall.cause, stall.impact)).collect()
}

fn full_dead_letter_queue_stalls_its_route_until_replaced<H: TestHarness>(mut harness: H) {
    const FAILURE_COUNT: u32 = 200;
    let full_queue = Queue::classic("q.dlq").max_length(0).overflow(Overflow::RejectPublish);
    harness.start(Router::new().declare(full_queue.discard_failures()));
    let settled = Recorder::new();
    let fail = || finish_now(Err(Failure::permanent("invalid")));
    harness.start(Router::new().route(Queue::quorum("q"), fail).observe(settled.create_observer()));

    harness.publish_numbers("q", 0..1);
    let degrading = [(StallCause::CopyNotStored, StallImpact::Degrading)];
    harness.wait_until("one failed republish degrades the route", |harness| {
        get_stalls(harness) == degrading
    });
    assert!(harness.status().is_ready());
    let detail = harness.status().snapshot().consumers[0].stalls[0].detail.clone();
    assert!(detail.contains("q.dlq"), "{detail}");

    harness.publish_numbers("q", 1..FAILURE_COUNT);
    let blocking = [(StallCause::CopyNotStored, StallImpact::Blocking)];
    harness.wait_until("many failed republishes block the route", |harness| {
        get_stalls(harness) == blocking
    });
    assert!(!harness.status().is_ready());

    // The service redeclares the queue without the length limit. RabbitMQ confirms publishes that
    // are in flight when a queue is deleted, so the new queue may hold fewer messages than were
    // settled.
    harness.delete_queue("q.dlq");
    let settlements = harness.wait_for_entries(&settled, FAILURE_COUNT as usize);
    assert_eq!(settlements, [Settlement::DeadLetter; FAILURE_COUNT as usize]);
    harness.wait_until("the stall clears", |harness| get_stalls(harness).is_empty());
    harness.wait_until_ready();
}
