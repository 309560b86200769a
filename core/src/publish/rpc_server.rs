//! The server side of RPC: publishes a handler's result or failure as the reply.

use super::{
    client::PublishClient,
    dropped_reply::{DropReason, report_dropped_reply},
    rpc_request::accepts_error_reply,
};
use crate::{
    Body, Failure, Message, Outgoing, PublishError,
    failure::{
        FailureOrigin,
        header_names::{ERROR_CATEGORY, ERROR_MESSAGE, ERROR_TYPE},
    },
    message::DIRECT_REPLY_TO,
};

impl PublishClient {
    /// Publishes `body` as the reply to `request`. A reply without a destination is reported as
    /// dropped, and is not an error.
    pub(crate) async fn publish_reply(
        &self,
        request: &Message,
        body: Body,
    ) -> Result<(), PublishError> {
        let Some(reply) = Outgoing::reply(request, body) else {
            let reason = match &request.properties().reply_to {
                Some(address) if !address.as_bytes().is_empty() => DropReason::Unroutable,
                _ => DropReason::NoReplyTo,
            };
            report_dropped_reply(reason, request);
            return Ok(());
        };
        // Before 4.2, RabbitMQ returns a mandatory direct reply even when it delivers it.
        let is_direct_reply = reply.routing_key().starts_with(DIRECT_REPLY_TO);
        match self.publish(reply.with_mandatory(!is_direct_reply)).await {
            Err(PublishError::Unroutable(_)) => {
                report_dropped_reply(DropReason::Unroutable, request);
                Ok(())
            }
            result => result,
        }
    }

    /// Publishes `failure` as the reply to `request`, if its caller accepts error replies.
    ///
    /// Returns the failure to continue with. After an error reply it is permanent, because no
    /// caller would be waiting for the result of a retry.
    pub(crate) async fn publish_error_reply(&self, request: &Message, failure: Failure) -> Failure {
        if !accepts_error_reply(request) {
            return failure;
        }
        let Some(reply) = Outgoing::reply(request, &[][..]) else {
            return failure;
        };
        let reply = reply
            .header(ERROR_CATEGORY, failure.kind().as_str())
            .header(ERROR_TYPE, failure.error_type())
            .header(ERROR_MESSAGE, failure.to_string());
        // Transforming the reply to an unverified request would let anyone have a signed message
        // sent to a queue of their choice.
        let is_transform_failure = failure.origin() == FailureOrigin::Transform;
        let reply = if is_transform_failure { reply.untransformed() } else { reply };
        // If the reply is lost, the caller times out and the dead letter still records the error.
        drop(self.submit([reply]).await);
        failure.into_permanent()
    }
}
