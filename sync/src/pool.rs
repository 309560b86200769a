use crate::{
    Publisher,
    runtime::{ThreadRuntime, current_thread_waker, park_until, spawn_detached},
    transport::AmiquipTransport,
};
use rabbitkit_core::{
    Config, Error,
    driver::{Driver, EnginePool, PublishEngine, PublishLauncher, Runtime, StateMachine},
};
use std::{num::NonZeroUsize, sync::Arc, task::Context};

/// Lets publishers with equal configuration share connections. Any thread may use it.
///
/// A connection opens with its first publisher and closes with its last. Closing or dropping one
/// publisher does not disturb the others.
#[derive(Clone, Debug, Default)]
pub struct Pool(EnginePool);

impl Pool {
    /// A pool with one connection for each configuration.
    pub fn new() -> Self {
        Self::default()
    }

    /// A pool that spreads each configuration's publishers over up to `connections`.
    pub fn with_connections(connections: NonZeroUsize) -> Self {
        Self(EnginePool::new(connections))
    }

    /// [`Publisher::connect`], on a shared connection.
    pub fn publisher(&self, config: Config) -> Result<Publisher, Error> {
        let client = self.0.acquire_client(&config, PublisherThread::default())?;
        client.runtime().block_on(client.wait_until_connected())?;
        Ok(client.into())
    }
}

/// Gives a publishing connection an owner thread of its own.
#[derive(Default)]
pub(crate) struct PublisherThread(Arc<ThreadRuntime>);

impl PublishLauncher for PublisherThread {
    fn create_runtime(&mut self) -> Arc<dyn Runtime> {
        self.0.clone()
    }

    fn launch(self, engine: PublishEngine, config: &Config) {
        let config = config.clone();
        spawn_detached("rabbitkit-publisher", move || {
            let link = AmiquipTransport::with_watchdog(&config, self.0.watchdog.clone());
            let (mut driver, waker) = (Driver::new(engine, link, self.0), current_thread_waker());
            loop {
                let deadline = driver.poll_once(&mut Context::from_waker(&waker));
                if driver.machine.is_finished() {
                    break;
                }
                park_until(deadline);
            }
        });
    }
}
