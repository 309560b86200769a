//! Cases that the random runs omit: timers, queue lifetimes, streams and shared dead-letter
//! targets.

use crate::{
    builders::{
        create_bind_method, create_consume_method, create_dlx_arguments, create_exchange_spec,
        create_publication, create_queue_spec,
    },
    comparator::{Channel, Comparator},
};
use rabbitkit_core::{
    Destination, ExchangeKind, ExchangeSpec, FieldValue, Headers, QueueSpec,
    driver::{Command, Event, Method, SettleMethod},
};
use std::time::Duration;

pub fn for_each_queue_type(title: &str, script: impl Fn(&mut Comparator, Channel, &str)) {
    for queue_type in ["classic", "quorum"] {
        let mut comparator = Comparator::new(format!("{title}, {queue_type}"));
        let channel = comparator.open_confirm_channel(0);
        script(&mut comparator, channel, queue_type);
        comparator.finish();
    }
}

pub fn declare_queue(
    comparator: &mut Comparator,
    channel: Channel,
    name: &str,
    queue_type: &str,
    arguments: Headers,
) {
    comparator.invoke_method(
        channel,
        Method::DeclareQueue(create_queue_spec(name, queue_type, arguments)),
    );
}

pub fn publish_body(
    comparator: &mut Comparator,
    channel: Channel,
    queue: &str,
    body: &str,
) -> Vec<Event> {
    comparator.publish(channel, create_publication("", queue, body, |_| {}))
}

pub fn count_deliveries(events: &[Event]) -> usize {
    events.iter().filter(|event| matches!(event, Event::Delivered { .. })).count()
}

