//! The `Cancellation` extractor.

use crate::transforms::{apply_transform, create_shop_exchange, create_signing};
use anyhow::{Context as _, bail};
use rabbitkit_conformance::*;
use rabbitkit_core::{Acker, Async, BatchCompletion, Blocking};
use rabbitkit_testkit::TestBroker;
use std::time::Duration;

test_all_drivers!(
    giving_up_for_shutdown_requeues_in_order_without_a_retry,
    timeout_uses_a_retry,
    lost_delivery_is_redelivered_without_a_retry,
    pause_lets_the_handler_finish,
    cancelled_batch_is_requeued,
    manual_failure_during_shutdown_requeues,
);

#[derive(Debug, thiserror::Error)]
enum JobError {
    #[error(transparent)]
    Cancelled(#[from] Cancelled),
    #[error("the job was interrupted")]
    Interrupted,
}

/// Returns a handler that records its start, waits for cancellation, and records the reason.
fn create_waiting_handler(
    started: &Recorder<u32>,
    reasons: &Recorder<CancellationReason>,
) -> impl Fn(Attempt, Cancellation) -> HandlerFuture + use<> {
    let started = started.clone();
    let reasons = reasons.clone();
    move |Attempt(attempt), cancellation| {
        started.push(attempt);
        let reasons = reasons.clone();
        finish_after(async move {
            let cancelled = cancellation.cancelled().await;
            reasons.push(cancelled.reason());
            Err(cancelled.into())
        })
    }
}

fn giving_up_for_shutdown_requeues_in_order_without_a_retry<H: TestHarness>(mut harness: H) {
    let dedup_store = std::sync::Arc::new(MemoryStore::new());
    let create_queue =
        || Queue::quorum("q").bind(create_shop_exchange(), "job").retry(Retry::none());
    let add_layers = |router: Router<H::Mode>| {
        router.layer(Dedup::new(dedup_store.clone())).transform(create_signing(1))
    };
    let started = Recorder::new();
    let reasons = Recorder::new();
    for restart_count in 0..2 {
        let handler = create_waiting_handler(&started, &reasons);
        harness.start(add_layers(Router::new().route(create_queue(), handler)));
        for number in (0..3).filter(|_| restart_count == 0) {
            let job = Outgoing::new("shop", "job", Json(number));
            harness.send(apply_transform(create_signing(1), job.message_id(number.to_string())));
        }
        harness.wait_for_entries(&started, restart_count + 1);
        harness.stop().unwrap();
    }
    assert_eq!(started.entries(), [1, 1]);
    assert_eq!(reasons.entries(), [CancellationReason::Stopping; 2]);

    let received = Recorder::new();
    let handler = received
        .create_handler(|(Json(number), Attempt(attempt)): (Json<u32>, Attempt)| (number, attempt));
    harness.start(add_layers(Router::new().route(create_queue(), handler)));
    assert_eq!(harness.wait_for_entries(&received, 3), [(0, 1), (1, 1), (2, 1)]);
}

fn timeout_uses_a_retry<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let reasons = Recorder::new();
    let queue = Queue::classic("q").timeout(millis(50)).retry(Retry::after([millis(20)]));
    harness.start(Router::new().route(queue, create_waiting_handler(&started, &reasons)));
    harness.publish("", "q", "");
    let letter = harness.wait_for_dead_letters("q", 1).remove(0);
    assert_eq!(letter.message.header("x-rabbitkit-error-type"), Some("Timeout".into()));
    assert_eq!(letter.error.unwrap(), "the handler was cancelled: its `timeout` has passed");
    assert_eq!(started.entries(), [1, 2]);
    assert_eq!(reasons.entries(), [CancellationReason::Timeout; 2]);
}

fn lost_delivery_is_redelivered_without_a_retry<H: TestHarness>(mut harness: H) {
    let started = Recorder::new();
    let reasons = Recorder::new();
    let queue = Queue::quorum("q").retry(Retry::after([millis(20)]).in_place());
    let settled = Recorder::new();
    let router = Router::new().route(queue, create_waiting_handler(&started, &reasons));
    harness.start(router.observe(settled.create_observer()));
    harness.publish("", "q", "");
    harness.wait_for_entries(&started, 1);
    harness.cut_connections();
    assert_eq!(harness.wait_for_entries(&started, 2), [1, 1]);
    assert_eq!(reasons.entries(), [CancellationReason::DeliveryLost]);
    assert_eq!(settled.entries(), []);
}

fn pause_lets_the_handler_finish<H: TestHarness>(mut harness: H) {
    let gate = Gate::default();
    let handler_gate = gate.clone();
    let (started, recorder) = Recorder::pair();
    let handler = move |cancellation: Cancellation| {
        recorder.push(());
        let gate = handler_gate.clone();
        finish_after(async move {
            cancellation.run_until_cancelled(gate.wait_until_open()).await?;
            Ok(cancellation.check()?)
        })
    };
    let settled = Recorder::new();
    let router = Router::new().route(Queue::classic("q"), handler);
    harness.start(router.observe(settled.create_observer()));
    harness.publish("", "q", "");
    harness.wait_for_entries(&started, 1);
    harness.handle().pause();
    harness.wait_until("the service is paused", |harness| !harness.status().is_ready());
    gate.open();
    assert_eq!(harness.wait_for_entries(&settled, 1), [Settlement::Ack]);
}

