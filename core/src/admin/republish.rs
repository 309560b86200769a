//! Prepares a fetched message for storage in another queue.

use crate::{Outgoing, Properties, failure::prepare_for_republish};
use bytes::Bytes;

impl Outgoing {
    /// Creates a message that republishes a received one to `queue` and to no other queue, through
    /// the default exchange.
    ///
    /// The message is persistent and keeps its failure headers. `expiration`, `user_id` and `CC`
    /// move to `x-rabbitkit-original-*` headers, because the broker would expire, reject or fan out
    /// the message. `BCC` and the broker's delivery counts are removed.
    #[doc(alias("move", "shovel"))]
    pub fn republish_to(queue: &str, mut properties: Properties, body: Bytes) -> Self {
        prepare_for_republish(&mut properties);
        let mut message = Self::new("", queue, body);
        *message.properties_mut() = properties;
        message
    }
}
