//! Scheduled and recurring messages. The virtual clock starts on Tuesday, 1 January 2030.

use crate::fixture::{InboxTransaction, Outbox, *};
use rabbitkit_core::prelude::*;
use rabbitkit_testkit::TestBroker;
use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

const START_MILLIS: i64 = 1_893_456_000_000;

fn schedule_number(outbox: &Outbox, number: u32, due_at: SystemTime) -> ScheduleId {
    run_transaction(outbox, |transaction| {
        outbox.schedule(transaction, create_output(number), due_at).unwrap()
    })
}

fn schedule_cron(outbox: &Outbox, expression: &str, time_zone: &str) -> ScheduleId {
    let recurrence = Recurrence::new(expression, time_zone).unwrap();
    run_transaction(outbox, |transaction| {
        outbox.schedule_recurring(transaction, "job", recurrence, create_output(0)).unwrap()
    })
}

/// Returns the due time of each published firing, as the day since the start and `HH:MM` in UTC.
fn list_firings(broker: &TestBroker) -> Vec<String> {
    let format_firing = |message: &Message| {
        let due_at = message.header("x-rabbitkit-due-at").unwrap().as_i64().unwrap();
        let minutes = (due_at - START_MILLIS) / 60_000;
        format!("{} {:02}:{:02}", minutes / 1440, minutes / 60 % 24, minutes % 60)
    };
    broker.messages("out").iter().map(format_firing).collect()
}

#[test]
fn message_fires_at_its_due_time_and_not_before() {
    let (mut broker, outbox) = start_broker(create_router());
    let start = broker.wall_time();
    schedule_number(&outbox, 3, start + 3650 * DAY);
    schedule_number(&outbox, 2, start + HOUR);
    schedule_number(&outbox, 1, SystemTime::UNIX_EPOCH);
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), [1]);
    for (due_time, count) in [(HOUR, 2), (3650 * DAY, 3)] {
        broker.advance(due_time - broker.elapsed() - Duration::from_millis(1));
        assert_eq!(broker.depth("out"), count - 1);
        broker.advance(Duration::from_millis(1));
        assert_eq!(broker.depth("out"), count);
    }
    assert_eq!(outbox.list_scheduled(None, 10).unwrap(), []);
}

#[test]
fn cancel_and_reschedule_apply_only_if_they_commit() {
    let (mut broker, outbox) = start_broker(create_router());
    let start = broker.wall_time();
    let ids = [0, 1, 2, 3].map(|number| schedule_number(&outbox, number, start + HOUR));
    run_transaction(&outbox, |transaction| {
        assert!(outbox.cancel(transaction, ids[0]).unwrap());
        assert!(!outbox.cancel(transaction, ids[0]).unwrap());
        assert!(outbox.reschedule(transaction, ids[1], start + DAY).unwrap());
        assert!(outbox.reschedule(transaction, ids[2], start + SECOND).unwrap());
    });
    let mut open = outbox.begin().unwrap();
    assert!(outbox.cancel(&mut open, ids[3]).unwrap());
    outbox.schedule(&mut open, create_output(4), start).unwrap();
    broker.advance(HOUR + SECOND);
    assert_eq!(broker.json::<u32>("out"), [2]);

    drop(open);
    broker.advance(DAY);
    assert_eq!(broker.json::<u32>("out"), [2, 3, 1]);
    run_transaction(&outbox, |transaction| {
        assert!(!outbox.cancel(transaction, ids[3]).unwrap());
        assert!(!outbox.reschedule(transaction, ids[1], start).unwrap());
    });
}

#[test]
fn overdue_messages_fire_in_due_order_after_downtime() {
    let (mut broker, outbox) = start_broker(create_router());
    run_transaction(&outbox, |transaction| {
        for number in (0..2500).rev() {
            let due_at = broker.wall_time() + HOUR + number * SECOND;
            outbox.schedule(transaction, create_output(number), due_at).unwrap();
        }
    });
    broker.crash();
    broker.advance(DAY);
    broker.restart(create_router()).unwrap();
    broker.advance_until_idle();
    assert_eq!(broker.json::<u32>("out"), Vec::from_iter(0..2500));
}

