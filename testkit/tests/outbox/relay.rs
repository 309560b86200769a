//! Enqueueing, the relay and parked rows.

use crate::fixture::*;
use rabbitkit_core::{Backlog, Blocking, Router, StallCause, prelude::*};
use rabbitkit_testkit::TestBroker;

#[test]
fn only_committed_rows_are_published_including_a_late_commit() {
    let (mut broker, outbox) = start_broker(create_router());
    let [mut late, mut rolled_back] = [(); 2].map(|()| outbox.begin().unwrap());
    outbox.enqueue(&mut late, create_output(1)).unwrap();
    outbox.enqueue(&mut rolled_back, create_output(2)).unwrap();
    commit_messages(&outbox, [create_output(3)]);
    assert_eq!(broker.json::<u32>("out"), [3]);
    assert!(broker.elapsed().is_zero());

    drop(rolled_back);
    broker.advance(HOUR);
    outbox.commit(late).unwrap();
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), [3, 1]);
    assert_eq!(outbox.count_backlog().unwrap(), Backlog::default());
}

#[test]
fn rows_from_before_the_start_wait_for_the_topology_and_keep_their_order() {
    let outbox = create_outbox();
    commit_messages(&outbox, (0..5000).map(create_output));
    let mut broker = TestBroker::builder().outbox(outbox.clone()).start(create_router());
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), Vec::from_iter(0..5000));
    assert_eq!(outbox.count_backlog().unwrap(), Backlog::default());
}

#[test]
fn properties_survive_and_a_reused_message_id_is_published_again() {
    let (broker, outbox) = start_broker(create_router());
    let create_message =
        || create_output(1).message_id("same").correlation_id("c").header("tenant", "acme");
    commit_messages(&outbox, [create_message(), create_message()]);
    let messages = broker.messages("out");
    assert_eq!(messages.len(), 2);
    assert_eq!(messages[1].message_id(), Some("same"));
    assert_eq!(messages[1].header("tenant"), Some("acme".into()));
    assert_eq!(messages[1].properties().correlation_id, Some("c".into()));
}

#[test]
fn invalid_message_inserts_nothing_and_leaves_the_transaction_usable() {
    let (broker, outbox) = start_broker(create_router());
    run_transaction(&outbox, |transaction| {
        let messages = [create_output(1), create_output(2).ordering_key("")];
        let error = outbox.enqueue_all(transaction, messages).unwrap_err();
        assert!(matches!(error, OutboxError::InvalidMessage(_)), "{error}");
        outbox.enqueue(transaction, create_output(3)).unwrap();
    });
    assert_eq!(broker.json::<u32>("out"), [3]);
}

#[test]
fn delay_of_a_delayed_message_starts_when_it_is_relayed() {
    let exchange = Exchange::topic("x").delay_steps([HOUR]);
    let queue = Queue::quorum("out").bind(exchange.clone(), "key");
    let (mut broker, outbox) = start_broker(Router::new().declare(queue));
    commit_messages(&outbox, [Outgoing::delayed(&exchange, "key", Json(1), HOUR)]);
    broker.advance(HOUR - SECOND);
    assert_eq!(broker.depth("out"), 0);
    broker.advance(SECOND);
    assert_eq!(broker.json::<u32>("out"), [1]);
}

#[test]
fn nacked_row_is_retried_before_the_later_rows_of_its_key() {
    let (mut broker, outbox) = start_broker(create_router());
    broker.nack_next_publish_to("out");
    let keys = ["a", "a", "b", "a"];
    commit_messages(
        &outbox,
        (0..).zip(keys).map(|(number, key)| create_output(number).ordering_key(key)),
    );
    assert_eq!(broker.json::<u32>("out"), [2]);
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), [2, 0, 1, 3]);
}

#[test]
fn lost_confirm_repeats_the_message_with_the_same_id() {
    let (mut broker, outbox) = start_broker(create_router());
    broker.lose_next_confirm_from("out");
    commit_messages(&outbox, [1, 2].map(|number| create_output(number).ordering_key("a")));
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), [1, 1, 2]);
    let messages = broker.messages("out");
    assert_eq!(messages[0].message_id(), messages[1].message_id());
}

#[test]
fn refused_rows_are_parked_until_they_are_retried_or_deleted() {
    let (mut broker, outbox) = start_broker(create_router());
    commit_messages(
        &outbox,
        [
            Outgoing::new("", "later", Json(0)).ordering_key("a"),
            Outgoing::new("missing", "key", Json(1)).ordering_key("b"),
            create_output(2).ordering_key("a"),
            create_output(3).ordering_key("b"),
            create_output(4),
        ],
    );
    broker.advance_until_idle();
    broker.advance(DAY);
    assert_eq!(broker.json::<u32>("out"), [4]);
    assert!(list_stall_causes(&broker.status()).contains(&StallCause::OutboxParked));
    let parked = outbox.list_parked(None, 10).unwrap();
    assert_eq!(parked.len(), 2);
    assert!(parked.iter().all(|row| row.retry_at.is_none() && row.attempts == 8), "{parked:?}");
    assert!(parked[0].cause.contains("later") && parked[1].cause.contains("missing"), "{parked:?}");
    assert_eq!(outbox.list_parked(Some(parked[0].id), 10).unwrap(), parked[1..]);

    assert!(outbox.delete_parked(parked[1].id).unwrap());
    assert!(!outbox.retry_parked(parked[1].id).unwrap());
    assert_eq!(broker.json::<u32>("out"), [4, 3]);
    broker.restart(create_router().declare(Queue::quorum("later"))).unwrap();
    assert_eq!(outbox.retry_all_parked().unwrap(), 1);
    broker.advance(2 * SECOND);
    assert_eq!(broker.json::<u32>("later"), [0]);
    assert_eq!(broker.json::<u32>("out"), [4, 3, 2]);
    assert_eq!(list_stall_causes(&broker.status()), []);
}

