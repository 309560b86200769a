//! A direct AMQP connection for test setup and assertions.

use rabbitkit_core::{AmqpError, Config, Message};
use rabbitkit_sync::driver::{
    AmiquipTransport, Command, Event, Generation, Method, MethodResponse, SettleMethod, Transport,
    current_thread_waker, park_until,
};
use std::{
    collections::VecDeque,
    task::Context,
    time::{Duration, Instant},
};

/// A connection, separate from the service's, that inspects and modifies RabbitMQ's state.
pub struct AdminConnection {
    /// RabbitMQ's major version.
    pub major_version: u32,
    transport: AmiquipTransport,
    events: VecDeque<Event>,
    generation_counter: Generation,
    channel: Option<Generation>,
}

impl AdminConnection {
    /// Connects to `url`.
    pub fn connect(url: &str) -> Self {
        let transport = AmiquipTransport::new(&Config::from_url(url).unwrap());
        let mut admin = Self {
            major_version: 0,
            transport,
            events: VecDeque::new(),
            generation_counter: Generation::default(),
            channel: None,
        };
        let connection = admin.generation_counter.advance();
        let event = admin.execute(Command::Connect { connection, host_index: 0 });
        let Event::Connected { server, .. } = event else { panic!("cannot connect: {event:?}") };
        admin.major_version = server.version.major;
        admin
    }

    /// Sends `method` and blocks for its response. Reopens the channel after a channel error.
    pub fn invoke_method(&mut self, method: Method) -> Result<MethodResponse, AmqpError> {
        let channel = self.channel.unwrap_or_else(|| {
            let channel = self.generation_counter.advance();
            self.execute(Command::SendMethod { channel, method: Method::OpenChannel });
            *self.channel.insert(channel)
        });
        match self.execute(Command::SendMethod { channel, method }) {
            Event::Responded { response, .. } => Ok(response),
            Event::ChannelClosed { cause, .. } => {
                self.channel = None;
                Err(cause)
            }
            event => panic!("expected a method response, got {event:?}"),
        }
    }

    /// Returns the ready message count and the consumer count of `queue`, if it exists.
    pub fn get_queue_counts(&mut self, queue: &str) -> Option<(usize, usize)> {
        match self.invoke_method(Method::DeclareQueuePassive(queue.into())) {
            Ok(MethodResponse::QueueDeclared { message_count, consumer_count, .. }) => {
                Some((message_count as usize, consumer_count as usize))
            }
            _ => None,
        }
    }

    /// Removes and returns every ready message of `queue`.
    pub fn take_all(&mut self, queue: &str) -> Vec<Message> {
        let mut messages = Vec::new();
        while let MethodResponse::GetOk(Some((tag, message))) =
            self.invoke_method(Method::Get(queue.into())).unwrap()
        {
            let channel = self.channel.unwrap();
            self.transport.execute(Command::Settle { channel, tag, method: SettleMethod::Ack });
            messages.push(message);
        }
        messages
    }

    fn execute(&mut self, command: Command) -> Event {
        self.events.clear();
        self.transport.execute(command);
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            self.transport
                .poll_events(&mut Context::from_waker(&current_thread_waker()), &mut self.events);
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            assert!(Instant::now() < deadline, "no response from RabbitMQ within 60 s");
            park_until(Some(deadline));
        }
    }
}
