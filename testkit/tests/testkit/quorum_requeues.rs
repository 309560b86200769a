//! Requeues on quorum queues, and the other differences between RabbitMQ 4.2 and 4.3.

use crate::node::Client;
use rabbitkit_core::{
    BindingSpec, Destination, Headers, Message, Properties, QueueSpec,
    driver::{Command, Event, Method, MethodResponse, Publication, SettleMethod},
};
use rabbitkit_testkit::{
    RabbitMqVersion::{self, V4_2, V4_3},
    node::Model,
};
use std::time::Duration;

const QUEUE: &str = "q";

/// A node with one queue and one client.
struct Fixture {
    node: Model,
    client: Client,
}

impl Fixture {
    fn new(version: RabbitMqVersion, arguments: Headers, message_count: u32) -> Self {
        let mut node = Model::with_version(version);
        let client = Client::connect(&mut node);
        client.declare(&mut node, QUEUE, arguments);
        let mut fixture = Self { node, client };
        for number in 1..=message_count {
            fixture.publish(&number.to_string(), None);
        }
        fixture
    }

    fn publish(&mut self, body: &str, priority: Option<u8>) {
        let mut properties = Properties::default();
        properties.priority = priority;
        let message = Publication {
            exchange: "".into(),
            routing_key: QUEUE.into(),
            properties: properties.encode().unwrap(),
            body: body.to_owned().into(),
            mandatory: true,
        };
        self.node.inject_message(message).unwrap();
    }

    fn send_method(&mut self, method: Method) -> Vec<Event> {
        self.client.send_method(&mut self.node, method)
    }

    fn consume(&mut self, prefetch: u16, arguments: Headers) -> Vec<Event> {
        self.send_method(Method::Qos(prefetch));
        self.send_method(Method::Consume { queue: QUEUE.into(), arguments, auto_ack: false })
    }

    /// Settles `tag`, and leaves the resulting events in flight.
    fn settle(&mut self, tag: u64, settle_method: SettleMethod) {
        let Client { client_id, channel } = self.client;
        self.node.execute(client_id, Command::Settle { channel, tag, method: settle_method });
    }

    fn advance_to(&mut self, seconds: u64) -> Vec<Event> {
        self.node.advance_to(Duration::from_secs(seconds));
        self.client.take_events(&mut self.node)
    }

    fn get_ready_bodies(&self) -> Vec<String> {
        let messages = self.node.messages(QUEUE).unwrap();
        messages.iter().map(|message| String::from_utf8(message.body().to_vec()).unwrap()).collect()
    }

    /// Returns `x-acquired-count` and `x-delivery-count` of the first ready message.
    fn get_head_counts(&self) -> [Option<i64>; 2] {
        let head: &Message = &self.node.messages(QUEUE).unwrap()[0];
        ["x-acquired-count", "x-delivery-count"].map(|name| head.header(name)?.as_i64())
    }

    fn get_and_settle(&mut self, settle_method: SettleMethod) {
        match self.send_method(Method::Get(QUEUE.into()))[..] {
            [Event::Responded { response: MethodResponse::GetOk(Some((tag, _))), .. }] => {
                self.settle(tag, settle_method)
            }
            ref events => panic!("expected basic.get-ok, got {events:?}"),
        }
    }
}

fn create_quorum_arguments() -> Headers {
    Headers::new().with("x-queue-type", "quorum")
}

fn is_channel_closed(events: &[Event]) -> bool {
    matches!(events, [Event::ChannelClosed { cause, .. }] if cause.code == 406)
}

#[test]
fn delivery_in_flight_at_cancel_is_requeued_ahead_of_unacked() {
    for (version, expected_counts) in [(V4_2, [None, Some(1)]), (V4_3, [Some(1), None])] {
        let mut fixture = Fixture::new(version, create_quorum_arguments(), 5);
        fixture.consume(3, Headers::new());
        fixture.settle(1, SettleMethod::Ack);
        assert!(matches!(fixture.send_method(Method::CancelOldest)[..], [Event::Responded { .. }]));
        assert_eq!(fixture.get_head_counts(), expected_counts);
        fixture.send_method(Method::CloseChannel);
        assert_eq!(fixture.get_ready_bodies(), ["4", "2", "3", "5"]);
    }
}

