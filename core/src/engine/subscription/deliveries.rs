//! Turns a channel's deliveries into jobs, and decides when workers may start them.

use super::{Subscription, TargetState, reconfiguration::OrderingKeys, state::State};
use crate::{
    Failure, FailureKind, FieldValue, Message,
    engine::{
        queue_profile::{QueueType, get_priority},
        redelivery::{Restriction, count_overtaken, get_delivery_count},
        work_queue::{Admission, Job},
    },
    failure::header_names::STREAM_OFFSET,
    pipeline::DeliveryId,
    republish::{FailedMessage, restore_retried_message},
};
use std::time::{Duration, Instant};

/// After a suspect has run in isolation for this long, the other workers may start jobs again.
const ISOLATION_TIMEOUT: Duration = Duration::from_secs(5);
/// The time allowed for an ack to be written before the next isolated handler can crash the
/// process.
const ISOLATED_ACK_DELAY: Duration = Duration::from_millis(2);
/// The time allowed for the first prefetch window of every route to arrive, so that its jobs can be
/// reordered.
const WINDOW_ARRIVAL_DELAY: Duration = Duration::from_millis(100);

impl Subscription {
    /// Lets one route at a time run the suspected poison messages of its first prefetch window,
    /// once any of them is halfway to its delivery limit.
    ///
    /// A poison message also crashes the other routes, whose first deliveries would follow it to
    /// the delivery limit. The order of the routes alternates with the delivery count, so that
    /// those deliveries complete before the poison message runs.
    pub fn schedule_poison_suspects(subscriptions: &mut [Self], now: Instant) {
        let has_suspect = |subscription: &Self| {
            subscription
                .redelivery_tracker
                .has_unsettled_initial_suspect(&subscription.channel.ack_tracker)
        };
        let candidates = subscriptions.iter().filter(|subscription| has_suspect(subscription));
        let is_near_limit = |subscription: &Self| {
            !subscription
                .redelivery_tracker
                .is_far_from_delivery_limit(subscription.queue_profile.get_delivery_limit())
        };
        let is_any_near_limit = candidates.clone().any(is_near_limit);
        let max_count = candidates
            .clone()
            .map(|subscription| subscription.redelivery_tracker.max_delivery_count)
            .max();
        let mut indexes = candidates.map(|subscription| subscription.id);
        let is_reversed = max_count.is_some_and(|count| count % 2 == 1);
        let selected_index = if is_reversed { indexes.next_back() } else { indexes.next() };
        for subscription in subscriptions {
            let is_deferred = is_any_near_limit
                && selected_index != Some(subscription.id)
                && has_suspect(subscription);
            let was_deferred = subscription.redelivery_tracker.is_deferred;
            subscription.redelivery_tracker.is_deferred = is_deferred;
            if was_deferred && !is_deferred {
                subscription.delay_isolated_start(now);
            }
        }
    }

