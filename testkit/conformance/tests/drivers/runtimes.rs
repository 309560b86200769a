//! The async broker on each kind of runtime.

use crate::LONG_TIMEOUT;
use rabbitkit_async::{AsyncBroker, Publisher};
use rabbitkit_conformance::*;
use rabbitkit_core::{Async, Phase, Transform, TransformMessage};
use serde::{Deserialize, Deserializer};
use std::{
    future::pending,
    sync::{Arc, OnceLock},
    thread::{self, ThreadId},
};
use tokio::{
    runtime::{Builder, Runtime},
    time,
};

pub type AsyncHarness = LiveHarness<AsyncDriver>;

pub fn create_current_thread_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn create_runtimes() -> [Runtime; 2] {
    [
        create_current_thread_runtime(),
        Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap(),
    ]
}

/// Waits until `condition` holds, without blocking the runtime. Panics after 60 s.
pub async fn wait_until_async(description: &str, mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            time::sleep(millis(2)).await;
        }
    };
    let result = time::timeout(secs(60), wait).await;
    assert!(result.is_ok(), "timed out after 60s waiting until {description}");
}

pub async fn start_broker(harness: &AsyncHarness, router: Router<Async>) -> AsyncBroker {
    AsyncBroker::builder(harness.config()).start(router).await.unwrap()
}

