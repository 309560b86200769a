//! The interface through which core obtains time, randomness and concurrency.

use futures_lite::FutureExt;
use std::{
    pin::{Pin, pin},
    time::{Instant, SystemTime},
};

/// A boxed future that can move between threads.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The clock, random source and executor that core uses. Each driver crate implements it.
pub trait Runtime: Send + Sync + 'static {
    /// Returns the monotonic time.
    fn now(&self) -> Instant;

    /// Returns the wall-clock time, for timestamps in headers.
    fn wall_time(&self) -> SystemTime;

    /// Returns 128 random bits of sufficient quality for message ids.
    fn random(&self) -> u128;

    /// Returns a future that completes at `deadline`.
    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()>;

    /// [`sleep_until`](Self::sleep_until) for periodic maintenance. The test broker does not count
    /// such a timer as pending work.
    fn sleep_in_background(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        self.sleep_until(deadline)
    }

    /// Runs the long-lived `task` on a dedicated thread or async task. Drops `task` if spawning
    /// fails.
    fn spawn(&self, name: &'static str, task: BoxFuture<'static, ()>);

    /// Spawns worker tasks of one route, each on a dedicated thread or async task. Drops the
    /// tasks that it cannot start.
    fn spawn_workers(&self, tasks: Vec<BoxFuture<'static, ()>>) {
        for task in tasks {
            self.spawn("rabbitkit-worker", task);
        }
    }

    /// Runs CPU-intensive `work` where it blocks no other handler. `work` may run on the calling
    /// thread, before this method returns.
    fn offload(&self, work: Box<dyn FnOnce() + Send>);

    /// Blocks the calling thread until `future` completes. Every blocking wait uses this method, so
    /// that a driver can keep polling its state machine during the wait.
    fn wait(&self, future: Pin<&mut dyn Future<Output = ()>>);

    /// [`wait`](Self::wait) for a future that the consumer engine completes. A driver whose engine
    /// belongs to the calling thread must poll it meanwhile.
    fn wait_for_engine(&self, future: Pin<&mut dyn Future<Output = ()>>) {
        self.wait(future);
    }

    /// Shuts down the connection's socket at `deadline`, even if the owner is blocked. The default
    /// does nothing, which suits a driver whose owner never blocks.
    fn shutdown_socket_at(&self, _deadline: Instant) {}
}

impl dyn Runtime {
    /// Calls [`wait`](Runtime::wait) and returns the output of `future`.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut output = None;
        self.wait(pin!(async { output = Some(future.await) }));
        output.expect("`Runtime::wait` must not return before its future completes")
    }

    /// Returns the output of `future`, or `None` if `deadline` passes first. Creates a timer only
    /// if `future` returns `Pending`.
    pub async fn timeout_at<T>(
        &self,
        deadline: Instant,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let expiry = async {
            self.sleep_until(deadline).await;
            None
        };
        async { Some(future.await) }.or(expiry).await
    }
}
