//! A memory alarm, during which the node stops reading from connections that publish.

use crate::{
    TIMING_TOLERANCE,
    shared_node::{NodeAction, SharedNode},
    traffic::{
        PublishResult, assert_results_match_stored, create_fail_once_handler,
        create_numbered_message,
    },
};
use rabbitkit_conformance::*;
use rabbitkit_core::{ConnectionState, PublishFailureCause, ShutdownReport};
use rabbitkit_testkit::live::{Node, wait_until};
use std::time::Instant;

test_on_shared_node!(
    |_| Node::start();
    blocked_publishing_is_bounded_reports_accurate_results_and_resumes,
    acks_continue_while_publishing_is_blocked,
    service_starts_and_consumes_during_an_alarm,
    failed_message_stays_unacked_until_its_republish_is_confirmed,
    blocked_connection_survives_the_heartbeat_timeout,
    shutdown_meets_its_deadline_and_loses_no_messages,
    publisher_close_meets_its_deadline,
);

fn wait_until_blocked(status: &Status) {
    wait_until("publishing is blocked", || match status.snapshot().publishing.unwrap().state {
        ConnectionState::Blocked { reason } if reason.contains("memory") => Ok(()),
        other => Err(other),
    });
    assert!(!status.is_ready());
}

/// Publishes more to `sink` than the socket buffers hold, so that the client's writes block too.
fn fill_socket_buffers<D: Driver>(
    publisher: &D::Publisher,
) -> Vec<Box<dyn FnOnce() -> PublishResult + Send>> {
    let body = Bytes::from(vec![7; 1 << 20]);
    let send = |_| D::send_pending(publisher, Outgoing::new("", "sink", body.clone()));
    let pending = (0..LARGE_MESSAGE_COUNT).map(send).collect();
    wait_until_blocked(&D::get_status(publisher));
    pending
}

const LARGE_MESSAGE_COUNT: usize = 24;

fn create_sink_router<M: HandlerMode>() -> Router<M> {
    Router::new().declare(Queue::classic("sink"))
}

fn blocked_publishing_is_bounded_reports_accurate_results_and_resumes<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    harness.configure(|config| config.publish_timeout(secs(3)).max_unconfirmed(16));
    harness.start(create_sink_router());
    let publisher = harness.publisher();
    let mut results = Vec::new();
    let send_until_confirmed = |results: &mut Vec<PublishResult>| {
        wait_until("a publish is confirmed", || {
            results.push(D::send(&publisher, create_numbered_message("sink", results.len())));
            results.last().unwrap().clone()
        })
    };
    send_until_confirmed(&mut results);

    shared_node.run_action(NodeAction::RaiseAlarm);
    let initial_count = results.len();
    for _ in 0..2 {
        let started = Instant::now();
        let numbers = results.len()..results.len() + 500;
        results.extend(D::publish_all(
            &publisher,
            numbers.map(|number| create_numbered_message("sink", number)),
        ));
        assert!(started.elapsed() < secs(3) + TIMING_TOLERANCE, "{:?}", started.elapsed());
    }
    wait_until_blocked(&harness.status());
    let sent = results[initial_count..].iter().filter(|result| match result {
        Err(PublishError::Unknown(PublishFailureCause::Blocked(_))) => true,
        Err(PublishError::NotSent(PublishFailureCause::Blocked(_))) => false,
        other => panic!("{other:?}"),
    });
    let sent_count = sent.count();
    assert!((1..=16).contains(&sent_count), "{sent_count} messages were sent");

    shared_node.run_action(NodeAction::ClearAlarm);
    harness.wait_until_ready();
    send_until_confirmed(&mut results);
    assert_results_match_stored(&results, &harness.get_messages("sink"));
}

fn acks_continue_while_publishing_is_blocked<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let received = Recorder::new();
    let gate = Gate::default();
    harness.start(
        create_sink_router()
            .route(Queue::quorum("q").prefetch(5), create_gated_handler(&received, &gate)),
    );
    harness.publish_numbers("q", 0..100);
    shared_node.run_action(NodeAction::RaiseAlarm);
    let _pending = fill_socket_buffers::<D>(&harness.publisher());
    gate.open();
    assert_eq!(harness.wait_for_entries(&received, 100), Vec::from_iter(0..100));
    shared_node.run_action(NodeAction::ClearAlarm);
}

