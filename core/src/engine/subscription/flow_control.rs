//! Decides when a consuming subscription changes its prefetch or requeues its *surplus*: the
//! prefetched deliveries that would wait too long for a worker.

use super::{Subscription, state::Resize};
use crate::engine::{queue_profile::ReplacementStrategy, redelivery::Restriction};
use std::time::{Duration, Instant};

/// Deliveries that have waited this long for a worker, and would wait as long again, are requeued.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// Replaces `MAX_WAIT` if a message with a higher priority may be waiting in the queue.
const MAX_WAIT_WITH_PRIORITIES: Duration = Duration::from_millis(250);
/// No delivery should wait for more than the consumer timeout divided by this.
const CONSUMER_TIMEOUT_DIVISOR: u32 = 4;
const MAX_SURPLUS_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The window is extended once blocked deliveries have kept a worker idle for this long.
const STARVATION_DELAY: Duration = Duration::from_millis(100);
/// How many deliveries per worker may be blocked, unless the oldest delivery is stuck.
const BLOCKED_PER_WORKER: usize = 8;
/// The oldest delivery is stuck once it has been the oldest for this long.
const STUCK_THRESHOLD: Duration = Duration::from_secs(1);

pub(super) enum FlowAction {
    Resize(Resize),
    /// Drain and reopen the channel, which requeues its unstarted deliveries in order.
    Reopen,
    /// Like `Reopen`, but interrupts no handler. It is dropped unless the running handlers complete
    /// within `timeout`.
    ReopenWhenIdle {
        timeout: Duration,
    },
}

/// The timers and samples of one channel's flow control.
#[derive(Default)]
pub(super) struct FlowControl {
    surplus_sample: Option<SurplusSample>,
    /// The oldest unsettled tag at the last `ReopenWhenIdle`. The surplus is not checked again
    /// until that tag is settled.
    reopen_blocker_tag: Option<u64>,
    starved_since: Option<Instant>,
    /// The oldest unsettled tag during a starvation, and since when it has been that.
    oldest_tag: Option<(u64, Instant)>,
    starvation_check_at: Option<Instant>,
    /// Whether blocked deliveries fill the window and it may not be extended.
    pub is_window_exhausted: bool,
}

struct SurplusSample {
    started_at: Instant,
    check_at: Instant,
    completed_count: u32,
}

impl FlowControl {
    pub fn record_completion(&mut self) {
        if let Some(sample) = &mut self.surplus_sample {
            sample.completed_count = sample.completed_count.saturating_add(1);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let surplus_check_at = self.surplus_sample.as_ref().map(|sample| sample.check_at);
        surplus_check_at.into_iter().chain(self.starvation_check_at).min()
    }
}

impl Subscription {
    /// Whether the route chooses its own prefetch, and can change it.
    pub(super) fn is_prefetch_adaptive(&self) -> bool {
        self.route.plan.prefetch.is_none()
            && self.queue_profile.select_replacement() != ReplacementStrategy::Unsupported
    }

    /// Returns 1 where possible, because the first delivery may be a poison message.
    pub(super) fn get_initial_prefetch(&self) -> u16 {
        match self.route.plan.prefetch {
            _ if self.stream_position.as_ref().is_some_and(|position| position.needs_probe()) => 1,
            Some(prefetch) => prefetch,
            None if self.queue_profile.prefers_fixed_prefetch() => {
                self.get_target_prefetch() as u16
            }
            None => 1,
        }
    }

