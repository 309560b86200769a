//! Runs after every change to a queue: expires and delivers messages, enforces the length limit
//! and schedules the queue's timer.

use super::{
    Model, Timer,
    arguments::QueueType,
    backlog::Entry,
    clients::{ChannelId, UnackedDelivery},
    content::DeadLetterReason,
    dead_letter::PendingDeadLetter,
    journal::JournalEvent,
    queue::QueueId,
};
use rabbitkit_core::{Message, driver::Event};

impl Model {
    pub(super) fn dispatch_queue(&mut self, id: QueueId) {
        // After a requeue, a classic queue enforces its length limit before delivering, and a
        // quorum queue after delivering.
        if self.queues.get(id).is_some_and(|queue| queue.settings.queue_type == QueueType::Classic)
        {
            self.enforce_length_limit(id);
        }
        self.dispatch_after_enqueue(id, None);
    }

    /// Dispatches queue `id`. `new_sequence_number` identifies a message that was just enqueued:
    /// even with a TTL of zero, that message is delivered if a consumer has capacity.
    pub(super) fn dispatch_after_enqueue(&mut self, id: QueueId, new_sequence_number: Option<u64>) {
        self.expire_head(id, new_sequence_number);
        while self.deliver_next(id) {
            self.expire_head(id, new_sequence_number);
        }
        self.enforce_length_limit(id);
        self.expire_head(id, None);
        let Some(queue) = self.queues.get_mut(id) else { return };
        queue.update_overflow_state(None);
        let expires_at = queue.backlog.head().and_then(|head| head.expires_at);
        let delay_end = queue.delayed.first_key_value().map(|(&(at, _), _)| at);
        let next_timer = [
            expires_at,
            delay_end,
            queue.expires_at(),
            queue.retained_dead_letters.next_retry_at(),
        ]
        .into_iter()
        .flatten()
        .min();
        if next_timer != queue.timer_at {
            if let Some(at) = std::mem::replace(&mut queue.timer_at, next_timer) {
                self.timers.remove(&(at, Timer::Queue(id)));
            }
            if let Some(at) = next_timer {
                self.timers.insert((at, Timer::Queue(id)));
            }
        }
    }

    pub(super) fn handle_queue_timer(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        queue.timer_at = None;
        while let Some(delayed) =
            queue.delayed.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            queue.backlog.requeue(delayed.remove());
        }
        if queue.expires_at().is_some_and(|end| end <= self.now) {
            self.remove_queue(id);
        }
        self.retry_dead_letters(id);
        self.dispatch_queue(id);
    }

    /// Expires messages at the head only, so a short TTL is delayed by an earlier long one.
    fn expire_head(&mut self, id: QueueId, exempt_sequence_number: Option<u64>) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        let is_expired = |head: &Entry| {
            head.expires_at.is_some_and(|at| at <= self.now)
                && Some(head.sequence_number) != exempt_sequence_number
        };
        while queue.backlog.head().is_some_and(is_expired)
            && let Some(entry) = queue.backlog.pop()
        {
            self.pending_dead_letters.push_back(PendingDeadLetter::new(
                id,
                entry,
                DeadLetterReason::Expired,
            ));
        }
    }

    fn enforce_length_limit(&mut self, id: QueueId) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        while queue.must_drop_head()
            && let Some(entry) = queue.backlog.pop()
        {
            self.pending_dead_letters.push_back(PendingDeadLetter::new(
                id,
                entry,
                DeadLetterReason::MaxLength,
            ));
        }
    }

    fn deliver_next(&mut self, id: QueueId) -> bool {
        let Some(queue) = self.queues.get_mut(id) else { return false };
        let next_delivery = if queue.settings.queue_type == QueueType::Stream {
            queue.consumers.iter_mut().filter(|consumer| consumer.has_capacity()).find_map(
                |consumer| loop {
                    let entry = queue.backlog.get(consumer.offset)?;
                    consumer.offset += 1;
                    if consumer.chunk_filter.as_ref().is_none_or(|filter| filter.matches(entry)) {
                        return Some((consumer, entry.clone()));
                    }
                },
            )
        } else {
            let index = queue.select_consumer();
            index.and_then(|index| Some((&mut queue.consumers[index], queue.backlog.pop()?)))
        };
        let Some((consumer, entry)) = next_delivery else { return false };
        consumer.round_robin_rank = self.serial.next();
        consumer.unacked_count += usize::from(!consumer.auto_ack);
        consumer.is_blocked =
            queue.settings.queue_type == QueueType::Quorum && !consumer.has_capacity();
        let channel = consumer.channel;
        let consumer_id = consumer.id;
        let auto_ack = consumer.auto_ack;
        if let Some((tag, message)) =
            self.register_delivery(channel, id, entry, Some(consumer_id), auto_ack)
        {
            let event = Event::Delivered { channel: channel.generation, tag, message };
            self.clients.send_event(channel.connection, event);
        }
        true
    }

    /// Assigns the channel's next delivery tag to `entry` and, unless `auto_ack` is set, stores
    /// the delivery as unacked. Returns the tag and the message.
    pub(super) fn register_delivery(
        &mut self,
        channel_id: ChannelId,
        queue_id: QueueId,
        entry: Entry,
        consumer: Option<u64>,
        auto_ack: bool,
    ) -> Option<(u64, Message)> {
        let timeout = self.get_consumer_timeout(queue_id, consumer);
        let queue = self.queues.get_mut(queue_id)?;
        let channel = self.clients.channels.get_mut(&channel_id)?;
        let message = queue.create_delivery_message(&entry);
        self.journal.record_event(
            self.now,
            JournalEvent::Delivered(queue.spec.name.clone(), entry.content.clone()),
        );
        channel.last_tag += 1;
        let tag = channel.last_tag;
        if !auto_ack {
            queue.unacked_count += 1;
            let delivery = UnackedDelivery {
                queue: queue_id,
                consumer,
                entry,
                delivered_at: self.now,
                timeout,
                is_timed_out: false,
            };
            channel.unacked.insert(tag, delivery);
            if let Some(timeout) = timeout {
                self.schedule_timeout_check(channel_id, self.now.saturating_add(timeout));
            }
        }
        Some((tag, message))
    }
}
