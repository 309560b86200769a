//! Unacked deliveries on a leased channel, and their settlement.

use super::{
    client::{ChannelLease, ROUND_TRIP_METHOD},
    error_context::ErrorContext,
    lease::LeaseId,
};
use crate::{
    AdminError, AdminErrorKind, Message,
    engine::{AckTracker, CloseAction, CloseBarrier},
    protocol::{Method, SettleMethod},
    runtime::Runtime,
};
use smol_str::SmolStr;
use std::{
    fmt, mem,
    sync::Arc,
    time::{Duration, Instant},
};

/// Closing does not wait for acks that were sent longer ago than this.
const RECENT_ACK_AGE: Duration = Duration::from_secs(1);

/// Identifies one delivery of one batch. The tags of a batch are ordered by delivery. Any other
/// batch of the same `Admin` ignores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeliveryTag {
    lease: LeaseId,
    value: u64,
}

/// A message of a `DeliveryBatch`. Dropping it frees the message and leaves the delivery unacked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchedDelivery {
    /// The tag with which the batch settles this delivery.
    pub tag: DeliveryTag,
    /// The message.
    pub message: Message,
}

/// The state behind each broker crate's `DeliveryBatch`, which documents the operations.
pub struct UnackedBatch {
    lease: ChannelLease,
    queue: SmolStr,
    deliveries: Vec<BatchedDelivery>,
    tracker: AckTracker,
    is_queue_drained: bool,
    pub(super) fetch_error: Option<AdminError>,
    /// The number of frames sent that ack or reject.
    ack_frame_count: u64,
    last_ack_at: Option<Instant>,
}

#[expect(missing_docs, reason = "`DeliveryBatch` documents each operation")]
impl UnackedBatch {
    /// Takes over `lease`, whose channel has `deliveries` unacked and no consumer.
    pub(super) fn new(
        lease: ChannelLease,
        queue: &str,
        deliveries: Vec<(u64, Message)>,
        is_queue_drained: bool,
    ) -> Self {
        let mut tracker = AckTracker::default();
        let track_delivery = |(value, message)| {
            tracker.record_delivery(value);
            BatchedDelivery { tag: DeliveryTag { lease: lease.shared.id, value }, message }
        };
        let deliveries = deliveries.into_iter().map(track_delivery).collect();
        Self {
            lease,
            queue: queue.into(),
            deliveries,
            tracker,
            is_queue_drained,
            fetch_error: None,
            ack_frame_count: 0,
            last_ack_at: None,
        }
    }

    pub fn runtime(&self) -> Arc<dyn Runtime> {
        self.lease.client.runtime().clone()
    }

    pub fn take_deliveries(&mut self) -> Vec<BatchedDelivery> {
        mem::take(&mut self.deliveries)
    }

    pub fn is_queue_drained(&self) -> bool {
        self.is_queue_drained
    }

    pub fn fetch_error(&self) -> Option<&AdminError> {
        self.fetch_error.as_ref()
    }

    pub fn unsettled_count(&self) -> usize {
        self.tracker.unsettled_count()
    }

    pub fn settle(&mut self, tag: DeliveryTag, method: SettleMethod) {
        if tag.lease == self.lease.shared.id {
            self.tracker.settle(tag.value, method);
        }
    }

    pub fn requeue_unsettled(&mut self) {
        while let Some(tag) = self.tracker.get_oldest_unsettled() {
            self.tracker.settle(tag, SettleMethod::NackRequeue);
        }
    }

    pub fn flush(&mut self) -> Result<(), AdminError> {
        self.send_settlements();
        let result = self.lease.shared.check_open();
        result.map_err(|kind| ErrorContext::for_queue("basic.ack", &self.queue).into_error(kind))
    }

    pub async fn close(self) -> Result<(), AdminError> {
        self.finish("channel.close").await
    }

    /// Sends the settlements, requeues the unsettled deliveries, and waits until the channel has
    /// processed both. An error names `operation`.
    async fn finish(mut self, operation: &'static str) -> Result<(), AdminError> {
        self.send_settlements();
        let method = match self.unsettled_count() {
            0 => ROUND_TRIP_METHOD,
            _ => Method::CloseChannel,
        };
        let context = ErrorContext::for_queue(operation, &self.queue);
        let finish_channel = async {
            self.wait_for_recent_acks().await?;
            self.lease.invoke(method).await.map(drop)
        };
        context.wrap(finish_channel).await
    }

    /// Lets a quorum queue apply a burst of acks, which its channel would discard when it closes.
    async fn wait_for_recent_acks(&self) -> Result<(), AdminErrorKind> {
        let runtime = self.lease.client.runtime();
        let mut barrier = CloseBarrier::default();
        if self.last_ack_at.is_some_and(|sent_at| runtime.now() < sent_at + RECENT_ACK_AGE) {
            barrier.record_settlement(self.ack_frame_count);
        }
        loop {
            match barrier.select_action(runtime.now()) {
                CloseAction::Synchronize => {
                    let round_trip = self.lease.invoke(ROUND_TRIP_METHOD).await?.round_trip;
                    barrier.record_response(round_trip, runtime.now());
                }
                CloseAction::Wait => {
                    if let Some(deadline) = barrier.poll_timeout() {
                        runtime.sleep_until(deadline).await;
                    }
                }
                CloseAction::Close => return Ok(()),
            }
        }
    }

    fn send_settlements(&mut self) {
        let mut settlements = Vec::new();
        self.tracker.flush(|tag, method| settlements.push((tag, method)));
        // A discarded nack is harmless, because closing the channel requeues its message too.
        let acks = settlements.iter().filter(|(_, method)| *method != SettleMethod::NackRequeue);
        if let count @ 1.. = acks.count() as u64 {
            self.ack_frame_count += count;
            self.last_ack_at = Some(self.lease.client.runtime().now());
        }
        if !settlements.is_empty() {
            self.lease.send_settlements(settlements);
        }
    }
}

impl Drop for UnackedBatch {
    fn drop(&mut self) {
        self.send_settlements();
        self.lease.is_reusable = self.unsettled_count() == 0;
    }
}

impl fmt::Debug for UnackedBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnackedBatch")
            .field("queue", &self.queue)
            .field("unsettled_count", &self.unsettled_count())
            .finish_non_exhaustive()
    }
}

/// The state behind each broker crate's `Delivery`: a batch of one message.
#[derive(Debug)]
pub struct UnackedDelivery {
    batch: UnackedBatch,
    delivery: BatchedDelivery,
}

impl UnackedDelivery {
    /// Returns the only delivery of `batch`, or `None` if it is empty.
    pub(super) fn from_batch(mut batch: UnackedBatch) -> Option<Self> {
        let delivery = batch.deliveries.pop()?;
        Some(Self { batch, delivery })
    }

    /// Returns the runtime to wait with.
    pub fn runtime(&self) -> Arc<dyn Runtime> {
        self.batch.runtime()
    }

    /// Returns the message.
    pub fn message(&self) -> &Message {
        &self.delivery.message
    }

    /// Sends `method`, and waits until the channel has processed it.
    pub async fn settle(mut self, method: SettleMethod) -> Result<(), AdminError> {
        let operation = match method {
            SettleMethod::Ack | SettleMethod::AckMultiple => "basic.ack",
            SettleMethod::NackRequeue => "basic.nack",
            SettleMethod::Reject | SettleMethod::RejectRequeue => "basic.reject",
        };
        self.batch.settle(self.delivery.tag, method);
        self.batch.finish(operation).await
    }
}
