//! Reads stored results, for the `ResultReader` of each broker crate.

use super::ResultStore;
use crate::{
    RuntimeHandle, StoreError, dedup::store::call_with_timeout, limits::MAX_TIMEOUT,
    runtime::Runtime,
};
use bytes::Bytes;
use std::{sync::Arc, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Polls a [`ResultStore`]. It is not meant for applications, and may change in any release.
#[derive(Debug)]
pub struct ResultPoller<S>(pub S);

impl<S: ResultStore> ResultPoller<S> {
    /// Polls until the result exists or `timeout` has passed, and returns the last response. Polls
    /// at least once.
    pub async fn wait_for_result(
        &self,
        runtime: Arc<dyn Runtime>,
        correlation_id: &[u8],
        timeout: Duration,
    ) -> Result<Option<Bytes>, StoreError> {
        let runtime = RuntimeHandle::new(runtime);
        let deadline = runtime.now() + timeout.min(MAX_TIMEOUT);
        loop {
            let request = self.0.fetch_result(correlation_id, runtime.now());
            let response = call_with_timeout(&runtime, request).await;
            if matches!(response, Ok(Some(_))) || runtime.now() >= deadline {
                return response;
            }
            runtime.sleep_until(deadline.min(runtime.now() + POLL_INTERVAL)).await;
        }
    }
}
