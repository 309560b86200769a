//! The engine's state of one route: drives its subscriptions, scales its workers and reports its
//! status.

mod changes;

use super::{
    declarer::TopologyDeclarer,
    method_sequence::MethodSequence,
    partitions::Membership,
    route::Route,
    subscription::{Subscription, TargetState},
    workers::WorkerTasks,
};
use crate::{
    AmqpError, ConsumerState, Topology,
    connection::ConnectionManager,
    protocol::{Event, Generation},
};
use changes::{RouteMode, Waiter};
use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Waker,
    time::Instant,
};

pub(super) struct ManagedRoute {
    pub route: Arc<Route>,
    /// One id for each partition, or one for a route without partitions.
    pub subscription_ids: Range<usize>,
    /// What the route would declare if it were the only one.
    pub topology: Topology,
    /// What the added router of this route has passed to `Router::declare`.
    pub router_topology: Option<Arc<Topology>>,
    pub stage: RouteStage,
    pub worker_tasks: WorkerTasks,
    /// The current `Queue::concurrency`.
    handler_count: usize,
    mode: RouteMode,
    waiters: Vec<Waiter>,
    membership: Option<Membership>,
    /// Deletes the exclusive queue of a removed route.
    queue_deletion: Option<MethodSequence>,
    /// The last `state` and `affects_readiness` in the route's status.
    reported_state: (ConsumerState, bool),
}

/// The progress of `Handle::add_routes`. The routes of the initial router are `Established`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RouteStage {
    Declaring,
    Subscribing,
    /// Only such a route appears in the broker's status.
    Established,
}

/// The parts of the engine that a route needs during one poll.
pub(super) struct PollContext<'a> {
    pub connection: &'a mut ConnectionManager,
    pub declarer: &'a TopologyDeclarer,
    pub waker: &'a Waker,
    pub service_state: TargetState,
    /// The number of worker tasks of all routes, or `None` if handlers run inline.
    pub service_task_count: Option<usize>,
    pub now: Instant,
}

/// Pairs each route with its subscriptions, which are in the same order.
pub(super) fn zip_subscriptions<'a>(
    routes: &'a mut [ManagedRoute],
    mut subscriptions: &'a mut [Subscription],
) -> impl Iterator<Item = (&'a mut ManagedRoute, &'a mut [Subscription])> {
    routes.iter_mut().map_while(move |route| {
        let route_subscriptions = subscriptions.split_off_mut(..route.subscription_ids.len())?;
        Some((route, route_subscriptions))
    })
}

impl ManagedRoute {
    pub fn new(route: Arc<Route>, subscription_ids: Range<usize>, topology: Topology) -> Self {
        Self {
            subscription_ids,
            topology,
            router_topology: None,
            stage: RouteStage::Established,
            worker_tasks: WorkerTasks::new(),
            handler_count: route.plan.concurrency / route.plan.batch_size,
            mode: RouteMode::Consuming,
            waiters: Vec::new(),
            membership: Membership::new(&route),
            queue_deletion: None,
            reported_state: (ConsumerState::Subscribing, true),
            route,
        }
    }

    /// Iterates over the topologies that are redeclared while the route exists.
    pub fn iter_topologies(&self) -> impl Iterator<Item = &Topology> + Clone {
        std::iter::once(&self.topology).chain(self.router_topology.as_deref())
    }

    pub fn abort_workers(&mut self) {
        self.worker_tasks.abort(&self.route);
    }

    /// Whether the route has a channel or a lock besides the channels of its subscriptions.
    pub fn has_control_channel(&self) -> bool {
        self.queue_deletion.is_some()
            || self.membership.as_ref().is_some_and(|membership| !membership.is_closed())
    }

    pub fn owns_control_channel(&self, channel: Generation) -> bool {
        self.queue_deletion.as_ref().is_some_and(|sequence| sequence.channel == channel)
            || self.membership.as_ref().is_some_and(|membership| membership.owns_channel(channel))
    }

    /// Handles an event of a control channel. Returns the cause if the membership has failed.
    pub fn handle_event(
        &mut self,
        event: Event,
        connection: &mut ConnectionManager,
        now: Instant,
    ) -> Option<AmqpError> {
        let Some(sequence) = &mut self.queue_deletion else {
            return self.membership.as_mut()?.handle_event(event, connection, now);
        };
        if let Err(cause) = sequence.handle_event(event, connection, now)? {
            tracing::debug!(queue = self.route.plan.label(), %cause, "cannot delete the queue");
        }
        self.queue_deletion = None;
        None
    }

