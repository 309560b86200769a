//! Model behaviour that the differential test cannot cover in a minute or on a shared broker.

use rabbitkit_core::{
    AmqpError, BindingSpec, Destination, Headers, Properties, QueueSpec,
    driver::{Command, Event, Generation, Method, Publication, SettleMethod},
};
use rabbitkit_testkit::node::{ClientId, Model, PublishFault, PublishOutcome};
use std::{collections::VecDeque, time::Duration};

/// A connection with one channel in confirm mode.
#[derive(Clone, Copy)]
pub struct Client {
    pub client_id: ClientId,
    pub channel: Generation,
}

impl Client {
    pub fn connect(node: &mut Model) -> Self {
        let mut generations = Generation::default();
        let client_id = node.add_client();
        let connection = generations.advance();
        node.execute(client_id, Command::Connect { connection, host_index: 0 });
        let client = Self { client_id, channel: generations.advance() };
        client.send_method(node, Method::OpenChannel);
        client.send_method(node, Method::ConfirmSelect);
        client
    }

    pub fn take_events(self, node: &mut Model) -> Vec<Event> {
        let mut events = VecDeque::new();
        node.take_events(self.client_id, &mut events);
        events.into()
    }

    pub fn send_method(self, node: &mut Model, method: Method) -> Vec<Event> {
        node.execute(self.client_id, Command::SendMethod { channel: self.channel, method });
        self.take_events(node)
    }

    pub fn declare(self, node: &mut Model, name: &str, arguments: Headers) -> Vec<Event> {
        let name = name.into();
        let spec =
            QueueSpec { name, durable: true, exclusive: false, auto_delete: false, arguments };
        self.send_method(node, Method::DeclareQueue(spec))
    }

    pub fn consume(self, node: &mut Model, queue: &str) -> Vec<Event> {
        self.send_method(
            node,
            Method::Consume { queue: queue.into(), arguments: Headers::new(), auto_ack: false },
        )
    }

    pub fn publish(self, node: &mut Model, message: Publication) {
        node.execute(
            self.client_id,
            Command::Publish { channel: self.channel, messages: vec![message] },
        );
    }

    pub fn ack(self, node: &mut Model, tag: u64) -> Vec<Event> {
        node.execute(
            self.client_id,
            Command::Settle { channel: self.channel, tag, method: SettleMethod::Ack },
        );
        self.take_events(node)
    }
}

fn create_message(exchange: &str, key: &str) -> Publication {
    Publication {
        exchange: exchange.into(),
        routing_key: key.into(),
        properties: Properties::default().encode().unwrap(),
        body: "body".into(),
        mandatory: true,
    }
}

fn create_node_with_queue() -> (Model, Client) {
    let mut node = Model::new();
    let client = Client::connect(&mut node);
    client.declare(&mut node, "q", Headers::new());
    (node, client)
}

fn get_ready_count(node: &Model, queue: &str) -> usize {
    node.queue(queue).unwrap().ready
}

fn expect_channel_error(events: &[Event]) -> &AmqpError {
    match events {
        [Event::ChannelClosed { cause, .. }] => cause,
        actual => panic!("expected a closed channel, got {actual:?}"),
    }
}

#[test]
fn topic_patterns_match_by_whole_words() {
    let table: [(&str, &[&str], &[&str]); 11] = [
        ("", &[""], &["."]),
        ("#", &["", "a", "a.b"], &[]),
        ("#.#", &["", "a", "a.b"], &[]),
        ("*", &["a"], &["", "."]),
        ("*.*", &[".", "a.", ".a"], &["a"]),
        ("a.*", &["a.", "a.b"], &["a", "a..b"]),
        ("a.#", &["a", "a.", "a..b"], &["ab"]),
        ("a.#.b", &["a.b", "a..b", "a.x.y.b", "a.b.b"], &["a", "a.b.x"]),
        ("a.*.b", &["a..b"], &["a.b"]),
        ("#.*", &["a", ".", "a.b"], &[""]),
        ("a*", &["a*"], &["a", "ab"]),
    ];
    for (pattern, matching, non_matching) in table {
        let (mut node, client) = create_node_with_queue();
        let binding = BindingSpec {
            source: "amq.topic".into(),
            destination: Destination::Queue("q".into()),
            routing_key: pattern.into(),
            arguments: Headers::new(),
        };
        client.send_method(&mut node, Method::Bind(binding));
        for key in matching.iter().chain(non_matching) {
            let is_routed = node.inject_message(create_message("amq.topic", key))
                == Ok(PublishOutcome::Enqueued);
            assert_eq!(is_routed, matching.contains(key), "{pattern:?} against {key:?}");
        }
    }
}

#[test]
fn unmodelled_argument_is_rejected_by_name() {
    let (mut node, client) = create_node_with_queue();
    let events = client.declare(&mut node, "q", Headers::new().with("x-delayed-retry-type", "all"));
    assert!(
        expect_channel_error(&events)
            .text
            .contains("does not model the argument 'x-delayed-retry-type'")
    );
}

