//! Pauses, resumes, resizes and removes a route, and resolves the callers that wait for that.

use super::{ManagedRoute, PollContext, RouteStage, has_open_channel, is_subscribing};
use crate::{
    Declaration, RouteChangeError, ShutdownReport,
    connection::ConnectionManager,
    engine::{
        command::{RouteAction, RouteCommand, RouteResultSender},
        method_sequence::MethodSequence,
        subscription::{Subscription, TargetState},
        workers::RouteAddress,
    },
    protocol::Method,
    topology::{QueueSource, check_concurrency},
};
use std::time::Instant;

pub(super) enum RouteMode {
    Consuming,
    Paused {
        /// `None` once the drain has ended.
        drain_deadline: Option<Instant>,
    },
    /// Subscribing after a pause. The route is reported as paused until `deadline`.
    Resuming {
        deadline: Instant,
    },
    Removing(Removal),
}

pub(super) struct Removal {
    pub deadline: Instant,
    pub report: ShutdownReport,
    stage: RemovalStage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RemovalStage {
    Draining,
    /// The deadline has passed, and the channels close without waiting for handlers.
    Closing,
    /// The channels have closed. An exclusive queue is being deleted.
    Closed,
}

/// A caller that waits for the result of `action`.
pub(super) struct Waiter {
    action: RouteAction,
    deadline: Instant,
    result_sender: RouteResultSender,
}

impl ManagedRoute {
    pub fn is_being_removed(&self) -> bool {
        matches!(self.mode, RouteMode::Removing(_))
    }

    pub fn requires_workers(&self) -> bool {
        self.handler_count > 1
    }

    pub fn apply_command(&mut self, command: RouteCommand, subscriptions: &mut [Subscription]) {
        let RouteCommand { queue, action, caller, deadline, result_sender } = command;
        match (action, &self.mode) {
            (RouteAction::Remove, _) => self.begin_removal(deadline),
            (_, RouteMode::Removing(_)) => {
                return result_sender.send(Err(RouteChangeError::NotFound { queue }));
            }
            (RouteAction::Pause, RouteMode::Consuming | RouteMode::Resuming { .. }) => {
                self.mode = RouteMode::Paused { drain_deadline: Some(deadline) };
                self.resolve_all(RouteAction::Resume, Err(RouteChangeError::Superseded));
            }
            // Handlers may still be running if the previous drain timed out.
            (RouteAction::Pause, RouteMode::Paused { drain_deadline: None }) => {
                self.mode = RouteMode::Paused { drain_deadline: Some(deadline) };
            }
            (RouteAction::Resume, RouteMode::Paused { .. }) => {
                self.mode = RouteMode::Resuming { deadline };
                self.resolve_all(RouteAction::Pause, Err(RouteChangeError::Superseded));
            }
            (RouteAction::Pause | RouteAction::Resume, _) => {}
            (RouteAction::SetConcurrency(handler_count), _) => {
                let subject = format!("queue {queue:?}");
                let batch_size = self.route.plan.batch_size;
                if let Err(error) = check_concurrency(&subject, handler_count, batch_size) {
                    return result_sender.send(Err(error.into()));
                }
                self.set_concurrency(handler_count, subscriptions);
            }
        }
        tracing::info!(queue, ?action, "changing a route");
        if caller == Some(RouteAddress::new(&self.route)) {
            // A worker must find no other job when this handler returns.
            let now = self.route.runtime.now();
            self.apply_target_state(TargetState::Consuming, subscriptions, now);
            return result_sender.send(Ok(()));
        }
        self.waiters.push(Waiter { action, deadline, result_sender });
    }

    pub fn begin_removal(&mut self, deadline: Instant) {
        if !self.is_being_removed() {
            let report = ShutdownReport::default();
            let stage = RemovalStage::Draining;
            self.mode = RouteMode::Removing(Removal { deadline, report, stage });
            self.resolve_all(RouteAction::Resume, Err(RouteChangeError::Superseded));
        }
    }

    /// Whether the removal has completed, so that the engine can drop the route.
    pub fn is_removed(&self) -> bool {
        matches!(self.mode, RouteMode::Removing(Removal { stage: RemovalStage::Closed, .. }))
            && self.queue_deletion.is_none()
    }

