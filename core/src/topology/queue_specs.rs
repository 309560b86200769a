//! The declarations of the queues that rabbitkit derives from a route.

use super::millis::to_millis_argument;
use crate::{FieldValue, Headers, QueueSpec, protocol::ServerVersion};
use smol_str::SmolStr;
use std::time::Duration;

impl QueueSpec {
    /// Returns the declaration of the dead-letter queue `name` on RabbitMQ `major_version`.
    pub fn for_dead_letters(name: SmolStr, major_version: u32) -> Self {
        let mut arguments = Headers::new().with("x-queue-type", "quorum");
        // Inspecting a dead letter requeues it, which counts toward version 4's default limit
        // of 20. Version 3 has no default, and reads -1 as "drop at the first requeue".
        if major_version >= 4 {
            arguments.insert("x-delivery-limit", -1_i64);
        }
        Self::durable(name, arguments)
    }

    pub(super) fn durable(name: SmolStr, arguments: Headers) -> Self {
        Self { name, durable: true, exclusive: false, auto_delete: false, arguments }
    }

    /// Returns the declaration of a queue that stores a consumer group's latest offset. Its single
    /// active consumer is the instance that reads the stream.
    pub(super) fn for_stream_offsets(name: SmolStr) -> Self {
        let arguments = Headers::new()
            .with("x-queue-type", "quorum")
            .with("x-single-active-consumer", true)
            // RabbitMQ has no value that means "unlimited" on all versions.
            .with("x-delivery-limit", i64::from(i32::MAX));
        Self::durable(name, arguments)
    }

    /// Returns the declaration of the queue whose consumers are the instances of a partitioned route.
    pub(super) fn for_members(name: SmolStr) -> Self {
        Self::durable(name, Headers::new().with("x-queue-type", "quorum"))
    }

    /// Returns the declaration of a queue that only one connection at a time can declare.
    pub(crate) fn for_member_lock(name: SmolStr) -> Self {
        let arguments = Headers::new().with("x-queue-type", "classic");
        Self { name, durable: false, exclusive: true, auto_delete: false, arguments }
    }

    /// Returns the declaration of a queue that dead-letters each message to `exchange` after
    /// `delay`.
    pub(super) fn for_delay(name: SmolStr, delay: Duration, exchange: &str) -> Self {
        let arguments = Headers::new()
            .with("x-queue-type", "quorum")
            .with("x-message-ttl", to_millis_argument(delay))
            .with("x-dead-letter-exchange", exchange)
            .with("x-dead-letter-strategy", "at-least-once")
            .with("x-overflow", "reject-publish");
        Self::durable(name, arguments)
    }

    /// Returns the declaration that RabbitMQ `version` accepts.
    ///
    /// From 4.3, only quorum queues accept `x-consumer-timeout`. No version compares that argument
    /// when a queue of another type is redeclared.
    #[doc(hidden)]
    #[must_use]
    pub fn adapt_to_version(mut self, version: ServerVersion) -> Self {
        let queue_type = self.arguments.get("x-queue-type").and_then(FieldValue::as_str);
        if version >= ServerVersion::new(4, 3, 0) && queue_type != Some("quorum") {
            self.arguments.remove("x-consumer-timeout");
        }
        self
    }
}