#[test]
fn delivery_recalled_by_cancel_leaves_no_tag_gap() {
    let mut fixture = Fixture::new(V4_2, create_quorum_arguments(), 5);
    fixture.consume(1, Headers::new());
    fixture.consume(1, Headers::new());
    fixture.settle(1, SettleMethod::Ack);
    fixture.settle(2, SettleMethod::Ack);
    let events = fixture.send_method(Method::CancelOldest);
    assert!(
        matches!(&events[0], Event::Delivered { tag: 3, message, .. } if message.body() == "4")
    );
    fixture.settle(3, SettleMethod::Ack);
    let events = fixture.advance_to(0);
    assert!(
        matches!(&events[0], Event::Delivered { tag: 4, message, .. } if message.body() == "3")
    );
}

#[test]
fn on_4_2_consumer_timeout_is_detected_at_check_interval() {
    let mut fixture = Fixture::new(V4_2, create_quorum_arguments(), 1);
    fixture.node.set_consumer_timeout(Duration::from_secs(10));
    fixture.node.set_consumer_timeout_check_interval(Duration::from_secs(4));
    fixture.consume(1, Headers::new());
    assert!(fixture.advance_to(11).is_empty());
    assert!(is_channel_closed(&fixture.advance_to(12)));
}

#[test]
fn on_4_3_reject_counts_toward_delivery_limit_and_nack_does_not() {
    let mut fixture = Fixture::new(V4_3, create_quorum_arguments().with("x-delivery-limit", 1), 1);
    for _ in 0..3 {
        fixture.get_and_settle(SettleMethod::NackRequeue);
    }
    assert_eq!(fixture.get_head_counts(), [Some(3), None]);
    fixture.get_and_settle(SettleMethod::RejectRequeue);
    assert_eq!(fixture.get_head_counts(), [Some(4), Some(1)]);
    fixture.send_method(Method::Get(QUEUE.into()));
    fixture.send_method(Method::CloseChannel);
    assert!(fixture.get_ready_bodies().is_empty());
}

#[test]
fn only_4_3_requeues_to_front_without_delivery_limit() {
    for (version, expected) in [(V4_2, ["2", "1"]), (V4_3, ["1", "2"])] {
        let arguments = create_quorum_arguments().with("x-delivery-limit", -1);
        let mut fixture = Fixture::new(version, arguments, 2);
        fixture.get_and_settle(SettleMethod::RejectRequeue);
        assert_eq!(fixture.get_ready_bodies(), expected);
    }
}

#[test]
fn on_4_3_consumer_timeout_cancels_and_requeues_only_overdue_deliveries() {
    let mut fixture = Fixture::new(V4_3, create_quorum_arguments(), 1);
    fixture.consume(5, Headers::new().with("x-consumer-timeout", 10_000));
    fixture.advance_to(5);
    fixture.publish("2", None);
    assert_eq!(fixture.advance_to(9).len(), 1);
    assert!(matches!(fixture.advance_to(10)[..], [Event::Cancelled { .. }]));
    assert_eq!(fixture.get_ready_bodies(), ["1"]);
    assert_eq!(fixture.get_head_counts(), [Some(1), None]);

    // The late ack is valid, does not remove the message, and resumes the consumer.
    fixture.settle(1, SettleMethod::Ack);
    assert!(matches!(fixture.advance_to(10)[..], [Event::Delivered { tag: 3, .. }]));

    fixture.send_method(Method::CancelOldest);
    assert!(is_channel_closed(&fixture.advance_to(15)));
    assert_eq!(fixture.get_ready_bodies(), ["2", "1"]);
}