    /// Records `tag` as unsettled and appends a job to `new_jobs`, unless the delivery must be
    /// dead-lettered or requeued without running its handler.
    pub(super) fn handle_delivery(&mut self, tag: u64, mut message: Message, now: Instant) {
        let received_at = self.channel.next_arrival_time.take().unwrap_or(now);
        let is_only_delivery = self.channel.ack_tracker.unsettled_count() == 0;
        self.channel.record_delivery(tag, now);
        self.prefetch_controller
            .record_delivery(message.encoded_properties().len(), message.body().len());
        if self.queue_profile.queue_type.is_none() && self.stream_position.is_some() {
            self.detect_stream(&message);
        }
        let delivery_count = get_delivery_count(&message);
        let delivery_limit = self.queue_profile.get_delivery_limit();
        self.redelivery_tracker.record_delivery(
            tag,
            delivery_count,
            is_only_delivery,
            delivery_limit,
            now,
        );
        let consumer = self.channel.consumer;
        if consumer.first_tag == 1
            && tag <= consumer.prefetch.into()
            && self.redelivery_tracker.record_initial_delivery()
        {
            self.isolated_start_at = Some(now + self.get_in_flight_delay(WINDOW_ARRIVAL_DELAY));
        }
        let delivery_id = DeliveryId { route_index: self.id, channel: self.channel.id, tag };
        if delivery_count > 0 && self.queue_profile.queue_type.is_none() {
            self.queue_profile.queue_type = Some(QueueType::Quorum);
        }
        if delivery_count >= self.queue_profile.get_dead_letter_threshold()
            && self.should_enforce_delivery_limit()
        {
            let attempt = restore_retried_message(
                &mut message,
                self.route.plan.get_origin_label(self.partition_index),
            );
            let text = format_args!(
                "the message was requeued {delivery_count} times without being \
                 settled; its handler may crash the process or exceed the consumer timeout"
            );
            let failure = Failure::new(FailureKind::Permanent, "DeliveryLimit", &text);
            let failed = FailedMessage { message, failure, attempt };
            self.over_limit_deliveries.push((delivery_id, failed));
            return;
        }
        let overtakes_surplus =
            matches!(self.state, State::Requeueing { .. }) && !message.redelivered();
        if self.channel.requeues_new_deliveries || overtakes_surplus {
            self.channel.tags_to_requeue.push(tag);
            return;
        }
        if !self.track_offset(tag, &message, now) {
            return;
        }
        if get_priority(&message).is_some_and(|priority| priority > 0) {
            self.has_unknown_priorities = self.queue_profile.may_have_unknown_priorities();
            self.has_quorum_priorities =
                self.queue_profile.has_quorum_priorities() && self.route.plan.order_by.is_none();
        }
        let overtaken_count = count_overtaken(delivery_count, delivery_limit);
        if overtaken_count.is_some() && consumer.prefetch > 1 {
            self.isolated_start_at = Some(now + self.get_in_flight_delay(WINDOW_ARRIVAL_DELAY));
        }
        let runs_first = !is_only_delivery && overtaken_count.is_some_and(|count| tag > count);
        let ordering_key = if runs_first { None } else { self.get_ordering_key(&message) };
        let priority = match self.route.plan.order_by {
            _ if runs_first => u8::MAX,
            Some(_) => 0,
            None => self.queue_profile.get_priority_level(&message),
        };
        self.new_jobs.push(Job {
            delivery_id,
            partition_index: self.partition_index,
            message,
            ordering_key,
            priority,
            received_at,
        });
        self.job_count += 1;
    }

    /// Marks for requeueing a delivery whose body the transport discarded at the byte limit.
    pub(super) fn handle_discarded(&mut self, tag: u64, body_size: usize, now: Instant) {
        self.channel.record_delivery(tag, now);
        self.prefetch_controller.record_delivery(0, body_size);
        self.channel.tags_to_requeue.push(tag);
        self.channel.requeues_new_deliveries = true;
    }

    /// Moves the unstarted jobs to `tags_to_requeue`, and sets `requeues_new_deliveries`.
    pub(super) fn cancel_unstarted_jobs(&mut self) {
        let jobs = self
            .route
            .work_queue
            .take_unstarted(self.partition_index)
            .into_iter()
            .chain(self.new_jobs.drain(..));
        for job in jobs {
            self.job_count -= 1;
            self.channel.tags_to_requeue.push(job.delivery_id.tag);
        }
        self.channel.requeues_new_deliveries = true;
    }

    /// Requeues the deliveries in `tags_to_requeue`, and clears `requeues_new_deliveries`.
    pub(super) fn requeue_surplus(&mut self, now: Instant) {
        self.channel.requeue_marked_deliveries(self.get_requeue_method(), now);
        self.channel.requeues_new_deliveries = false;
    }

    /// Counts the jobs that are inside a handler or an in-place retry, not waiting in a middleware.
    pub(super) fn count_running_handlers(&self) -> usize {
        let stats = self.route.work_queue.collect_stats(self.partition_index);
        let unstarted_count = self.new_jobs.len() + stats.runnable_count + stats.key_waiter_count;
        self.job_count.saturating_sub(unstarted_count + stats.middleware_waiter_count)
    }

