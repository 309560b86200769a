//! The properties of a route's queue, taken from its declaration and the server version.
//!
//! An *existing queue* is one that the route consumes without declaring it. Its properties are
//! detected from the broker's behaviour.

use crate::{
    FieldValue, Message,
    message::{PropertyIndex, peek_property},
    protocol::ServerVersion,
    topology::{QueueSource, RoutePlan},
};
use std::time::Duration;

/// RabbitMQ 4's default for a quorum queue.
const DEFAULT_DELIVERY_LIMIT: u32 = 20;
/// How many requeues a message of an existing queue survives while it is being dead-lettered.
const DEAD_LETTER_MARGIN: u32 = 2;
const DEFAULT_CONSUMER_TIMEOUT: Duration = Duration::from_mins(30);
/// The priority level that a quorum queue assigns to a message without a priority.
const NORMAL_PRIORITY: u8 = 4;
const VERSION_4_0: ServerVersion = ServerVersion::new(4, 0, 0);
const VERSION_4_3: ServerVersion = ServerVersion::new(4, 3, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QueueType {
    Classic,
    Quorum,
    Stream,
}

/// How to replace a consumer, which is the only way to change its prefetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReplacementStrategy {
    /// Cancel the old consumer, then start the new one.
    CancelFirst,
    /// Start the new consumer first, because cancelling the last one could delete the queue.
    ConsumeFirst,
    /// Start the new consumer with an `x-priority` above the standbys', then cancel the old one.
    HigherPriority,
    /// Drain and close the channel, then open another. A standby may take over, in order.
    Reopen,
    /// No strategy is safe, so the prefetch is fixed.
    Unsupported,
}

pub(super) struct QueueProfile {
    /// `None` for an existing queue, until it is detected.
    pub queue_type: Option<QueueType>,
    /// Whether the queue has a single active consumer. `None` for an existing queue, until it is
    /// detected.
    pub is_single_active: Option<bool>,
    /// False once the broker has enforced `consumer_max_per_channel = 1`, or has rejected the
    /// passive declare that shows whether a second consumer is a standby.
    pub allows_second_consumer: bool,
    pub server_version: ServerVersion,
    pub consumer_timeout: Duration,
    /// Whether the queue is exclusive or auto-delete.
    pub is_temporary: bool,
    is_declared: bool,
    /// Whether the broker may discard a message at the delivery limit instead of dead-lettering it.
    may_discard_at_limit: bool,
    /// The `x-delivery-limit` argument. A negative value means no limit.
    declared_delivery_limit: Option<i64>,
    max_priority: Option<u8>,
}

impl QueueProfile {
    pub fn new(plan: &RoutePlan) -> Self {
        let get_integer = |name| plan.arguments.get(name).and_then(FieldValue::as_i64);
        let queue_type = match plan.arguments.get("x-queue-type").and_then(FieldValue::as_str) {
            _ if matches!(plan.source, QueueSource::Stream(_)) => Some(QueueType::Stream),
            _ if plan.source == QueueSource::Existing => None,
            Some("quorum") => Some(QueueType::Quorum),
            _ => Some(QueueType::Classic),
        };
        let single_active = plan.arguments.get("x-single-active-consumer");
        Self {
            queue_type,
            is_single_active: queue_type.map(|_| single_active == Some(&FieldValue::Bool(true))),
            allows_second_consumer: true,
            server_version: ServerVersion::default(),
            consumer_timeout: get_integer("x-consumer-timeout")
                .and_then(|millis| millis.try_into().ok())
                .map_or(DEFAULT_CONSUMER_TIMEOUT, Duration::from_millis),
            is_temporary: matches!(
                plan.source,
                QueueSource::Temporary | QueueSource::ServerNamed(..)
            ),
            is_declared: plan.source != QueueSource::Existing,
            may_discard_at_limit: plan.source == QueueSource::Existing
                || plan.source == QueueSource::Durable
                    && plan.dead_letter_queue.is_some()
                    && !plan.has_dead_letter_exchange,
            declared_delivery_limit: get_integer("x-delivery-limit"),
            max_priority: get_integer("x-max-priority").and_then(|max| max.try_into().ok()),
        }
    }

    pub fn is_stream(&self) -> bool {
        self.queue_type == Some(QueueType::Stream)
    }

    pub fn is_classic(&self) -> bool {
        self.queue_type == Some(QueueType::Classic)
    }

    pub fn select_replacement(&self) -> ReplacementStrategy {
        let is_quorum = self.queue_type == Some(QueueType::Quorum);
        let survives_without_consumer = is_quorum || self.is_declared && !self.is_temporary;
        let has_consumer_priorities = is_quorum && self.server_version >= VERSION_4_0;
        match self.is_single_active {
            _ if self.is_stream() => ReplacementStrategy::CancelFirst,
            Some(true) if has_consumer_priorities && self.allows_second_consumer => {
                ReplacementStrategy::HigherPriority
            }
            Some(true) if survives_without_consumer => ReplacementStrategy::Reopen,
            Some(true) => ReplacementStrategy::Unsupported,
            Some(false) if survives_without_consumer => ReplacementStrategy::CancelFirst,
            _ if self.allows_second_consumer => ReplacementStrategy::ConsumeFirst,
            _ => ReplacementStrategy::Unsupported,
        }
    }

