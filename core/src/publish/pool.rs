//! The pool of publishing connections.

use super::{
    client::PublishClient,
    engine::PublishEngine,
    pool_lease::{PoolLease, PoolState},
    pool_slots::PoolSlots,
    shared::PublisherShared,
};
use crate::{Config, Error, runtime::Runtime};
use parking_lot::Mutex;
use std::{fmt, num::NonZeroUsize, sync::Arc};

/// Starts a publishing connection on a driver's thread or task.
pub trait PublishLauncher {
    /// Creates the runtime for one new engine.
    fn create_runtime(&mut self) -> Arc<dyn Runtime>;

    /// Returns whether the broker can have an `expires` policy. If so, a service renews its
    /// derived queues on this connection.
    fn supports_policies(&self) -> bool {
        true
    }

    /// Starts driving `engine`, without waiting for it to connect.
    fn launch(self, engine: PublishEngine, config: &Config);
}

/// Publishing connections, shared among clients with equal configuration. Any thread may use it.
#[derive(Clone)]
pub struct EnginePool(Arc<PoolState>);

impl Default for EnginePool {
    fn default() -> Self {
        Self::new(NonZeroUsize::MIN)
    }
}

impl EnginePool {
    /// Creates a pool that opens up to `connection_count` connections per configuration.
    pub fn new(connection_count: NonZeroUsize) -> Self {
        Self(Arc::new(Mutex::new(PoolSlots::new(connection_count.get()))))
    }

    /// Returns a client on a pooled connection. `launcher` starts a new connection if the pool has
    /// fewer than its limit for `config`.
    pub fn acquire_client(
        &self,
        config: &Config,
        mut launcher: impl PublishLauncher,
    ) -> Result<PublishClient, Error> {
        config.validate()?;
        let create_lease = |generation| PoolLease::new(&self.0, generation);
        let mut new_engine = None;
        let (generation, shared) = self.0.lock().acquire(config, |generation| {
            let shared = Arc::new(PublisherShared::new(
                config,
                launcher.create_runtime(),
                launcher.supports_policies(),
            ));
            new_engine = Some(PublishEngine::new(config, shared.clone(), create_lease(generation)));
            shared
        });
        // Launched outside the lock, because an engine that fails to start evicts itself.
        if let Some(engine) = new_engine {
            launcher.launch(engine, config);
        }
        Ok(PublishClient::new(shared, self.0.clone(), create_lease(generation)))
    }
}

impl fmt::Debug for EnginePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EnginePool").finish_non_exhaustive()
    }
}
