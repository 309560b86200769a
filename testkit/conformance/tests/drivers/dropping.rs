//! No `Drop` blocks. RabbitMQ is unresponsive and no timeout expires, so a blocking one would hang.

use crate::{LONG_TIMEOUT, runtimes::create_runtimes};
use futures_lite::future;
use rabbitkit_async::AsyncBroker;
use rabbitkit_conformance::*;
use rabbitkit_core::Phase;
use rabbitkit_sync::SyncBroker;
use rabbitkit_testkit::live::wait_until;
use std::thread;

/// Runs `scenario` on another thread, so that the test can time out if it hangs.
fn assert_terminates<D: Driver>(scenario: impl FnOnce(LiveHarness<D>) + Send + 'static) {
    let thread = thread::spawn(|| {
        let mut harness = LiveHarness::default();
        harness.configure(|config| {
            config.heartbeat(secs(0)).io_timeout(LONG_TIMEOUT).publish_timeout(LONG_TIMEOUT)
        });
        scenario(harness);
    });
    wait_until("every drop has returned", || thread.is_finished());
    thread.join().unwrap();
}

fn create_hanging_router<M: 'static>(started: &Recorder<()>) -> Router<M> {
    let started = started.clone();
    Router::new().route(Queue::classic("q").concurrency(2), move || {
        started.push(());
        finish_after(future::pending())
    })
}

fn create_unroutable_message() -> Outgoing {
    Outgoing::new("", "nowhere", "x")
}

#[test]
#[ignore = "needs RabbitMQ"]
fn sync_drop_does_not_block_inside_runtime() {
    assert_terminates(|mut harness: LiveHarness<SyncDriver>| {
        let started = Recorder::new();
        let pool = rabbitkit_sync::Pool::new();
        let broker =
            SyncBroker::builder(harness.config()).start(create_hanging_router(&started)).unwrap();
        let publisher = pool.publisher(harness.config()).unwrap();
        let status = broker.status();
        harness.publish_numbers("q", 0..1);
        wait_until("the handler has started", || {
            broker.pump_idle().is_ok() && started.count() == 1
        });
        harness.proxy.silence();
        let pending = [
            publisher.send_pending(create_unroutable_message()),
            broker.publisher().send_pending(create_unroutable_message()),
        ];
        AsyncDriver::block_on(async { drop((pending, pool, publisher, broker)) });
        assert_eq!(status.phase(), Phase::Stopped);
        harness.proxy.restore();
        harness.wait_for_depth("q", 1);
        wait_until("every connection has closed", || harness.proxy.open_count() == 0);
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn async_drop_does_not_block_inside_or_after_runtime() {
    assert_terminates(|mut harness: LiveHarness<AsyncDriver>| {
        let runtimes = [true, false].map(|drops_inside_runtime| {
            create_runtimes().map(|runtime| (runtime, drops_inside_runtime))
        });
        for (runtime, drops_inside_runtime) in runtimes.into_iter().flatten() {
            let started = Recorder::new();
            let pool = rabbitkit_async::Pool::new();
            let handles = runtime.block_on(async {
                let builder = AsyncBroker::builder(harness.config()).drain_timeout(LONG_TIMEOUT);
                let broker = builder.start(create_hanging_router(&started)).await.unwrap();
                let publisher = pool.publisher(harness.config()).await.unwrap();
                harness.publish_numbers("q", 0..1);
                crate::runtimes::wait_until_async("the handler has started", || {
                    started.count() == 1
                })
                .await;
                harness.proxy.silence();
                let pending = publisher.send_pending(create_unroutable_message()).await;
                (!drops_inside_runtime).then_some((pending, pool, publisher, broker))
            });
            drop(runtime);
            drop(handles);
            harness.proxy.restore();
            harness.wait_for_depth("q", 1);
            harness.get_messages("q");
            wait_until("every connection has closed", || harness.proxy.open_count() == 0);
        }
    });
}
