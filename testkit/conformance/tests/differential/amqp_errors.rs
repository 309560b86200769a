//! AMQP errors: the reply code and reply text of each method that RabbitMQ rejects.

use crate::{
    builders::{
        create_bind_method, create_consume_method, create_exchange_spec, create_publication,
        create_queue_spec,
    },
    comparator::Comparator,
};
use rabbitkit_core::{
    Destination, ExchangeKind, ExchangeSpec, FieldValue, Headers, Properties, QueueSpec,
    driver::{Event, Method},
};

/// Invokes each method on a new channel, and returns how many the broker rejected.
fn count_rejected(comparator: &mut Comparator, methods: impl IntoIterator<Item = Method>) -> usize {
    let is_rejected = |method: &Method| {
        let channel = comparator.open_channel(0);
        match comparator.invoke_method(channel, method.clone())[..] {
            [Event::Disconnected { .. }] => comparator.connect(0),
            [Event::ChannelClosed { .. }] => {}
            _ => return false,
        }
        true
    };
    methods.into_iter().filter(is_rejected).count()
}

fn create_table(name: &str, value: impl Into<FieldValue>) -> Headers {
    Headers::new().with(name, value)
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_queue_redeclaration_errors_match() {
    for (queue_type, other_type) in [("classic", "quorum"), ("quorum", "classic")] {
        let mut comparator = Comparator::new(queue_type);
        let name = "q";
        let long_name = "long".repeat(60);
        let create_ttl_table = || create_table("x-message-ttl", 1000_i64);
        let accepted = [
            create_queue_spec(name, queue_type, create_ttl_table()),
            create_queue_spec(name, queue_type, create_table("x-message-ttl", 1000_i16)),
            create_queue_spec(
                name,
                queue_type,
                create_ttl_table().with("x-consumer-timeout", 60_000),
            ),
            create_queue_spec(&long_name, queue_type, create_ttl_table()),
        ];
        assert_eq!(count_rejected(&mut comparator, accepted.map(Method::DeclareQueue)), 0);
        let conflicts = [
            create_queue_spec(name, queue_type, Headers::new()),
            create_queue_spec(name, queue_type, create_table("x-message-ttl", 2000)),
            create_queue_spec(name, queue_type, create_ttl_table().with("x-max-length", 5_i64)),
            create_queue_spec(
                name,
                queue_type,
                create_ttl_table().with("x-dead-letter-exchange", ""),
            ),
            create_queue_spec(
                name,
                queue_type,
                create_ttl_table().with("x-single-active-consumer", true),
            ),
            create_queue_spec(
                name,
                queue_type,
                create_table("x-overflow", "reject-publish").with("x-expires", 9000_i64),
            ),
            create_queue_spec(name, other_type, create_ttl_table()),
            create_queue_spec(&long_name, queue_type, Headers::new()),
            QueueSpec { durable: false, ..create_queue_spec(name, queue_type, create_ttl_table()) },
            QueueSpec {
                auto_delete: true,
                ..create_queue_spec(name, queue_type, create_ttl_table())
            },
            QueueSpec {
                exclusive: true,
                ..create_queue_spec(name, queue_type, create_ttl_table())
            },
        ];
        assert_eq!(count_rejected(&mut comparator, conflicts.map(Method::DeclareQueue)), 11);
        let type_dependent = [
            QueueSpec {
                arguments: create_ttl_table(),
                ..create_queue_spec(name, queue_type, create_ttl_table())
            },
            create_queue_spec(name, queue_type, create_ttl_table().with("x-delivery-limit", 3_i64)),
            create_queue_spec(name, queue_type, create_ttl_table().with("x-max-priority", 3_i64)),
        ];
        count_rejected(&mut comparator, type_dependent.map(Method::DeclareQueue));
        comparator.finish();
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_invalid_queue_errors_match() {
    let mut comparator = Comparator::new("invalid queues");
    let name = "q";
    let create_plain_spec = |queue_type| create_queue_spec(name, queue_type, Headers::new());
    let invalid = [
        create_queue_spec("amq.mine", "classic", Headers::new()),
        create_queue_spec(name, "classic", create_table("x-message-ttl", -1)),
        create_queue_spec(name, "classic", create_table("x-message-ttl", "1")),
        create_queue_spec(name, "classic", create_table("x-message-ttl", 315_360_000_001_i64)),
        create_queue_spec(name, "classic", create_table("x-expires", 0)),
        create_queue_spec(name, "classic", create_table("x-max-length", -1)),
        create_queue_spec(name, "classic", create_table("x-max-priority", 256)),
        create_queue_spec(name, "classic", create_table("x-overflow", "spill")),
        create_queue_spec(name, "classic", create_table("x-single-active-consumer", "yes")),
        create_queue_spec(name, "classic", create_table("x-dead-letter-routing-key", "k")),
        create_queue_spec(name, "classic", create_table("x-delivery-limit", 3)),
        create_queue_spec(name, "classic", create_table("x-dead-letter-strategy", "at-least-once")),
        create_queue_spec(name, "quorum", create_table("x-dead-letter-strategy", "twice")),
        create_queue_spec(name, "quorum", create_table("x-max-priority", 3)),
        create_queue_spec(name, "stream", create_table("x-message-ttl", 1000)),
        create_queue_spec(name, "stream", create_table("x-dead-letter-exchange", "")),
        create_queue_spec("", "quorum", Headers::new()),
        QueueSpec { durable: false, ..create_plain_spec("quorum") },
        QueueSpec { auto_delete: true, ..create_plain_spec("quorum") },
        QueueSpec { exclusive: true, ..create_plain_spec("quorum") },
    ];
    assert_eq!(count_rejected(&mut comparator, invalid.map(Method::DeclareQueue)), 20);
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_exchange_and_binding_errors_match() {
    let mut comparator = Comparator::new("exchanges");
    let exchange_name = "x";
    let queue_name = "q";
    let missing = "missing";
    let create_matching_spec = || create_exchange_spec(exchange_name, ExchangeKind::Headers);
    let to_queue = |name: &str| Destination::Queue(name.into());
    let accepted = [
        Method::DeclareExchange(create_matching_spec()),
        Method::DeclareExchange(create_matching_spec()),
        Method::DeclareExchange(create_exchange_spec("amq.topic", ExchangeKind::Topic)),
        Method::DeclareQueue(create_queue_spec(queue_name, "classic", Headers::new())),
        Method::DeleteExchange(missing.into()),
        Method::DeleteQueue(missing.into()),
    ];
    assert_eq!(count_rejected(&mut comparator, accepted), 0);
    let methods = [
        Method::DeclareExchange(create_exchange_spec(exchange_name, ExchangeKind::Topic)),
        Method::DeclareExchange(ExchangeSpec { durable: false, ..create_matching_spec() }),
        Method::DeclareExchange(ExchangeSpec { auto_delete: true, ..create_matching_spec() }),
        Method::DeclareExchange(ExchangeSpec { internal: true, ..create_matching_spec() }),
        Method::DeclareExchange(ExchangeSpec {
            arguments: create_table("alternate-exchange", "a"),
            ..create_matching_spec()
        }),
        Method::DeclareExchange(create_exchange_spec("amq.mine", ExchangeKind::Topic)),
        Method::DeclareExchange(create_exchange_spec("", ExchangeKind::Direct)),
        Method::DeclareExchangePassive(missing.into()),
        Method::DeclareQueuePassive(missing.into()),
        Method::PurgeQueue(missing.into()),
        Method::Get(missing.into()),
        create_consume_method(missing, Headers::new()),
        create_bind_method("", to_queue(queue_name), "k", Headers::new()),
        create_bind_method(missing, to_queue(queue_name), "k", Headers::new()),
        create_bind_method(exchange_name, to_queue(missing), "k", Headers::new()),
        create_bind_method(
            exchange_name,
            Destination::Exchange(missing.into()),
            "k",
            Headers::new(),
        ),
        create_bind_method(
            exchange_name,
            to_queue(queue_name),
            "",
            create_table("x-match", "some"),
        ),
    ];
    assert_eq!(count_rejected(&mut comparator, methods), 17);
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_invalid_publish_errors_match() {
    let mut comparator = Comparator::new("publishes");
    let internal = "internal";
    let nowhere = "nowhere";
    let spec =
        ExchangeSpec { internal: true, ..create_exchange_spec(internal, ExchangeKind::Fanout) };
    assert_eq!(count_rejected(&mut comparator, [Method::DeclareExchange(spec)]), 0);
    let create_with_properties =
        |edit: fn(&mut Properties)| create_publication("", nowhere, "", edit);
    for invalid_message in [
        create_publication(nowhere, "", "", |_| {}),
        create_publication(internal, "", "", |_| {}),
        create_publication("", nowhere, &"x".repeat(16 * 1024 * 1024 + 1), |_| {}),
        create_with_properties(|properties| properties.expiration = Some("".into())),
        create_with_properties(|properties| properties.expiration = Some("-1".into())),
        create_with_properties(|properties| properties.expiration = Some("1.5".into())),
        create_with_properties(|properties| properties.expiration = Some("315360000001".into())),
        create_with_properties(|properties| properties.user_id = Some("someone".into())),
        create_with_properties(|properties| {
            properties.reply_to = Some("amq.rabbitmq.reply-to".into())
        }),
        create_with_properties(|properties| properties.headers = create_table("CC", "a")),
    ] {
        let channel = comparator.open_confirm_channel(0);
        assert!(matches!(
            comparator.publish(channel, invalid_message)[..],
            [Event::ChannelClosed { .. }]
        ));
    }
    comparator.finish();
}

#[test]
#[ignore = "needs RabbitMQ"]
fn differential_stream_and_exclusive_queue_errors_match() {
    let mut comparator = Comparator::new("streams and exclusive queues");
    let stream = "stream";
    let exclusive_name = "exclusive";
    let exclusive = QueueSpec {
        exclusive: true,
        ..create_queue_spec(exclusive_name, "classic", Headers::new())
    };
    let owner = comparator.open_channel(1);
    comparator.invoke_method(
        owner,
        Method::DeclareQueue(create_queue_spec(stream, "stream", Headers::new())),
    );
    comparator.invoke_method(owner, Method::DeclareQueue(exclusive.clone()));
    comparator.invoke_method(
        owner,
        Method::DeclareQueue(QueueSpec { durable: false, ..exclusive.clone() }),
    );
    let methods = [
        create_consume_method(stream, Headers::new()),
        Method::Get(stream.into()),
        Method::PurgeQueue(stream.into()),
        Method::DeclareQueue(exclusive),
        Method::DeclareQueuePassive(exclusive_name.into()),
        Method::DeleteQueue(exclusive_name.into()),
        create_consume_method(exclusive_name, Headers::new()),
        create_bind_method(
            "amq.direct",
            Destination::Queue(exclusive_name.into()),
            exclusive_name,
            Headers::new(),
        ),
        create_consume_method("amq.rabbitmq.reply-to", Headers::new()),
    ];
    assert_eq!(count_rejected(&mut comparator, methods), 9);
    comparator.finish();
}
