//! Core's [`Runtime`] on tokio, and the event loop that the owner and publisher tasks run.

use crate::transport::LapinTransport;
use rabbitkit_core::{
    Error,
    driver::{BoxFuture, Driver, IDLE_POLL_INTERVAL, Runtime, StateMachine},
};
use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Poll, ready},
    time::{Instant, SystemTime},
};
use tokio::{runtime::Handle, time};

/// Spawns workers and hooks as tasks, and offloads large bodies to the blocking pool.
pub(crate) struct TokioRuntime(pub Handle);

impl TokioRuntime {
    pub fn current() -> Result<Arc<Self>, Error> {
        let handle = Handle::try_current().map_err(|error| Error::System(error.to_string()))?;
        Ok(Arc::new(Self(handle)))
    }
}

impl Runtime for TokioRuntime {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn random(&self) -> u128 {
        rand::random()
    }

    fn sleep_until(&self, deadline: Instant) -> BoxFuture<'static, ()> {
        let _runtime_guard = self.0.enter();
        Box::pin(time::sleep_until(deadline.into()))
    }

    fn spawn(&self, _name: &'static str, task: BoxFuture<'static, ()>) {
        self.0.spawn(task);
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        self.0.spawn_blocking(work);
    }

    /// No method of this crate calls it. tokio panics if it is called on a runtime thread.
    fn wait(&self, future: Pin<&mut dyn Future<Output = ()>>) {
        self.0.block_on(future);
    }
}

/// Polls `driver` until `get_output` returns `Some`, and returns that value.
pub(crate) async fn drive_until<M: StateMachine, T>(
    driver: &mut Driver<M, LapinTransport>,
    get_output: impl Fn(&M) -> Option<T>,
) -> T {
    let mut timer = pin!(time::sleep(IDLE_POLL_INTERVAL));
    poll_fn(|cx| {
        loop {
            let deadline = driver.poll_once(cx).map(time::Instant::from_std);
            if let Some(output) = get_output(&driver.machine) {
                return Poll::Ready(output);
            }
            // The timer is never postponed: one early poll costs less than a reset on every poll.
            if timer.is_elapsed() {
                let idle_deadline = time::Instant::now() + IDLE_POLL_INTERVAL;
                timer.as_mut().reset(deadline.unwrap_or(idle_deadline).min(idle_deadline));
            } else if let Some(deadline) = deadline
                && deadline < timer.deadline()
            {
                timer.as_mut().reset(deadline);
            }
            ready!(timer.as_mut().poll(cx));
        }
    })
    .await
}
