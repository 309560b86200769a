//! Results in Redis. As in the Python package, a result is one expiring key whose value is the
//! body, with no envelope.

use super::ResultStore;
use crate::{RedisClient, RedisStore, StoreError};
use bytes::Bytes;
use std::time::{Duration, Instant};

const STORE_SCRIPT: &str = "\
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ''";

// The first byte distinguishes an empty result from a missing one.
const FETCH_SCRIPT: &str = "\
local result = redis.call('GET', KEYS[1])
if result then return 'Y' .. result end
return 'N'";

impl<C: RedisClient> ResultStore for RedisStore<C> {
    async fn store_result(
        &self,
        correlation_id: &[u8],
        result: &[u8],
        ttl: Duration,
        _: Instant,
    ) -> Result<(), StoreError> {
        let key = [self.result_prefix.as_bytes(), correlation_id].concat();
        let ttl_millis = ttl.as_millis().max(1).to_string();
        self.client.eval(STORE_SCRIPT, &[&key], &[result, ttl_millis.as_bytes()]).await.map(drop)
    }

    async fn fetch_result(
        &self,
        correlation_id: &[u8],
        _: Instant,
    ) -> Result<Option<Bytes>, StoreError> {
        let key = [self.result_prefix.as_bytes(), correlation_id].concat();
        let response = Bytes::from(self.client.eval(FETCH_SCRIPT, &[&key], &[]).await?);
        match response.first() {
            Some(b'Y') => Ok(Some(response.slice(1..))),
            Some(b'N') => Ok(None),
            _ => Err(StoreError::new("unexpected response from Redis to the result script")),
        }
    }
}
