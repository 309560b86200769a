//! Stall reporting in the probes, the metrics and the log.

use crate::{
    recording,
    service::{Driver, TestService},
    test_live_drivers,
};
use rabbitkit_health::DeadLetterMonitor;
use rabbitkit_sync::{Overflow, StallCause, StallImpact, prelude::*};
use rabbitkit_testkit::live::{Namespace, wait_until};
use std::time::{Duration, Instant};

test_live_drivers!(stall_is_reported_with_cause_and_logged_once_per_occurrence);

fn stall_is_reported_with_cause_and_logged_once_per_occurrence(driver: Driver) {
    let namespace = Namespace::new();
    let queue = format!("stalled-{driver:?}");
    let mut service = TestService::start(driver, &namespace.url(), Queue::classic(queue.as_str()));
    let client = service.client;
    let status = service.handle.status();
    let cause = StallCause::CopyNotStored;
    let report =
        |impact, detail| status.report_stall(Some(&queue), cause, impact, detail, Instant::now());
    let gauge =
        format!(r#"rabbitkit_stalls{{role="consume",queue="{queue}",cause="copy_not_stored"}}"#);
    client.wait_for_metric(&format!("{gauge} 0"));

    report(StallImpact::Degrading, "nacked");
    client.wait_for_state([200, 200], "degraded", "copies cannot be stored: nacked");
    report(StallImpact::Blocking, "refused");
    client.wait_for_state([200, 503], "unhealthy", "copies cannot be stored: refused");
    let stall = &client.get_json("/healthz")["consumers"][0]["stalls"][0];
    assert_eq!([&stall["cause"], &stall["impact"]], ["copy_not_stored", "blocking"]);
    client.wait_for_metric(&format!("{gauge} 1"));

    status.clear_stall(Some(&queue), cause);
    status.clear_stall(Some(&queue), cause);
    client.wait_until_healthy();
    client.wait_for_metric(&format!("{gauge} 0"));

    report(StallImpact::Degrading, "nacked");
    service.handle.stop();
    service.join().unwrap();
    client.wait_for_metric(&format!("{gauge} 0"));
    let levels = recording::get_log_levels(&format!(r#"queue="{queue}" cause="copy_not_stored""#));
    assert_eq!(levels, ["ERROR", "INFO", "ERROR"]);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn retries_rejected_by_full_queue_are_reported_as_stuck_dead_letters() {
    let namespace = Namespace::new();
    let retry = Retry::after([Duration::from_millis(50)]);
    let queue = Queue::classic("full").max_length(1).overflow(Overflow::RejectPublish).retry(retry);
    let topology = Router::new().route(queue.clone(), || ()).topology().unwrap();
    let service = TestService::start(Driver::Sync, &namespace.url(), queue);
    let api = namespace.management().client().clone();
    let vhost = namespace.name().to_owned();
    let read_count =
        move |name: &str| api.queue(&vhost, name).map(|queue| queue?.pending_dead_letters);
    let threshold = Duration::from_secs(1);
    let monitor =
        DeadLetterMonitor::start(service.handle.status(), &topology, threshold, read_count)
            .unwrap();

    service.handle.pause();
    service.client.wait_for_state([200, 503], "degraded", "is paused");
    for _ in 0..3 {
        service.send(Outgoing::new("", "full.retry.50ms", "ok")).unwrap();
    }
    service.client.wait_for_state(
        [200, 503],
        "degraded",
        "dead letters are stuck in a delay queue",
    );
    let stall = &service.client.get_json("/healthz")["consumers"][0]["stalls"][0];
    assert_eq!(stall["cause"], "dead_letters_stuck");
    assert!(
        stall["detail"].as_str().unwrap().ends_with(r#"in queue "full.retry.50ms""#),
        "{stall}"
    );

    monitor.stop();
    wait_until("the stall clears", || service.handle.status().snapshot().stalls().count() == 0);
}
