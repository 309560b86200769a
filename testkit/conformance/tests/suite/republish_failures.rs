//! Failed messages that cannot be republished to their retry or dead-letter queue.

use rabbitkit_conformance::*;
use rabbitkit_core::{AckError, Acker, StallCause, StallImpact};

test_all_drivers!(
    pending_failures_do_not_block_healthy_messages,
    route_is_not_ready_when_every_republish_fails,
    acker_fail_times_out_when_the_republish_fails,
);

/// Starts a route that fails the numbers that `is_failing` selects, with a full dead-letter queue.
fn start_with_full_dead_letter_queue<H: TestHarness>(
    harness: &mut H,
    handled: &Recorder<u32>,
    is_failing: fn(u32) -> bool,
) {
    harness.start(Router::new().declare(Queue::classic("q.dlq").max_length(0).discard_failures()));
    let handled = handled.clone();
    harness.start(Router::new().route(
        Queue::quorum("q"),
        move |Json::<u32>(number), io: HandlerIo| {
            let handled = handled.clone();
            finish_after(async move {
                // Keeps the adaptive prefetch low enough for the unacked failures to fill it.
                io.sleep(millis(10)).await;
                if is_failing(number) {
                    return Err(Failure::permanent("invalid"));
                }
                handled.push(number);
                Ok(())
            })
        },
    ));
}

fn wait_for_stall(harness: &mut impl TestHarness, impact: StallImpact) {
    harness.wait_until("the stall is reported", |harness| {
        harness.status().snapshot().consumers[0].stalls.iter().any(|stall| {
            stall.cause == StallCause::CopyNotStored
                && stall.impact == impact
                && stall.detail.contains("q.dlq")
        })
    });
}

/// Deletes `q.dlq`, so that the route redeclares it without a length limit.
fn repair_dead_letter_queue(harness: &mut impl TestHarness, expected_count: usize) {
    harness.delete_queue("q.dlq");
    harness.wait_until("the stall has ended", |harness| {
        harness.status().snapshot().consumers[0].stalls.is_empty()
    });
    assert!(harness.status().is_ready());
    // RabbitMQ confirms a publish that is in flight when its target queue is deleted.
    harness.wait_until("the failures are stored", |harness| {
        harness.get_depth("q.dlq") >= expected_count / 2
    });
}

fn pending_failures_do_not_block_healthy_messages<H: TestHarness>(mut harness: H) {
    let handled = Recorder::new();
    start_with_full_dead_letter_queue(&mut harness, &handled, |number| number % 10 == 0);
    harness.publish_numbers("q", 0..400);
    harness.wait_for_entries(&handled, 360);
    wait_for_stall(&mut harness, StallImpact::Degrading);
    assert!(harness.status().is_ready());
    repair_dead_letter_queue(&mut harness, 40);
}

fn route_is_not_ready_when_every_republish_fails<H: TestHarness>(mut harness: H) {
    start_with_full_dead_letter_queue(&mut harness, &Recorder::new(), |_| true);
    harness.publish_numbers("q", 0..200);
    wait_for_stall(&mut harness, StallImpact::Blocking);
    assert!(!harness.status().is_ready());
    repair_dead_letter_queue(&mut harness, 200);
}

fn acker_fail_times_out_when_the_republish_fails<H: TestHarness>(mut harness: H) {
    let results = Recorder::new();
    let recorder = results.clone();
    harness.configure(|config| config.io_timeout(secs(600)));
    harness.start(Router::new().declare(Queue::classic("q.dlq").max_length(0).discard_failures()));
    harness.start(Router::new().route(Queue::quorum("q"), move |acker: Acker<H::Mode>| {
        let recorder = recorder.clone();
        finish_after(async move {
            recorder.push(H::Mode::fail(acker, Failure::permanent("invalid")).await);
            Ok(())
        })
    }));
    harness.publish_numbers("q", 0..5);
    assert_eq!(harness.wait_for_entries(&results, 5), [Err(AckError::TimedOut); 5]);
}
