//! The errors of a publish.

use crate::{AmqpError, ConnectionError, InvalidMessage};
use std::time::Duration;

/// The error of a publish. The variant tells whether the message can have reached a queue, and so
/// whether a retry can duplicate it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The message is invalid and was not published. Retrying it unchanged fails again.
    #[error("invalid message: {0}")]
    Invalid(InvalidMessage),
    /// The message was not sent, or the broker discarded it for a reason other than its content,
    /// such as an expired token. A retry cannot duplicate it.
    #[error("the message was not sent: {0}")]
    NotSent(PublishFailureCause),
    /// The broker routed the message to no queue.
    #[doc(alias("returned", "basic.return", "mandatory", "NO_ROUTE"))]
    #[error(transparent)]
    Unroutable(Unroutable),
    /// The broker sent `basic.nack`, usually because a queue is full. Other queues may have
    /// enqueued the message.
    #[error("the broker nacked the message; a queue it was routed to is full or unavailable")]
    Nacked,
    /// The message was sent, but no publisher confirm arrived. A retry can duplicate it.
    #[error("the message was sent, but may not have arrived: {0}")]
    Unknown(PublishFailureCause),
}

impl From<InvalidMessage> for PublishError {
    fn from(invalid: InvalidMessage) -> Self {
        Self::Invalid(invalid)
    }
}

/// The reason that a message was routed to no queue.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unroutable {
    /// No binding matches, so the broker returned the message with `basic.return`.
    #[error("no queue is bound to exchange {exchange:?} for routing key {routing_key:?}")]
    NoBinding {
        /// The exchange that the message was published to.
        exchange: String,
        /// The message's routing key.
        routing_key: String,
    },
    /// The exchange does not exist.
    #[error("exchange {exchange:?} does not exist")]
    NoExchange {
        /// The exchange that the message was published to.
        exchange: String,
    },
}

/// The reason that a publish or an RPC request did not complete.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishFailureCause {
    /// The deadline passed while the connection was open and not blocked.
    #[error("the publish timed out after {0:?} (`publish_timeout`)")]
    TimedOut(Duration),
    /// The deadline passed during a memory or disk alarm. Holds the reason from
    /// `connection.blocked`.
    #[error("the broker has blocked publishing: {0:?}")]
    Blocked(String),
    /// The connection was lost, or stayed down until the deadline.
    #[error("not connected: {0}")]
    Disconnected(ConnectionError),
    /// The broker closed the channel.
    #[error("the channel was closed: {0}")]
    ChannelClosed(AmqpError),
    /// The publisher has been closed.
    #[error("the publisher is closed")]
    Closed,
}