fn cancelled_batch_is_requeued<H: TestHarness>(mut harness: H) {
    struct WaitForCancellation(Cancellation);

    impl<M> BatchCompletion<M> for WaitForCancellation {
        async fn finish(self, _: usize) -> Result<Vec<Outcome>, Failure> {
            Err(self.0.cancelled().await.into())
        }
    }

    let (sizes, recorder) = Recorder::pair();
    let handler = move |messages: Vec<Message>, cancellation| {
        recorder.push(messages.len());
        WaitForCancellation(cancellation)
    };
    let queue = Queue::classic("q").retry(Retry::none()).prefetch(3);
    harness.start(Router::new().route_batch(queue, Batching::new(3, secs(60)), handler));
    harness.publish_numbers("q", 0..3);
    assert_eq!(harness.wait_for_entries(&sizes, 1), [3]);
    harness.stop().unwrap();
    harness.wait_for_depth("q", 3);
}

fn manual_failure_during_shutdown_requeues<H: TestHarness>(mut harness: H) {
    let (started, recorder) = Recorder::pair();
    let handler = move |acker: Acker<H::Mode>, cancellation: Cancellation| {
        recorder.push(());
        finish_after(async move {
            let cancelled = cancellation.cancelled().await;
            Ok(H::Mode::fail(acker, cancelled.into()).await?)
        })
    };
    harness.start(Router::new().route(Queue::classic("q").retry(Retry::none()), handler));
    harness.publish("", "q", "");
    harness.wait_for_entries(&started, 1);
    harness.stop().unwrap();
    harness.wait_for_depth("q", 1);
}

/// Returns the depths of `q` and `q.dlq` after a shutdown, during which the handler returns
/// `create_outcome`'s result. Every `JobError` is classified as permanent.
fn get_depths_after_shutdown(create_outcome: fn(Cancelled) -> Outcome) -> [usize; 2] {
    let handler = move |cancellation: Cancellation| async move {
        create_outcome(cancellation.sleep(Duration::from_hours(1)).await.unwrap_err())
    };
    let router = Router::<Async>::new()
        .route(Queue::quorum("q").retry(Retry::none()), handler)
        .classify_error::<JobError>(FailureKind::Permanent);
    let mut broker = TestBroker::start(router);
    broker.publish("", "q", "");
    broker.stop().unwrap();
    ["q", "q.dlq"].map(|queue| broker.depth(queue))
}

#[test]
fn any_error_type_requeues_after_cancellation() {
    fn fail_with_text() -> anyhow::Result<()> {
        bail!("stopping")
    }
    let handlers: [fn(Cancelled) -> Outcome; 5] = [
        |cancelled| Ok(Err(cancelled).context("step 3")?),
        |cancelled| Err(JobError::from(cancelled).into()),
        |cancelled| Err(Failure::permanent(JobError::from(cancelled))),
        |_| Err(JobError::Interrupted.into()),
        |_| Ok(fail_with_text()?),
    ];
    for (index, create_outcome) in handlers.into_iter().enumerate() {
        assert_eq!(get_depths_after_shutdown(create_outcome), [1, 0], "case {index}");
    }
}

#[test]
fn success_and_permanent_failure_still_settle_during_shutdown() {
    assert_eq!(get_depths_after_shutdown(|_| Ok(())), [0, 0]);
    assert_eq!(get_depths_after_shutdown(|_| Err(Failure::permanent("invalid"))), [0, 1]);
}

#[test]
fn blocking_sleep_ends_at_the_timeout() {
    let (steps, recorder) = Recorder::pair();
    let handler = move |cancellation: Cancellation| -> Result<(), JobError> {
        loop {
            cancellation.blocking_sleep(secs(4))?;
            recorder.push(cancellation.is_cancelled());
        }
    };
    let router = Router::<Blocking>::new()
        .route(Queue::quorum("q").timeout(secs(10)), handler)
        .classify_error::<JobError>(FailureKind::Permanent);
    let mut broker = TestBroker::start(router);
    broker.publish("", "q", "");
    assert_eq!(steps.entries(), [false, false]);
    assert_eq!(broker.settlements("q"), [Settlement::Retry]);
}

#[test]
fn blocking_handler_returns_early_in_memory() {
    let handles = Recorder::<Handle>::new();
    let handler = |State(handles): State<Recorder<Handle>>, cancellation: Cancellation| {
        handles.entries()[0].stop();
        cancellation.blocking_sleep(secs(1))
    };
    let router = Router::<Blocking>::new().route(Queue::quorum("q"), handler);
    let mut broker = TestBroker::start(router.state(handles.clone()));
    handles.push(broker.handle());
    broker.publish("", "q", "");
    broker.stop().unwrap();
    assert_eq!(broker.settlements("q"), [Settlement::Requeue]);
    assert_eq!(broker.depth("q"), 1);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn polling_blocking_handler_sees_a_lost_delivery_and_a_shutdown() {
    let (events, recorder) = Recorder::pair();
    let handler = move |cancellation: Cancellation| {
        recorder.push(None);
        while !cancellation.is_cancelled() {
            std::thread::sleep(millis(5));
        }
        recorder.push(cancellation.reason());
        Err::<(), _>(cancellation.blocking_wait())
    };
    let mut harness = LiveHarness::<SyncDriver>::default();
    harness.start(Router::new().route(Queue::quorum("q").retry(Retry::none()), handler));
    harness.publish("", "q", "");
    harness.wait_for_entries(&events, 1);
    harness.cut_connections();
    harness.wait_for_entries(&events, 3);
    harness.stop().unwrap();
    assert_eq!(
        events.entries(),
        [None, Some(CancellationReason::DeliveryLost), None, Some(CancellationReason::Stopping)]
    );
    harness.wait_for_depth("q", 1);
}

#[test]
fn ack_first_route_is_refused() {
    let queue = Queue::quorum("q").ack(AckPolicy::AckFirst);
    let error =
        Router::<Blocking>::new().route(queue, |_: Cancellation| ()).topology().unwrap_err();
    assert!(error.to_string().contains("a cancelled message cannot be requeued"), "{error}");
}
