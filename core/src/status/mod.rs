//! A lock-free view of a broker or a publisher, for probes.

mod metrics;
mod outbox;
mod shared;
mod snapshot;
mod stall;

pub(crate) use metrics::ConnectionMetrics;
pub use outbox::{Backlog, OutboxStatus};
pub(crate) use shared::{
    AtomicInstant, ConnectionRole, SharedConnectionStatus, SharedConsumerStatus,
};
pub use snapshot::{
    ConnectionState, ConnectionStatus, ConsumerState, ConsumerStatus, Phase, Snapshot,
};
pub use stall::{Stall, StallCause, StallImpact};

use crate::topology::strip_partition_suffix;
use arc_swap::ArcSwap;
use stall::StallSet;
use std::{fmt, sync::Arc, time::Instant};

/// A live view of a broker or a publisher. Any thread may read it; reading takes no lock and
/// never waits for the broker.
#[doc(alias("readiness", "health"))]
#[derive(Clone, Default)]
pub struct Status(Arc<ArcSwap<StatusInner>>);

#[derive(Clone, Default)]
pub(crate) struct StatusInner {
    pub phase: Phase,
    pub consuming: Option<Arc<SharedConnectionStatus>>,
    pub publishing: Option<Arc<SharedConnectionStatus>>,
    pub consumers: Vec<Arc<SharedConsumerStatus>>,
    pub topology_error: Option<String>,
    pub outbox: Option<OutboxStatus>,
    /// Whether the phase has ever been `Running`.
    has_run: bool,
}

impl Status {
    /// Returns the lifecycle phase.
    pub fn phase(&self) -> Phase {
        self.0.load().phase
    }

    /// Returns [`Snapshot::is_ready`] for the current state.
    pub fn is_ready(&self) -> bool {
        self.snapshot().is_ready()
    }

    /// Returns the current state of every connection and route.
    pub fn snapshot(&self) -> Snapshot {
        let inner = self.0.load();
        Snapshot {
            phase: inner.phase,
            consuming: inner.consuming.as_deref().map(SharedConnectionStatus::snapshot),
            publishing: inner.publishing.as_deref().map(SharedConnectionStatus::snapshot),
            consumers: inner
                .consumers
                .iter()
                .map(|shared_status| shared_status.snapshot())
                .collect(),
            topology_error: inner.topology_error.clone(),
            outbox: inner.outbox,
        }
    }

    /// Reports a stall of the route that consumes `queue`, or of the publishing connection if that
    /// is `None`, for a monitor outside the engine. Does nothing after shutdown.
    #[doc(hidden)]
    pub fn report_stall(
        &self,
        queue: Option<&str>,
        cause: StallCause,
        impact: StallImpact,
        detail: &str,
        now: Instant,
    ) {
        if self.phase() != Phase::Stopped {
            self.for_each_stall_set(queue, |stalls| stalls.report(cause, impact, detail, now));
        }
    }

    /// Ends a stall that [`report_stall`](Self::report_stall) started.
    #[doc(hidden)]
    pub fn clear_stall(&self, queue: Option<&str>, cause: StallCause) {
        self.for_each_stall_set(queue, |stalls| stalls.clear(cause));
    }

    fn for_each_stall_set(&self, queue: Option<&str>, action: impl Fn(&StallSet)) {
        let inner = self.0.load();
        if let Some(queue) = queue {
            for shared_status in inner.consumers.iter().filter(|shared_status| {
                let name = shared_status.snapshot().queue;
                name == queue || strip_partition_suffix(queue) == Some(&name)
            }) {
                action(&shared_status.stalls);
            }
        } else if let Some(shared_status) = &inner.publishing {
            action(&shared_status.stalls);
        }
    }

    /// Returns whether startup has succeeded, also after a shutdown.
    #[cfg(feature = "outbox")]
    pub(crate) fn has_run(&self) -> bool {
        let inner = self.0.load();
        inner.has_run || inner.phase == Phase::Running
    }

    #[cfg(feature = "outbox")]
    pub(crate) fn get_outbox(&self) -> Option<OutboxStatus> {
        self.0.load().outbox
    }

    pub(crate) fn update(&self, update: impl Fn(&mut StatusInner)) {
        shared::update_snapshot(&self.0, update);
    }

    /// Sets the phase, unless another thread has already set a later one.
    pub(crate) fn advance_phase(&self, phase: Phase) {
        self.update(|inner| {
            inner.phase = inner.phase.max(phase);
            inner.has_run |= phase == Phase::Running;
        });
        if phase == Phase::Stopped {
            let inner = self.0.load();
            for shared_status in inner.consuming.iter().chain(&inner.publishing) {
                shared_status.stalls.reset();
            }
            for shared_status in &inner.consumers {
                shared_status.stalls.reset();
            }
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.snapshot().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "the test needs an arbitrary instant")]
    fn only_a_blocking_connection_stall_fails_readiness() {
        let start = Instant::now();
        let shared_status = Arc::new(SharedConnectionStatus::new(ConnectionRole::Publish, start));
        shared_status.record_connect("localhost:5672".into(), false, start);
        let status = Status::default();
        status.update(|inner| inner.publishing = Some(shared_status.clone()));
        status.advance_phase(Phase::Running);
        let cause = StallCause::CredentialsRefreshFailed;

        shared_status.report_stall(cause, StallImpact::Degrading, "first", start);
        assert!(status.is_ready());

        shared_status.report_stall(
            cause,
            StallImpact::Blocking,
            "second",
            start + Duration::from_secs(9),
        );
        assert!(!status.is_ready());
        let expected =
            Stall { cause, impact: StallImpact::Blocking, detail: "second".into(), since: start };
        assert_eq!(shared_status.snapshot().stalls, [expected]);

        shared_status.clear_stall(StallCause::CopyNotStored);
        assert!(!status.is_ready());
        shared_status.clear_stall(cause);
        assert!(status.is_ready());
    }
}
