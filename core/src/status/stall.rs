//! Stalls: lasting conditions that keep a route or a connection from making progress.

use super::metrics::StallMetrics;
use super::{ConnectionRole, shared::update_snapshot};
use arc_swap::ArcSwap;
use std::{fmt, time::Instant};

/// A lasting inability of a route or a connection to make progress. Restarting the process does
/// not resolve one, so it never fails liveness.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stall {
    /// The kind of stall. A route or a connection has at most one stall for each cause.
    pub cause: StallCause,
    /// Whether it fails readiness.
    pub impact: StallImpact,
    /// The most recent error or measurement.
    pub detail: String,
    /// When it was first reported.
    pub since: Instant,
}

impl Stall {
    pub(super) fn is_blocking(&self) -> bool {
        self.impact == StallImpact::Blocking
    }
}

/// The kind of a [`Stall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StallCause {
    /// The broker does not confirm failed messages that are republished to a delay queue or a
    /// dead-letter queue.
    CopyNotStored,
    /// New credentials cannot be fetched, or the broker rejects them.
    CredentialsRefreshFailed,
    /// Failed messages that are still unacked occupy the whole prefetch window.
    WindowFull,
    /// A delay queue holds expired messages that the broker cannot dead-letter to their target.
    DeadLettersStuck,
    /// A stream consumer group's offset cannot be stored.
    StreamOffsetNotStored,
    /// Requests to the database of the outbox or the inbox fail.
    DatabaseUnavailable,
    /// An outbox row has waited for more than a minute.
    OutboxDelayed,
    /// The broker has refused outbox rows, which are parked.
    OutboxParked,
}

impl StallCause {
    /// Every cause, in declaration order.
    pub(crate) const ALL: [Self; 8] = [
        Self::CopyNotStored,
        Self::CredentialsRefreshFailed,
        Self::WindowFull,
        Self::DeadLettersStuck,
        Self::StreamOffsetNotStored,
        Self::DatabaseUnavailable,
        Self::OutboxDelayed,
        Self::OutboxParked,
    ];

    /// Returns the value of `cause` in logs, health reports and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::CopyNotStored => "copy_not_stored",
            Self::CredentialsRefreshFailed => "credentials_refresh_failed",
            Self::WindowFull => "window_full",
            Self::DeadLettersStuck => "dead_letters_stuck",
            Self::StreamOffsetNotStored => "stream_offset_not_stored",
            Self::DatabaseUnavailable => "database_unavailable",
            Self::OutboxDelayed => "outbox_delayed",
            Self::OutboxParked => "outbox_parked",
        }
    }
}

impl fmt::Display for StallCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CopyNotStored => "retry or dead-letter copies cannot be stored",
            Self::CredentialsRefreshFailed => "the credentials cannot be refreshed",
            Self::WindowFull => "the prefetch window is full of unacked failures",
            Self::DeadLettersStuck => "dead letters are stuck in a delay queue",
            Self::StreamOffsetNotStored => "the stream offset cannot be stored",
            Self::DatabaseUnavailable => "database requests fail",
            Self::OutboxDelayed => "the outbox is delayed",
            Self::OutboxParked => "outbox rows are parked",
        })
    }
}

/// The effect of a [`Stall`] on readiness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StallImpact {
    /// Other messages are still processed, and the service stays ready.
    Degrading,
    /// No message is processed, and the service is not ready.
    Blocking,
}

impl StallImpact {
    /// Returns the value of `impact` in logs and health reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Degrading => "degrading",
            Self::Blocking => "blocking",
        }
    }
}

/// The active stalls of one route or connection, with their gauges and log events. Any thread
/// may call it.
pub(super) struct StallSet {
    role: ConnectionRole,
    /// `None` for a connection.
    queue: Option<String>,
    active: ArcSwap<Vec<Stall>>,
    metrics: StallMetrics,
}

impl StallSet {
    pub fn new(role: ConnectionRole, queue: Option<&str>) -> Self {
        Self {
            role,
            queue: queue.map(str::to_owned),
            active: ArcSwap::default(),
            metrics: StallMetrics::new(role, queue.unwrap_or_default()),
        }
    }

    pub fn to_vec(&self) -> Vec<Stall> {
        Vec::clone(&self.active.load())
    }

    pub fn report(&self, cause: StallCause, impact: StallImpact, detail: &str, now: Instant) {
        let previous = update_snapshot(&self.active, |stalls| {
            match stalls.iter_mut().find(|stall| stall.cause == cause) {
                Some(stall) => {
                    stall.impact = impact;
                    stall.detail = detail.to_owned();
                }
                None => stalls.push(Stall { cause, impact, detail: detail.to_owned(), since: now }),
            }
        });
        if !contains_cause(&previous, cause) {
            self.metrics.record_start(cause);
            tracing::error!(
                role = self.role.as_str(),
                queue = self.queue.as_deref(),
                cause = cause.as_str(),
                impact = impact.as_str(),
                detail,
                "stalled: {cause}"
            );
        }
    }

    pub fn clear(&self, cause: StallCause) {
        if !contains_cause(&self.active.load(), cause) {
            return;
        }
        let previous =
            update_snapshot(&self.active, |stalls| stalls.retain(|stall| stall.cause != cause));
        if contains_cause(&previous, cause) {
            self.metrics.record_end(cause);
            tracing::info!(
                role = self.role.as_str(),
                queue = self.queue.as_deref(),
                cause = cause.as_str(),
                "stall cleared"
            );
        }
    }

    /// Removes every stall without logging a recovery, because a shutdown resolves none of them.
    pub fn reset(&self) {
        for stall in self.active.swap(Default::default()).iter() {
            self.metrics.record_end(stall.cause);
        }
    }
}

impl Drop for StallSet {
    fn drop(&mut self) {
        self.reset();
    }
}

fn contains_cause(stalls: &[Stall], cause: StallCause) -> bool {
    stalls.iter().any(|stall| stall.cause == cause)
}
