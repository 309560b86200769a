//! Decides the action for a failed message, builds the retry or dead letter to republish, and
//! restores a retried message when it is delivered again.

use crate::{
    AckPolicy, Failure, FailureKind, FieldValue, Message, Properties, Retry, Settlement,
    failure::{
        header_names as name, restore_properties, strip_broker_directives, to_short_string_bytes,
    },
    message::{Publication, table},
    topology::{RoutePlan, format_delay_queue_name},
};
use bytes::Bytes;
use smol_str::SmolStr;
use std::time::SystemTime;

/// Frame space reserved in a retry for the `x-death` header that the broker adds when the delay
/// expires, in bytes.
const DEATH_RECORD_RESERVED_SIZE: usize = 2048;
/// The size limits of the error message header: the normal one, and the fallback for a nearly full
/// frame.
const ERROR_MESSAGE_LIMITS: [usize; 2] = [2048, 128];
/// The maximum number of names in the `x-rabbitkit-dropped-headers` header.
const MAX_LISTED_DROPPED_HEADERS: usize = 6;

/// The error type of a transient failure that defers a message by its `retry_after` delay.
pub(crate) const NOT_DUE_ERROR_TYPE: &str = "NotDue";

/// A message whose handling has failed.
pub(crate) struct FailedMessage {
    /// The message as the handler saw it, with its original exchange and routing key.
    pub message: Message,
    pub failure: Failure,
    /// The attempt number, starting at 1.
    pub attempt: u32,
}

/// The action that settles a [`FailedMessage`].
pub(crate) enum FailureAction {
    /// Publish the message, and ack the original delivery once the publish is confirmed.
    Republish(Settlement, Publication),
    /// Requeue the delivery after a delay.
    Requeue,
    /// Reject the delivery, so that the broker dead-letters it. Used if the route rejects failures,
    /// or if the failure headers do not fit in the frame.
    Reject,
    /// Drop the message, because the route has no dead-letter queue.
    Discard,
}

impl FailedMessage {
    pub fn decide_action(
        &self,
        plan: &RoutePlan,
        partition_index: usize,
        frame_max: usize,
        wall_time: SystemTime,
        random: u128,
    ) -> FailureAction {
        let limit = Publication::max_properties_size(frame_max);
        let republish = |settlement, routing_key, properties| {
            let exchange = SmolStr::default();
            let body = self.message.body().clone();
            FailureAction::Republish(
                settlement,
                Publication { exchange, routing_key, properties, body, mandatory: true },
            )
        };
        if self.failure.kind() == FailureKind::Transient && !plan.retries_in_place(&self.message) {
            if plan.ack == AckPolicy::RequeueOnError {
                return FailureAction::Requeue;
            }
            let requested_delay = self.failure.requested_delay();
            let (delay, retry_count) = if self.failure.error_type() == NOT_DUE_ERROR_TYPE {
                (plan.retry.choose_deferral(requested_delay.unwrap_or_default()), self.attempt - 1)
            } else {
                (plan.retry.choose_delay(self.attempt, requested_delay, random), self.attempt)
            };
            if let Some(delay) = delay {
                let mut properties =
                    self.build_failure_properties(plan, partition_index, retry_count, wall_time);
                let retry_limit = limit.saturating_sub(DEATH_RECORD_RESERVED_SIZE);
                if let Some(encoded) = self.encode_with_error(&mut properties, retry_limit) {
                    return republish(
                        Settlement::Retry,
                        format_delay_queue_name(
                            plan.get_queue_name(partition_index),
                            "retry",
                            delay,
                        ),
                        encoded,
                    );
                }
            }
        }
        if plan.rejects_failures {
            return FailureAction::Reject;
        }
        let Some(dead_letter_queue) = plan.dead_letter_queue.clone() else {
            return FailureAction::Discard;
        };
        let mut properties =
            self.build_failure_properties(plan, partition_index, self.attempt - 1, wall_time);
        match self.encode_with_error(&mut properties, limit) {
            Some(encoded) => republish(Settlement::DeadLetter, dead_letter_queue, encoded),
            None if plan.has_dead_letter_exchange && plan.ack != AckPolicy::AckFirst => {
                FailureAction::Reject
            }
            None => republish(
                Settlement::DeadLetter,
                dead_letter_queue,
                drop_largest_headers(properties, limit),
            ),
        }
    }

