//! The error of an RPC request.

use crate::{FailureKind, PublishError, PublishFailureCause};
use std::time::Duration;

/// The maximum number of RPC requests that await a reply on one connection.
pub(super) const MAX_PENDING_RPCS: usize = 1024;

/// The error of an RPC request.
#[doc(alias = "RpcError")]
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The broker did not confirm the request.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// The remote handler failed. The server does not retry the request; the caller may.
    #[error("the handler failed: {message}")]
    Remote {
        /// Whether the failure is transient, so that a retry can succeed.
        kind: FailureKind,
        /// The handler's error message, including its sources.
        message: String,
    },
    /// No reply arrived within this timeout. The request may have been handled.
    #[error("the RPC request timed out after {0:?}")]
    TimedOut(Duration),
    /// The reply channel closed, so no reply can arrive. The request may have been handled.
    #[error("cannot receive the RPC reply: {0}")]
    Interrupted(PublishFailureCause),
    /// The reply could not be verified or decoded.
    #[error("invalid RPC reply: {0}")]
    InvalidReply(String),
    /// The request was not sent, because the connection already has 1,024 pending requests.
    #[error("too many pending RPC requests (limit {MAX_PENDING_RPCS})")]
    TooManyPending,
    /// The request was not sent, because the only handler that could reply is the caller.
    #[error(
        "cannot call queue {queue:?} from its own inline handler, which would have to reply; give \
         the route a concurrency above 1"
    )]
    Deadlock {
        /// The queue that the request is addressed to.
        queue: String,
    },
}