    /// Releases the resources of a removed route, and resolves its waiters.
    pub fn finish_removal(mut self) {
        self.abort_workers();
        self.route.metrics.prefetch.set(0);
        self.route.consumer_status.reset_stalls();
        let RouteMode::Removing(Removal { report, .. }) = self.mode else { return };
        for waiter in self.waiters {
            waiter.result_sender.send(check_report(report));
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let mode_deadline = match self.mode {
            RouteMode::Paused { drain_deadline } => drain_deadline,
            RouteMode::Resuming { deadline }
            | RouteMode::Removing(Removal { deadline, stage: RemovalStage::Draining, .. }) => {
                Some(deadline)
            }
            RouteMode::Consuming | RouteMode::Removing(_) => None,
        };
        self.waiters.iter().filter_map(Waiter::get_deadline).chain(mode_deadline).min()
    }

    /// Ends a drain whose deadline has passed. The broker requeues the unfinished deliveries.
    pub(super) fn enforce_drain_deadline(
        &mut self,
        subscriptions: &mut [Subscription],
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        match &mut self.mode {
            RouteMode::Removing(removal)
                if removal.stage == RemovalStage::Draining && removal.deadline <= now =>
            {
                removal.stage = RemovalStage::Closing;
                removal.report.unfinished = count_unfinished(subscriptions);
                self.abort_workers();
                for subscription in subscriptions {
                    subscription.force_close(connection, now);
                }
            }
            RouteMode::Paused { drain_deadline }
                if drain_deadline.is_some_and(|deadline| deadline <= now) =>
            {
                *drain_deadline = None;
                let unfinished = count_unfinished(subscriptions);
                for subscription in subscriptions {
                    if !subscription.needs_channel(TargetState::Paused) {
                        subscription.force_close(connection, now);
                    }
                }
                let report = ShutdownReport { unfinished, ..ShutdownReport::default() };
                self.resolve_all(RouteAction::Pause, check_report(report));
            }
            _ => {}
        }
    }

    pub(super) fn advance_mode(
        &mut self,
        subscriptions: &[Subscription],
        cx: &mut PollContext<'_>,
    ) {
        if matches!(self.mode, RouteMode::Consuming) {
            return;
        }
        let has_control_channel = self.has_control_channel();
        match &mut self.mode {
            RouteMode::Resuming { deadline }
                if *deadline <= cx.now || !is_subscribing(subscriptions) =>
            {
                self.mode = RouteMode::Consuming;
            }
            RouteMode::Paused { drain_deadline } => {
                drain_deadline.take_if(|_| {
                    !has_control_channel && subscriptions.iter().all(Subscription::is_drained)
                });
            }
            RouteMode::Removing(removal) if removal.stage != RemovalStage::Closed => {
                let has_finished_jobs = removal.stage == RemovalStage::Closing
                    || subscriptions.iter().all(|subscription| subscription.job_count == 0);
                if has_finished_jobs
                    && !has_control_channel
                    && !has_open_channel(subscriptions)
                    && self.stage != RouteStage::Declaring
                {
                    removal.stage = RemovalStage::Closed;
                    self.delete_exclusive_queue(&subscriptions[0], cx);
                }
            }
            _ => {}
        }
    }

    pub(super) fn resolve_waiters(&mut self, subscriptions: &[Subscription], cx: &PollContext<'_>) {
        if self.waiters.is_empty() {
            return;
        }
        for waiter in std::mem::take(&mut self.waiters) {
            let is_complete = match waiter.action {
                RouteAction::Remove => false,
                RouteAction::Pause => {
                    matches!(self.mode, RouteMode::Paused { drain_deadline: None })
                }
                RouteAction::Resume => !is_subscribing(subscriptions),
                RouteAction::SetConcurrency(_) => {
                    let worker_count = self.worker_tasks.len() * self.route.plan.batch_size;
                    self.route.work_queue.poll_excess_workers_idle(worker_count, cx.waker)
                }
            };
            if matches!(cx.service_state, TargetState::Stopped { .. }) {
                waiter.result_sender.send(Err(RouteChangeError::Stopped));
            } else if is_complete {
                waiter.result_sender.send(Ok(()));
            } else if waiter.get_deadline().is_some_and(|deadline| deadline <= cx.now) {
                let timeout = waiter.result_sender.timeout;
                waiter.result_sender.send(Err(RouteChangeError::TimedOut { timeout }));
            } else {
                self.waiters.push(waiter);
            }
        }
    }

    fn resolve_all(&mut self, action: RouteAction, result: Result<(), RouteChangeError>) {
        for waiter in self.waiters.extract_if(.., |waiter| waiter.action == action) {
            waiter.result_sender.send(result.clone());
        }
    }

    fn set_concurrency(&mut self, handler_count: usize, subscriptions: &mut [Subscription]) {
        self.handler_count = handler_count;
        let worker_count = handler_count * self.route.plan.batch_size;
        for subscription in subscriptions {
            subscription.set_concurrency(worker_count);
        }
        self.route.consumer_status.set_concurrency(worker_count);
        self.route.work_queue.set_worker_limit(worker_count);
    }

    /// An exclusive queue would otherwise collect messages until the connection closes.
    fn delete_exclusive_queue(&mut self, subscription: &Subscription, cx: &mut PollContext<'_>) {
        let queue = subscription.get_queue_name();
        if queue.is_empty() || !cx.connection.is_connected() {
            return;
        }
        // The declaration fails unless this connection owns the queue, which skips the deletion.
        let declare = self.topology.declarations.iter().find_map(|declaration| match declaration {
            Declaration::Queue(spec) if spec.exclusive && spec.name == *queue => {
                let version = cx.connection.get_unblocked_server()?.version;
                Some(Method::DeclareQueue(spec.clone().adapt_to_version(version)))
            }
            _ => None,
        });
        if declare.is_some() || matches!(self.route.plan.source, QueueSource::ServerNamed(..)) {
            let methods = declare.into_iter().chain([Method::DeleteQueue(queue.clone())]);
            self.queue_deletion = Some(MethodSequence::start(methods, cx.connection, cx.now));
        }
    }
}

impl Waiter {
    /// Returns `None` for a drain, which the route's mode ends at its own deadline.
    fn get_deadline(&self) -> Option<Instant> {
        (!matches!(self.action, RouteAction::Pause | RouteAction::Remove)).then_some(self.deadline)
    }
}

fn count_unfinished(subscriptions: &[Subscription]) -> usize {
    subscriptions.iter().map(Subscription::count_unfinished).sum()
}

fn check_report(report: ShutdownReport) -> Result<(), RouteChangeError> {
    if report == ShutdownReport::default() {
        Ok(())
    } else {
        Err(RouteChangeError::Unclean(report))
    }
}
