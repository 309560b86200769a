//! Drains a channel, so that its unstarted deliveries are requeued once and in order.
//!
//! Closing a channel requeues its deliveries in order. Two things break that order on a quorum
//! queue: `basic.cancel` requeues an in-flight delivery ahead of the prefetched ones, and messages
//! that were requeued earlier stay ahead of any that are requeued now.

use super::{Subscription, state::Resize};
use crate::engine::{
    close_barrier::CloseAction, prefetch::MAX_PREFETCH, queue_profile::ReplacementStrategy,
    work_queue::Admission,
};
use std::time::{Duration, Instant};

/// How long the broker has to fill the prefetch window before the queue is assumed to be empty.
const FILL_TIMEOUT: Duration = Duration::from_millis(250);
/// Replaces `FILL_TIMEOUT` after an ack, if a missed redelivery would end up out of order.
const REDELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// After this long without a delivery, none is assumed to be in flight.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
const MIN_DRAIN_RESIZE_PREFETCH: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DrainReason {
    Stop {
        deadline: Instant,
    },
    Pause,
    /// The subscription continues on a new channel.
    Reopen,
}

pub(super) struct Drain {
    /// Until this time the unstarted and waiting jobs continue, because a requeue would reorder
    /// them or bring them near the delivery limit.
    run_unstarted_until: Option<Instant>,
    /// Until this time a new consumer's first delivery may be in flight. Its delivery count decides
    /// whether `run_unstarted_until` applies.
    first_delivery_deadline: Option<Instant>,
    fill_started_at: Instant,
    /// Whether a handler was interrupted in a wait. Its message precedes the unstarted ones.
    has_interrupted_wait: bool,
    /// Whether settlements are withheld, because each would release another delivery.
    pub withholds_acks: bool,
    /// When `select_drain_action` must run again if no event occurs.
    pub deadline: Option<Instant>,
}

pub(super) enum DrainAction {
    Wait,
    Cancel,
    /// Prefetches more of the messages that were requeued earlier, so that the close requeues all
    /// of them together and in order.
    Resize(Resize),
    /// Makes a round trip, whose response shows that the broker has read the settlements.
    Synchronize,
    Close,
}

impl Drain {
    pub fn restart_fill_timer(&mut self, now: Instant) {
        self.fill_started_at = now;
    }
}

impl Subscription {
    pub(super) fn begin_drain(&mut self, reason: DrainReason, now: Instant) {
        self.is_reopening = reason == DrainReason::Reopen;
        if self.drain.is_some() {
            return;
        }
        let first_delivery_deadline =
            self.get_first_delivery_deadline().filter(|deadline| now < *deadline);
        // A handler that takes a `Cancellation` would abandon each unstarted job.
        let may_run_unstarted = !self.route.plan.is_cancellable
            && (first_delivery_deadline.is_some() || self.should_run_unstarted());
        let run_unstarted_until = match reason {
            // Jobs start for half of the drain timeout. The other half is for the last to complete.
            DrainReason::Stop { deadline } if may_run_unstarted => {
                Some(now + deadline.saturating_duration_since(now) / 2)
            }
            _ => None,
        };
        let mut drain = Drain {
            run_unstarted_until: run_unstarted_until.filter(|until| now < *until),
            first_delivery_deadline,
            fill_started_at: now,
            has_interrupted_wait: false,
            withholds_acks: true,
            deadline: None,
        };
        if drain.run_unstarted_until.is_none() {
            self.cancel_waiting_jobs(&mut drain);
        }
        self.drain = Some(drain);
    }

    /// Cancels the unstarted jobs, and those that wait in a middleware or for an in-place retry.
    fn cancel_waiting_jobs(&mut self, drain: &mut Drain) {
        self.cancel_unstarted_jobs();
        drain.has_interrupted_wait = self.route.work_queue.interrupt_waits(self.partition_index)
            || self.route.plan.is_cancellable;
    }

    fn get_first_delivery_deadline(&self) -> Option<Instant> {
        let has_delivery_counts =
            !self.queue_profile.is_classic() && !self.queue_profile.is_stream();
        (has_delivery_counts && self.channel.is_consuming && self.channel.last_tag == 0).then(
            || self.prefetch_controller.get_sample_start() + self.get_in_flight_delay(FILL_TIMEOUT),
        )
    }

    /// Whether another requeue would reorder the unstarted deliveries, or bring them near the
    /// delivery limit.
    fn should_run_unstarted(&self) -> bool {
        let is_prefetch_low = usize::from(self.channel.consumer.prefetch) <= 2 * self.concurrency;
        let count_threshold = (self.queue_profile.get_delivery_limit() / 4).max(1);
        !self.channel.requeues_new_deliveries
            && !self.redelivery_tracker.follows_handler_requeue()
            && (is_prefetch_low && self.may_precede_requeued_messages()
                || self.redelivery_tracker.max_delivery_count >= count_threshold
                    && self.job_count > 0)
    }

    /// Whether the route is ordered, and the queue may contain requeued messages that belong after
    /// the unacked ones. A fixed prefetch receives all of those at once.
    pub(super) fn may_precede_requeued_messages(&self) -> bool {
        self.is_ordered()
            && self.is_prefetch_adaptive()
            && self.redelivery_tracker.last_delivery_count > 0
    }

