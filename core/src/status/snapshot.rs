//! The point-in-time values that [`Status::snapshot`](super::Status::snapshot) returns.

use super::{OutboxStatus, Stall};
use crate::ConnectionError;
use std::time::Instant;

/// The state of a broker or a publisher at one point in time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The lifecycle phase.
    pub phase: Phase,
    /// The connection that consumes and declares. `None` for a standalone publisher.
    pub consuming: Option<ConnectionStatus>,
    /// The connection that publishes.
    pub publishing: Option<ConnectionStatus>,
    /// The status of each route.
    pub consumers: Vec<ConsumerStatus>,
    /// The error of the last topology redeclaration, until one succeeds.
    pub topology_error: Option<String>,
    /// The status of the outbox relay, if one runs.
    pub outbox: Option<OutboxStatus>,
}

impl Snapshot {
    /// Whether the phase is `Running`, every connection is open and unblocked, every route is
    /// subscribed, and no [`Stall`] is blocking. A standby consumer counts as subscribed. A route
    /// that was paused individually is ignored.
    pub fn is_ready(&self) -> bool {
        let mut connections = self.consuming.iter().chain(&self.publishing);
        let mut consumers = self.consumers.iter().filter(|consumer| consumer.affects_readiness);
        let is_unblocked = |stalls: &[Stall]| !stalls.iter().any(Stall::is_blocking);
        self.phase == Phase::Running
            && connections.all(|connection| {
                connection.state == ConnectionState::Connected && is_unblocked(&connection.stalls)
            })
            && consumers.all(|consumer| {
                consumer.state == ConsumerState::Subscribed && is_unblocked(&consumer.stalls)
            })
    }

    /// Iterates over the stalls of every connection and route.
    pub fn stalls(&self) -> impl Iterator<Item = &Stall> {
        let connections = self.consuming.iter().chain(&self.publishing);
        let route_stalls = self.consumers.iter().flat_map(|consumer| &consumer.stalls);
        connections.flat_map(|connection| &connection.stalls).chain(route_stalls)
    }
}

/// The lifecycle phases of a broker or a publisher, in order. No variant will be added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Phase {
    /// Running hooks, connecting for the first time, or declaring.
    #[default]
    Starting,
    /// Started. This includes reconnecting after a connection loss.
    Running,
    /// Shutting down gracefully: waiting for running handlers and unconfirmed publishes.
    Draining,
    /// The shutdown has completed.
    Stopped,
}

impl Phase {
    /// Returns the name used in health reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Draining => "draining",
            Self::Stopped => "stopped",
        }
    }
}

/// The status of one connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionStatus {
    /// The current state.
    pub state: ConnectionState,
    /// When `state` last changed.
    pub since: Instant,
    /// The host and port in use, or last tried.
    pub endpoint: String,
    /// The number of successful reconnects.
    pub reconnects: u64,
    /// The cause of the last disconnect or failed connection attempt.
    pub last_error: Option<ConnectionError>,
    /// When the connection's event loop was last polled. It is polled at least once a second, also
    /// while disconnected, except during an inline handler or a slow blocking AMQP method.
    pub last_poll_at: Instant,
    /// The number of publishes that wait for their result.
    pub unconfirmed: usize,
    /// The active stalls, oldest first.
    pub stalls: Vec<Stall>,
}

/// The state of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionState {
    /// Disconnected, and trying to connect.
    Connecting,
    /// Open.
    Connected,
    /// Open, but a resource alarm has blocked publishing (`connection.blocked`).
    Blocked {
        /// The reason that the broker sent.
        reason: String,
    },
    /// Closed permanently.
    Closed,
}

impl ConnectionState {
    /// Returns the name used in health reports and metrics.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Connecting => "connecting",
            Self::Connected => "connected",
            Self::Blocked { .. } => "blocked",
            Self::Closed => "closed",
        }
    }
}

/// The status of one route.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumerStatus {
    /// The queue's name; for a server-named queue, the current one.
    pub queue: String,
    /// The current state.
    pub state: ConsumerState,
    /// False while the route is paused individually, or is being removed.
    pub affects_readiness: bool,
    /// The current prefetch count (`basic.qos`), which applies to each partition.
    pub prefetch: u16,
    /// The cause of the last consumer loss or failed subscription attempt.
    pub last_error: Option<String>,
    /// The number of deliveries received and not yet settled.
    pub in_flight: usize,
    /// How many handlers can run at once.
    pub concurrency: usize,
    /// The start time of each running handler.
    pub running: Vec<Instant>,
    /// Whether the handler runs on the connection's owner thread.
    pub inline: bool,
    /// The active stalls, oldest first.
    pub stalls: Vec<Stall>,
}

/// The state of a route's consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConsumerState {
    /// Not consuming, and trying to subscribe.
    Subscribing,
    /// Consuming, or on standby.
    Subscribed,
    /// Paused through the handle, or draining before its removal.
    Paused,
    /// Stopped by a shutdown.
    Stopped,
}

impl ConsumerState {
    /// Returns the name used in health reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Subscribing => "subscribing",
            Self::Subscribed => "subscribed",
            Self::Paused => "paused",
            Self::Stopped => "stopped",
        }
    }
}
