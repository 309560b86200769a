//! The per-attempt state that middleware and extractors receive.

use super::{
    Deadline, DeliveryId, IntoResponse, Response, RouteControl, RouteResources, acker::AckerState,
    dependency::ErasedDependency, inbox::ActiveTransaction,
};
use crate::{
    AckPolicy, Body, Failure, Message, Outcome, Outgoing, PublishError, RuntimeHandle,
    failure::FailureOrigin,
    limits::MAX_TIMEOUT,
    offload::{exceeds_offload_threshold, offload},
    publish::PublishClient,
    topology::TopicPattern,
};
use bytes::Bytes;
use futures_lite::FutureExt;
use std::{
    any::Any,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

/// The state of one attempt to handle a message, passed to middleware and extractors.
///
/// [`now`](Self::now), [`sleep`](Self::sleep) and [`publish`](Self::publish) work on every broker,
/// including the test broker. A `Context` may move between threads at an `await`. Each attempt has
/// its own.
pub struct Context<'a> {
    pub(super) control: &'a dyn RouteControl,
    pub(super) route: RouteResources<'a>,
    pub(super) delivery_id: DeliveryId,
    pub(super) worker_index: usize,
    /// Set once an [`Acker`](crate::Acker) has been extracted.
    pub(super) acker_state: Option<Arc<AckerState>>,
    pub(super) reply: Option<Body>,
    pub(super) is_derived_outcome: bool,
    /// Whether this context represents a whole batch, instead of for its own message.
    pub(super) is_batch_call: bool,
    pub(super) deadline: Option<Deadline>,
    /// The `Handlers::key` pattern that selected the handler.
    pub(super) pattern: Option<Arc<TopicPattern>>,
    pub(super) dependencies: Vec<Arc<dyn ErasedDependency>>,
    /// The inbox transaction in which the handler is running.
    pub(super) transaction: Option<Box<ActiveTransaction>>,
    message: &'a Message,
    attempt: u32,
    body: Option<Bytes>,
    extensions: Vec<Box<dyn Any + Send + Sync>>,
}

impl<'a> Context<'a> {
    /// The longest time for which a middleware should delay one message. It is below the five
    /// minutes after which the health check reports a handler as hung.
    pub const MAX_WAIT: Duration = Duration::from_mins(4);

    pub(crate) fn new(
        control: &'a dyn RouteControl,
        delivery_id: DeliveryId,
        worker_index: usize,
        message: &'a Message,
        attempt: u32,
    ) -> Self {
        Self {
            control,
            route: control.resources(),
            delivery_id,
            worker_index,
            acker_state: None,
            reply: None,
            is_derived_outcome: false,
            is_batch_call: false,
            deadline: None,
            pattern: None,
            dependencies: Vec::new(),
            transaction: None,
            message,
            attempt,
            body: None,
            extensions: Vec::new(),
        }
    }

    /// Returns the outcome that the worker must settle, or `None` if an `Acker` settles the delivery.
    pub(crate) fn resolve_outcome(&self, outcome: Outcome) -> Option<Outcome> {
        let outcome = match &self.acker_state {
            Some(acker_state) => acker_state.resolve_outcome(outcome)?,
            None => outcome,
        };
        Some(outcome.map_err(|failure| self.classify_failure(failure)))
    }