    /// Whether a change of prefetch has side effects, such as a failover, and so should be rare.
    pub fn prefers_fixed_prefetch(&self) -> bool {
        self.is_temporary
            || matches!(
                self.select_replacement(),
                ReplacementStrategy::Reopen | ReplacementStrategy::Unsupported
            )
    }

    /// Whether `basic.reject` puts a message at the head of the queue. A quorum queue without a
    /// delivery limit puts it at the tail, up to RabbitMQ 4.2.
    pub fn requeues_to_head(&self) -> bool {
        let has_delivery_limit = match self.declared_delivery_limit {
            Some(limit) => limit >= 0,
            None => self.is_declared && self.server_version >= VERSION_4_0,
        };
        self.is_classic() || has_delivery_limit || self.is_nack_uncounted()
    }

    /// Whether `basic.nack` requeues a message without counting toward the delivery limit.
    pub fn is_nack_uncounted(&self) -> bool {
        self.server_version >= VERSION_4_3
    }

    /// Whether the broker reports a consumer timeout with `basic.cancel`.
    pub fn cancels_on_consumer_timeout(&self) -> bool {
        self.server_version >= VERSION_4_3 && !self.is_classic() && !self.is_stream()
    }

    /// Returns the delivery limit, assuming the default unless the queue is declared with one.
    pub fn get_delivery_limit(&self) -> u32 {
        let declared = self.declared_delivery_limit.and_then(|limit| limit.try_into().ok());
        declared.unwrap_or(DEFAULT_DELIVERY_LIMIT)
    }

    /// Returns the delivery count at which a route that enforces the limit dead-letters a message.
    /// An existing queue may drop the message past the limit, and a stop or a crash can interrupt
    /// the republish.
    pub fn get_dead_letter_threshold(&self) -> u32 {
        let margin = if self.may_discard_at_limit { DEAD_LETTER_MARGIN } else { 0 };
        self.get_delivery_limit().saturating_sub(margin)
    }

    /// Whether the route must enforce the delivery limit itself. An existing queue may have no
    /// dead-letter exchange, and RabbitMQ 3 has no default limit.
    pub fn needs_own_delivery_limit(&self) -> bool {
        self.may_discard_at_limit
            || self.declared_delivery_limit.is_none() && self.server_version < VERSION_4_0
    }

    /// Whether the route declared the queue with a delivery limit and without a dead-letter
    /// exchange. A message that handlers keep requeueing would then be discarded.
    pub fn is_known_to_discard_at_limit(&self) -> bool {
        let has_limit = self
            .declared_delivery_limit
            .map_or(self.server_version >= VERSION_4_0, |limit| limit >= 0);
        self.is_declared && self.may_discard_at_limit && has_limit
    }

    /// Whether the queue is declared with message priorities.
    pub fn has_max_priority(&self) -> bool {
        self.max_priority.is_some()
    }

    /// Returns the priority level that the broker assigns to `message` in this queue.
    pub fn get_priority_level(&self, message: &Message) -> u8 {
        let priority = || get_priority(message);
        match (self.queue_type, self.max_priority) {
            (_, Some(max_priority)) => priority().unwrap_or(0).min(max_priority),
            (Some(QueueType::Quorum), _) if self.server_version >= VERSION_4_3 => {
                priority().unwrap_or(NORMAL_PRIORITY).min(31)
            }
            (Some(QueueType::Quorum), _) if self.server_version >= VERSION_4_0 => {
                priority().unwrap_or(0).clamp(NORMAL_PRIORITY, NORMAL_PRIORITY + 1)
            }
            _ => NORMAL_PRIORITY,
        }
    }

    /// Whether the queue may have priorities that the route cannot apply to prefetched messages.
    pub fn may_have_unknown_priorities(&self) -> bool {
        !self.is_declared
            && self.queue_type.is_none_or(|queue_type| queue_type == QueueType::Classic)
    }

    pub fn has_quorum_priorities(&self) -> bool {
        self.queue_type == Some(QueueType::Quorum) && self.server_version >= VERSION_4_0
    }

    /// Adopts the timeout from the broker's `channel.close` text, if it reports a consumer timeout.
    pub fn update_consumer_timeout(&mut self, reply_text: &str) {
        let millis = reply_text.split_once("Timeout value used: ").map(|(_, rest)| rest);
        if let Some(millis @ 1..) = millis.and_then(|rest| rest.split(' ').next()?.parse().ok()) {
            self.consumer_timeout = Duration::from_millis(millis);
        }
    }
}

/// Returns the `priority` property without decoding the others.
pub(super) fn get_priority(message: &Message) -> Option<u8> {
    peek_property(message.encoded_properties(), PropertyIndex::Priority)?.first().copied()
}
