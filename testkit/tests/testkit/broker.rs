//! `TestBroker`: publishing, inspection and the virtual clock.

use crate::shop::{
    Order, Publisher, SECOND, bill_order, create_invoices_router, create_order,
    create_orders_queue, create_router,
};
use parking_lot::Mutex;
use rabbitkit_core::{
    Acker, Async, Blocking, DeathCause, DeathReason, FailureKind, Phase, Router, StreamStart,
    Unroutable, prelude::*,
};
use rabbitkit_testkit::TestBroker;
use std::{sync::Arc, thread, time::Duration};

#[test]
fn publish_returns_after_ack_without_advancing_clock() {
    let mut broker = TestBroker::start(create_router());
    broker.publish("shop", "order.created", Json(Order { id: 7 }));
    assert_eq!(broker.settlements("orders"), [Settlement::Ack]);
    assert_eq!(broker.json::<Order>("invoices"), [Order { id: 7 }]);
    assert_eq!((broker.queue("orders").unsettled, broker.elapsed()), (0, Duration::ZERO));
}

#[test]
fn each_retry_runs_exactly_after_its_delay() {
    async fn fail() -> Outcome {
        Err(Failure::transient("payment service unavailable"))
    }
    let mut broker = TestBroker::start(Router::<Async>::new().route(create_orders_queue(), fail));
    broker.publish_all([create_order(1)]);
    for (attempt_count, delay) in [(1, 1), (2, 10), (3, 60)] {
        broker.advance(SECOND * delay - Duration::from_millis(1));
        assert_eq!(broker.failures("orders").len(), attempt_count);
        broker.advance(Duration::from_millis(1));
        assert_eq!(broker.failures("orders").len(), attempt_count + 1);
    }
    let [dead_letter] = &broker.dead_letters("orders")[..] else {
        panic!("expected exactly one dead letter")
    };
    assert_eq!(
        (dead_letter.attempts, &dead_letter.cause),
        (4, &DeathCause::Failed(FailureKind::Transient))
    );
    assert_eq!(dead_letter.error.as_deref(), Some("payment service unavailable"));
}

#[test]
fn advance_until_idle_exhausts_retries_and_ignores_unconsumed_ttl() {
    let unconsumed =
        Queue::quorum("unconsumed").bind(Exchange::topic("shop"), "#").message_ttl(SECOND * 600);
    let fail = || Outcome::Err(Failure::transient("every attempt fails"));
    let mut broker = TestBroker::start(
        Router::<Blocking>::new().route(create_orders_queue(), fail).declare(unconsumed),
    );
    broker.publish_all([create_order(1)]);
    broker.advance_until_idle();
    assert_eq!(
        (broker.elapsed(), broker.depth("orders.dlq"), broker.depth("unconsumed")),
        (SECOND * 71, 1, 1)
    );
    broker.advance(SECOND * 600);
    assert_eq!(
        broker.dead_letters("unconsumed")[0].cause,
        DeathCause::Broker(DeathReason::Expired)
    );
}

#[test]
fn dead_letters_filters_shared_queue_by_source() {
    let create_queue = |name| Queue::quorum(name).dead_letter_queue("failed");
    let add_route = |router: Router<Blocking>, name| router.route(create_queue(name), bill_order);
    let mut broker =
        TestBroker::start(["a", "b"].into_iter().fold(create_invoices_router(), add_route));
    broker.publish("", "a", "not JSON");
    assert_eq!((broker.dead_letters("a").len(), broker.dead_letters("b").len()), (1, 0));
}

#[test]
fn tap_records_message_without_making_it_routable() {
    let router = Router::<Blocking>::new()
        .declare(Exchange::topic("billing"))
        .route(create_orders_queue(), bill_order);
    let mut broker = TestBroker::start(router);
    broker.tap("billing");
    broker.publish_all([create_order(1)]);
    assert_eq!(broker.tapped_json::<Order>("billing"), [Order { id: 1 }]);
    let failures = broker.failures("orders");
    assert!(matches!(failures[0].downcast_ref(), Some(PublishError::Unroutable(_))));
}

#[test]
fn publish_all_enqueues_every_message_before_handlers_run() {
    let bodies = Arc::new(Mutex::new(Vec::<String>::new()));
    let record_body =
        |State(bodies): State<Arc<Mutex<Vec<String>>>>, body: String| bodies.lock().push(body);
    let queue = Queue::classic("jobs").max_priority(9).prefetch(1);
    let mut broker = TestBroker::start(
        Router::<Blocking>::new().route(queue, record_body).state(bodies.clone()),
    );
    let create_job =
        |priority: u8| Outgoing::new("", "jobs", priority.to_string()).priority(priority);
    broker.publish_all([1, 2, 9, 5].map(create_job));
    // Message 1 was delivered before the other messages were enqueued.
    assert_eq!(*bodies.lock(), ["1", "9", "5", "2"]);
}

#[test]
fn try_publish_returns_publisher_error() {
    let mut broker = TestBroker::start(create_router());
    let no_exchange = Unroutable::NoExchange { exchange: "shops".into() };
    assert_eq!(
        broker.try_publish(Outgoing::new("shops", "", "")),
        Err(PublishError::Unroutable(no_exchange))
    );
    let create_unroutable = || Outgoing::new("shop", "unbound", "");
    assert!(matches!(broker.try_publish(create_unroutable()), Err(PublishError::Unroutable(_))));
    assert_eq!(broker.try_publish(create_unroutable().allow_unroutable()), Ok(()));
}

