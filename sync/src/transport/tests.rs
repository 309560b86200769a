//! Tests the transport without an engine.

use super::*;
use crate::runtime::{current_thread_waker, park_until};
use rabbitkit_core::{
    Headers, QueueSpec,
    driver::{Publication, SettleMethod},
};
use std::{task::Waker, thread, time::Instant};

/// Returns a transport whose owner is another thread.
fn create_foreign_transport() -> AmiquipTransport {
    let mut transport = AmiquipTransport::new(&Config::default());
    transport.owner = thread::spawn(OwnerThread::current).join().unwrap();
    transport
}

#[test]
#[should_panic(expected = "outside its owner thread")]
fn execute_panics_outside_the_owner_thread() {
    create_foreign_transport().execute(Command::Abort);
}

#[test]
#[should_panic(expected = "outside its owner thread")]
fn poll_events_panics_outside_the_owner_thread() {
    let mut cx = Context::from_waker(Waker::noop());
    create_foreign_transport().poll_events(&mut cx, &mut VecDeque::new());
}

/// A connected transport with one channel and one exclusive queue.
struct Fixture {
    transport: AmiquipTransport,
    events: VecDeque<Event>,
    channel: Generation,
    queue: String,
}

impl Fixture {
    fn connect() -> Self {
        let config = Config::from_url(&std::env::var("AMQP_URL").unwrap()).unwrap();
        let mut fixture = Self {
            transport: AmiquipTransport::new(&config),
            events: VecDeque::new(),
            channel: Generation::default().advance(),
            queue: String::new(),
        };
        let connection = Generation::default();
        fixture.transport.execute(Command::Connect { connection, host_index: 0 });
        assert!(matches!(fixture.wait_for_event(), Event::Connected { .. }));
        fixture.send_method(Method::OpenChannel);
        let response = fixture.send_method(Method::DeclareQueue(QueueSpec {
            name: "".into(),
            durable: false,
            exclusive: true,
            auto_delete: false,
            arguments: Headers::new(),
        }));
        let MethodResponse::QueueDeclared { name, .. } = response else { panic!("{response:?}") };
        fixture.queue = name.into();
        fixture
    }

    fn wait_for_event(&mut self) -> Event {
        let deadline = Instant::now() + Duration::from_secs(60);
        let waker = current_thread_waker();
        loop {
            self.transport.poll_events(&mut Context::from_waker(&waker), &mut self.events);
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            assert!(Instant::now() < deadline, "no event within 60 s");
            park_until(Some(deadline));
        }
    }

    fn send_method(&mut self, method: Method) -> MethodResponse {
        self.transport.execute(Command::SendMethod { channel: self.channel, method });
        match self.wait_for_event() {
            Event::Responded { response, .. } => response,
            event => panic!("unexpected {event:?}"),
        }
    }

    fn consume(&mut self) {
        let queue = self.queue.as_str().into();
        self.send_method(Method::Consume { queue, arguments: Headers::new(), auto_ack: false });
    }

    fn publish(&mut self, count: usize, body_size: usize) {
        let message = Publication {
            exchange: "".into(),
            routing_key: self.queue.as_str().into(),
            properties: vec![0, 0].into(),
            body: vec![7; body_size].into(),
            mandatory: false,
        };
        let messages = vec![message; count];
        self.transport.execute(Command::Publish { channel: self.channel, messages });
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn discarded_delivery_is_redelivered_after_a_nack() {
    const BODY_SIZE: usize = 1 << 20;
    let mut fixture = Fixture::connect();
    let channel = fixture.channel;
    let limit_bytes = |max_bytes| Command::LimitBytes { channel, max_bytes, min_messages: 0 };
    fixture.consume();
    fixture.transport.execute(limit_bytes(0));
    fixture.publish(1, BODY_SIZE);
    let event = fixture.wait_for_event();
    assert!(matches!(event, Event::Discarded { tag: 1, body_size: BODY_SIZE, .. }), "{event:?}");

    fixture.transport.execute(limit_bytes(BODY_SIZE));
    // The second nack shows that a settlement releases its bytes.
    for tag in [1, 2] {
        let method = SettleMethod::NackRequeue;
        fixture.transport.execute(Command::Settle { channel, tag, method });
        let event = fixture.wait_for_event();
        let Event::Delivered { message, .. } = event else { panic!("{event:?}") };
        assert!(message.redelivered() && message.body().len() == BODY_SIZE);
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn deliveries_of_two_consumers_are_reported_in_tag_order() {
    let mut fixture = Fixture::connect();
    fixture.consume();
    fixture.consume();
    fixture.publish(500, 1);
    for expected_tag in 1..=500 {
        let event = fixture.wait_for_event();
        assert!(matches!(event, Event::Delivered { tag, .. } if tag == expected_tag), "{event:?}");
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn multiple_ack_does_not_cover_a_reject_that_amiquip_cannot_send() {
    let mut fixture = Fixture::connect();
    let channel = fixture.channel;
    fixture.consume();
    fixture.publish(2, 1);
    fixture.wait_for_event();
    fixture.wait_for_event();
    let deliveries = &mut fixture
        .transport
        .session
        .as_mut()
        .unwrap()
        .channels
        .get_mut(&channel)
        .unwrap()
        .deliveries;
    deliveries.remove_settled(1, SettleMethod::Ack).unwrap();

    for (tag, method) in [(1, SettleMethod::RejectRequeue), (2, SettleMethod::AckMultiple)] {
        fixture.transport.execute(Command::Settle { channel, tag, method });
    }
    let event = fixture.wait_for_event();
    let Event::Disconnected { cause, .. } = event else { panic!("{event:?}") };
    assert!(cause.to_string().contains("expected RejectRequeue of delivery tag 1"), "{cause}");
}
