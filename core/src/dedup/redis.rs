//! The Redis store, and the key format and Lua scripts of its deduplication operations.

use super::{Claim, DedupStore, Lease, hash_slot::find_hash_tag};
use crate::StoreError;
use bytes::Bytes;
use std::time::Duration;

/// The connect timeout and the response timeout of the Redis clients in the broker crates.
pub const REDIS_TIMEOUT: Duration = Duration::from_secs(2);

// KEYS[1] is the record and KEYS[2] is the lease. The lease has a separate key because the Python
// package, by default, drops a message if the record key exists at all. Its `claim` policy marks a
// message in progress with the record `in-flight`.
//
// If KEYS[2] is not `{KEYS[1]}:lease`, an earlier release may hold the lease under that name. It is
// read with `pcall`, because a cluster may refuse it; there, an earlier release could not write it.
const CLAIM_SCRIPT: &str = "\
local record = redis.call('GET', KEYS[1])
if record == 'in-flight' then return 'H' end
if record then return 'D' .. record end
local v1_key = '{' .. KEYS[1] .. '}:lease'
if v1_key ~= KEYS[2] and redis.pcall('EXISTS', v1_key) == 1 then return 'H' end
local owner = redis.call('GET', KEYS[2])
if owner and owner ~= ARGV[1] then return 'H' end
redis.call('SET', KEYS[2], ARGV[1], 'PX', ARGV[2])
return 'G'";

const COMPLETE_SCRIPT: &str = "\
redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[2])
redis.call('DEL', KEYS[2])
return ''";

const RELEASE_SCRIPT: &str = "\
if redis.call('GET', KEYS[2]) == ARGV[1] then redis.call('DEL', KEYS[2]) end
return ''";

/// The Redis client that [`RedisStore`] uses. With the `redis` feature, each broker crate provides
/// one, named `Redis`. Implement this trait for Sentinel, Cluster or a custom connection pool.
pub trait RedisClient: Send + Sync + 'static {
    /// Runs `script` with `EVAL` and returns its string result. Must apply a timeout.
    fn eval(
        &self,
        script: &'static str,
        keys: &[&[u8]],
        arguments: &[&[u8]],
    ) -> impl Future<Output = Result<Vec<u8>, StoreError>> + Send;
}

/// A [`DedupStore`], [`LockStore`](crate::LockStore) and [`ResultStore`](crate::ResultStore) in
/// Redis, shared by all instances of a service. Put it in an `Arc` to use it for more than one.
///
/// It shares the Python package's keys and values: `rabbitkit:dedup:<queue>:<message id>`,
/// `rabbitkit:lock:<key>` and `rabbitkit:result:<correlation id>`.
#[derive(Debug)]
#[must_use]
pub struct RedisStore<C> {
    pub(crate) client: C,
    prefix: String,
    pub(crate) lock_prefix: String,
    pub(crate) result_prefix: String,
}

impl<C: RedisClient> RedisStore<C> {
    /// Creates a store that uses `client`.
    pub fn new(client: C) -> Self {
        Self {
            client,
            prefix: "rabbitkit:dedup".into(),
            lock_prefix: "rabbitkit:lock:".into(),
            result_prefix: "rabbitkit:result:".into(),
        }
    }

    /// Sets the prefix of deduplication keys, `rabbitkit:dedup` by default. Services that share a
    /// Redis server need distinct prefixes if they consume the same stream, or queues with the same
    /// name in different virtual hosts.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Sets the prefix of lock keys, `rabbitkit:lock:` by default. As in the Python package, it
    /// includes the separator.
    pub fn lock_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.lock_prefix = prefix.into();
        self
    }

    /// Sets the prefix of result keys, `rabbitkit:result:` by default. As in the Python package, it
    /// includes the separator.
    pub fn result_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.result_prefix = prefix.into();
        self
    }

    async fn run_script(
        &self,
        script: &'static str,
        lease: &Lease,
        ttl: Duration,
        record: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        let record_key = [self.prefix.as_bytes(), b":", &lease.key].concat();
        let lease_key = build_lease_key(&record_key);
        let owner = format!("{:x}", lease.owner);
        let ttl_millis = ttl.as_millis().max(1).to_string();
        let arguments = [owner.as_bytes(), ttl_millis.as_bytes(), record];
        self.client.eval(script, &[&record_key, &lease_key], &arguments).await
    }
}

/// Returns the key of the lease, which a hash tag puts in the Redis Cluster slot of `record_key`.
fn build_lease_key(record_key: &[u8]) -> Vec<u8> {
    // A hash tag ends at the first `}`, so such a key cannot be its own tag.
    if record_key.contains(&b'}') {
        let hash_tag = format!("{{{}}}", find_hash_tag(record_key));
        [hash_tag.as_bytes(), record_key, b":lease"].concat()
    } else {
        [b"{", record_key, b"}:lease"].concat()
    }
}

impl<C: RedisClient> DedupStore for RedisStore<C> {
    async fn claim(&self, lease: &Lease) -> Result<Claim, StoreError> {
        match self.run_script(CLAIM_SCRIPT, lease, lease.duration, &[]).await?.split_first() {
            Some((b'G', _)) => Ok(Claim::Granted),
            Some((b'H', _)) => Ok(Claim::Held),
            Some((b'D', record)) => Ok(Claim::Done(Bytes::copy_from_slice(record))),
            _ => Err(StoreError::new("unexpected response from Redis to the claim script")),
        }
    }

    async fn complete(
        &self,
        lease: &Lease,
        record: Bytes,
        ttl: Duration,
    ) -> Result<(), StoreError> {
        self.run_script(COMPLETE_SCRIPT, lease, ttl, &record).await.map(drop)
    }

    async fn release(&self, lease: &Lease) -> Result<(), StoreError> {
        self.run_script(RELEASE_SCRIPT, lease, lease.duration, &[]).await.map(drop)
    }
}
