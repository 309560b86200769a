//! Tests the transport without an engine.

use super::*;
use rabbitkit_core::{Headers, QueueSpec, driver::Publication};
use std::{future::poll_fn, time::Duration};

/// A connected transport with one channel and one exclusive queue.
struct Fixture {
    transport: LapinTransport,
    events: VecDeque<Event>,
    channel: Generation,
    queue: String,
}

impl Fixture {
    async fn connect() -> Self {
        let config = Config::from_url(&std::env::var("AMQP_URL").unwrap()).unwrap();
        let mut fixture = Self {
            transport: LapinTransport::new(&config),
            events: VecDeque::new(),
            channel: Generation::default().advance(),
            queue: String::new(),
        };
        let connection = Generation::default();
        fixture.transport.execute(Command::Connect { connection, host_index: 0 });
        assert!(matches!(fixture.wait_for_event().await, Event::Connected { .. }));
        fixture.send_method(Method::OpenChannel).await;
        let spec = QueueSpec {
            name: "".into(),
            durable: false,
            exclusive: true,
            auto_delete: false,
            arguments: Headers::new(),
        };
        let response = fixture.send_method(Method::DeclareQueue(spec)).await;
        let MethodResponse::QueueDeclared { name, .. } = response else { panic!("{response:?}") };
        fixture.queue = name.into();
        fixture
    }

    async fn wait_for_event(&mut self) -> Event {
        let event = poll_fn(|cx| {
            self.transport.poll_events(cx, &mut self.events);
            self.events.pop_front().map_or(Poll::Pending, Poll::Ready)
        });
        tokio::time::timeout(Duration::from_secs(60), event).await.unwrap()
    }

    async fn send_method(&mut self, method: Method) -> MethodResponse {
        self.transport.execute(Command::SendMethod { channel: self.channel, method });
        match self.wait_for_event().await {
            Event::Responded { response, .. } => response,
            event => panic!("unexpected {event:?}"),
        }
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

    fn count_pending_writes(&self) -> usize {
        self.transport.session.as_ref().unwrap().channels[&self.channel].count_pending_writes()
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn publish_futures_are_retained_until_lapin_resolves_their_confirms() {
    let mut fixture = Fixture::connect().await;
    fixture.send_method(Method::ConfirmSelect).await;
    fixture.publish(100, 1);
    assert_eq!(fixture.count_pending_writes(), 100);
    while !matches!(fixture.wait_for_event().await, Event::Confirmed { tag: 100, .. }) {}
    // lapin reads this response after the confirms. The second poll follows its processing.
    for _ in 0..2 {
        fixture.send_method(Method::Qos(1)).await;
    }
    assert_eq!(fixture.count_pending_writes(), 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn deliveries_of_two_consumers_are_reported_in_tag_order() {
    let mut fixture = Fixture::connect().await;
    for _ in 0..2 {
        let queue = fixture.queue.as_str().into();
        let method = Method::Consume { queue, arguments: Headers::new(), auto_ack: false };
        fixture.send_method(method).await;
    }
    // Bodies of this size are not merged.
    fixture.publish(200, 20_000);
    for expected_tag in 1..=200 {
        let event = fixture.wait_for_event().await;
        assert!(matches!(event, Event::Delivered { tag, .. } if tag == expected_tag), "{event:?}");
    }
}
