//! Logs and counts the replies that are dropped on either side of an RPC.

use crate::Message;
use metrics::{Unit, counter, describe_counter};

/// The reason that a reply reached no caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DropReason {
    /// The request has no `reply_to`.
    NoReplyTo,
    /// The request's `reply_to` names no queue.
    Unroutable,
    /// The reply has no correlation id, and can belong to more than one request.
    NoCorrelationId,
    /// No pending request has the reply's correlation id: the reply is late or a duplicate.
    UnknownCorrelationId,
}

impl DropReason {
    fn as_str(self) -> &'static str {
        match self {
            Self::NoReplyTo => "no_reply_to",
            Self::Unroutable => "unroutable",
            Self::NoCorrelationId => "no_correlation_id",
            Self::UnknownCorrelationId => "unknown_correlation_id",
        }
    }
}

/// Logs and counts a dropped reply. `message` is the request if the reply was not sent, and
/// otherwise the reply.
pub(super) fn report_dropped_reply(reason: DropReason, message: &Message) {
    const METRIC_NAME: &str = "rabbitkit_dropped_replies_total";
    describe_counter!(METRIC_NAME, Unit::Count, "RPC replies that reached no caller, by reason");
    counter!(METRIC_NAME, "reason" => reason.as_str()).increment(1);
    let properties = message.properties();
    match reason {
        // A handler may serve both requests and one-way messages.
        DropReason::NoReplyTo => tracing::debug!("dropped a reply: the request has no reply_to"),
        DropReason::Unroutable => tracing::warn!(
            reply_to = ?properties.reply_to,
            "dropped a reply: reply_to is neither an existing queue nor a bound amq.direct/<key>"
        ),
        DropReason::NoCorrelationId => tracing::warn!(
            "dropped a reply: it has no correlation_id and matches no single pending request; \
             the server must copy the request's correlation_id"
        ),
        DropReason::UnknownCorrelationId => tracing::info!(
            correlation_id = ?properties.correlation_id,
            "dropped a reply: no pending request has its correlation_id"
        ),
    }
}