    pub(super) fn select_drain_action(&mut self, now: Instant) -> DrainAction {
        let Some(mut drain) = self.drain.take() else { return DrainAction::Close };
        let action = self.advance_drain(&mut drain, now);
        // The next isolated handler may crash the process, which would lose the withheld acks.
        if self.admission == Admission::Isolated
            && self.job_count > 0
            && matches!(action, DrainAction::Wait)
        {
            drain.withholds_acks = false;
        }
        self.drain = Some(drain);
        action
    }

    fn advance_drain(&mut self, drain: &mut Drain, now: Instant) -> DrainAction {
        if let Some(deadline) = drain.first_delivery_deadline.take() {
            let deadline = drain.run_unstarted_until.map_or(deadline, |until| until.min(deadline));
            if self.channel.last_tag == 0 && now < deadline {
                drain.first_delivery_deadline = Some(deadline);
                drain.deadline = Some(deadline);
                return DrainAction::Wait;
            }
            if !self.should_run_unstarted() {
                drain.run_unstarted_until = drain.run_unstarted_until.and(Some(now));
            }
        }
        if drain.run_unstarted_until.take_if(|until| *until <= now).is_some() {
            self.cancel_waiting_jobs(drain);
        }
        drain.deadline = drain.run_unstarted_until;
        drain.withholds_acks = false;
        let replacement = self.queue_profile.select_replacement();
        let is_stream = self.queue_profile.is_stream();
        // With any other strategy, a cancel would promote a standby or delete the queue.
        let is_cancel_safe = replacement == ReplacementStrategy::CancelFirst && !is_stream;
        let prefers_nack = is_cancel_safe && self.queue_profile.is_nack_uncounted();
        let is_window_full = self.channel.is_window_full();
        let is_idle = self.channel.count_in_progress() == 0;
        let has_tags_to_requeue = !self.channel.tags_to_requeue.is_empty();
        let should_prefetch_requeued =
            has_tags_to_requeue && self.should_prefetch_requeued(replacement);
        let plan = &self.route.plan;
        let can_requeue_early = is_cancel_safe
            && (!self.is_ordered()
                || plan.order_by.is_none()
                    && !plan.retry.is_in_place
                    && !drain.has_interrupted_wait
                    && self.queue_profile.requeues_to_head()
                    && !self.may_precede_requeued_messages());

        if self.channel.is_consuming && !is_stream {
            let quiet_at = self
                .channel
                .last_delivery_at
                .map_or(now, |delivered_at| delivered_at + self.get_in_flight_delay(QUIET_PERIOD));
            let can_cancel = if is_cancel_safe {
                is_window_full || !self.can_cancel_reorder() || can_requeue_early && now >= quiet_at
            } else {
                is_window_full && is_idle && !has_tags_to_requeue
            };
            if can_cancel {
                drain.withholds_acks = true;
                return DrainAction::Cancel;
            }
            let mut fill_deadline = drain.fill_started_at + self.get_in_flight_delay(FILL_TIMEOUT);
            if let Some(completed_at) =
                self.last_completion_at.filter(|_| self.may_precede_requeued_messages())
            {
                fill_deadline =
                    fill_deadline.max(completed_at + self.get_in_flight_delay(REDELIVERY_TIMEOUT));
            }
            let needs_full_window = !self.channel.requeues_new_deliveries
                || prefers_nack
                || self.may_precede_requeued_messages();
            if !is_window_full && needs_full_window && now < fill_deadline {
                drain.withholds_acks = true;
                drain.deadline = Some(
                    drain.deadline.map_or(fill_deadline, |deadline| deadline.min(fill_deadline)),
                );
                return DrainAction::Wait;
            }
            self.channel.requeues_new_deliveries = true;
            drain.withholds_acks =
                is_window_full && !has_tags_to_requeue && drain.run_unstarted_until.is_some();
            if can_requeue_early && !is_idle {
                drain.deadline = drain.deadline.into_iter().chain([quiet_at]).min();
            }
        }
        if !is_idle {
            if can_requeue_early && !self.channel.is_consuming {
                self.channel.requeue_marked_deliveries(self.get_requeue_method(), now);
            }
            return DrainAction::Wait;
        }
        if should_prefetch_requeued && (is_window_full || !self.channel.is_consuming) {
            let prefetch = self.channel.tags_to_requeue.len().max(MIN_DRAIN_RESIZE_PREFETCH) as u16;
            let resize =
                Resize { prefetch, replacement, is_optional: false, was_window_full: true };
            return DrainAction::Resize(resize);
        }
        if prefers_nack && !self.channel.is_consuming {
            self.channel.requeue_marked_deliveries(self.get_requeue_method(), now);
        }
        match self.channel.close_barrier.select_action(now) {
            CloseAction::Synchronize => DrainAction::Synchronize,
            CloseAction::Wait => {
                drain.deadline = self.channel.close_barrier.poll_timeout();
                DrainAction::Wait
            }
            CloseAction::Close => DrainAction::Close,
        }
    }

    /// Whether to prefetch the messages that were requeued earlier, with `DrainAction::Resize`.
    /// That increments their delivery counts, so it stops halfway to the delivery limit.
    fn should_prefetch_requeued(&self, replacement: ReplacementStrategy) -> bool {
        self.may_precede_requeued_messages()
            && replacement != ReplacementStrategy::Reopen
            && !self.redelivery_tracker.follows_handler_requeue()
            && self
                .redelivery_tracker
                .is_far_from_delivery_limit(self.queue_profile.get_delivery_limit())
            && self.channel.tags_to_requeue.len() <= 2 * MAX_PREFETCH
    }
}
