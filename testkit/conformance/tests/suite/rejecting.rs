//! Failures that are rejected to the queue's own dead-letter exchange (DLX).

use rabbitkit_conformance::*;
use rabbitkit_core::Acker;
use rabbitkit_testkit::live::Permissions;

test_all_drivers!(acker_rejects_to_the_dead_letter_exchange, contradictory_settings_fail_at_start);
test_live_drivers!(rejecting_route_needs_only_read_permission);

fn build_legacy_queue() -> Queue {
    Queue::quorum("legacy").dead_letter_queue("parking")
}

fn acker_rejects_to_the_dead_letter_exchange<H: TestHarness>(mut harness: H) {
    harness.start(Router::new().declare(build_legacy_queue()));
    harness.start(Router::new().route(Queue::existing("legacy"), |acker: Acker<H::Mode>| {
        finish_after(async { Ok(H::Mode::reject(acker).await?) })
    }));
    harness.publish_numbers("legacy", 0..3);
    harness.wait_for_depth("parking", 3);
    assert_eq!(harness.get_depth("legacy.dlq") + harness.get_depth("legacy.retry.1s"), 0);
}

fn contradictory_settings_fail_at_start<H: TestHarness>(mut harness: H) {
    let queues = [
        Queue::stream("q").consumer_group("group"),
        Queue::existing("q").discard_failures(),
        Queue::existing("q").dead_letter_queue("parking"),
        Queue::existing("q").ack(AckPolicy::AckFirst),
    ];
    for queue in queues {
        let router = Router::new().route(queue.reject_failures(), || finish_now(Ok(())));
        let error = harness.try_start(router).unwrap_err();
        assert!(error.to_string().contains("`reject_failures`"), "{error}");
    }
}

fn rejecting_route_needs_only_read_permission<D: Driver>(mut harness: LiveHarness<D>) {
    harness.declare(Router::new().declare(build_legacy_queue()));
    let permissions = Permissions { configure: "^$", write: "^$", read: "^legacy$" };
    let user = harness.namespace.create_user("password", permissions);
    harness.configure(move |config| {
        config.credentials(rabbitkit_core::Credentials::new(&user.name, "password"))
    });
    let attempts = Recorder::new();
    let recorder = attempts.clone();
    let queue =
        Queue::existing("legacy").retry(Retry::after([millis(10)]).in_place()).reject_failures();
    harness.start(Router::new().route(queue, move |Json::<u32>(number)| {
        recorder.push(number);
        finish_now(if number % 2 == 1 { Err(Failure::transient("odd")) } else { Ok(()) })
    }));
    harness.publish_numbers("legacy", 0..4);
    harness.wait_for_depth("parking", 2);
    assert_eq!(attempts.entries(), [0, 1, 1, 2, 3, 3]);
    assert!(harness.status().is_ready());
    harness.stop().unwrap();
    assert_eq!(harness.admin().get_queue_counts("legacy.dlq"), None);
}
