//! Graceful shutdown, pause and resume.

use crate::retries::{NEVER_SUCCEED, create_flaky_handler};
use rabbitkit_conformance::*;
use rabbitkit_core::Phase;
use std::time::Instant;

test_all_drivers!(
    drain_finishes_started_messages_and_requeues_the_rest,
    drain_timeout_requeues_without_using_a_retry,
    stop_now_does_not_wait_for_the_drain,
    drain_interrupts_an_in_place_retry_delay,
    pause_requeues_messages_and_resume_preserves_order,
    pause_does_not_delete_an_auto_delete_queue,
    stop_under_load_causes_no_duplicates,
);

test_live_drivers!(
    drain_times_out_on_an_unresponsive_connection,
    standby_takes_over_in_order,
    drain_waits_for_confirms_of_dropped_pending_publishes,
    stop_during_an_outage_is_immediate_and_clean,
);

fn get_unfinished_count(result: Result<(), Error>) -> usize {
    match result {
        Err(Error::Unclean(report)) => report.unfinished,
        other => panic!("expected Error::Unclean, got {other:?}"),
    }
}

fn drain_finishes_started_messages_and_requeues_the_rest<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let gate = Gate::default();
    let queue = Queue::quorum("q").concurrency(2).prefetch(50);
    harness.start(Router::new().route(queue, create_gated_handler(&started, &gate)));
    harness.publish_numbers("q", 0..100);
    harness.wait_for_entries(&started, 2);
    harness.handle().stop();
    assert!(!harness.status().is_ready());
    harness.wait_for_depth("q", 98);
    assert_eq!(harness.status().phase(), Phase::Draining);
    gate.open();
    harness.stop().unwrap();
    assert_eq!(
        (started.count(), harness.get_depth("q"), harness.status().phase()),
        (2, 98, Phase::Stopped)
    );
}

fn drain_timeout_requeues_without_using_a_retry<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let received = Recorder::new();
    let queue = Queue::quorum("q").concurrency(2);
    harness.options().drain_timeout = millis(300);
    harness.start(
        Router::new().route(queue.clone(), create_gated_handler(&started, &Gate::default())),
    );
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&started, 1);
    assert_eq!(get_unfinished_count(harness.stop()), 1);
    harness.start(Router::new().route(queue, received.create_handler(|Attempt(attempt)| attempt)));
    assert_eq!((harness.wait_for_entries(&received, 1), harness.get_depth("q.dlq")), (vec![1], 0));
}

fn stop_now_does_not_wait_for_the_drain<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    harness.options().drain_timeout = secs(3600);
    harness.start(Router::new().route(
        Queue::quorum("q").concurrency(2),
        create_gated_handler(&started, &Gate::default()),
    ));
    harness.publish_numbers("q", 0..2);
    harness.wait_for_entries(&started, 2);
    harness.handle().stop();
    harness.handle().stop_now();
    harness.wait_until("the service has stopped", |harness| {
        harness.status().phase() == Phase::Stopped
    });
    assert_eq!(get_unfinished_count(harness.stop()), 2);
    harness.wait_for_depth("q", 2);
}

fn drain_interrupts_an_in_place_retry_delay<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::after_secs([600]).in_place());
    harness.start(Router::new().route(queue, create_flaky_handler(&received, NEVER_SUCCEED)));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
    harness.stop().unwrap();
    harness.wait_for_depth("q", 1);
}

fn pause_requeues_messages_and_resume_preserves_order<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let gate = Gate::default();
    harness.start(
        Router::new().route(Queue::classic("q").prefetch(5), create_gated_handler(&started, &gate)),
    );
    harness.publish_numbers("q", 0..10);
    harness.wait_for_entries(&started, 1);
    harness.handle().pause();
    harness.wait_for_depth("q", 9);
    gate.open();
    harness.advance_time(millis(200));
    assert_eq!((started.count(), harness.status().is_ready()), (1, false));
    harness.handle().resume();
    assert_eq!(harness.wait_for_entries(&started, 10), Vec::from_iter(0..10));
    harness.wait_until_ready();
}

fn pause_does_not_delete_an_auto_delete_queue<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    harness.start(
        Router::new().route(Queue::classic("q").auto_delete(), received.create_number_handler()),
    );
    harness.handle().pause();
    harness.wait_until("the service is paused", |harness| !harness.status().is_ready());
    harness.publish_numbers("q", 0..3);
    harness.advance_time(millis(200));
    assert_eq!(received.count(), 0);
    harness.handle().resume();
    assert_eq!(harness.wait_for_entries(&received, 3), [0, 1, 2]);
}

