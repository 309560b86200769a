//! The status of an outbox relay.

use std::time::Duration;

/// The status of an outbox relay. Its stalls are among those of the publishing connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutboxStatus {
    /// Whether this relay holds the lease. The others are standbys.
    pub is_active: bool,
    /// The last count, which every relay repeats about once a second.
    pub backlog: Backlog,
}

/// The rows of an outbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// The rows that wait to be published, without the parked ones.
    pub message_count: u64,
    /// The age of the oldest of those rows.
    pub oldest_age: Option<Duration>,
    /// The rows that the broker refused.
    pub parked_count: u64,
}