/// Exceeds the short TTLs in this module.
const TTL_WAIT: Duration = Duration::from_millis(60);

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_delay_queue_cycle_increments_x_death_counts() {
    for_each_queue_type("delay queue cycle", |comparator, channel, queue_type| {
        let work_queue = "work";
        let delay_queue = "delay";
        declare_queue(
            comparator,
            channel,
            work_queue,
            queue_type,
            create_dlx_arguments(delay_queue),
        );
        declare_queue(
            comparator,
            channel,
            delay_queue,
            queue_type,
            create_dlx_arguments(work_queue).with("x-message-ttl", 20),
        );
        comparator.invoke_method(channel, create_consume_method(work_queue, Headers::new()));
        let forged = vec![FieldValue::from(Headers::new().with("count", 7).with("queue", "other"))];
        comparator.publish(
            channel,
            create_publication("", work_queue, "m", |properties| {
                _ = properties.headers.insert("x-death", forged)
            }),
        );
        for tag in 1..=3 {
            let reject = Command::Settle { channel: channel.id, tag, method: SettleMethod::Reject };
            assert_eq!(count_deliveries(&comparator.execute_and_wait(0, reject, TTL_WAIT)), 1);
        }
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_dead_letter_cycle_without_a_rejection_drops_the_message() {
    for_each_queue_type("cycle", |comparator, channel, queue_type| {
        let first_queue = "a";
        let second_queue = "b";
        declare_queue(
            comparator,
            channel,
            second_queue,
            queue_type,
            create_dlx_arguments(first_queue).with("x-message-ttl", 10),
        );
        declare_queue(
            comparator,
            channel,
            first_queue,
            queue_type,
            create_dlx_arguments(second_queue),
        );
        comparator.watch_queue(first_queue);
        comparator.watch_queue(second_queue);
        let message = create_publication("", first_queue, "m", |properties| {
            properties.expiration = Some("10".into())
        });
        comparator.execute_and_wait(
            0,
            Command::Publish { channel: channel.id, messages: vec![message] },
            5 * TTL_WAIT,
        );
        assert_eq!(
            count_deliveries(
                &comparator
                    .invoke_method(channel, create_consume_method(first_queue, Headers::new()))
            ),
            0
        );
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_message_expires_only_at_the_queue_head() {
    for_each_queue_type("head", |comparator, channel, queue_type| {
        let work_queue = "work";
        let sink_queue = "sink";
        declare_queue(comparator, channel, sink_queue, queue_type, Headers::new());
        declare_queue(
            comparator,
            channel,
            work_queue,
            queue_type,
            create_dlx_arguments(sink_queue),
        );
        comparator.watch_queue(work_queue);
        comparator.watch_queue(sink_queue);
        for ttl in ["600000", "10"] {
            comparator.publish(
                channel,
                create_publication("", work_queue, ttl, |properties| {
                    properties.expiration = Some(ttl.into())
                }),
            );
        }
        comparator.wait(TTL_WAIT);
        comparator.invoke_method(channel, Method::Get(work_queue.into()));
        assert_eq!(
            count_deliveries(
                &comparator
                    .invoke_method(channel, create_consume_method(sink_queue, Headers::new()))
            ),
            1
        );
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_dead_lettering_to_a_full_queue_matches() {
    for_each_queue_type("full target", |comparator, channel, queue_type| {
        let work_queue = "work";
        let full_queue = "full";
        let limit = Headers::new().with("x-max-length", 1).with("x-overflow", "reject-publish");
        declare_queue(comparator, channel, full_queue, queue_type, limit);
        declare_queue(
            comparator,
            channel,
            work_queue,
            "classic",
            create_dlx_arguments(full_queue).with("x-message-ttl", 0),
        );
        comparator.watch_queue(work_queue);
        comparator.watch_queue(full_queue);
        for body in ["1", "2", "3", "4"] {
            publish_body(comparator, channel, work_queue, body);
        }
        let publish_events = publish_body(comparator, channel, full_queue, "5");
        assert!(matches!(publish_events[..], [Event::Confirmed { is_ack: false, .. }]));
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_pending_dead_letters_count_toward_max_length() {
    let mut comparator = Comparator::new("missing dead-letter target");
    let channel = comparator.open_confirm_channel(0);
    let work_queue = "work";
    let arguments = create_dlx_arguments("missing")
        .with("x-dead-letter-strategy", "at-least-once")
        .with("x-overflow", "reject-publish")
        .with("x-max-length", 1);
    declare_queue(&mut comparator, channel, work_queue, "quorum", arguments);
    comparator.watch_queue(work_queue);
    publish_body(&mut comparator, channel, work_queue, "1");
    comparator.invoke_method(channel, Method::Get(work_queue.into()));
    comparator.settle(channel, 1, SettleMethod::Reject);
    publish_body(&mut comparator, channel, work_queue, "2");
    let publish_events = publish_body(&mut comparator, channel, work_queue, "3");
    assert!(matches!(publish_events[..], [Event::Confirmed { is_ack: false, .. }]));
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_connection_loss_counts_toward_the_default_delivery_limit() {
    let mut comparator = Comparator::new("default limit");
    let channel = comparator.open_confirm_channel(0);
    let work_queue = "work";
    declare_queue(&mut comparator, channel, work_queue, "quorum", Headers::new());
    comparator.watch_queue(work_queue);
    publish_body(&mut comparator, channel, work_queue, "m");
    let mut delivery_count = 0;
    for _ in 0..22 {
        let consumer = comparator.open_channel(1);
        delivery_count += count_deliveries(
            &comparator.invoke_method(consumer, create_consume_method(work_queue, Headers::new())),
        );
        comparator.execute(1, [Command::Close]);
        comparator.connect(1);
    }
    assert_eq!(delivery_count, 21);
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_deleting_a_queue_cancels_its_consumer() {
    for_each_queue_type("delete", |comparator, channel, queue_type| {
        let work_queue = "work";
        let consumer = comparator.open_channel(1);
        declare_queue(comparator, channel, work_queue, queue_type, Headers::new());
        comparator.invoke_method(consumer, Method::Qos(1));
        comparator.invoke_method(consumer, create_consume_method(work_queue, Headers::new()));
        publish_body(comparator, channel, work_queue, "1");
        publish_body(comparator, channel, work_queue, "2");
        let events = comparator.invoke_method(channel, Method::DeleteQueue(work_queue.into()));
        assert!(events.iter().any(|event| matches!(event, Event::Cancelled { .. })));
        comparator.settle(consumer, 1, SettleMethod::Ack);
        publish_body(comparator, channel, work_queue, "3");
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_consumers_of_higher_priority_are_served_first() {
    for_each_queue_type("consumer priority", |comparator, channel, queue_type| {
        for is_single_active in [false, true] {
            let work_queue = format!("work-{is_single_active}");
            declare_queue(
                comparator,
                channel,
                &work_queue,
                queue_type,
                Headers::new().with("x-single-active-consumer", is_single_active),
            );
            comparator.watch_queue(&work_queue);
            for priority in [0, 5] {
                let consumer = comparator.open_channel(1);
                comparator.invoke_method(consumer, Method::Qos(2));
                comparator.invoke_method(
                    consumer,
                    create_consume_method(&work_queue, Headers::new().with("x-priority", priority)),
                );
            }
            let events =
                ["1", "2", "3"].map(|body| publish_body(comparator, channel, &work_queue, body));
            assert_eq!(count_deliveries(&events.concat()), if is_single_active { 2 } else { 3 });
        }
    });
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_temporary_queues_and_exchanges_are_deleted() {
    let mut comparator = Comparator::new("lifetimes");
    let exchange_name = "x";
    let auto_delete_queue = "auto-delete";
    let exclusive_queue = "exclusive";
    let expiring_queue = "expiring";
    let create_classic_spec = |name| create_queue_spec(name, "classic", Headers::new());
    let owner = comparator.open_channel(1);
    for method in [
        Method::DeclareExchange(ExchangeSpec {
            auto_delete: true,
            ..create_exchange_spec(exchange_name, ExchangeKind::Fanout)
        }),
        Method::DeclareQueue(QueueSpec {
            auto_delete: true,
            ..create_classic_spec(auto_delete_queue)
        }),
        Method::DeclareQueue(QueueSpec { exclusive: true, ..create_classic_spec(exclusive_queue) }),
        Method::DeclareQueue(QueueSpec { exclusive: true, ..create_classic_spec("") }),
        Method::DeclareQueue(create_queue_spec(
            expiring_queue,
            "classic",
            Headers::new().with("x-expires", 100),
        )),
        create_bind_method(
            exchange_name,
            Destination::Queue(auto_delete_queue.into()),
            "",
            Headers::new(),
        ),
        create_consume_method(auto_delete_queue, Headers::new()),
    ] {
        comparator.invoke_method(owner, method);
    }
    comparator.execute(1, [Command::Close]);
    comparator.wait(Duration::from_secs(2));
    for method in [auto_delete_queue, exclusive_queue, expiring_queue]
        .map(|name| Method::DeclareQueuePassive(name.into()))
        .into_iter()
        .chain([Method::DeclareExchangePassive(exchange_name.into())])
    {
        let channel = comparator.open_channel(0);
        assert!(matches!(
            comparator.invoke_method(channel, method)[..],
            [Event::ChannelClosed { .. }]
        ));
    }
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_stream_offsets_match() {
    let mut comparator = Comparator::new("stream");
    let channel = comparator.open_confirm_channel(0);
    let stream = "stream";
    declare_queue(&mut comparator, channel, stream, "stream", Headers::new());
    for body in ["0", "1", "2", "3"] {
        publish_body(&mut comparator, channel, stream, body);
    }
    let offsets: [(FieldValue, _); 6] = [
        ("first".into(), 2),
        ("last".into(), 1),
        ("next".into(), 0),
        ("1h".into(), 2),
        (3.into(), 1),
        (4.into(), 0),
    ];
    for (offset, expected) in offsets {
        let reader = comparator.open_channel(1);
        comparator.invoke_method(reader, Method::Qos(2));
        let events = comparator.invoke_method(
            reader,
            create_consume_method(stream, Headers::new().with("x-stream-offset", offset)),
        );
        assert_eq!(count_deliveries(&events), expected);
        if expected == 2 {
            let settle = |tag, settle_method| Command::Settle {
                channel: reader.id,
                tag,
                method: settle_method,
            };
            let events = comparator
                .execute(1, [settle(1, SettleMethod::RejectRequeue), settle(2, SettleMethod::Ack)]);
            assert_eq!(count_deliveries(&events), 2);
        }
    }
    let message_with_properties = create_publication("", stream, "4", |properties| {
        let table = Headers::new().with("k", "v");
        let array = vec![FieldValue::from("v")];
        properties.headers =
            Headers::new().with("text", "v").with("number", 1_i64).with("flag", true);
        properties.headers.extend([("table", table.clone()), ("x-table", table)]);
        properties.headers.extend([("array", array.clone()), ("x-array", array)]);
        properties.message_id = Some("id".into());
        properties.correlation_id = Some("request".into());
        properties.priority = Some(3);
        properties.timestamp = Some(1_700_000_000);
    });
    assert_eq!(count_deliveries(&comparator.publish(channel, message_with_properties)), 4);
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_request_receives_a_direct_reply_to_address() {
    let mut comparator = Comparator::new("direct reply-to");
    let requester = comparator.open_confirm_channel(0);
    let server = comparator.open_channel(1);
    let work_queue = "work";
    declare_queue(&mut comparator, server, work_queue, "classic", Headers::new());
    comparator.invoke_method(server, create_consume_method(work_queue, Headers::new()));
    let queue = "amq.rabbitmq.reply-to";
    comparator.invoke_method(
        requester,
        Method::Consume { queue: queue.into(), arguments: Headers::new(), auto_ack: true },
    );
    let request = create_publication("", work_queue, "ping", |properties| {
        properties.reply_to = Some(queue.into())
    });
    assert_eq!(count_deliveries(&comparator.publish(requester, request)), 1);
    comparator.finish();
}
