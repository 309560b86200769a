//! Chooses how to put a fetched message back in its queue, on brokers where each requeue counts
//! toward the delivery limit.

use super::target::{RenewalTarget, TargetKind};
use crate::{
    DeadLetter, Message, failure::prepare_for_republish, message::Publication, outgoing::DELAYED_AT,
};
use smol_str::SmolStr;
use std::time::{Duration, SystemTime};

/// Below RabbitMQ's default consumer timeout of 30 minutes.
const MAX_UNACKED_TIME: Duration = Duration::from_mins(25);

/// A delayed or retried message with this delivery count is republished. The margin to the default
/// delivery limit of 20 covers requeues caused by lost connections.
const MAX_DELIVERY_COUNT: i64 = 16;

/// A message without a timestamp stays unacked for its delay divided by this value, which bounds
/// both its delivery count and its lateness.
const REQUEUES_PER_DELAY: u32 = 12;

#[derive(Debug, PartialEq)]
pub(super) enum RenewalAction {
    /// Leave the message unacked for this duration, then requeue it.
    RequeueAfter(Duration),
    /// Publish this message, and ack the original after the confirm.
    Republish(Publication),
}

/// Returns `None` if `message` must be republished and its properties do not fit in `frame_max`.
pub(super) fn choose_action(
    target: &RenewalTarget,
    message: &Message,
    frame_max: usize,
    wall_time: SystemTime,
) -> Option<RenewalAction> {
    let mut properties = message.properties().clone();
    let mut exchange = SmolStr::default();
    let mut routing_key = target.name.clone();
    if let TargetKind::Retry(delay) | TargetKind::Delay(delay) = target.kind {
        let remaining = get_enqueue_time(target.kind, message).map(|enqueued_at| {
            delay.saturating_sub(wall_time.duration_since(enqueued_at).unwrap_or_default())
        });
        let unacked_time = remaining.unwrap_or(delay / REQUEUES_PER_DELAY);
        // A requeue at the due time may exceed the delivery limit, because the broker then
        // dead-letters the message to the same destination as its TTL would.
        let is_last_requeue = remaining.is_some_and(|remaining| remaining <= MAX_UNACKED_TIME);
        if is_last_requeue || get_delivery_count(message) < MAX_DELIVERY_COUNT {
            return Some(RenewalAction::RequeueAfter(unacked_time.min(MAX_UNACKED_TIME)));
        }
        properties.remove_delivery_counts();
        if let Some(remaining) = remaining {
            properties.expiration = Some((remaining.as_millis() + 1).to_string().into());
        }
        // A delay queue's fanout exchange has the queue's name, and preserves the routing key.
        if target.kind == TargetKind::Delay(delay) {
            exchange = target.name.clone();
            routing_key = message.routing_key().into();
        }
    } else {
        prepare_for_republish(&mut properties);
    }
    let limit = Publication::max_properties_size(frame_max);
    let properties = properties.encode().ok().filter(|encoded| encoded.len() <= limit)?;
    let body = message.body().clone();
    let publication = Publication { exchange, routing_key, properties, body, mandatory: true };
    Some(RenewalAction::Republish(publication))
}

fn get_enqueue_time(kind: TargetKind, message: &Message) -> Option<SystemTime> {
    if matches!(kind, TargetKind::Retry(_)) {
        return DeadLetter::read(message.clone()).last_failed_at;
    }
    let millis = message.header(DELAYED_AT)?.as_i64()?.try_into().ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
}

fn get_delivery_count(message: &Message) -> i64 {
    let header = message.header("x-delivery-count").filter(|_| message.redelivered());
    header.and_then(|count| count.as_i64()).unwrap_or(0)
}