    /// Call before `subscriptions` handle the loss.
    pub fn handle_connection_loss(&mut self, subscriptions: &[Subscription]) {
        if let RouteMode::Removing(removal) = &mut self.mode {
            removal.report.is_connection_aborted |= has_open_channel(subscriptions);
        }
        self.queue_deletion = None;
        if let Some(membership) = &mut self.membership {
            membership.handle_connection_loss();
        }
    }

    /// Starts the drains that `service_state` and the route's own mode require.
    pub fn apply_target_state(
        &self,
        service_state: TargetState,
        subscriptions: &mut [Subscription],
        now: Instant,
    ) {
        let target_state = self.get_target_state(service_state);
        for subscription in subscriptions {
            subscription.apply_target_state(target_state, now);
        }
    }

    pub fn advance(&mut self, subscriptions: &mut [Subscription], cx: &mut PollContext<'_>) {
        let now = cx.now;
        let target_state = self.get_target_state(cx.service_state);
        self.enforce_drain_deadline(subscriptions, cx.connection, now);
        let can_open = cx.connection.is_connected() && self.stage != RouteStage::Declaring;
        let may_open = |subscription: &Subscription| {
            can_open && cx.declarer.has_completed(subscription.required_topology_pass)
        };
        if let Some(membership) = &mut self.membership {
            let is_consuming = target_state == TargetState::Consuming;
            let may_join = may_open(&subscriptions[0]);
            membership.advance(is_consuming, may_join, cx.connection, cx.waker, now);
        }
        let mut job_count = 0;
        for (partition_index, subscription) in subscriptions.iter_mut().enumerate() {
            let mut may_subscribe = may_open(subscription);
            if let Some(membership) = &self.membership {
                match membership.get_priority(partition_index) {
                    Some(priority) => subscription.set_consumer_priority(priority, now),
                    None => may_subscribe = false,
                }
            }
            subscription.advance(target_state, may_subscribe, cx.connection, now);
            job_count += subscription.job_count;
        }
        if let Some(task_count) = cx.service_task_count {
            self.worker_tasks.scale(&self.route, job_count, self.handler_count, task_count, now);
        }
        self.advance_mode(subscriptions, cx);
        self.report_status(cx.service_state, subscriptions);
        self.resolve_waiters(subscriptions, cx);
    }

    fn get_target_state(&self, service_state: TargetState) -> TargetState {
        match (&self.mode, service_state) {
            (_, TargetState::Stopped { .. }) => service_state,
            (RouteMode::Removing(removal), _) => {
                TargetState::Stopped { deadline: removal.deadline }
            }
            (RouteMode::Paused { .. }, _) => TargetState::Paused,
            (RouteMode::Consuming | RouteMode::Resuming { .. }, _) => service_state,
        }
    }

    fn report_status(&mut self, service_state: TargetState, subscriptions: &[Subscription]) {
        let Route { consumer_status, metrics, .. } = &*self.route;
        let unsettled_count: usize = subscriptions.iter().map(Subscription::unsettled_count).sum();
        if consumer_status.unsettled_count.swap(unsettled_count, Relaxed) != unsettled_count {
            metrics.in_flight.set(unsettled_count as f64);
        }
        let is_consuming = matches!(self.mode, RouteMode::Consuming);
        let state = match service_state {
            TargetState::Stopped { .. } => ConsumerState::Stopped,
            TargetState::Paused => ConsumerState::Paused,
            TargetState::Consuming if !is_consuming => ConsumerState::Paused,
            TargetState::Consuming if is_subscribing(subscriptions) => ConsumerState::Subscribing,
            TargetState::Consuming => ConsumerState::Subscribed,
        };
        let affects_readiness = is_consuming || service_state != TargetState::Consuming;
        if self.reported_state != (state, affects_readiness) {
            self.reported_state = (state, affects_readiness);
            consumer_status.update(|status| {
                status.state = state;
                status.affects_readiness = affects_readiness;
            });
        }
    }
}

pub(super) fn is_subscribing<'a>(
    subscriptions: impl IntoIterator<Item = &'a Subscription>,
) -> bool {
    let mut states = subscriptions.into_iter().map(|subscription| subscription.consumer_state);
    states.any(|state| state == ConsumerState::Subscribing)
}

pub(super) fn has_open_channel(subscriptions: &[Subscription]) -> bool {
    subscriptions.iter().any(|subscription| subscription.get_open_channel().is_some())
}