fn stop_under_load_causes_no_duplicates<H: TestHarness>(mut harness: H) {
    let received = Recorder::new();
    let queue = Queue::quorum("q").concurrency(16).prefetch(500);
    harness.start(Router::new().declare(queue.clone()));
    harness.publish_numbers("q", 0..3000);
    for round in 1..=3 {
        let recorder = received.clone();
        harness.start(Router::new().route(
            queue.clone(),
            move |Json::<u32>(number), io: HandlerIo| {
                recorder.push(number);
                finish_after(async move {
                    io.sleep(millis(u64::from(number % 7))).await;
                    Ok(())
                })
            },
        ));
        harness.wait_for_entries(&received, round * 1000);
        harness.stop().unwrap();
    }
    let mut received = received.entries();
    received.sort();
    assert!(received.into_iter().eq(0..3000));
}

fn drain_times_out_on_an_unresponsive_connection<D: Driver>(mut harness: LiveHarness<D>) {
    let started = Recorder::new();
    harness.options().drain_timeout = secs(1);
    // Only `drain_timeout` can end these waits before the test times out.
    harness.configure(|config| {
        config.heartbeat(secs(0)).io_timeout(secs(600)).publish_timeout(secs(600))
    });
    harness.start(Router::new().route(
        Queue::quorum("q").concurrency(2),
        create_gated_handler(&started, &Gate::default()),
    ));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&started, 1);
    harness.proxy.silence();
    let pending = D::send_pending(&harness.publisher(), Outgoing::new("", "q", "x"));
    let started_at = Instant::now();
    let Err(Error::Unclean(report)) = harness.stop() else {
        panic!("expected Error::Unclean from stop")
    };
    assert!(started_at.elapsed() < secs(2) + crate::TIMING_TOLERANCE, "{:?}", started_at.elapsed());
    assert_eq!((report.unfinished, report.unconfirmed, report.is_connection_aborted), (1, 1, true));
    assert!(pending().is_err());
}

fn standby_takes_over_in_order<D: Driver>(mut harness: LiveHarness<D>) {
    for queue in [Queue::quorum("quorum"), Queue::classic("classic")] {
        let received = Recorder::new();
        let gate = Gate::default();
        let name = queue.name().to_owned();
        let queue = queue.single_active_consumer().prefetch(10);
        harness.start(Router::new().route(queue.clone(), create_gated_handler(&received, &gate)));
        let standby = D::start(
            harness.config(),
            secs(25),
            Router::new().route(queue, received.create_number_handler()),
        )
        .unwrap();
        assert!(standby.handle.status().is_ready());
        harness.publish_numbers(&name, 0..30);
        harness.wait_until("the prefetch window is full", |harness| {
            harness.status().snapshot().consumers[0].in_flight == 10
        });
        harness.handle().stop();
        harness.advance_time(millis(300));
        assert_eq!(received.entries(), [0]);
        gate.open();
        harness.stop().unwrap();
        assert_eq!(harness.wait_for_entries(&received, 30), Vec::from_iter(0..30), "{name}");
        standby.handle.stop();
        (standby.join)().unwrap();
    }
}

fn drain_waits_for_confirms_of_dropped_pending_publishes<D: Driver>(mut harness: LiveHarness<D>) {
    harness.start(Router::new().declare(Queue::quorum("q")));
    let publisher = harness.publisher();
    harness.proxy.delay(millis(100));
    for _ in 0..500 {
        drop(D::send_pending(&publisher, Outgoing::new("", "q", "x")));
    }
    harness.stop().unwrap();
    assert_eq!(harness.get_depth("q"), 500);
    let error = D::send(&publisher, Outgoing::new("", "q", "x")).unwrap_err();
    assert_eq!(error.to_string(), "the message was not sent: the publisher is closed");
}

fn stop_during_an_outage_is_immediate_and_clean<D: Driver>(mut harness: LiveHarness<D>) {
    harness.options().drain_timeout = secs(600);
    harness.configure(|config| config.connect_timeout(secs(600)));
    harness.start(Router::new().route(Queue::quorum("q"), Recorder::new().create_number_handler()));
    harness.proxy.silence();
    harness.cut_connections();
    harness.wait_until("both connections hang in their handshake", |harness| {
        harness.proxy.accepted_count() == 4
    });
    harness.handle().stop();
    harness.wait_until("the service has stopped", |harness| {
        harness.status().phase() == Phase::Stopped
    });
    harness.stop().unwrap();
}
