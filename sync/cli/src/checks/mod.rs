//! Determines, before any message is fetched, whether requeueing could lose or reorder messages.

mod delivery_limit;
mod delivery_limit_probe;
mod management;
mod redeclare;

use crate::{Tool, ToolError, UnsafeQueueReason, connection::ScopedAdmin};
use serde_json::{Map, Value};

/// The policy keys, and the arguments without their `x-` prefix, under which a requeued message may
/// be legitimately absent from the ready count.
const MESSAGE_REMOVAL_KEYS: [&str; 4] =
    ["message-ttl", "max-length", "max-length-bytes", "delayed-retry-type"];

/// How a queue treats messages that are delivered and requeued.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueueBehavior {
    /// The reason that messages must not be requeued.
    pub unsafe_reason: Option<UnsafeQueueReason>,
    /// Whether a requeued message keeps its position, as in a classic queue.
    pub requeues_in_place: bool,
    /// Whether cancelling a consumer may delete the queue.
    pub auto_delete: bool,
    /// Whether the queue has one of [`MESSAGE_REMOVAL_KEYS`].
    pub may_remove_messages: bool,
    /// Whether to requeue with `basic.nack` instead of by closing the channel.
    pub requeues_with_nack: bool,
    /// Whether the queue is a quorum queue that accepts `basic.get`.
    pub can_verify_empty_with_get: bool,
}

/// The settings that a queue was declared with.
struct QueueDeclaration {
    auto_delete: bool,
    arguments: Map<String, Value>,
}

/// Returns the behavior of `queue`. Fails if the queue must not be consumed from at all.
pub(crate) fn check_queue(
    tool: &Tool,
    admin: &ScopedAdmin,
    queue: &str,
) -> Result<QueueBehavior, ToolError> {
    let version = admin.server_version();
    let requeues_with_nack = delivery_limit::has_uncounted_nack(version);
    if tool.skip_checks {
        return Ok(QueueBehavior { requeues_with_nack, ..QueueBehavior::default() });
    }
    let vhost = tool.vhost();
    let QueueDeclaration { auto_delete, arguments } =
        match (redeclare::discover_declaration(admin, queue), &tool.management) {
            (Err(ToolError::Unsafe { .. }), Some(client)) => {
                management::get_declaration(client, &vhost, queue)?
            }
            (declaration, _) => declaration?,
        };
    match arguments.get("x-queue-type").and_then(Value::as_str).unwrap_or("classic") {
        "classic" => {
            return Ok(QueueBehavior {
                requeues_in_place: true,
                auto_delete,
                ..Default::default()
            });
        }
        "quorum" => {}
        queue_type => {
            return Err(UnsafeQueueReason::UnsupportedType(queue_type.into()).into_error(queue));
        }
    }
    let policies = match &tool.management {
        Some(client) => management::get_policies(client, &vhost, queue)?,
        None => management::Policies::default(),
    };
    let argument = arguments.get("x-delivery-limit").and_then(Value::as_i64);
    let unsafe_reason = match delivery_limit::find_unsafe_limit(argument, &policies, version) {
        Some(limit) => Some(UnsafeQueueReason::DeliveryLimit(limit)),
        // From 4.3 every queue requeues to the front, so the probe would always report a limit.
        None if tool.management.is_none() && !requeues_with_nack => {
            delivery_limit_probe::detect_delivery_limit(tool, admin, queue)?
        }
        None => None,
    };
    let may_remove_messages = MESSAGE_REMOVAL_KEYS.iter().any(|key| {
        let mut definitions = policies.user.iter().chain(&policies.operator);
        arguments.contains_key(&format!("x-{key}"))
            || definitions.any(|definition| definition.contains_key(*key))
    });
    let can_verify_empty_with_get =
        arguments.get("x-single-active-consumer") != Some(&Value::Bool(true));
    Ok(QueueBehavior {
        unsafe_reason,
        may_remove_messages,
        requeues_with_nack,
        can_verify_empty_with_get,
        ..QueueBehavior::default()
    })
}
