//! Consumer counts, and failover between single active consumers.

use crate::{
    builders::create_consume_method,
    comparator::{Channel, Comparator},
    scripted::{declare_queue, for_each_queue_type, publish_body},
};
use rabbitkit_core::{
    Headers,
    driver::{Event, Generation, Method, MethodResponse, SettleMethod},
};

const QUEUE: &str = "work";

fn declare_with_backlog(
    comparator: &mut Comparator,
    channel: Channel,
    queue_type: &str,
    is_single_active: bool,
) {
    let arguments = Headers::new().with("x-single-active-consumer", is_single_active);
    declare_queue(comparator, channel, QUEUE, queue_type, arguments);
    comparator.watch_queue(QUEUE);
    for index in 0..8 {
        publish_body(comparator, channel, QUEUE, &index.to_string());
    }
}

fn subscribe(comparator: &mut Comparator, prefetch: u16, priority: i32) -> Channel {
    let channel = comparator.open_channel(1);
    comparator.invoke_method(channel, Method::Qos(prefetch));
    comparator.invoke_method(
        channel,
        create_consume_method(QUEUE, Headers::new().with("x-priority", priority)),
    );
    channel
}

fn get_consumer_count(comparator: &mut Comparator, channel: Channel) -> u32 {
    match comparator.invoke_method(channel, Method::DeclareQueuePassive(QUEUE.into()))[..] {
        [
            Event::Responded {
                response: MethodResponse::QueueDeclared { consumer_count, .. }, ..
            },
        ] => consumer_count,
        ref events => panic!("expected queue.declare-ok, got {events:?}"),
    }
}

fn get_recipients(events: &[Event]) -> Vec<Generation> {
    let deliveries = events.iter().filter(|event| matches!(event, Event::Delivered { .. }));
    deliveries.filter_map(Event::channel).collect()
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_quorum_queue_counts_a_cancelled_consumer_until_it_settles() {
    for_each_queue_type("cancelled consumer", |comparator, channel, queue_type| {
        declare_with_backlog(comparator, channel, queue_type, false);
        let consumer = subscribe(comparator, 2, 0);
        comparator.invoke_method(consumer, Method::CancelOldest);
        comparator.settle(consumer, 1, SettleMethod::Ack);
        assert_eq!(get_consumer_count(comparator, consumer), u32::from(queue_type == "quorum"));
        comparator.settle(consumer, 2, SettleMethod::RejectRequeue);
        assert_eq!(get_consumer_count(comparator, consumer), 0);

        comparator.invoke_method(consumer, Method::Get(QUEUE.into()));
        comparator.invoke_method(consumer, Method::Get(QUEUE.into()));
        assert_eq!(
            get_consumer_count(comparator, consumer),
            if queue_type == "quorum" { 2 } else { 0 }
        );
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_cancelling_the_active_consumer_activates_a_standby() {
    for_each_queue_type("standby", |comparator, channel, queue_type| {
        let is_quorum = queue_type == "quorum";
        declare_with_backlog(comparator, channel, queue_type, true);
        let active = subscribe(comparator, 2, 5);
        subscribe(comparator, 1, 1);
        let best_standby = subscribe(comparator, 1, 3);
        assert_eq!(get_consumer_count(comparator, channel), if is_quorum { 1 } else { 3 });

        assert_eq!(
            get_recipients(&comparator.invoke_method(active, Method::CancelOldest)),
            [best_standby.id]
        );
        assert_eq!(get_consumer_count(comparator, channel), 2);
        comparator.settle(active, 2, SettleMethod::AckMultiple);
        comparator.settle(best_standby, 1, SettleMethod::Ack);
        assert_eq!(get_consumer_count(comparator, active), if is_quorum { 1 } else { 2 });
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_higher_priority_consumer_activates_after_the_active_one_settles() {
    for last_settlement in [SettleMethod::Ack, SettleMethod::RejectRequeue, SettleMethod::Reject] {
        let mut comparator = Comparator::new(format!("takeover after {last_settlement:?}"));
        let channel = comparator.open_confirm_channel(0);
        declare_with_backlog(&mut comparator, channel, "quorum", true);
        let active = subscribe(&mut comparator, 2, 0);
        let successor = subscribe(&mut comparator, 3, 1);
        assert_eq!(get_recipients(&comparator.settle(active, 1, SettleMethod::Ack)), []);
        assert_eq!(get_consumer_count(&mut comparator, active), 1);
        assert_eq!(
            get_recipients(&comparator.settle(active, 2, last_settlement)),
            [successor.id; 3]
        );
        assert_eq!(get_consumer_count(&mut comparator, active), 1);
        assert_eq!(
            get_recipients(&comparator.invoke_method(successor, Method::CancelOldest)),
            [active.id; 2]
        );
        comparator.finish();
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_preempted_consumer_keeps_quiescing_after_its_successor_is_cancelled() {
    let mut comparator = Comparator::new("cancelled successor");
    let channel = comparator.open_confirm_channel(0);
    declare_with_backlog(&mut comparator, channel, "quorum", true);
    let active = subscribe(&mut comparator, 2, 0);
    let standby = subscribe(&mut comparator, 3, 0);
    let successor = subscribe(&mut comparator, 1, 1);
    comparator.invoke_method(successor, Method::CancelOldest);
    assert_eq!(get_recipients(&comparator.settle(active, 1, SettleMethod::Ack)), []);
    assert_eq!(get_recipients(&comparator.settle(active, 2, SettleMethod::Ack)), [standby.id; 3]);
    comparator.finish();
}
