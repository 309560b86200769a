//! The ordering key of a route with concurrent handlers.

use crate::Message;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// The ordering key for [`Queue::order_by`](crate::Queue::order_by). Messages with equal keys are
/// handled in order. A message without the key has no ordering constraint.
#[doc(alias = "partition_key")]
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OrderBy {
    /// The whole routing key.
    RoutingKey,
    /// The word of the routing key at this zero-based index.
    Word(usize),
    /// The header with this name. The integer 7 and the string `7` are the same key.
    Header(String),
    /// The correlation id.
    CorrelationId,
}

impl OrderBy {
    /// Returns the hash of the ordering key of `message`. A collision only reduces concurrency.
    pub(crate) fn hash_key(&self, message: &Message) -> Option<u64> {
        let hash = |bytes: &[u8]| BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes);
        match self {
            Self::RoutingKey => Some(hash(message.routing_key_bytes())),
            Self::Word(index) => {
                message.routing_key_bytes().split(|byte| *byte == b'.').nth(*index).map(hash)
            }
            Self::CorrelationId => {
                Some(hash(message.properties().correlation_id.as_ref()?.as_bytes()))
            }
            Self::Header(name) => {
                let value = message.header(name)?;
                let format_value = || {
                    value.as_i64().map_or_else(|| format!("{value:?}"), |number| number.to_string())
                };
                Some(value.as_bytes().map_or_else(|| hash(format_value().as_bytes()), hash))
            }
        }
    }
}