#[test]
#[should_panic(expected = r#""shop" with key "order.*" to queue "orders""#)]
fn unroutable_publish_panics_with_bindings() {
    TestBroker::start(create_router()).publish("shop", "orders.created", "");
}

#[test]
#[should_panic(expected = r#"queue "order" does not exist"#)]
fn settlements_panics_for_unknown_queue() {
    TestBroker::start(create_router()).settlements("order");
}

#[test]
fn existing_queue_must_be_declared_on_builder() {
    let create_router = || Router::<Blocking>::new().route(Queue::existing("legacy"), || {});
    assert!(TestBroker::builder().try_start(create_router()).is_err());
    let mut broker =
        TestBroker::builder().existing(Queue::classic("legacy")).start(create_router());
    broker.publish("", "legacy", "");
    assert_eq!(broker.settlements("legacy"), [Settlement::Ack]);
}

#[test]
fn existing_queue_of_any_type_is_consumed_without_advancing_clock() {
    for queue in [Queue::classic("legacy"), Queue::quorum("legacy")] {
        for queue in [queue.clone(), queue.single_active_consumer()] {
            let router = Router::<Blocking>::new().route(Queue::existing("legacy"), || {});
            let mut broker = TestBroker::builder().existing(queue).start(router);
            broker.publish_all(std::iter::repeat_n(Outgoing::new("", "legacy", ""), 500));
            assert_eq!(broker.settlements("legacy"), [Settlement::Ack; 500]);
            assert_eq!((broker.elapsed(), broker.queue("legacy").consumers), (Duration::ZERO, 1));
        }
    }
}

#[test]
fn restart_keeps_queues_and_detects_declaration_conflict() {
    let mut broker = TestBroker::start(create_router());
    assert_eq!((broker.stop(), broker.status().phase()), (Ok(()), Phase::Stopped));
    broker.publish_all([create_order(1)]);
    let conflict = broker
        .restart(create_invoices_router().route(create_orders_queue().max_length(5), bill_order))
        .unwrap_err();
    assert!(conflict.to_string().contains("x-max-length"), "{conflict}");
    assert_eq!(broker.depth("orders"), 1);
    broker.restart(create_router()).unwrap();
    assert_eq!(broker.depth("invoices"), 1);
}

#[test]
fn unmodelled_argument_fails_start() {
    let router =
        Router::<Blocking>::new().route(create_orders_queue().argument("x-unknown", 1), || {});
    let error = TestBroker::builder().try_start(router).unwrap_err();
    assert!(error.to_string().contains("does not model the argument 'x-unknown'"), "{error}");
}

#[test]
fn stream_route_starts_at_first_offset_and_resumes_after_reconnect() {
    let log = Queue::stream("log");
    let mut broker = TestBroker::start(Router::<Blocking>::new().declare(log.clone()));
    broker.publish("", "log", "early");
    broker
        .restart(Router::<Blocking>::new().route(log.start_at(StreamStart::First), || {}))
        .unwrap();
    broker.cut_connections();
    broker.publish("", "log", "late");
    broker.advance_until_idle();
    assert_eq!(broker.settlements("log"), [Settlement::Ack; 2]);
}

#[test]
fn standalone_publisher_reaches_handlers() {
    let mut broker = TestBroker::start(create_router());
    let publisher: Publisher = broker.publisher();
    publisher.publish("shop", "order.created", Json(Order { id: 1 })).unwrap();
    assert_eq!(broker.depth("invoices"), 1);
    broker.block_on(publisher.0.publish(create_order(2))).unwrap();
    assert_eq!(broker.depth("invoices"), 2);
    drop(broker);
    assert!(publisher.publish("shop", "order.created", "").is_err());
}

#[test]
fn handler_can_publish_and_ack_from_spawned_threads() {
    fn fan_out(publisher: Publisher, acker: Acker<Blocking>) {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope
                    .spawn(|| (0..50).for_each(|_| publisher.publish("", "invoices", "").unwrap()));
            }
        });
        thread::spawn(|| acker.ack()).join().unwrap().unwrap();
    }
    let mut broker =
        TestBroker::start(create_invoices_router().route(create_orders_queue(), fan_out));
    broker.publish_all([create_order(1)]);
    assert_eq!(broker.settlements("orders"), [Settlement::Ack]);
    assert_eq!((broker.depth("invoices"), broker.elapsed()), (200, Duration::ZERO));
}

#[test]
fn blocking_wait_runs_other_handlers() {
    #[derive(Default)]
    struct ReplyState {
        is_replied: bool,
        waker: Option<std::task::Waker>,
    }
    type ReplySignal = Arc<Mutex<ReplyState>>;
    fn send_request(publisher: Publisher, State(signal): State<ReplySignal>) -> Outcome {
        publisher.publish("", "requests", "")?;
        publisher.0.runtime().block_on(std::future::poll_fn(|cx| {
            let mut signal = signal.lock();
            signal.waker = Some(cx.waker().clone());
            if signal.is_replied {
                std::task::Poll::Ready(Ok(()))
            } else {
                std::task::Poll::Pending
            }
        }))
    }
    fn handle_request(State(signal): State<ReplySignal>) {
        let mut state = signal.lock();
        state.is_replied = true;
        if let Some(waker) = state.waker.take() {
            waker.wake();
        }
    }
    let router = Router::<Blocking>::new()
        .route(create_orders_queue(), send_request)
        .route(Queue::quorum("requests"), handle_request);
    let mut broker = TestBroker::start(router.state(ReplySignal::default()));
    broker.publish_all([create_order(1)]);
    assert_eq!(broker.settlements("orders"), [Settlement::Ack]);
}
