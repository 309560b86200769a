//! Handles `basic.consume`, `basic.cancel` and `basic.get`.

use super::{
    EPOCH, Model, amqp_error,
    arguments::{Arguments, CONSUMER_TIMEOUT, QueueType},
    clients::{ChannelId, Subscription, UnackedDelivery},
    content::REPLY_TO,
    queue::{Consumer, Queue, QueueId},
    stream_filter::{ChunkFilter, FILTER, MATCH_UNFILTERED},
};
use rabbitkit_core::{AmqpError, FieldValue, Headers, Message, driver::Event};
use std::time::Duration;

const PRIORITY: &str = "x-priority";
const OFFSET: &str = "x-stream-offset";

impl Model {
    /// Adds a consumer of queue `name` on channel `id`. Returns the queue to dispatch.
    pub(super) fn subscribe(
        &mut self,
        id: ChannelId,
        name: &str,
        arguments: &Headers,
        auto_ack: bool,
    ) -> Result<Option<QueueId>, AmqpError> {
        let Some(channel) = self.clients.channels.get_mut(&id) else { return Ok(None) };
        match (channel.subscription, name == REPLY_TO) {
            (Some(Subscription::DirectReplyTo(_)), true) => {
                return Err(amqp_error::precondition_failed("reply consumer already set"));
            }
            (Some(Subscription::Queue(queue)), false)
                if self.queues.resolve_for_connection(id.connection, name) == Ok(queue) => {}
            (Some(_), _) => return Err(amqp_error::not_allowed("attempt to reuse consumer tag")),
            (None, true) if !auto_ack => {
                return Err(amqp_error::precondition_failed("reply consumer cannot acknowledge"));
            }
            (None, true) => {
                channel.subscription = Some(Subscription::DirectReplyTo(self.serial.next()));
                return Ok(None);
            }
            (None, false) => {}
        }
        let queue_id = self.queues.resolve_for_connection(id.connection, name)?;
        let Some(queue) = self.queues.get_mut(queue_id) else { return Ok(None) };
        let queue_type = queue.settings.queue_type;
        let arguments = Arguments { table: arguments, resource: queue.resource() };
        arguments.check_allowed(match queue_type {
            QueueType::Stream => &[OFFSET, FILTER, MATCH_UNFILTERED],
            QueueType::Quorum if self.version.is_at_least_4_3() => &[PRIORITY, CONSUMER_TIMEOUT],
            QueueType::Quorum | QueueType::Classic => &[PRIORITY],
        })?;
        let timeout = arguments.parse_millis(CONSUMER_TIMEOUT, 0)?;
        let priority = arguments.parse_integer(PRIORITY, i64::MIN..=i64::MAX)?.unwrap_or(0);
        let mut offset = 0;
        if queue_type == QueueType::Stream {
            check_stream_consumer(queue, channel.prefetch, auto_ack)?;
            offset = resolve_start_offset(queue, arguments.table.get(OFFSET), self.now)?;
        }
        let prefetch = match channel.prefetch {
            0 if queue_type == QueueType::Quorum => 2000,
            0 => usize::MAX,
            count => count.into(),
        };
        let serial_number = self.serial.next();
        let consumer = Consumer {
            id: serial_number,
            channel: id,
            auto_ack,
            prefetch,
            unacked_count: 0,
            priority,
            round_robin_rank: serial_number,
            is_blocked: false,
            is_quiescing: false,
            timeout,
            timed_out_count: 0,
            offset,
            chunk_filter: ChunkFilter::parse(&arguments)?,
        };
        queue.consumers.push(consumer);
        channel.subscription = Some(Subscription::Queue(queue_id));
        Ok(Some(queue_id))
    }

    /// Cancels one consumer of `channel`. `select_consumer` receives the channel's consumer ids,
    /// oldest first. Returns the queue to dispatch.
    pub(super) fn cancel_consumer(
        &mut self,
        channel: ChannelId,
        select_consumer: fn(&[u64]) -> Option<&u64>,
    ) -> Option<QueueId> {
        if let Some(Subscription::Queue(id)) = self.clients.channels.get(&channel)?.subscription {
            let consumers = &mut self.queues.get_mut(id)?.consumers;
            let consumer_ids = consumers
                .iter()
                .filter(|consumer| consumer.channel == channel)
                .map(|consumer| consumer.id);
            let consumer_ids = Vec::from_iter(consumer_ids);
            if consumer_ids.len() > 1 {
                consumers.retain(|consumer| Some(&consumer.id) != select_consumer(&consumer_ids));
                return Some(id);
            }
        }
        self.unsubscribe(channel)
    }

