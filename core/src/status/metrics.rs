//! The metrics that mirror the status of connections and stalls.

use super::{ConnectionRole, ConnectionState, StallCause};
use crate::telemetry::register_metric;
use metrics::{Counter, Gauge, Unit, counter, describe_counter, describe_gauge, gauge};
use std::time::Duration;

pub(crate) struct ConnectionMetrics {
    reconnects: Counter,
    blocked_millis: Counter,
}

impl ConnectionMetrics {
    pub fn new(role: ConnectionRole) -> Self {
        let role = role.as_str();
        Self {
            reconnects: register_metric!(
                counter, describe_counter, "rabbitkit_reconnects_total", Count,
                "Reconnections after a lost connection", "role" => role
            ),
            blocked_millis: register_metric!(
                counter, describe_counter, "rabbitkit_blocked_milliseconds_total", Milliseconds,
                "Time blocked by a resource alarm, added when the block ends", "role" => role
            ),
        }
    }

    pub fn record_connection(&self, is_reconnect: bool) {
        self.reconnects.increment(is_reconnect.into());
    }

    pub fn record_blocked_time(&self, duration: Duration) {
        self.blocked_millis.increment(duration.as_millis() as u64);
    }
}

/// Gauges of connections by state, which show an outage or a resource alarm while it lasts.
pub(crate) struct ConnectionStateMetrics([Gauge; 3]);

impl ConnectionStateMetrics {
    pub fn new(role: ConnectionRole) -> Self {
        Self(["connecting", "connected", "blocked"].map(|state| {
            register_metric!(
                gauge, describe_gauge, "rabbitkit_connections", Count,
                "Connections in each state", "role" => role.as_str(), "state" => state
            )
        }))
    }

    pub fn record_transition(&self, from: &ConnectionState, to: &ConnectionState) {
        for (state, delta) in [(from, -1), (to, 1)] {
            match state {
                ConnectionState::Connecting => self.0[0].increment(delta),
                ConnectionState::Connected => self.0[1].increment(delta),
                ConnectionState::Blocked { .. } => self.0[2].increment(delta),
                ConnectionState::Closed => {}
            }
        }
    }
}

/// One gauge for each [`StallCause`] of a route, or of a connection if `queue` is empty.
pub(crate) struct StallMetrics([Gauge; StallCause::ALL.len()]);

impl StallMetrics {
    pub fn new(role: ConnectionRole, queue: &str) -> Self {
        Self(StallCause::ALL.map(|cause| {
            register_metric!(
                gauge, describe_gauge, "rabbitkit_stalls", Count,
                "Routes or connections that cannot make progress, by cause",
                "role" => role.as_str(), "queue" => queue.to_owned(), "cause" => cause.as_str()
            )
        }))
    }

    pub fn record_start(&self, cause: StallCause) {
        self.0[cause as usize].increment(1);
    }

    pub fn record_end(&self, cause: StallCause) {
        self.0[cause as usize].decrement(1);
    }
}
