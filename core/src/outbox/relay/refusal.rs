//! Decides whether a failed publish is the fault of its message, and when that is retried.

use crate::{PublishError, PublishFailureCause};
use std::time::Duration;

/// How often a message that is unroutable or invalid is retried: for about two minutes, which
/// covers a topology that is being declared again.
const MAX_RETRY_COUNT: u64 = 7;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(64);
/// For this long, timeouts are taken for a lost connection that the heartbeat has yet to detect.
const MAX_TIMEOUT_DURATION: Duration = Duration::from_mins(1);

/// What the relay does about a failed publish.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum FailureAction {
    /// The broker is unavailable. The row is read and published again, and uses no attempt.
    Republish,
    /// One of several messages closed their channel. They are published again one at a time.
    Isolate,
    /// The row is parked. It is retried after the delay, or only on request if that is `None`.
    Park(Option<Duration>),
}

/// What the relay knows about a failed publish.
pub(super) struct FailedPublish<'a> {
    pub error: &'a PublishError,
    /// How often the row has been parked before.
    pub attempts: u64,
    /// Whether it was the relay's only unconfirmed publish.
    pub was_isolated: bool,
    /// Whether the broker has confirmed a later publish.
    pub was_overtaken: bool,
    /// How long every publish on this connection has timed out.
    pub timeout_duration: Duration,
}

impl FailedPublish<'_> {
    pub fn choose_action(&self) -> FailureAction {
        let delay = Duration::from_secs(1 << self.attempts.min(32)).min(MAX_RETRY_DELAY);
        match self.error {
            PublishError::Invalid(_) | PublishError::Unroutable(_) => {
                FailureAction::Park((self.attempts < MAX_RETRY_COUNT).then_some(delay))
            }
            // A full or unavailable queue recovers without an operator, so there is no limit.
            PublishError::Nacked => FailureAction::Park(Some(delay)),
            PublishError::Unknown(PublishFailureCause::TimedOut(_)) if self.was_overtaken => {
                FailureAction::Park(Some(delay))
            }
            // The rows of one unavailable queue fill the window, so nothing can overtake them.
            PublishError::Unknown(PublishFailureCause::TimedOut(_))
                if self.timeout_duration >= MAX_TIMEOUT_DURATION =>
            {
                FailureAction::Park(Some(MAX_RETRY_DELAY))
            }
            PublishError::Unknown(PublishFailureCause::ChannelClosed(_)) => {
                if self.was_isolated {
                    FailureAction::Park(Some(delay))
                } else {
                    FailureAction::Isolate
                }
            }
            PublishError::Unknown(_) | PublishError::NotSent(_) => FailureAction::Republish,
        }
    }
}
