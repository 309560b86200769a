//! The consumer timeout. RabbitMQ 4.2 checks each channel periodically and closes it. On 4.3 each
//! quorum queue requeues an overdue delivery at its deadline, and other queue types have no
//! timeout.

use super::{Model, Timer, amqp_error, arguments::QueueType, clients::ChannelId, queue::QueueId};
use rabbitkit_core::{
    AmqpError,
    driver::{Event, SettleMethod},
};
use std::{collections::BTreeSet, time::Duration};

/// The node's `consumer_timeout` and `channel_tick_interval` settings.
pub(super) struct TimeoutSettings {
    default_timeout: Duration,
    check_interval: Duration,
}

impl Default for TimeoutSettings {
    fn default() -> Self {
        Self { default_timeout: Duration::from_mins(30), check_interval: Duration::from_mins(1) }
    }
}

impl Model {
    /// Sets the timeout of later deliveries from queues without `x-consumer-timeout`.
    pub fn set_consumer_timeout(&mut self, timeout: Duration) {
        self.timeout_settings.default_timeout = timeout;
    }

    /// Sets how often RabbitMQ 4.2 checks for overdue deliveries. The minimum is 1 ms.
    pub fn set_consumer_timeout_check_interval(&mut self, interval: Duration) {
        self.timeout_settings.check_interval = interval.max(Duration::from_millis(1));
    }

    /// Returns the timeout of a delivery from queue `id` to `consumer_id`, if one is enforced.
    pub(super) fn get_consumer_timeout(
        &self,
        id: QueueId,
        consumer_id: Option<u64>,
    ) -> Option<Duration> {
        let queue = self.queues.get(id)?;
        if self.version.is_at_least_4_3() && queue.settings.queue_type != QueueType::Quorum {
            return None;
        }
        let consumer = queue.consumers.iter().find(|consumer| Some(consumer.id) == consumer_id);
        let timeout =
            consumer.and_then(|consumer| consumer.timeout).or(queue.settings.consumer_timeout);
        Some(timeout.unwrap_or(self.timeout_settings.default_timeout))
    }

    /// Schedules a check of channel `id` for a delivery that is due at `deadline`, unless an
    /// earlier check is scheduled.
    pub(super) fn schedule_timeout_check(&mut self, id: ChannelId, deadline: Duration) {
        let Some(channel) = self.clients.channels.get_mut(&id) else { return };
        let interval = self.timeout_settings.check_interval;
        let check_at = if self.version.is_at_least_4_3() {
            deadline
        } else {
            let since_tick = Duration::from_nanos_u128(deadline.as_nanos() % interval.as_nanos());
            (deadline - since_tick).saturating_add(interval)
        };
        if channel.timeout_check_at.is_some_and(|scheduled| scheduled <= check_at) {
            return;
        }
        if let Some(scheduled) = channel.timeout_check_at.replace(check_at) {
            self.timers.remove(&(scheduled, Timer::ConsumerTimeout(id)));
        }
        self.timers.insert((check_at, Timer::ConsumerTimeout(id)));
    }

    pub(super) fn check_consumer_timeout(&mut self, id: ChannelId) {
        let Some(channel) = self.clients.channels.get_mut(&id) else { return };
        channel.timeout_check_at = None;
        let is_4_3 = self.version.is_at_least_4_3();
        let mut overdue_tags = Vec::new();
        let mut next_deadline = None;
        for (&tag, delivery) in &channel.unacked {
            let Some(timeout) = delivery.timeout.filter(|_| !delivery.is_timed_out) else {
                continue;
            };
            let Some(queue) = self.queues.get(delivery.queue) else { continue };
            let deadline = delivery.delivered_at.saturating_add(timeout);
            if deadline > self.now || deadline == self.now && !is_4_3 {
                next_deadline = Some(deadline.min(next_deadline.unwrap_or(Duration::MAX)));
            } else if is_4_3
                && queue.consumers.iter().any(|consumer| Some(consumer.id) == delivery.consumer)
            {
                overdue_tags.push(tag);
            } else {
                // 4.3 also closes the channel if there is no consumer to send `basic.cancel` to.
                return self.close_with_error(id, create_timeout_error(timeout));
            }
        }
        if let Some(deadline) = next_deadline {
            self.schedule_timeout_check(id, deadline);
        }
        self.requeue_overdue_deliveries(id, &overdue_tags);
    }

    /// Requeues the deliveries in `tags` and sends `basic.cancel`. The tags stay valid, and each
    /// consumer stays registered but receives nothing until the client has settled them.
    fn requeue_overdue_deliveries(&mut self, id: ChannelId, tags: &[u64]) {
        let mut consumer_ids = BTreeSet::new();
        let mut queue_ids = BTreeSet::new();
        for tag in tags {
            let channel = self.clients.channels.get_mut(&id);
            let Some(delivery) = channel.and_then(|channel| channel.unacked.get_mut(tag)) else {
                continue;
            };
            let requeued = delivery.clone();
            delivery.is_timed_out = true;
            let queue = self.queues.get_mut(requeued.queue);
            if let Some(consumer) =
                queue.and_then(|queue| queue.get_consumer_mut(requeued.consumer))
            {
                consumer.timed_out_count += 1;
            }
            if consumer_ids.insert(requeued.consumer) {
                self.clients.send_event(id.connection, Event::Cancelled { channel: id.generation });
            }
            queue_ids.insert(requeued.queue);
            self.apply_settlement(requeued, SettleMethod::NackRequeue, true);
        }
        for queue_id in queue_ids {
            self.dispatch_queue(queue_id);
        }
    }
}

pub(super) fn create_timeout_error(timeout: Duration) -> AmqpError {
    amqp_error::precondition_failed(format_args!(
        "delivery acknowledgement on channel 1 timed out. Timeout value used: {} ms. This timeout \
         value can be configured, see consumers doc guide to learn more",
        timeout.as_millis()
    ))
}
