//! Handlers that take an `InboxTransaction`.

use crate::{
    fixture::{CREATE_EFFECTS, Fixture, create_input, create_input_queue, declare_queue},
    instance::{Behavior::*, Routes},
    test_all_libraries, test_libraries, test_postgres_libraries,
};
use rabbitkit_conformance::Recorder;
use rabbitkit_core::prelude::*;
use rabbitkit_testkit::live::wait_until;
use std::time::Duration;

test_all_libraries!(
    duplicate_input_does_not_repeat_its_writes_or_outputs,
    failed_attempt_is_rolled_back_with_its_nested_transactions,
    bad_message_does_not_fail_its_batch,
    stream_offset_commits_with_the_writes,
);
test_postgres_libraries!(aborted_transaction_is_retried_instead_of_acked);
test_libraries!([sqlx: Sqlx, sqlite: Sqlite] expired_message_ids_are_pruned);
test_libraries!([sqlite: Sqlite] inbox_does_not_deadlock_on_a_single_writer);

pub fn duplicate_input_does_not_repeat_its_writes_or_outputs(fixture: Fixture) {
    let calls = Recorder::new();
    let instances = [fixture.connect(), fixture.connect()];
    let brokers = instances.each_ref().map(|instance| {
        let queues = vec![create_input_queue("input").concurrency(2).prefetch(2)];
        instance.start_broker(
            fixture.config(),
            Routes { queues, calls: calls.clone(), ..Routes::default() },
        )
    });
    fixture.publish((0..30).map(|index| create_input(index / 3, Succeed)));
    wait_until("every input is delivered", || {
        fixture.get_depth("input") == 0 && calls.count() >= 10
    });

    assert_eq!(fixture.drain_outputs(10), Vec::from_iter(0..10));
    drop(brokers);
    assert_eq!(fixture.list_effects(), Vec::from_iter(0..10));
    assert_eq!(calls.count(), 10);
    assert_eq!(fixture.get_depth("input.dlq"), 0);
}

fn failed_attempt_is_rolled_back_with_its_nested_transactions(mut fixture: Fixture) {
    // A transaction that leaks into the pool would be committed by the next attempt.
    fixture.settings.size = 1;
    let instance = fixture.connect();
    let _broker = fixture.start_inbox(&*instance, Routes::default());
    let behaviors = [FailPermanently, FailOnce, Panic, NestAndFailOnce, Succeed];
    fixture.publish((1..).zip(behaviors).map(|(number, behavior)| create_input(number, behavior)));

    assert_eq!(fixture.drain_outputs(3), [2, 4, 5]);
    assert_eq!(fixture.take_messages("input.dlq", 2).len(), 2);
    assert_eq!(fixture.list_effects(), [2, 4, 5, 104]);
    assert_eq!(fixture.count_rows("rabbitkit_inbox"), 3);
}

fn aborted_transaction_is_retried_instead_of_acked(fixture: Fixture) {
    let instance = fixture.connect();
    let calls = Recorder::new();
    let _broker =
        fixture.start_inbox(&*instance, Routes { calls: calls.clone(), ..Routes::default() });
    fixture.publish([create_input(1, IgnoreSqlErrorOnce), create_input(2, RollBackOnce)]);

    assert_eq!(fixture.drain_outputs(2), [1, 2]);
    assert_eq!(fixture.list_effects(), [1, 2]);
    assert_eq!(calls.count(), 4);
}

fn bad_message_does_not_fail_its_batch(fixture: Fixture) {
    declare_queue(fixture.namespace(), create_input_queue("input"));
    let behavior = |number| if number == 4 { FailPermanently } else { Succeed };
    fixture.publish((0..8).chain([2, 3, 7]).map(|number| create_input(number, behavior(number))));
    let instance = fixture.connect();
    let batch_queue = Some(create_input_queue("input"));
    let _broker =
        instance.start_broker(fixture.config(), Routes { batch_queue, ..Routes::default() });

    assert_eq!(fixture.drain_outputs(7), [0, 1, 2, 3, 5, 6, 7]);
    assert_eq!(fixture.take_messages("input.dlq", 1).len(), 1);
    assert_eq!(fixture.list_effects(), [0, 1, 2, 3, 5, 6, 7]);
}

fn stream_offset_commits_with_the_writes(fixture: Fixture) {
    let instance = fixture.connect();
    let start_broker = || {
        let queues = vec![Queue::stream("input").consumer_group("billing")];
        instance.start_broker(fixture.config(), Routes { queues, ..Routes::default() })
    };
    let get_offsets = || fixture.run_sql("SELECT next_offset FROM rabbitkit_offsets");
    let broker = start_broker();
    fixture.publish((0..3).map(|number| create_input(number, Succeed)));
    assert_eq!(fixture.drain_outputs(3), [0, 1, 2]);
    assert_eq!(get_offsets(), [3]);
    drop(broker);

    // Without the message ids, only the offset prevents a second application.
    fixture.run_sql("DELETE FROM rabbitkit_inbox");
    let _broker = start_broker();
    fixture.publish([create_input(3, Succeed)]);
    assert_eq!(fixture.drain_outputs(1), [3]);
    assert_eq!(get_offsets(), [4]);
    assert_eq!(fixture.list_effects(), [0, 1, 2, 3]);
}

fn expired_message_ids_are_pruned(fixture: Fixture) {
    let instance = fixture.connect();
    let broker = fixture.start_inbox(&*instance, Routes::default());
    fixture.publish([create_input(1, Succeed)]);
    assert_eq!(fixture.drain_outputs(1), [1]);
    drop(broker);
    let retained_expiry = fixture.run_sql("SELECT expires_at FROM rabbitkit_inbox");
    let inbox_retention = Some(Duration::ZERO);
    let _broker = fixture.start_inbox(&*instance, Routes { inbox_retention, ..Routes::default() });
    fixture.publish([create_input(2, Succeed)]);
    assert_eq!(fixture.drain_outputs(1), [2]);

    wait_until("one id is pruned", || fixture.count_rows("rabbitkit_inbox") < 2);
    assert_eq!(fixture.run_sql("SELECT expires_at FROM rabbitkit_inbox"), retained_expiry);
}

fn inbox_does_not_deadlock_on_a_single_writer(mut fixture: Fixture) {
    let file_url = fixture.settings.url.clone();
    let configurations =
        [(&*file_url, 1), (&*file_url, 4), ("sqlite::memory:", 1), ("sqlite::memory:", 4)];
    for (index, (url, size)) in (0..).zip(configurations) {
        fixture.settings.url = url.into();
        fixture.settings.size = size;
        let instance = fixture.connect();
        if url != file_url {
            assert!(instance.commit(|transaction| transaction.run_sql(CREATE_EFFECTS)));
        }
        let queues = vec![create_input_queue("input").concurrency(8)];
        let calls = Recorder::new();
        let _broker = instance.start_broker(
            fixture.config(),
            Routes { queues, calls: calls.clone(), ..Routes::default() },
        );
        let numbers = 20 * index..20 * (index + 1);
        fixture.publish(numbers.clone().map(|number| create_input(number, Succeed)));

        assert_eq!(fixture.drain_outputs(20), Vec::from_iter(numbers), "{url}, {size} connections");
        assert_eq!(calls.count(), 20, "{url}, {size} connections");
        wait_until("the outbox is empty", || instance.count_backlog().message_count == 0);
    }
}
