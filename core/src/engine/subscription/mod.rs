//! One queue's channel and consumer: receives deliveries, dispatches jobs and batches settlements.
//!
//! The *window* is the consumer's prefetch window: the `prefetch` deliveries that the broker lets
//! it have unacked. A *resize* changes the prefetch, which requires replacing the consumer.

mod channel;
mod deliveries;
mod drain;
mod events;
mod flow_control;
mod flush;
mod reconfiguration;
mod state;
mod streams;

use super::{
    JobResult,
    ack_batcher::AckBatcher,
    consumer_group::ConsumerGroup,
    prefetch::PrefetchController,
    queue_profile::{QueueProfile, QueueType},
    redelivery::RedeliveryTracker,
    route::Route,
    stream_position::StreamPosition,
    work_queue::{Admission, Job},
};
use crate::{
    ConsumerState, StreamStart,
    connection::ConnectionManager,
    pipeline::{DeliveryId, Disposition},
    protocol::{Generation, SettleMethod},
    republish::FailedMessage,
    topology::QueueSource,
};
use channel::ChannelState;
use drain::{Drain, DrainReason};
use flow_control::FlowControl;
use reconfiguration::OrderingKeys;
use smol_str::SmolStr;
use state::State;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// The state that the engine requires every subscription to reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TargetState {
    Consuming,
    Paused,
    Stopped { deadline: Instant },
}

pub(super) struct Subscription {
    /// The `route_index` of its deliveries, which is never reused.
    pub id: usize,
    /// 0 on a route without partitions.
    pub partition_index: usize,
    pub route: Arc<Route>,
    pub prefetch_controller: PrefetchController,
    pub ack_batcher: AckBatcher,
    /// The number of jobs in `new_jobs`, in the work queue or running, from any channel.
    pub job_count: usize,
    /// The `TopologyDeclarer` pass that must complete before the channel opens.
    pub required_topology_pass: u64,
    pub consumer_state: ConsumerState,
    /// The number of failures requeued since the last ack.
    pub consecutive_requeue_count: u32,
    /// Deliveries at the delivery limit, which the engine dead-letters without handling them.
    pub over_limit_deliveries: Vec<(DeliveryId, FailedMessage)>,
    /// When the window was last seen full, which indicates a backlog.
    pub window_full_at: Option<Instant>,
    state: State,
    channel: ChannelState,
    /// Set from the decision to close the channel until it has closed.
    drain: Option<Drain>,
    /// Whether the route stays ready although its channel is being replaced.
    is_reopening: bool,
    flow_control: FlowControl,
    queue_profile: QueueProfile,
    redelivery_tracker: RedeliveryTracker,
    /// The route's current worker count.
    concurrency: usize,
    ordering_keys: OrderingKeys,
    /// The `x-priority` of the first consumer on a channel.
    consumer_priority: i32,
    /// Empty while a server-named queue has yet to be declared.
    queue: SmolStr,
    /// Jobs that `dispatch_jobs` has not moved to the work queue yet.
    new_jobs: Vec<Job>,
    admission: Admission,
    /// No isolated job starts before this time.
    isolated_start_at: Option<Instant>,
    last_completion_at: Option<Instant>,
    /// Whether an existing queue that may be a classic one has delivered a message with a priority.
    has_unknown_priorities: bool,
    /// Whether a quorum queue has delivered a message with a priority. It would redeliver a
    /// requeued surplus before a high-priority message.
    has_quorum_priorities: bool,
    /// Whether the broker has cancelled a consumer for a consumer timeout, which it does not count
    /// toward the delivery limit.
    has_consumer_timed_out: bool,
    /// Set for a stream, and for an existing queue until it proves not to be one.
    stream_position: Option<StreamPosition>,
    consumer_group: Option<ConsumerGroup>,
}

impl Subscription {
    pub fn new(id: usize, partition_index: usize, route: Arc<Route>, now: Instant) -> Self {
        let plan = &route.plan;
        Self {
            prefetch_controller: PrefetchController::new(plan.concurrency, now),
            ack_batcher: AckBatcher::new(plan.concurrency, now),
            job_count: 0,
            required_topology_pass: u64::MAX,
            consumer_state: ConsumerState::Subscribing,
            consecutive_requeue_count: 0,
            over_limit_deliveries: Vec::new(),
            window_full_at: None,
            state: State::CLOSED,
            channel: ChannelState::default(),
            drain: None,
            is_reopening: false,
            flow_control: FlowControl::default(),
            queue_profile: QueueProfile::new(plan),
            redelivery_tracker: RedeliveryTracker::default(),
            id,
            partition_index,
            concurrency: plan.concurrency,
            ordering_keys: if plan.order_by.is_some() && plan.concurrency > 1 {
                OrderingKeys::Used
            } else {
                OrderingKeys::Unused
            },
            consumer_priority: 0,
            queue: plan.get_queue_name(partition_index).clone(),
            new_jobs: Vec::new(),
            admission: Admission::Open,
            isolated_start_at: None,
            last_completion_at: None,
            has_unknown_priorities: false,
            has_quorum_priorities: false,
            has_consumer_timed_out: false,
            stream_position: match plan.source {
                QueueSource::Stream(start) => {
                    Some(StreamPosition::new(start).with_filtering(plan.stream_filter.is_some()))
                }
                QueueSource::Existing => Some(StreamPosition::new(StreamStart::Next)),
                _ => None,
            }
            .map(|position| position.with_progress(route.states.get().cloned())),
            consumer_group: ConsumerGroup::new(&route),
            route,
        }
    }

