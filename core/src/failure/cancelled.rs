//! The error with which a cancelled handler returns early.

/// Why a handler should return early, from [`Cancellation`](crate::Cancellation).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum CancellationReason {
    /// The service is shutting down, or the route is being removed. Returning early requeues the message
    /// and uses no retry.
    #[error("the route is stopping")]
    Stopping,
    /// The delivery's channel has closed, so the broker has requeued the message and another
    /// consumer may be handling it. The handler's outcome can no longer settle it.
    #[error("the delivery's channel is closed, so the broker redelivers the message")]
    DeliveryLost,
    /// The route's [`timeout`](crate::Queue::timeout) has passed. Returning early uses a retry.
    #[error("its `timeout` has passed")]
    Timeout,
}

/// The error of a [`Cancellation`](crate::Cancellation) method. Return it with `?`, directly or
/// inside another error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("the handler was cancelled")]
pub struct Cancelled {
    /// It is the source, so that it stays in the chain of an `#[error(transparent)]` wrapper.
    #[source]
    reason: CancellationReason,
}

impl Cancelled {
    pub(crate) fn new(reason: CancellationReason) -> Self {
        Self { reason }
    }

    /// Returns why the handler should return early.
    pub fn reason(&self) -> CancellationReason {
        self.reason
    }
}
