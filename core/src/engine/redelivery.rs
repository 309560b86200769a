//! Restricts a route's prefetch and concurrency while a quorum queue redelivers messages.
//!
//! Every requeue counts toward the queue's delivery limit, whether or not a handler saw the
//! message. A requeued message is also placed behind those requeued earlier, so a second requeue
//! reorders it. Neither affects a message that is not prefetched when the process exits.
//!
//! A *suspect* is a delivery whose count suggests that it is a poison message.

use super::ack_tracker::AckTracker;
use crate::{Message, failure::header_names::DELIVERY_COUNTS};
use std::time::{Duration, Instant};

/// From this delivery count, a message is suspected of crashing the process.
const SUSPECT_DELIVERY_COUNT: u32 = 2;
/// How many poison messages in one prefetch window can be isolated from the other deliveries.
const MAX_OVERTAKEN_COUNT: u32 = 3;
/// For this long after a handler requeues a message, a delivery count does not indicate a crash.
const HANDLER_REQUEUE_GRACE_PERIOD: Duration = Duration::from_mins(1);

/// The limit that the recent delivery counts put on a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Restriction {
    /// The broker is delivering messages for the first time.
    None,
    /// The prefetch may not grow past twice the concurrency.
    LowPrefetch,
    /// The prefetch may not grow, so that an ordered route has one redelivery unacked at a time.
    NoGrowth,
    /// The prefetch is 1 and one handler runs at a time, so that a crash affects one message.
    Isolation,
}

#[derive(Default)]
pub(super) struct RedeliveryTracker {
    /// The delivery count of the latest delivery.
    pub last_delivery_count: u32,
    /// The highest delivery count since the latest first delivery that found the window empty.
    pub max_delivery_count: u32,
    /// The last suspect in the channel's first window. Every restart delivers that window again.
    initial_suspect_tag: Option<u64>,
    /// Whether another route runs its suspects first.
    pub is_deferred: bool,
    last_tag: u64,
    last_suspect_tag: Option<u64>,
    is_restriction_lifted: bool,
    last_requeue_at: Option<Instant>,
    /// Whether the latest redelivery came within `HANDLER_REQUEUE_GRACE_PERIOD` of a handler's
    /// requeue.
    follows_handler_requeue: bool,
}

/// Returns how often a quorum queue has requeued `message`. It is 0 on other queue types.
pub(super) fn get_delivery_count(message: &Message) -> u32 {
    // On a first delivery these headers were set by the publisher.
    if !message.redelivered() {
        return 0;
    }
    let counts = DELIVERY_COUNTS.iter().filter_map(|name| message.header(name)?.as_i64());
    counts.max().map_or(0, |count| count.clamp(0, u32::MAX.into()) as u32)
}

/// Returns how many of a channel's first deliveries a message with `delivery_count` runs ahead of,
/// or `None` if it keeps its position.
///
/// A message that is prefetched behind a poison message would reach the delivery limit with it.
/// Earlier attempts have left the poison messages at the head of the queue, so the last attempts
/// run those last.
pub(super) fn count_overtaken(delivery_count: u32, delivery_limit: u32) -> Option<u64> {
    let first_count = delivery_limit
        .saturating_sub(2 * MAX_OVERTAKEN_COUNT)
        .max(delivery_limit / 2)
        .max(SUSPECT_DELIVERY_COUNT);
    let attempt_index = delivery_count.checked_sub(first_count)?;
    Some((attempt_index % MAX_OVERTAKEN_COUNT + 1).into())
}

impl RedeliveryTracker {
    /// Clears the state of the previous channel.
    pub fn reset(&mut self) {
        *self = Self { last_requeue_at: self.last_requeue_at, ..Self::default() };
    }

    pub fn record_requeue(&mut self, now: Instant) {
        self.last_requeue_at = Some(now);
    }

    pub fn follows_handler_requeue(&self) -> bool {
        self.follows_handler_requeue
    }

    /// `is_only_delivery` is true if the channel has no other unsettled delivery.
    pub fn record_delivery(
        &mut self,
        tag: u64,
        count: u32,
        is_only_delivery: bool,
        delivery_limit: u32,
        now: Instant,
    ) {
        self.last_tag = tag;
        self.last_delivery_count = count;
        self.max_delivery_count =
            if is_only_delivery { count } else { self.max_delivery_count.max(count) };
        if count == 0 {
            self.is_restriction_lifted &= !is_only_delivery;
            return;
        }
        self.follows_handler_requeue = self
            .last_requeue_at
            .is_some_and(|requeued_at| now < requeued_at + HANDLER_REQUEUE_GRACE_PERIOD);
        let threshold = if self.follows_handler_requeue {
            delivery_limit.saturating_sub(3).max(SUSPECT_DELIVERY_COUNT)
        } else {
            delivery_limit.saturating_sub(1).clamp(1, SUSPECT_DELIVERY_COUNT)
        };
        if count >= threshold {
            self.last_suspect_tag = Some(tag);
        }
        self.is_restriction_lifted &= self.is_far_from_delivery_limit(delivery_limit);
    }

    /// Call after `record_delivery` for a delivery in the channel's first window. Returns whether
    /// it is a suspect.
    pub fn record_initial_delivery(&mut self) -> bool {
        self.initial_suspect_tag = self.last_suspect_tag;
        self.last_suspect_tag == Some(self.last_tag)
    }

    /// Whether a suspect from the channel's first window, or a delivery before it, is unsettled.
    pub fn has_unsettled_initial_suspect(&self, ack_tracker: &AckTracker) -> bool {
        self.initial_suspect_tag.is_some_and(|suspect_tag| {
            !self.is_restriction_lifted
                && ack_tracker.get_oldest_unsettled().is_some_and(|tag| tag <= suspect_tag)
        })
    }

    /// Whether the unacked messages are far enough from `delivery_limit` to risk another crash.
    pub fn is_far_from_delivery_limit(&self, delivery_limit: u32) -> bool {
        self.max_delivery_count < delivery_limit / 2
    }

    /// Ends the isolation of a suspect that is slow or stuck and has not crashed the process.
    pub fn lift_restriction(&mut self) {
        self.is_restriction_lifted = true;
    }

    /// `is_strictly_ordered` is true if the route guarantees message order and does not batch.
    pub fn get_restriction(
        &self,
        ack_tracker: &AckTracker,
        is_strictly_ordered: bool,
    ) -> Restriction {
        let has_suspect = self
            .last_suspect_tag
            .is_some_and(|tag| tag == self.last_tag || ack_tracker.is_unsettled(tag));
        if has_suspect && !self.is_restriction_lifted {
            Restriction::Isolation
        } else if self.last_delivery_count == 0 || self.follows_handler_requeue {
            Restriction::None
        } else if is_strictly_ordered && !self.is_restriction_lifted {
            Restriction::NoGrowth
        } else {
            Restriction::LowPrefetch
        }
    }
}
