//! The deliveries and the consumer of one channel.

use crate::{
    engine::{ack_tracker::AckTracker, close_barrier::CloseBarrier},
    pipeline::SettleResultSender,
    protocol::{Generation, MethodResponse, SettleMethod},
};
use std::time::Instant;

/// Replaced when a channel opens, and empty while the subscription is closed.
#[derive(Default)]
pub(super) struct ChannelState {
    pub id: Generation,
    pub ack_tracker: AckTracker,
    /// When the unsent settlements are due.
    pub flush_at: Option<Instant>,
    /// Ackers that wait until their settlement is sent.
    pub flush_waiters: Vec<SettleResultSender>,
    pub close_barrier: CloseBarrier,
    /// When the method whose response is pending was sent.
    pub method_sent_at: Option<Instant>,
    /// The response to the last method, until the state machine takes it.
    pub response: Option<MethodResponse>,
    /// The newest consumer. It is kept after its cancellation, for its prefetch.
    pub consumer: Consumer,
    pub is_consuming: bool,
    pub has_subscribed: bool,
    pub last_tag: u64,
    /// When the next delivery was read from the socket, if the transport has reported that.
    pub next_arrival_time: Option<Instant>,
    pub last_delivery_at: Option<Instant>,
    /// Whether a new delivery goes to `tags_to_requeue` instead of to a handler.
    pub requeues_new_deliveries: bool,
    /// The deliveries to requeue without handling them.
    pub tags_to_requeue: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Consumer {
    pub prefetch: u16,
    /// No earlier delivery counts toward its prefetch.
    pub first_tag: u64,
    /// Its `x-priority`.
    pub priority: i32,
}

impl ChannelState {
    /// Whether the broker cannot deliver to the newest consumer until a settlement is sent.
    pub fn is_window_full(&self) -> bool {
        let prefetch = usize::from(self.consumer.prefetch);
        self.ack_tracker.unsettled_count() + self.ack_tracker.unsent_count() >= prefetch
            && self.ack_tracker.count_unacked_from(self.consumer.first_tag) >= prefetch
    }

    /// Whether the newest consumer has received a delivery.
    pub fn has_new_delivery(&self) -> bool {
        self.last_tag >= self.consumer.first_tag
    }

    /// Counts the unsettled deliveries that are not in `tags_to_requeue`.
    pub fn count_in_progress(&self) -> usize {
        self.ack_tracker.unsettled_count().saturating_sub(self.tags_to_requeue.len())
    }

    pub fn record_delivery(&mut self, tag: u64, now: Instant) {
        // Should a client library ever drop a delivery, a later multiple ack must not cover it.
        for missed_tag in self.last_tag + 1..tag {
            self.ack_tracker.record_delivery(missed_tag);
            self.ack_tracker.settle(missed_tag, SettleMethod::RejectRequeue);
        }
        self.ack_tracker.record_delivery(tag);
        self.last_tag = tag;
        self.last_delivery_at = Some(now);
    }

    /// Settles every delivery in `tags_to_requeue` with `method`, in delivery order.
    pub fn requeue_marked_deliveries(&mut self, method: SettleMethod, now: Instant) {
        self.tags_to_requeue.sort_unstable();
        for tag in self.tags_to_requeue.drain(..) {
            self.ack_tracker.settle(tag, method);
            self.flush_at = Some(now);
            self.close_barrier.record_settlement(self.last_tag);
        }
    }
}
