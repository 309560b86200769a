//! The test broker panics instead of hanging when a test can make no progress.

use crate::shop::{Publisher, create_order, create_orders_queue, create_router};
use rabbitkit_core::{Acker, Async, Blocking, Router, prelude::*};
use rabbitkit_testkit::TestBroker;
use std::future::pending;

#[test]
#[should_panic(expected = "requeues or republishes in a loop")]
fn infinite_requeue_loop_panics() {
    let requeue = |acker: Acker<Blocking>| -> Outcome { Ok(acker.requeue()?) };
    let mut broker =
        TestBroker::start(Router::<Blocking>::new().route(Queue::classic("q"), requeue));
    broker.publish("", "q", "");
}

#[test]
fn long_backlog_is_not_reported_as_livelock() {
    let mut broker = TestBroker::start(Router::<Blocking>::new().route(Queue::classic("q"), || {}));
    broker.publish_all((0..110_000).map(|_| Outgoing::new("", "q", "")));
    assert_eq!(broker.settlements("q").len(), 110_000);
}

#[test]
#[should_panic(expected = "use `AsyncTestBroker`")]
fn handler_that_is_never_woken_panics() {
    let mut broker =
        TestBroker::start(Router::<Async>::new().route(create_orders_queue(), pending::<()>));
    broker.publish_all([create_order(1)]);
    broker.advance_until_idle();
}

#[test]
#[should_panic(expected = "a blocking wait never completes")]
fn infinite_blocking_wait_panics() {
    let wait = |publisher: Publisher| publisher.0.runtime().block_on(pending::<()>());
    TestBroker::start(Router::<Blocking>::new().route(Queue::classic("q"), wait))
        .publish("", "q", "");
}

#[test]
#[should_panic(expected = "the work never completes")]
fn advance_until_idle_panics_during_outage() {
    let mut broker = TestBroker::start(create_router());
    broker.begin_outage();
    broker.advance_until_idle();
}
