//! The objects that the management API returns.

use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::{Map, Value};

/// A queue. Its counts lag by a few seconds, and are `None` until the broker has collected
/// statistics.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The queue name.
    pub name: String,
    /// `classic`, `quorum` or `stream`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether the queue survives a broker restart.
    pub durable: bool,
    /// The arguments of its declaration.
    #[serde(deserialize_with = "deserialize_table")]
    pub arguments: Map<String, Value>,
    /// The number of messages that are ready for delivery.
    #[serde(rename = "messages_ready")]
    pub ready: Option<u64>,
    /// The number of delivered messages that are not yet acknowledged.
    #[serde(rename = "messages_unacknowledged")]
    pub unacked: Option<u64>,
    /// The number of messages that a quorum queue has yet to dead-letter to their target.
    #[serde(rename = "messages_dlx")]
    pub pending_dead_letters: Option<u64>,
    /// The number of consumers.
    pub consumers: Option<u64>,
}

/// An exchange.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct ExchangeInfo {
    /// The exchange name, which is empty for the default exchange.
    pub name: String,
    /// The exchange type, such as `topic` or a type that a plugin provides.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether the exchange survives a broker restart.
    pub durable: bool,
    /// The arguments of its declaration.
    #[serde(deserialize_with = "deserialize_table")]
    pub arguments: Map<String, Value>,
}

/// A binding. Every queue has one from the default exchange.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct BindingInfo {
    /// The name of the source exchange.
    pub source: String,
    /// The name of the destination queue or exchange.
    pub destination: String,
    /// `queue` or `exchange`.
    pub destination_type: String,
    /// The binding key or pattern.
    pub routing_key: String,
    /// The binding arguments, which a headers exchange matches.
    #[serde(deserialize_with = "deserialize_table")]
    pub arguments: Map<String, Value>,
}

/// A policy or an operator policy.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Policy {
    /// The policy name.
    pub name: String,
    /// The regular expression that selects queues or exchanges by name.
    pub pattern: String,
    /// The matched object types, such as `queues`, `quorum_queues`, `exchanges` or `all`.
    #[serde(rename = "apply-to")]
    pub apply_to: String,
    /// Of the policies that match a queue, only the one with the highest priority applies.
    pub priority: i64,
    /// The keys and values that the policy sets.
    #[serde(deserialize_with = "deserialize_table")]
    pub definition: Map<String, Value>,
}

/// A resource alarm. While one is active, every node in the cluster blocks publishers.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Alarm {
    /// The node that raised the alarm.
    pub node: String,
    /// `memory` or `disk`.
    pub resource: String,
}

/// Deserializes a JSON object. The broker may encode an empty one as `[]`, because Erlang
/// represents both as an empty list.
fn deserialize_table<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Map<String, Value>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Table {
        NonEmpty(Map<String, Value>),
        Empty([IgnoredAny; 0]),
    }
    Ok(match Table::deserialize(deserializer)? {
        Table::NonEmpty(table) => table,
        Table::Empty([]) => Map::new(),
    })
}
