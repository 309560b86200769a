//! Core's [`Runtime`] on OS threads. Any thread may call it.
//!
//! Core's pipeline consists of futures. Each thread runs its own future with the [`executor`], and
//! keeps its own [`timers`].

mod executor;
mod timers;

pub(crate) use executor::{
    BackgroundPoller, block_on, take_background_poll_time, with_background_poller,
};
pub use executor::{current_thread_waker, park_until};

use crate::{transport::watchdog::Watchdog, worker_pool};
use rabbitkit_core::driver::{BoxFuture, Runtime};
use std::{
    pin::Pin,
    ptr,
    rc::Rc,
    thread,
    time::{Instant, SystemTime},
};
use timers::Sleep;

/// The runtime of one connection.
#[derive(Default)]
pub(crate) struct ThreadRuntime {
    pub watchdog: Watchdog,
}

impl ThreadRuntime {
    /// Makes [`Runtime::wait_for_engine`] poll `engine` when the calling thread waits.
    pub fn register_engine(&self, engine: Rc<dyn BackgroundPoller>) {
        executor::register_owned_engine(ptr::from_ref(self).addr(), Rc::downgrade(&engine));
    }
}

impl Runtime for ThreadRuntime {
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
        Box::pin(Sleep::until(deadline))
    }

    fn spawn(&self, name: &'static str, task: BoxFuture<'static, ()>) {
        spawn_detached(name, || block_on(task, &current_thread_waker()));
    }

    fn spawn_workers(&self, tasks: Vec<BoxFuture<'static, ()>>) {
        worker_pool::start(tasks);
    }

    fn offload(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    fn wait(&self, future: Pin<&mut dyn Future<Output = ()>>) {
        block_on(future, &current_thread_waker());
    }

    fn wait_for_engine(&self, future: Pin<&mut dyn Future<Output = ()>>) {
        match executor::find_owned_engine(ptr::from_ref(self).addr()) {
            Some(engine) => with_background_poller(engine, || self.wait(future)),
            None => self.wait(future),
        }
    }

    fn shutdown_socket_at(&self, deadline: Instant) {
        self.watchdog.shutdown_socket_at(deadline);
    }
}

/// Runs `work` on a new thread that is never joined, so that it cannot block process exit. If
/// spawning fails, logs the error and drops `work`; the waiter for its result sees a failure.
pub(crate) fn spawn_detached(name: &str, work: impl FnOnce() + Send + 'static) {
    if let Err(error) = thread::Builder::new().name(name.into()).spawn(work) {
        tracing::error!(name, %error, "cannot spawn a thread");
    }
}
