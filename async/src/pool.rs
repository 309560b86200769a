//! [`Pool`], which shares publishing connections. Any task may call it.

use crate::{Publisher, publisher_task::PublisherTask, runtime::TokioRuntime};
use rabbitkit_core::{Config, Error, driver::EnginePool};
use std::num::NonZeroUsize;

/// A connection pool for publishers with equal configuration. Any thread may use it.
///
/// A connection opens with its first publisher, on that caller's runtime, and closes with its last.
/// Closing or dropping one publisher does not affect the others.
#[doc(alias = "ConnectionPool")]
#[derive(Clone, Debug, Default)]
pub struct Pool(EnginePool);

impl Pool {
    /// Creates a pool with one connection for each configuration.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a pool that distributes each configuration's publishers over up to `connections`.
    pub fn with_connections(connections: NonZeroUsize) -> Self {
        Self(EnginePool::new(connections))
    }

    /// Like [`Publisher::connect`], but uses a shared connection. Cancelling this future does not
    /// affect other callers.
    pub async fn publisher(&self, config: Config) -> Result<Publisher, Error> {
        let client =
            self.0.acquire_client(&config, PublisherTask::new(TokioRuntime::current()?))?;
        client.wait_until_connected().await?;
        Ok(client.into())
    }
}
