//! Cancellation safety of the async crate's futures.

use crate::{
    LONG_TIMEOUT,
    runtimes::{AsyncHarness, create_current_thread_runtime, start_broker, wait_until_async},
};
use futures_lite::future::{self, poll_once};
use rabbitkit_async::{Acker, AsyncBroker, Pool, Publisher};
use rabbitkit_conformance::*;
use rabbitkit_core::Phase;
use tokio::runtime::Handle;

/// Returns a harness whose timeouts never expire, so that only cancellation releases resources.
fn create_harness_without_timeouts() -> AsyncHarness {
    let mut harness = AsyncHarness::default();
    harness.configure(|config| {
        config
            .connect_timeout(LONG_TIMEOUT)
            .start_timeout(LONG_TIMEOUT)
            .publish_timeout(LONG_TIMEOUT)
    });
    harness
}

/// Drops `task` once `condition` holds. Panics if `task` completes first.
async fn cancel_when(task: impl Future, condition: impl FnMut() -> bool) {
    let task = async {
        task.await;
        panic!("the future completed before it was cancelled");
    };
    future::or(task, wait_until_async("the cancellation condition holds", condition)).await;
}

async fn wait_until_released(harness: &AsyncHarness) {
    wait_until_async("every connection has closed", || harness.proxy.open_count() == 0).await;
    wait_until_async("every task has ended", || Handle::current().metrics().num_alive_tasks() == 0)
        .await;
}

#[test]
#[ignore = "needs RabbitMQ"]
fn cancelled_start_or_connect_leaks_nothing() {
    let harness = create_harness_without_timeouts();
    harness.proxy.silence();
    create_current_thread_runtime().block_on(async {
        let builder = AsyncBroker::builder(harness.config());
        let status = builder.status();
        let router = Router::new().route(Queue::classic("q"), async || ());
        cancel_when(builder.start(router), || harness.proxy.accepted_count() == 2).await;
        cancel_when(Publisher::connect(harness.config()), || harness.proxy.accepted_count() == 3)
            .await;
        wait_until_async("the broker has stopped", || status.phase() == Phase::Stopped).await;
        harness.proxy.restore();
        wait_until_released(&harness).await;
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn cancelled_pooled_connect_does_not_affect_others() {
    let harness = create_harness_without_timeouts();
    let pool = Pool::new();
    harness.proxy.silence();
    create_current_thread_runtime().block_on(async {
        let mut first = Box::pin(pool.publisher(harness.config()));
        let mut second = Box::pin(pool.publisher(harness.config()));
        assert!(poll_once(&mut first).await.is_none() && poll_once(&mut second).await.is_none());
        cancel_when(first, || harness.proxy.accepted_count() == 1).await;
        harness.proxy.restore();
        second.await.unwrap().send(Outgoing::new("", "q", "x").allow_unroutable()).await.unwrap();
        assert_eq!(harness.proxy.accepted_count(), 1);
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn cancelled_run_or_stop_drains_in_background_and_runs_hooks() {
    let mut harness = create_harness_without_timeouts();
    for uses_stop in [false, true] {
        let steps = Recorder::new();
        let gate = Gate::default();
        let handler_steps = steps.clone();
        let hook_steps = steps.clone();
        let handler_gate = gate.clone();
        let router = Router::new().route(Queue::classic("q"), move || {
            let steps = handler_steps.clone();
            let gate = handler_gate.clone();
            async move {
                steps.push("began");
                gate.wait_until_open().await;
                steps.push("ended");
            }
        });
        let builder =
            AsyncBroker::builder(harness.config()).on_shutdown(LONG_TIMEOUT, async move || {
                hook_steps.push("cleaned up");
            });
        create_current_thread_runtime().block_on(async {
            let broker = builder.start(router).await.unwrap();
            let status = broker.status();
            harness.publish_numbers("q", 0..2);
            wait_until_async("the first handler has started", || steps.count() == 1).await;
            let result = if uses_stop {
                poll_once(broker.stop()).await
            } else {
                poll_once(broker.run()).await
            };
            assert_eq!((result, status.phase()), (None, Phase::Draining));
            wait_until_async("the second message is requeued", || harness.get_depth("q") == 1)
                .await;
            gate.open();
            wait_until_released(&harness).await;
        });
        assert_eq!(
            (steps.entries(), harness.get_messages("q").len()),
            (vec!["began", "ended", "cleaned up"], 1)
        );
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn cancelled_publish_is_atomic_and_later_results_are_correct() {
    let mut harness = create_harness_without_timeouts();
    harness.declare(Router::new().declare(Queue::classic("q")));
    let create_body = |number: u8| vec![number; 200_000];
    let create_message = |number| Outgoing::new("", "q", create_body(number));
    create_current_thread_runtime().block_on(async {
        let publisher = Publisher::connect(harness.config().max_unconfirmed(4)).await.unwrap();
        assert!(poll_once(publisher.publish("", "q", create_body(0))).await.is_none());
        drop(publisher.send_pending(Outgoing::new("", "nowhere", "x")).await);
        // `max_unconfirmed` leaves permits for two of these messages, and none for message 10.
        assert!(poll_once(publisher.publish_all((1..10).map(create_message))).await.is_none());
        assert!(poll_once(publisher.send(create_message(10))).await.is_none());

        let later_messages = [
            create_message(11),
            Outgoing::new("", "nowhere", "x"),
            create_message(12),
            create_message(13),
        ];
        let results = publisher.publish_all(later_messages).await;
        assert!(matches!(results[..], [Ok(()), Err(PublishError::Unroutable(_)), Ok(()), Ok(())]));
        assert_eq!(publisher.status().snapshot().publishing.unwrap().unconfirmed, 0);
    });
    let received = harness.get_messages("q");
    assert!(received.iter().map(Message::body).eq(&[0, 1, 2, 11, 12, 13].map(create_body)));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn cancelled_close_continues_in_background() {
    let mut harness = create_harness_without_timeouts();
    harness.declare(Router::new().declare(Queue::classic("q")));
    create_current_thread_runtime().block_on(async {
        let publisher = Publisher::connect(harness.config()).await.unwrap();
        let pending = publisher.send_pending(Outgoing::new("", "q", "x")).await;
        assert!(poll_once(publisher.close()).await.is_none());
        assert!(matches!(publisher.publish("", "q", "y").await, Err(PublishError::NotSent(_))));
        pending.await.unwrap();
        wait_until_released(&harness).await;
    });
    assert_eq!(harness.get_depth("q"), 1);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn dropped_ack_future_still_settles() {
    let mut harness = create_harness_without_timeouts();
    let settled = Recorder::new();
    let router = Router::new().route(Queue::classic("q"), async |acker: Acker| drop(acker.ack()));
    create_current_thread_runtime().block_on(async {
        let broker = start_broker(&harness, router.observe(settled.create_observer())).await;
        harness.publish_numbers("q", 0..1);
        broker
            .run_until(wait_until_async("the delivery is settled", || settled.count() == 1))
            .await
            .unwrap();
    });
    assert_eq!((settled.entries(), harness.get_depth("q")), (vec![Settlement::Ack], 0));
}
