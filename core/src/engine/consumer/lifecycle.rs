//! The engine's lifecycle: startup, graceful shutdown and closing the connections.

use super::ConsumerEngine;
use crate::{
    Error, Phase, ShutdownReport,
    connection::CLOSE_GRACE_PERIOD,
    engine::{
        command::EngineCommand,
        managed_route::{ManagedRoute, has_open_channel, is_subscribing},
        subscription::Subscription,
    },
};
use std::time::{Duration, Instant};

/// The drain timeout after a startup failure or a worker exit, for handlers that are running.
const FATAL_ERROR_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) enum LifecycleState {
    /// Waiting for both connections, for `topology_pass` to complete, and for every consumer.
    Starting {
        deadline: Instant,
        is_publisher_connected: bool,
        topology_pass: u64,
    },
    Running,
    /// Finishing started deliveries and closing their channels.
    Draining {
        deadline: Instant,
        report: ShutdownReport,
    },
    /// Waiting for confirms and closing both connections.
    Closing {
        deadline: Instant,
        report: ShutdownReport,
        pending_close_count: usize,
    },
    Stopped(ShutdownReport),
}

impl ConsumerEngine {
    /// Starts the drain, or moves the deadline of a shutdown in progress to an earlier time.
    pub(super) fn begin_shutdown(&mut self, requested_deadline: Instant) {
        match &mut self.lifecycle {
            LifecycleState::Starting { .. } | LifecycleState::Running => {
                self.lifecycle = LifecycleState::Draining {
                    deadline: requested_deadline,
                    report: ShutdownReport::default(),
                };
                self.status.advance_phase(Phase::Draining);
                tracing::info!("stopping");
            }
            LifecycleState::Draining { deadline, .. } => {
                *deadline = requested_deadline.min(*deadline)
            }
            LifecycleState::Closing { deadline, .. } => {
                if requested_deadline < *deadline {
                    *deadline = requested_deadline;
                    self.close_publishers(requested_deadline);
                }
            }
            LifecycleState::Stopped(_) => {}
        }
    }

    /// Starts a shutdown that ends with `error`, unless a shutdown is already in progress.
    pub(super) fn shut_down_with_error(&mut self, error: Error, now: Instant) {
        if matches!(self.lifecycle, LifecycleState::Starting { .. } | LifecycleState::Running) {
            self.fatal_error = Some(error);
            self.begin_shutdown(now + FATAL_ERROR_DRAIN_TIMEOUT);
        }
    }

    pub(super) fn close_publishers(&mut self, deadline: Instant) {
        for publisher in &self.publishers {
            let command_queue = self.command_queue.clone();
            publisher.close_with_deadline(deadline, move |unconfirmed_count| {
                command_queue.push(EngineCommand::PublisherClosed { unconfirmed_count });
            });
        }
        if let LifecycleState::Closing { pending_close_count, .. } = &mut self.lifecycle {
            *pending_close_count += self.publishers.len();
        }
    }

    /// Performs every lifecycle transition that is due.
    pub(super) fn advance_lifecycle(&mut self, now: Instant) {
        self.advance_starting();
        self.advance_draining(now);
        self.advance_closing(now);
    }

    pub(super) fn has_open_channel(&self) -> bool {
        has_open_channel(&self.subscriptions)
    }

    fn advance_starting(&mut self) {
        if let LifecycleState::Starting { is_publisher_connected: true, topology_pass, .. } =
            self.lifecycle
            && self.declarer.has_completed(topology_pass)
            && !is_subscribing(&self.subscriptions)
        {
            self.lifecycle = LifecycleState::Running;
            self.status.advance_phase(Phase::Running);
            tracing::info!(routes = self.routes.len(), "started");
        }
    }

    fn advance_draining(&mut self, now: Instant) {
        let LifecycleState::Draining { deadline, mut report } = self.lifecycle else { return };
        if !self.connection.is_connected() {
            self.connection.abort(now);
        }
        let is_drained = !self.has_open_channel()
            && self.subscriptions.iter().all(|subscription| subscription.job_count == 0)
            && !self.connection.has_pending_methods();
        if now < deadline && !is_drained {
            return;
        }
        report.unfinished = self.subscriptions.iter().map(Subscription::count_unfinished).sum();
        self.routes.iter_mut().for_each(ManagedRoute::abort_workers);
        self.declarer.cancel_pass();
        for subscription in &mut self.subscriptions {
            subscription.force_close(&mut self.connection, now);
        }
        self.lifecycle = LifecycleState::Closing { deadline, report, pending_close_count: 0 };
        self.close_publishers(deadline);
    }

    fn advance_closing(&mut self, now: Instant) {
        let LifecycleState::Closing { deadline, mut report, pending_close_count } = self.lifecycle
        else {
            return;
        };
        let close_deadline = deadline + CLOSE_GRACE_PERIOD;
        let has_open_channel = self.has_open_channel();
        let is_idle = !has_open_channel && !self.connection.has_pending_methods();
        if now >= close_deadline {
            report.is_connection_aborted |= has_open_channel;
            self.connection.abort(now);
        } else if !self.connection.is_connected() || is_idle {
            self.connection.close(close_deadline, now);
        }
        let is_waiting_for_publishers =
            pending_close_count > 0 && now < close_deadline + CLOSE_GRACE_PERIOD;
        if !self.connection.is_closed() || is_waiting_for_publishers {
            self.lifecycle = LifecycleState::Closing { deadline, report, pending_close_count };
            return;
        }
        let is_clean = self.fatal_error.is_none() && report == ShutdownReport::default();
        tracing::info!(clean = is_clean, "stopped");
        self.lifecycle = LifecycleState::Stopped(report);
        self.command_queue.close();
        self.status.advance_phase(Phase::Stopped);
    }
}
