//! The event loop of a publishing connection. It runs on a `rabbitkit-publisher` thread, which owns
//! that connection, so publishes and confirms proceed while the broker's owner runs a handler.

use crate::{
    runtime::{ThreadRuntime, current_thread_waker, park_until, spawn_detached},
    transport::AmiquipTransport,
};
use rabbitkit_core::{
    Config,
    driver::{Driver, PublishEngine, PublishLauncher, Runtime, StateMachine},
};
use std::{sync::Arc, task::Context};

/// Spawns the thread for one publishing connection.
#[derive(Default)]
pub(crate) struct PublisherThread {
    runtime: Arc<ThreadRuntime>,
}

impl PublisherThread {
    /// Polls `engine` until its last publisher has closed.
    fn run_event_loop(self, engine: PublishEngine, config: &Config) {
        let transport = AmiquipTransport::with_watchdog(config, self.runtime.watchdog.clone());
        let mut driver = Driver::new(engine, transport, self.runtime);
        let waker = current_thread_waker();
        loop {
            let deadline = driver.poll_once(&mut Context::from_waker(&waker));
            if driver.machine.is_finished() {
                return;
            }
            park_until(deadline);
        }
    }
}

impl PublishLauncher for PublisherThread {
    fn create_runtime(&mut self) -> Arc<dyn Runtime> {
        self.runtime.clone()
    }

    fn launch(self, engine: PublishEngine, config: &Config) {
        let config = config.clone();
        spawn_detached("rabbitkit-publisher", move || self.run_event_loop(engine, &config));
    }
}
