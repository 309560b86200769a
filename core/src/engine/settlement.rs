//! Turns the `Disposition` of a delivery into an ack, a reject, a requeue or a republish.

use super::{ConsumerEngine, pending_failures::PendingFailure, subscription::Subscription};
use crate::{
    AckError, AckPolicy, PublishError, Settlement,
    backoff::Backoff,
    message::FRAME_MAX,
    pipeline::{DeliveryId, Disposition, SettleResultSender},
    protocol::SettleMethod,
    republish::{FailedMessage, FailureAction},
};
use std::time::{Duration, Instant};

const INITIAL_REQUEUE_DELAY: Duration = Duration::from_millis(250);
const MAX_REQUEUE_DELAY: Duration = Duration::from_secs(30);

impl ConsumerEngine {
    /// Settles the delivery, or applies the route's failure policy to it. `result_sender` is
    /// resolved once the settlement has been sent.
    pub(super) fn apply_disposition(
        &mut self,
        delivery_id: DeliveryId,
        disposition: Disposition,
        result_sender: Option<SettleResultSender>,
        now: Instant,
    ) {
        let Some(index) = self.find_subscription(delivery_id.route_index) else { return };
        match disposition {
            Disposition::Ack => {
                self.subscriptions[index].consecutive_requeue_count = 0;
                self.settle_delivery(
                    delivery_id,
                    SettleMethod::Ack,
                    Settlement::Ack,
                    None,
                    result_sender,
                    now,
                );
            }
            Disposition::Requeue => {
                self.settle_delivery(
                    delivery_id,
                    SettleMethod::RejectRequeue,
                    Settlement::Requeue,
                    None,
                    result_sender,
                    now,
                );
            }
            Disposition::Reject => {
                self.settle_delivery(
                    delivery_id,
                    SettleMethod::Reject,
                    Settlement::DeadLetter,
                    None,
                    result_sender,
                    now,
                );
            }
            Disposition::Failed(failed) if self.must_handle_failure(delivery_id) => {
                self.apply_failure_policy(delivery_id, *failed, result_sender, now)
            }
            // The broker has requeued the delivery, so a republish would duplicate it.
            Disposition::Failed(_) => {}
        }
    }

    /// Acks the failed delivery if the broker confirmed its republish, and otherwise schedules
    /// another republish after a backoff delay.
    pub(super) fn handle_republish_result(
        &mut self,
        failure_id: u64,
        result: Result<(), PublishError>,
        now: Instant,
    ) {
        let Some(mut pending) = self.pending_failures.remove(failure_id) else { return };
        let Err(error) = result else {
            return self.settle_failure(pending, SettleMethod::Ack, now);
        };
        if matches!(error, PublishError::Unroutable(_)) && self.connection.is_connected() {
            self.declarer.request_pass(now);
        }
        let Some(index) = self.find_subscription(pending.delivery_id.route_index) else { return };
        self.time_out_acker(index, &mut pending.result_sender);
        let target_queue =
            pending.publication.as_ref().map_or("", |publication| &publication.routing_key);
        if self.stall_monitors[index].record_republish_failure(target_queue, &error, now) {
            let queue = self.subscriptions[index].route.plan.label();
            tracing::warn!(
                queue,
                %error,
                "cannot republish a failed message to {target_queue:?}; retrying"
            );
        }
        let backoff = pending.backoff.get_or_insert_with(|| Backoff::new(self.runtime.random()));
        let retry_at = now + backoff.next_delay();
        self.pending_failures.schedule(pending, retry_at);
    }

    /// Dead-letters the deliveries that have reached the delivery limit.
    pub(super) fn dead_letter_over_limit(&mut self, now: Instant) {
        for index in 0..self.subscriptions.len() {
            for (delivery_id, failed) in
                std::mem::take(&mut self.subscriptions[index].over_limit_deliveries)
            {
                self.apply_disposition(
                    delivery_id,
                    Disposition::Failed(Box::new(failed)),
                    None,
                    now,
                );
            }
        }
    }

    /// Requeues or republishes the pending failures whose delay has elapsed. Those of a draining
    /// channel are requeued immediately.
    pub(super) fn advance_pending_failures(&mut self, now: Instant) {
        if self.pending_failures.poll_timeout().is_none() {
            return;
        }
        let is_draining = |pending: &PendingFailure| {
            self.subscriptions.iter().any(|subscription| {
                subscription.is_draining() && subscription.is_unsettled(pending.delivery_id)
            })
        };
        let mut due = self.pending_failures.take_due(now);
        if self.subscriptions.iter().any(Subscription::is_draining) {
            due.extend(self.pending_failures.take_scheduled_if(is_draining));
        }
        // Evaluated before any requeue, because a requeue on a stream starts a drain.
        let draining_flags: Vec<_> = due.iter().map(is_draining).collect();
        for (mut pending, is_draining) in due.into_iter().zip(draining_flags) {
            if is_draining || pending.publication.is_none() {
                pending.settlement = Settlement::Requeue;
                self.settle_failure(pending, SettleMethod::RejectRequeue, now);
            } else if self.must_handle_failure(pending.delivery_id) {
                self.pending_failures.republish(pending, now);
            }
        }
    }

