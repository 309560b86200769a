//! Buffers a subscription's settlements, and decides when to flush them to the transport.

use super::{Subscription, state::State};
use crate::{
    connection::ConnectionManager,
    engine::{ack_batcher::get_batch_size, work_queue::Admission},
    pipeline::SettleResultSender,
    protocol::SettleMethod,
};
use std::time::Instant;

/// From this prefetch, out-of-order acks can wait for the flush timer without stalling deliveries.
const OUT_OF_ORDER_ACK_MIN_PREFETCH: u16 = 64;

impl Subscription {
    /// Buffers the settlement of `tag`, which must be [unsettled](Self::is_unsettled), and starts
    /// the flush timer.
    pub fn settle(&mut self, tag: u64, method: SettleMethod, now: Instant) {
        if method == SettleMethod::RejectRequeue {
            // A stream does not redeliver a rejected message.
            self.resubscribe_to_stream(now);
            if self.drain.is_some() {
                self.cancel_unstarted_jobs();
                self.channel.tags_to_requeue.push(tag);
                return;
            }
            self.redelivery_tracker.record_requeue(now);
        }
        let channel = &mut self.channel;
        channel.ack_tracker.settle(tag, method);
        if channel.flush_at.is_none() {
            channel.flush_at =
                Some(now + self.ack_batcher.get_ack_delay(channel.consumer.prefetch));
        }
        channel.close_barrier.record_settlement(channel.last_tag);
        if let Some(stream_position) = &mut self.stream_position {
            stream_position.record_settlement(tag);
        }
    }

    /// Requests a flush in this poll, after which `waiter` is resolved. The flush follows any
    /// `basic.cancel`, so that the settlements release no further delivery.
    pub fn add_flush_waiter(&mut self, waiter: SettleResultSender) {
        self.channel.flush_waiters.push(waiter);
    }

    /// Sends the pending settlements, unless a resize or a drain has to withhold them.
    pub fn flush_settlements(&mut self, connection: &mut ConnectionManager) {
        let has_flush_waiter = !self.channel.flush_waiters.is_empty();
        if !self.withholds_acks() || has_flush_waiter && self.state == State::Draining {
            self.send_settlements(connection);
        }
    }

    /// Sends the buffered settlements if an acker waits, the flush timer has expired or the batch
    /// is full.
    pub fn flush_if_due(&mut self, connection: &mut ConnectionManager, now: Instant) {
        let has_flush_waiter = !self.channel.flush_waiters.is_empty();
        if has_flush_waiter || self.channel.flush_at.is_some_and(|deadline| deadline <= now) {
            return self.flush_settlements(connection);
        }
        if self.channel.flush_at.is_none()
            || self.get_remaining_batch_capacity() > 0
            || self.withholds_acks()
        {
            return;
        }
        if self.channel.consumer.prefetch < OUT_OF_ORDER_ACK_MIN_PREFETCH
            || self.admission == Admission::Isolated
        {
            return self.send_settlements(connection);
        }
        let channel = &mut self.channel;
        channel.ack_tracker.flush_contiguous(connection.create_settlement_sink(channel.id));
        channel.flush_at.take_if(|_| channel.ack_tracker.unsent_count() == 0);
    }

    /// Returns how many more settlements the current batch can take before it is flushed.
    pub fn get_remaining_batch_capacity(&self) -> usize {
        if self.admission != Admission::Open {
            return 0;
        }
        let batched_count = self.channel.ack_tracker.batched_count();
        get_batch_size(self.channel.consumer.prefetch, batched_count + self.job_count)
            .saturating_sub(batched_count)
    }

    /// Whether a timer is running for a flush.
    pub fn has_flush_timer(&self) -> bool {
        self.channel.flush_at.is_some() && !self.withholds_acks()
    }

    pub(super) fn withholds_acks(&self) -> bool {
        self.state.is_resizing() || self.drain.as_ref().is_some_and(|drain| drain.withholds_acks)
    }

    pub(super) fn send_settlements(&mut self, connection: &mut ConnectionManager) {
        let channel = &mut self.channel;
        if channel.flush_at.take().is_some() {
            channel.ack_tracker.flush(connection.create_settlement_sink(channel.id));
        }
        for waiter in channel.flush_waiters.drain(..) {
            let _ = waiter.send(Ok(()));
        }
    }
}