    pub(super) fn select_flow_action(&mut self, now: Instant) -> Option<FlowAction> {
        // The byte limit has discarded a body, or a resize has shown that the surplus needs a
        // close.
        if self.channel.requeues_new_deliveries {
            self.prefetch_controller.record_shrink(now);
            return Some(self.select_surplus_action());
        }
        let blocked_count = self.count_blocked();
        let extended_prefetch = self.check_starvation(blocked_count, now);
        if !self.is_prefetch_adaptive() || self.channel.last_tag == 0 {
            return None;
        }
        if let Some(wait_time) = self.check_surplus(now) {
            self.prefetch_controller.record_slowdown(wait_time, now);
            return Some(self.select_surplus_action());
        }
        if let Some(prefetch) = extended_prefetch {
            return Some(self.select_resize_action(prefetch, true));
        }
        let prefetch = usize::from(self.channel.consumer.prefetch);
        let concurrency = self.concurrency;
        let max_prefetch = match self.get_restriction() {
            // Reopening would requeue the unacked deliveries behind messages that must follow them.
            _ if self.queue_profile.select_replacement() == ReplacementStrategy::Reopen
                && self.may_precede_requeued_messages() =>
            {
                prefetch
            }
            _ if self.queue_profile.prefers_fixed_prefetch() => usize::MAX,
            Restriction::Isolation if prefetch > 1 && blocked_count == 0 => {
                return Some(self.select_resize_action(1, false));
            }
            Restriction::Isolation | Restriction::NoGrowth => 1,
            Restriction::LowPrefetch => 2 * concurrency,
            Restriction::None => usize::MAX,
        };
        let target = self.get_target_prefetch();
        // A resize does not requeue the unstarted deliveries, so `check_surplus` takes precedence.
        if !self.expects_surplus()
            && self.prefetch_controller.should_shrink(prefetch, target + blocked_count, now)
        {
            self.prefetch_controller.record_shrink(now);
            // Large bodies that are still in flight would be discarded and requeued out of order.
            if self.prefetch_controller.exceeds_byte_budget(prefetch) && self.can_cancel_reorder() {
                return Some(self.select_reopen_action());
            }
            return Some(self.select_resize_action(target, false));
        }
        let target = target.min(max_prefetch);
        let is_window_full = || self.channel.is_window_full();
        // A first resize also reveals an existing queue's type, before a standby is likely to join.
        let needs_queue_detection = self.queue_profile.is_single_active.is_none()
            && !self.queue_profile.is_stream()
            && self.channel.consumer.first_tag == 1
            && max_prefetch == usize::MAX;
        if (needs_queue_detection || prefetch < concurrency.min(target)) && is_window_full() {
            return Some(self.select_resize_action(target.min(2 * concurrency), false));
        }
        let new_prefetch =
            self.prefetch_controller.propose_growth(prefetch, target, is_window_full, now)?;
        Some(self.select_resize_action(new_prefetch, true))
    }

    fn get_target_prefetch(&self) -> usize {
        match self.queue_profile.select_replacement() {
            ReplacementStrategy::Unsupported => self.prefetch_controller.get_fixed_prefetch(),
            _ if self.queue_profile.prefers_fixed_prefetch() => {
                self.prefetch_controller.get_stable_target(self.get_max_unacked_time())
            }
            _ => self.prefetch_controller.get_target(),
        }
    }

    fn select_resize_action(&mut self, prefetch: usize, is_optional: bool) -> FlowAction {
        match self.queue_profile.select_replacement() {
            ReplacementStrategy::Reopen | ReplacementStrategy::Unsupported => {
                self.select_reopen_action()
            }
            replacement => FlowAction::Resize(Resize {
                prefetch: prefetch.min(u16::MAX.into()) as u16,
                replacement,
                is_optional,
                was_window_full: false,
            }),
        }
    }

    fn select_reopen_action(&mut self) -> FlowAction {
        let plan = &self.route.plan;
        let may_be_stuck = plan.order_by.is_some() || plan.retry.is_in_place;
        if !may_be_stuck || self.channel.requeues_new_deliveries {
            return FlowAction::Reopen;
        }
        self.flow_control.reopen_blocker_tag = self.channel.ack_tracker.get_oldest_unsettled();
        FlowAction::ReopenWhenIdle {
            timeout: MAX_WAIT.max(self.prefetch_controller.get_handler_time() * 2),
        }
    }

    fn select_surplus_action(&mut self) -> FlowAction {
        if !self.can_requeue_surplus() {
            return self.select_reopen_action();
        }
        self.cancel_unstarted_jobs();
        self.select_resize_action(self.get_target_prefetch(), false)
    }

    /// Whether the surplus can be requeued without closing the channel. Only a close requeues in
    /// order on every quorum queue, but it waits for the running handlers and can delete an
    /// auto-delete queue.
    pub(super) fn can_requeue_surplus(&self) -> bool {
        match self.queue_profile.select_replacement() {
            ReplacementStrategy::Reopen | ReplacementStrategy::Unsupported => false,
            ReplacementStrategy::CancelFirst | ReplacementStrategy::HigherPriority => {
                !self.is_ordered() && !self.queue_profile.is_stream()
            }
            ReplacementStrategy::ConsumeFirst => true,
        }
    }

    /// Returns how long any delivery may wait for its handler.
    fn get_max_unacked_time(&self) -> Duration {
        self.queue_profile.consumer_timeout / CONSUMER_TIMEOUT_DIVISOR
    }

    /// Returns how long a delivery may wait for a free worker.
    fn get_max_wait(&self) -> Duration {
        let max_wait = if self.queue_profile.has_max_priority() || self.has_unknown_priorities {
            MAX_WAIT_WITH_PRIORITIES
        } else if self.queue_profile.prefers_fixed_prefetch()
            || self.queue_profile.is_stream()
            || self.has_quorum_priorities
        {
            Duration::MAX
        } else {
            MAX_WAIT
        };
        max_wait.min(self.get_max_unacked_time())
    }

