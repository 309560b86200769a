//! The extractor through which a long-running handler learns that it should return early.

use super::{
    Context, Deadline, DeliveryId, FromMessage, Interruption, RouteControl, RouteValidator,
};
use crate::{AckPolicy, CancellationReason, Cancelled, Failure, limits::MAX_TIMEOUT};
use futures_lite::FutureExt;
use std::{
    fmt,
    future::{pending, poll_fn},
    sync::Arc,
    task::Poll,
    time::Duration,
};

/// An extractor that tells a long-running handler to return early, because the service is stopping, its
/// [`timeout`](crate::Queue::timeout) has passed, or its delivery was lost.
///
/// To give up, return an error. While the service is stopping, that requeues the message and uses
/// no retry. Returning `Ok` acks the message, as always.
///
/// Clones are cheap, and any thread may use them. The end of the handler does not cancel them, so
/// abort a task that only waits for cancellation.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
///
/// fn import(rows: String, cancellation: Cancellation) -> Outcome {
///     for row in rows.lines() {
///         cancellation.check()?;
///         println!("{row}");
///     }
///     Ok(())
/// }
///
/// let app = Router::<Blocking>::new().route(Queue::quorum("imports"), import);
/// let mut broker = rabbitkit_testkit::TestBroker::start(app);
/// broker.publish("", "imports", "a\nb");
/// assert_eq!(broker.settlements("imports"), [Settlement::Ack]);
/// ```
#[doc(alias("CancellationToken", "graceful shutdown", "long job"))]
#[derive(Clone)]
pub struct Cancellation {
    control: Arc<dyn RouteControl>,
    delivery_id: DeliveryId,
    deadline: Option<Deadline>,
}

impl Cancellation {
    /// Returns why the handler should return early, or `None` if it should continue. If several reasons
    /// apply, it is the first in the order of [`CancellationReason`].
    pub fn reason(&self) -> Option<CancellationReason> {
        if let Some(interruption) = self.control.get_interruption(self.delivery_id) {
            return Some(to_reason(interruption));
        }
        let has_expired = self.deadline.as_ref()?.remaining().is_zero();
        has_expired.then_some(CancellationReason::Timeout)
    }

    /// Returns whether the handler should return early.
    pub fn is_cancelled(&self) -> bool {
        self.reason().is_some()
    }

    /// Returns an error if the handler should return early. Call it between steps, with `?`.
    pub fn check(&self) -> Result<(), Cancelled> {
        self.reason().map_or(Ok(()), |reason| Err(Cancelled::new(reason)))
    }

    /// Completes once the handler should return early. It is cancellation safe.
    ///
    /// At its timeout an async handler is polled once more and then dropped, so it cannot await
    /// anything after this future completes with [`CancellationReason::Timeout`].
    pub async fn cancelled(&self) -> Cancelled {
        // The timer that drops a handler can fire before the one below, so each poll reads the clock.
        let current = poll_fn(|_| self.reason().map_or(Poll::Pending, Poll::Ready));
        let interruption =
            async { to_reason(self.control.wait_for_interruption(self.delivery_id).await) };
        let timeout = async {
            let Some(deadline) = &self.deadline else { return pending().await };
            self.control.resources().runtime.sleep_until(deadline.instant()).await;
            CancellationReason::Timeout
        };
        Cancelled::new(current.or(interruption).or(timeout).await)
    }

    /// Awaits `future`, or drops it and returns an error once the handler should return early.
    pub async fn run_until_cancelled<T>(
        &self,
        future: impl Future<Output = T>,
    ) -> Result<T, Cancelled> {
        self.check()?;
        async { Ok(future.await) }.or(async { Err(self.cancelled().await) }).await
    }

    /// Sleeps for `duration` on the broker's clock, or returns an error once the handler should
    /// give up.
    pub async fn sleep(&self, duration: Duration) -> Result<(), Cancelled> {
        let runtime = self.control.resources().runtime;
        let wake_at = runtime.now() + duration.min(MAX_TIMEOUT);
        self.run_until_cancelled(runtime.sleep_until(wake_at)).await
    }

    /// The blocking form of [`cancelled`](Self::cancelled).
    ///
    /// # Panics
    /// Panics if it is called in an async task of an `AsyncBroker`. Use it in `spawn_blocking`.
    pub fn blocking_wait(&self) -> Cancelled {
        self.block_on(self.cancelled())
    }

    /// The blocking form of [`sleep`](Self::sleep).
    ///
    /// # Panics
    /// Panics if it is called in an async task of an `AsyncBroker`. Use it in `spawn_blocking`.
    pub fn blocking_sleep(&self, duration: Duration) -> Result<(), Cancelled> {
        self.block_on(self.sleep(duration))
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.control.resources().runtime.as_dyn().block_on(future)
    }
}

fn to_reason(interruption: Interruption) -> CancellationReason {
    match interruption {
        Interruption::Stopping => CancellationReason::Stopping,
        Interruption::ChannelClosed => CancellationReason::DeliveryLost,
    }
}

impl<M> FromMessage<M> for Cancellation {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let control = cx.control.clone_box().into();
        Ok(Self { control, delivery_id: cx.delivery_id, deadline: cx.deadline.clone() })
    }

    fn check(validator: &mut RouteValidator<'_>) {
        validator.is_cancellable = true;
        if validator.queue.ack == AckPolicy::AckFirst {
            validator.reject_route(
                "the handler takes a `Cancellation`, but with `AckPolicy::AckFirst` a cancelled message cannot be requeued; use the default policy",
            );
        }
    }
}

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancellation").field("reason", &self.reason()).finish()
    }
}
