//! Manual acknowledgement: the [`Acker`] extractor.

use super::{AckError, DeliveryId, Disposition, RouteControl};
use crate::{
    Async, Blocking, Context, Failure, FromMessage, Message, Outcome, RouteValidator,
    publish::accepts_error_reply, republish::FailedMessage,
};
use parking_lot::Mutex;
use std::{fmt, marker::PhantomData, mem, ops::ControlFlow, sync::Arc};

/// Settles one delivery manually. A handler that takes it as an argument switches its route to
/// manual acks.
///
/// It may be sent to any thread and may outlive the handler. Each method consumes it. Dropping it
/// unsettled is a transient failure, and so is a handler error while the delivery is unsettled.
///
/// After the handler has returned, a failure cannot be retried in place or sent as an RPC error
/// reply. A route with in-place retries then dead-letters the message, and an RPC caller times out.
///
/// Each method waits until the settlement has been passed to the connection, for at most
/// [`Config::io_timeout`](crate::Config::io_timeout). On an async router the method call starts the
/// settlement, so dropping the future only discards the result.
#[doc(alias("manual ack", "basic.ack", "basic.nack", "basic.reject", "nack"))]
#[must_use = "dropping an acker unsettled counts as a failure"]
pub struct Acker<M>(Arc<AckerState>, PhantomData<fn(M)>);

/// The state shared by an [`Acker`] and the worker that runs its handler.
pub(super) struct AckerState {
    control: Box<dyn RouteControl>,
    delivery_id: DeliveryId,
    message: Message,
    attempt: u32,
    phase: Mutex<AckerPhase>,
}

enum AckerPhase {
    /// The handler is running.
    Attached,
    /// The handler has returned, and the acker still exists.
    Detached,
    /// The worker must fail the attempt. `None` means that the acker was dropped, in which case a
    /// handler error takes precedence.
    Failed(Option<Failure>),
    Settled,
}

fn create_drop_failure() -> Failure {
    Failure::transient("the acker was dropped without settling")
}

impl AckerState {
    /// Returns the outcome that the worker must settle, or `None` if the acker settles the
    /// delivery.
    pub fn resolve_outcome(&self, outcome: Outcome) -> Option<Outcome> {
        let mut phase = self.phase.lock();
        match (mem::replace(&mut *phase, AckerPhase::Settled), outcome) {
            (AckerPhase::Settled, Ok(())) => None,
            (AckerPhase::Settled, Err(failure)) => {
                let queue = self.control.resources().plan.label();
                tracing::warn!(queue, ?failure, "a handler failed after settling its message");
                None
            }
            (AckerPhase::Failed(Some(failure)), _) | (_, Err(failure)) => Some(Err(failure)),
            (AckerPhase::Failed(None), Ok(())) => Some(Err(create_drop_failure())),
            (AckerPhase::Attached | AckerPhase::Detached, Ok(())) => {
                *phase = AckerPhase::Detached;
                None
            }
        }
    }

    fn create_failed_disposition(&self, failure: Failure) -> Disposition {
        let failure = self.control.classify_failure(self.delivery_id, failure);
        if failure.is_stopping() {
            return Disposition::Requeue;
        }
        let message = self.message.clone();
        let attempt = self.attempt;
        Disposition::Failed(Box::new(FailedMessage { message, failure, attempt }))
    }
}