    /// Returns the open channel or, without one, that of the consumer group.
    pub fn get_open_channel(&self) -> Option<Generation> {
        match self.state {
            State::Closed { .. } => self.consumer_group.as_ref()?.get_channel(),
            _ => Some(self.channel.id),
        }
    }

    /// Whether the events of `channel` belong to this subscription.
    pub fn owns_channel(&self, channel: Generation) -> bool {
        self.get_open_channel() == Some(channel)
            || self
                .consumer_group
                .as_ref()
                .is_some_and(|consumer_group| consumer_group.get_channel() == Some(channel))
    }

    /// Whether the delivery belongs to the open channel and has not been settled.
    pub fn is_unsettled(&self, delivery_id: DeliveryId) -> bool {
        self.channel.id == delivery_id.channel
            && self.channel.ack_tracker.is_unsettled(delivery_id.tag)
    }

    pub fn is_draining(&self) -> bool {
        self.drain.is_some()
    }

    /// Whether blocked deliveries fill the window, so that no message is handled.
    pub fn is_window_exhausted(&self) -> bool {
        self.flow_control.is_window_exhausted
    }

    pub fn unsettled_count(&self) -> usize {
        self.channel.ack_tracker.unsettled_count()
    }

    /// Returns the consumed queue's name, which is empty until a server-named queue is declared.
    pub fn get_queue_name(&self) -> &SmolStr {
        &self.queue
    }

    /// Whether a pause has completed.
    pub fn is_drained(&self) -> bool {
        if self.needs_channel(TargetState::Paused) {
            return self.count_running_handlers() == 0;
        }
        self.job_count == 0 && self.get_open_channel().is_none()
    }

    /// Counts the deliveries whose handling has begun and not completed.
    pub fn count_unfinished(&self) -> usize {
        self.channel.count_in_progress().max(self.job_count)
    }

    /// Whether the route shares the prefetch limits with the other busy routes.
    pub fn update_busy_state(&mut self, now: Instant) -> bool {
        let can_grow = self.job_count > 0
            && self.job_count >= self.channel.consumer.prefetch.into()
            && self.is_prefetch_adaptive();
        self.prefetch_controller.update_busy_state(self.job_count, can_grow, now)
    }

    pub fn record_completion(&mut self, job_result: &JobResult, now: Instant) {
        self.job_count -= 1;
        self.last_completion_at = Some(now);
        self.flow_control.record_completion();
        self.delay_isolated_start(now);
        if !matches!(job_result.disposition, Some(Disposition::Requeue)) {
            let prefetch = self.channel.consumer.prefetch;
            self.prefetch_controller.record_completion(job_result.handler_duration, prefetch, now);
            self.ack_batcher.record_completion(prefetch, now);
        }
    }

