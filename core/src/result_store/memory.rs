//! Results in the in-memory store.

use super::ResultStore;
use crate::{MemoryStore, StoreError};
use bytes::Bytes;
use std::time::{Duration, Instant};

impl ResultStore for MemoryStore {
    async fn store_result(
        &self,
        correlation_id: &[u8],
        result: &[u8],
        ttl: Duration,
        now: Instant,
    ) -> Result<(), StoreError> {
        self.insert_result(correlation_id, result, now + ttl)
    }

    async fn fetch_result(
        &self,
        correlation_id: &[u8],
        now: Instant,
    ) -> Result<Option<Bytes>, StoreError> {
        Ok(self.find_result(correlation_id, now))
    }
}