#[test]
fn row_that_closes_the_channel_blocks_no_other_row() {
    let internal = Exchange::topic("internal").internal();
    let (mut broker, outbox) = start_broker(create_router().declare(internal));
    let refused = Outgoing::new("internal", "key", "body");
    commit_messages(
        &outbox,
        (0..5).map(create_output).chain([refused]).chain((5..10).map(create_output)),
    );
    broker.advance_until_idle();
    let published = std::collections::BTreeSet::from_iter(broker.json::<u32>("out"));
    assert_eq!(Vec::from_iter(published), Vec::from_iter(0..10));
    let parked = outbox.list_parked(None, 10).unwrap();
    assert!(parked.len() == 1 && parked[0].cause.contains("internal"), "{parked:?}");
}

#[test]
fn full_queue_needs_no_operator() {
    let create_queue = || Queue::classic("out").max_length(1);
    let (mut broker, outbox) = start_broker(Router::new().declare(create_queue()));
    commit_messages(&outbox, (0..3).map(|number| create_output(number).ordering_key("a")));
    broker.advance_until_idle();
    broker.advance(HOUR);
    assert_eq!(outbox.count_backlog().unwrap().parked_count, 1);
    broker.restart(Router::<Blocking>::new().route(create_queue(), || ())).unwrap();
    broker.advance(70 * SECOND);
    assert_eq!(broker.settlements("out"), [Settlement::Ack; 3]);
}

#[test]
fn broker_outage_and_alarm_use_no_attempts() {
    type Fault = fn(&rabbitkit_testkit::Controls);
    let faults: [(Fault, Fault); 2] = [
        (|broker| broker.begin_outage(), |broker| broker.end_outage()),
        (|broker| broker.block_publishing(), |broker| broker.unblock_publishing()),
    ];
    for (begin_fault, end_fault) in faults {
        let (mut broker, outbox) = start_broker(create_router());
        begin_fault(&broker);
        commit_messages(&outbox, (0..3).map(|number| create_output(number).ordering_key("a")));
        broker.advance(600 * SECOND);
        let backlog = broker.status().snapshot().outbox.unwrap().backlog;
        assert_eq!((backlog.message_count, backlog.parked_count), (3, 0));
        assert!(list_stall_causes(&broker.status()).contains(&StallCause::OutboxDelayed));
        end_fault(&broker);
        broker.advance_until_idle();
        let mut published = broker.json::<u32>("out");
        published.dedup();
        assert_eq!(published, [0, 1, 2]);
    }
}

#[test]
fn database_outage_is_reported_and_repeats_no_confirmed_row() {
    let (mut broker, outbox) = start_broker(create_router());
    commit_messages(&outbox, [create_output(1)]);
    let mut open = outbox.begin().unwrap();
    outbox.enqueue(&mut open, create_output(2)).unwrap();
    outbox.database().begin_outage();
    broker.advance(600 * SECOND);
    assert_eq!(list_stall_causes(&broker.status()), [StallCause::DatabaseUnavailable]);
    assert!(broker.status().is_ready() && outbox.begin().is_err());

    outbox.database().end_outage();
    assert!(outbox.commit(open).is_err());
    commit_messages(&outbox, [create_output(3)]);
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), [1, 3]);
    assert_eq!(list_stall_causes(&broker.status()), []);
}

#[test]
fn standby_takes_over_within_five_seconds_of_a_crash() {
    let (mut broker, outbox) = start_broker(create_router());
    let standby = broker.start_instance(create_router());
    assert!(!standby.status().snapshot().outbox.unwrap().is_active);
    broker.crash();
    commit_messages(&outbox, [create_output(1)]);
    assert_eq!(broker.depth("out"), 0);
    broker.advance(5 * SECOND);
    assert_eq!(broker.json::<u32>("out"), [1]);
}

#[test]
fn graceful_stop_deletes_confirmed_rows_and_releases_the_lease() {
    let (mut broker, outbox) = start_broker(create_router());
    commit_messages(&outbox, [create_output(1)]);
    broker.stop().unwrap();
    assert_eq!(outbox.count_backlog().unwrap().message_count, 0);
    commit_messages(&outbox, [create_output(2)]);
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), [1]);
    broker.restart(create_router()).unwrap();
    assert_eq!(broker.json::<u32>("out"), [1, 2]);
    assert!(broker.elapsed() < SECOND);
}

#[test]
fn database_refuses_a_second_test_broker() {
    let (_broker, outbox) = start_broker(create_router());
    let error = TestBroker::builder().outbox(outbox).try_start(create_router()).unwrap_err();
    assert!(error.to_string().contains("serves one test broker"), "{error}");
}