fn service_starts_and_consumes_during_an_alarm<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let received = Recorder::new();
    harness.declare(Router::new().declare(Queue::quorum("q")));
    harness.publish_numbers("q", 0..20);
    shared_node.run_action(NodeAction::RaiseAlarm);
    harness.start(Router::new().route(Queue::quorum("q"), received.create_number_handler()));
    harness.wait_for_entries(&received, 20);
    harness.stop().unwrap();
    assert_eq!(harness.get_depth("q"), 0);
    shared_node.run_action(NodeAction::ClearAlarm);
}

fn failed_message_stays_unacked_until_its_republish_is_confirmed<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let retried = Recorder::new();
    let settled = Recorder::new();
    let gate = Gate::default();
    let queue = Queue::quorum("q").retry(Retry::after([millis(50)])).delivery_limit(1);
    harness.configure(|config| config.publish_timeout(secs(2)));
    harness.start(
        Router::new()
            .route(queue, create_fail_once_handler(&retried, &gate))
            .observe(settled.create_observer()),
    );
    harness.publish_numbers("q", 0..3);
    shared_node.run_action(NodeAction::RaiseAlarm);
    gate.open();
    wait_until_blocked(&harness.status());
    // Long enough for the republishes to time out twice.
    harness.advance_time(secs(5));
    assert_eq!(
        (settled.entries(), harness.status().snapshot().consumers[0].in_flight),
        (vec![], 3)
    );

    shared_node.run_action(NodeAction::ClearAlarm);
    harness.wait_until("all messages are retried", |_| {
        (0..3).all(|number| retried.entries().contains(&number))
    });
    harness.wait_until("all deliveries are settled", |harness| {
        harness.status().snapshot().consumers[0].in_flight == 0
    });
    assert_eq!(harness.get_depth("q.dlq"), 0);
}

fn blocked_connection_survives_the_heartbeat_timeout<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    harness.configure(|config| config.heartbeat(secs(3)).publish_timeout(secs(120)));
    harness.start(create_sink_router());
    shared_node.run_action(NodeAction::RaiseAlarm);
    let pending = fill_socket_buffers::<D>(&harness.publisher());
    harness.advance_time(secs(7));
    shared_node.run_action(NodeAction::ClearAlarm);
    for confirm in pending {
        confirm().unwrap();
    }
    assert_eq!(harness.get_depth("sink"), LARGE_MESSAGE_COUNT);
}

fn shutdown_meets_its_deadline_and_loses_no_messages<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    let retried = Recorder::new();
    let gate = Gate::default();
    harness.options().drain_timeout = secs(1);
    harness.configure(|config| config.publish_timeout(secs(120)));
    harness.start(
        create_sink_router().route(Queue::quorum("q"), create_fail_once_handler(&retried, &gate)),
    );
    harness.publish_numbers("q", 0..1);
    harness.wait_until("the handler is running", |harness| {
        harness.status().snapshot().consumers[0].running.len() == 1
    });
    shared_node.run_action(NodeAction::RaiseAlarm);
    let pending = fill_socket_buffers::<D>(&harness.publisher());
    gate.open();

    let started = Instant::now();
    let stop_result = harness.stop();
    for confirm in pending {
        drop(confirm().unwrap_err());
    }
    assert!(started.elapsed() < secs(2) + TIMING_TOLERANCE, "{:?}", started.elapsed());
    let Err(Error::Unclean(report)) = stop_result else { panic!("{stop_result:?}") };
    assert!(
        report.unfinished == 1
            && report.unconfirmed >= LARGE_MESSAGE_COUNT
            && !report.is_connection_aborted,
        "{report:?}"
    );
    harness.wait_for_depth("q", 1);
    shared_node.run_action(NodeAction::ClearAlarm);
}

fn publisher_close_meets_its_deadline<D: Driver>(
    mut harness: LiveHarness<D>,
    shared_node: &SharedNode,
) {
    harness.declare(create_sink_router());
    let publisher = D::connect(harness.config().publish_timeout(secs(5))).unwrap();
    shared_node.run_action(NodeAction::RaiseAlarm);
    let pending = fill_socket_buffers::<D>(&publisher);

    let started = Instant::now();
    let close_result = D::close(&publisher);
    for confirm in pending {
        drop(confirm().unwrap_err());
    }
    assert!(started.elapsed() < secs(6) + TIMING_TOLERANCE, "{:?}", started.elapsed());
    let is_reported = matches!(
        close_result,
        Err(Error::Unclean(ShutdownReport { unconfirmed: LARGE_MESSAGE_COUNT, .. }))
    );
    assert!(is_reported, "{close_result:?}");
    let result_after_close = D::send(&publisher, create_numbered_message("sink", 0));
    assert_eq!(result_after_close, Err(PublishError::NotSent(PublishFailureCause::Closed)));
    shared_node.run_action(NodeAction::ClearAlarm);
}