    pub(super) fn get_restriction(&self) -> Restriction {
        let is_strictly_ordered = self.is_ordered() && self.route.plan.batch_size == 1;
        self.redelivery_tracker.get_restriction(&self.channel.ack_tracker, is_strictly_ordered)
    }

    /// Returns when the isolation of the running job times out, if it can.
    pub(super) fn get_isolation_deadline(&self) -> Option<Instant> {
        let is_restricted =
            matches!(self.get_restriction(), Restriction::Isolation | Restriction::NoGrowth);
        let can_time_out = is_restricted
            && self.job_count > 0
            && self.concurrency > 1
            && self
                .redelivery_tracker
                .is_far_from_delivery_limit(self.queue_profile.get_delivery_limit());
        let last_progress_at = self.last_completion_at.max(self.channel.last_delivery_at)?;
        can_time_out.then(|| last_progress_at + ISOLATION_TIMEOUT)
    }

    /// Call when a job ends, so that its ack precedes the next isolated handler.
    pub(super) fn delay_isolated_start(&mut self, now: Instant) {
        if self.admission == Admission::Isolated && self.job_count > 0 {
            let delay =
                self.get_in_flight_delay(ISOLATED_ACK_DELAY) + self.prefetch_controller.round_trip;
            self.isolated_start_at = self.isolated_start_at.max(Some(now + delay));
        }
    }

    /// Moves `new_jobs` to the work queue, and updates which jobs workers may start.
    pub(super) fn dispatch_jobs(&mut self, target_state: TargetState, now: Instant) {
        let admission = match self.state {
            _ if target_state == TargetState::Paused => Admission::Paused,
            _ if self.ordering_keys == OrderingKeys::Pending => Admission::Paused,
            State::AwaitingIdle { .. } => Admission::Paused,
            _ if self.get_restriction() == Restriction::Isolation => Admission::Isolated,
            _ => Admission::Open,
        };
        if !self.new_jobs.is_empty() || admission != self.admission {
            self.route.metrics.deliveries.increment(self.new_jobs.len() as u64);
            self.route.work_queue.enqueue_jobs(self.partition_index, &mut self.new_jobs, admission);
            self.admission = admission;
        }
        self.isolated_start_at.take_if(|deadline| *deadline <= now);
        if admission == Admission::Isolated
            && self.isolated_start_at.is_none()
            && !self.redelivery_tracker.is_deferred
        {
            self.route.work_queue.admit_one_if_idle(self.partition_index, self.job_count);
        }
    }

    /// Returns the `x-stream-offset` of a new consumer.
    pub(super) fn get_stream_offset(&mut self) -> Option<FieldValue> {
        let position = self.stream_position.as_mut()?;
        if let Some(offset) =
            position.get_next_offset_argument().filter(|_| self.channel.has_subscribed)
        {
            return Some(offset);
        }
        // Other queue types reject the argument, so the first consumer of an existing queue omits
        // it.
        let needs_offset = self.queue_profile.is_stream() || position.has_started();
        let offset = position.begin_subscription(self.route.runtime.wall_time());
        needs_offset.then_some(offset)
    }

    fn detect_stream(&mut self, first_message: &Message) {
        if first_message.header(STREAM_OFFSET).is_none() {
            self.stream_position = None;
            return;
        }
        self.queue_profile.queue_type = Some(QueueType::Stream);
        tracing::warn!(
            queue = self.route.plan.label(),
            "the queue is a stream and the route has no `consumer_group`, so a restart skips the \
             messages that were published before it"
        );
    }

    fn should_enforce_delivery_limit(&self) -> bool {
        self.queue_profile.is_known_to_discard_at_limit()
            || (self.queue_profile.needs_own_delivery_limit() || self.has_consumer_timed_out)
                && !self.redelivery_tracker.follows_handler_requeue()
    }

    pub(super) fn get_ordering_key(&self, message: &Message) -> Option<u64> {
        let plan = &self.route.plan;
        let order_by = plan.order_by.as_ref().filter(|_| self.uses_ordering_keys())?;
        let mut original = message.clone();
        restore_retried_message(&mut original, plan.get_origin_label(self.partition_index));
        order_by.hash_key(&original)
    }
}
