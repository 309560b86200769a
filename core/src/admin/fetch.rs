//! Fetches a bounded number of unacked messages, with `basic.get` or with a temporary consumer.

use super::{
    AdminClient, UnackedBatch, UnackedDelivery, client::ChannelLease, error_context::ErrorContext,
    validation::validate_name,
};
use crate::{
    AdminError, AdminErrorKind, Headers,
    protocol::{Method, MethodResponse},
};
use std::{future::poll_fn, mem, time::Duration};

/// How long a consumer waits without a delivery before it checks whether the queue is empty.
const IDLE_INTERVAL: Duration = Duration::from_millis(300);

/// Why a consumer stopped waiting for deliveries.
#[derive(PartialEq)]
enum WaitOutcome {
    Full,
    QueueEmpty,
}

#[expect(missing_docs, reason = "`Admin` documents each operation")]
impl AdminClient {
    pub async fn get(&self, queue: &str) -> Result<Option<UnackedDelivery>, AdminError> {
        self.get_batch(queue, 1).await.map(UnackedDelivery::from_batch)
    }

    pub async fn get_batch(&self, queue: &str, max_count: u16) -> Result<UnackedBatch, AdminError> {
        let operation = async {
            validate_fetch(queue, max_count)?;
            let lease = self.lease_channel();
            let mut deliveries = Vec::new();
            while deliveries.len() < max_count.into()
                && let MethodResponse::GetOk(Some(delivery)) =
                    lease.invoke(Method::Get(queue.into())).await?.response
            {
                deliveries.push(delivery);
            }
            let is_queue_drained = deliveries.len() < max_count.into();
            Ok(UnackedBatch::new(lease, queue, deliveries, is_queue_drained))
        };
        ErrorContext::for_queue("basic.get", queue).wrap(operation).await
    }

    pub async fn consume_batch(
        &self,
        queue: &str,
        max_count: u16,
    ) -> Result<UnackedBatch, AdminError> {
        let create_context = || ErrorContext::for_queue("basic.consume", queue);
        let operation = async {
            validate_fetch(queue, max_count)?;
            let lease = self.lease_channel();
            lease.invoke(Method::Qos(max_count)).await?;
            let arguments = Headers::new();
            lease
                .invoke(Method::Consume { queue: queue.into(), arguments, auto_ack: false })
                .await?;
            let outcome = self.wait_for_deliveries(&lease, queue, max_count.into()).await;
            // The last deliveries arrive before the response.
            lease.invoke(Method::CancelOldest).await?;
            let deliveries = lease.shared.take_deliveries();
            match outcome {
                Err(error) if deliveries.is_empty() => Err(error),
                // Failing would requeue these deliveries ahead of the caller's earlier batches,
                // which reorders a quorum queue.
                outcome => {
                    let is_queue_drained = outcome == Ok(WaitOutcome::QueueEmpty);
                    let mut batch = UnackedBatch::new(lease, queue, deliveries, is_queue_drained);
                    batch.fetch_error = outcome.err().map(|kind| create_context().into_error(kind));
                    Ok(batch)
                }
            }
        };
        create_context().wrap(operation).await
    }

    /// Waits until `lease` has `count` deliveries or `queue` is empty. Fails after `io_timeout`
    /// without a delivery.
    async fn wait_for_deliveries(
        &self,
        lease: &ChannelLease,
        queue: &str,
        count: usize,
    ) -> Result<WaitOutcome, AdminErrorKind> {
        let runtime = self.runtime();
        let mut previous_count = 0;
        let mut last_progress_at = runtime.now();
        let mut was_queue_empty = false;
        loop {
            let filled = poll_fn(|cx| lease.shared.poll_deliveries(cx, count));
            if runtime.timeout_at(runtime.now() + IDLE_INTERVAL, filled).await.is_some() {
                return lease.shared.check_open().map(|()| WaitOutcome::Full);
            }
            let delivery_count = lease.shared.delivery_count();
            if delivery_count > mem::replace(&mut previous_count, delivery_count) {
                last_progress_at = runtime.now();
                was_queue_empty = false;
                continue;
            }
            // The queue must be empty twice, so that deliveries in transit have time to arrive.
            let is_queue_empty = self.query_depth(queue).await?.ready_count == 0;
            if is_queue_empty && mem::replace(&mut was_queue_empty, true) {
                return Ok(WaitOutcome::QueueEmpty);
            }
            if runtime.now() >= last_progress_at + self.io_timeout() {
                return Err(AdminErrorKind::TimedOut(self.io_timeout()));
            }
        }
    }
}

fn validate_fetch(queue: &str, max_count: u16) -> Result<(), AdminErrorKind> {
    // A prefetch of 0 would mean no limit.
    if max_count == 0 {
        return Err(AdminErrorKind::Invalid("`max_count` is 0, and must be at least 1".into()));
    }
    validate_name(queue)
}
