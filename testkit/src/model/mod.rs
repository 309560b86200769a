//! An in-memory RabbitMQ 4.2 or 4.3: one node, one virtual host and any number of connections.

mod amqp_error;
mod arguments;
mod backlog;
mod clients;
mod connection;
mod consistent_hash;
mod consume;
mod consumer_timeout;
mod content;
mod dead_letter;
mod declare;
mod dispatch;
mod equivalence;
mod fault;
mod inspect;
mod journal;
mod matching;
mod methods;
mod publish;
mod queue;
mod routing;
mod settle;
mod stream_filter;
mod version;

pub use clients::ClientId;
pub use fault::{PublishFault, Reachability};
pub use inspect::QueueState;
pub use publish::PublishOutcome;
pub use version::RabbitMqVersion;

use clients::{ChannelId, Clients, ConnectionId};
use consumer_timeout::TimeoutSettings;
use dead_letter::PendingDeadLetter;
use fault::Faults;
use journal::Journal;
use queue::{QueueId, Queues};
use rabbitkit_core::{Message, SmolStr};
use routing::Exchanges;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    time::{Duration, SystemTime},
};

/// The Unix time at which every model starts: 2030-01-01.
const EPOCH: Duration = Duration::from_secs(1_893_456_000);

pub(crate) fn to_wall_time(elapsed: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + EPOCH + elapsed
}

/// A RabbitMQ node as a deterministic state machine.
///
/// Call [`add_client`](Self::add_client) for each client, pass its commands to
/// [`execute`](Self::execute) and collect the events with [`take_events`](Self::take_events).
/// `execute` applies a command completely before returning. The clock moves only in
/// [`advance_to`](Self::advance_to).
#[derive(Default)]
pub struct Model {
    version: RabbitMqVersion,
    /// The plugin exchange types that `exchange.declare` rejects.
    missing_exchange_types: BTreeSet<SmolStr>,
    timeout_settings: TimeoutSettings,
    now: Duration,
    clients: Clients,
    exchanges: Exchanges,
    queues: Queues,
    timers: BTreeSet<(Duration, Timer)>,
    /// Deferring dead letters to this queue avoids recursion on chains of dead-letter exchanges.
    pending_dead_letters: VecDeque<PendingDeadLetter>,
    taps: BTreeMap<SmolStr, Vec<Message>>,
    /// The messages that clients have published, except the nacked ones.
    published: Vec<Message>,
    faults: Faults,
    journal: Journal,
    serial: SerialCounter,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Queue(QueueId),
    ConsumerTimeout(ChannelId),
    Heartbeat(ConnectionId),
}

/// Generates increasing numbers for ids and for ordering.
#[derive(Default)]
struct SerialCounter(u64);

impl SerialCounter {
    fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

impl Model {
    /// Creates a node that has only the built-in exchanges.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a node of `version` that has only the built-in exchanges.
    pub fn with_version(version: RabbitMqVersion) -> Self {
        Self { version, ..Self::default() }
    }

    /// Rejects declarations of `exchange_type`, as a node without its plugin does.
    pub fn remove_exchange_type(&mut self, exchange_type: &str) {
        self.missing_exchange_types.insert(exchange_type.into());
    }

    /// Returns the virtual time since the node started.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Returns the virtual time at which the next timer fires.
    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Advances the clock to `time` since the start, firing each due timer in order.
    pub fn advance_to(&mut self, time: Duration) {
        while let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= time) {
            self.timers.pop_first();
            self.now = self.now.max(at);
            match timer {
                Timer::Queue(queue) => self.handle_queue_timer(queue),
                Timer::ConsumerTimeout(channel) => self.check_consumer_timeout(channel),
                Timer::Heartbeat(connection) => self.handle_heartbeat_timeout(connection),
            }
            self.route_dead_letters();
        }
        self.now = self.now.max(time);
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("now", &self.now).finish_non_exhaustive()
    }
}