impl<M> Acker<M> {
    fn settle(
        &self,
        disposition: Disposition,
    ) -> impl Future<Output = Result<(), AckError>> + Send + use<M> {
        let control = &*self.0.control;
        let route = control.resources();
        let mut phase = self.0.phase.lock();
        let settlement_or_result =
            match (mem::replace(&mut *phase, AckerPhase::Settled), disposition) {
                (AckerPhase::Settled, _) => ControlFlow::Break(Err(AckError::Stale)),
                // Only the worker can retry in place or publish an RPC error reply.
                (AckerPhase::Attached, Disposition::Failed(failed))
                    if route.plan.retries_in_place(&failed.message)
                        || accepts_error_reply(&failed.message) =>
                {
                    *phase = AckerPhase::Failed(Some(failed.failure));
                    ControlFlow::Break(Ok(()))
                }
                (_, disposition) => ControlFlow::Continue(
                    control.request_settlement(self.0.delivery_id, disposition),
                ),
            };
        let runtime = route.runtime.clone();
        let deadline = runtime.now() + route.io_timeout;
        async move {
            match settlement_or_result {
                ControlFlow::Continue(settlement) => {
                    let result = runtime.timeout_at(deadline, settlement).await;
                    result.unwrap_or(Err(AckError::TimedOut))
                }
                ControlFlow::Break(result) => result,
            }
        }
    }
}

impl Acker<Blocking> {
    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.0.control.resources().runtime.as_dyn().block_on(future)
    }

    /// Acknowledges the message.
    pub fn ack(self) -> Result<(), AckError> {
        self.block_on(self.settle(Disposition::Ack))
    }

    /// Retries or dead-letters the message, as if the handler had returned `failure`.
    pub fn fail(self, failure: Failure) -> Result<(), AckError> {
        self.block_on(self.settle(self.0.create_failed_disposition(failure)))
    }

    /// Requeues the message immediately, which counts toward the queue's delivery limit.
    pub fn requeue(self) -> Result<(), AckError> {
        self.block_on(self.settle(Disposition::Requeue))
    }

    /// Sends the message to its queue's own dead-letter exchange (DLX) with `basic.reject`, without
    /// a retry. An existing queue that has no DLX drops it.
    pub fn reject(self) -> Result<(), AckError> {
        self.block_on(self.settle(Disposition::Reject))
    }
}

impl Acker<Async> {
    /// Acknowledges the message.
    pub fn ack(self) -> impl Future<Output = Result<(), AckError>> + Send {
        self.settle(Disposition::Ack)
    }

    /// Retries or dead-letters the message, as if the handler had returned `failure`.
    pub fn fail(self, failure: Failure) -> impl Future<Output = Result<(), AckError>> + Send {
        self.settle(self.0.create_failed_disposition(failure))
    }

    /// Requeues the message immediately, which counts toward the queue's delivery limit.
    pub fn requeue(self) -> impl Future<Output = Result<(), AckError>> + Send {
        self.settle(Disposition::Requeue)
    }

    /// Sends the message to its queue's own dead-letter exchange (DLX) with `basic.reject`, without
    /// a retry. An existing queue that has no DLX drops it.
    pub fn reject(self) -> impl Future<Output = Result<(), AckError>> + Send {
        self.settle(Disposition::Reject)
    }
}

impl<M> Drop for Acker<M> {
    fn drop(&mut self) {
        let mut phase = self.0.phase.lock();
        match *phase {
            AckerPhase::Attached => *phase = AckerPhase::Failed(None),
            AckerPhase::Detached => {
                let disposition = self.0.create_failed_disposition(create_drop_failure());
                self.0.control.send_settlement(self.0.delivery_id, disposition, None);
            }
            AckerPhase::Failed(_) | AckerPhase::Settled => {}
        }
    }
}

impl<M> FromMessage<M> for Acker<M> {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let acker_state = Arc::new(AckerState {
            control: cx.control.clone_box(),
            delivery_id: cx.delivery_id,
            message: cx.message().clone(),
            attempt: cx.attempt(),
            phase: Mutex::new(AckerPhase::Attached),
        });
        cx.acker_state = Some(acker_state.clone());
        Ok(Self(acker_state, PhantomData))
    }

    fn check(validator: &mut RouteValidator<'_>) {
        validator.acker_count += 1;
    }
}

impl<M> fmt::Debug for Acker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Acker").field(&self.0.message).finish()
    }
}
