//! The client side of RPC over RabbitMQ's direct reply-to.

use super::{
    client::PublishClient,
    inline_server::{RequestAddress, get_inline_server},
    rpc_error::CallError,
    rpc_request::REPLY_ERRORS_HEADER,
};
use crate::{
    FailureKind, FieldValue, FromBody, Message, Outgoing, PublishFailureCause, TransformMessage,
    failure::header_names::{CORRELATION_ID, ERROR_CATEGORY, ERROR_MESSAGE},
    limits::MAX_TIMEOUT,
    message::DIRECT_REPLY_TO,
    serializer::{decode_reply, is_received_body},
};
use futures_channel::oneshot;
use futures_lite::future;
use futures_util::future::Either;
use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};

impl PublishClient {
    /// Sends an RPC request, and decodes its reply with the serializer `S`.
    pub async fn call<S: FromBody>(
        &self,
        request: Outgoing,
        timeout: Duration,
    ) -> Result<S::Value, CallError> {
        let received = self.send_request(request, timeout).await?;
        let received_body = received.body().clone();
        let reply = self.parse_reply(received).await?;
        let value = decode_reply::<S>(&reply, !is_received_body(reply.body(), &received_body));
        value.map_err(|failure| CallError::InvalidReply(failure.to_string()))
    }

    /// Sends an RPC request, and returns its reply with the transforms reversed.
    pub async fn request(
        &self,
        request: Outgoing,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        self.parse_reply(self.send_request(request, timeout).await?).await
    }

    /// Sends `request` and returns its reply as it was received.
    async fn send_request(
        &self,
        request: Outgoing,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        let runtime = self.runtime();
        let timeout = timeout.min(MAX_TIMEOUT);
        let deadline = runtime.now() + timeout;
        let (reply_sender, reply_receiver) = oneshot::channel();
        let correlation_id = format!("{:032x}", runtime.random()).into();
        let guard = self.pending_rpcs().register(correlation_id, reply_sender)?;
        let inline_server = get_inline_server();
        let (exchange, routing_key) = request.get_destination();
        let address = RequestAddress {
            exchange: &exchange,
            routing_key: &routing_key,
            correlation_id: guard.correlation_id.as_bytes(),
        };
        if let Some(server) = &inline_server {
            server.check_request(&address)?;
        }
        let request = self.move_correlation_id_to_header(request);
        let request =
            request.reply_to(DIRECT_REPLY_TO).correlation_id(guard.correlation_id.clone());
        // The expiration makes the broker drop a request that is still queued at the deadline.
        let request = request.header(REPLY_ERRORS_HEADER, true).expires_after(timeout);
        let publish_failed =
            async { Err(self.submit([request]).await.wait_for_error().await.into()) };
        let reply_received = async {
            reply_receiver
                .await
                .unwrap_or(Err(PublishFailureCause::Closed))
                .map_err(CallError::Interrupted)
        };
        let mut reply =
            pin!(runtime.timeout_at(deadline, future::or(publish_failed, reply_received)));
        loop {
            let next = poll_fn(|cx| match (reply.as_mut().poll(cx), &inline_server) {
                (Poll::Pending, Some(server)) => server.poll_job(&address, cx).map(Either::Right),
                (result, _) => result.map(Either::Left),
            });
            match next.await {
                Either::Left(result) => return result.ok_or(CallError::TimedOut(timeout))?,
                Either::Right(job) => job.await,
            }
        }
    }

    /// Stores the explicit or propagated correlation id of `request` in a header, because the
    /// property is needed to match the reply. A forwarded request already has that header.
    fn move_correlation_id_to_header(&self, request: Outgoing) -> Outgoing {
        let properties = request.properties();
        let get_propagated_id =
            || self.propagation.get_correlation_id().filter(|_| request.accepts_propagation);
        match properties.correlation_id.clone().or_else(get_propagated_id) {
            Some(id) if properties.headers.get(CORRELATION_ID).is_none() => {
                request.header(CORRELATION_ID, FieldValue::string(id.as_bytes()))
            }
            _ => request,
        }
    }

    /// Reverses the transforms of `reply`, and converts an error reply to [`CallError::Remote`].
    async fn parse_reply(&self, mut reply: Message) -> Result<Message, CallError> {
        if !self.transforms.is_empty() {
            let runtime = &**self.runtime();
            let decoded = self
                .transforms
                .undo(TransformMessage::from_received(&reply, runtime), runtime)
                .await;
            reply = reply.with_body(
                decoded.map_err(|failure| CallError::InvalidReply(failure.to_string()))?.body,
            );
        }
        let get_text_header = |name| Some(reply.header(name)?.as_str()?.to_owned());
        let Some(message) = get_text_header(ERROR_MESSAGE) else { return Ok(reply) };
        let is_transient =
            get_text_header(ERROR_CATEGORY).as_deref() == Some(FailureKind::Transient.as_str());
        let kind = if is_transient { FailureKind::Transient } else { FailureKind::Permanent };
        Err(CallError::Remote { kind, message })
    }
}