#[test]
fn handler_schedules_in_its_inbox_transaction() {
    fn schedule_reminder(mut transaction: InboxTransaction) -> Outcome {
        let due_at = SystemTime::UNIX_EPOCH + Duration::from_millis(START_MILLIS as u64) + DAY;
        transaction.outbox().schedule(&mut transaction, create_output(1), due_at)?;
        Ok(())
    }
    let (mut broker, _) =
        start_broker(create_router().route(Queue::quorum("in"), schedule_reminder));
    broker.publish_all([1, 1].map(create_input));
    broker.advance_until_idle();
    assert_eq!(broker.depth("out"), 0);
    broker.advance(DAY);
    assert_eq!(broker.json::<u32>("out"), [1]);
}

#[test]
fn each_firing_is_published_once_by_two_instances_with_its_own_id() {
    let (mut broker, outbox) = start_broker(create_router());
    broker.start_instance(create_router());
    let ids = [(); 2].map(|()| schedule_cron(&outbox, "0 9 * * MON-FRI", "America/New_York"));
    assert_eq!(ids[0], ids[1]);
    broker.advance(7 * DAY);
    assert_eq!(list_firings(&broker), ["0 14:00", "1 14:00", "2 14:00", "3 14:00", "6 14:00"]);
    let messages = broker.messages("out");
    assert_eq!(BTreeSet::from_iter(messages.iter().map(Message::message_id)).len(), 5);
}

/// Berlin's clocks change on 31 March (day 89) and on 27 October (day 299).
#[test]
fn daily_time_fires_once_on_the_days_when_the_clocks_change() {
    let (mut broker, outbox) = start_broker(create_router());
    schedule_cron(&outbox, "30 2 * * *", "Europe/Berlin");
    broker.advance(365 * DAY);
    let firings = list_firings(&broker);
    assert_eq!(firings.len(), 365);
    assert_eq!(firings[88..91], ["88 01:30", "89 01:00", "90 00:30"]);
    assert_eq!(firings[298..301], ["298 00:30", "299 00:30", "300 01:30"]);
}

#[test]
fn hourly_time_follows_the_elapsed_time_when_the_clocks_change() {
    for day in [89, 299] {
        let (mut broker, outbox) = start_broker(create_router());
        broker.advance(day * DAY);
        schedule_cron(&outbox, "30 * * * *", "Europe/Berlin");
        broker.advance(3 * HOUR);
        assert_eq!(list_firings(&broker), [0, 1, 2].map(|hour| format!("{day} 0{hour}:30")));
    }
}

#[test]
fn firings_missed_during_downtime_become_one_even_if_the_start_registers_again() {
    let (mut broker, outbox) = start_broker(create_router());
    schedule_cron(&outbox, "0 9 * * *", "UTC");
    broker.stop().unwrap();
    broker.advance(3 * DAY);
    schedule_cron(&outbox, "0 9 * * *", "UTC");
    broker.restart(create_router()).unwrap();
    broker.advance(DAY);
    assert_eq!(list_firings(&broker), ["0 09:00", "3 09:00"]);
}

#[test]
fn recurring_message_can_be_changed_moved_and_cancelled() {
    let (mut broker, outbox) = start_broker(create_router());
    let id = schedule_cron(&outbox, "0 9 * * *", "UTC");
    assert_eq!(schedule_cron(&outbox, "0 9 * * *", "Asia/Kolkata"), id);
    let scheduled = outbox.list_scheduled(None, 10).unwrap();
    assert_eq!(scheduled[0].time_zone.as_deref(), Some("Asia/Kolkata"));
    assert_eq!(scheduled[0].due_at, Some(broker.wall_time() + 7 * HOUR / 2));
    broker.advance(DAY);
    let due_at = broker.wall_time() + 12 * HOUR;
    assert!(run_transaction(&outbox, |transaction| outbox
        .reschedule(transaction, id, due_at)
        .unwrap()));
    broker.advance(2 * DAY);
    for expected in [true, false] {
        let cancelled =
            run_transaction(&outbox, |transaction| outbox.cancel_recurring(transaction, "job"));
        assert_eq!(cancelled, Ok(expected));
    }
    broker.advance(2 * DAY);
    assert_eq!(list_firings(&broker), ["0 03:30", "1 12:00", "2 03:30"]);
}
