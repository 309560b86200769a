//! The blocking broker's owner thread, its inline handlers and its workers.

use crate::LONG_TIMEOUT;
use rabbitkit_conformance::*;
use rabbitkit_core::{AckError, Blocking, Phase};
use rabbitkit_sync::{Acker, Publisher, SyncBroker};
use rabbitkit_testkit::live::wait_until;
use std::{
    sync::{Arc, OnceLock},
    thread,
};

type SyncHarness = LiveHarness<SyncDriver>;

/// Starts a broker whose owner is the calling thread.
fn start_on_current_thread(harness: &SyncHarness, router: Router<Blocking>) -> SyncBroker {
    SyncBroker::builder(harness.config()).start(router).unwrap()
}

#[track_caller]
fn pump_until<T>(broker: &SyncBroker, recorder: &Recorder<T>, count: usize) {
    wait_until(&format!("{count} entries are recorded"), || {
        assert_eq!(broker.pump_idle(), Ok(Phase::Running));
        recorder.count() >= count
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn handlers_run_inline_in_order_unless_a_route_is_concurrent() {
    let mut harness = SyncHarness::default();
    for (other_concurrency, is_inline) in [(1, true), (2, false)] {
        let received = Recorder::new();
        let owner = thread::current().id();
        let handler = received
            .create_handler(move |Json::<u32>(number)| (number, thread::current().id() == owner));
        let other_queue = Queue::classic("other").concurrency(other_concurrency);
        let broker = start_on_current_thread(
            &harness,
            Router::new().route(Queue::classic("q"), handler).route(other_queue, || ()),
        );
        harness.publish_numbers("q", 0..200);
        pump_until(&broker, &received, 200);
        broker.stop().unwrap();
        assert!(received.entries().into_iter().eq((0..200).map(|number| (number, is_inline))));
        assert_eq!(harness.get_depth("q"), 0);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn slow_inline_handler_does_not_miss_heartbeats() {
    let mut harness = SyncHarness::default();
    let received = Recorder::new();
    let recorder = received.clone();
    harness.configure(|config| config.heartbeat(secs(2)));
    harness.start(Router::new().route(Queue::classic("q"), move |publisher: Publisher| {
        thread::sleep(secs(10));
        recorder.push(publisher.publish("", "q.dlq", "still connected"));
    }));
    harness.publish_numbers("q", 0..1);
    harness.wait_for_entries(&received, 1);
    harness.stop().unwrap();
    assert_eq!(
        (received.entries(), harness.get_depth("q"), harness.proxy.accepted_count()),
        (vec![Ok(())], 0, 2)
    );
}

#[test]
#[ignore = "needs RabbitMQ"]
fn inline_publish_and_settlement_return_on_unresponsive_connection() {
    type Settle = fn(Acker) -> Result<(), AckError>;
    // `fail` waits for the confirm of the republished message; `ack` waits for no response.
    let fail: Settle = |acker| acker.fail(Failure::permanent("no"));
    for (settle, expected) in [(fail, Err(AckError::TimedOut)), (Acker::ack, Ok(()))] {
        let mut harness = SyncHarness::default();
        let (received, recorder) = Recorder::pair();
        let faults = (*harness.proxy).clone();
        harness.configure(|config| {
            config.heartbeat(secs(0)).publish_timeout(millis(300)).io_timeout(secs(3))
        });
        let handler = move |acker: Acker, publisher: Publisher| {
            faults.silence();
            recorder.push((publisher.publish("", "q", "x").is_ok(), settle(acker)));
        };
        harness.start(Router::new().route(Queue::classic("q").retry(Retry::none()), handler));
        harness.publish_numbers("q", 0..1);
        assert_eq!(harness.wait_for_entries(&received, 1), [(false, expected)]);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn pending_acks_are_flushed_before_slow_inline_handler() {
    let mut harness = SyncHarness::default();
    let (received, recorder) = Recorder::pair();
    let gate = Gate::default();
    let handler_gate = gate.clone();
    let handler = move |Json::<u32>(number)| {
        recorder.push(number);
        match number {
            // Blocks outside `Runtime::wait`, so the owner cannot poll during the wait.
            3 => futures_lite::future::block_on(handler_gate.wait_until_open()),
            _ => thread::sleep(millis(1)),
        }
    };
    let queue = Queue::classic("q").prefetch(100);
    harness.declare(Router::new().route(queue.clone(), || ()));
    harness.publish_numbers("q", 0..103);
    harness.start(Router::new().route(queue, handler));
    harness.wait_for_entries(&received, 4);
    // With prefetch 100, RabbitMQ delivers the last 3 messages only after 3 acks.
    harness.wait_for_depth("q", 0);
    assert_eq!(received.count(), 4);
    gate.open();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn pending_acks_are_flushed_while_inline_handler_awaits_reply() {
    let mut harness = SyncHarness::default();
    let received = Recorder::new();
    let recorder = received.clone();
    let handler = move |Json::<u32>(number), publisher: Publisher| -> Outcome {
        recorder.push(number);
        let message = Outgoing::new("", "onward", "order");
        match number {
            50 => drop(publisher.call::<Json<u32>>(message, LONG_TIMEOUT)),
            _ => publisher.send(message)?,
        }
        Ok(())
    };
    let queue = Queue::classic("q").prefetch(100);
    harness.declare(Router::new().route(queue.clone(), || ()).declare(Queue::classic("onward")));
    harness.publish_numbers("q", 0..150);
    harness.start(Router::new().route(queue, handler));
    harness.wait_for_entries(&received, 51);
    // With prefetch 100, RabbitMQ delivers the last 50 messages only after 50 acks.
    harness.wait_for_depth("q", 0);
    assert_eq!(received.count(), 51);
    // The RPC reply unblocks the handler.
    let rpc_server = Router::new().route(Queue::classic("onward"), || Reply(Json(0)));
    let rpc_server = SyncDriver::start(harness.config(), secs(25), rpc_server).unwrap();
    harness.wait_for_entries(&received, 150);
    rpc_server.handle.stop();
    (rpc_server.join)().unwrap();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn worker_ack_times_out_without_pumping_and_is_sent_later() {
    let mut harness = SyncHarness::default();
    let (started, handler_started) = Recorder::pair();
    let (acked, handler_acked) = Recorder::pair();
    let gate = Gate::default();
    let handler_gate = gate.clone();
    harness.configure(|config| config.io_timeout(secs(3)));
    let handler = move |acker: Acker| {
        handler_started.push(());
        futures_lite::future::block_on(handler_gate.wait_until_open());
        handler_acked.push(acker.ack());
    };
    let broker = start_on_current_thread(
        &harness,
        Router::new().route(Queue::classic("q").concurrency(2), handler),
    );
    harness.publish_numbers("q", 0..1);
    pump_until(&broker, &started, 1);
    gate.open();
    assert_eq!(wait_until("`ack` returns", || acked.take().pop()), Err(AckError::TimedOut));
    broker.stop().unwrap();
    assert_eq!(harness.get_depth("q"), 0);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn pump_returns_under_endless_backlog_and_flushes_acks() {
    let mut harness = SyncHarness::default();
    let received = Recorder::new();
    let recorder = received.clone();
    let router = Router::new().route(Queue::classic("q"), move |publisher: Publisher| -> Outcome {
        recorder.push(());
        Ok(publisher.send(Outgoing::new("", "q", "again").transient())?)
    });
    let broker = start_on_current_thread(&harness, router);
    harness.publish_numbers("q", 0..20);
    pump_until(&broker, &received, 100);
    assert_eq!(broker.pump_for(millis(20)), Ok(Phase::Running));
    drop(broker);

    let queue = Queue::classic("few").prefetch(100);
    harness.declare(Router::new().route(queue.clone(), || ()));
    harness.publish_numbers("few", 0..300);
    let received = Recorder::new();
    let broker = start_on_current_thread(
        &harness,
        Router::new().route(queue, received.create_number_handler()),
    );
    pump_until(&broker, &received, 1);
    harness.wait_for_depth("few", 200_usize.saturating_sub(received.count()));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn pump_for_waits_for_work_and_returns_on_stop() {
    let mut harness = SyncHarness::default();
    let received = Recorder::new();
    let broker = start_on_current_thread(
        &harness,
        Router::new().route(Queue::classic("q"), received.create_number_handler()),
    );
    let started_at = std::time::Instant::now();
    assert_eq!(broker.pump_for(millis(100)), Ok(Phase::Running));
    assert!(started_at.elapsed() >= millis(100));

    let handle = broker.handle();
    let publisher = broker.publisher();
    let recorder = received.clone();
    let stopper = thread::spawn(move || {
        publisher.publish("", "q", Json(7)).unwrap();
        wait_until("the message is handled", || recorder.count() == 1);
        handle.stop();
    });
    assert_eq!(broker.pump_for(millis(u64::MAX)), Ok(Phase::Stopped));
    assert_eq!(broker.pump_idle(), Ok(Phase::Stopped));
    stopper.join().unwrap();
    assert_eq!((received.entries(), harness.get_depth("q")), (vec![7], 0));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn only_owner_thread_reconnects() {
    let mut harness = SyncHarness::default();
    let received = Recorder::new();
    let broker = start_on_current_thread(
        &harness,
        Router::new().route(Queue::classic("q"), received.create_number_handler()),
    );
    harness.cut_connections();
    // The publisher thread reconnects without the broker being pumped.
    wait_until("a publish succeeds", || broker.publisher().publish("", "q", Json(1)));
    harness.advance_time(millis(300));
    assert_eq!(harness.proxy.accepted_count(), 3);
    pump_until(&broker, &received, 1);
    assert_eq!(harness.proxy.accepted_count(), 4);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn no_handler_starts_after_inline_handler_calls_stop() {
    let mut harness = SyncHarness::default();
    let received = Recorder::new();
    let handle = Arc::<OnceLock<Handle>>::default();
    let queue = Queue::classic("q").prefetch(100);
    harness.declare(Router::new().route(queue.clone(), || ()));
    harness.publish_numbers("q", 0..100);
    let recorder = received.clone();
    let handler_handle = handle.clone();
    let router = Router::new().route(queue, move |Json::<u32>(number)| {
        if recorder.push(number) == 50 {
            handler_handle.get().unwrap().stop();
        }
    });
    let broker =
        SyncBroker::builder(harness.config()).drain_timeout(LONG_TIMEOUT).start(router).unwrap();
    handle.set(broker.handle()).unwrap();
    broker.run().unwrap();
    assert_eq!(received.entries(), Vec::from_iter(0..50));
    harness.wait_for_depth("q", 50);
}
