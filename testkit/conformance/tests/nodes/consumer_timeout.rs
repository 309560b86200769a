//! The broker's `consumer_timeout`, which closes a channel whose delivery stays unacked too long.

use crate::{
    shared_node::SharedNode,
    traffic::{create_fail_once_handler, create_open_gate},
};
use rabbitkit_conformance::*;
use rabbitkit_testkit::live::Node;
use std::path::Path;

test_on_shared_node!(
    start_short_timeout_node;
    ordered_route_reports_the_timeout_and_recovers,
    concurrent_route_reports_the_timeout_and_recovers,
    long_retry_delay_does_not_trigger_the_timeout,
);

fn start_short_timeout_node(_: &Path) -> Node {
    let node = Node::builder().config("consumer_timeout = 3000").start();
    // By default the timeout is checked once a minute.
    node.ctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 200)."]);
    node
}

fn get_last_error<D: Driver>(harness: &LiveHarness<D>) -> Option<String> {
    harness.status().snapshot().consumers[0].last_error.clone()
}

fn ordered_route_reports_the_timeout_and_recovers<D: Driver>(
    harness: LiveHarness<D>,
    _: &SharedNode,
) {
    check_timeout_recovery(harness, Queue::quorum("q"));
}

fn concurrent_route_reports_the_timeout_and_recovers<D: Driver>(
    harness: LiveHarness<D>,
    _: &SharedNode,
) {
    check_timeout_recovery(harness, Queue::classic("q").concurrency(4));
}

fn check_timeout_recovery<D: Driver>(mut harness: LiveHarness<D>, queue: Queue) {
    let received = Recorder::new();
    let gate = Gate::default();
    harness.start(Router::new().route(queue, create_gated_handler(&received, &gate)));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
    // An inline handler blocks status updates, so the queue depth also indicates the requeue.
    harness.wait_until("the broker requeues the delivery", |harness| {
        get_last_error(harness).is_some() || harness.get_depth("q") == 1
    });
    gate.open();
    assert_eq!(harness.wait_for_entries(&received, 2)[..2], [0, 0]);
    harness.publish_numbers("q", 1..2);
    harness.wait_until("the next message is handled", |_| received.entries().contains(&1));

    // A stale ack would have closed the new channel and replaced this error.
    let cause = get_last_error(&harness).expect("the timeout is reported");
    assert!(cause.contains("timed out"), "{cause}");
    assert_eq!(harness.status().snapshot().consuming.unwrap().reconnects, 0);
    harness.stop().unwrap();
    assert_eq!((harness.get_depth("q"), harness.get_depth("q.dlq")), (0, 0));
}

fn long_retry_delay_does_not_trigger_the_timeout<D: Driver>(
    mut harness: LiveHarness<D>,
    _: &SharedNode,
) {
    let retried = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::after_secs([4]));
    harness
        .start(Router::new().route(queue, create_fail_once_handler(&retried, &create_open_gate())));
    harness.publish_numbers("q", 0..1);
    assert_eq!((harness.wait_for_entries(&retried, 1), get_last_error(&harness)), (vec![0], None));
}
