//! The handler timeout: its extractor and its enforcement.

use super::{Context, FromMessage, RouteValidator};
use crate::{Failure, FailureKind, Outcome, RuntimeHandle};
use std::{
    fmt,
    time::{Duration, Instant},
};

/// An extractor for the instant at which this attempt's [`timeout`](crate::Queue::timeout)
/// expires. Any thread may read it.
///
/// An async handler is cancelled at the deadline. A blocking handler cannot be cancelled, so it
/// should use [`remaining`](Self::remaining) as the timeout of its own calls, or call
/// [`check`](Self::check) between steps.
///
/// ```
/// use rabbitkit_core::{Blocking, Router, prelude::*};
/// use std::time::Duration;
///
/// fn import(rows: String, deadline: Deadline) -> Outcome {
///     for row in rows.lines() {
///         deadline.check()?;
///         println!("{row}, {:?} remaining", deadline.remaining());
///     }
///     Ok(())
/// }
///
/// let imports = Queue::quorum("imports").timeout(Duration::from_secs(30));
/// let mut broker = rabbitkit_testkit::TestBroker::start(Router::<Blocking>::new().route(imports, import));
/// broker.publish("", "imports", "a\nb");
/// assert_eq!(broker.settlements("imports"), [Settlement::Ack]);
/// ```
#[doc(alias = "timeout")]
#[derive(Clone)]
pub struct Deadline {
    expires_at: Instant,
    timeout: Duration,
    runtime: RuntimeHandle,
}

impl Deadline {
    /// Returns a deadline at the route's `timeout` from now, or `None` if the route has none.
    pub(super) fn start(cx: &Context<'_>) -> Option<Self> {
        let timeout = cx.route.plan.timeout?;
        Some(Self { expires_at: cx.now() + timeout, timeout, runtime: cx.route.runtime.clone() })
    }

    /// Returns the deadline as an instant on the runtime's clock.
    pub fn instant(&self) -> Instant {
        self.expires_at
    }

    /// Returns the time until the deadline, or zero once the deadline has passed.
    pub fn remaining(&self) -> Duration {
        self.expires_at.saturating_duration_since(self.runtime.now())
    }

    /// Returns a transient `Timeout` failure if the deadline has passed.
    pub fn check(&self) -> Outcome {
        if self.remaining().is_zero() { Err(self.create_timeout_failure()) } else { Ok(()) }
    }

    /// Awaits `future`, and cancels it if it is pending at `deadline`. A future that blocks past
    /// `deadline` and then completes keeps its result.
    pub(super) async fn enforce<T>(
        deadline: Option<&Self>,
        future: impl Future<Output = Result<T, Failure>> + Unpin,
    ) -> Result<T, Failure> {
        let Some(deadline) = deadline else { return future.await };
        let result = deadline.runtime.timeout_at(deadline.expires_at, future).await;
        result.unwrap_or_else(|| Err(deadline.create_timeout_failure()))
    }

    fn create_timeout_failure(&self) -> Failure {
        let text = format_args!("the handler timed out after {:?} (`timeout`)", self.timeout);
        Failure::new(FailureKind::Transient, "Timeout", &text)
    }
}

impl<M> FromMessage<M> for Deadline {
    async fn extract(cx: &mut Context<'_>) -> Result<Self, Failure> {
        let missing_timeout = || Failure::permanent("`Deadline` requires a `timeout` on the queue");
        cx.deadline.clone().ok_or_else(missing_timeout)
    }

    async fn extract_optional(cx: &mut Context<'_>) -> Result<Option<Self>, Failure> {
        Ok(cx.deadline.clone())
    }

    fn check(validator: &mut RouteValidator<'_>) {
        if validator.queue.timeout.is_none() && !validator.is_optional {
            validator.reject_route(
                "the handler takes a `Deadline`, which requires a `timeout` on the queue",
            );
        }
    }
}

impl fmt::Debug for Deadline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deadline").field("remaining", &self.remaining()).finish()
    }
}
