//! Killing the service, from the test and from a handler.

use parking_lot::Mutex;
use rabbitkit_core::{Async, Blocking, Context, Middleware, Next, Router, prelude::*};
use rabbitkit_testkit::{TestBroker, abort_service};
use std::{sync::Arc, time::Duration};

type BodyLog = Arc<Mutex<Vec<String>>>;

/// Delays each delivery by one second before its handler runs.
struct Delay;

impl Middleware for Delay {
    async fn call(&self, cx: &mut Context<'_>, next: &impl Next) -> Outcome {
        cx.sleep(Duration::from_secs(1)).await;
        next.run(cx).await
    }
}

fn create_handler(log: &BodyLog) -> impl Fn(String) + Send + Sync + 'static {
    let log = log.clone();
    move |body: String| {
        log.lock().push(body.clone());
        if body == "poison" {
            abort_service();
        }
    }
}

fn create_messages<const N: usize>(bodies: [&str; N]) -> [Outgoing; N] {
    bodies.map(|body| Outgoing::new("", "jobs", body.to_owned()))
}

#[test]
fn crash_drops_running_handlers_and_requeues_deliveries() {
    for concurrency in [1, 4] {
        let log = BodyLog::default();
        let create_queue = || Queue::quorum("jobs").concurrency(concurrency);
        let create_router =
            || Router::<Blocking>::new().route(create_queue(), create_handler(&log)).layer(Delay);
        let mut broker = TestBroker::start(create_router());
        broker.publish_all(create_messages(["a", "b"]));
        assert!(broker.queue("jobs").unsettled > 0);

        broker.crash();
        broker.advance_until_idle();
        assert!(broker.has_crashed());
        assert_eq!(broker.depth("jobs"), 2);
        assert_eq!(broker.queue("jobs").consumers, 0);
        assert!(broker.messages("jobs")[0].redelivered());
        assert!(log.lock().is_empty());
        assert!(broker.stop().unwrap_err().to_string().contains("crashed"));

        broker.restart(create_router()).unwrap();
        broker.advance_until_idle();
        assert!(!broker.has_crashed());
        assert_eq!(*log.lock(), ["a", "b"]);
    }
}

fn check_poison_message<M: 'static>(log: &BodyLog, create_router: impl Fn() -> Router<M>) {
    let mut broker = TestBroker::start(create_router());
    broker.publish_all(create_messages(["poison", "healthy"]));
    assert!(broker.has_crashed());
    assert_eq!(*log.lock(), ["poison"]);
    assert_eq!(broker.settlements("jobs"), []);
    assert_eq!(broker.depth("jobs"), 2);

    for _ in 0..30 {
        broker.restart(create_router()).unwrap();
        broker.advance_until_idle();
    }
    assert!(!broker.has_crashed());
    assert_eq!(broker.messages("jobs.dlq")[0].body(), "poison");
}

#[test]
fn blocking_handler_aborts_service_until_delivery_limit() {
    for concurrency in [1, 4] {
        let log = BodyLog::default();
        let create_queue = || Queue::quorum("jobs").concurrency(concurrency);
        check_poison_message(&log, || {
            Router::<Blocking>::new().route(create_queue(), create_handler(&log))
        });
    }
}

#[test]
fn async_handler_aborts_service_until_delivery_limit() {
    let log = BodyLog::default();
    check_poison_message(&log, || {
        let handler = create_handler(&log);
        Router::<Async>::new().route(Queue::quorum("jobs"), move |body: String| {
            handler(body);
            async {}
        })
    });
}

#[test]
#[should_panic = "must be called from a handler"]
fn aborting_outside_a_handler_panics() {
    abort_service();
}