    /// Removes the deliveries that are in flight from a quorum queue to a cancelled consumer on
    /// channel `id`, and renumbers the channel's later deliveries. RabbitMQ's channel process
    /// requeues such a delivery instead of sending it. A delivery is in flight until the client
    /// takes its event.
    pub(super) fn recall_deliveries(&mut self, id: ChannelId) -> Vec<UnackedDelivery> {
        let mut recalled = Vec::new();
        let Some(mut events) = self.clients.get_event_queue(id.connection).map(std::mem::take)
        else {
            return recalled;
        };
        if let Some(channel) = self.clients.channels.get_mut(&id) {
            events.retain_mut(|event| {
                let Event::Delivered { channel: generation, tag, .. } = event else { return true };
                if *generation != id.generation {
                    return true;
                }
                let delivery = channel.unacked.remove(tag);
                *tag -= recalled.len() as u64;
                let Some(delivery) = delivery else { return true };
                let is_cancelled = self.queues.get(delivery.queue).is_some_and(|queue| {
                    queue.settings.queue_type == QueueType::Quorum
                        && queue
                            .consumers
                            .iter()
                            .all(|consumer| Some(consumer.id) != delivery.consumer)
                });
                if is_cancelled {
                    recalled.push(delivery);
                    channel.last_tag -= 1;
                } else {
                    channel.unacked.insert(*tag, delivery);
                }
                !is_cancelled
            });
        }
        if let Some(event_queue) = self.clients.get_event_queue(id.connection) {
            *event_queue = events;
        }
        recalled
    }

    /// Cancels every consumer of `channel`, which keeps its unacked deliveries. Returns the queue
    /// to dispatch, because a standby consumer may become active.
    pub(super) fn unsubscribe(&mut self, channel: ChannelId) -> Option<QueueId> {
        let subscription = self.clients.channels.get_mut(&channel)?.subscription.take()?;
        let Subscription::Queue(id) = subscription else { return None };
        let queue = self.queues.get_mut(id)?;
        queue.consumers.retain(|consumer| consumer.channel != channel);
        queue.last_used_at = self.now;
        if queue.spec.auto_delete && queue.consumers.is_empty() {
            self.remove_queue(id);
        }
        Some(id)
    }

    pub(super) fn handle_basic_get(
        &mut self,
        channel: ChannelId,
        id: QueueId,
    ) -> Result<Option<(u64, Message)>, AmqpError> {
        let Some(queue) = self.queues.get_mut(id) else { return Ok(None) };
        let resource = queue.resource();
        match queue.settings.queue_type {
            QueueType::Stream => {
                let text = format!("basic.get not supported by stream queues {resource}");
                return Err(amqp_error::not_implemented(text));
            }
            QueueType::Quorum if queue.settings.is_single_active => {
                return Err(amqp_error::resource_locked(format_args!(
                    "cannot obtain access to locked {resource}. basic.get operations are not \
                     supported by <<\"quorum\">> queues with single active consumer"
                )));
            }
            _ => queue.last_used_at = self.now,
        }
        Ok(queue
            .backlog
            .pop()
            .and_then(|entry| self.register_delivery(channel, id, entry, None, false)))
    }
}

fn check_stream_consumer(queue: &Queue, prefetch: u16, auto_ack: bool) -> Result<(), AmqpError> {
    let stream = queue.resource();
    if auto_ack {
        let text = format!("automatic acknowledgement not supported by stream queues {stream}");
        return Err(amqp_error::not_implemented(text));
    }
    if prefetch == 0 {
        let text = format!("consumer prefetch count is not set for stream {stream}");
        return Err(amqp_error::precondition_failed(text));
    }
    Ok(())
}

/// Returns the start offset for an `x-stream-offset` value. RabbitMQ starts at a chunk boundary;
/// in the model each message is one chunk.
fn resolve_start_offset(
    queue: &Queue,
    offset_argument: Option<&FieldValue>,
    now: Duration,
) -> Result<usize, AmqpError> {
    let end_offset = queue.backlog.len();
    let find_offset_at =
        |time: Duration| queue.arrival_times.partition_point(|&arrival| arrival < time);
    let offset = match offset_argument.map(|value| (value, value.as_str())) {
        None | Some((_, Some("next"))) => Some(end_offset),
        Some((_, Some("first"))) => Some(0),
        Some((_, Some("last"))) => Some(end_offset.saturating_sub(1)),
        Some((_, Some(age))) => parse_age(age).map(|age| find_offset_at(now.saturating_sub(age))),
        Some((FieldValue::Timestamp(seconds), _)) => {
            Some(find_offset_at(Duration::from_secs(*seconds).saturating_sub(EPOCH)))
        }
        Some((number, None)) => {
            number.as_i64().map(|offset| offset.clamp(0, end_offset as i64) as usize)
        }
    };
    offset.ok_or_else(|| {
        amqp_error::invalid_argument(OFFSET, queue.resource(), "invalid_stream_offset_arg")
    })
}

fn parse_age(age: &str) -> Option<Duration> {
    const DAY: u64 = 24 * 3600;
    let units = [('s', 1), ('m', 60), ('h', 3600), ('D', DAY), ('M', 30 * DAY), ('Y', 365 * DAY)];
    units.into_iter().find_map(|(unit, seconds)| {
        let count: u64 = age.strip_suffix(unit)?.parse().ok()?;
        Some(Duration::from_secs(count.saturating_mul(seconds)))
    })
}
