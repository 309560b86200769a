//! The policy keys that each queue type rejects, from RabbitMQ 3.10 to 4.3.

use super::Policy;

/// Whether the broker applies a policy to a queue type. Ordered from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Support {
    Never,
    VersionDependent,
    Always,
}

/// One unsupported key makes the broker skip the whole policy and apply the next match.
pub(super) fn get_support(policy: &Policy, queue_type: &str) -> Support {
    let keys = policy.definition.keys();
    keys.map(|key| get_key_support(key, queue_type)).min().unwrap_or(Support::Always)
}

fn get_key_support(key: &str, queue_type: &str) -> Support {
    match (queue_type, key) {
        (
            "quorum" | "stream",
            "ha-mode"
            | "ha-params"
            | "ha-promote-on-failure"
            | "ha-promote-on-shutdown"
            | "ha-sync-mode"
            | "max-priority"
            | "queue-master-locator"
            | "queue-mode",
        )
        | (
            "classic" | "quorum",
            "initial-cluster-size" | "max-age" | "stream-max-segment-size-bytes",
        )
        | ("classic" | "stream", "dead-letter-strategy" | "delivery-limit")
        | (
            "stream",
            "dead-letter-exchange"
            | "dead-letter-routing-key"
            | "expires"
            | "max-in-memory-bytes"
            | "max-in-memory-length"
            | "max-length"
            | "message-ttl"
            | "overflow",
        )
        | ("classic" | "quorum" | "stream", "selector-field-max-bytes" | "selector-fields") => {
            Support::Never
        }
        ("classic", "max-in-memory-bytes" | "max-in-memory-length" | "queue-leader-locator")
        | ("classic" | "stream", "target-group-size") => Support::VersionDependent,
        _ => Support::Always,
    }
}
