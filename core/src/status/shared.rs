//! The writable side of [`Status`](super::Status). Values that change with every message are
//! atomics. The others are in a snapshot that is replaced atomically.

use super::metrics::ConnectionStateMetrics;
use super::{
    ConnectionState, ConnectionStatus, ConsumerState, ConsumerStatus, StallCause, StallImpact,
    stall::StallSet,
};
use crate::ConnectionError;
use arc_swap::ArcSwap;
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// Applies `update` to a clone of the value and stores the clone. Returns the previous value.
pub(super) fn update_snapshot<T: Clone>(snapshot: &ArcSwap<T>, update: impl Fn(&mut T)) -> Arc<T> {
    snapshot.rcu(|old| {
        let mut new = T::clone(old);
        update(&mut new);
        new
    })
}

/// An `Option<Instant>` stored in an `AtomicU64`.
pub(crate) struct AtomicInstant {
    epoch: Instant,
    /// One more than the nanoseconds since `epoch`, or 0 for none.
    nanos: AtomicU64,
}

impl AtomicInstant {
    fn new(epoch: Instant) -> Self {
        Self { epoch, nanos: AtomicU64::new(0) }
    }

    pub fn store(&self, instant: Option<Instant>) {
        self.nanos.store(
            instant.map_or(0, |instant| (instant - self.epoch).as_nanos() as u64 + 1),
            Relaxed,
        );
    }

    fn replace_if_set(&self, instant: Instant) {
        let nanos = (instant - self.epoch).as_nanos() as u64 + 1;
        let _ = self.nanos.try_update(Relaxed, Relaxed, |old| (old != 0).then_some(nanos));
    }

    fn load(&self) -> Option<Instant> {
        Some(self.epoch + Duration::from_nanos(self.nanos.load(Relaxed).checked_sub(1)?))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum ConnectionRole {
    Consume,
    Publish,
    Admin,
}

impl ConnectionRole {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Consume => "consume",
            Self::Publish => "publish",
            Self::Admin => "admin",
        }
    }
}

pub(crate) struct SharedConnectionStatus {
    pub role: ConnectionRole,
    pub unconfirmed_count: AtomicUsize,
    last_poll_at: AtomicInstant,
    metrics: ConnectionStateMetrics,
    pub(super) stalls: StallSet,
    /// The fields that have no atomic of their own.
    non_atomic_fields: ArcSwap<ConnectionStatus>,
}

impl SharedConnectionStatus {
    pub fn new(role: ConnectionRole, now: Instant) -> Self {
        let non_atomic_fields = ArcSwap::from_pointee(ConnectionStatus {
            state: ConnectionState::Connecting,
            since: now,
            endpoint: String::new(),
            reconnects: 0,
            last_error: None,
            last_poll_at: now,
            unconfirmed: 0,
            stalls: Vec::new(),
        });
        let last_poll_at = AtomicInstant::new(now);
        let metrics = ConnectionStateMetrics::new(role);
        metrics.record_transition(&ConnectionState::Closed, &ConnectionState::Connecting);
        let stalls = StallSet::new(role, None);
        Self {
            role,
            unconfirmed_count: AtomicUsize::new(0),
            last_poll_at,
            metrics,
            stalls,
            non_atomic_fields,
        }
    }

    pub fn snapshot(&self) -> ConnectionStatus {
        let non_atomic_fields = ConnectionStatus::clone(&self.non_atomic_fields.load());
        let last_poll_at = self.last_poll_at.load().unwrap_or(non_atomic_fields.last_poll_at);
        ConnectionStatus {
            last_poll_at,
            unconfirmed: self.unconfirmed_count.load(Relaxed),
            stalls: self.stalls.to_vec(),
            ..non_atomic_fields
        }
    }

    /// Starts a stall, or updates the `impact` and `detail` of the active one with this `cause`.
    /// Only the start is logged. `detail` is shown in logs and in `/healthz`.
    pub fn report_stall(&self, cause: StallCause, impact: StallImpact, detail: &str, now: Instant) {
        self.stalls.report(cause, impact, detail, now);
    }

    /// Ends the stall with this `cause`. Without one, it costs one atomic load.
    pub fn clear_stall(&self, cause: StallCause) {
        self.stalls.clear(cause);
    }

    #[cfg(feature = "outbox")]
    pub fn is_connected(&self) -> bool {
        self.non_atomic_fields.load().state == ConnectionState::Connected
    }

    pub fn record_poll(&self, now: Instant) {
        self.last_poll_at.store(Some(now));
    }

    pub fn set_state(&self, state: ConnectionState, now: Instant) {
        self.transition_to(state, now, |_| {});
    }