    /// Returns the message as it was received.
    pub fn message(&self) -> &'a Message {
        self.message
    }

    /// Returns the name of the route's queue.
    pub fn queue(&self) -> &'a str {
        self.route.plan.label()
    }

    /// Returns an id for the route's queue if it is server-named, because [`queue`](Self::queue)
    /// does not distinguish such queues. The id is unique among the running routes of this process.
    pub fn server_named_queue_id(&self) -> Option<usize> {
        self.route.plan.queue.is_empty().then(|| std::ptr::from_ref(self.route.plan).addr())
    }

    /// Returns the id of the batch worker that runs this attempt, or `None` on a route without
    /// batches. The messages of a batch have the same id, and the batches of one id run serially.
    /// The id is unique among the running routes of this process.
    pub fn batch_worker_id(&self) -> Option<(usize, usize)> {
        let plan = self.route.plan;
        (plan.batch_size > 1)
            .then(|| (std::ptr::from_ref(plan).addr(), self.worker_index / plan.batch_size))
    }

    /// Returns the attempt number, which starts at 1 and increases by 1 with each retry.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Returns the body that extractors read: the received body, unless a transform or a
    /// middleware has replaced it.
    pub fn body(&self) -> &Bytes {
        self.body.as_ref().unwrap_or(self.message.body())
    }

    /// Replaces the body for the rest of this attempt. Retries and dead letters keep the original.
    pub fn set_body(&mut self, body: Bytes) {
        self.body = Some(body);
    }

    /// Returns the [`Router::state`](crate::Router::state) value of type `T`.
    pub fn state<T: Any>(&self) -> Option<&'a T> {
        self.route.states.get()
    }

    /// Stores `value` for the inner middleware and the extractors of this attempt. Replaces any
    /// earlier value of the same type.
    #[doc(alias = "extensions")]
    pub fn insert<T: Any + Send + Sync>(&mut self, value: T) {
        self.extensions.retain(|existing| !existing.is::<T>());
        self.extensions.push(Box::new(value));
    }

    /// Returns the value of type `T` that was stored with [`insert`](Self::insert).
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.extensions.iter().find_map(|value| value.downcast_ref())
    }

    /// Returns whether this attempt's outcome came from another handler call: that of its batch, or
    /// that of an earlier duplicate. A middleware that counts handler calls should skip it.
    pub fn is_derived_outcome(&self) -> bool {
        self.is_derived_outcome
    }

    /// Sets [`is_derived_outcome`](Self::is_derived_outcome). Call it from a middleware that returns
    /// an outcome without running the handler, as a cache does.
    pub fn mark_outcome_derived(&mut self) {
        self.is_derived_outcome = true;
    }

    /// Returns the body of the RPC [`Reply`](super::Reply), once the handler has returned one.
    pub fn reply(&self) -> Option<&Body> {
        self.reply.as_ref()
    }

    /// Publishes `response` as if the handler had returned it, and waits for the confirms.
    pub async fn respond(&mut self, response: impl IntoResponse) -> Outcome {
        Response::from_handler_output(response)?.publish(self).await
    }

    /// Returns the broker's clock, timers and task spawner.
    pub fn runtime(&self) -> &'a RuntimeHandle {
        self.route.runtime
    }

    /// Returns the current time on the runtime's clock, which is virtual on the test broker.
    pub fn now(&self) -> Instant {
        self.route.runtime.now()
    }

    /// Sleeps for `duration` on the runtime's clock.
    pub async fn sleep(&self, duration: Duration) {
        self.route.runtime.sleep_until(self.now() + duration.min(MAX_TIMEOUT)).await;
    }

    /// Awaits `future`, unless the route stops consuming first, as it does in a graceful shutdown.
    ///
    /// # Errors
    /// Fails if the route stops consuming. Return that failure from the middleware: the message is
    /// then requeued without using a retry, and does not delay the drain.
    #[doc(alias("cancellation", "graceful shutdown"))]
    pub async fn unless_stopping<T>(&self, future: impl Future<Output = T>) -> Result<T, Failure> {
        // The message is already acked, so it cannot be requeued.
        if self.route.plan.ack == AckPolicy::AckFirst {
            return Ok(future.await);
        }
        let stopping = async {
            let _guard = self.control.enter_middleware_wait();
            self.control.wait_for_cancellation(self.delivery_id).await;
            Err(Failure::transient("the route has stopped consuming")
                .with_origin(FailureOrigin::Stopping))
        };
        async { Ok(future.await) }.or(stopping).await
    }

    /// Publishes `message` with this attempt's [`propagation`](Self::propagation), and waits for the publisher confirm.
    pub async fn publish(&self, message: Outgoing) -> Result<(), PublishError> {
        self.publish_client().publish(message).await
    }

    /// Returns the client that the broker's `Publisher` wraps, with this attempt's propagation.
    #[doc(hidden)]
    pub fn publish_client(&self) -> PublishClient {
        self.route.publisher.with_propagation(self.propagation())
    }

    /// Runs `decode` on the body: inline below 256 KiB, and off the async runtime otherwise.
    pub async fn decode<T: Send + 'static>(
        &self,
        decode: impl FnOnce(&[u8]) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        if !exceeds_offload_threshold(self.body().len()) {
            return decode(self.body());
        }
        let body = self.body().clone();
        offload(self.route.runtime.as_dyn(), move || decode(&body)).await
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("queue", &self.queue())
            .field("message", self.message)
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
