//! Reads stored results.

use crate::runtime::TokioRuntime;
use rabbitkit_core::{Bytes, ResultStore, StoreError, driver::ResultPoller};
use std::time::Duration;

/// Reads the results that [`StoreResults`](crate::StoreResults) or the Python package has stored.
/// It needs no connection to RabbitMQ. Any tokio task may use it.
///
/// A result is the body of the handler's reply. Decode a JSON one with `Json::from_bytes`.
///
/// ```
/// use rabbitkit_async::prelude::*;
/// use std::time::Duration;
///
/// async fn wait_for_total(reader: &ResultReader<MemoryStore>) -> Result<Option<u64>, Failure> {
///     let result = reader.wait_for_result("job-7", Duration::from_secs(30)).await?;
///     result.map(|body| Ok(Json::<u64>::from_bytes(&body)?.0)).transpose()
/// }
/// ```
#[doc(alias("result backend", "fetch"))]
#[derive(Debug)]
pub struct ResultReader<S>(ResultPoller<S>);

impl<S: ResultStore> ResultReader<S> {
    /// Creates a reader of `store`.
    pub fn new(store: S) -> Self {
        Self(ResultPoller(store))
    }

    /// Returns the result of `correlation_id`, or `None` if it is not stored yet or has expired.
    ///
    /// # Errors
    /// Fails if the store is unavailable.
    pub async fn get_result(
        &self,
        correlation_id: impl AsRef<[u8]>,
    ) -> Result<Option<Bytes>, StoreError> {
        self.wait_for_result(correlation_id, Duration::ZERO).await
    }

    /// Polls for the result of `correlation_id` every 50 ms, and returns `None` after `timeout`. A
    /// poll that is in progress at that time is completed.
    ///
    /// # Errors
    /// Fails if the store is unavailable at the last poll.
    pub async fn wait_for_result(
        &self,
        correlation_id: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<Option<Bytes>, StoreError> {
        let runtime = TokioRuntime::current().map_err(StoreError::new)?;
        self.0.wait_for_result(runtime, correlation_id.as_ref(), timeout).await
    }
}
