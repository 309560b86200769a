//! The settlement of a delivery, as observers and metrics report it.

use super::Failure;

/// How a delivery was settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Settlement {
    /// The message was handled and acked.
    Ack,
    /// The attempt failed and will be retried, from a delay queue or in place.
    Retry,
    /// The last attempt failed, and the message was dead-lettered.
    DeadLetter,
    /// The message was requeued unchanged.
    Requeue,
    /// The last attempt failed, and the route discards failed messages.
    Discard,
}

impl Settlement {
    /// Returns the value of the `outcome` metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ack => "ack",
            Self::Retry => "retry",
            Self::DeadLetter => "dead_letter",
            Self::Requeue => "requeue",
            Self::Discard => "discard",
        }
    }
}

/// A settlement, as [`Router::observe`](crate::Router::observe) reports it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settled<'a> {
    /// The name of the route's queue.
    pub queue: &'a str,
    /// How the delivery was settled.
    pub settlement: Settlement,
    /// The failure, if the attempt failed.
    pub failure: Option<&'a Failure>,
}
