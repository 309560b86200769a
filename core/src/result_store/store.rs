//! The storage interface of stored results.

use crate::StoreError;
use bytes::Bytes;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// The storage backend of [`StoreResults`](crate::StoreResults).
///
/// Calls are concurrent, and any call may be cancelled or repeated. `now` is the time of the call
/// on the runtime's clock, for a store without a clock of its own.
#[doc(alias = "ResultBackend")]
pub trait ResultStore: Send + Sync + 'static {
    /// Stores `result` under `correlation_id` for `ttl`, and replaces any earlier result.
    fn store_result(
        &self,
        correlation_id: &[u8],
        result: &[u8],
        ttl: Duration,
        now: Instant,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;

    /// Returns the unexpired result under `correlation_id`, if there is one.
    fn fetch_result(
        &self,
        correlation_id: &[u8],
        now: Instant,
    ) -> impl Future<Output = Result<Option<Bytes>, StoreError>> + Send;
}

impl<S: ResultStore> ResultStore for Arc<S> {
    async fn store_result(
        &self,
        correlation_id: &[u8],
        result: &[u8],
        ttl: Duration,
        now: Instant,
    ) -> Result<(), StoreError> {
        S::store_result(self, correlation_id, result, ttl, now).await
    }

    async fn fetch_result(
        &self,
        correlation_id: &[u8],
        now: Instant,
    ) -> Result<Option<Bytes>, StoreError> {
        S::fetch_result(self, correlation_id, now).await
    }
}