    /// Returns the message's properties with every failure header except the error message.
    fn build_failure_properties(
        &self,
        plan: &RoutePlan,
        partition_index: usize,
        retry_count: u32,
        wall_time: SystemTime,
    ) -> Properties {
        let mut properties = self.message.properties().clone();
        let now = jiff::Timestamp::try_from(wall_time).unwrap_or_default();
        let first_failed_at =
            properties.headers.get(name::FIRST_FAILED_AT).filter(|_| self.attempt > 1);
        let first_failed_at =
            first_failed_at.and_then(|text| text.as_str()?.parse().ok()).unwrap_or(now);
        let format_time = |timestamp: jiff::Timestamp| {
            timestamp.strftime("%Y-%m-%dT%H:%M:%S%.6f+00:00").to_string()
        };
        strip_broker_directives(&mut properties);
        let error_type = self.failure.error_type();
        properties.headers.extend([
            (name::RETRY_COUNT, FieldValue::I64(retry_count.into())),
            (name::ORIGINAL_EXCHANGE, self.message.exchange().into()),
            (name::ORIGINAL_ROUTING_KEY, FieldValue::string(self.message.routing_key_bytes())),
            (name::ORIGINAL_QUEUE, plan.get_origin_label(partition_index).into()),
            (name::ERROR_CATEGORY, self.failure.kind().as_str().into()),
            (name::ERROR_TYPE, error_type[..error_type.floor_char_boundary(64)].into()),
            (name::FIRST_FAILED_AT, format_time(first_failed_at).into()),
            (name::LAST_FAILED_AT, format_time(now).into()),
        ]);
        plan.transforms.annotate_republished(
            &self.message,
            plan.label(),
            &self.failure,
            &mut properties.headers,
        );
        properties
    }

    /// Adds the error message header, truncated if necessary, and encodes `properties`. Returns
    /// `None` if the result exceeds `limit` bytes.
    fn encode_with_error(&self, properties: &mut Properties, limit: usize) -> Option<Bytes> {
        let text = self.failure.to_string();
        ERROR_MESSAGE_LIMITS.into_iter().find_map(|len| {
            properties.headers.insert(name::ERROR_MESSAGE, &text[..text.floor_char_boundary(len)]);
            properties.encode().ok().filter(|encoded| encoded.len() <= limit)
        })
    }
}

/// Drops the largest headers of a dead letter until it fits in `limit` bytes, and lists the first
/// dropped names in a header. This is the last resort for properties that exceed the frame.
fn drop_largest_headers(mut properties: Properties, limit: usize) -> Bytes {
    let entries = properties.headers.iter();
    let mut sizes: Vec<_> = entries
        .map(|(header, value)| (table::compute_entry_size(header, value), header.clone()))
        .collect();
    sizes.sort();
    let mut size = properties.encode().map_or(usize::MAX, |encoded| encoded.len());
    let mut dropped = Vec::new();
    while size > limit.saturating_sub(DEATH_RECORD_RESERVED_SIZE)
        && let Some((len, header)) = sizes.pop()
    {
        properties.headers.remove(&header);
        size -= len;
        if dropped.len() < MAX_LISTED_DROPPED_HEADERS {
            dropped.push(FieldValue::string(header.as_bytes()));
        }
    }
    properties.headers.insert(name::DROPPED_HEADERS, dropped);
    properties.encode().unwrap_or(Bytes::from_static(&[0, 0]))
}

/// Restores the original exchange, routing key and properties of a message that is delivered from
/// a delay queue, and returns its attempt number.
///
/// The retry headers are used only if the message arrived through the default exchange and they do
/// not name a queue other than `queue`. Otherwise they were forwarded or forged, and the attempt
/// number is 1.
pub(crate) fn restore_retried_message(message: &mut Message, queue: &str) -> u32 {
    if !message.exchange().is_empty() {
        return 1;
    }
    let Some(count) = message.header(name::RETRY_COUNT) else { return 1 };
    let mut properties = message.properties().clone();
    let original_queue = properties.headers.get(name::ORIGINAL_QUEUE);
    if original_queue.is_some_and(|original| original.as_str() != Some(queue)) {
        return 1;
    }
    restore_properties(&mut properties);
    let get_original = |header| to_short_string_bytes(properties.headers.get(header)?);
    let exchange = get_original(name::ORIGINAL_EXCHANGE).unwrap_or_default();
    let key = get_original(name::ORIGINAL_ROUTING_KEY);
    let key = key.as_deref().unwrap_or(message.routing_key_bytes());
    let encoded = properties.encode().unwrap_or_else(|_| message.encoded_properties().clone());
    let restored = Message::from_wire(&exchange, key, encoded, message.body().clone());
    *message = restored.into_restored().with_redelivered(message.redelivered());
    parse_retry_count(&count) + 1
}

/// Parses a retry count from an integer of any width or a string. Returns 0 for any other value.
pub(super) fn parse_retry_count(count: &FieldValue) -> u32 {
    let count = count.as_i64().or_else(|| count.as_str()?.trim().parse().ok());
    count.unwrap_or(0).clamp(0, Retry::MAX_RETRIES as i64) as u32
}
