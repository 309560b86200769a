//! Several instances of a service on one in-memory RabbitMQ.

use parking_lot::Mutex;
use rabbitkit_core::{Blocking, Router, prelude::*};
use rabbitkit_testkit::TestBroker;
use std::sync::Arc;

#[test]
fn standby_instances_take_over_after_a_crash_and_after_a_stop() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let create_router = |instance_index: usize| {
        let log = log.clone();
        let queue = Queue::quorum("jobs").single_active_consumer();
        Router::<Blocking>::new().route(queue, move || log.lock().push(instance_index))
    };
    let mut broker = TestBroker::start(create_router(0));
    let second = broker.start_instance(create_router(1));
    let third = broker.start_instance(create_router(2));
    assert_eq!(broker.queue("jobs").consumers, 3);

    broker.publish("", "jobs", "a");
    broker.crash();
    broker.publish("", "jobs", "b");
    second.handle().stop();
    broker.advance_until_idle();
    broker.publish("", "jobs", "c");
    assert!(third.status().is_ready() && !third.has_crashed());
    third.crash();
    broker.publish("", "jobs", "d");
    broker.advance_until_idle();

    assert_eq!(*log.lock(), [0, 1, 2]);
    assert_eq!(broker.settlements("jobs"), [Settlement::Ack; 3]);
    assert_eq!(broker.depth("jobs"), 1);
}

#[test]
fn failed_start_of_an_instance_leaves_the_first_one_running() {
    let mut broker = TestBroker::start(Router::<Blocking>::new().route(Queue::quorum("q"), || ()));
    let conflicting = Router::<Blocking>::new().route(Queue::classic("q"), || ());
    let error = broker.try_start_instance(conflicting).unwrap_err().to_string();
    assert!(error.contains("already exists"), "{error}");
    broker.publish("", "q", "a");
    broker.advance_until_idle();
    assert_eq!(broker.settlements("q"), [Settlement::Ack]);
}
