//! Parses the headers of a dead letter, and builds the message that replays it.

use super::{
    death_history::{find_first_failure, find_unroutable_exchange},
    failed_message::parse_retry_count,
};
use crate::{
    FailureKind, FieldValue, Headers, Message, Outgoing,
    failure::{header_names as name, restore_properties, strip_broker_directives},
};
use std::time::{Duration, SystemTime};

/// A dead-lettered message and the failure details in its headers, as written by rabbitkit, by the
/// Python package of the same name, or by the broker. A missing or malformed value is `None`.
#[doc(alias("DLQ", "DLX", "x-death", "poison message"))]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message as it is stored in the dead-letter queue.
    pub message: Message,
    /// The reason that the message was dead-lettered.
    pub cause: DeathCause,
    /// The queue on which the message failed. If it was dead-lettered several times, this is the
    /// first queue that rejected it, or else the first queue that is not a delay queue.
    pub queue: Option<String>,
    /// The exchange that the message was originally published to.
    pub exchange: Option<String>,
    /// The routing key that the message was originally published with.
    pub routing_key: Option<String>,
    /// The last recorded error message, including its sources.
    pub error: Option<String>,
    /// The type of the last recorded error, as in
    /// [`Failure::error_type`](crate::Failure::error_type).
    pub error_type: Option<String>,
    /// The number of attempts, not counting redeliveries.
    pub attempts: u32,
    /// The time of the first failure.
    pub first_failed_at: Option<SystemTime>,
    /// The time of the last failure, or the time at which the broker dead-lettered the message.
    pub last_failed_at: Option<SystemTime>,
}

/// The cause of a [`DeadLetter`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeathCause {
    /// The handler failed permanently, or failed transiently on every attempt.
    Failed(FailureKind),
    /// The broker dead-lettered the message through a dead-letter exchange (DLX).
    Broker(DeathReason),
    /// The headers record no cause.
    Unknown,
}

/// The reason that the broker dead-lettered a message: the `reason` field of `x-death`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeathReason {
    /// A consumer rejected or nacked the message without requeueing it.
    Rejected,
    /// The message's TTL expired.
    Expired,
    /// The queue exceeded its length limit.
    MaxLength,
    /// The message exceeded the delivery limit of a quorum queue.
    DeliveryLimit,
    /// A reason that this version of rabbitkit does not know.
    Other(String),
}

impl DeathReason {
    /// Returns the reason as it appears in the `x-death` header.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::MaxLength => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
            Self::Other(value) => value,
        }
    }

    fn from_header_value(value: String) -> Self {
        let known = [Self::Rejected, Self::Expired, Self::MaxLength, Self::DeliveryLimit];
        known.into_iter().find(|reason| reason.as_str() == value).unwrap_or(Self::Other(value))
    }
}

impl DeadLetter {
    /// Parses the headers of `message`.
    pub fn read(message: Message) -> Self {
        let headers = message.headers();
        let to_text =
            |value: &FieldValue| Some(String::from_utf8_lossy(value.as_bytes()?).into_owned());
        let get_header_text = |header| to_text(headers.get(header)?);
        let get_header_time =
            |header| get_header_text(header)?.parse::<jiff::Timestamp>().ok()?.try_into().ok();
        let first_failure = find_first_failure(headers);
        let get_death_field = |field| first_failure?.get(field);
        let dead_lettered_at = match get_death_field("time") {
            Some(FieldValue::Timestamp(seconds)) => {
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(*seconds))
            }
            _ => None,
        };
        let death_reason = get_death_field("reason").and_then(to_text);
        let category = get_header_text(name::ERROR_CATEGORY);
        let cause = match (death_reason, category.as_deref()) {
            (Some(reason), _) => DeathCause::Broker(DeathReason::from_header_value(reason)),
            (None, Some("transient")) => DeathCause::Failed(FailureKind::Transient),
            (None, Some("permanent")) => DeathCause::Failed(FailureKind::Permanent),
            (None, _) => DeathCause::Unknown,
        };
        Self {
            cause,
            queue: get_death_field("queue")
                .and_then(to_text)
                .or_else(|| get_header_text(name::ORIGINAL_QUEUE)),
            exchange: find_unroutable_exchange(headers).map(String::from).or_else(|| {
                find_original_value(headers, name::ORIGINAL_EXCHANGE, "exchange").and_then(to_text)
            }),
            routing_key: find_original_value(headers, name::ORIGINAL_ROUTING_KEY, "routing-keys")
                .and_then(to_text),
            error: get_header_text(name::ERROR_MESSAGE),
            error_type: get_header_text(name::ERROR_TYPE),
            attempts: headers.get(name::RETRY_COUNT).map_or(0, parse_retry_count) + 1,
            first_failed_at: get_header_time(name::FIRST_FAILED_AT).or(dead_lettered_at),
            last_failed_at: dead_lettered_at.or_else(|| get_header_time(name::LAST_FAILED_AT)),
            message,
        }
    }

    /// Returns a message that replays this dead letter to `queue` only. The handler sees a first
    /// attempt, with the original exchange and routing key.
    ///
    /// If `queue` is the delay queue after which the message was unroutable, the returned message
    /// targets that delay queue's destination exchange instead, with its original routing key and
    /// no further delay.
    #[doc(alias("redrive", "reprocess"))]
    pub fn replay_to(&self, queue: &str) -> Outgoing {
        let headers = self.message.headers();
        let mut properties = self.message.properties().clone();
        restore_properties(&mut properties);
        strip_broker_directives(&mut properties);
        let build_replay = |exchange, routing_key, properties| {
            let mut replay = Outgoing::new(exchange, routing_key, self.message.body().clone());
            *replay.properties_mut() = properties;
            replay.untransformed()
        };
        let unroutable_exchange = find_unroutable_exchange(headers);
        if let Some(exchange) = unroutable_exchange
            && let Some(routing_key) = self.routing_key.as_deref()
            && self.queue.as_deref() == Some(queue)
        {
            return build_replay(exchange, routing_key, properties);
        }
        for (header, death_field) in
            [(name::ORIGINAL_EXCHANGE, "exchange"), (name::ORIGINAL_ROUTING_KEY, "routing-keys")]
        {
            if let Some(value) = find_original_value(headers, header, death_field) {
                properties.headers.insert(header, value.clone());
            }
        }
        if let Some(exchange) = unroutable_exchange {
            properties.headers.insert(name::ORIGINAL_EXCHANGE, exchange);
        }
        let replay = build_replay("", queue, properties);
        replay.header(name::ORIGINAL_QUEUE, queue).header(name::RETRY_COUNT, 0_i64)
    }
}

fn get_first_element(value: &FieldValue) -> Option<&FieldValue> {
    match value {
        FieldValue::Array(items) => items.first(),
        other => Some(other),
    }
}

/// Returns rabbitkit's `header`, or else `death_field` of the first failure's `x-death` entry.
fn find_original_value<'a>(
    headers: &'a Headers,
    header: &str,
    death_field: &str,
) -> Option<&'a FieldValue> {
    headers
        .get(header)
        .or_else(|| get_first_element(find_first_failure(headers)?.get(death_field)?))
}
