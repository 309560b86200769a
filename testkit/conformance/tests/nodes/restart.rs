//! Node restarts: one graceful, and one after `kill -9`.

use crate::{
    TIMING_TOLERANCE,
    shared_node::{NodeAction, SharedNode},
    traffic::{
        assert_results_match_stored, create_fail_once_handler, create_numbered_message,
        create_open_gate,
    },
};
use rabbitkit_conformance::*;
use rabbitkit_testkit::live::{Node, wait_until};
use std::{
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread,
    time::Instant,
};

test_on_shared_node!(
    |_| Node::start();
    each_publish_is_stored_or_fails_within_its_timeout,
    classic_queue_keeps_messages_published_with_default_settings,
    pending_retries_survive_a_restart,
    topology_prefetch_and_consumers_recover,
);

const OUTAGES: [NodeAction; 2] = [NodeAction::Stop, NodeAction::Kill];

/// Stops the node with `outage`, waits until `status` is not ready, restarts the node, and waits
/// until `status` is ready.
fn restart_node<D: Driver>(
    outage: NodeAction,
    status: &Status,
    harness: &mut LiveHarness<D>,
    shared_node: &SharedNode,
) {
    shared_node.run_action(outage);
    wait_until("the status is not ready", || !status.is_ready());
    shared_node.run_action(NodeAction::Start);
    harness.reset_direct_connections();
    wait_until("the status is ready again", || {
        status.is_ready().then_some(()).ok_or_else(|| Box::new(status.snapshot()))
    });
}

fn each_publish_is_stored_or_fails_within_its_timeout<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    harness.declare(Router::new().declare(Queue::quorum("q")));
    let publisher = D::connect(harness.config().publish_timeout(secs(2))).unwrap();
    let status = D::get_status(&publisher);
    let results = Recorder::new();
    let count_confirmed = || results.entries().into_iter().flatten().count();
    shared_node.run_action(NodeAction::WaitForPersistence);

    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let recorder = results.clone();
    let sender = thread::spawn(move || {
        while stop_receiver.recv_timeout(millis(5)) == Err(Timeout) {
            let started = Instant::now();
            recorder.push(D::send(&publisher, create_numbered_message("q", recorder.count())));
            assert!(
                started.elapsed() < secs(2) + TIMING_TOLERANCE,
                "a publish took {:?}",
                started.elapsed()
            );
        }
    });
    for outage in OUTAGES {
        restart_node(outage, &status, &mut harness, shared_node);
        let previous_count = count_confirmed();
        wait_until("publishes are confirmed again", || count_confirmed() > previous_count + 10);
    }
    drop(stop_sender);
    sender.join().unwrap();
    let results = results.entries();
    assert!(results.iter().any(Result::is_err));
    assert_results_match_stored(&results, &harness.get_messages("q"));
}

fn classic_queue_keeps_messages_published_with_default_settings<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    harness.start(Router::new().declare(Queue::classic("q")));
    let results = D::publish_all(
        &harness.publisher(),
        (0..50).map(|number| create_numbered_message("q", number)),
    );
    assert_eq!(results, vec![Ok(()); 50]);
    shared_node.run_action(NodeAction::WaitForPersistence);
    for outage in OUTAGES {
        restart_node(outage, &harness.status(), &mut harness, shared_node);
    }
    harness.wait_for_depth("q", 50);
    assert_results_match_stored(&results, &harness.get_messages("q"));
}

fn pending_retries_survive_a_restart<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let retried = Recorder::new();
    // The delay usually expires while the node is down, which loses a classic queue's messages.
    let queue = Queue::quorum("q").retry(Retry::after_secs([5]));
    harness
        .start(Router::new().route(queue, create_fail_once_handler(&retried, &create_open_gate())));
    shared_node.run_action(NodeAction::WaitForPersistence);
    for (outage, numbers) in OUTAGES.into_iter().zip([0..20, 20..40]) {
        harness.publish_numbers("q", numbers.clone());
        harness.wait_for_depth("q.retry.5s", 20);
        restart_node(outage, &harness.status(), &mut harness, shared_node);
        harness.wait_until("all messages are retried", |_| {
            numbers.clone().all(|number| retried.entries().contains(&number))
        });
    }
    assert_eq!(harness.get_depth("q.dlq"), 0);
}

fn topology_prefetch_and_consumers_recover<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let received = Recorder::new();
    let started = Recorder::new();
    let gate = Gate::default();
    let bind_to_news = |queue: Queue| queue.bind(Exchange::fanout("news"), "");
    harness.start(
        Router::new()
            .route(bind_to_news(Queue::server_named()), received.create_number_handler())
            .route(
                bind_to_news(Queue::classic("exclusive").exclusive()),
                received.create_number_handler(),
            )
            .route(bind_to_news(Queue::quorum("shared")), received.create_number_handler())
            .route(
                Queue::quorum("busy").prefetch(7).concurrency(2),
                create_gated_handler(&started, &gate),
            ),
    );
    harness.publish_numbers("busy", 0..20);
    shared_node.run_action(NodeAction::WaitForPersistence);
    for (outage, number) in OUTAGES.into_iter().zip(0..) {
        restart_node(outage, &harness.status(), &mut harness, shared_node);
        D::send(&harness.publisher(), Outgoing::new("news", "", Json(number))).unwrap();
        harness.wait_until("all 3 queues receive the message", |_| {
            received.entries().iter().filter(|entry| **entry == number).count() == 3
        });
        harness.wait_until("one consumer has 7 unacked messages", |harness| {
            harness.admin().get_queue_counts("busy") == Some((13, 1))
        });
    }
    gate.open();
    harness.wait_until("all messages are handled", |_| {
        (0..20).all(|number| started.entries().contains(&number))
    });
    harness.stop().unwrap();
    assert_eq!((harness.get_depth("busy"), harness.get_depth("busy.dlq")), (0, 0));
}
