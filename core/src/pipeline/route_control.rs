//! The interface through which the pipeline reaches the engine that runs it.

use super::StateMap;
use crate::{
    RuntimeHandle, protocol::Generation, publish::PublishClient, republish::FailedMessage,
    runtime::BoxFuture, topology::RoutePlan,
};
use futures_channel::oneshot;
use std::time::Duration;

/// The operations of a running route that a [`Context`](super::Context) needs. The engine
/// implements it, so the pipeline does not import the engine.
pub(crate) trait RouteControl: Send + Sync {
    fn resources(&self) -> RouteResources<'_>;

    /// Returns an owned handle to the same route, for an `Acker` that outlives its attempt.
    fn clone_box(&self) -> Box<dyn RouteControl>;

    /// Completes once the channel of `delivery_id` is draining or closed.
    fn wait_for_cancellation(&self, delivery_id: DeliveryId) -> BoxFuture<'_, ()>;

    /// Returns why the handler of `delivery_id` should return early, if it should.
    fn get_interruption(&self, delivery_id: DeliveryId) -> Option<Interruption>;

    /// Completes once [`get_interruption`](Self::get_interruption) returns `Some`.
    fn wait_for_interruption(&self, delivery_id: DeliveryId) -> BoxFuture<'_, Interruption>;

    /// Counts one delivery as waiting in a middleware until the returned guard is dropped.
    fn enter_middleware_wait(&self) -> ErasedGuard<'_>;

    /// Excludes the workers of `batch_index` from wakeups until the returned guard is dropped,
    /// because their thread is running a batch handler.
    fn suspend_batch_workers(&self, batch_index: usize) -> ErasedGuard<'_>;

    /// Returns whether the route runs one message at a time, because one of them may crash the
    /// process.
    fn is_isolated(&self) -> bool;

    /// Reports that the route's handlers wait for their database, or ends that stall.
    fn report_database_error(&self, detail: Option<&str>);

    /// Enqueues a settlement for the engine, which reports the result to `result_sender`.
    fn send_settlement(
        &self,
        delivery_id: DeliveryId,
        disposition: Disposition,
        result_sender: Option<SettleResultSender>,
    );
}

/// Why a running handler should return early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    /// The service is shutting down, or the route is being removed.
    Stopping,
    /// The broker has requeued the delivery.
    ChannelClosed,
}

/// A value whose only purpose is its destructor.
pub(crate) type ErasedGuard<'a> = Box<dyn Send + 'a>;

/// The parts of a route that never change while it runs.
#[derive(Clone, Copy)]
pub(crate) struct RouteResources<'a> {
    pub plan: &'a RoutePlan,
    pub states: &'a StateMap,
    pub runtime: &'a RuntimeHandle,
    pub publisher: &'a PublishClient,
    pub io_timeout: Duration,
}

/// Identifies one delivery. It is stale once `channel` has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeliveryId {
    pub route_index: usize,
    pub channel: Generation,
    pub tag: u64,
}

/// How a worker or an acker wants a delivery to be settled.
pub(crate) enum Disposition {
    Ack,
    Requeue,
    Reject,
    /// The route's failure policy decides: retry, dead-letter, discard or requeue.
    Failed(Box<FailedMessage>),
}

/// Resolved once a settlement has been sent, or has failed.
pub(crate) type SettleResultSender = oneshot::Sender<Result<(), AckError>>;

/// The error of an [`Acker`](super::Acker) method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AckError {
    /// The delivery's channel is closed, so the broker redelivers the message; or the handler has
    /// failed, which settled the delivery.
    #[error(
        "cannot settle the delivery: its channel is closed or it is already settled; the broker \
         may redeliver it"
    )]
    Stale,
    /// The owner thread or the connection is stalled, or the broker has not confirmed the republish
    /// of a failed message. The settlement may still complete.
    #[error(
        "the settlement timed out (`io_timeout`) or its republish failed; it may still complete"
    )]
    TimedOut,
}

impl dyn RouteControl + '_ {
    /// Enqueues a settlement immediately, whether or not the returned result is awaited.
    pub fn request_settlement(
        &self,
        delivery_id: DeliveryId,
        disposition: Disposition,
    ) -> impl Future<Output = Result<(), AckError>> + Send + use<> {
        let (result_sender, result_receiver) = oneshot::channel();
        self.send_settlement(delivery_id, disposition, Some(result_sender));
        async { result_receiver.await.unwrap_or(Err(AckError::Stale)) }
    }
}
