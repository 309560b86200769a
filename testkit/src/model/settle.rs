//! Handles `basic.ack`, `basic.nack` and `basic.reject`.

use super::{
    Model, amqp_error,
    arguments::{QueueSettings, QueueType},
    backlog::Entry,
    clients::{ChannelId, UnackedDelivery},
    content::DeadLetterReason,
    dead_letter::PendingDeadLetter,
    journal::JournalEvent,
    queue::QueueId,
};
use rabbitkit_core::{AmqpError, driver::SettleMethod};

impl Model {
    pub(super) fn settle(
        &mut self,
        id: ChannelId,
        tag: u64,
        settle_method: SettleMethod,
    ) -> Result<(), AmqpError> {
        let Some(channel) = self.clients.channels.get_mut(&id) else { return Ok(()) };
        let create_unknown_tag_error =
            || amqp_error::precondition_failed(format_args!("unknown delivery tag {tag}"));
        if settle_method != SettleMethod::AckMultiple {
            let delivery = channel.unacked.remove(&tag).ok_or_else(create_unknown_tag_error)?;
            let queue = delivery.queue;
            self.settle_delivery(delivery, settle_method);
            self.dispatch_queue(queue);
            return Ok(());
        }
        let later_deliveries = match tag {
            0 => Default::default(),
            _ if channel.unacked.contains_key(&tag) => channel.unacked.split_off(&(tag + 1)),
            _ => return Err(create_unknown_tag_error()),
        };
        let mut queues = Vec::new();
        for delivery in std::mem::replace(&mut channel.unacked, later_deliveries).into_values() {
            if !queues.contains(&delivery.queue) {
                queues.push(delivery.queue);
            }
            self.settle_delivery(delivery, SettleMethod::Ack);
        }
        for queue in queues {
            self.dispatch_queue(queue);
        }
        Ok(())
    }

    /// Requeues `delivery` because its channel has closed or its ack was lost.
    pub(super) fn requeue_unacked(&mut self, delivery: UnackedDelivery) {
        self.apply_settlement(delivery, SettleMethod::RejectRequeue, false);
    }

    fn settle_delivery(&mut self, delivery: UnackedDelivery, settle_method: SettleMethod) {
        let queue = self.queues.get(delivery.queue);
        if settle_method == SettleMethod::Ack
            && queue.is_some_and(|queue| self.faults.take_lost_ack(&queue.spec.name))
        {
            return self.requeue_unacked(delivery);
        }
        self.apply_settlement(delivery, settle_method, true);
    }

    /// Applies `settle_method` to `delivery`. `is_client_initiated` is false if the channel has
    /// closed or the ack was lost.
    pub(super) fn apply_settlement(
        &mut self,
        delivery: UnackedDelivery,
        settle_method: SettleMethod,
        is_client_initiated: bool,
    ) {
        let UnackedDelivery { queue: id, consumer, mut entry, is_timed_out, .. } = delivery;
        let Some(queue) = self.queues.get_mut(id) else { return };
        if let Some(consumer) = queue.get_consumer_mut(consumer) {
            if std::mem::take(&mut consumer.is_blocked) {
                consumer.round_robin_rank = self.serial.next();
            }
            if is_timed_out {
                consumer.timed_out_count -= 1;
            } else {
                consumer.unacked_count -= 1;
            }
        }
        if is_timed_out {
            return;
        }
        queue.unacked_count -= 1;
        let event =
            JournalEvent::Settled(settle_method, queue.spec.name.clone(), entry.content.clone());
        self.journal.record_event(self.now, event);
        match (queue.settings.queue_type, settle_method) {
            (QueueType::Stream, _) | (_, SettleMethod::Ack | SettleMethod::AckMultiple) => {}
            (queue_type, SettleMethod::Reject) => {
                entry.failure_count += u64::from(queue_type == QueueType::Quorum);
                self.pending_dead_letters.push_back(PendingDeadLetter::new(
                    id,
                    entry,
                    DeadLetterReason::Rejected,
                ));
            }
            (QueueType::Classic, SettleMethod::RejectRequeue | SettleMethod::NackRequeue) => {
                entry.requeue_count += 1;
                queue.backlog.requeue(entry);
            }
            (QueueType::Quorum, SettleMethod::RejectRequeue | SettleMethod::NackRequeue) => {
                self.requeue_on_quorum_queue(id, entry, settle_method, is_client_initiated);
            }
        }
    }

    fn requeue_on_quorum_queue(
        &mut self,
        id: QueueId,
        mut entry: Entry,
        settle_method: SettleMethod,
        is_client_initiated: bool,
    ) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        let QueueSettings { delivery_limit, delayed_retry, .. } = queue.settings;
        let is_4_3 = self.version.is_at_least_4_3();
        let is_failure =
            !is_client_initiated || is_4_3 && settle_method == SettleMethod::RejectRequeue;
        entry.requeue_count += 1;
        entry.failure_count += u64::from(is_failure);
        let count_toward_limit = if is_4_3 { entry.failure_count } else { entry.requeue_count };
        if delivery_limit.is_some_and(|limit| count_toward_limit > limit) {
            self.pending_dead_letters.push_back(PendingDeadLetter::new(
                id,
                entry,
                DeadLetterReason::DeliveryLimit,
            ));
        } else if let Some(delay) =
            delayed_retry.and_then(|retry| retry.get_delay(is_failure, entry.failure_count))
        {
            queue.delayed.insert((self.now + delay, entry.sequence_number), entry);
        } else if !is_4_3 && is_client_initiated && delivery_limit.is_none() {
            entry.sequence_number = self.serial.next();
            queue.backlog.requeue_at_back(entry);
        } else {
            queue.backlog.requeue(entry);
        }
    }
}
