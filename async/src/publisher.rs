//! [`Publisher`]. Its methods run on the calling task, which enqueues each message for the
//! [`publisher_task`](crate::publisher_task) and waits for the confirm.

use crate::Pool;
use rabbitkit_core::{
    Async, CallError, Config, Context, Error, Failure, FromBody, FromMessage, IntoBody, Message,
    Outgoing, PublishError, Status, Transform,
    driver::{Confirmation, PublishClient},
};
use std::{
    pin::Pin,
    task::{self, Poll},
    time::Duration,
};

/// Publishes with publisher confirms. Any number of tasks and threads may use it concurrently:
/// confirms are pipelined on the connection's task, and each caller waits only for its own.
///
/// Messages to one exchange keep their order. Clones refer to the same publisher. A handler receives
/// the broker's publisher by declaring an argument of this type. That argument and its clones apply
/// the delivery's [`Propagation`](crate::Propagation), on any thread.
///
/// Every method is cancellation safe. A cancelled publish is sent completely or not at all, and the
/// caller cannot tell which.
#[doc(alias = "producer")]
#[derive(Clone, Debug)]
pub struct Publisher(pub(crate) PublishClient);

impl Publisher {
    /// Opens a dedicated connection, which reconnects automatically. Cancelling this future aborts
    /// the connection attempt.
    ///
    /// # Errors
    /// [`Error::Config`] for an invalid setting, or [`Error::Connect`] if `start_timeout` expires
    /// or authentication fails.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        Pool::new().publisher(config).await
    }

    /// Returns a clone that applies `transform` to each message, after the existing transforms.
    #[must_use = "`transform` returns a new publisher and does not modify `self`"]
    pub fn transform(&self, transform: impl Transform) -> Self {
        Self(self.0.transform(transform))
    }

    /// Publishes `body` to `exchange` with routing key `key`, and waits until RabbitMQ confirms
    /// that a queue has accepted it.
    ///
    /// # Errors
    /// Returns within `publish_timeout`. The [`PublishError`] tells whether the message may have
    /// been enqueued.
    #[doc(alias = "basic_publish")]
    pub fn publish<E: AsRef<str>, K: AsRef<str>, B: IntoBody>(
        &self,
        exchange: E,
        key: K,
        body: B,
    ) -> impl Future<Output = Result<(), PublishError>> + Send {
        // Encoding before the future is created makes the future `Send` even if `B` is not.
        self.0.publish(Outgoing::new(exchange, key, body))
    }

    /// Like [`publish`](Self::publish), for a message with headers or other properties.
    pub async fn send(&self, message: Outgoing) -> Result<(), PublishError> {
        self.0.publish(message).await
    }

    /// Starts a publish and returns its pending confirm. Waits only while `max_unconfirmed`
    /// publishes are unconfirmed (backpressure).
    pub async fn send_pending(&self, message: Outgoing) -> PendingConfirm {
        PendingConfirm(self.0.submit([message]).await)
    }

    /// Publishes `messages` with pipelined confirms, and returns one result for each, in order.
    /// After one message has timed out, those not yet submitted fail immediately.
    ///
    /// If this future is cancelled, the messages already taken from the iterator may still be sent.
    #[doc(alias = "publish_batch")]
    #[must_use = "any of the messages may have failed"]
    pub async fn publish_all(
        &self,
        messages: impl IntoIterator<Item = Outgoing>,
    ) -> Vec<Result<(), PublishError>> {
        self.0.submit(messages).await.await
    }

    /// Sends an RPC `request` and waits for the handler's [`Reply`](crate::Reply), decoded as `S`:
    /// `call::<Json<Price>>(..)`. A failure of the handler is returned as [`CallError::Remote`].
    ///
    /// Sets the request's `reply_to`, `correlation_id` and `expiration`, so a request that is still
    /// queued after `timeout` is dead-lettered instead of handled. An explicit or propagated
    /// correlation id is sent in the header `x-rabbitkit-correlation-id`.
    #[doc(alias = "RPC")]
    pub async fn call<S: FromBody>(
        &self,
        request: Outgoing,
        timeout: Duration,
    ) -> Result<S::Value, CallError> {
        self.0.call::<S>(request, timeout).await
    }

    /// Like [`call`](Self::call), but returns the reply message without decoding it.
    #[doc(alias = "RPC")]
    pub async fn request(
        &self,
        request: Outgoing,
        timeout: Duration,
    ) -> Result<Message, CallError> {
        self.0.request(request, timeout).await
    }

    /// Returns a live view of the publishing connection.
    pub fn status(&self) -> Status {
        self.0.status()
    }

    /// Waits up to `publish_timeout` for pending confirms, and closes the publisher. Later
    /// publishes on any clone fail immediately.
    ///
    /// Cancelling this future, or dropping the last clone, does the same in the background, unless
    /// the runtime shuts down first.
    ///
    /// # Errors
    /// [`Error::Unclean`] with the number of publishes that remained unconfirmed.
    pub async fn close(&self) -> Result<(), Error> {
        self.0.close().await
    }
}

#[doc(hidden)]
impl From<PublishClient> for Publisher {
    fn from(client: PublishClient) -> Self {
        Self(client)
    }
}

impl FromMessage<Async> for Publisher {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        Ok(Self(cx.publish_client()))
    }
}

/// The publisher confirm of an in-flight publish, which resolves within `publish_timeout`. Any task
/// may await it. Dropping it does not cancel the publish.
#[derive(Debug)]
#[must_use = "the publish may still fail"]
pub struct PendingConfirm(Confirmation);

impl Future for PendingConfirm {
    type Output = Result<(), PublishError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|results| results.into_iter().collect())
    }
}
