//! Consumer groups that keep their offset in the inbox transaction.

use crate::fixture::{InboxTransaction, *};
use rabbitkit_core::{Blocking, Router, prelude::*};
use rabbitkit_testkit::TestBroker;
use std::ops::Range;

fn apply_number(Json(number): Json<u32>, mut transaction: InboxTransaction) {
    transaction.insert(number);
}

fn create_group_router() -> Router<Blocking> {
    Router::new().route(Queue::stream("in").consumer_group("g"), apply_number)
}

/// Publishes messages without ids, which the inbox identifies by offset.
fn append_numbers(broker: &mut TestBroker, numbers: Range<u32>) {
    broker.publish_all(numbers.map(|number| create_input(number).message_id("")));
}

#[test]
fn group_resumes_at_the_committed_offset_after_a_crash_and_after_pruning() {
    let (mut broker, outbox) = start_broker(create_group_router());
    append_numbers(&mut broker, 0..10);
    broker.crash();
    broker.start_instance(create_router());
    broker.delete_queue("in.offsets.g");
    broker.advance(30 * DAY);
    broker.restart(create_group_router()).unwrap();
    append_numbers(&mut broker, 10..12);
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), Vec::from_iter(0..12));
    assert_eq!(broker.settlements("in").len(), 12);
}

#[test]
fn recreated_stream_is_read_from_its_first_message() {
    let (mut broker, outbox) = start_broker(create_group_router());
    append_numbers(&mut broker, 0..3);
    broker.stop().unwrap();
    broker.delete_queue("in");
    broker.restart(create_group_router()).unwrap();
    append_numbers(&mut broker, 3..8);
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), Vec::from_iter(0..8));
}

#[test]
fn groups_of_one_stream_each_apply_every_message() {
    let (mut broker, outbox) = start_broker(create_group_router());
    broker.start_instance(
        Router::<Blocking>::new().route(Queue::stream("in").consumer_group("other"), apply_number),
    );
    broker.publish_all([create_input(1)]);
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), [1, 1]);
}

#[test]
fn group_waits_for_its_stored_offset_during_a_database_outage() {
    let (mut broker, outbox) = start_broker(create_group_router());
    let standby = broker.start_instance(create_group_router());
    append_numbers(&mut broker, 0..3);
    outbox.database().begin_outage();
    broker.crash();
    append_numbers(&mut broker, 3..5);
    broker.advance(60 * SECOND);
    assert!(!standby.status().is_ready());
    outbox.database().end_outage();
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), Vec::from_iter(0..5));
}

#[test]
fn group_starts_unready_during_a_database_outage() {
    let (mut broker, outbox) = start_broker(create_group_router());
    append_numbers(&mut broker, 0..3);
    outbox.database().begin_outage();
    broker.restart(create_group_router()).unwrap();
    assert!(!broker.status().is_ready());
    append_numbers(&mut broker, 3..5);
    outbox.database().end_outage();
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), Vec::from_iter(0..5));
    assert!(broker.status().is_ready());
}

#[test]
fn dead_lettered_message_does_not_hold_back_the_stored_offset() {
    let (mut broker, outbox) = start_broker(create_group_router());
    broker.publish_all([Outgoing::new("", "in", "not JSON"), create_input(1)]);
    broker.advance_until_idle();
    broker.restart(create_group_router()).unwrap();
    broker.publish_all([create_input(2)]);
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), [1, 2]);
    assert_eq!(broker.depth("in.dlq"), 1);
}
