//! Sends each command to the model and to RabbitMQ, and fails at the first difference.

use crate::live_clients::LiveClients;
use rabbitkit_core::{
    AmqpError, ConnectionError, FieldValue, Message, Properties, SmolStr,
    driver::{Command, Event, Generation, Method, MethodResponse, Publication, SettleMethod},
};
use rabbitkit_testkit::node::{ClientId, Model};
use std::{
    collections::VecDeque,
    thread::sleep,
    time::{Duration, Instant},
};

const EVENT_TIMEOUT: Duration = Duration::from_secs(20);
/// Clients 0 and 1 run on both brokers. This third client reads queue depths from RabbitMQ only.
const PROBE_CLIENT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Channel {
    pub client: usize,
    pub id: Generation,
}

pub struct Comparator {
    title: String,
    model: Model,
    model_clients: [ClientId; 2],
    rabbitmq: LiveClients,
    generations: Generation,
    probe_channel: Generation,
    watched_queues: Vec<SmolStr>,
    history: Vec<String>,
}

impl Comparator {
    pub fn new(title: impl Into<String>) -> Self {
        let mut model = Model::new();
        let mut comparator = Self {
            title: title.into(),
            model_clients: [model.add_client(), model.add_client()],
            model,
            rabbitmq: LiveClients::new(3),
            generations: Generation::default(),
            probe_channel: Generation::default(),
            watched_queues: Vec::new(),
            history: Vec::new(),
        };
        comparator.connect(0);
        comparator.connect(1);
        let connection = comparator.generations.advance();
        comparator.execute_probe_command(Command::Connect { connection, host_index: 0 });
        comparator.probe_channel = comparator.generations.advance();
        comparator.execute_probe_command(Command::SendMethod {
            channel: comparator.probe_channel,
            method: Method::OpenChannel,
        });
        comparator
    }

    /// Compares the depth of `queue` after every subsequent command.
    pub fn watch_queue(&mut self, queue: &str) {
        self.watched_queues.push(queue.into());
    }

    /// Tells the model that RabbitMQ does not have `exchange_type`.
    pub fn remove_exchange_type(&mut self, exchange_type: &str) {
        self.model.remove_exchange_type(exchange_type);
    }

    pub fn has_exchange(&self, name: &str) -> bool {
        self.model.has_exchange(name)
    }

    pub fn connect(&mut self, client: usize) {
        let connection = self.generations.advance();
        self.execute(client, [Command::Connect { connection, host_index: 0 }]);
    }

    pub fn open_channel(&mut self, client: usize) -> Channel {
        let channel = Channel { client, id: self.generations.advance() };
        self.invoke_method(channel, Method::OpenChannel);
        channel
    }

    pub fn open_confirm_channel(&mut self, client: usize) -> Channel {
        let channel = self.open_channel(client);
        self.invoke_method(channel, Method::ConfirmSelect);
        channel
    }

    pub fn invoke_method(&mut self, channel: Channel, method: Method) -> Vec<Event> {
        self.execute(channel.client, [Command::SendMethod { channel: channel.id, method }])
    }

    pub fn publish(&mut self, channel: Channel, message: Publication) -> Vec<Event> {
        self.execute(
            channel.client,
            [Command::Publish { channel: channel.id, messages: vec![message] }],
        )
    }

    /// Settles `tag`. Settlement has no response, so a synchronous method follows as a barrier.
    pub fn settle(
        &mut self,
        channel: Channel,
        tag: u64,
        settle_method: SettleMethod,
    ) -> Vec<Event> {
        let mut events = self.execute(
            channel.client,
            [Command::Settle { channel: channel.id, tag, method: settle_method }],
        );
        if !events.iter().any(|event| matches!(event, Event::ChannelClosed { .. })) {
            events.extend(
                self.invoke_method(channel, Method::DeclareExchangePassive("amq.direct".into())),
            );
        }
        events
    }

    /// Advances the model's clock by `duration` and sleeps as long, so timers fire on both brokers.
    pub fn wait(&mut self, duration: Duration) -> Vec<Event> {
        self.history.push(format!("wait {duration:?}"));
        self.model.advance_to(self.model.now() + duration);
        sleep(duration);
        self.compare_events()
    }

    /// Executes `commands` on both brokers, asserts that the events match, and returns the events.
    pub fn execute(
        &mut self,
        client: usize,
        commands: impl IntoIterator<Item = Command>,
    ) -> Vec<Event> {
        for command in commands {
            self.send(client, command);
        }
        self.compare_events()
    }

    /// Executes a `command` that starts a timer. Compares only after `duration`, because an earlier
    /// comparison would race with the timer.
    pub fn execute_and_wait(
        &mut self,
        client: usize,
        command: Command,
        duration: Duration,
    ) -> Vec<Event> {
        self.send(client, command);
        self.wait(duration)
    }

    fn send(&mut self, client: usize, command: Command) {
        self.history.push(match &command {
            Command::Publish { messages, .. } if messages.len() == 1 => {
                let message = &messages[0];
                let properties = Properties::decode(&message.properties);
                let Publication { exchange, routing_key, body, .. } = message;
                let body = body.slice(..body.len().min(40));
                format!(
                    "publish {exchange:?} {routing_key:?} {body:?} {}",
                    format_properties(&properties)
                )
            }
            command => format!("{command:?}"),
        });
        self.model.execute(self.model_clients[client], command.clone());
        self.rabbitmq.execute(client, command);
    }

    /// Waits 30 ms to detect events that RabbitMQ sends and the model does not.
    pub fn finish(mut self) {
        self.wait(Duration::from_millis(30));
    }

