//! [`Publisher`]. Its methods run on the calling thread, which enqueues each message for the
//! [`publisher_thread`](crate::publisher_thread) and waits for the confirm.

use crate::Pool;
use rabbitkit_core::{
    Blocking, CallError, Config, Context, Error, Failure, FromBody, FromMessage, IntoBody, Message,
    Outgoing, PublishError, Status, Transform,
    driver::{Confirmation, PublishClient},
};
use std::time::Duration;

/// Publishes with publisher confirms. Any number of threads may use it concurrently:
/// confirms are pipelined on the connection's thread, and each caller waits only for its own.
///
/// Messages to one exchange keep their order. Clones refer to the same publisher. A handler receives
/// the broker's publisher by declaring an argument of this type. That argument and its clones apply
/// the delivery's [`Propagation`](crate::Propagation), on any thread.
#[doc(alias = "producer")]
#[derive(Clone, Debug)]
#[doc(alias = "SyncBatchPublisher")]
pub struct Publisher(pub(crate) PublishClient);

impl Publisher {
    /// Opens a dedicated connection, which reconnects automatically.
    ///
    /// # Errors
    /// [`Error::Config`] for an invalid setting, or [`Error::Connect`] if `start_timeout` expires
    /// or authentication fails.
    pub fn connect(config: Config) -> Result<Self, Error> {
        Pool::new().publisher(config)
    }

    /// Returns a clone that applies `transform` to each message, after the existing transforms.
    #[must_use = "`transform` returns a new publisher and does not modify `self`"]
    pub fn transform(&self, transform: impl Transform) -> Self {
        Self(self.0.transform(transform))
    }

    /// Publishes `body` to `exchange` with routing key `key`, and blocks until RabbitMQ confirms
    /// that a queue has accepted it.
    ///
    /// # Errors
    /// Returns within `publish_timeout`. The [`PublishError`] tells whether the message may have
    /// been enqueued.
    #[doc(alias = "basic_publish")]
    pub fn publish(
        &self,
        exchange: impl AsRef<str>,
        key: impl AsRef<str>,
        body: impl IntoBody,
    ) -> Result<(), PublishError> {
        self.send(Outgoing::new(exchange, key, body))
    }

    /// Like [`publish`](Self::publish), for a message with headers or other properties.
    pub fn send(&self, message: Outgoing) -> Result<(), PublishError> {
        self.send_pending(message).wait()
    }

    /// Starts a publish and returns its pending confirm. Blocks only while `max_unconfirmed`
    /// publishes are unconfirmed (backpressure).
    pub fn send_pending(&self, message: Outgoing) -> PendingConfirm {
        PendingConfirm(self.submit([message]))
    }

    /// Publishes `messages` with pipelined confirms, and returns one result for each, in order.
    /// After one message has timed out, those not yet submitted fail immediately.
    #[doc(alias = "publish_batch")]
    #[must_use = "any of the messages may have failed"]
    pub fn publish_all(
        &self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> Vec<Result<(), PublishError>> {
        self.submit(messages).wait()
    }

    /// Sends an RPC `request` and blocks for the handler's [`Reply`](crate::Reply), decoded as `S`:
    /// `call::<Json<Price>>(..)`. A failure of the handler is returned as [`CallError::Remote`].
    ///
    /// Sets the request's `reply_to`, `correlation_id` and `expiration`, so a request that is still
    /// queued after `timeout` is dead-lettered instead of handled. An explicit or propagated
    /// correlation id is sent in the header `x-rabbitkit-correlation-id`.
    #[doc(alias = "RPC")]
    pub fn call<S: FromBody>(
        &self,
        request: Outgoing,
        timeout: Duration,
    ) -> Result<S::Value, CallError> {
        self.0.runtime().block_on(self.0.call::<S>(request, timeout))
    }

    /// Like [`call`](Self::call), but returns the reply message without decoding it.
    #[doc(alias = "RPC")]
    pub fn request(&self, request: Outgoing, timeout: Duration) -> Result<Message, CallError> {
        self.0.runtime().block_on(self.0.request(request, timeout))
    }

    /// Returns a live view of the publishing connection.
    pub fn status(&self) -> Status {
        self.0.status()
    }

    /// Waits up to `publish_timeout` for pending confirms, and closes the publisher. Later
    /// publishes on any clone fail immediately.
    ///
    /// Dropping the last clone does the same in the background, unless the process exits first.
    ///
    /// # Errors
    /// [`Error::Unclean`] with the number of publishes that remained unconfirmed.
    pub fn close(&self) -> Result<(), Error> {
        self.0.runtime().block_on(self.0.close())
    }

    fn submit(&self, messages: impl IntoIterator<Item = Outgoing>) -> Confirmation {
        self.0.runtime().block_on(self.0.submit(messages))
    }
}

#[doc(hidden)]
impl From<PublishClient> for Publisher {
    fn from(client: PublishClient) -> Self {
        Self(client)
    }
}

impl FromMessage<Blocking> for Publisher {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.publish_client()))
    }
}

/// The publisher confirm of an in-flight publish. Any thread may wait on it. Dropping it does not
/// cancel the publish.
#[derive(Debug)]
#[must_use = "the publish may still fail"]
pub struct PendingConfirm(Confirmation);

impl PendingConfirm {
    /// Blocks until the publish is confirmed, fails or reaches `publish_timeout`.
    pub fn wait(self) -> Result<(), PublishError> {
        self.0.wait().into_iter().collect()
    }
}