    /// Resolves an acker's wait with `AckError::TimedOut` while republishes fail, which frees its
    /// worker. An `AckFirst` worker keeps waiting, because nothing else bounds its pending
    /// failures.
    fn time_out_acker(&self, index: usize, result_sender: &mut Option<SettleResultSender>) {
        let is_ack_first = self.subscriptions[index].route.plan.ack == AckPolicy::AckFirst;
        if let Some(result_sender) = result_sender.take_if(|_| !is_ack_first) {
            let _ = result_sender.send(Err(AckError::TimedOut));
        }
    }

    /// Republishes, rejects, discards or requeues a failed delivery, as its route's plan requires.
    fn apply_failure_policy(
        &mut self,
        delivery_id: DeliveryId,
        failed: FailedMessage,
        mut result_sender: Option<SettleResultSender>,
        now: Instant,
    ) {
        let Some(index) = self.find_subscription(delivery_id.route_index) else { return };
        if self.stall_monitors[index].has_failed_republishes() {
            self.time_out_acker(index, &mut result_sender);
        }
        let subscription = &mut self.subscriptions[index];
        let frame_max =
            self.connection.get_unblocked_server().map_or(FRAME_MAX, |server| server.frame_max);
        let wall_time = self.runtime.wall_time();
        let random = self.runtime.random();
        let action = failed.decide_action(
            &subscription.route.plan,
            subscription.partition_index,
            frame_max,
            wall_time,
            random,
        );
        let delivery_count_header =
            failed.message.header("x-delivery-count").filter(|_| failed.message.redelivered());
        let create_pending = |settlement, publication| PendingFailure {
            delivery_id,
            settlement,
            failed,
            result_sender,
            publication,
            backoff: None,
        };
        match action {
            FailureAction::Republish(settlement, publication) => {
                self.pending_failures.republish(create_pending(settlement, Some(publication)), now);
            }
            FailureAction::Reject => {
                let pending = create_pending(Settlement::DeadLetter, None);
                self.settle_failure(pending, SettleMethod::Reject, now);
            }
            FailureAction::Discard => {
                let pending = create_pending(Settlement::Discard, None);
                self.settle_failure(pending, SettleMethod::Ack, now);
            }
            FailureAction::Requeue => {
                // The delay doubles each time the route requeues all of its unsettled deliveries,
                // or with each delivery of this message if a quorum queue counts them.
                let delivery_count =
                    delivery_count_header.and_then(|count| count.as_i64()).unwrap_or(0);
                let round_count = subscription.consecutive_requeue_count
                    / subscription.unsettled_count().max(1) as u32;
                let exponent = delivery_count.max(round_count.into()).clamp(0, 8);
                let delay = (INITIAL_REQUEUE_DELAY * (1 << exponent)).min(MAX_REQUEUE_DELAY);
                subscription.consecutive_requeue_count =
                    subscription.consecutive_requeue_count.saturating_add(1);
                let pending = create_pending(Settlement::Requeue, None);
                self.pending_failures.schedule(pending, now + delay);
            }
        }
    }

    /// Whether the engine must apply the failure policy to this delivery. If its channel has
    /// closed, the broker has requeued it instead, unless `AckFirst` had already acked it.
    fn must_handle_failure(&self, delivery_id: DeliveryId) -> bool {
        let Some(index) = self.find_subscription(delivery_id.route_index) else { return false };
        let subscription = &self.subscriptions[index];
        subscription.route.plan.ack == AckPolicy::AckFirst || subscription.is_unsettled(delivery_id)
    }

    fn settle_failure(&mut self, pending: PendingFailure, method: SettleMethod, now: Instant) {
        let PendingFailure { delivery_id, settlement, failed, result_sender, .. } = pending;
        self.settle_delivery(delivery_id, method, settlement, Some(&failed), result_sender, now);
    }

    /// Buffers `method` for the delivery if it is unsettled, and reports it as `settlement` to
    /// logs, metrics and observers.
    fn settle_delivery(
        &mut self,
        delivery_id: DeliveryId,
        method: SettleMethod,
        settlement: Settlement,
        failed: Option<&FailedMessage>,
        result_sender: Option<SettleResultSender>,
        now: Instant,
    ) {
        let Some(index) = self.find_subscription(delivery_id.route_index) else { return };
        let subscription = &mut self.subscriptions[index];
        let is_unsettled = subscription.is_unsettled(delivery_id);
        if is_unsettled {
            subscription.settle(delivery_id.tag, method, now);
            self.stall_monitors[index].record_settlement(now);
        }
        // An `AckFirst` delivery was acked before it failed, and its failure is still reported.
        if is_unsettled || failed.is_some() && subscription.route.plan.ack == AckPolicy::AckFirst {
            subscription.route.report_settlement(settlement, failed);
        }
        match result_sender {
            Some(result_sender) if is_unsettled => subscription.add_flush_waiter(result_sender),
            Some(result_sender) => drop(result_sender.send(Err(AckError::Stale))),
            None => {}
        }
    }
}