    fn compare_events(&mut self) -> Vec<Event> {
        let mut all_events = Vec::new();
        for client in 0..PROBE_CLIENT {
            let mut expected = VecDeque::new();
            self.model.take_events(self.model_clients[client], &mut expected);
            let deadline = Instant::now() + EVENT_TIMEOUT;
            let mut actual = VecDeque::new();
            self.rabbitmq.poll_events(client, &mut actual);
            while actual.len() < expected.len() && Instant::now() < deadline {
                sleep(Duration::from_micros(100));
                self.rabbitmq.poll_events(client, &mut actual);
            }
            let model = format_events(&expected);
            let rabbitmq = format_events(&actual);
            if model != rabbitmq {
                let matching_count = model
                    .iter()
                    .zip(&rabbitmq)
                    .take_while(|(expected, actual)| expected == actual)
                    .count();
                let [model, rabbitmq] =
                    [model, rabbitmq].map(|events| events[matching_count..].join("\n          "));
                self.fail(&format!("model:    {model}\nRabbitMQ: {rabbitmq}"));
            }
            self.history.extend(model.iter().map(|event| format!("    {event}")));
            all_events.extend(expected);
        }
        for queue in self.watched_queues.clone() {
            self.compare_depth(queue);
        }
        all_events
    }

    /// Polls until the depth of `queue` matches the model, because RabbitMQ updates it
    /// asynchronously.
    fn compare_depth(&mut self, queue: SmolStr) {
        let Some(expected) = self.model.queue(&queue) else { return };
        let deadline = Instant::now() + EVENT_TIMEOUT;
        loop {
            let method = Method::DeclareQueuePassive(queue.clone());
            match self
                .execute_probe_command(Command::SendMethod { channel: self.probe_channel, method })
            {
                Event::Responded {
                    response: MethodResponse::QueueDeclared { message_count, .. },
                    ..
                } if message_count as usize == expected.ready => {
                    return;
                }
                Event::Responded { .. } if Instant::now() < deadline => {
                    sleep(Duration::from_millis(1))
                }
                other => self.fail(&format!("model: {queue} is {expected:?}\nRabbitMQ: {other:?}")),
            }
        }
    }

    fn execute_probe_command(&mut self, command: Command) -> Event {
        self.rabbitmq.execute(PROBE_CLIENT, command);
        let deadline = Instant::now() + EVENT_TIMEOUT;
        let mut events = VecDeque::new();
        loop {
            self.rabbitmq.poll_events(PROBE_CLIENT, &mut events);
            match events.pop_front() {
                Some(event) => return event,
                None if Instant::now() < deadline => sleep(Duration::from_micros(50)),
                None => self.fail(&format!("no probe response within {EVENT_TIMEOUT:?}")),
            }
        }
    }

    fn fail(&self, difference: &str) -> ! {
        panic!(
            "{}\n\n{}: the model and RabbitMQ differ\n{difference}",
            self.history.join("\n"),
            self.title
        )
    }
}

/// Formats and sorts `events`. Only deliveries within a channel are ordered, by their tags.
fn format_events(events: &VecDeque<Event>) -> Vec<String> {
    let mut lines: Vec<_> = events.iter().map(format_event).collect();
    lines.sort();
    lines
}

fn format_event(event: &Event) -> String {
    match event {
        Event::Connected { server, .. } => {
            format!("connected to RabbitMQ {}", server.version.major)
        }
        Event::Disconnected { cause: ConnectionError::Refused(cause), .. } => {
            format!("disconnected with {}", cause.code)
        }
        Event::ChannelClosed { channel, cause: AmqpError { code, text } } => {
            format!("{channel:?} closed with {code} {text}")
        }
        Event::Delivered { channel, tag, message }
        | Event::Responded { channel, response: MethodResponse::GetOk(Some((tag, message))) } => {
            format!("{channel:?} tag {tag:04} {}", format_message(message))
        }
        Event::Responded {
            channel,
            response: MethodResponse::QueueDeclared { name, message_count, consumer_count },
        } => {
            let name = if name.starts_with("amq.gen-") { "server-named" } else { name };
            format!(
                "{channel:?} {name} has {message_count} messages and {consumer_count} consumers"
            )
        }
        Event::Returned { channel, routing_key, properties } => {
            format!(
                "{channel:?} returned {routing_key:?} {}",
                format_properties(&Properties::decode(properties))
            )
        }
        Event::Confirmed { channel, tag, is_ack, .. } => {
            format!("{channel:?} confirm {tag} {is_ack}")
        }
        other => format!("{other:?}"),
    }
}

fn format_message(message: &Message) -> String {
    let mut properties = message.properties().clone();
    // Normalizes timestamps and direct reply-to addresses, which differ between the brokers.
    if let Some(FieldValue::Array(mut deaths)) = properties.headers.remove("x-death") {
        for death in &mut deaths {
            if let FieldValue::Table(death) = death {
                death.insert("time", death.get("time").is_some());
            }
        }
        properties.headers.insert("x-death", deaths);
    }
    if properties
        .reply_to
        .as_ref()
        .is_some_and(|address| address.as_bytes().starts_with(b"amq.rabbitmq.reply-to."))
    {
        properties.reply_to = Some("direct reply-to address".into());
    }
    let exchange = message.exchange();
    let key = message.routing_key();
    let body = message.body();
    format!(
        "{exchange:?} {key:?} {body:?} redelivered={} {}",
        message.redelivered(),
        format_properties(&properties)
    )
}

/// Returns the `Debug` output of `properties` without the `None` fields.
fn format_properties(properties: &Properties) -> String {
    let text = format!("{properties:?}");
    let parts = text.trim_start_matches("Properties { ").trim_end_matches(" }").split(", ");
    parts.filter(|part| !part.ends_with(": None")).collect::<Vec<_>>().join(", ")
}