#[test]
#[ignore = "needs RabbitMQ"]
fn run_until_consumes_publishes_and_drains_on_both_runtimes() {
    let mut harness = AsyncHarness::default();
    for runtime in create_runtimes() {
        let received = Recorder::new();
        let relay = async |Json::<u32>(number), publisher: Publisher| -> Outcome {
            Ok(publisher.publish("", "out", Json(number)).await?)
        };
        let router = Router::new()
            .route(Queue::classic("in").concurrency(8), relay)
            .route(Queue::classic("out"), received.create_number_handler());
        runtime.block_on(async {
            let broker = start_broker(&harness, router).await;
            harness.publish_numbers("in", 0..200);
            broker
                .run_until(wait_until_async("all are relayed", || received.count() == 200))
                .await
                .unwrap();
        });
        let mut received = received.entries();
        received.sort();
        assert!(received.into_iter().eq(0..200));
        assert_eq!((harness.get_depth("in"), harness.get_depth("out")), (0, 0));
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn handler_can_stop_broker_during_run_until() {
    let mut harness = AsyncHarness::default();
    let handle = Arc::<OnceLock<Handle>>::default();
    let handler_handle = handle.clone();
    let router = Router::new().route(Queue::classic("q"), move || {
        handler_handle.get().unwrap().stop();
        time::sleep(millis(50))
    });
    create_current_thread_runtime().block_on(async {
        let broker = start_broker(&harness, router).await;
        handle.set(broker.handle()).unwrap();
        harness.publish_numbers("q", 0..3);
        broker.run_until(pending::<()>()).await.unwrap();
    });
    harness.wait_for_depth("q", 2);
}

#[test]
#[ignore = "needs RabbitMQ"]
fn slow_async_handler_does_not_miss_heartbeats() {
    let mut harness = AsyncHarness::default();
    let received = Recorder::new();
    let recorder = received.clone();
    harness.configure(|config| config.heartbeat(secs(2)));
    let router = Router::new().route(Queue::classic("q"), move || {
        recorder.push(());
        time::sleep(secs(10))
    });
    create_current_thread_runtime().block_on(async {
        let broker = start_broker(&harness, router).await;
        harness.publish_numbers("q", 0..1);
        broker
            .run_until(wait_until_async("the handler has started", || received.count() == 1))
            .await
            .unwrap();
    });
    assert_eq!(
        (received.count(), harness.get_depth("q"), harness.proxy.accepted_count()),
        (1, 0, 2)
    );
}

#[test]
#[ignore = "needs RabbitMQ"]
fn hung_handler_future_is_dropped_at_drain_deadline() {
    let mut harness = AsyncHarness::default();
    for runtime in create_runtimes() {
        let resources = Recorder::new();
        let recorder = resources.clone();
        let router = Router::new().route(Queue::classic("q"), move || {
            let resource = Arc::new(());
            recorder.push(Arc::downgrade(&resource));
            async move {
                time::sleep(LONG_TIMEOUT).await;
                drop(resource);
            }
        });
        runtime.block_on(async {
            let builder = AsyncBroker::builder(harness.config()).drain_timeout(millis(100));
            let broker = builder.start(router).await.unwrap();
            harness.publish_numbers("q", 0..1);
            let result = broker
                .run_until(wait_until_async("the handler has started", || resources.count() == 1))
                .await;
            assert!(matches!(result, Err(Error::Unclean(report)) if report.unfinished == 1));
            wait_until_async("the handler's future is dropped", || {
                resources.entries()[0].strong_count() == 0
            })
            .await;
        });
        harness.wait_for_depth("q", 1);
        harness.get_messages("q");
    }
}

/// The thread that decoded a JSON string.
struct DecodedOn(ThreadId);

impl<'de> Deserialize<'de> for DecodedOn {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        String::deserialize(json).map(|_| Self(thread::current().id()))
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn bodies_of_256_kib_or_more_are_decoded_off_the_runtime() {
    let mut harness = AsyncHarness::default();
    let received = Recorder::new();
    let is_on_runtime = |Json(DecodedOn(decoder))| decoder == thread::current().id();
    let router = Router::new().route(Queue::classic("q"), received.create_handler(is_on_runtime));
    create_current_thread_runtime().block_on(async {
        let broker = start_broker(&harness, router).await;
        for size in [(256 << 10) - 1, 256 << 10] {
            harness.publish("", "q", Json("x".repeat(size - "\"\"".len())));
        }
        broker
            .run_until(wait_until_async("both are handled", || received.count() == 2))
            .await
            .unwrap();
    });
    assert_eq!(received.entries(), [true, false]);
}

/// A gzip transform that records the thread on which it decompresses.
struct ThreadRecordingGzip(Recorder<ThreadId>);

impl Transform for ThreadRecordingGzip {
    fn apply(&self, message: &mut TransformMessage) -> Outcome {
        Compression::gzip().apply(message)
    }

    fn undo(&self, message: &mut TransformMessage) -> Outcome {
        self.0.push(thread::current().id());
        Compression::gzip().undo(message)
    }

    fn input_size(&self, message: &TransformMessage) -> usize {
        Compression::gzip().input_size(message)
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn bodies_that_inflate_to_256_kib_or_more_are_decompressed_off_the_runtime() {
    let harness = AsyncHarness::default();
    let threads = Recorder::new();
    let router = Router::new().route(Queue::classic("q"), || finish_now(Ok(())));
    create_current_thread_runtime().block_on(async {
        let broker =
            start_broker(&harness, router.transform(ThreadRecordingGzip(threads.clone()))).await;
        for size in [4096, 256 << 10] {
            broker.publisher().publish("", "q", "x".repeat(size)).await.unwrap();
        }
        broker
            .run_until(wait_until_async("both are inflated", || threads.count() == 2))
            .await
            .unwrap();
    });
    let is_on_runtime = threads.entries().into_iter().map(|id| id == thread::current().id());
    assert!(is_on_runtime.eq([true, false]));
}

#[test]
#[ignore = "needs RabbitMQ"]
fn broker_and_publisher_report_stopped_after_runtime_shutdown() {
    let harness = AsyncHarness::default();
    for runtime in create_runtimes() {
        let broker =
            runtime.block_on(start_broker(&harness, Router::new().declare(Queue::classic("q"))));
        let publisher = runtime.block_on(Publisher::connect(harness.config())).unwrap();
        drop(runtime);
        assert_eq!(broker.status().phase(), Phase::Stopped);
        assert!(!publisher.status().is_ready());
        create_current_thread_runtime().block_on(async {
            for publisher in [publisher, broker.publisher()] {
                let result = publisher.publish("", "q", "x").await;
                assert!(matches!(result, Err(PublishError::NotSent(_))), "{result:?}");
                publisher.close().await.unwrap();
            }
            assert!(matches!(broker.run().await, Err(Error::System(_))));
        });
    }
}

#[test]
fn start_outside_runtime_returns_error() {
    let start = AsyncBroker::builder(Config::default()).start(Router::new());
    let error = futures_lite::future::block_on(start).unwrap_err();
    assert!(error.to_string().contains("Tokio"), "{error}");
}
