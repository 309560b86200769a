//! Batch handlers that share an `InboxTransaction`.

use crate::fixture::{InboxTransaction, *};
use rabbitkit_core::prelude::*;

const BAD_NUMBER: u32 = 5;

/// The size of a batch that has committed.
#[derive(Clone, Debug, PartialEq)]
struct BatchSize(usize);

fn store_each(numbers: Vec<Json<u32>>, mut transaction: InboxTransaction) -> Vec<Outcome> {
    transaction.insert(BatchSize(numbers.len()));
    let store = |Json(number)| {
        transaction.insert(number);
        transaction.enqueue(create_output(number))?;
        if number == BAD_NUMBER { Err(Failure::permanent("bad number")) } else { Ok(()) }
    };
    numbers.into_iter().map(store).collect()
}

fn store_all(numbers: Vec<Json<u32>>, transaction: InboxTransaction) -> Outcome {
    store_each(numbers, transaction).into_iter().collect()
}

fn create_batching() -> Batching {
    Batching::new(8, SECOND)
}

#[test]
fn batch_commits_once_and_omits_duplicates() {
    let queue = Queue::quorum("in").prefetch(8);
    let (mut broker, outbox) =
        start_broker(create_router().route_batch(queue, create_batching(), store_all));
    for numbers in [[10, 11, 10, 12], [12, 13, 11, 14], [10; 4]] {
        broker.publish_all(numbers.map(create_input));
        broker.advance_until_idle();
    }
    assert_eq!(outbox.database().rows::<u32>(), [10, 11, 12, 13, 14]);
    assert_eq!(outbox.database().rows::<BatchSize>(), [BatchSize(3), BatchSize(2)]);
    assert_eq!(broker.settlements("in"), [Settlement::Ack; 12]);
}

#[test]
fn bad_message_at_any_index_fails_no_other_and_leaves_no_effect() {
    for bad_index in 0..8 {
        let queue = || Queue::quorum("in").prefetch(8);
        for router in [
            create_router().route_batch(queue(), create_batching(), store_each),
            create_router().route_batch(queue(), create_batching(), store_all),
        ] {
            let (mut broker, outbox) = start_broker(router);
            let expected = Vec::from_iter(10..17);
            let mut numbers = expected.clone();
            numbers.insert(bad_index, BAD_NUMBER);
            broker.publish_all(numbers.into_iter().map(create_input));
            broker.advance_until_idle();
            assert_eq!(outbox.database().rows::<u32>(), expected);
            assert_eq!(broker.json::<u32>("out"), expected);
            assert_eq!(broker.json::<u32>("in.dlq"), [BAD_NUMBER]);
        }
    }
}

#[test]
fn undecodable_and_anonymous_messages_are_dead_lettered_individually() {
    let (mut broker, outbox) = start_broker(create_router().route_batch(
        Queue::quorum("in"),
        create_batching(),
        store_all,
    ));
    broker.publish_all([
        Outgoing::new("", "in", "not JSON"),
        create_input(1),
        create_input(2).message_id(""),
        create_input(3),
    ]);
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), [1, 3]);
    assert_eq!(broker.depth("in.dlq"), 2);
}

#[test]
fn duplicate_of_a_failed_message_in_its_batch_is_not_lost() {
    let queue = Queue::quorum("in").prefetch(8);
    let (mut broker, outbox) =
        start_broker(create_router().route_batch(queue, create_batching(), store_each));
    broker.publish_all([
        create_input(BAD_NUMBER),
        create_input(7).message_id("5"),
        create_input(8),
    ]);
    broker.advance_until_idle();
    assert_eq!(outbox.database().rows::<u32>(), [7, 8]);
}

#[test]
fn lost_commit_response_applies_the_batch_once() {
    let queue = Queue::quorum("in").prefetch(8);
    let (mut broker, outbox) =
        start_broker(create_router().route_batch(queue, create_batching(), store_all));
    outbox.database().lose_next_commit_response();
    broker.publish_all((10..18).map(create_input));
    assert_eq!(outbox.database().rows::<u32>(), Vec::from_iter(10..18));
    assert_eq!(broker.settlements("in"), [Settlement::Ack; 8]);
}
