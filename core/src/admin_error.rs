//! The errors of the admin API.

use crate::{AmqpError, ConnectionError};
use std::time::Duration;

/// The failure of an `Admin` operation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{operation} failed for {object}: {kind}")]
#[non_exhaustive]
pub struct AdminError {
    /// The AMQP method, such as `queue.purge`.
    pub operation: &'static str,
    /// The object that the method addresses, such as `queue "orders"`.
    pub object: String,
    /// The cause.
    pub kind: AdminErrorKind,
}

/// The cause of an [`AdminError`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AdminErrorKind {
    /// A name or an argument is invalid. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// The broker closed the channel with this error.
    #[error("the broker closed the channel: {0}")]
    Rejected(AmqpError),
    /// The client library failed on the channel, for example because `channel_max` channels are
    /// open.
    #[error("the channel failed: {0}")]
    ChannelFailed(String),
    /// The connection was lost, which requeued its unacked deliveries and deleted its exclusive
    /// queues. The operation may have taken effect. The next call uses a new connection.
    #[error("the connection was lost: {0}")]
    ConnectionLost(ConnectionError),
    /// The connection was not reestablished within `io_timeout`. The value is the last connection
    /// error.
    #[error("could not reconnect within `io_timeout`: {0}")]
    NotConnected(ConnectionError),
    /// The broker or the queue did not respond within `io_timeout`, which is the value. The
    /// operation may still take effect.
    #[error("timed out after {0:?} (`io_timeout`)")]
    TimedOut(Duration),
    /// The `Admin` has been closed.
    #[error("the admin connection is closed")]
    Closed,
}

impl AdminError {
    /// Returns the broker's error, if the broker rejected the operation.
    pub fn amqp_error(&self) -> Option<&AmqpError> {
        match &self.kind {
            AdminErrorKind::Rejected(error) => Some(error),
            _ => None,
        }
    }

    /// Returns whether the queue or exchange does not exist (reply code 404).
    pub fn is_not_found(&self) -> bool {
        self.amqp_error().is_some_and(|error| error.code == AmqpError::NOT_FOUND)
    }
}

impl AdminErrorKind {
    /// Classifies the `cause` of an [`Event::ChannelClosed`](crate::protocol::Event).
    pub(crate) fn from_channel_close(cause: AmqpError) -> Self {
        match cause.code {
            0 => Self::ChannelFailed(cause.text),
            _ => Self::Rejected(cause),
        }
    }
}