    /// Whether settlements are withheld for the few round trips that a resize takes.
    pub fn is_resizing(&self) -> bool {
        self.state.is_resizing()
            && !matches!(self.state, State::AwaitingHandover { deadline: None, .. })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let state_deadline = match (self.state, &self.drain) {
            (State::Consuming, _) => self.flow_control.poll_timeout(),
            (State::Draining, Some(drain)) => drain.deadline,
            (state, _) => state.get_deadline(),
        };
        let flush_at = self.channel.flush_at.filter(|_| !self.withholds_acks());
        let group_deadline = self.consumer_group.as_ref().and_then(ConsumerGroup::poll_timeout);
        [
            state_deadline,
            group_deadline,
            flush_at,
            self.isolated_start_at,
            self.get_isolation_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Starts a drain if `target_state` needs no channel.
    pub fn apply_target_state(&mut self, target_state: TargetState, now: Instant) {
        if self.needs_channel(target_state) {
            return;
        }
        self.is_reopening = false;
        match target_state {
            _ if matches!(self.state, State::Closed { .. }) => {}
            TargetState::Stopped { deadline } => {
                self.begin_drain(DrainReason::Stop { deadline }, now)
            }
            _ => self.begin_drain(DrainReason::Pause, now),
        }
        // After `begin_drain`, so that a worker whose handler returns early finds no other job.
        if matches!(target_state, TargetState::Stopped { .. }) {
            self.route.work_queue.mark_stopping();
        }
    }

    /// Closes the channel without waiting for running handlers. The broker requeues their messages.
    pub fn force_close(&mut self, connection: &mut ConnectionManager, now: Instant) {
        if !matches!(self.state, State::Closed { .. } | State::Closing) {
            self.discard_unsettled(connection);
            self.run_transitions(TargetState::Stopped { deadline: now }, false, connection, now);
        }
    }

    /// Dispatches new jobs, runs the state machine and flushes the settlements that are due.
    /// `may_open` is true if the connection is open and the topology is declared.
    pub fn advance(
        &mut self,
        target_state: TargetState,
        may_open: bool,
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        if self.get_isolation_deadline().is_some_and(|deadline| deadline <= now) {
            self.redelivery_tracker.lift_restriction();
        }
        if !self.new_jobs.is_empty() && self.channel.is_window_full() {
            self.window_full_at = Some(now);
        }
        self.assign_pending_keys();
        self.dispatch_jobs(target_state, now);
        let may_subscribe = self.advance_consumer_group(target_state, may_open, connection, now);
        self.run_transitions(target_state, may_subscribe, connection, now);
        self.advance_consumer_group(target_state, may_open, connection, now);
        self.dispatch_jobs(target_state, now);
        self.flush_if_due(connection, now);
        self.update_consumer_state(target_state);
    }

    fn run_transitions(
        &mut self,
        target_state: TargetState,
        may_open: bool,
        connection: &mut ConnectionManager,
        now: Instant,
    ) {
        while self.channel.method_sent_at.is_none() {
            let next = self.transition(target_state, may_open, connection, now);
            if std::mem::replace(&mut self.state, next) == next {
                break;
            }
        }
    }

    /// Whether the channel stays open in `target_state`. Cancelling would delete an auto-delete
    /// queue, so a temporary queue keeps its consumer during a pause.
    pub fn needs_channel(&self, target_state: TargetState) -> bool {
        target_state == TargetState::Consuming
            || target_state == TargetState::Paused && self.queue_profile.is_temporary
    }

    /// No channel opens while a handler still runs a message with a high delivery count. The
    /// message would be redelivered, and the next disconnect would increment its count again.
    fn should_open(&self, target_state: TargetState) -> bool {
        let has_running_suspect = self.job_count > 0
            && !self
                .redelivery_tracker
                .is_far_from_delivery_limit(self.queue_profile.get_delivery_limit());
        // A delivery could only wait for the consumer timeout, which counts toward its limit.
        let is_waiting_for_database =
            self.job_count > 0 && self.route.consumer_status.is_waiting_for_database();
        self.needs_channel(target_state) && !has_running_suspect && !is_waiting_for_database
    }

    /// Whether the route guarantees order, among all messages or among those with one key.
    fn is_ordered(&self) -> bool {
        let plan = &self.route.plan;
        plan.order_by.is_some() || self.concurrency == plan.batch_size
    }

    /// Whether jobs wait for their ordering key. A single worker preserves order without that.
    fn uses_ordering_keys(&self) -> bool {
        self.ordering_keys == OrderingKeys::Used
    }

    /// Whether cancelling a consumer whose window is not full can break the route's order.
    fn can_cancel_reorder(&self) -> bool {
        self.is_ordered() && self.queue_profile.queue_type == Some(QueueType::Quorum)
    }

    fn get_requeue_method(&self) -> SettleMethod {
        if self.queue_profile.is_nack_uncounted() {
            SettleMethod::NackRequeue
        } else {
            SettleMethod::RejectRequeue
        }
    }

    /// Returns how long to wait for frames that may be in flight: `delay`, or zero for a broker
    /// without latency, such as the test broker.
    fn get_in_flight_delay(&self, delay: Duration) -> Duration {
        if self.prefetch_controller.round_trip.is_zero() { Duration::ZERO } else { delay }
    }

    fn reset_queue_name(&mut self) {
        self.queue = self.route.plan.get_queue_name(self.partition_index).clone();
    }

    fn reset_channel(&mut self) {
        self.cancel_unstarted_jobs();
        self.route.work_queue.close(self.partition_index);
        self.channel = ChannelState::default();
        self.drain = None;
        self.flow_control = FlowControl::default();
    }

    /// Flushes the settlements, and leaves the unsettled deliveries for the close to requeue.
    fn discard_unsettled(&mut self, connection: &mut ConnectionManager) {
        self.send_settlements(connection);
        let ChannelState { id, last_tag, method_sent_at, .. } = self.channel;
        self.reset_channel();
        self.channel = ChannelState {
            id,
            last_tag,
            method_sent_at,
            requeues_new_deliveries: true,
            ..ChannelState::default()
        };
        self.is_reopening = false;
        self.state = State::ClosePending;
    }

    fn report_prefetch(&mut self) {
        let prefetch = self.channel.consumer.prefetch;
        self.route.metrics.prefetch.set(prefetch);
        self.route.consumer_status.update(|status| {
            if !self.route.plan.is_partitioned() {
                status.queue = self.queue.to_string();
            }
            status.prefetch = prefetch;
        });
    }

    fn update_consumer_state(&mut self, target_state: TargetState) {
        let is_subscribed = self.channel.has_subscribed && self.drain.is_none();
        self.is_reopening &= !is_subscribed;
        self.consumer_state = match target_state {
            TargetState::Stopped { .. } => ConsumerState::Stopped,
            TargetState::Paused => ConsumerState::Paused,
            TargetState::Consuming if is_subscribed || self.is_reopening => {
                ConsumerState::Subscribed
            }
            TargetState::Consuming => ConsumerState::Subscribing,
        };
    }
}
