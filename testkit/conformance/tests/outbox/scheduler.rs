//! Scheduled and recurring messages.

use crate::{
    fixture::{Fixture, create_output},
    instance::Ending,
    test_all_libraries,
};
use rabbitkit_conformance::{millis, secs};
use rabbitkit_testkit::live::wait_until;
use std::time::SystemTime;

test_all_libraries!(
    scheduled_message_fires_unless_cancelled_or_moved,
    recurring_message_fires_once_among_instances,
);

fn scheduled_message_fires_unless_cancelled_or_moved(fixture: Fixture) {
    let instance = fixture.connect();
    let _relay = fixture.start_active_relay(&*instance);
    let tomorrow = SystemTime::now() + secs(24 * 3600);
    let [moved, cancelled, waiting] = instance.commit(|transaction| {
        [1, 2, 3].map(|number| transaction.schedule(create_output(number), tomorrow))
    });
    let result = instance.run_transaction(&mut |transaction| {
        transaction.schedule(create_output(4), SystemTime::UNIX_EPOCH);
        assert!(transaction.cancel(moved));
        Ending::Rollback
    });
    result.unwrap();
    let due_at = SystemTime::now() + millis(100);
    instance.commit(|transaction| {
        assert!(transaction.reschedule(cancelled, due_at));
        assert!(transaction.cancel(cancelled));
        assert!(transaction.reschedule(moved, due_at));
    });

    assert_eq!(fixture.take_outputs(1), [1]);
    assert!(SystemTime::now() >= due_at);
    instance.commit(|transaction| {
        assert!(!transaction.cancel(moved));
        assert!(!transaction.reschedule(cancelled, tomorrow));
    });
    assert_eq!(Vec::from_iter(instance.list_scheduled().iter().map(|row| row.id)), [waiting]);
    assert_eq!(fixture.drain_outputs(0), [0; 0]);
}

pub fn recurring_message_fires_once_among_instances(fixture: Fixture) {
    let instances = [fixture.connect(), fixture.connect()];
    let _relays = instances.each_ref().map(|instance| instance.start_relay(fixture.config()));
    let ids = instances.each_ref().map(|instance| {
        instance.commit(|transaction| {
            transaction.schedule_recurring("report", "0 9 29 2 *", create_output(1))
        })
    });
    assert_eq!(ids[0], ids[1]);
    let next_due_at = instances[0].list_scheduled()[0].due_at;

    // Each due time is years ago, so all of the missed firings become one.
    let message_ids = [1, 2].map(|second| {
        let due_at = SystemTime::UNIX_EPOCH + secs(second);
        assert!(instances[0].commit(|transaction| transaction.reschedule(ids[0], due_at)));
        let [message] = fixture.take_messages("output", 1).try_into().unwrap();
        wait_until("the next firing is planned", || {
            instances[0].list_scheduled()[0].due_at == next_due_at
        });
        message.properties().message_id.clone()
    });
    assert_ne!(message_ids[0], message_ids[1]);
    assert!(instances[1].commit(|transaction| transaction.cancel_recurring("report")));
    assert_eq!(instances[0].list_scheduled(), []);
    assert_eq!(fixture.drain_outputs(0), [0; 0]);
}
