//! The public interface to a broker's runtime, for middleware.

use crate::runtime::Runtime;
use std::{fmt, sync::Arc, time::Instant};

/// A broker's clock, timers and task spawner, from [`Context::runtime`](crate::Context::runtime).
///
/// Middleware that uses it instead of `std` or tokio runs unchanged on every broker, including the
/// test broker, whose clock is virtual. Any thread may use it, and it may outlive the attempt.
#[derive(Clone)]
pub struct RuntimeHandle(Arc<dyn Runtime>);

impl RuntimeHandle {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> Self {
        Self(runtime)
    }

    pub(crate) fn as_dyn(&self) -> &dyn Runtime {
        &*self.0
    }

    /// Returns an id that differs from that of every other runtime for as long as a handle to this
    /// one exists. A middleware that several brokers share can use it to run one task for each.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Returns the current monotonic time.
    pub fn now(&self) -> Instant {
        self.0.now()
    }

    /// Returns 128 random bits, which are deterministic on the test broker. Do not use them as a
    /// secret.
    pub fn random(&self) -> u128 {
        self.0.random()
    }

    /// Sleeps until `deadline`.
    pub async fn sleep_until(&self, deadline: Instant) {
        self.0.sleep_until(deadline).await;
    }

    /// Sleeps until `deadline`, between two rounds of periodic maintenance. The test broker's
    /// `advance_until_idle` does not wait for such a timer.
    pub async fn sleep_in_background(&self, deadline: Instant) {
        self.0.sleep_in_background(deadline).await;
    }

    /// Awaits `future`, or drops it and returns `None` at `deadline`.
    pub async fn timeout_at<T>(
        &self,
        deadline: Instant,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        self.0.timeout_at(deadline, future).await
    }

    /// Runs `task` on a new thread called `name` under `SyncBroker`, and as a task otherwise. If it
    /// cannot be started, it is dropped. A shutdown does not wait for it.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(name, Box::pin(task));
    }
}

impl fmt::Debug for RuntimeHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuntimeHandle").finish_non_exhaustive()
    }
}