    /// Whether the unstarted deliveries will wait too long. A smaller prefetch would then keep a
    /// high-priority message in the queue until they were all handled.
    fn expects_surplus(&self) -> bool {
        let round_count = (self.job_count / self.concurrency).saturating_sub(2);
        let max_wait = self.get_max_wait().min(MAX_WAIT);
        !self.uses_ordering_keys()
            && self.prefetch_controller.get_handler_time().saturating_mul(round_count as u32)
                > max_wait
    }

    /// Returns the limit that the unstarted deliveries have exceeded, and would exceed again at the
    /// current rate.
    fn check_surplus(&mut self, now: Instant) -> Option<Duration> {
        let concurrency = self.concurrency;
        let max_wait = self.get_max_wait();
        let expired = self.flow_control.surplus_sample.take_if(|sample| sample.check_at <= now);
        let is_reopen_blocked = self
            .flow_control
            .reopen_blocker_tag
            .is_some_and(|tag| self.channel.ack_tracker.is_unsettled(tag));
        if self.job_count <= concurrency + 1 || is_reopen_blocked {
            return None;
        }
        if self.flow_control.surplus_sample.is_none() {
            let check_at = now + MAX_SURPLUS_CHECK_INTERVAL.min(max_wait / 4);
            self.flow_control.surplus_sample =
                Some(SurplusSample { started_at: now, check_at, completed_count: 0 });
        }
        let sample = expired?;
        let stats = self.route.work_queue.collect_stats(self.partition_index);
        let wait_time = now - stats.oldest_received_at?;
        let message_interval = (now - sample.started_at)
            .checked_div(sample.completed_count)
            .unwrap_or(Duration::MAX)
            .max(self.prefetch_controller.get_handler_time() / concurrency as u32);
        let exceeds = |count: usize, limit: Duration| {
            let remaining_time = message_interval.saturating_mul(count as u32);
            (count > concurrency && wait_time >= limit && remaining_time > limit).then_some(limit)
        };
        let total_count = stats.runnable_count + stats.key_waiter_count;
        // While workers are idle, jobs wait only for their ordering key, as they would after a
        // requeue.
        let is_saturated = stats.runnable_count > 0;
        exceeds(total_count, if is_saturated { max_wait } else { self.get_max_unacked_time() })
    }

    /// Counts the deliveries that occupy the window and no worker: those that wait for their
    /// ordering key, for a republish, or for an `Acker` that has outlived its handler.
    fn count_blocked(&self) -> usize {
        let key_waiter_count = if self.uses_ordering_keys() {
            self.route.work_queue.count_key_waiters(self.partition_index)
        } else {
            0
        };
        self.channel.count_in_progress().saturating_sub(self.job_count) + key_waiter_count
    }

    /// Returns the prefetch of a new consumer, if blocked deliveries keep workers idle. The old
    /// consumer's deliveries do not count toward it.
    fn check_starvation(&mut self, blocked_count: usize, now: Instant) -> Option<usize> {
        let concurrency = self.concurrency;
        let prefetch = usize::from(self.channel.consumer.prefetch);
        let active_count = self.channel.count_in_progress().saturating_sub(blocked_count);
        let flow = &mut self.flow_control;
        flow.starvation_check_at = None;
        flow.is_window_exhausted = false;
        let blocked_in_window = match blocked_count {
            0 => 0,
            _ => self
                .channel
                .ack_tracker
                .count_unsettled_from(self.channel.consumer.first_tag)
                .saturating_sub(active_count),
        };
        if blocked_in_window == 0 || blocked_in_window + concurrency <= prefetch {
            flow.starved_since = None;
            flow.oldest_tag = None;
            return None;
        }
        let oldest_tag = self.channel.ack_tracker.get_oldest_unsettled()?;
        flow.oldest_tag.take_if(|(tag, _)| *tag != oldest_tag);
        let stuck_at = flow.oldest_tag.get_or_insert((oldest_tag, now)).1 + STUCK_THRESHOLD;
        let extend_at = *flow.starved_since.get_or_insert(now) + STARVATION_DELAY;
        flow.starvation_check_at =
            [extend_at, stuck_at].into_iter().filter(|deadline| now < *deadline).min();
        if now < extend_at || active_count >= concurrency || !self.channel.is_window_full() {
            return None;
        }
        let mut blocked_cap = self.prefetch_controller.get_blocked_cap(self.get_max_unacked_time());
        if now < stuck_at {
            blocked_cap = blocked_cap.min(BLOCKED_PER_WORKER * concurrency);
        }
        let can_extend = self.is_prefetch_adaptive()
            && self.queue_profile.select_replacement() != ReplacementStrategy::Reopen;
        if !can_extend || blocked_count >= blocked_cap {
            self.flow_control.is_window_exhausted = active_count == 0 && now >= stuck_at;
            return None;
        }
        Some((2 * prefetch).min(blocked_cap - blocked_count).max(concurrency))
    }
}