    pub fn record_connect(&self, endpoint: String, is_reconnect: bool, now: Instant) {
        self.transition_to(ConnectionState::Connected, now, |status| {
            status.endpoint.clone_from(&endpoint);
            status.reconnects += u64::from(is_reconnect);
        });
    }

    pub fn record_disconnect(&self, endpoint: String, cause: ConnectionError, now: Instant) {
        self.transition_to(ConnectionState::Connecting, now, |status| {
            status.endpoint.clone_from(&endpoint);
            status.last_error = Some(cause.clone());
        });
    }

    fn transition_to(
        &self,
        state: ConnectionState,
        now: Instant,
        update: impl Fn(&mut ConnectionStatus),
    ) {
        let previous = update_snapshot(&self.non_atomic_fields, |status| {
            if status.state != state {
                status.state = state.clone();
                status.since = now;
            }
            update(status);
        });
        self.metrics.record_transition(&previous.state, &state);
    }
}

pub(crate) struct SharedConsumerStatus {
    pub unsettled_count: AtomicUsize,
    /// When each worker started its current handler, by worker index.
    handler_start_times: ArcSwap<Vec<Arc<AtomicInstant>>>,
    created_at: Instant,
    pub(super) stalls: StallSet,
    /// The fields that have no atomic of their own.
    non_atomic_fields: ArcSwap<ConsumerStatus>,
}

impl SharedConsumerStatus {
    pub fn new(queue: &str, concurrency: usize, is_inline: bool, now: Instant) -> Self {
        let non_atomic_fields = ArcSwap::from_pointee(ConsumerStatus {
            queue: queue.into(),
            state: ConsumerState::Subscribing,
            affects_readiness: true,
            prefetch: 0,
            last_error: None,
            in_flight: 0,
            concurrency,
            running: Vec::new(),
            inline: is_inline,
            stalls: Vec::new(),
        });
        let handler_start_times = ArcSwap::from_pointee(
            (0..concurrency).map(|_| Arc::new(AtomicInstant::new(now))).collect(),
        );
        let stalls = StallSet::new(ConnectionRole::Consume, Some(queue));
        Self {
            unsettled_count: AtomicUsize::new(0),
            handler_start_times,
            created_at: now,
            stalls,
            non_atomic_fields,
        }
    }

    pub fn snapshot(&self) -> ConsumerStatus {
        ConsumerStatus {
            in_flight: self.unsettled_count.load(Relaxed),
            running: self
                .handler_start_times
                .load()
                .iter()
                .filter_map(|time| time.load())
                .collect(),
            stalls: self.stalls.to_vec(),
            ..ConsumerStatus::clone(&self.non_atomic_fields.load())
        }
    }

    /// Starts a stall, or updates the `impact` and `detail` of the active one with this `cause`.
    /// Only the start is logged. `detail` is shown in logs and in `/healthz`.
    pub fn report_stall(&self, cause: StallCause, impact: StallImpact, detail: &str, now: Instant) {
        self.stalls.report(cause, impact, detail, now);
    }

    /// Ends the stall with this `cause`. Without one, it costs one atomic load.
    pub fn clear_stall(&self, cause: StallCause) {
        self.stalls.clear(cause);
    }

    pub fn is_waiting_for_database(&self) -> bool {
        self.stalls.to_vec().iter().any(|stall| stall.cause == StallCause::DatabaseUnavailable)
    }

    /// Starts or updates the `DatabaseUnavailable` stall, or ends it if `detail` is `None`.
    pub fn report_database_error(&self, detail: Option<&str>, get_now: impl FnOnce() -> Instant) {
        let cause = StallCause::DatabaseUnavailable;
        let Some(detail) = detail else { return self.clear_stall(cause) };
        let now = get_now();
        self.report_stall(cause, StallImpact::Blocking, detail, now);
        // A handler that waits for its database is not hung, and a restart would not help it.
        for start_time in self.handler_start_times.load().iter() {
            start_time.replace_if_set(now);
        }
    }

    pub fn reset_stalls(&self) {
        self.stalls.reset();
    }

    /// Returns the cell in which a worker stores the start time of its current handler.
    pub fn get_handler_start_time(&self, worker_index: usize) -> Arc<AtomicInstant> {
        self.handler_start_times.load()[worker_index].clone()
    }

    pub fn set_concurrency(&self, concurrency: usize) {
        update_snapshot(&self.handler_start_times, |times| {
            let create_time = || Arc::new(AtomicInstant::new(self.created_at));
            times.resize_with(times.len().max(concurrency), create_time);
        });
        self.update(|status| status.concurrency = concurrency);
    }

    pub fn update(&self, update: impl Fn(&mut ConsumerStatus)) {
        update_snapshot(&self.non_atomic_fields, update);
    }
}
