//! Clients of a live RabbitMQ, in a dedicated virtual host.

use rabbitkit_core::{
    AmqpError, Config,
    driver::{Command, Event, Generation, Transport},
};
use rabbitkit_sync::driver::AmiquipTransport;
use rabbitkit_testkit::live::Namespace;
use std::{
    collections::{BTreeSet, VecDeque},
    task::{Context, Waker},
};

pub struct LiveClients {
    transports: Vec<AmiquipTransport>,
    namespace: Namespace,
    /// Closed channels and connections. A transport may report a close more than once, and only the
    /// first report has the broker's reason.
    closed: BTreeSet<Generation>,
}

impl LiveClients {
    pub fn new(client_count: usize) -> Self {
        let namespace = Namespace::new();
        let overview = namespace.management().get(&["overview"]).unwrap_or_default();
        let version = overview["rabbitmq_version"].as_str().unwrap_or("of an unknown version");
        assert!(
            version.starts_with("4.2."),
            "nothing was compared: the model is of RabbitMQ 4.2 and this broker is {version}; \
             pass `--skip differential`"
        );
        let config = Config::from_url(&namespace.url()).unwrap();
        Self {
            transports: (0..client_count).map(|_| AmiquipTransport::new(&config)).collect(),
            namespace,
            closed: BTreeSet::new(),
        }
    }

    pub fn execute(&mut self, client: usize, command: Command) {
        self.transports[client].execute(command);
    }

    /// Appends the received events to `events`, replacing the virtual host name with the model's
    /// `/`.
    pub fn poll_events(&mut self, client: usize, events: &mut VecDeque<Event>) {
        let mut received = VecDeque::new();
        self.transports[client].poll_events(&mut Context::from_waker(Waker::noop()), &mut received);
        received.retain_mut(|event| match event {
            // The client library's duplicate report of a close that the broker initiated.
            Event::ChannelClosed { cause: AmqpError { code: 0, .. }, .. } => false,
            Event::ChannelClosed { channel, cause } => {
                cause.text = cause.text.replace(self.namespace.name(), "/");
                self.closed.insert(*channel)
            }
            // The driver generates this event; the broker does not send it.
            Event::RequestArrived { .. } => false,
            Event::Disconnected { connection, .. } => self.closed.insert(*connection),
            _ => true,
        });
        events.append(&mut received);
    }
}