#[test]
fn duplicate_ack_closes_channel_and_requeues_unacked() {
    let (mut node, client) = create_node_with_queue();
    node.inject_message(create_message("", "q")).unwrap();
    node.inject_message(create_message("", "q")).unwrap();
    client.consume(&mut node, "q");
    assert!(client.ack(&mut node, 1).is_empty());
    assert_eq!(
        expect_channel_error(&client.ack(&mut node, 1)).code,
        AmqpError::PRECONDITION_FAILED
    );
    assert!(matches!(&node.messages("q").unwrap()[..], [message] if message.redelivered()));
}

#[test]
fn at_least_once_dead_letter_is_retained_until_target_exists() {
    for (strategy, expected_count) in [("at-least-once", 1), ("at-most-once", 0)] {
        let (mut node, client) = create_node_with_queue();
        let arguments = Headers::new()
            .with("x-queue-type", "quorum")
            .with("x-message-ttl", 1000)
            .with("x-overflow", "reject-publish")
            .with("x-dead-letter-strategy", strategy)
            .with("x-dead-letter-exchange", "")
            .with("x-dead-letter-routing-key", "later");
        client.declare(&mut node, "delay", arguments);
        node.inject_message(create_message("", "delay")).unwrap();
        assert_eq!(node.next_timer(), Some(Duration::from_secs(1)));
        node.advance_to(Duration::from_secs(3600));
        assert_eq!(node.queue("delay").unwrap().pending_dead_letters, expected_count);
        client.declare(&mut node, "later", Headers::new());
        node.advance_to(Duration::from_secs(3600 + 180));
        assert_eq!((get_ready_count(&node, "later"), node.next_timer()), (expected_count, None));
    }
}

#[test]
fn default_consumer_timeout_closes_channel() {
    let (mut node, client) = create_node_with_queue();
    node.inject_message(create_message("", "q")).unwrap();
    client.consume(&mut node, "q");
    node.advance_to(Duration::from_secs(30 * 60));
    assert!(client.take_events(&mut node).is_empty());
    node.advance_to(Duration::from_secs(31 * 60));
    assert!(expect_channel_error(&client.take_events(&mut node)).text.contains("timed out"));
    assert_eq!(get_ready_count(&node, "q"), 1);
}

#[test]
fn alarm_blocks_only_publishing_connections_and_loses_no_command() {
    let (mut node, publisher) = create_node_with_queue();
    let consumer = Client::connect(&mut node);
    node.set_alarm(true);
    assert!(publisher.take_events(&mut node).is_empty());
    publisher.publish(&mut node, create_message("", "q"));
    assert!(matches!(
        publisher.send_method(&mut node, Method::Qos(1))[..],
        [Event::Blocked { .. }]
    ));
    assert!(matches!(consumer.consume(&mut node, "q")[..], [Event::Responded { .. }]));
    node.set_alarm(false);
    assert!(matches!(
        publisher.take_events(&mut node)[..],
        [Event::Unblocked { .. }, Event::Confirmed { is_ack: true, .. }, Event::Responded { .. }]
    ));
    assert!(matches!(consumer.take_events(&mut node)[..], [Event::Delivered { .. }]));
}

#[test]
fn multiple_confirm_never_covers_lost_confirm() {
    let (mut node, client) = create_node_with_queue();
    for number in 1..=5 {
        if number == 3 {
            node.inject_publish_fault(Some("q"), PublishFault::LoseConfirm);
        }
        client.publish(&mut node, create_message("", "q"));
    }
    let confirms = client.take_events(&mut node).into_iter().map(|event| match event {
        Event::Confirmed { tag, multiple, .. } => (tag, multiple),
        actual => panic!("unexpected {actual:?}"),
    });
    assert_eq!(confirms.collect::<Vec<_>>(), [(2, true), (4, false), (5, false)]);
    assert_eq!(get_ready_count(&node, "q"), 5);
}

#[test]
fn silent_connection_requeues_deliveries_after_heartbeat_timeout() {
    let (mut node, client) = create_node_with_queue();
    node.inject_message(create_message("", "q")).unwrap();
    client.consume(&mut node, "q");
    node.silence_connection(client.client_id);
    client.ack(&mut node, 1);
    node.execute(client.client_id, Command::Abort);
    assert_eq!(get_ready_count(&node, "q"), 0);
    node.advance_to(Duration::from_secs(60));
    assert_eq!(get_ready_count(&node, "q"), 1);
}

#[test]
fn direct_reply_reaches_requester_and_is_never_returned() {
    let (mut node, server) = create_node_with_queue();
    let requester = Client::connect(&mut node);
    let queue = "amq.rabbitmq.reply-to";
    let consume =
        Method::Consume { queue: queue.into(), arguments: Headers::new(), auto_ack: true };
    requester.send_method(&mut node, consume);
    let mut properties = Properties::default();
    properties.reply_to = Some(queue.into());
    let request =
        Publication { properties: properties.encode().unwrap(), ..create_message("", "q") };
    requester.publish(&mut node, request);
    let address = node.messages("q").unwrap()[0].properties().reply_to.clone().unwrap().to_string();

    server.publish(&mut node, create_message("", &address));
    assert!(matches!(requester.take_events(&mut node)[..], [_, Event::Delivered { .. }]));
    node.reset_connection(requester.client_id);
    server.publish(&mut node, create_message("", &address));
    assert!(matches!(
        server.take_events(&mut node)[..],
        [Event::Confirmed { tag: 2, is_ack: true, .. }]
    ));
}
