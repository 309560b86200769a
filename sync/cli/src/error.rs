//! The errors of [`Tool`](crate::Tool).

use rabbitkit_sync::{AdminError, AdminErrorKind, PublishError, export::ExportError};
use std::{io, path::PathBuf};

/// The reason that an operation did not complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ToolError {
    /// The configuration is invalid, or the connection could not be established.
    #[error(transparent)]
    Start(#[from] rabbitkit_sync::Error),
    /// The broker rejected an AMQP method, the method timed out, or the connection was lost.
    #[error(transparent)]
    Admin(AdminError),
    /// The queue does not exist.
    #[error(
        "there is no queue {queue:?} in the virtual host {vhost:?}; check the name and the URL"
    )]
    NoSuchQueue {
        /// The queue's name.
        queue: String,
        /// The virtual host that was searched.
        vhost: String,
    },
    /// The operation could have lost or reordered messages, so it changed nothing.
    #[error("queue {queue:?} was left unchanged: {reason}")]
    Unsafe {
        /// The queue's name.
        queue: String,
        /// The property of the queue that makes the operation unsafe.
        reason: UnsafeQueueReason,
    },
    /// The queue dropped requeued messages, which were then republished to it.
    #[error(
        "the queue dropped {count} of the messages that were read, probably because of a policy's delivery-limit, and {}. Set the management API's URL, so that policies are checked first",
        match saved {
            None => "they were republished to the back of the queue".into(),
            Some(path) => format!("republishing them failed: import them from {path:?}"),
        }
    )]
    Dropped {
        /// The number of dropped messages.
        count: usize,
        /// The file that contains the messages, if republishing failed.
        saved: Option<PathBuf>,
    },
    /// Requeued messages are no longer ready, in a queue whose settings may have removed them on
    /// purpose. They were not republished.
    #[error(
        "{count} of the messages that were read are missing after the requeue, because of a TTL, a length limit, a retry delay or a delivery limit. They are saved in {saved:?}, with the messages that were read in the same batch"
    )]
    NotRequeued {
        /// The number of missing messages.
        count: usize,
        /// The file that contains them, in the format of [`Tool::import`](crate::Tool::import).
        saved: PathBuf,
    },
    /// A publish failed, and the operation cannot continue.
    #[error("{}{}", if is_connection_failure(.0) { "the publishing connection failed: " } else { "" }, .0)]
    Publish(#[from] PublishError),
    /// An argument or the input is invalid.
    #[error("{0}")]
    Invalid(String),
    /// A definitions file is invalid.
    #[error(transparent)]
    Definitions(#[from] ExportError),
    /// A request to the management API failed.
    #[error("the management API request failed: {0}")]
    Management(#[from] rabbitkit_health::ManagementError),
    /// The probe server did not respond with a health status.
    #[error("the health probe request failed: {0}")]
    Probe(String),
    /// Reading the input or writing the output failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The flag passed to [`Tool::stop_on`](crate::Tool::stop_on) was set.
    #[error("interrupted")]
    Interrupted,
}

impl From<AdminError> for ToolError {
    fn from(error: AdminError) -> Self {
        match error.kind {
            AdminErrorKind::Invalid(_) => Self::Invalid(error.to_string()),
            _ => Self::Admin(error),
        }
    }
}

impl ToolError {
    /// Returns whether the broker responded with an AMQP error, which leaves the connection usable.
    pub(crate) fn is_rejection(&self) -> bool {
        matches!(self, Self::Admin(error) if error.amqp_error().is_some())
    }

    /// Returns whether messages are missing from the queue. Such an error takes precedence over
    /// any other.
    pub(crate) fn is_message_loss(&self) -> bool {
        matches!(self, Self::Dropped { .. } | Self::NotRequeued { .. })
    }
}

/// Returns whether the connection caused `error`, so that later publishes would fail too.
pub(crate) fn is_connection_failure(error: &PublishError) -> bool {
    matches!(error, PublishError::NotSent(_) | PublishError::Unknown(_))
}

/// The reason that an operation on a queue is unsafe.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UnsafeQueueReason {
    /// The queue has a delivery limit. The value describes the limit and its source.
    #[error(
        "the queue has a delivery limit ({0}), and each inspection increments the delivery count. To read it safely, allow republishing each message to the back of the queue"
    )]
    DeliveryLimit(String),
    /// The queue has this number of consumers.
    #[error(
        "the queue has {0} consumers, which would receive its messages out of order. Stop them first"
    )]
    Consumers(u32),
    /// Another process or [`Tool`](crate::Tool) holds the queue's read lock.
    #[error("another rabbitkit command is reading the queue. Wait until it exits")]
    Locked,
    /// The queue has this `x-queue-type`, which is neither `classic` nor `quorum`.
    #[error("x-queue-type is {0:?}, and only classic and quorum queues are supported")]
    UnsupportedType(String),
    /// The queue has this number of ready messages, which is more than was confirmed for a purge.
    #[error(
        "the depth has grown to {0} messages since it was confirmed. Inspect the new messages, and try again"
    )]
    DepthIncreased(u32),
    /// The queue's arguments or policies could not be determined, for this reason.
    #[error(
        "cannot determine whether reading the queue is safe, because {0}. Set the management API's URL, or skip the checks if you know that it is safe"
    )]
    Unknown(String),
}

impl UnsafeQueueReason {
    pub(crate) fn into_error(self, queue: &str) -> ToolError {
        ToolError::Unsafe { queue: queue.into(), reason: self }
    }
}