#[test]
fn on_4_3_standby_replaces_timed_out_consumer() {
    let arguments = create_quorum_arguments()
        .with("x-single-active-consumer", true)
        .with("x-consumer-timeout", 1000);
    let mut fixture = Fixture::new(V4_3, arguments, 1);
    fixture.consume(1, Headers::new());
    let standby = Client::connect(&mut fixture.node);
    standby.consume(&mut fixture.node, QUEUE);
    fixture.advance_to(1);
    assert!(matches!(standby.take_events(&mut fixture.node)[..], [Event::Delivered { .. }]));
}

#[test]
fn on_4_3_classic_queue_has_no_consumer_timeout() {
    let mut fixture = Fixture::new(V4_3, Headers::new(), 1);
    fixture.consume(1, Headers::new());
    assert!(fixture.advance_to(7200).is_empty());
}

#[test]
fn only_4_3_rejects_unsupported_declarations() {
    let declare = |name: &str, durable, arguments| {
        let name = name.into();
        Method::DeclareQueue(QueueSpec {
            name,
            durable,
            exclusive: false,
            auto_delete: false,
            arguments,
        })
    };
    let add_timeout = |arguments: Headers| arguments.with("x-consumer-timeout", 1000);
    let binding = BindingSpec {
        source: "amq.topic".into(),
        destination: Destination::Queue(QUEUE.into()),
        routing_key: "#.a.#.b.#".into(),
        arguments: Headers::new(),
    };
    for (method, code, text) in [
        (declare("classic", true, add_timeout(Headers::new())), 406, "invalid arg"),
        (declare(QUEUE, true, add_timeout(create_quorum_arguments())), 406, "inequivalent arg"),
        (declare("transient", false, Headers::new()), 541, "transient_nonexcl_queues"),
        (Method::Bind(binding), 406, "wildcards"),
    ] {
        let events = Fixture::new(V4_2, create_quorum_arguments(), 0).send_method(method.clone());
        assert!(matches!(events[..], [Event::Responded { .. }]), "{events:?}");
        let mut fixture = Fixture::new(V4_3, create_quorum_arguments(), 0);
        fixture.send_method(method);
        let error = fixture.node.errors().next().unwrap();
        assert!(error.code == code && error.text.contains(text), "{error}");
    }
}

#[test]
fn on_4_3_priorities_are_strict_from_0_to_31_and_default_to_4() {
    let mut fixture = Fixture::new(V4_3, create_quorum_arguments(), 0);
    for priority in [Some(3), Some(4), None, Some(5), Some(31), Some(200), Some(30)] {
        fixture.publish(&priority.map_or("none".into(), |value| value.to_string()), priority);
    }
    assert_eq!(fixture.get_ready_bodies(), ["31", "200", "30", "5", "4", "none", "3"]);
}

#[test]
fn on_4_3_delayed_retry_grows_linearly_up_to_maximum() {
    let arguments = create_quorum_arguments()
        .with("x-delayed-retry-type", "failed")
        .with("x-delayed-retry-min", 2000)
        .with("x-delayed-retry-max", 5000);
    let mut fixture = Fixture::new(V4_3, arguments, 1);
    fixture.get_and_settle(SettleMethod::NackRequeue);
    for due_second in [2, 6, 11] {
        fixture.get_and_settle(SettleMethod::RejectRequeue);
        fixture.advance_to(due_second - 1);
        assert!(fixture.get_ready_bodies().is_empty());
        fixture.advance_to(due_second);
        assert_eq!(fixture.get_ready_bodies(), ["1"]);
    }
}

#[test]
fn only_4_3_purges_pending_dead_letters() {
    for (version, expected_count) in [(V4_2, 1), (V4_3, 0)] {
        let arguments = create_quorum_arguments()
            .with("x-dead-letter-exchange", "missing")
            .with("x-dead-letter-strategy", "at-least-once")
            .with("x-overflow", "reject-publish");
        let mut fixture = Fixture::new(version, arguments, 1);
        fixture.get_and_settle(SettleMethod::Reject);
        fixture.send_method(Method::PurgeQueue(QUEUE.into()));
        assert_eq!(fixture.node.queue(QUEUE).unwrap().pending_dead_letters, expected_count);
    }
}
